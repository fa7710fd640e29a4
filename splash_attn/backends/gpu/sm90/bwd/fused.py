"""The fused backward: the dkv kernel, and one more warpgroup that turns its score cotangents into dq.

TMA adds each piece of dq into a float32 array, in an order that varies from run to run.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from splash_attn.backends.gpu.fragments import ROWS
from splash_attn.backends.gpu.key_rows import for_each_step, order_of
from splash_attn.backends.gpu.mask_tables import Steps
from splash_attn.backends.gpu.operands import Operand
from splash_attn.backends.gpu.row_statistics import MINUS_DELTA, BackwardOperands, out_parts, row_statistics
from splash_attn.backends.gpu.sm90.bwd import dq_accumulator, fused_plan
from splash_attn.backends.gpu.sm90.bwd.dkv_mainloop import sum_over_queries
from splash_attn.backends.gpu.sm90.bwd.prepostprocess import PrePostprocess, counters_needed
from splash_attn.backends.gpu.sm90.bwd.streamed_queries import Scratch
from splash_attn.backends.gpu.sm90.config.plan import HopperPlan
from splash_attn.backends.gpu.sm90.isa import pipeline, wgmma
from splash_attn.backends.gpu.sm90.isa.pipeline import FIRST_SLOT
from splash_attn.backends.gpu.sm90.persistent import Launch, run_kernel
from splash_attn.backends.gpu.smem import PANEL, Matrix, Ref, panel_width
from splash_attn.backends.gpu.tile_scheduler import Item
from splash_attn.core.backend import Cotangents, Inputs, Outputs, Settings
from splash_attn.support.rounding import round_up, tile_count


class _Results(NamedTuple):
    dk: Any
    dv: Any
    dq: Any
    sums: Any = None
    """With `PrePostprocess`, the float32 dq. It and the row statistics are only the kernel's own to use."""
    statistics: Any = None


def gradients(
    inputs: Inputs, outputs: Outputs, cotangents: Cotangents, plan: HopperPlan, settings: Settings
) -> Sequence[jax.Array]:
    """dq, dk, dv and the gradients of the terms."""
    if settings.block_sizes.heads_per_step_bwd is None:
        plan = fused_plan.spread(plan, inputs)
    plan = fused_plan.with_prepostprocess(plan, inputs)
    statistics = row_statistics(outputs, cotangents, plan, plan.block_q)
    operands = BackwardOperands.of(inputs, cotangents.out, statistics, plan)
    order, steps = order_of(plan, operands.q.shape[:3], operands.k.shape[1]), operands.tables.step_counts
    results = _result_types(operands, plan, outputs.out.dtype)
    staged = (results.sums or results.dq).dtype
    staging = Matrix.of((2 * plan.staging_slots, ROWS, panel_width(staged)), staged, interpret=plan.interpret)
    read = operands._replace(statistics=None) if plan.sums_delta else operands, out_parts(outputs, plan)
    zeros = operands.scorer.zeros()
    found = run_kernel(
        _kernel,
        plan,
        order,
        read,
        results=jax.tree.leaves((zeros, results)),
        scratch=(Scratch.of(plan), staging),
        longest_first=order.longest_first(steps, plan.multiprocessors),
        more_counters=counters_needed(order) if plan.sums_delta else 0,
    )
    terms, (dk, dv, dq, *_) = operands.scorer.finish(found[: len(zeros)]), found[len(zeros) :]
    return (dq * _dq_factor(operands, plan) if order.rows > 1 and not plan.sums_delta else dq), dk, dv, *terms


def _result_types(operands: BackwardOperands, plan: HopperPlan, dtype: Any) -> _Results:
    def zeros_like(operand: Operand, block: int, dtype: Any = jnp.float32) -> jax.Array:
        batch, length, heads, dim = operand.shape
        length = round_up(length, block) if plan.interpret else length  # Its plain additions are not clipped.
        return jnp.zeros((batch, length, heads, dim), dtype)

    (q, k, v), steps = operands[:3], operands.tables.step_counts
    dk, dv = (
        zeros_like(x, plan.block_kv) if plan.partial_results else jax.ShapeDtypeStruct(x.shape, dtype)
        for x in (k, v)
    )
    if plan.sums_delta:
        dq = jax.ShapeDtypeStruct(q.shape, dtype)
        return _Results(dk, dv, dq, dq_accumulator.type_of(q.shape), operands.statistics)
    if k.shape[1] > plan.block_kv:
        return _Results(dk, dv, zeros_like(q, plan.block_q))
    # With a single tile of keys, each piece of dq is complete, and is written in its final form.
    is_fixed = isinstance(steps, np.ndarray) and not jax.tree.leaves(operands.tables.lengths)
    writes_all = is_fixed and (steps == tile_count(q.shape[1], plan.block_q)).all()
    return _Results(
        dk, dv, jax.ShapeDtypeStruct(q.shape, dtype) if writes_all else zeros_like(q, plan.block_q, dtype)
    )


def _dq_factor(operands: BackwardOperands, plan: HopperPlan) -> float:
    return operands.scorer.scoring.scale / plan.weight_gain


def _kernel(launch: Launch, inputs: Any, refs: Sequence[Ref], scratch: tuple[Scratch, Matrix]) -> None:
    terms = len(launch.plan.features.differentiated)
    operands, out, results = inputs[0].adding_to(refs[:terms]), inputs[1], _Results(*refs[terms:])
    dq, processing = Operand((results.dq,)), None
    if launch.plan.sums_delta:
        operands = operands._replace(statistics=results.statistics)
        processing = PrePostprocess(
            launch.order,
            launch.counter,
            out=out[0].parts[0],
            out_remainder=out[1].parts[0],
            d_out=operands.d_out.parts[0],
            minus_delta=results.statistics.at[:, :, MINUS_DELTA],
            q_lengths=operands.tables.lengths.q,
            sums=results.sums,
            dq=results.dq,
            factor=_dq_factor(operands, launch.plan),
        )
        launch = dataclasses.replace(launch, gate=processing.wait_until_prepared)
    sum_dq = functools.partial(_sum_dq, launch, operands, dq, processing, *scratch)
    assistants = pipeline.Assistants(sum_dq, None if processing is None else processing.run_in_background)
    sum_over_queries(launch, operands, (results.dk, results.dv), scratch[0], assistants)


def _sum_dq(
    launch: Launch,
    operands: BackwardOperands,
    dq: Operand,
    processing: PrePostprocess | None,
    scratch: Scratch,
    staging: Matrix,
) -> None:
    plan, pipe, resident_pipe, adds = launch.plan, scratch.ds, scratch.queue.pipe, launch.order.rows > 1
    assert pipe is not None
    pieces = list(itertools.product(range(plan.block_q // ROWS), range(0, plan.head_dim, PANEL)))

    def visit(k: Matrix, steps: Steps, step: jax.Array, slot: jax.Array) -> jax.Array:
        first = operands.tables.column(steps, step) * plan.block_q
        (ds,) = pipe.wait(slot)

        def piece(block: int, left: int) -> jax.Array:
            columns = k.columns(left // PANEL, min(PANEL, plan.head_dim - left))
            product = wgmma.multiply(ds.columns(block, ROWS).T, columns).wait()
            if (block, left) == pieces[-1]:
                pipe.release(slot)
            return product if adds else product * _dq_factor(operands, plan)

        writer = pipeline.Writer(staging, [min(PANEL, plan.head_dim - left) for _, left in pieces], adds)
        for number, (block, left) in enumerate(pieces):
            top, product = first + block * ROWS, piece(block, left)
            if processing is None:
                writer.write(product, dq.at(steps.batch, steps.head, top, left))
            else:
                rows = processing.sums.at[steps.batch, steps.head, pl.ds(top, ROWS)]
                dq_accumulator.add(
                    rows, dq.shape[1] - top, left, product, staging, slot * len(pieces) + number
                )
        return pipe.after(slot)

    def run(item: Item, resident: jax.Array, slot: jax.Array) -> jax.Array:
        k, _ = resident_pipe.at(resident)
        if processing is not None:
            processing.help_prepare(item)
        slot = for_each_step(operands.tables, item, functools.partial(visit, k), slot)
        resident_pipe.release(resident)
        if processing is not None:
            processing.finish(item)
        return slot

    pipe.open()
    scratch.queue.consume(launch.order, run, FIRST_SLOT)
    if processing is not None:
        processing.help_cast()
