"""The forward kernel. While one tile's weights meet its values, the next tile's softmax runs."""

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

from splash_attn.backends.hopper import pipeline, ptx
from splash_attn.backends.hopper.mask import Steps, Tables
from splash_attn.backends.hopper.operands import from_kernel, to_kernel
from splash_attn.backends.hopper.pipeline import FIRST_SLOT, Ref, Turns, accumulator
from splash_attn.backends.hopper.plan import ROWS, Plan
from splash_attn.backends.hopper.query_rows import Queries, Scratch, key_tile, order_of, resident_tiles
from splash_attn.backends.hopper.softmax import RunningSoftmax, across_columns
from splash_attn.backends.hopper.work import Item, Launch, divide, run_kernel
from splash_attn.core.backend import Inputs, Outputs
from splash_attn.scoring.scoring import Scoring


class _Operands(NamedTuple):
    q: Ref
    k: Ref
    v: Ref
    sinks: Ref | None
    tables: Tables


def attend(inputs: Inputs, plan: Plan, parts: int = 1) -> Outputs:
    """With several `parts`, each takes a share of the keys, and the batch axis is `parts` times as long."""
    q, k, v = map(to_kernel, inputs[:3])
    batch, q_heads, q_len, _ = inputs.q.shape
    order = order_of(plan, q, k, parts)
    results = [
        jax.ShapeDtypeStruct((parts * batch, q.shape[1], q_heads, plan.head_dim_v), plan.result_dtype),
        jax.ShapeDtypeStruct((parts * batch, q_heads, order.rows * plan.block_q), jnp.float32),
    ]
    operands = _Operands(q, k, v, inputs.scoring.sinks, Tables.of(inputs.pattern, plan))
    body = functools.partial(_kernel, inputs.scoring)
    out, logsumexp = run_kernel(body, plan, order, operands, results=results, scratch=Scratch.of(plan))
    return Outputs(from_kernel(out, q_len, inputs.v.shape[-1]), logsumexp[..., :q_len])


def _kernel(
    scoring: Scoring, launch: Launch, operands: _Operands, results: Sequence[Ref], scratch: Scratch
) -> None:
    def copy() -> None:
        scratch.queue.produce(launch, functools.partial(_load, launch, operands, scratch), FIRST_SLOT)

    def compute(warpgroup: jax.Array) -> None:
        scratch.keys.open()
        scratch.values.open()
        worker = _Worker(launch, scoring, operands, results, scratch, Turns.start(launch.plan, warpgroup))
        scratch.queue.consume(launch.order, worker.run, FIRST_SLOT)

    pipeline.specialise(launch.plan, copy, compute)


def _steps(launch: Launch, tables: Tables, item: Item) -> Steps:
    steps, parts = tables.steps(item.batch, item.head, item.row), launch.order.parts
    if parts == 1:
        return steps
    count = steps.stop - steps.start
    start, stop = (steps.start + divide(count * part, parts)[0] for part in (item.part, item.part + 1))
    return steps._replace(start=start, stop=stop)


def _load(
    launch: Launch,
    operands: _Operands,
    scratch: Scratch,
    item: Item,
    begin: Callable[..., None],
    slot: jax.Array,
) -> jax.Array:
    """Values trail their keys by a step, as they do in use."""
    plan, tables = launch.plan, operands.tables
    begin(resident_tiles(plan, item, operands.q))
    steps = _steps(launch, tables, item)

    def tile(ref: Ref, step: jax.Array) -> Ref:
        return key_tile(plan, item, ref, tables.column(steps, step), operands.q.shape[2])

    def load_step(step: jax.Array, slot: jax.Array) -> jax.Array:
        @pl.when(step + 1 < steps.stop)
        def _() -> None:
            scratch.keys.load(scratch.keys.after(slot), tile(operands.k, step + 1))

        return scratch.values.load(slot, tile(operands.v, step))

    @pl.when(steps.start < steps.stop)
    def _() -> None:
        scratch.keys.load(slot, tile(operands.k, steps.start))

    return lax.fori_loop(steps.start, steps.stop, load_step, slot)


class _Progress(NamedTuple):
    """`weights` have yet to meet the values in `slot`."""

    softmax: RunningSoftmax
    weights: jax.Array
    slot: jax.Array


@dataclasses.dataclass(frozen=True)
class _Worker:
    launch: Launch
    scoring: Scoring
    operands: _Operands
    results: Sequence[Ref]
    scratch: Scratch
    turns: Turns

    def run(self, item: Item, resident: jax.Array, slot: jax.Array) -> jax.Array:
        plan, queue, keys = self.launch.plan, self.scratch.queue, self.scratch.keys
        queries = Queries.of(plan, item, self.turns.warpgroup)
        steps = _steps(self.launch, self.operands.tables, item)
        q = queue.ring.buffers[0].at[resident, self.turns.warpgroup]

        def softmax_of(products: jax.Array, step: jax.Array, softmax: RunningSoftmax, slot: jax.Array) -> Any:
            scores = self.operands.tables.apply(self.scoring.scores(products), steps, step, queries.offset)
            updated = lax.optimization_barrier(softmax.update(scores, self.scoring))
            # Awaited here, since the branch keeps the assembler from moving the softmax later.
            pl.when(step + 1 < steps.stop)(lambda: plgpu.barrier_wait(keys.full.at[keys.after(slot)]))
            return updated

        def visit_keys(total: Ref) -> tuple[jax.Array, RunningSoftmax, jax.Array]:
            softmax, weights, _ = softmax_of(
                self._first_products(q, slot), steps.start, RunningSoftmax.empty(), slot
            )
            step = functools.partial(self._step, q, total, softmax_of)
            last = lax.fori_loop(
                steps.start + 1, steps.stop, step, _Progress(softmax, weights.astype(plan.dtype), slot)
            )
            queue.ring.release(resident)
            plgpu.wgmma(total, last.weights, *self.scratch.values.wait(last.slot))
            out = total[...]
            self.scratch.values.release(last.slot)
            return out, last.softmax, self.scratch.values.after(last.slot)

        def see_nothing() -> tuple[jax.Array, RunningSoftmax, jax.Array]:
            queue.ring.release(resident)
            zeros = plgpu.layout_cast(jnp.zeros((ROWS, plan.head_dim_v), jnp.float32), plgpu.Layout.WGMMA)
            return zeros, RunningSoftmax.empty(), slot

        out, softmax, next_slot = lax.cond(
            steps.start < steps.stop,
            lambda: pl.run_scoped(visit_keys, accumulator(plan.head_dim_v)),
            see_nothing,
        )
        self._write(item, queries, out, softmax)
        return next_slot

    def _first_products(self, q: Ref, slot: jax.Array) -> jax.Array:
        (k,) = self.scratch.keys.wait(slot)

        def multiply(products: Ref) -> jax.Array:
            plgpu.wgmma(products, q, k.T)
            return products[...]

        products = pl.run_scoped(multiply, accumulator(self.launch.plan.block_kv))
        self.scratch.keys.release(slot)
        return products

    def _step(
        self, q: Ref, total: Ref, softmax_of: Callable[..., Any], step: jax.Array, last: _Progress
    ) -> _Progress:
        plan, keys, values = self.launch.plan, self.scratch.keys, self.scratch.values
        slot = keys.after(last.slot)

        def multiply(products: Ref) -> jax.Array:
            (k,) = keys.at(slot)
            self.turns.take()
            plgpu.wgmma(products, q, k.T)
            plgpu.wgmma(total, last.weights, *values.wait(last.slot))
            self.turns.give()
            return plgpu.wgmma_accumulator_load(products, wait_n=1)

        products = pl.run_scoped(multiply, accumulator(plan.block_kv))
        keys.release(slot)
        softmax, weights, shrink = softmax_of(products, step, last.softmax, slot)
        out = total[...]
        values.release(last.slot)
        needed = True if plan.interpret else ptx.any_below_one(shrink)
        rescaled = lax.cond(needed, lambda: out * across_columns(shrink, plan.head_dim_v), lambda: out)
        pipeline.overwrite(plan, total, rescaled)
        return _Progress(softmax, weights.astype(plan.dtype), slot)

    def _write(self, item: Item, queries: Queries, out: jax.Array, softmax: RunningSoftmax) -> None:
        plan, sinks = self.launch.plan, self.operands.sinks
        sink = None if sinks is None else sinks[item.batch if sinks.shape[0] > 1 else 0, queries.head]
        normaliser, logsumexp = softmax.finish(sink)
        out_ref, logsumexp_ref = self.results
        queries = queries._replace(batch=item.part * self.launch.order.batch + item.batch)
        logsumexp_ref[queries.batch, queries.head, pl.ds(queries.first, ROWS)] = logsumexp
        out *= across_columns(normaliser, plan.head_dim_v)
        pipeline.store(plan, self.scratch.staging.at[self.turns.warpgroup], (out, queries.tile(out_ref)))
