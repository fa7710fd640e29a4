"""Lists the tiles that a pattern's fixed part leaves live, in time and memory that follow their number."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from splash_attn.masks.pattern import KeyIntervals, Pattern, TileKind
from splash_attn.masks.tiles import TileIndices, query_strips, tile_kinds
from splash_attn.support.rounding import tile_count

LARGEST_PLAIN_TABLE = 1 << 20
"""Up to this many tiles, a table of them all is small, and quicker to work out than a list."""

MOST_LISTED_SHARE = 1 / 4


def live_tiles(pattern: Pattern, block_q: int, block_kv: int) -> TileIndices:
    """Those that are live for any head, by row and then by column."""
    if not _has_runs(pattern):
        kinds = tile_kinds(pattern.host_part, block_q, block_kv)
        return TileIndices(
            *(x.astype(np.int32) for x in np.nonzero((kinds != TileKind.EMPTY.value).any((0, 1))))
        )
    return _tiles_in(*_spans(pattern, block_q, block_kv), tile_count(pattern.kv_len, block_kv))


def sparse_tiles(pattern: Pattern, block_q: int, block_kv: int) -> TileIndices | None:
    """`live_tiles`, or None where a table of every tile would not be much larger than they are."""
    rows, columns = tile_count(pattern.q_len, block_q), tile_count(pattern.kv_len, block_kv)
    count = rows * columns
    if (
        count <= LARGEST_PLAIN_TABLE
        or min(rows, columns) == 1
        or pattern.dense is not None
        or not _has_runs(pattern)
    ):
        return None
    first, end = _spans(pattern, block_q, block_kv)
    return _tiles_in(first, end, columns) if 0 < (end - first).sum() <= count * MOST_LISTED_SHARE else None


def _has_runs(pattern: Pattern) -> bool:
    return all(mask.runs() is not None for mask in pattern.fixed)


def _key_runs(pattern: Pattern, block_q: int) -> Iterator[tuple[int, KeyIntervals]]:
    """Each for a strip of queries, with its first. Together they hold what each query sees in any head."""
    for strip in query_strips(pattern.q_len, block_q):
        band = pattern.band.key_intervals(np.arange(strip.start, strip.stop, dtype=np.int32), pattern.kv_len)
        if not pattern.fixed:
            yield strip.start, band
        for mask in dict.fromkeys(pattern.fixed):
            for start, stop in zip(*mask.runs() or (), strict=True):
                yield strip.start, band.intersect(KeyIntervals(start[strip], stop[strip]))


def _spans(pattern: Pattern, block_q: int, block_kv: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each stretch of live tiles begins and ends, with tiles numbered row after row. None overlap."""
    columns, found = tile_count(pattern.kv_len, block_kv), []
    for top, (start, stop) in _key_runs(pattern, block_q):
        first, end = start // block_kv, np.where(start < stop, stop + (block_kv - 1), 0) // block_kv
        # Most queries meet the same tiles as the one before.
        is_new = np.r_[True, (first[1:] != first[:-1]) | (end[1:] != end[:-1])]
        is_new[::block_q] = True
        (queries,) = np.nonzero(is_new & (first < end))
        found.append(np.stack([first[queries], end[queries]]) + (top + queries) // block_q * columns)
    spans = np.concatenate(found, axis=1)
    first, end = spans[:, np.argsort(spans[0])]
    end = np.maximum.accumulate(end)
    return np.maximum(first, np.r_[0, end][:-1]), end


def _tiles_in(first: np.ndarray, end: np.ndarray, columns: int) -> TileIndices:
    sizes = end - first
    numbers = np.repeat(end - np.cumsum(sizes), sizes) + np.arange(sizes.sum())
    return TileIndices(*(x.astype(np.int32) for x in np.divmod(numbers, columns)))
