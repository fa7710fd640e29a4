"""The fused backward: the dkv kernel, and one more warpgroup that turns its score cotangents into dq.

TMA adds each piece of dq into a float32 array, in an order that varies from run to run.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.backends.hopper import pipeline, wgmma
from splash_attn.backends.hopper.key_rows import Scratch, for_each_step, order_of, sum_over_queries
from splash_attn.backends.hopper.mask import Steps, Tables
from splash_attn.backends.hopper.operands import Operand
from splash_attn.backends.hopper.pipeline import FIRST_SLOT
from splash_attn.backends.hopper.plan import PANEL, ROWS, Plan
from splash_attn.backends.hopper.row_statistics import BackwardOperands, weight_gain
from splash_attn.backends.hopper.smem import Matrix, Ref, panel_width
from splash_attn.backends.hopper.work import Item, Launch, run_kernel, time_to_finish
from splash_attn.core.backend import Inputs
from splash_attn.masks.tiles import round_up, tile_count

_FEW_WAVES = 8  # With more items than this for each block, the last wave's idle blocks hardly matter.
_ADDING_STEPS = 2  # What an item pays to add its dk and dv in float32, in steps.
_MOST_PARTS = 16


def spread(plan: Plan, inputs: Inputs) -> Plan:
    """Cuts items into fewer heads, and then into parts, where there are too few to keep every SM busy."""
    (batch, q_heads, q_len, _), pattern = inputs.q.shape, inputs.pattern
    queries = batch, q_len, q_heads
    if order_of(plan, queries, pattern.kv_len).count >= _FEW_WAVES * plan.multiprocessors:
        return plan
    steps = Tables.of(pattern.host_part, plan).step_counts
    cuts = [(heads, 1) for heads in range(plan.heads - 1, 0, -1) if plan.heads % heads == 0]
    cuts += [(1, parts) for parts in range(2, min(_MOST_PARTS, int(steps.max())) + 1)]

    def time(plan: Plan) -> float:
        costs = order_of(plan, queries, pattern.kv_len).costs(steps) + plan.partial_results * _ADDING_STEPS
        if len(costs) >= _FEW_WAVES * plan.multiprocessors:
            return float(costs.sum() / plan.multiprocessors + costs.mean() / 2)
        return time_to_finish(np.sort(costs)[::-1], plan.multiprocessors)

    return min(
        [plan, *(dataclasses.replace(plan, heads=heads).in_parts(parts) for heads, parts in cuts)], key=time
    )


def gradients(operands: BackwardOperands, plan: Plan, dtype: Any) -> Sequence[jax.Array]:
    """dq, which is in `dtype`, and dk and dv."""
    q, k, v = operands[:3]

    def zeros_like(operand: Operand, block: int, dtype: Any = jnp.float32) -> jax.Array:
        batch, length, heads, dim = operand.shape
        length = round_up(length, block) if plan.interpret else length  # Its plain additions are not clipped.
        return jnp.zeros((batch, length, heads, dim), dtype)

    order = order_of(plan, q.shape[:3], k.shape[1])
    steps = operands.tables.step_counts
    # With a single tile of keys, each piece of dq is complete, and is written in its final form.
    adds = order.rows > 1
    is_fixed = isinstance(steps, np.ndarray) and not jax.tree.leaves(operands.tables.lengths)
    if not adds and is_fixed and (steps == tile_count(q.shape[1], plan.block_q)).all():
        results: list[Any] = [jax.ShapeDtypeStruct(q.shape, dtype)]
    else:
        results = [zeros_like(q, plan.block_q, jnp.float32 if adds else dtype)]
    for operand in (k, v):
        whole = jax.ShapeDtypeStruct(operand.shape, plan.result_dtype)
        results.append(zeros_like(operand, plan.block_kv) if plan.partial_results else whole)
    slots, staged = 2 * plan.staging_slots, results[0].dtype
    staging = Matrix.of((slots, ROWS, panel_width(staged)), staged, interpret=plan.interpret)
    timetable = order.timetable(steps, plan.multiprocessors)
    dq, dk, dv = run_kernel(
        _kernel,
        plan,
        order,
        operands,
        results=results,
        scratch=(Scratch.of(plan), staging),
        timetable=timetable,
    )
    return (dq * _dq_factor(operands, plan) if adds else dq), dk, dv


def _dq_factor(operands: BackwardOperands, plan: Plan) -> float:
    return operands.scoring.scale / weight_gain(plan)


def _kernel(
    launch: Launch, operands: BackwardOperands, results: Sequence[Ref], scratch: tuple[Scratch, Matrix]
) -> None:
    assist = functools.partial(_sum_dq, launch, operands, Operand((results[0],)), *scratch)
    sum_over_queries(launch, operands, results[1:], scratch[0], assist)


def _sum_dq(
    launch: Launch, operands: BackwardOperands, dq: Operand, scratch: Scratch, staging: Matrix
) -> None:
    plan, ring, resident_ring, adds = launch.plan, scratch.ds, scratch.queue.ring, launch.order.rows > 1
    assert ring is not None
    pieces = list(itertools.product(range(plan.block_q // ROWS), range(0, plan.head_dim, PANEL)))

    def visit(k: Matrix, steps: Steps, step: jax.Array, slot: jax.Array) -> jax.Array:
        first = operands.tables.column(steps, step) * plan.block_q
        (ds,) = ring.wait(slot)

        def piece(block: int, left: int) -> jax.Array:
            columns = k.columns(left // PANEL, min(PANEL, plan.head_dim - left))
            product = wgmma.multiply(ds.columns(block, ROWS).T, columns).wait()
            if (block, left) == pieces[-1]:
                ring.release(slot)
            return product if adds else product * _dq_factor(operands, plan)

        corners = [dq.at(steps.batch, steps.head, first + block * ROWS, left) for block, left in pieces]
        writer = pipeline.Writer(staging, [min(PANEL, plan.head_dim - left) for _, left in pieces], adds)
        for place, corner in zip(pieces, corners, strict=True):
            writer.write(piece(*place), corner)
        return ring.after(slot)

    def run(item: Item, resident: jax.Array, slot: jax.Array) -> jax.Array:
        k, _ = resident_ring.at(resident)
        slot = for_each_step(operands.tables, item, functools.partial(visit, k), slot)
        resident_ring.release(resident)
        return slot

    ring.open()
    scratch.queue.consume(launch.order, run, FIRST_SLOT)
