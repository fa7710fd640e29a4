"""Counts the live tiles of a mask whose values are all known."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from splash_attn.masks import tiles
from splash_attn.masks.pattern import KeyIntervals, Pattern, TileKind


class TileCounts(NamedTuple):
    """`live` and `partial` are means over batch rows and heads."""

    live: float
    partial: float
    most_in_a_row: int
    most_in_a_column: int


def key_intervals(pattern: Pattern) -> KeyIntervals:
    """`[batch or 1, heads or 1, q_len]`: what the band and the intervals allow."""
    seen = pattern.band.key_intervals(np.arange(pattern.q_len, dtype=np.int32)[None, None], pattern.kv_len)
    given = pattern.key_intervals()
    return seen if given is None else seen.intersect(given)


def count_tiles(pattern: Pattern, block_q: int, block_kv: int) -> TileCounts:
    """Takes time linear in the length, unless some query's keys are not one interval."""
    if pattern.needs_stored_tiles or pattern.segments is not None:
        kinds = np.asarray(tiles.tile_kinds(pattern, block_q, block_kv))
        in_rows, in_columns = (np.count_nonzero(kinds, axis) for axis in (-1, -2))
        partial = np.count_nonzero(kinds == TileKind.PARTIAL.value, -1)
    else:
        bounds = tiles.interval_tile_bounds(key_intervals(pattern), pattern.kv_len, block_q, block_kv)
        start, full_start, full_stop, stop = np.broadcast_arrays(*map(np.asarray, bounds))
        in_rows, partial = stop - start, stop - start - (full_stop - full_start)
        columns = tiles.tile_count(pattern.kv_len, block_kv) + 1
        entering, leaving = (np.bincount(x[0, 0], minlength=columns) for x in (start, stop))
        in_columns = np.cumsum(entering - leaving)
    live, partial = (float(counts.sum(-1, dtype=np.int64).mean()) for counts in (in_rows, partial))
    return TileCounts(live, partial, int(in_rows.max()), int(in_columns.max()))
