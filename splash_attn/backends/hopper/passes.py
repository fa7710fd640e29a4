"""The two passes: which kernels each one runs."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import jax

from splash_attn.backends import cost, padding
from splash_attn.backends.hopper import backward_dkv, backward_dq, backward_fused, fused_plan, split_kv
from splash_attn.backends.hopper.plan import Plan
from splash_attn.backends.hopper.row_statistics import BackwardOperands, row_statistics
from splash_attn.core.backend import Cotangents, Gradients, Inputs, Kernel, Outputs, Problem, Settings
from splash_attn.core.chips import H100_MULTIPROCESSORS
from splash_attn.support.rounding import round_up


def forward(inputs: Inputs, settings: Settings) -> Outputs:
    with _tracing():
        outputs = split_kv.attend_on_every_sm(inputs, _plan(Kernel.FORWARD, inputs, settings))
    return outputs if inputs.scoring.sinks is None else padding.blank_outputs(inputs, outputs)


def backward(inputs: Inputs, outputs: Outputs, cotangents: Cotangents, settings: Settings) -> Gradients:
    with _tracing():
        run = _fused if settings.block_sizes.use_fused_bwd_kernel else _split
        found = run(inputs, outputs, cotangents, settings)
    dq, dk, dv = map(_like, found, inputs[:3])
    return Gradients(dq, dk, dv, tuple(found[3:]))


def _fused(
    inputs: Inputs, outputs: Outputs, cotangents: Cotangents, settings: Settings
) -> Sequence[jax.Array]:
    plan = _plan(Kernel.FUSED, inputs, settings)
    if settings.block_sizes.heads_per_step_bwd is None:
        plan = fused_plan.spread(plan, inputs)
    plan = fused_plan.with_housekeeping(plan, inputs)
    statistics = row_statistics(outputs, cotangents, plan, plan.block_q)
    operands = BackwardOperands.of(inputs, cotangents.out, statistics, plan)
    return backward_fused.gradients(operands, outputs, plan)


def _split(
    inputs: Inputs, outputs: Outputs, cotangents: Cotangents, settings: Settings
) -> Sequence[jax.Array]:
    dq_plan, dkv_plan = (_plan(kernel, inputs, settings) for kernel in (Kernel.DQ, Kernel.DKV))
    rows = max(round_up(inputs.pattern.q_len, plan.block_q) for plan in (dq_plan, dkv_plan))
    statistics = row_statistics(outputs, cotangents, dq_plan, rows)
    operands = BackwardOperands.of(inputs, cotangents.out, statistics, dq_plan)
    dq, statistics, *terms = backward_dq.dq(operands, outputs, dq_plan)
    dk, dv = backward_dkv.dkv(BackwardOperands.of(inputs, cotangents.out, statistics, dkv_plan), dkv_plan)
    return dq, dk, dv, *terms


def _like(gradient: jax.Array, primal: jax.Array) -> jax.Array:
    _, _, length, dim = primal.shape
    return gradient[:, :length, :, :dim].astype(primal.dtype).swapaxes(1, 2)


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """Indices stay 32 bits wide. Pallas keeps a scope's tracers in its jaxpr, which looks like a leak."""
    with jax.enable_x64(False), jax.check_tracer_leaks(False):
        yield


def _plan(kernel: Kernel, inputs: Inputs, settings: Settings) -> Plan:
    if settings.interpret and jax.__version_info__ < (0, 12, 1):
        raise ValueError(
            f"interpret=True needs JAX 0.12.1 or later for the GPU kernels, not {jax.__version__}. "
            'Upgrade JAX, or pass implementation="xla".'
        )
    problem, multiprocessors = Problem.of(inputs), settings.multiprocessors or H100_MULTIPROCESSORS
    plan = Plan.of(
        kernel,
        settings.block_sizes,
        problem,
        multiprocessors=multiprocessors,
        interpret=settings.interpret,
        is_training=settings.is_training,
    )
    pairs = cost.live_pairs(problem, inputs.pattern, plan.block_q, plan.block_kv)
    # The output is about as large as q, and a backward pass moves a gradient for each array too.
    arrays = (inputs, inputs.q) * (1 if kernel == Kernel.FORWARD else 2)
    return dataclasses.replace(plan, cost_estimate=cost.estimate(kernel, problem, settings, pairs, arrays))
