"""The pairs of each partial tile, for masks that no band, interval or segment ids describe."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from splash_attn.masks import tiles
from splash_attn.masks.pattern import FixedMask, Pattern, TileKind
from splash_attn.masks.tiles import TileIndices
from splash_attn.support.axes import Array

_TILES_AT_ONCE = 1024


class StoredTiles(NamedTuple):
    """Tile `(b, h, i, j)` of a mask that no interval describes is `tiles[index[b, h, i, j]]`.

    `tiles` is bool `[count, block_q, block_kv]`, and `index` is int32 `[batch or 1, heads or 1, query tiles,
    key tiles]`. Every live tile has an entry.
    """

    tiles: Array
    index: Array  # type: ignore[assignment]


def stored_tiles(
    pattern: Pattern, block_q: int, block_kv: int, at: TileIndices | None = None
) -> StoredTiles | None:
    """The part of the pattern that the band, intervals and segments leave unsaid, if any.

    With `at`, the index has only those tiles, in that shape.
    """
    if not pattern.needs_stored_tiles:
        return None
    if pattern.dense is None:
        return _fixed_tiles(pattern, block_q, block_kv, at)
    dense = tiles.split_into_tiles(tiles.unfolded(pattern.dense), block_kv)
    dense = tiles.split_into_tiles(dense, block_q, axis=-3).swapaxes(-3, -2)
    if (fixed := _fixed_tiles(pattern, block_q, block_kv, None)) is not None:
        dense = dense & jnp.asarray(fixed.tiles)[fixed.index]
    index = np.arange(np.prod(dense.shape[:4]), dtype=np.int32).reshape(dense.shape[:4])
    return StoredTiles(dense.reshape(-1, block_q, block_kv), tiles.by_tile(index, at))


def _fixed_tiles(pattern: Pattern, block_q: int, block_kv: int, at: TileIndices | None) -> StoredTiles | None:
    """Stores each distinct tile once, since structured masks repeat a few."""
    if not pattern.fixed:
        return None
    distinct = [np.zeros((block_q, block_kv), bool), np.ones((block_q, block_kv), bool)]
    by_pairs = {np.packbits(tile).tobytes(): number for number, tile in enumerate(distinct)}

    def store(mask: FixedMask, row: int, column: int) -> int:
        queries = slice(row * block_q, min((row + 1) * block_q, pattern.q_len))
        keys = slice(column * block_kv, min((column + 1) * block_kv, pattern.kv_len))
        pairs = np.asarray(mask[queries, keys], bool)
        tile = np.pad(pairs, [(0, block_q - pairs.shape[0]), (0, block_kv - pairs.shape[1])])
        number = by_pairs.setdefault(np.packbits(tile).tobytes(), len(distinct))
        if number == len(distinct):
            distinct.append(tile)
        return number

    def index_of(mask: FixedMask) -> np.ndarray:
        kinds = mask.tile_kinds(block_q, block_kv, at)
        index, is_partial = (kinds == TileKind.FULL.value).astype(np.int32), kinds == TileKind.PARTIAL.value
        places = np.indices(kinds.shape, sparse=True) if at is None else at
        rows, columns = (np.broadcast_to(x, kinds.shape)[is_partial] for x in places)
        by_outline: dict[Hashable, int] = {}
        numbers = []
        for tile, outline in enumerate(_outlines(mask, rows, columns, block_q, block_kv)):
            if outline not in by_outline:
                by_outline[outline] = store(mask, int(rows[tile]), int(columns[tile]))
            numbers.append(by_outline[outline])
        index[is_partial] = numbers
        return index

    indices = {mask: index_of(mask) for mask in dict.fromkeys(pattern.fixed)}
    return StoredTiles(np.stack(distinct), np.stack([indices[mask] for mask in pattern.fixed])[None])


def _outlines(
    mask: FixedMask, rows: np.ndarray, columns: np.ndarray, block_q: int, block_kv: int
) -> Iterator[Hashable]:
    """Equal only for equal tiles: where each query's runs of keys begin and end. No pair is visited."""
    if (runs := mask.runs()) is None:
        yield from range(len(rows))
        return
    q_len = runs.start.shape[1]
    for first in range(0, len(rows), _TILES_AT_ONCE):
        row, column = (x[first : first + _TILES_AT_ONCE, None].astype(np.int32) for x in (rows, columns))
        queries: np.ndarray = row * block_q + np.arange(block_q, dtype=np.int32)
        edges = np.concatenate([bound.take(queries, axis=1, mode="clip") for bound in runs])
        edges = np.where(queries < q_len, np.clip(edges - column * block_kv, 0, block_kv), 0)
        yield from (outline.tobytes() for outline in edges.swapaxes(0, 1))
