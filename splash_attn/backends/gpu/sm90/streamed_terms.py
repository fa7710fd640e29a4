"""The pipeline that brings each step's windows of a function's terms. It moves in step with the operands'."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.backends.gpu import ptx
from splash_attn.backends.gpu.mods.scorer import Scorer
from splash_attn.backends.gpu.mods.terms import Place
from splash_attn.backends.gpu.sm90.config.plan import HopperPlan
from splash_attn.backends.gpu.sm90.isa.pipeline import Pipeline, copies, copies_per_slot
from splash_attn.backends.gpu.smem import Matrix, part_of


def pipeline_of(plan: HopperPlan) -> Pipeline | None:
    """Its scratch types."""
    if not (buffers := plan.buffers()["terms"]):
        return None
    counts = (copies_per_slot([x]) if isinstance(x, Matrix) else plan.row_blocks for x in buffers)
    return Pipeline.of(buffers, readers=plan.warpgroups, writers=sum(counts))


def load(pipe: Pipeline, scorer: Scorer, slot: jax.Array, places: Sequence[Place], column: jax.Array) -> None:
    """Starts to copy a step's windows, for each block of rows."""
    left = column * scorer.plan.width
    pipe.reserve(slot)
    for number, buffer in zip(scorer.plan.features.streamed, pipe.at(slot), strict=True):
        for block, place in enumerate(places):
            for window, part in copies(scorer.terms.window(number, place, left), part_of(buffer, block)):
                plgpu.copy_gmem_to_smem(window, part, pipe.full.at[slot])


def wait(pipe: Pipeline | None, plan: HopperPlan, slot: jax.Array, block: Any) -> dict[int, Any]:
    """One block of rows' windows, as `Rows.tile` takes them."""
    buffers = [] if pipe is None else pipe.wait(slot)
    return {n: part_of(buffer, block) for n, buffer in zip(plan.features.streamed, buffers, strict=True)}


def release(pipe: Pipeline | None, plan: HopperPlan, slot: jax.Array, *, is_fenced: bool = False) -> None:
    """The threads' reads of the slot must be fenced off from the TMA copy that refills it."""
    if pipe is not None:
        if not is_fenced:
            ptx.fence_smem(plan.interpret)
        pipe.release(slot)
