"""A mask and a tile size give the live tiles, each full or partial."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from splash_attn.masks import tiles
from splash_attn.masks.pattern import Band, FixedMask, Pattern, TileKind
from splash_attn.support.axes import Array, array_module


class Schedule(NamedTuple):
    """The live tiles in each row of tiles. Arrays are int32 `[batch or 1, heads or 1, rows]`.

    A row visits steps `start <= step < stop`. Those in `full_start <= step < full_stop` are full tiles,
    and the rest are partial. A step's column is `columns[..., row, step]`, or the step itself when
    `columns` is None. The arrays are NumPy's when the pattern holds nothing traced.
    """

    start: Array
    full_start: Array
    full_stop: Array
    stop: Array
    columns: Array | None = None

    @property
    def live_tiles(self) -> Array:
        """The count for each batch row and head."""
        return (self.stop - self.start).sum(-1)


class StoredTiles(NamedTuple):
    """Tile `(b, h, i, j)` of a mask that no interval describes is `tiles[index[b, h, i, j]]`.

    `tiles` is bool `[count, block_q, block_kv]`, and `index` is int32 `[batch or 1, heads or 1, query tiles,
    key tiles]`. Every live tile has an entry.
    """

    tiles: Array
    index: Array  # type: ignore[assignment]


def schedule_by_query(pattern: Pattern, block_q: int, block_kv: int) -> Schedule:
    """For each query tile, its key tiles: the order of the forward and dq kernels."""
    if pattern.is_band:
        return _band_schedule(pattern.band, pattern.q_len, pattern.kv_len, block_q, block_kv)
    return schedule_from_kinds(tiles.tile_kinds(pattern, block_q, block_kv))


def schedule_by_key(pattern: Pattern, block_q: int, block_kv: int) -> Schedule:
    """For each key tile, its query tiles: the order of the dkv and fused kernels."""
    if not pattern.is_band:
        return schedule_from_kinds(tiles.tile_kinds(pattern, block_q, block_kv).swapaxes(-1, -2))
    schedule = _band_schedule(pattern.band.transposed(), pattern.kv_len, pattern.q_len, block_kv, block_q)
    if pattern.kv_len % block_kv:  # The last row holds keys past the end, which only mask code removes.
        np.asarray(schedule.full_stop)[..., -1] = schedule.full_start[..., -1]
    return schedule


def schedule_from_kinds(kinds: Array) -> Schedule:
    """Plain ranges where each row's live and full tiles are unbroken, and lists of columns otherwise."""
    if isinstance(kinds, np.ndarray) and (ranges := _as_ranges(kinds)) is not None:
        return ranges
    xp = array_module(kinds)
    partial, full = kinds == TileKind.PARTIAL.value, kinds == TileKind.FULL.value
    partial_count = partial.sum(-1, dtype=np.int32)
    live_count = partial_count + full.sum(-1, dtype=np.int32)
    columns = xp.argsort(xp.where(partial, 0, xp.where(full, 1, 2)), axis=-1, stable=True).astype(np.int32)
    if isinstance(kinds, np.ndarray):
        columns = columns[..., : max(int(live_count.max()), 1)]
    return Schedule(xp.zeros_like(live_count), partial_count, live_count, live_count, columns)


def stored_tiles(pattern: Pattern, block_q: int, block_kv: int) -> StoredTiles | None:
    """The part of the pattern that the band, intervals and segments leave unsaid, if any."""
    if not pattern.needs_stored_tiles:
        return None
    fixed = _fixed_tiles(pattern.fixed, (pattern.q_len, pattern.kv_len), block_q, block_kv)
    if pattern.dense is None:
        return fixed
    dense = tiles.split_into_tiles(tiles.split_into_tiles(pattern.dense, block_kv), block_q, axis=-3)
    dense = dense.swapaxes(-3, -2)
    if fixed is not None:
        dense = dense & jnp.asarray(fixed.tiles)[fixed.index]
    index = np.arange(np.prod(dense.shape[:4]), dtype=np.int32).reshape(dense.shape[:4])
    return StoredTiles(dense.reshape(-1, block_q, block_kv), index)


def _band_schedule(band: Band, row_len: int, column_len: int, block_row: int, block_column: int) -> Schedule:
    intervals = band.key_intervals(np.arange(row_len, dtype=np.int32)[None, None], column_len)
    return Schedule(*tiles.interval_tile_bounds(intervals, column_len, block_row, block_column))


def _as_ranges(kinds: np.ndarray) -> Schedule | None:
    start, stop, live_unbroken = _extent(kinds != TileKind.EMPTY.value)
    full_start, full_stop, full_unbroken = _extent(kinds == TileKind.FULL.value)
    if not (live_unbroken and full_unbroken):
        return None
    return Schedule(start, np.maximum(full_start, start), np.maximum(full_stop, start), stop)


def _extent(flags: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """Each row's first flag and the end of that many flags, and whether that covers them in every row."""
    first, count = flags.argmax(-1).astype(np.int32), flags.sum(-1, dtype=np.int32)
    end = flags.shape[-1] - flags[..., ::-1].argmax(-1)
    return first, first + count, bool(np.all((count == 0) | (first + count == end)))


def _fixed_tiles(
    heads: tuple[FixedMask, ...], shape: tuple[int, int], block_q: int, block_kv: int
) -> StoredTiles | None:
    """Stores each distinct tile once, since structured masks repeat a few."""
    if not heads:
        return None
    distinct = [np.zeros((block_q, block_kv), bool), np.ones((block_q, block_kv), bool)]
    numbers = {np.packbits(tile).tobytes(): number for number, tile in enumerate(distinct)}
    indices = {}
    for mask in dict.fromkeys(heads):
        kinds = mask.tile_kinds(block_q, block_kv)
        index = indices[mask] = (kinds == TileKind.FULL.value).astype(np.int32)
        for row, column in np.argwhere(kinds == TileKind.PARTIAL.value).tolist():
            queries = slice(row * block_q, min((row + 1) * block_q, shape[0]))
            keys = slice(column * block_kv, min((column + 1) * block_kv, shape[1]))
            pairs = np.asarray(mask[queries, keys], bool)
            tile = np.pad(pairs, [(0, block_q - pairs.shape[0]), (0, block_kv - pairs.shape[1])])
            index[row, column] = numbers.setdefault(np.packbits(tile).tobytes(), len(distinct))
            if len(numbers) > len(distinct):
                distinct.append(tile)
    return StoredTiles(np.stack(distinct), np.stack([indices[mask] for mask in heads])[None])
