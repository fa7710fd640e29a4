"""The passes of an architecture: which of its kernels each one runs."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

import jax

from splash_attn.backends import cost, padding
from splash_attn.backends.gpu import split_kv
from splash_attn.backends.gpu.forward_pass import ForwardKernel, attend
from splash_attn.backends.gpu.plan import Plan
from splash_attn.backends.gpu.row_statistics import BackwardOperands, row_statistics
from splash_attn.backends.gpu.sizes import tangent_sizes
from splash_attn.backends.tile.tangents import Moving
from splash_attn.core.backend import Cotangents, Gradients, Inputs, Kernel, Outputs, Problem, Settings
from splash_attn.support.rounding import round_up

type _Arrays = Sequence[jax.Array]
_STILL = Moving()


@dataclasses.dataclass(frozen=True)
class Passes[P: Plan]:
    """Its public methods are those of `Backend`. Gradients come from the kernels as `Operand`s lie."""

    plan: type[P]
    attend: ForwardKernel[P]
    dq: Callable[[BackwardOperands, Outputs, P], _Arrays]
    """Returns dq, the row statistics with `delta` in them, and the terms' gradients."""
    dkv: Callable[[BackwardOperands, P], _Arrays]
    fused: Callable[[Inputs, Outputs, Cotangents, P, Settings], _Arrays] | None = None

    def forward(self, inputs: Inputs, settings: Settings) -> Outputs:
        with _tracing():
            plan = self._plan(Kernel.FORWARD, inputs, settings)
            outputs = split_kv.attend_on_every_sm(
                self.attend, inputs, plan, settings.block_sizes.pipeline_stages
            )
        return _without_padding(inputs, outputs)

    def forward_and_tangent(
        self, inputs: Inputs, tangents: Gradients, settings: Settings
    ) -> tuple[Outputs, Cotangents]:
        moving = Moving.of(tangents)
        sizes = tangent_sizes(self.plan, Problem.of(inputs), settings.chip, moving)
        assert sizes is not None and any(moving)
        with _tracing():
            plan = self._plan(
                Kernel.FORWARD, inputs, dataclasses.replace(settings, block_sizes=sizes), moving
            )
            outputs, moved = attend(self.attend, inputs, plan, tangents)
        return _without_padding(inputs, outputs), moved

    def unsupported_tangent(self, problem: Problem, chip: str) -> str | None:
        if tangent_sizes(self.plan, problem, chip, Moving(True, True, True, True)):
            return None
        return f"an output and a tangent of {problem.head_dim_v} columns in {problem.dtype} do not fit them"

    def backward(
        self, inputs: Inputs, outputs: Outputs, cotangents: Cotangents, settings: Settings
    ) -> Gradients:
        with _tracing():
            if self.fused and settings.block_sizes.use_fused_bwd_kernel:
                found = self.fused(
                    inputs, outputs, cotangents, self._plan(Kernel.FUSED, inputs, settings), settings
                )
            else:
                found = self._split(inputs, outputs, cotangents, settings)
        dq, dk, dv = map(_like, found, inputs[:3])
        return Gradients(dq, dk, dv, tuple(found[3:]))

    def _split(self, inputs: Inputs, outputs: Outputs, cotangents: Cotangents, settings: Settings) -> _Arrays:
        dq_plan, dkv_plan = (self._plan(kernel, inputs, settings) for kernel in (Kernel.DQ, Kernel.DKV))
        rows = max(round_up(inputs.pattern.q_len, plan.block_q) for plan in (dq_plan, dkv_plan))
        statistics = row_statistics(outputs, cotangents, dq_plan, rows)
        operands = BackwardOperands.of(inputs, cotangents.out, statistics, dq_plan)
        dq, statistics, *terms = self.dq(operands, outputs, dq_plan)
        dk, dv = self.dkv(BackwardOperands.of(inputs, cotangents.out, statistics, dkv_plan), dkv_plan)
        return dq, dk, dv, *terms

    def _plan(self, kernel: Kernel, inputs: Inputs, settings: Settings, moving: Moving = _STILL) -> P:
        if settings.interpret and jax.__version_info__ < (0, 12, 1):
            raise ValueError(
                f"interpret=True needs JAX 0.12.1 or later for the GPU kernels, not {jax.__version__}. "
                'Upgrade JAX, or pass implementation="xla".'
            )
        problem = Problem.of(inputs)
        options = {name: getattr(settings, name) for name in ("multiprocessors", "interpret", "is_training")}
        plan = self.plan.of(kernel, settings.block_sizes, problem, settings.chip, moving=moving, **options)
        pairs = cost.live_pairs(problem, inputs.pattern, plan.block_q, plan.block_kv)
        # The output is about as large as q, and a backward pass moves a gradient for each array too.
        arrays = (inputs, inputs.q) * (1 if kernel == Kernel.FORWARD else 2)
        return dataclasses.replace(
            plan, cost_estimate=cost.estimate(kernel, problem, settings, pairs, arrays)
        )


def _without_padding(inputs: Inputs, outputs: Outputs) -> Outputs:
    """A padded query sees no key, but a kernel still counts its sink."""
    return outputs if inputs.scoring.sinks is None else padding.blank_outputs(inputs, outputs)


def _like(gradient: jax.Array, primal: jax.Array) -> jax.Array:
    _, _, length, dim = primal.shape
    return gradient[:, :length, :, :dim].astype(primal.dtype).swapaxes(1, 2)


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """Indices stay 32 bits wide. Pallas keeps a scope's tracers in its jaxpr, which looks like a leak."""
    with jax.enable_x64(False), jax.check_tracer_leaks(False):
        yield
