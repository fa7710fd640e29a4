"""A mask and a tile size give the live tiles, each full or partial."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from splash_attn.masks import tiles
from splash_attn.masks.live_tiles import sparse_tiles
from splash_attn.masks.pattern import Band, Pattern, TileKind
from splash_attn.masks.stored_tiles import StoredTiles, stored_tiles
from splash_attn.masks.tiles import TileIndices
from splash_attn.support.axes import Array, array_module
from splash_attn.support.rounding import tile_count

__all__ = ["Schedule", "StoredTiles", "schedule_by_key", "schedule_by_query", "stored_tiles", "tile_counts"]


class Turns(NamedTuple):
    """Which rows visit each column, for a kernel whose rows take turns to add to a column's sum."""

    visits: Array
    """How many do, by column."""
    first_rows: Array | None = None
    """By column, if each is known to have an unbroken run of rows."""
    earlier: Array | None = None
    """Otherwise, how many earlier rows do: by row and column, or by step for a single list."""


class Schedule(NamedTuple):
    """The live tiles in each row of tiles. Arrays are int32 `[batch or 1, heads or 1, rows]`.

    A row visits steps `start <= step < stop`. Those in `full_start <= step < full_stop` are full tiles,
    and the rest are partial. A step's column is `columns[..., row, step]`, or the step itself when
    `columns` is None. The arrays are NumPy's when the pattern holds nothing traced.

    For a long and sparse mask, `columns` has a single row: one list, in which each row has its own stretch.
    """

    start: Array
    full_start: Array
    full_stop: Array
    stop: Array
    columns: Array | None = None
    stored: StoredTiles | None = None
    """With a single list, this replaces `stored_tiles`. Its index is by step, as `columns` is."""
    turns: Turns | None = None
    """For rows of keys whose steps are in order."""

    @property
    def live_tiles(self) -> Array:
        """The count for each batch row and head."""
        return (self.stop - self.start).sum(-1)


def schedule_by_query(pattern: Pattern, block_q: int, block_kv: int, *, in_order: bool = False) -> Schedule:
    """For each query tile, its key tiles: the order of the forward and dq kernels.

    A list of columns has its partial tiles first, unless they are to be `in_order`, from left to right.
    """
    if pattern.is_band:
        return _band_schedule(pattern.band, pattern.q_len, pattern.kv_len, block_q, block_kv)
    return _schedule(pattern, block_q, block_kv, by_key=False, in_order=in_order)


def schedule_by_key(pattern: Pattern, block_q: int, block_kv: int, *, in_order: bool = False) -> Schedule:
    """For each key tile, its query tiles: the order of the dkv and fused kernels."""
    if not pattern.is_band:
        return _schedule(pattern, block_q, block_kv, by_key=True, in_order=in_order)
    schedule = _band_schedule(pattern.band.transposed(), pattern.kv_len, pattern.q_len, block_kv, block_q)
    if pattern.kv_len % block_kv:  # The last row holds keys past the end, which only mask code removes.
        np.asarray(schedule.full_stop)[..., -1] = schedule.full_start[..., -1]
    if not in_order:
        return schedule
    by_query = _band_schedule(pattern.band, pattern.q_len, pattern.kv_len, block_q, block_kv)
    return schedule._replace(turns=Turns(by_query.stop - by_query.start, by_query.start))


def schedule_within(
    kinds: Array, pattern: Pattern, block_q: int, block_kv: int, *, by_key: bool, in_order: bool = False
) -> Schedule:
    """For the pairs that `pattern` shares with another mask, whose tiles are of these `kinds`."""
    kinds = tiles.intersect_kinds(kinds, tiles.tile_kinds(pattern, block_q, block_kv))
    return _from_kinds(kinds, by_key, in_order)


@functools.lru_cache(maxsize=4)
def tile_counts(host_part: Pattern, block_q: int, block_kv: int) -> dict[TileKind, float]:
    """The partial and the full tiles of a pattern with no traced part, as a mean over its heads."""
    if host_part.is_band:
        rows = schedule_by_query(host_part, block_q, block_kv)
        full = float((rows.full_stop - rows.full_start).sum())
        return {TileKind.PARTIAL: float(rows.live_tiles.sum()) - full, TileKind.FULL: full}
    kinds = tiles.tile_kinds(host_part, block_q, block_kv, sparse_tiles(host_part, block_q, block_kv))
    return {
        kind: float((kinds == kind.value).sum()) / kinds.shape[1]
        for kind in (TileKind.PARTIAL, TileKind.FULL)
    }


def _schedule(
    pattern: Pattern, block_q: int, block_kv: int, *, by_key: bool, in_order: bool = False
) -> Schedule:
    if (listed := sparse_tiles(pattern, block_q, block_kv)) is None:
        return _from_kinds(tiles.tile_kinds(pattern, block_q, block_kv), by_key, in_order)
    kinds = tiles.tile_kinds(pattern, block_q, block_kv, listed)
    stored = stored_tiles(pattern, block_q, block_kv, listed)
    if not by_key:
        return _from_list(kinds, listed, tile_count(pattern.q_len, block_q), stored, in_order)
    live, turns = kinds != TileKind.EMPTY.value, None
    if in_order:
        visits = _count_by_group(live, listed.rows, tile_count(pattern.q_len, block_q))
        turns = Turns(visits, earlier=_earlier_in_group(live, listed.rows))
    rows = tile_count(pattern.kv_len, block_kv)
    return _from_list(kinds, TileIndices(*listed[::-1]), rows, stored, in_order, turns)


def _from_kinds(kinds: Array, by_key: bool, in_order: bool) -> Schedule:
    if not by_key:
        return _from_table(kinds, in_order)
    schedule, live = _from_table(kinds.swapaxes(-1, -2), in_order), kinds != TileKind.EMPTY.value
    if not in_order:
        return schedule
    visits = live.sum(-1, dtype=np.int32)
    if isinstance(live, np.ndarray):
        first_rows, _, is_unbroken = _extent(live)
        if is_unbroken:
            return schedule._replace(turns=Turns(visits, first_rows))
    return schedule._replace(turns=Turns(visits, earlier=_earlier(live).swapaxes(-1, -2)))


def _from_list(
    kinds: Array,
    listed: TileIndices,
    rows: int,
    stored: StoredTiles | None,
    in_order: bool,
    turns: Turns | None = None,
) -> Schedule:
    xp = array_module(kinds)
    partial, full = kinds == TileKind.PARTIAL.value, kinds == TileKind.FULL.value
    live, ranks = partial | full, xp.where(partial, 0, xp.where(full, 1, 2))
    before_full = partial
    if in_order:  # Only the first run of full tiles is spared the mask's code.
        before_full, ranks = partial & (_earlier_in_group(full, listed.rows) == 0), ranks // 2
        full &= _earlier_in_group(partial & ~before_full, listed.rows) == 0
    order = xp.argsort(3 * listed.rows + ranks, axis=-1, stable=True)

    def by_step(values: Any) -> Array:
        """With one more at the end, where an empty last row starts."""
        ordered = xp.take_along_axis(xp.broadcast_to(values, order.shape), order, axis=-1)
        return xp.pad(ordered, [(0, 0), (0, 0), (0, 1)])[:, :, None]

    start = np.searchsorted(np.sort(listed.rows), np.arange(rows)).astype(np.int32)
    full_start, full_stop, stop = (
        _count_by_group(flags, listed.rows, rows) + start for flags in (before_full, before_full | full, live)
    )
    stored = stored and stored._replace(index=by_step(stored.index))
    turns = turns and turns._replace(earlier=by_step(turns.earlier))
    start = xp.broadcast_to(start, stop.shape)
    return Schedule(start, full_start, full_stop, stop, by_step(listed.columns), stored, turns)


def _count_by_group(flags: Array, groups: np.ndarray, count: int) -> Array:
    if isinstance(flags, np.ndarray):
        counts = np.apply_along_axis(lambda x: np.bincount(groups[x], minlength=count), -1, flags)
        return counts.astype(np.int32)
    return jnp.zeros((*flags.shape[:2], count), np.int32).at[..., groups].add(flags.astype(np.int32))


def _earlier(flags: Array) -> Array:
    """How many flags are set before each, along the last axis."""
    counts, (*others, length) = flags.astype(np.int32), flags.shape
    if isinstance(counts, np.ndarray):
        return counts.cumsum(-1, dtype=np.int32) - counts
    # Under JAX 0.12.1, `jnp.cumsum` does not compile for a GPU at every size.
    window, padding = [*(1 for _ in others), length], [*((0, 0) for _ in others), (length - 1, 0)]
    return lax.reduce_window(counts, np.int32(0), lax.add, window, [1] * counts.ndim, padding) - counts


def _earlier_in_group(flags: Array, groups: np.ndarray) -> Array:
    """As `_earlier`, but counts only the flags of the same group."""
    order = np.argsort(groups, stable=True)
    earlier = _earlier(flags[..., order])
    return earlier[..., np.argsort(order)] - earlier[..., np.searchsorted(groups[order], groups)]


def _from_table(kinds: Array, in_order: bool) -> Schedule:
    """Plain ranges where each row's live and full tiles are unbroken, and lists of columns otherwise."""
    if isinstance(kinds, np.ndarray) and (ranges := _as_ranges(kinds)) is not None:
        return ranges
    xp = array_module(kinds)
    partial, full = kinds == TileKind.PARTIAL.value, kinds == TileKind.FULL.value
    live_count, ranks = (partial | full).sum(-1, dtype=np.int32), xp.where(partial, 0, xp.where(full, 1, 2))
    full_start, full_stop = partial.sum(-1, dtype=np.int32), live_count
    if in_order:  # Only the first run of full tiles is spared the mask's code.
        columns = np.arange(kinds.shape[-1], dtype=np.int32)
        is_before = columns < full.argmax(-1)[..., None]
        end = xp.where(partial & ~is_before, columns, len(columns)).min(-1, keepdims=True)
        full_start = (partial & is_before).sum(-1, dtype=np.int32)
        full_stop, ranks = full_start + (full & (columns < end)).sum(-1, dtype=np.int32), ranks // 2
    columns = xp.argsort(ranks, axis=-1, stable=True).astype(np.int32)
    if isinstance(kinds, np.ndarray):
        columns = columns[..., : max(int(live_count.max()), 1)]
    return Schedule(xp.zeros_like(live_count), full_start, full_stop, live_count, columns)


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
