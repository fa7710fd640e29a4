"""The fused backward: the dkv kernel, and one more warpgroup that turns its score cotangents into dq.

The copy engine adds each piece of dq into a float32 array, in an order that varies from run to run.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.backends.hopper import pipeline
from splash_attn.backends.hopper.key_rows import Scratch, for_each_step, order_of, sum_over_queries
from splash_attn.backends.hopper.mask import Steps
from splash_attn.backends.hopper.operands import tile_of
from splash_attn.backends.hopper.pipeline import FIRST_SLOT, Ref, accumulator
from splash_attn.backends.hopper.plan import ROWS, Plan
from splash_attn.backends.hopper.row_statistics import BackwardOperands, weight_gain
from splash_attn.backends.hopper.work import Item, Launch, run_kernel
from splash_attn.masks.tiles import round_up
from splash_attn.scoring.scoring import Scoring


def gradients(operands: BackwardOperands, scoring: Scoring, plan: Plan) -> Sequence[jax.Array]:
    """dq, dk and dv."""
    q, k, v = operands[:3]

    def zeros_like(array: jax.Array, block: int) -> jax.Array:
        batch, length, heads, dim = array.shape
        length = round_up(length, block) if plan.interpret else length  # Its plain additions are not clipped.
        return jnp.zeros((batch, length, heads, dim), jnp.float32)

    results: list[Any] = [zeros_like(q, plan.block_q)]
    for array in (k, v):
        results.append(
            zeros_like(array, plan.block_kv)
            if plan.partial_results
            else jax.ShapeDtypeStruct(array.shape, plan.dtype)
        )
    order = order_of(plan, operands, dq_bytes=4 * q.shape[1] * plan.head_dim)
    scratch = Scratch.of(plan), plan.buffers()["dq_staging"]
    body, timetable = functools.partial(_kernel, scoring), order.timetable(operands.tables.step_counts)
    dq, dk, dv = run_kernel(
        body, plan, order, operands, results=results, scratch=scratch, timetable=timetable
    )
    return [array.astype(plan.dtype) for array in (dq * (scoring.scale / weight_gain(plan.dtype)), dk, dv)]


def _kernel(
    scoring: Scoring,
    launch: Launch,
    operands: BackwardOperands,
    results: Sequence[Ref],
    scratch: tuple[Scratch, Ref],
) -> None:
    assist = functools.partial(_sum_dq, launch, operands, results[0], *scratch)
    sum_over_queries(scoring, launch, operands, results[1:], scratch[0], assist)


def _sum_dq(launch: Launch, operands: BackwardOperands, dq: Ref, scratch: Scratch, staging: Ref) -> None:
    plan, ring, resident_ring = launch.plan, scratch.ds, scratch.queue.ring
    assert ring is not None
    pieces = list(itertools.product(range(plan.block_q // ROWS), range(0, plan.head_dim, ROWS)))
    slots = plan.staging_slots if len(pieces) % plan.staging_slots == 0 else 1

    def visit(resident: jax.Array, steps: Steps, step: jax.Array, slot: jax.Array) -> jax.Array:
        first = operands.tables.column(steps, step) * plan.block_q
        k, _ = resident_ring.afresh(resident)
        (ds,) = ring.wait(slot)
        for number, (block, left) in enumerate(pieces):
            piece = _product(ds.at[block].T, k.at[:, pl.ds(left, ROWS)])
            if number == len(pieces) - 1:
                ring.release(slot)
            destination = tile_of(dq, steps.batch, steps.head, first + block * ROWS).at[:, pl.ds(left, ROWS)]
            pipeline.send(
                plan, staging.at[number % slots], (piece, destination), in_flight=slots - 1, add=True
            )
        return ring.after(slot)

    def run(item: Item, resident: jax.Array, slot: jax.Array) -> jax.Array:
        slot = for_each_step(operands, item, functools.partial(visit, resident), slot)
        resident_ring.release(resident)
        return slot

    ring.open()
    scratch.queue.consume(launch.order, run, FIRST_SLOT)


def _product(left: Ref, right: Ref) -> jax.Array:
    def multiply(total: Ref) -> jax.Array:
        plgpu.wgmma(total, left, right)
        return total[...]

    return pl.run_scoped(multiply, accumulator(ROWS))
