"""The fused backward: the dkv kernel, which also turns its score cotangents into dq.

Many items add to each tile of dq: by `dq_turns` with `Plan.adds_in_turn`, and otherwise by `dq_any_order`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from splash_attn.backends.gpu.key_rows import order_of, result_types, summed
from splash_attn.backends.gpu.operands import Operand
from splash_attn.backends.gpu.row_statistics import MINUS_DELTA, BackwardOperands, out_parts, row_statistics
from splash_attn.backends.gpu.sm90.bwd import dq_accumulator, dq_any_order, dq_turns, fused_plan, turn_sums
from splash_attn.backends.gpu.sm90.bwd.dkv_mainloop import sum_over_queries
from splash_attn.backends.gpu.sm90.bwd.prepostprocess import PrePostprocess, counters_needed
from splash_attn.backends.gpu.sm90.bwd.streamed_queries import Scratch
from splash_attn.backends.gpu.sm90.config.plan import HopperPlan
from splash_attn.backends.gpu.sm90.isa.pipeline import Assistants, Pipeline
from splash_attn.backends.gpu.sm90.persistent import Launch, run_kernel
from splash_attn.backends.gpu.smem import Ref
from splash_attn.core.backend import Cotangents, Inputs, Outputs, Settings
from splash_attn.support.rounding import round_up


class _Results(NamedTuple):
    dk: Any
    dv: Any
    statistics: Any
    """With `Plan.sums_delta`, the kernel completes them."""
    dq: Any
    sums: Any = None
    """The float32 dq, where the kernel casts it too. It is only the kernel's own to use."""


def fused(
    inputs: Inputs, outputs: Outputs, cotangents: Cotangents, plan: HopperPlan, settings: Settings
) -> Sequence[jax.Array]:
    """dq, dk, dv and the gradients of the terms."""
    if settings.block_sizes.heads_per_step_bwd is None:
        plan = fused_plan.spread(plan, inputs)
    plan = fused_plan.with_prepostprocess(fused_plan.with_lanes(plan, inputs), inputs)
    plan = fused_plan.with_folded_statistics(plan, inputs)
    statistics = row_statistics(outputs, cotangents, plan, plan.block_q)
    operands = BackwardOperands.of(inputs, cotangents.out, statistics, plan)
    tables, order = operands.tables, order_of(plan, operands.q.shape[:3], operands.k.shape[1])
    results, zeros = _result_types(operands, plan, outputs.out.dtype), operands.scorer.zeros()
    staging: Any = plan.dq_staging(results.dq.dtype) if plan.has_dq_warpgroup else None
    counters = counters_needed(order) if plan.sums_delta else 0
    if plan.adds_in_turn:
        staging = Pipeline.of([staging], writers=1, readers=1)
        counters += dq_turns.counters_needed(order, tables)
    numbers = None if plan.pairs_rows else order.longest_first(tables.step_counts, plan.multiprocessors)
    found = run_kernel(
        _kernel,
        plan,
        order,
        (operands._replace(statistics=None), out_parts(outputs, plan)),
        results=jax.tree.leaves((zeros, results)),
        scratch=(Scratch.of(plan), staging),
        longest_first=numbers,
        more_counters=counters,
    )
    terms, (dk, dv, _, dq, *_) = operands.scorer.finish(found[: len(zeros)]), found[len(zeros) :]
    if plan.adds_in_turn:
        return dq, summed(dk, operands, plan), summed(dv, operands, plan), *terms
    return dq if plan.sums_delta else dq * _dq_factor(operands, plan), dk, dv, *terms


def _result_types(operands: BackwardOperands, plan: HopperPlan, dtype: Any) -> _Results:
    def zeros_like(operand: Operand, block: int) -> jax.Array:
        batch, length, heads, dim = operand.shape
        length = round_up(length, block) if plan.interpret else length  # Its plain additions are not clipped.
        return jnp.zeros((batch, length, heads, dim), jnp.float32)

    (q, k, v), (dk, dv) = operands[:3], result_types(operands, plan)
    results = _Results(dk, dv, operands.statistics, jax.ShapeDtypeStruct(q.shape, dtype))
    if plan.adds_in_turn:
        if not (plan.sums_delta or operands.tables.visits_every_column):
            results = results._replace(dq=jnp.zeros(q.shape, dtype))
        return results._replace(
            sums=turn_sums.type_of(q.shape, plan.block_q) if k.shape[1] > plan.block_kv else None
        )
    if plan.adds_results:
        results = results._replace(dk=zeros_like(k, plan.block_kv), dv=zeros_like(v, plan.block_kv))
    if plan.sums_delta:
        return results._replace(sums=dq_accumulator.type_of(q.shape))
    return results._replace(dq=zeros_like(q, plan.block_q))


def _dq_factor(operands: BackwardOperands, plan: HopperPlan) -> float:
    return operands.scorer.scoring.scale / plan.weight_gain


def _kernel(launch: Launch, inputs: Any, refs: Sequence[Ref], scratch: tuple[Scratch, Any]) -> None:
    plan, terms = launch.plan, len(launch.plan.features.differentiated)
    out, results = inputs[1], _Results(*refs[terms:])
    operands = inputs[0].adding_to(refs[:terms])._replace(statistics=results.statistics)
    dq, factor, processing = Operand((results.dq,)), _dq_factor(operands, plan), None
    if plan.sums_delta:
        processing = PrePostprocess(
            launch.order,
            launch.counter,
            operands.tables,
            out=out[0].parts[0],
            out_remainder=out[1].parts[0],
            d_out=operands.d_out.parts[0],
            minus_delta=results.statistics.at[:, :, MINUS_DELTA],
            sums=results.sums,
            dq=results.dq,
            factor=factor,
            dq_warpgroups=plan.dq_warpgroups,
        )
        launch = dataclasses.replace(launch, gate=processing.wait_until_prepared)
    in_background = processing.run_in_background if processing else lambda: None
    assistants = Assistants(None, lambda _: in_background())
    adder = dq_any_order.Adder(operands.tables, scratch[0], dq, processing)
    if plan.adds_in_turn:
        turns = dq_turns.Turns(
            launch.order, operands.tables, *scratch, launch.counter, results.sums, dq, factor
        )
        assistants = Assistants(
            functools.partial(turns.make_pieces, processing),
            lambda warp: lax.cond(warp == 1, turns.send_pieces, in_background),
        )
    elif plan.has_dq_warpgroup:
        assistants = assistants._replace(warpgroup=functools.partial(adder.run, launch.order, scratch[1]))
    for_consumers = adder if plan.consumers_make_dq else None
    sum_over_queries(launch, operands, (results.dk, results.dv), scratch[0], assistants, for_consumers)
