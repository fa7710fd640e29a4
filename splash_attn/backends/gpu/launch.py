"""Launches a kernel through Pallas."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.backends.gpu.plan import Plan
from splash_attn.backends.gpu.smem import Ref

_TAKES_COST_ESTIMATE = "cost_estimate" in inspect.signature(plgpu.kernel).parameters  # Not in JAX 0.11.
_COMPILER_PARAMS = plgpu.CompilerParams(
    unsafe_no_auto_barriers=True,
    reduction_scratch_bytes=0,
    lowering_semantics=plgpu.LoweringSemantics.Lane,
)


def call_kernel(
    body: Callable[[Any, list[Ref], Any], None],
    plan: Plan,
    grid: tuple[int, int],
    operands: Any,
    results: Sequence[Any],
    scratch: Any,
) -> list[jax.Array]:
    """Calls `body(operands, results, scratch)` with refs, on a `grid` of axes "block" and "warpgroup".

    A result given as an array starts with that array's values, and one given as a type starts undefined.
    """
    operands = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, operands)
    is_new = [isinstance(result, jax.ShapeDtypeStruct) for result in results]

    def kernel(operands: Any, updated: list[Ref], *refs: Any) -> None:
        sources = iter(updated), iter(refs)
        body(operands, [next(sources[new]) for new in is_new], refs[-1])

    call = plgpu.kernel(
        kernel,
        out_type=list(itertools.compress(results, is_new)),
        scratch_types=[scratch],
        grid=grid[:1],
        grid_names=("block",),
        num_threads=grid[1],
        thread_name="warpgroup",
        kernel_name=f"splash_{plan.kernel}",
        interpret=plgpu.InterpretGPUParams() if plan.interpret is True else plan.interpret or None,
        compiler_params=dataclasses.replace(_COMPILER_PARAMS, approx_math=not plan.is_exact),
        **({"cost_estimate": plan.cost_estimate} if _TAKES_COST_ESTIMATE else {}),
    )

    @pl.run_state  # Unlike `jax.new_ref`, this leaves no effect for the caller's primitives to handle.
    def update(refs: list[Ref]) -> None:
        written = call(operands, [ref for ref, new in zip(refs, is_new, strict=True) if not new])
        for ref, value in zip(itertools.compress(refs, is_new), written, strict=True):
            ref[...] = value

    return update([jnp.zeros_like(x) if new else x for x, new in zip(results, is_new, strict=True)])
