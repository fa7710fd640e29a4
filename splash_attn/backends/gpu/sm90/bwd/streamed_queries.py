"""The pipelines of the dkv and fused kernels."""

from __future__ import annotations

from typing import NamedTuple

from splash_attn.backends.gpu.sm90 import streamed_terms
from splash_attn.backends.gpu.sm90.config.plan import HopperPlan
from splash_attn.backends.gpu.sm90.isa.pipeline import Pipeline
from splash_attn.backends.gpu.sm90.persistent import Queue, make_queue
from splash_attn.backends.gpu.smem import Matrix


class Scratch(NamedTuple):
    queue: Queue
    queries: Pipeline
    """Each slot has q, the output's cotangent and the row statistics."""
    staging: Matrix
    ds: Pipeline | None
    """The scores' cotangents, on their way to the warpgroups that make dq."""
    weights: Pipeline | None
    """With `HopperPlan.passes_weights`."""
    terms: Pipeline | None

    @classmethod
    def of(cls, plan: HopperPlan) -> Scratch:
        buffers = plan.buffers()
        queries = Pipeline.of([*buffers["streamed"], buffers["statistics"]], readers=plan.warpgroups)
        ds = (
            Pipeline.of(buffers["ds"], writers=plan.row_blocks, readers=plan.dq_warpgroups)
            if "ds" in buffers
            else None
        )
        weights = Pipeline.of(buffers["weights"], writers=1, readers=1) if plan.passes_weights else None
        return cls(
            make_queue(plan), queries, buffers["staging"], ds, weights, streamed_terms.pipeline_of(plan)
        )
