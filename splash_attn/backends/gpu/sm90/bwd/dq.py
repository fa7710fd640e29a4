"""The split backward's dq kernel. One warpgroup sums each tile of dq, so it repeats exactly."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl

from splash_attn.backends.gpu import fragments, ptx
from splash_attn.backends.gpu.fragments import ROWS, across_columns, load_rows
from splash_attn.backends.gpu.mods.runs import in_runs
from splash_attn.backends.gpu.mods.scorer import dropped
from splash_attn.backends.gpu.operands import Operand
from splash_attn.backends.gpu.query_rows import Queries, Share, key_pieces, order_of
from splash_attn.backends.gpu.row_statistics import MINUS_DELTA, BackwardOperands, out_parts, shifts
from splash_attn.backends.gpu.sm90 import streamed_terms
from splash_attn.backends.gpu.sm90.bwd.streamed_delta import find_delta, load_out
from splash_attn.backends.gpu.sm90.config.plan import HopperPlan
from splash_attn.backends.gpu.sm90.isa import pipeline, wgmma
from splash_attn.backends.gpu.sm90.isa.pipeline import FIRST_SLOT, PingPong
from splash_attn.backends.gpu.sm90.persistent import Launch, run_kernel
from splash_attn.backends.gpu.sm90.streamed_keys import Scratch, load_terms, resident_corners
from splash_attn.backends.gpu.smem import Ref
from splash_attn.backends.gpu.tile_scheduler import Item
from splash_attn.core.backend import Outputs


def dq(operands: BackwardOperands, outputs: Outputs, plan: HopperPlan) -> Sequence[jax.Array]:
    """Also returns the row statistics, which now include `delta`, and then the terms' gradients."""
    results = [jax.ShapeDtypeStruct(operands.q.shape, plan.result_dtype), operands.statistics]
    inputs = operands._replace(statistics=None), out_parts(outputs, plan)
    order = order_of(plan, operands.q, operands.k)
    results += operands.scorer.zeros()
    dq, statistics, *sums = run_kernel(
        _kernel, plan, order, inputs, results=results, scratch=Scratch.of(plan)
    )
    return dq, statistics, *operands.scorer.finish(sums)


def _kernel(
    launch: Launch, inputs: tuple[BackwardOperands, Any], results: Sequence[Ref], scratch: Scratch
) -> None:
    operands, out = inputs[0]._replace(statistics=results[1]).adding_to(results[2:]), inputs[1]
    plan, tables, run = launch.plan, operands.tables, operands.scorer.run
    launch = dataclasses.replace(launch, order=in_runs(launch.order, run), run_length=run.length)

    def load(item: Item, begin: Callable[..., None], slot: jax.Array) -> jax.Array:
        begin(resident_corners(plan, item, operands.q), resident_corners(plan, item, operands.d_out))
        for part in out:
            slot = load_out(plan, scratch, item, part, slot)
        steps = tables.steps(item.batch, item.head, item.row)

        def load_step(step: jax.Array, slot: jax.Array) -> jax.Array:
            column, q_heads = tables.column(steps, step), operands.q.shape[2]
            scratch.values.load(slot, key_pieces(plan, steps, operands.v, column, q_heads))
            load_terms(operands.scorer, scratch, item, slot, column)
            return scratch.keys.load(slot, key_pieces(plan, steps, operands.k, column, q_heads))

        return lax.fori_loop(steps.start, steps.stop, load_step, slot)

    def compute(warpgroup: jax.Array) -> None:
        scratch.open()
        worker = _Worker(
            plan,
            operands,
            len(out),
            Operand((results[0],)),
            scratch,
            PingPong.start(plan, warpgroup),
            Share.of(plan, warpgroup),
        )
        scratch.queue.consume(launch.order, worker.run, FIRST_SLOT)

    pipeline.specialise(plan, lambda: scratch.queue.produce(launch, load, FIRST_SLOT), compute)


@dataclasses.dataclass(frozen=True)
class _Worker:
    plan: HopperPlan
    operands: BackwardOperands
    out_parts: int
    result: Operand
    scratch: Scratch
    ping_pong: PingPong
    share: Share

    def run(self, item: Item, resident: jax.Array, slot: jax.Array) -> jax.Array:
        plan, tables, scorer = self.plan, self.operands.tables, self.operands.scorer
        keys, values = self.scratch.keys, self.scratch.values
        queries = Queries.of(plan, item, self.share.block)
        steps = tables.steps(item.batch, item.head, item.row)
        q, d_out = (tiles[self.share.block] for tiles in self.scratch.queue.pipe.at(resident))
        tables.blank_resident(steps, queries.first, q, d_out)
        shift = [
            across_columns(x, plan.block_kv)
            for x in shifts(plan, functools.partial(self._statistic, queries))
        ]
        minus_delta = self._statistic(queries, MINUS_DELTA)
        for _ in range(self.out_parts):
            delta, slot = find_delta(plan, self.scratch, self.share.block, d_out, slot)
            minus_delta -= delta
        if plan.sums_delta:
            rows = queries.batch, queries.head, MINUS_DELTA, pl.ds(queries.first, ROWS)
            self.operands.statistics[rows] = minus_delta
        minus_delta = across_columns(minus_delta, plan.block_kv)
        terms = scorer.rows(queries.place)

        def visit(step: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            total, slot = state
            (v,) = values.wait(slot)
            copied = streamed_terms.wait(self.scratch.terms, plan, slot, self.share.block)
            tile = terms.tile(copied, lambda: tables.column(steps, step))
            if plan.stages == 1 and steps.lengths.kv is None:  # The keys' slot freed last, so they come late.
                d_weights = wgmma.multiply(d_out, v.T)
                (k,) = keys.wait(slot)
                products = wgmma.multiply(q, k.T).wait()
            else:
                (k,) = keys.wait(slot)
                tables.blank_streamed(steps, step, k, v)
                self.ping_pong.take()
                issued, d_weights = wgmma.multiply(q, k.T), wgmma.multiply(d_out, v.T)
                self.ping_pong.give()
                products = issued.wait(in_flight=1)
            scores = scorer.scoring.scores(products)
            _, sloped = tile.weights(scores, lambda x: tables.apply(x, steps, step, queries.offset), shift)
            if not plan.interpret:  # Or ptxas waits for the weights' cotangents before it finds the weights.
                sloped = lax.optimization_barrier(sloped)
                ptx.hold_back(step)
            centred = dropped(d_weights.wait(), tile.dropout_factors()) + minus_delta
            values.release(slot)
            ds = fragments.in_parts(
                tile.cotangents(scores, sloped, centred, self.share.first_panel), plan.dtype, plan.parts
            )
            streamed_terms.release(self.scratch.terms, plan, slot)
            total = wgmma.multiply(ds, self.share.columns(k), total, widest=plan.widest_product).wait()
            keys.release(slot)
            return total, keys.after(slot)

        total, slot = lax.fori_loop(steps.start, steps.stop, visit, (fragments.zeros(self.share.width), slot))
        self.scratch.queue.pipe.release(resident)
        result = (
            total * (scorer.scoring.scale / plan.weight_gain),
            queries.corner(self.result, self.share.first_panel),
        )
        pipeline.store(self.scratch.staging[self.ping_pong.warpgroup], result)
        return slot

    def _statistic(self, queries: Queries, which: int) -> jax.Array:
        return load_rows(self.operands.statistics.at[queries.batch, queries.head, which], queries.first)
