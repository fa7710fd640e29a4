"""The split backward's dq kernel. One warpgroup sums each tile of dq, so it repeats exactly."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.backends.hopper import pipeline
from splash_attn.backends.hopper.pipeline import FIRST_SLOT, Ref, accumulator
from splash_attn.backends.hopper.plan import ROWS, Plan
from splash_attn.backends.hopper.query_rows import Queries, Scratch, key_tile, order_of, resident_tiles
from splash_attn.backends.hopper.row_statistics import MINUS_DELTA, SHIFT, BackwardOperands, weight_gain
from splash_attn.backends.hopper.softmax import PER_ROW, across_columns, times_slope, weights_of
from splash_attn.backends.hopper.work import Item, Launch, run_kernel
from splash_attn.scoring.scoring import Scoring


def dq(operands: BackwardOperands, scoring: Scoring, plan: Plan) -> jax.Array:
    order = order_of(plan, operands.q, operands.k)
    results = [jax.ShapeDtypeStruct(operands.q.shape, plan.dtype)]
    body = functools.partial(_kernel, scoring)
    return run_kernel(body, plan, order, operands, results=results, scratch=Scratch.of(plan))[0]


def _kernel(
    scoring: Scoring, launch: Launch, operands: BackwardOperands, results: Sequence[Ref], scratch: Scratch
) -> None:
    plan, tables = launch.plan, operands.tables

    def load(item: Item, begin: Callable[..., None], slot: jax.Array) -> jax.Array:
        begin(resident_tiles(plan, item, operands.q), resident_tiles(plan, item, operands.d_out))
        steps = tables.steps(item.batch, item.head, item.row)

        def load_step(step: jax.Array, slot: jax.Array) -> jax.Array:
            column, q_heads = tables.column(steps, step), operands.q.shape[2]
            scratch.values.load(slot, key_tile(plan, item, operands.v, column, q_heads))
            return scratch.keys.load(slot, key_tile(plan, item, operands.k, column, q_heads))

        return lax.fori_loop(steps.start, steps.stop, load_step, slot)

    def compute(warpgroup: jax.Array) -> None:
        scratch.keys.open()
        scratch.values.open()
        worker = _Worker(plan, scoring, operands, results[0], scratch, warpgroup)
        scratch.queue.consume(launch.order, worker.run, FIRST_SLOT)

    pipeline.specialise(plan, lambda: scratch.queue.produce(launch, load, FIRST_SLOT), compute)


@dataclasses.dataclass(frozen=True)
class _Worker:
    plan: Plan
    scoring: Scoring
    operands: BackwardOperands
    result: Ref
    scratch: Scratch
    warpgroup: jax.Array

    def run(self, item: Item, resident: jax.Array, slot: jax.Array) -> jax.Array:
        plan, tables, warpgroup = self.plan, self.operands.tables, self.warpgroup
        keys, values = self.scratch.keys, self.scratch.values
        queries = Queries.of(plan, item, warpgroup)
        steps = tables.steps(item.batch, item.head, item.row)
        shift, minus_delta = self._statistic(queries, SHIFT), self._statistic(queries, MINUS_DELTA)

        def d_scores(step: jax.Array, slot: jax.Array, products: Ref, d_weights: Ref) -> jax.Array:
            q, d_out = (tiles.at[warpgroup] for tiles in self.scratch.queue.ring.afresh(resident))
            plgpu.wgmma(products, q, keys.at(slot)[0].T)
            plgpu.wgmma(d_weights, d_out, values.at(slot)[0].T)
            scores = self.scoring.scores(plgpu.wgmma_accumulator_load(products, wait_n=1))
            scores = tables.apply(scores, steps, step, queries.offset)
            weights = times_slope(self.scoring, weights_of(self.scoring, scores, shift), scores)
            centred = d_weights[...] + minus_delta
            values.release(slot)
            return (weights * centred).astype(plan.dtype)

        def visit_keys(total: Ref) -> tuple[jax.Array, jax.Array]:
            def visit(step: jax.Array, slot: jax.Array) -> jax.Array:
                values.wait(slot)
                keys.wait(slot)
                ds = pl.run_scoped(functools.partial(d_scores, step, slot), *[accumulator(plan.block_kv)] * 2)
                plgpu.wgmma(total, ds, *keys.at(slot))
                plgpu.wgmma_wait(0)
                keys.release(slot)
                return keys.after(slot)

            next_slot = lax.fori_loop(steps.start, steps.stop, visit, slot)
            return total[...], next_slot

        total, next_slot = pl.run_scoped(visit_keys, accumulator(plan.head_dim))
        self.scratch.queue.ring.release(resident)
        result = total * (self.scoring.scale / weight_gain(plan.dtype)), queries.tile(self.result)
        pipeline.store(plan, self.scratch.staging.at[warpgroup], result)
        return next_slot

    def _statistic(self, queries: Queries, which: int) -> jax.Array:
        rows = self.operands.statistics.at[queries.batch, queries.head, which, pl.ds(queries.first, ROWS)]
        return across_columns(plgpu.load(rows, layout=PER_ROW, optimized=False), self.plan.block_kv)
