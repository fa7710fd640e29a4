"""The two passes: which kernels each one runs."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import jax

from splash_attn.backends import padding
from splash_attn.backends.hopper import backward_dkv, backward_dq, backward_fused, few_queries
from splash_attn.backends.hopper.forward import attend
from splash_attn.backends.hopper.operands import from_kernel
from splash_attn.backends.hopper.plan import Plan
from splash_attn.backends.hopper.row_statistics import BackwardOperands, row_statistics
from splash_attn.core.backend import Cotangents, Gradients, Inputs, Kernel, Outputs, Problem, Settings


def forward(inputs: Inputs, settings: Settings) -> Outputs:
    inputs, problem = padding.blank_inputs(inputs), Problem.of(inputs)
    plan = _plan(Kernel.FORWARD, settings, problem)
    with _tracing():
        run = few_queries.attend_in_parts if few_queries.applies(problem, plan) else attend
        return padding.blank_outputs(inputs, run(inputs, plan))


def backward(inputs: Inputs, outputs: Outputs, cotangents: Cotangents, settings: Settings) -> Gradients:
    inputs, cotangents = padding.blank_inputs(inputs), padding.blank_cotangents(inputs, cotangents)
    scoring, problem = inputs.scoring, Problem.of(inputs)
    kernels = [Kernel.FUSED] if settings.block_sizes.use_fused_bwd_kernel else [Kernel.DQ, Kernel.DKV]
    plans = [_plan(kernel, settings, problem) for kernel in kernels]
    with _tracing():
        statistics = row_statistics(outputs, cotangents, math.lcm(*(plan.block_q for plan in plans)))
        calls = [
            (BackwardOperands.of(inputs, cotangents.out, statistics, plan), scoring, plan) for plan in plans
        ]
        if settings.block_sizes.use_fused_bwd_kernel:
            found = backward_fused.gradients(*calls[0])
        else:
            found = [backward_dq.dq(*calls[0]), *backward_dkv.dkv(*calls[1])]
    dq, dk, dv = (from_kernel(x, *primal.shape[2:]) for x, primal in zip(found, inputs[:3], strict=True))
    return Gradients(dq, dk, dv)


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
