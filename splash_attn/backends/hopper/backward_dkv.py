"""The split backward's dk and dv kernel. One item sums a whole head group, so it repeats exactly."""

from __future__ import annotations

from collections.abc import Sequence

import jax

from splash_attn.backends.hopper.dkv_sums import sum_over_queries
from splash_attn.backends.hopper.key_rows import Scratch, order_of
from splash_attn.backends.hopper.plan import Plan
from splash_attn.backends.hopper.row_statistics import BackwardOperands
from splash_attn.backends.hopper.work import run_kernel


def dkv(operands: BackwardOperands, plan: Plan) -> Sequence[jax.Array]:
    results = [jax.ShapeDtypeStruct(operand.shape, plan.result_dtype) for operand in (operands.k, operands.v)]
    order = order_of(plan, operands.q.shape[:3], operands.k.shape[1])
    timetable = order.timetable(operands.tables.step_counts, plan.multiprocessors)
    return run_kernel(
        sum_over_queries,
        plan,
        order,
        operands,
        results=results,
        scratch=Scratch.of(plan),
        timetable=timetable,
    )
