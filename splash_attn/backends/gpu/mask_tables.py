"""The schedule and the mask, as a kernel reads them from global memory."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.backends.gpu import mask_bits
from splash_attn.backends.gpu.fragments import ROWS, STRIP, load_across
from splash_attn.backends.gpu.mods.masks import BlockWords, MaskFunction
from splash_attn.backends.gpu.mods.terms import Grid, Place
from splash_attn.backends.gpu.operands import pad_axis
from splash_attn.backends.gpu.plan import Plan
from splash_attn.backends.gpu.smem import Matrix, Ref
from splash_attn.backends.tile.mask import batch_and_head, masked
from splash_attn.core.backend import Kernel
from splash_attn.masks import schedule as schedules
from splash_attn.masks.pattern import Array, Band, Lengths, Pattern, SegmentIds, array_module
from splash_attn.masks.tiles import interval_tile_bounds


class Steps(NamedTuple):
    """One row of the schedule, as scalars."""

    batch: jax.Array
    head: jax.Array
    row: jax.Array
    start: jax.Array
    full_start: jax.Array
    full_stop: jax.Array
    stop: jax.Array
    lengths: Lengths
    """This batch row's, as scalars."""

    def negated(self) -> Steps:
        """The same tiles, numbered so that counting up visits them from last to first."""
        stop, full_stop, full_start, start = (1 - bound for bound in self[3:7])
        return self._replace(start=start, full_start=full_start, full_stop=full_stop, stop=stop)

    def share(self, split: jax.Array, splits: int) -> Steps:
        if splits == 1:
            return self
        count = self.stop - self.start
        start, stop = (self.start + lax.div(count * edge, np.int32(splits)) for edge in (split, split + 1))
        return self._replace(start=start, stop=stop)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tables:
    """Arrays outside a kernel, and refs inside. Rows are whichever the plan holds: keys or queries."""

    plan: Plan = dataclasses.field(metadata={"static": True})
    band: Band = dataclasses.field(metadata={"static": True})
    q_len: int = dataclasses.field(metadata={"static": True})
    ragged_kv_len: int | None = dataclasses.field(metadata={"static": True})
    ragged_q_len: int | None = dataclasses.field(metadata={"static": True})
    """Only for a backward pass with a score function, which may be NaN past the last query."""
    all_full: bool = dataclasses.field(metadata={"static": True})
    visits_every_column: bool = dataclasses.field(metadata={"static": True})
    """Whether that is known before the call runs. Only with `Plan.adds_in_turn`."""
    bounds: Any
    columns: Any
    turns: Any
    intervals: Any
    segments: Any
    stored: Any
    """A fixed mask's partial tiles, as `mask_bits` packs them."""
    words: Any
    """A mask array, packed likewise."""
    blocks: BlockWords | None
    function: MaskFunction | None
    lengths: Lengths
    """Not part of `intervals`, nor of `bounds` unless there are `columns`: a kernel applies them itself."""

    @classmethod
    def of(cls, pattern: Pattern, plan: Plan) -> Tables:
        blocks, lengths = (plan.block_q, plan.block_kv), pattern.lengths or Lengths()
        words, kinds = (None, None) if pattern.dense is None else mask_bits.pack_array(pattern.dense, plan)
        schedule = _schedule(dataclasses.replace(pattern, dense=None), kinds, plan)
        bounds = array_module(*schedule).stack(schedule[:4], axis=-1).astype(np.int32)
        is_fixed = isinstance(bounds, np.ndarray) and pattern.lengths is None
        pattern = dataclasses.replace(pattern, dense=None, lengths=None)
        all_full = is_fixed and np.array_equal(bounds[..., 0::2], bounds[..., 1::2])
        intervals, segments = pattern.key_intervals(), pattern.segments
        if intervals is not None:
            intervals = jax.tree.map(lambda bound: pad_axis(bound, -1, plan.block_q), intervals)
        if segments is not None:
            q_ids, kv_ids = (pad_axis(ids, -1, block) for ids, block in zip(segments, blocks, strict=True))
            segments = SegmentIds(q_ids, kv_ids)
        if (stored := schedule.stored or schedules.stored_tiles(pattern, *blocks)) is not None:
            index = stored.index.swapaxes(-1, -2) if plan.holds_keys and not schedule.stored else stored.index
            stored = schedules.StoredTiles(mask_bits.pack(stored.tiles, plan), index)
        band = pattern.band.within(pattern.q_len, pattern.kv_len)
        ragged_kv_len = pattern.kv_len if pattern.kv_len % plan.block_kv else None
        sums_function = plan.features.program is not None and plan.kernel != Kernel.FORWARD
        ragged_q_len = pattern.q_len if sums_function and pattern.q_len % plan.block_q else None
        grid = Grid(plan, pattern.q_len, pattern.kv_len)
        programmed = BlockWords.of(pattern, grid), MaskFunction.of(pattern, grid)
        turns, all_full = schedule.turns, all_full and ragged_q_len is None
        visits_all = bool(is_fixed and turns and turns.visits.all())
        arrays = bounds, schedule.columns, turns, intervals, segments, stored, words, *programmed, lengths
        return cls(plan, band, pattern.q_len, ragged_kv_len, ragged_q_len, all_full, visits_all, *arrays)

    @property
    def step_counts(self) -> Any:
        return self.bounds[..., 3] - self.bounds[..., 0]

    def lengths_of(self, batch: jax.Array, head: jax.Array) -> Lengths:
        return jax.tree.map(lambda table: jnp.maximum(_for_head(table, batch, head)[...], 0), self.lengths)

    def steps(self, batch: jax.Array, head: jax.Array, row: jax.Array) -> Steps:
        bounds = _for_head(self.bounds, batch, head)
        lengths = self.lengths_of(batch, head)
        start, full_start, full_stop, stop = (bounds[row, field] for field in range(4))
        steps = Steps(batch, head, row, start, full_start, full_stop, stop, lengths)
        return self._directed(steps if self.columns is not None else self._within_lengths(steps))

    def _directed(self, steps: Steps) -> Steps:
        """From the schedule's numbers to the kernel's, or back."""
        return steps.negated() if self.plan.descends else steps

    def _entry(self, step: jax.Array) -> jax.Array:
        return 0 - step if self.plan.descends else step  # A warp's scalars have no unary minus.

    def _within_lengths(self, steps: Steps) -> Steps:
        axes = zip(steps.lengths, map(np.int32, (self.plan.block_q, self.plan.block_kv)), strict=True)
        (rows, height), (columns, width) = list(axes)[:: -1 if self.plan.holds_keys else 1]
        full_stop, stop = steps.full_stop, steps.stop
        if columns is not None:
            full_stop = jnp.minimum(full_stop, lax.div(columns, width))
            stop = jnp.minimum(stop, lax.div(jnp.minimum(columns, stop * width) + width - 1, width))
        if rows is not None:
            full_stop = jnp.where(rows < (steps.row + 1) * height, 0, full_stop)
            stop = jnp.where(rows <= steps.row * height, steps.start, stop)
        return steps._replace(
            full_stop=full_stop, stop=stop if columns is None else jnp.maximum(stop, steps.start)
        )

    def seen_from(self, steps: Steps, first: jax.Array) -> Steps:
        """Leaves out end steps in which the 64 queries from `first` on see no key, but keeps one."""
        if self.plan.block_q == ROWS:
            return steps
        steps = self._directed(steps)
        start, stop, width = steps.start, steps.stop, np.int32(self.plan.block_kv)
        if self.band.low is not None and self.columns is None:
            start = jnp.clip(lax.div(first + self.band.low, width), start, stop - 1)
        if self.band.high is not None and self.columns is None:
            stop = jnp.clip(lax.div(first + (ROWS - 1 + self.band.high), width) + 1, start + 1, stop)
        has_idle_rows = -self.q_len % self.plan.block_q >= ROWS
        if (q_len := _shorter(steps.lengths.q, self.q_len if has_idle_rows else None)) is not None:
            stop = jnp.where(first < q_len, stop, start + 1)
        return self._directed(steps._replace(start=start, stop=stop))

    def meets_band(self, steps: Steps, step: jax.Array, first: jax.Array) -> jax.Array:
        """Whether the band lets any query of a step see any of the 64 keys from `first` on."""
        distance, (low, high) = (
            first - self.column(steps, step) * self.plan.block_q,
            dataclasses.astuple(self.band),
        )
        return jnp.logical_and(
            low is None or distance + (ROWS - 1) >= low,
            high is None or distance - (self.plan.block_q - 1) <= high,
        )

    def blank_streamed(
        self, steps: Steps, step: jax.Array, *tiles: Matrix, start: Any = None, by_warp: bool = False
    ) -> None:
        """Zeroes what lies past the length or before `start`, since a weight of 0 does not cancel a NaN."""
        if (length := steps.lengths.q if self.plan.holds_keys else steps.lengths.kv) is not None:
            for tile in tiles:
                first = self.column(steps, step) * tile.height
                tile.keep_rows(length - first, None if start is None else start - first, by_warp=by_warp)

    def blank_resident(self, steps: Steps, first: jax.Array, *tiles: Matrix) -> None:
        if (length := steps.lengths.kv if self.plan.holds_keys else steps.lengths.q) is not None:
            for tile in tiles:
                tile.keep_rows(length - first)

    def column(self, steps: Steps, step: jax.Array) -> jax.Array:
        if self.columns is None:
            return self._entry(step)
        row = 0 if self._is_one_list else steps.row
        return _for_head(self.columns, steps.batch, steps.head)[row, self._entry(step)]

    def turn(self, steps: Steps, step: jax.Array) -> jax.Array:
        """How many earlier rows visit this step's column, with `Plan.adds_in_turn`."""
        (_, first_rows, earlier), column = self.turns, self.column(steps, step)
        if earlier is None:
            return steps.row - _for_head(first_rows, steps.batch, steps.head)[column]
        index = (0, step) if self._is_one_list else (steps.row, column)
        return _for_head(earlier, steps.batch, steps.head)[index]

    def visits(self, batch: jax.Array, head: jax.Array, column: jax.Array, lengths: Lengths) -> jax.Array:
        """How many rows visit a column in all, with `Plan.adds_in_turn`."""
        visits = _for_head(self.turns.visits, batch, head)[column]
        if self.turns.first_rows is None:  # Then the schedule has the lengths in it.
            return visits
        if lengths.kv is not None:
            height, first = (
                np.int32(self.plan.block_kv),
                _for_head(self.turns.first_rows, batch, head)[column],
            )
            keys = jnp.clip(lengths.kv - first * height, 0, visits * height)
            visits = lax.div(keys + (height - 1), height)
        return visits if lengths.q is None else jnp.where(column * self.plan.block_q < lengths.q, visits, 0)

    @property
    def _is_one_list(self) -> bool:
        """Whether all the rows share one list of steps, as those of a long and sparse mask do."""
        return self.columns is not None and self.columns.shape[2] < self.bounds.shape[2]

    def apply(self, scores: jax.Array, steps: Steps, step: jax.Array, offset: Any) -> jax.Array:
        """Sets masked pairs to -inf. `scores` are the rows of a tile from `offset` on."""
        if self.all_full:
            return scores

        is_partial = (step < steps.full_start) | (step >= steps.full_stop)
        if self.ragged_q_len is not None:
            q_tile = self.column(steps, step) if self.plan.holds_keys else steps.row
            is_partial |= q_tile == self.ragged_q_len // self.plan.block_q
        return lax.cond(
            is_partial,
            lambda: masked(scores, self._allowed(steps, step, offset, scores.shape[1])),
            lambda: scores,
        )

    def _allowed(self, steps: Steps, step: jax.Array, offset: Any, width: int) -> list[jax.Array]:
        plan, column = self.plan, self.column(steps, step)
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
        q_length = _shorter(steps.lengths.q, self.ragged_q_len)
        kv_length = _shorter(steps.lengths.kv, self.ragged_kv_len if self.intervals is None else None)
        allowed += [
            axis.below(end) for axis, end in ((queries, q_length), (keys, kv_length)) if end is not None
        ]
        if self.segments is not None:
            allowed.append(queries.values(of_head(self.segments.q)) == keys.values(of_head(self.segments.kv)))
        if self.stored is not None:
            entry = (0, self._entry(step)) if self._is_one_list else (steps.row, column)
            tile = self.stored.tiles.at[of_head(self.stored.index)[entry]]
            allowed.append(mask_bits.allowed(tile, 0 if plan.holds_keys else offset, offset, plan))
        if self.words is not None:
            words = of_head(self.words).at[steps.row if plan.holds_keys else column]
            allowed.append(mask_bits.allowed(words, queries.first, offset, plan))
        place = Place(steps.batch, steps.head, rows.first)
        return allowed + [part.allowed(place, columns.first) for part in (self.blocks, self.function) if part]


def _schedule(pattern: Pattern, array_kinds: Array | None, plan: Plan) -> schedules.Schedule:
    """Leaves the lengths out where it is made of ranges, which a kernel shortens for itself."""
    blocks, unpadded = (plan.block_q, plan.block_kv), dataclasses.replace(pattern, lengths=None)
    in_order = plan.adds_in_turn if plan.holds_keys else plan.is_invariant
    if array_kinds is not None:
        return schedules.schedule_within(
            array_kinds, pattern, *blocks, by_key=plan.holds_keys, in_order=in_order
        )
    if not plan.holds_keys and dataclasses.replace(unpadded, intervals=None).is_band:
        return schedules.Schedule(*interval_tile_bounds(unpadded.visible_keys(), pattern.kv_len, *blocks))
    build = schedules.schedule_by_key if plan.holds_keys else schedules.schedule_by_query
    if not jax.tree.leaves(unpadded):
        schedule = build(unpadded, *blocks, in_order=in_order)
        is_ranges = schedule.columns is None and (schedule.turns is None or schedule.turns.earlier is None)
        if is_ranges or pattern.lengths is None:
            return schedule
    return build(pattern, *blocks, in_order=in_order)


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

    def below(self, end: Any) -> jax.Array:
        room = lax.optimization_barrier(end - self.strip())
        return _join([room > left * self.number for left in range(0, self.width, STRIP)])

    def values(self, table: Ref) -> jax.Array:
        return load_across(table, self.first, self.number, self.width)


def _shorter(length: Any, other: int | None) -> Any:
    return length if other is None else other if length is None else jnp.minimum(length, other)


def _join(strips: list[jax.Array]) -> jax.Array:
    return lax.concatenate(strips, 1)


def _for_head(table: Ref, batch: jax.Array, head: jax.Array) -> Ref:
    return table.at[batch_and_head(table, batch, head)]
