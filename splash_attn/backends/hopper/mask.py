"""The schedule and the mask, as a kernel reads them from global memory."""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.backends.hopper.operands import pad_axis
from splash_attn.backends.hopper.pipeline import Ref
from splash_attn.backends.hopper.plan import ROWS, Plan
from splash_attn.backends.hopper.softmax import PER_COLUMN, PER_ROW, STRIP, across_columns, across_rows
from splash_attn.masks import schedule as schedules
from splash_attn.masks.pattern import Band, Pattern, SegmentIds
from splash_attn.support.axes import array_module


class Steps(NamedTuple):
    """One row of the schedule, as scalars."""

    batch: jax.Array
    head: jax.Array
    row: jax.Array
    start: jax.Array
    full_start: jax.Array
    full_stop: jax.Array
    stop: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tables:
    """Arrays outside a kernel, and refs inside. Rows are whichever the plan holds: keys or queries."""

    plan: Plan = dataclasses.field(metadata={"static": True})
    band: Band = dataclasses.field(metadata={"static": True})
    ragged_kv_len: int | None = dataclasses.field(metadata={"static": True})
    all_full: bool = dataclasses.field(metadata={"static": True})
    bounds: Any
    columns: Any
    intervals: Any
    segments: Any
    stored: Any

    @classmethod
    def of(cls, pattern: Pattern, plan: Plan) -> Tables:
        blocks = plan.block_q, plan.block_kv
        build = schedules.schedule_by_key if plan.holds_keys else schedules.schedule_by_query
        schedule = build(pattern, *blocks)
        bounds = array_module(*schedule).stack(schedule[:4], axis=-1).astype(np.int32)
        all_full = isinstance(bounds, np.ndarray) and np.array_equal(bounds[..., 0::2], bounds[..., 1::2])
        intervals, segments = pattern.key_intervals(), pattern.segments
        if intervals is not None:
            intervals = jax.tree.map(lambda bound: pad_axis(bound, -1, plan.block_q), intervals)
        if segments is not None:
            q_ids, kv_ids = (pad_axis(ids, -1, block) for ids, block in zip(segments, blocks, strict=True))
            segments = SegmentIds(q_ids, kv_ids)
        if (stored := schedules.stored_tiles(pattern, *blocks)) is not None:
            stored = stored._replace(tiles=stored.tiles.astype(np.int8))
            if plan.holds_keys:
                stored = jax.tree.map(lambda array: array.swapaxes(-1, -2), stored)
        band = pattern.band.within(pattern.q_len, pattern.kv_len)
        ragged_kv_len = pattern.kv_len if pattern.kv_len % plan.block_kv else None
        return cls(plan, band, ragged_kv_len, all_full, bounds, schedule.columns, intervals, segments, stored)

    @property
    def step_counts(self) -> Any:
        return self.bounds[..., 3] - self.bounds[..., 0]

    def steps(self, batch: jax.Array, head: jax.Array, row: jax.Array) -> Steps:
        bounds = _for_head(self.bounds, batch, head)
        return Steps(batch, head, row, *(bounds[row, field] for field in range(4)))

    def column(self, steps: Steps, step: jax.Array) -> jax.Array:
        if self.columns is None:
            return step
        return _for_head(self.columns, steps.batch, steps.head)[steps.row, step]

    def apply(self, scores: jax.Array, steps: Steps, step: jax.Array, offset: Any) -> jax.Array:
        """Sets masked pairs to -inf. `scores` are the rows of a tile from `offset` on."""
        if self.all_full:
            return scores

        def masked() -> jax.Array:
            allowed = self._allowed(steps, self.column(steps, step), offset, scores.shape[1])
            return (
                jnp.where(functools.reduce(operator.and_, allowed), scores, -jnp.inf) if allowed else scores
            )

        return lax.cond((step < steps.full_start) | (step >= steps.full_stop), masked, lambda: scores)

    def _allowed(self, steps: Steps, column: jax.Array, offset: Any, width: int) -> list[jax.Array]:
        plan = self.plan
        rows = _Axis(0, steps.row * (plan.block_kv if plan.holds_keys else plan.block_q) + offset, width)
        columns = _Axis(1, column * width, width)
        queries, keys = (columns, rows) if plan.holds_keys else (rows, columns)
        band = self.band.transposed() if plan.holds_keys else self.band

        def of_head(table: Ref) -> Ref:
            return _for_head(table, steps.batch, steps.head)

        allowed = []
        # Each strip's bound differs by a constant, so a pair costs one comparison and no register.
        distance = lax.optimization_barrier(columns.strip() - rows.strip())
        if band.low is not None:
            allowed.append(_join([distance >= band.low - left for left in range(0, width, STRIP)]))
        if band.high is not None:
            allowed.append(_join([distance <= band.high - left for left in range(0, width, STRIP)]))
        if self.intervals is not None:
            start, stop = (queries.values(of_head(bound)) for bound in self.intervals)
            positions = keys.positions()
            allowed += [positions >= start, positions < stop]
        elif self.ragged_kv_len is not None:
            allowed.append(keys.positions() < self.ragged_kv_len)
        if self.segments is not None:
            allowed.append(queries.values(of_head(self.segments.q)) == keys.values(of_head(self.segments.kv)))
        if self.stored is not None:
            tile = self.stored.tiles.at[of_head(self.stored.index)[steps.row, column], pl.ds(offset, ROWS)]
            allowed.append(
                plgpu.load(tile, layout=plgpu.Layout.WGMMA, optimized=False).astype(jnp.int32) != 0
            )
        return allowed


class _Axis(NamedTuple):
    """The rows or the columns of a warpgroup's scores, which begin at position `first`."""

    number: int
    first: jax.Array
    width: int

    def strip(self) -> jax.Array:
        return self.first + plgpu.broadcasted_iota(
            jnp.int32, (ROWS, STRIP), self.number, layout=plgpu.Layout.WGMMA
        )

    def positions(self) -> jax.Array:
        strip = lax.optimization_barrier(self.strip())  # Or every position is kept in a register for good.
        return _join([strip + left * self.number for left in range(0, self.width, STRIP)])

    def values(self, table: Ref) -> jax.Array:
        if self.number == 0:
            rows = plgpu.load(table.at[pl.ds(self.first, ROWS)], layout=PER_ROW, optimized=False)
            return across_columns(rows, self.width)
        return across_rows(
            plgpu.load(table.at[pl.ds(self.first, self.width)], layout=PER_COLUMN, optimized=False)
        )


def _join(strips: list[jax.Array]) -> jax.Array:
    return lax.concatenate(strips, 1)


def _for_head(table: Ref, batch: jax.Array, head: jax.Array) -> Ref:
    return table.at[batch if table.shape[0] > 1 else 0, head if table.shape[1] > 1 else 0]
