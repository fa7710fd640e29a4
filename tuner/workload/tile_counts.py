"""Counts the live tiles of a mask whose values are all known."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from splash_attn.calls import known_mask
from splash_attn.masks import tiles
from splash_attn.masks.pattern import Pattern, TileKind


class TileCounts(NamedTuple):
    """`live` and `partial` are means over batch rows and heads."""

    live: float
    partial: float
    most_in_a_row: int
    most_in_a_column: int


def count_tiles(pattern: Pattern, block_q: int, block_kv: int) -> TileCounts:
    """Takes time linear in the length, unless some query's keys are not one interval."""
    if not known_mask.is_intervals(pattern):
        kinds = np.asarray(tiles.tile_kinds(pattern, block_q, block_kv))
        in_rows, in_columns = (np.count_nonzero(kinds, axis) for axis in (-1, -2))
        partial = np.count_nonzero(kinds == TileKind.PARTIAL.value, -1)
    else:
        bounds = tiles.interval_tile_bounds(pattern.visible_keys(), pattern.kv_len, block_q, block_kv)
        start, full_start, full_stop, stop = np.broadcast_arrays(*map(np.asarray, bounds))
        in_rows, partial = stop - start, stop - start - (full_stop - full_start)
        columns = tiles.tile_count(pattern.kv_len, block_kv) + 1
        entering, leaving = (np.bincount(x[0, 0], minlength=columns) for x in (start, stop))
        in_columns = np.cumsum(entering - leaving)
    live, partial = (float(counts.sum(-1, dtype=np.int64).mean()) for counts in (in_rows, partial))
    return TileCounts(live, partial, int(in_rows.max()), int(in_columns.max()))
