"""Cuts a whole sequence's mask into the blocks that one shard's queries and another's keys make."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from splash_attn.masks import frozen, tiles
from splash_attn.masks.lowering import pattern_of_heads
from splash_attn.masks.pattern import Band, FixedMask, Pattern, TileKind
from splash_attn.sharding.balance import SequenceSplit

type Spans = Sequence[range]
"""Ascending stretches of the whole sequence, which a shard holds end to end."""


class Block(NamedTuple):
    """The stretches of a query shard and of a key shard that meet, and the mask between them."""

    queries: slice
    keys: slice
    pattern: Pattern


@functools.lru_cache(maxsize=16)
def shard_blocks(pattern: Pattern, split: SequenceSplit) -> tuple[tuple[Block | None, ...], ...]:
    """`[query shard][key shard]`, for a pattern with no arrays. None where no pair attends.

    A shard's block with its own keys is always there, and whole.
    """
    lengths = split.chunk_length(pattern.q_len), split.chunk_length(pattern.kv_len)
    is_live = _live_chunks(pattern, *lengths)
    known: dict[object, Pattern] = {}

    def block(q_chunks: np.ndarray, kv_chunks: np.ndarray) -> Block | None:
        live = is_live[np.ix_(q_chunks, kv_chunks)] | (q_chunks[0] == kv_chunks[0])
        if not live.any():
            return None
        rows, queries = _live_part(q_chunks, live.any(1), lengths[0])
        columns, keys = _live_part(kv_chunks, live.any(0), lengths[1])
        # A band's blocks repeat, and this tells which are alike without visiting their rows.
        bands = tuple(tuple(_band_between(pattern.band, row, column) for column in columns) for row in rows)
        identity = (rows, columns) if pattern.fixed else bands
        if identity not in known:
            known[identity] = cut(pattern, rows, columns)
        return Block(queries, keys, known[identity])

    chunks = split.chunks
    return tuple(tuple(block(q_chunks, kv_chunks) for kv_chunks in chunks) for q_chunks in chunks)


def chunk_by_chunk(block: Block, query_chunk: int, key_chunk: int) -> Iterator[Block]:
    """The block's live pairs of chunks, row by row. Each row has at least one."""
    for row in range(0, block.pattern.q_len, query_chunk):
        queries, parts = slice(block.queries.start + row, block.queries.start + row + query_chunk), []
        for column in range(0, block.pattern.kv_len, key_chunk):
            pattern = cut(block.pattern, [range(row, row + query_chunk)], [range(column, column + key_chunk)])
            first_key = block.keys.start + column
            parts.append(Block(queries, slice(first_key, first_key + key_chunk), pattern))
        live = [part for part in parts if _live_chunks(part.pattern, query_chunk, key_chunk).any()]
        yield from live or parts[:1]


def spans(chunks: np.ndarray, length: int) -> tuple[range, ...]:
    return tuple(range(chunk * length, (chunk + 1) * length) for chunk in chunks.tolist())


def cut(pattern: Pattern, rows: Spans, columns: Spans) -> Pattern:
    """The band and fixed masks of `pattern` on those queries and keys."""
    positions = np.concatenate([np.arange(span.start, span.stop) for span in rows])
    banded = frozen.Runs.of_band(pattern.band, positions, pattern.kv_len)
    band = _cut_runs(banded.start, banded.stop, columns)

    def cut_head(head: FixedMask) -> FixedMask:
        if isinstance(head, frozen.Runs):
            return _cut_runs(head.start[:, positions], head.stop[:, positions], columns) & band
        return frozen.scan(band.shape, lambda strip: _read(head, positions[strip], columns) & band[strip, :])

    cuts = {head: cut_head(head) for head in set(pattern.fixed)}
    return pattern_of_heads([cuts[head] for head in pattern.fixed] or [band])


def _live_chunks(pattern: Pattern, query_chunk: int, key_chunk: int) -> np.ndarray:
    kinds = np.asarray(tiles.tile_kinds(pattern, query_chunk, key_chunk))
    return (kinds != TileKind.EMPTY.value).any(axis=(0, 1))


def _live_part(chunks: np.ndarray, is_live: np.ndarray, length: int) -> tuple[tuple[range, ...], slice]:
    first = int(is_live.argmax())  # Of at most two chunks, so the live ones are adjacent.
    return spans(chunks[is_live], length), slice(first * length, (first + int(is_live.sum())) * length)


def _band_between(band: Band, rows: range, columns: range) -> Band:
    return band.shifted(rows.start - columns.start).within(len(rows), len(columns))


def _cut_runs(start: np.ndarray, stop: np.ndarray, columns: Spans) -> frozen.Runs:
    def kept_before(keys: np.ndarray) -> np.ndarray:
        return np.sum([np.clip(keys - span.start, 0, len(span)) for span in columns], axis=0)

    return frozen.Runs(kept_before(start), kept_before(stop), sum(map(len, columns)))


def _read(head: FixedMask, positions: np.ndarray, columns: Spans) -> np.ndarray:
    stretches = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
    return np.block(
        [[head[rows[0] : rows[-1] + 1, span.start : span.stop] for span in columns] for rows in stretches]
    )
