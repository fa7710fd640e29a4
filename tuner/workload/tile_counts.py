"""Counts the live tiles of a mask whose values are all known."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from splash_attn.inspect import known_mask
from splash_attn.masks import tiles
from splash_attn.masks.pattern import KeyIntervals, Pattern, TileKind
from splash_attn.support.rounding import tile_count


class TileCounts(NamedTuple):
    """`live` and `partial` are means over batch rows and heads."""

    live: float
    partial: float
    most_in_a_row: int
    most_in_a_column: int


class TileCounter:
    """Takes time linear in the length, unless some query's keys are not one interval."""

    def __init__(self, pattern: Pattern) -> None:
        self._pattern = pattern
        self._visible = pattern.visible_keys() if known_mask.is_intervals(pattern) else None
        self._extremes = functools.cache(self._find_extremes)
        self.count = functools.cache(self._count)

    def _count(self, block_q: int, block_kv: int) -> TileCounts:
        kv_len = self._pattern.kv_len
        if self._visible is None:
            kinds = known_mask.tile_kinds(self._pattern, block_q, block_kv)
            in_rows, in_columns = (np.count_nonzero(kinds, axis) for axis in (-1, -2))
            partial = np.count_nonzero(kinds == TileKind.PARTIAL.value, -1)
        else:
            bounds = tiles.interval_tile_bounds(self._extremes(block_q), kv_len, 2, block_kv)
            start, full_start, full_stop, stop = map(np.asarray, bounds)
            in_rows, partial = stop - start, stop - start - (full_stop - full_start)
            columns = tile_count(kv_len, block_kv) + 1
            entering, leaving = (np.bincount(x[0, 0], minlength=columns) for x in (start, stop))
            in_columns = np.cumsum(entering - leaving)
        live, partial = (float(counts.sum(-1, dtype=np.int64).mean()) for counts in (in_rows, partial))
        return TileCounts(live, partial, int(in_rows.max()), int(in_columns.max()))

    def _find_extremes(self, block_q: int) -> KeyIntervals:
        """Two queries that stand for each tile of them: one sees what any does, and one what all do."""
        assert self._visible is not None
        visible = KeyIntervals(*np.broadcast_arrays(*self._visible))
        first, full_first, full_end, end = tiles.interval_tile_bounds(
            visible, self._pattern.kv_len, block_q, 1
        )
        pairs = (np.stack(each, axis=-1) for each in ((first, full_first), (end, full_end)))
        return KeyIntervals(*(each.reshape(*each.shape[:2], -1) for each in pairs))
