"""Classifies tiles as empty, partial or full, without visiting their (query, key) pairs."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.masks import block_tiles
from splash_attn.masks.pattern import KeyIntervals, Pattern, SegmentIds, TileKind
from splash_attn.pair_functions import bounds
from splash_attn.support.axes import Array, array_module


def tile_count(length: int, block: int) -> int:
    return -(-length // block)


def round_up(length: int, multiple: int) -> int:
    return tile_count(length, multiple) * multiple


def split_into_tiles(values: Array, block: int, axis: int = -1) -> Array:
    """Splits a negative `axis` into `[tiles, block]`. Repeating the last value fills a ragged tile."""
    widths = [(0, 0)] * values.ndim
    widths[axis] = (0, -values.shape[axis] % block)
    if widths[axis][1]:
        values = array_module(values).pad(values, widths, mode="edge")
    return values.reshape(*values.shape[:axis], -1, block, *values.shape[values.ndim + axis + 1 :])


def interval_tile_bounds(
    intervals: KeyIntervals, kv_len: int, block_q: int, block_kv: int
) -> tuple[Array, Array, Array, Array]:
    """Each query tile's `start <= full_start <= full_stop <= stop`, counted in key tiles."""
    xp = array_module(*intervals)
    first, end = (split_into_tiles(bound, block_q) for bound in intervals)
    sees_keys = first < end
    stop = -(-xp.where(sees_keys, end, 0).max(-1) // block_kv)
    start = xp.minimum(xp.where(sees_keys, first, kv_len).min(-1) // block_kv, stop)
    full_start = xp.clip(-(-first.max(-1) // block_kv), start, stop)
    full_stop = xp.clip(end.min(-1) // block_kv, full_start, stop)
    return start, full_start, full_stop, stop


def interval_tile_kinds(intervals: KeyIntervals, kv_len: int, block_q: int, block_kv: int) -> Array:
    edges = interval_tile_bounds(intervals, kv_len, block_q, block_kv)
    start, full_start, full_stop, stop = (edge[..., None] for edge in edges)
    column = np.arange(tile_count(kv_len, block_kv), dtype=np.int32)
    return _kinds((start <= column) & (stop > column), (full_start <= column) & (full_stop > column))


def dense_tile_kinds(dense: Array, block_q: int, block_kv: int) -> Array:
    tiles = split_into_tiles(split_into_tiles(dense, block_kv), block_q, axis=-3)
    return _kinds(tiles.any(axis=(-3, -1)), tiles.all(axis=(-3, -1)))


def segment_tile_kinds(segments: SegmentIds, block_q: int, block_kv: int) -> Array:
    """Two tiles can share an id only if their id ranges and their id bitmaps both meet.

    The range is exact for sorted ids, and the bitmap for any 32 consecutive ids in any order.
    """
    q_min, q_max, q_bits = (x[..., :, None] for x in _summarise_ids(segments.q, block_q))
    kv_min, kv_max, kv_bits = (x[..., None, :] for x in _summarise_ids(segments.kv, block_kv))
    live = (q_min <= kv_max) & (kv_min <= q_max) & (q_bits & kv_bits != 0)
    return _kinds(live, (q_min == kv_max) & (q_max == kv_min))


def tile_kinds(pattern: Pattern, block_q: int, block_kv: int) -> Array:
    """int8 `TileKind`s, `[batch or 1, heads or 1, query tiles, key tiles]`; NumPy for a fixed pattern.

    A tile that overhangs `kv_len` is never full. One that overhangs `q_len` may be.
    """
    parts = [interval_tile_kinds(pattern.visible_keys(), pattern.kv_len, block_q, block_kv)]
    if pattern.blocks is not None:
        parts.append(_kinds(*block_tiles.live_and_full(pattern, block_q, block_kv)))
    if pattern.function is not None:
        lengths = pattern.q_len, pattern.kv_len
        parts.append(_kinds(*bounds.live_and_full(pattern.function, lengths, (block_q, block_kv))))
    if pattern.segments is not None:
        parts.append(segment_tile_kinds(pattern.segments, block_q, block_kv))
    if pattern.dense is not None:
        parts.append(dense_tile_kinds(pattern.dense, block_q, block_kv))
    if pattern.fixed and pattern.needs_stored_tiles:
        parts.append(np.stack([mask.tile_kinds(block_q, block_kv) for mask in pattern.fixed])[None])
    return functools.reduce(array_module(*parts).minimum, parts)


def _summarise_ids(ids: Array, block: int) -> tuple[Array, Array, Array]:
    tiles = jnp.asarray(split_into_tiles(ids, block))
    bits = jax.lax.reduce_or(jnp.left_shift(1, tiles & 31), axes=(tiles.ndim - 1,))
    return tiles.min(-1), tiles.max(-1), bits


def _kinds(live: Array, full: Array) -> Array:
    assert TileKind.FULL == 2 * TileKind.PARTIAL
    return live.astype(np.int8) + (live & full).astype(np.int8)
