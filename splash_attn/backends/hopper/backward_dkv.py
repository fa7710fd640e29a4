"""The split backward's dk and dv kernel. One item sums a whole head group, so it repeats exactly."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax

from splash_attn.backends.hopper.key_rows import Scratch, order_of, sum_over_queries
from splash_attn.backends.hopper.plan import Plan
from splash_attn.backends.hopper.row_statistics import BackwardOperands
from splash_attn.backends.hopper.work import run_kernel
from splash_attn.scoring.scoring import Scoring


def dkv(operands: BackwardOperands, scoring: Scoring, plan: Plan) -> Sequence[jax.Array]:
    results = [jax.ShapeDtypeStruct(array.shape, plan.dtype) for array in (operands.k, operands.v)]
    body = functools.partial(sum_over_queries, scoring)
    order = order_of(plan, operands)
    timetable = order.timetable(operands.tables.step_counts)
    return run_kernel(
        body, plan, order, operands, results=results, scratch=Scratch.of(plan), timetable=timetable
    )
