"""Classifies tiles as empty, partial or full, without visiting their (query, key) pairs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.masks import block_tiles
from splash_attn.masks.pattern import KeyIntervals, Pattern, SegmentIds, TileKind
from splash_attn.pair_functions import bounds
from splash_attn.support.axes import Array, array_module
from splash_attn.support.rounding import round_up, tile_count

_QUERIES_AT_ONCE = 1 << 16


class TileIndices(NamedTuple):
    """Some tiles, as int32 arrays of one rank that broadcast together.

    The functions that take these as `at` give a value for each. With None, they give a table of every tile.
    """

    rows: np.ndarray
    columns: np.ndarray


def query_strips(q_len: int, block_q: int = 1) -> list[slice]:
    """Whole tiles, few enough at a time that the host's temporaries stay small at millions of queries."""
    size = round_up(_QUERIES_AT_ONCE, block_q)
    return [slice(top, min(top + size, q_len)) for top in range(0, q_len, size)]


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
    if xp is np and len(strips := query_strips(intervals.start.shape[-1], block_q)) > 1:
        parts = (KeyIntervals(intervals.start[..., strip], intervals.stop[..., strip]) for strip in strips)
        edges = np.concatenate([interval_tile_bounds(x, kv_len, block_q, block_kv) for x in parts], axis=-1)
        return edges[0], edges[1], edges[2], edges[3]
    first, end = (split_into_tiles(bound, block_q) for bound in intervals)
    sees_keys = first < end
    stop = -(-xp.where(sees_keys, end, 0).max(-1) // block_kv)
    start = xp.minimum(xp.where(sees_keys, first, kv_len).min(-1) // block_kv, stop)
    full_start = xp.clip(-(-first.max(-1) // block_kv), start, stop)
    full_stop = xp.clip(end.min(-1) // block_kv, full_start, stop)
    return start, full_start, full_stop, stop


def dense_tile_kinds(dense: Array, block_q: int, block_kv: int) -> Array:
    tiles = split_into_tiles(split_into_tiles(dense, block_kv), block_q, axis=-3)
    return kinds_of(tiles.any(axis=(-3, -1)), tiles.all(axis=(-3, -1)))


def segment_tile_kinds(
    segments: SegmentIds, block_q: int, block_kv: int, at: TileIndices | None = None
) -> Array:
    """Two tiles can share an id only if their id ranges and their id bitmaps both meet.

    The range is exact for sorted ids, and the bitmap for any 32 consecutive ids in any order.
    """
    q_min, q_max, q_bits = (_by_row(x, at) for x in _summarise_ids(segments.q, block_q))
    kv_min, kv_max, kv_bits = (_by_column(x, at) for x in _summarise_ids(segments.kv, block_kv))
    live = (q_min <= kv_max) & (kv_min <= q_max) & (q_bits & kv_bits != 0)
    return kinds_of(live, (q_min == kv_max) & (q_max == kv_min))


def tile_kinds(pattern: Pattern, block_q: int, block_kv: int, at: TileIndices | None = None) -> Array:
    """int8 `TileKind`s, `[batch or 1, heads or 1, query tiles, key tiles]`; NumPy for a fixed pattern.

    A tile that overhangs `kv_len` is never full. One that overhangs `q_len` may be.
    """
    pattern = unfolded(pattern)
    # With a traced part, the host works out a vector for the rows, and leaves the table to the device.
    xp = array_module(*jax.tree.leaves(pattern))
    edges = interval_tile_bounds(pattern.visible_keys(), pattern.kv_len, block_q, block_kv)
    parts = [kinds_within([xp.asarray(edge) for edge in edges], tile_count(pattern.kv_len, block_kv), at)]
    if pattern.blocks is not None:
        parts.append(by_tile(kinds_of(*block_tiles.live_and_full(pattern, block_q, block_kv)), at))
    if pattern.function is not None:
        lengths = pattern.q_len, pattern.kv_len
        parts.append(kinds_of(*bounds.live_and_full(pattern.function, lengths, (block_q, block_kv), at)))
    if pattern.segments is not None:
        parts.append(segment_tile_kinds(pattern.segments, block_q, block_kv, at))
    if pattern.dense is not None:
        parts.append(by_tile(dense_tile_kinds(pattern.dense, block_q, block_kv), at))
    if pattern.fixed and pattern.needs_stored_tiles:
        heads = [mask.tile_kinds(block_q, block_kv, at) for mask in pattern.fixed]
        parts.append(np.stack(heads)[None])
    return intersect_kinds(*parts)


def intersect_kinds(*parts: Array) -> Array:
    """The kinds of the tiles of the pairs that several masks share."""
    if array_module(*parts) is np:
        return functools.reduce(np.minimum, parts)
    # Not their minimum: for Hopper, ptxas 12.9 to 13.2 miscompile `min(x, 1) == 1` in under 32 bits.
    live = functools.reduce(jnp.logical_and, (part != TileKind.EMPTY.value for part in parts))
    return kinds_of(live, functools.reduce(jnp.logical_and, (part == TileKind.FULL.value for part in parts)))


def unfolded[Tree](arrays: Tree) -> Tree:
    """Keeps XLA from folding what follows, if the user's function closes over these arrays.

    Its constant folder takes microseconds for each element, and so minutes to reduce a mask.
    """
    return jax.tree.map(lambda x: jax.lax.optimization_barrier(x) if isinstance(x, jax.Array) else x, arrays)


def by_tile(table: Array, at: TileIndices | None) -> Array:
    """Picks from the last two axes. An index past the end reads the last tile."""
    if at is None:
        return table
    rows, columns = (np.minimum(index, size - 1) for index, size in zip(at, table.shape[-2:], strict=True))
    return table[..., rows, columns]


def _by_row(values: Array, at: TileIndices | None) -> Array:
    return values[..., :, None] if at is None else values.take(at.rows, axis=-1, mode="clip")


def _by_column(values: Array, at: TileIndices | None) -> Array:
    return values[..., None, :] if at is None else values.take(at.columns, axis=-1, mode="clip")


def kinds_within(edges: Sequence[Array], columns: int, at: TileIndices | None) -> Array:
    start, full_start, full_stop, stop = (_by_row(edge, at) for edge in edges)
    column = np.arange(columns, dtype=np.int32) if at is None else at.columns
    return kinds_of((start <= column) & (stop > column), (full_start <= column) & (full_stop > column))


def _summarise_ids(ids: Array, block: int) -> tuple[Array, Array, Array]:
    tiles = jnp.asarray(split_into_tiles(ids, block))
    bits = jax.lax.reduce_or(jnp.left_shift(1, tiles & 31), axes=(tiles.ndim - 1,))
    return tiles.min(-1), tiles.max(-1), bits


def kinds_of(live: Array, full: Array) -> Array:
    assert TileKind.FULL == 2 * TileKind.PARTIAL
    return live.astype(np.int8) + (live & full).astype(np.int8)
