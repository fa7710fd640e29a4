"""The main loop of the dkv and fused kernels, which sums dk and dv over the queries.

Scores are transposed, keys on rows, so that the weights feed the next products straight from registers.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.backends.gpu import fragments, ptx
from splash_attn.backends.gpu.fragments import PER_COLUMN, ROWS, Parts, across_rows
from splash_attn.backends.gpu.key_rows import for_each_step, result_corner
from splash_attn.backends.gpu.mask_tables import Steps
from splash_attn.backends.gpu.mods.scorer import Tile, dropped
from splash_attn.backends.gpu.mods.terms import Place
from splash_attn.backends.gpu.operands import Corner, Operand
from splash_attn.backends.gpu.row_statistics import MINUS_DELTA, SHIFT, BackwardOperands, shifts
from splash_attn.backends.gpu.sm90 import streamed_terms
from splash_attn.backends.gpu.sm90.bwd import folded_statistics
from splash_attn.backends.gpu.sm90.bwd.dq_any_order import Adder
from splash_attn.backends.gpu.sm90.bwd.streamed_queries import Scratch
from splash_attn.backends.gpu.sm90.config.plan import HopperPlan
from splash_attn.backends.gpu.sm90.isa import pipeline, wgmma
from splash_attn.backends.gpu.sm90.isa.pipeline import FIRST_SLOT, PingPong, Pipeline
from splash_attn.backends.gpu.sm90.persistent import Launch
from splash_attn.backends.gpu.smem import PANEL, Matrix, Ref
from splash_attn.backends.gpu.softmax import exponent_factor, times_slope, weights_of
from splash_attn.backends.gpu.tile_scheduler import Item, divide
from splash_attn.core.backend import Kernel

_MASK_REGISTERS = 48  # What a mask that is read from memory takes, with the scalars.

type Totals = dict[str, jax.Array]
"""Those of `"dk"` and `"dv"` that a warpgroup sums."""


def sum_over_queries(
    launch: Launch,
    operands: BackwardOperands,
    results: Sequence[Ref],
    scratch: Scratch,
    assist: pipeline.Assistants = pipeline.Assistants(),  # noqa: B008
    adder: Adder | None = None,
) -> None:
    """Writes dk and dv to `results`, which are of `key_rows.result_types`, or adds to them.

    With an `adder`, the consumers also make dq.
    """
    plan = launch.plan
    kind = _PairedWorker if plan.passes_weights else _FoldedWorker if plan.folds_statistics else _Worker

    def load_step(steps: Steps, step: jax.Array, slot: jax.Array) -> jax.Array:
        column = operands.tables.column(steps, step)
        first = column * plan.block_q
        corners = (operand.at(steps.batch, steps.head, first) for operand in (operands.q, operands.d_out))
        statistics = operands.statistics.at[steps.batch, steps.head]
        if plan.folds_statistics:
            factor = exponent_factor(operands.scorer.scoring)
            statistics = folded_statistics.fetch(statistics, first, plan.block_q, factor)
        else:
            statistics = statistics.at[:, pl.ds(first, plan.block_q)]
        following = scratch.queries.load(slot, *corners, statistics)
        if scratch.terms is not None:
            places = [_place(plan, steps, offset) for offset in range(0, plan.block_kv, ROWS)]
            streamed_terms.load(scratch.terms, operands.scorer, slot, places, column)
        return following

    def load(item: Item, begin: Callable[..., None], slot: jax.Array) -> jax.Array:
        begin(*(_key_corner(operands, item, operand) for operand in (operands.k, operands.v)))
        return for_each_step(operands.tables, item, load_step, slot)

    def compute(warpgroup: jax.Array) -> None:
        for pipe in filter(None, (scratch.queries, scratch.terms, scratch.ds if adder else None)):
            pipe.open()
        ping_pong = PingPong.start(plan, warpgroup)

        def work(offset: Any, **wanted: Ref) -> None:
            if scratch.weights is not None and "dk" in wanted:
                scratch.weights.open()
            worker = kind(plan, operands, scratch, ping_pong, offset, wanted, adder)
            scratch.queue.consume(launch.order, worker.run, _Slots(FIRST_SLOT, FIRST_SLOT))

        dk, dv = results
        if plan.shares_keys:
            lax.cond(warpgroup == 0, lambda: work(0, dk=dk), lambda: work(0, dv=dv))
        else:
            work(warpgroup * ROWS, dk=dk, dv=dv)
        if adder and adder.processing:
            adder.processing.help_cast()

    pipeline.specialise(plan, lambda: scratch.queue.produce(launch, load, FIRST_SLOT), compute, assist)


def _key_corner(
    operands: BackwardOperands, item: Item, operand: Operand, offset: Any = 0, left: Any = 0
) -> Corner:
    kv_head, _ = divide(item.head, operands.q.shape[2] // operands.k.shape[2])
    return operand.at(item.batch, kv_head, item.row * operands.tables.plan.block_kv + offset, left)


def _place(plan: HopperPlan, steps: Steps, offset: Any) -> Place:
    return Place(steps.batch, steps.head, steps.row * plan.block_kv + offset)


class _Slots(NamedTuple):
    queries: Any
    passed: Any
    """In the pipeline of `ds` or of `weights`."""


class _Tiles(NamedTuple):
    k: Matrix
    v: Matrix
    q: Matrix
    d_out: Matrix
    statistics: Ref

    def statistic(self, which: int) -> jax.Array:
        return across_rows(plgpu.load(self.statistics.at[which], layout=PER_COLUMN))


@dataclasses.dataclass(frozen=True)
class _Worker:
    plan: HopperPlan
    operands: BackwardOperands
    scratch: Scratch
    ping_pong: PingPong
    offset: Any
    """Of this warpgroup's keys in the tile."""
    results: dict[str, Ref]
    adder: Adder | None

    def run(self, item: Item, resident: jax.Array, slots: _Slots) -> _Slots:
        plan, tables, pipe = self.plan, self.operands.tables, self.scratch.queue.pipe
        k, v = (tile.rows(self.offset, ROWS) for tile in pipe.at(resident))
        first = item.row * plan.block_kv + self.offset
        tables.blank_resident(tables.steps(item.batch, item.head, item.row), first, k, v)
        widths = {name: plan.group_width(result.shape[-1]) for name, result in self.results.items()}
        totals = {name: fragments.zeros(width) for name, width in widths.items()}
        group = item.split if plan.column_groups > 1 else 0
        self.ping_pong.take()
        visit: Any = functools.partial(self._step, k, v, group)
        if plan.drifts and not tables.band.is_open:
            visit = functools.partial(self._if_seen, visit, first)
        if self.adder is None:
            totals, slots = for_each_step(tables, item, visit, (totals, slots))
        else:
            totals, slots = self.adder.for_each_step(
                item, resident, self.ping_pong.warpgroup, slots.passed, visit, (totals, slots)
            )
        self.ping_pong.give()
        pipe.release(resident)
        factors = {"dk": self.operands.scorer.scoring.scale / plan.weight_gain, "dv": 1 / plan.weight_gain}
        results = [
            (
                totals[name] * factors[name],
                self._corner(result, item, group * widths[name]),
            )
            for name, result in self.results.items()
        ]
        pipeline.store(self.scratch.staging[self.ping_pong.warpgroup], *results, add=plan.adds_results)
        return slots

    def _corner(self, result: Ref, item: Item, left: Any) -> Corner:
        if self.plan.adds_results:
            return _key_corner(self.operands, item, Operand((result,)), self.offset, left)
        return result_corner(self.plan, result, item, self.offset, left)

    def _step(
        self, k: Matrix, v: Matrix, group: Any, steps: Steps, step: jax.Array, state: tuple[Totals, _Slots]
    ) -> tuple[Totals, _Slots]:
        (totals, slots), plan, queries, pipe = state, self.plan, self.scratch.queries, self.scratch.ds
        tables, scorer = self.operands.tables, self.operands.scorer
        terms = scorer.rows(_place(plan, steps, self.offset))
        tiles = self._wait_for_tiles(k, v, steps, step, slots.queries)
        issued: dict[str, wgmma.Product] = {}

        def add_to(name: str, left: Parts, right: Matrix) -> wgmma.Product:
            width = totals[name].shape[1]
            columns = right.columns(group * (width // PANEL), width)
            return wgmma.multiply(left, columns, totals[name], widest=plan.widest_product)

        products = wgmma.multiply(tiles.k, tiles.q.T, mirrored=True)
        self.ping_pong.give()
        copied = streamed_terms.wait(self.scratch.terms, plan, slots.queries, self.offset >> 6)
        tile = terms.tile(copied, lambda: tables.column(steps, step))
        if pipe is not None and "dk" in totals and self.adder is None:
            # Early, since ptxas moves nothing across a wait, and has much to overlap after this one.
            pipe.reserve(slots.passed)
        shift = shifts(plan, tiles.statistic)
        scores = scorer.scoring.scores(products.wait())
        weights, sloped = tile.weights(scores, lambda x: tables.apply(x, steps, step, self.offset), shift)
        sloped = self._narrowed(sloped)
        if self._is_short_of_registers and not plan.interpret:
            ptx.hold_back(step)
        # With two sets of weights, there is no room for their cotangents until one is spent.
        dv_first = scorer.slopes_weights or plan.parts > 1 or "dk" not in totals
        if "dv" in totals and dv_first:
            totals = totals | {
                "dv": add_to("dv", self._split(dropped(weights, tile.dropout_factors())), tiles.d_out).wait()
            }
        if "dk" in totals:
            centred, factors = self._centred(tiles, tile)
            if self._must_widen_late and not plan.interpret:
                ptx.hold_back(step)
                sloped = lax.optimization_barrier(sloped)
            sloped = self._widened(sloped)
            ds = self._split(tile.cotangents(scores, sloped, centred, group))
            rounded = self._split(dropped(sloped, factors))
            if pipe is None:  # Or `_share` fences the reads of the statistics and terms.
                ptx.fence_smem(plan.interpret)
            self.ping_pong.take()
            if "dv" in totals and not dv_first:
                issued["dv"] = add_to("dv", rounded, tiles.d_out)
            issued["dk"] = add_to("dk", ds, tiles.q)
            if pipe is not None:
                slots = slots._replace(passed=self._share(pipe, ds, slots.passed))
        else:
            ptx.fence_smem(plan.interpret)
            self.ping_pong.take()
        streamed_terms.release(self.scratch.terms, plan, slots.queries, is_fenced=True)
        totals = totals | {name: product.wait() for name, product in issued.items()}
        queries.release(slots.queries)
        return totals, slots._replace(queries=queries.after(slots.queries))

    def _wait_for_tiles(self, k: Matrix, v: Matrix, steps: Steps, step: jax.Array, slot: jax.Array) -> _Tiles:
        tiles = _Tiles(k, v, *self.scratch.queries.wait(slot))
        self.operands.tables.blank_streamed(steps, step, tiles.q, tiles.d_out)
        return tiles

    @property
    def _is_short_of_registers(self) -> bool:
        """Whether ptxas, if it overlapped the weights with their cotangents, would run out of registers and
        make every WGMMA synchronous."""
        plan, tables = self.plan, self.operands.tables
        if plan.register_limit - plan.tile_registers >= _MASK_REGISTERS:
            return False
        # The fused kernel has just enough for all but these.
        is_costly = tables.intervals is not None or tables.function is not None or plan.features.has_dropout
        return is_costly or plan.kernel == Kernel.DKV

    @property
    def _must_widen_late(self) -> bool:
        """With no mask's branch in the loop, ptxas widens the weights early, which gains 1% but can likewise
        leave it no registers. Only the commonest fused kernel is known to have just enough."""
        plan, features = self.plan, self.plan.features
        if features.has_dropout:  # Then it is widening late that leaves none.
            return False
        is_commonest = plan.sums_delta and not (plan.adds_in_turn or plan.partial_results or features.program)
        return self.operands.tables.all_full and plan.has_dq_warpgroup and not is_commonest

    def _if_seen(
        self, visit: Any, first: jax.Array, steps: Steps, step: jax.Array, state: tuple[Totals, _Slots]
    ) -> tuple[Totals, _Slots]:
        def pass_over() -> tuple[Totals, _Slots]:
            (totals, slots), queries = state, self.scratch.queries
            for pipe in filter(None, (queries, self.scratch.terms)):
                pipe.pass_over(slots.queries)
            return totals, slots._replace(queries=queries.after(slots.queries))

        is_seen = self.operands.tables.meets_band(steps, step, first)
        return lax.cond(is_seen, lambda: visit(steps, step, state), pass_over)

    def _narrowed(self, sloped: jax.Array) -> jax.Array:
        """Only 16-bit values leave room for the next product. float16 loses the least, but a function's slope
        could overflow it."""
        if self.plan.parts > 1:
            return sloped
        is_unbounded = self.operands.scorer.slopes_weights and self.plan.features.has_slope
        return lax.optimization_barrier(sloped.astype(self.plan.dtype if is_unbounded else jnp.float16))

    def _widened(self, weights: jax.Array) -> jax.Array:
        """If the next product takes the narrow type, LLVM would keep both widths, and there is no room."""
        wide = weights.astype(jnp.float32)
        return lax.optimization_barrier(wide) if self.plan.dtype == "float16" else wide

    def _centred(self, tiles: _Tiles, tile: Tile) -> tuple[jax.Array, jax.Array | None]:
        """The weights' cotangents, less their weighted mean, and dropout's factors."""
        if self.operands.scorer.dropout is None:
            return wgmma.multiply(tiles.v, tiles.d_out.T, tiles.statistic(MINUS_DELTA)).wait(), None
        d_weights, factors = wgmma.multiply(tiles.v, tiles.d_out.T).wait(), tile.dropout_factors()
        return dropped(d_weights, factors) + tiles.statistic(MINUS_DELTA), factors

    def _split(self, value: jax.Array) -> Parts:
        return fragments.in_parts(value, self.plan.dtype, self.plan.parts)

    def _share(self, pipe: Pipeline, ds: Parts, slot: jax.Array) -> jax.Array:
        if self.adder is not None:  # Late, since the other consumer frees the slot at the end of its step.
            pipe.reserve(slot)
        pipe.buffers[0][slot].rows(self.offset, ROWS).write(*ds)
        ptx.fence_smem(self.plan.interpret)
        pipe.publish(slot)
        return pipe.after(slot)


class _FoldedWorker(_Worker):
    """For `folds_statistics`. The products come with the shift and `delta` already subtracted."""

    def _step(
        self, k: Matrix, v: Matrix, group: Any, steps: Steps, step: jax.Array, state: tuple[Totals, _Slots]
    ) -> tuple[Totals, _Slots]:
        (totals, slots), queries, pipe = state, self.scratch.queries, self.scratch.ds
        assert pipe is not None
        tables, factor = self.operands.tables, exponent_factor(self.operands.scorer.scoring)
        *_, q, d_out, statistics = self._wait_for_tiles(k, v, steps, step, slots.queries)
        products = wgmma.multiply(k, q.T, wgmma.ColumnOffsets(statistics, SHIFT), mirrored=True)
        self.ping_pong.give()
        pipe.reserve(slots.passed)
        scores = tables.apply(products.wait(), steps, step, self.offset)
        # The next product starts as soon as enough of the weights are narrowed to leave it registers.
        middle = self.plan.block_q * 3 // 4
        first = self._narrowed(jnp.exp2(scores[:, :middle] * factor))
        ptx.hold_back(step)
        centred = wgmma.multiply(v, d_out.T, wgmma.ColumnOffsets(statistics, MINUS_DELTA))
        rest = self._narrowed(jnp.exp2(lax.optimization_barrier(scores[:, middle:]) * factor))
        weights = self._widened(lax.concatenate([first, rest], 1))
        ds, rounded = self._split(centred.wait() * weights), self._split(weights)
        self.ping_pong.take()
        dv = wgmma.multiply(rounded, d_out, totals["dv"], widest=self.plan.widest_product)
        dk = wgmma.multiply(ds, q, totals["dk"], widest=self.plan.widest_product)
        passed = self._share(pipe, ds, slots.passed)
        totals = {"dv": dv.wait(), "dk": dk.wait()}
        queries.release(slots.queries)
        return totals, _Slots(queries.after(slots.queries), passed)


class _PairedWorker(_Worker):
    """One of two on the same keys. The one that sums dv finds the weights, and the other their cotangents."""

    def _step(
        self, k: Matrix, v: Matrix, group: Any, steps: Steps, step: jax.Array, state: tuple[Totals, _Slots]
    ) -> tuple[Totals, _Slots]:
        (totals, slots), queries, pipe = state, self.scratch.queries, self.scratch.weights
        assert pipe is not None
        ((name, total),), tables, scoring = totals.items(), self.operands.tables, self.operands.scorer.scoring
        tiles = self._wait_for_tiles(k, v, steps, step, slots.queries)

        def add(left: jax.Array, right: Matrix) -> wgmma.Product:
            width = total.shape[1]
            return wgmma.multiply(self._split(left), right.columns(group * (width // PANEL), width), total)

        if name == "dv":
            products, shift = wgmma.multiply(k, tiles.q.T), shifts(self.plan, tiles.statistic)
            pipe.reserve(slots.passed)
            scores = tables.apply(scoring.scores(products.wait()), steps, step, 0)
            weights = weights_of(scoring, scores, *shift)
            pipe.buffers[0][slots.passed].write(times_slope(scoring, weights, scores))
            pipe.publish(slots.passed)
            product = add(weights, tiles.d_out)
        else:
            centred = wgmma.multiply(v, tiles.d_out.T, tiles.statistic(MINUS_DELTA))
            sloped = pipe.wait(slots.passed)[0].read().astype(jnp.float32)
            product = add(centred.wait() * sloped, tiles.q)
            pipe.release(slots.passed)
        totals = {name: product.wait()}
        ptx.fence_smem(self.plan.interpret)  # The statistics were read by threads, and TMA refills them.
        queries.release(slots.queries)
        return totals, _Slots(queries.after(slots.queries), pipe.after(slots.passed))
