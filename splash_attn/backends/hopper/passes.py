"""The two passes: which kernels each one runs."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import jax

from splash_attn.backends.hopper import backward_dkv, backward_dq, backward_fused, few_queries
from splash_attn.backends.hopper.forward import attend
from splash_attn.backends.hopper.operands import from_kernel
from splash_attn.backends.hopper.plan import Plan
from splash_attn.backends.hopper.row_statistics import BackwardOperands, row_statistics
from splash_attn.backends.hopper.softmax import Logits
from splash_attn.core.backend import Cotangents, Gradients, Inputs, Kernel, Outputs, Problem, Settings


def forward(inputs: Inputs, settings: Settings) -> Outputs:
    logits, problem = Logits(settings.scale, settings.soft_cap), Problem.of(inputs)
    plan = _plan(Kernel.FORWARD, settings, problem)
    with _tracing():
        if few_queries.applies(problem, plan):
            return few_queries.attend_in_parts(inputs, logits, plan)
        return attend(inputs, logits, plan)


def backward(inputs: Inputs, outputs: Outputs, cotangents: Cotangents, settings: Settings) -> Gradients:
    logits, problem = Logits(settings.scale, settings.soft_cap), Problem.of(inputs)
    kernels = [Kernel.FUSED] if settings.block_sizes.use_fused_bwd_kernel else [Kernel.DQ, Kernel.DKV]
    plans = [_plan(kernel, settings, problem) for kernel in kernels]
    with _tracing():
        statistics = row_statistics(outputs, cotangents, math.lcm(*(plan.block_q for plan in plans)))
        calls = [
            (BackwardOperands.of(inputs, cotangents.out, statistics, plan), logits, plan) for plan in plans
        ]
        if settings.block_sizes.use_fused_bwd_kernel:
            found = backward_fused.gradients(*calls[0])
        else:
            found = [backward_dq.dq(*calls[0]), *backward_dkv.dkv(*calls[1])]
    return Gradients(
        *(from_kernel(array, *primal.shape[2:]) for array, primal in zip(found, inputs[:3], strict=True))
    )


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """Indices stay 32 bits wide. Pallas keeps a scope's tracers in its jaxpr, which looks like a leak."""
    with jax.enable_x64(False), jax.check_tracer_leaks(False):
        yield


def _plan(kernel: Kernel, settings: Settings, problem: Problem) -> Plan:
    if settings.interpret and jax.__version_info__ < (0, 12, 1):
        raise ValueError(
            f"interpret=True needs JAX 0.12.1 or later for the GPU kernels, not {jax.__version__}. "
            'Upgrade JAX, or pass implementation="xla".'
        )
    return dataclasses.replace(Plan.of(kernel, settings.block_sizes, problem), interpret=settings.interpret)
