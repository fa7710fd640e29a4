"""Chooses the back end, the chip and the block sizes for a call, and runs one pass with them."""

from __future__ import annotations

import dataclasses
import importlib
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp

from splash_attn.calls.signature import Signature
from splash_attn.core import chips
from splash_attn.core.backend import Backend, Gradients, Inputs, Kernel, Outputs, Pass, Problem, Settings
from splash_attn.core.block_sizes import KERNEL_FIELDS, BlockSizes
from splash_attn.dispatch import defaults
from splash_attn.dispatch.options import Operands, Options
from splash_attn.dispatch.target import CHIP_VARIABLE, Target, named_chip
from splash_attn.pair_functions.program import GeneralProgram
from splash_attn.support.dtypes import sum_dtype
from splash_attn.support.modes import library_modes
from splash_attn.support.warn import warn_once

_BACKENDS = {"tpu": "tpu", "gpu": "hopper", "xla": "xla"}
"""The package in `splash_attn.backends` for each `implementation`. Each is imported on first use."""


class Choice(NamedTuple):
    name: str
    """As `implementation` gives it."""
    chip: str
    fallback_reason: str | None = None
    """Why the platform's kernels were passed over for the XLA path."""
    assumption: str | None = None
    """Why `chip` is not known to be the real one."""

    @property
    def backend(self) -> Backend:
        package: Any = importlib.import_module(f"splash_attn.backends.{_BACKENDS[self.name]}")
        return package

    def warn(self) -> None:
        if self.fallback_reason:
            warn_once(
                f"{self.fallback_reason}, so it takes the slower XLA path. "
                'Pass implementation="xla" to accept that.'
            )
        if self.assumption:
            warn_once(
                f"{self.assumption}, so the kernels take the sizes for {self.chip}. To name the chip, "
                f"set {CHIP_VARIABLE} to one of {', '.join(chips.CHIPS)}."
            )


def choose(options: Options, target: Target, problem: Problem) -> Choice:
    """Refuses a call that a named back end cannot run."""
    name = options.requested or target.platform
    if name == "xla" or name not in _BACKENDS:
        return Choice("xla", target.platform)
    kind = target.device_kind if target.platform == name else None
    choice = _on_chip(name, kind, options)
    program = problem.score_function and problem.score_function.program
    if name == "gpu" and kind is not None and not options.interpret and chips.find_chip(kind) != "h100":
        obstacle: str | None = f"they need a Hopper GPU, not {kind}"
    elif isinstance(program, GeneralProgram):
        obstacle = program.obstacle
    else:  # Where a symbolic batch matters, the kernels take one row at a time.
        is_symbolic = jax.export.is_symbolic_dim(problem.batch)
        obstacle = choice.backend.unsupported(
            dataclasses.replace(problem, batch=1) if is_symbolic else problem
        )
    if obstacle is None:
        return choice
    reason = f"the {name.upper()} kernels cannot run this call ({obstacle})"
    if options.implementation is not None:
        raise ValueError(f'implementation="{name}": {reason}. Pass implementation="xla".')
    return Choice("xla", target.platform, fallback_reason=reason)


def block_sizes_for(choice: Choice, options: Options, inputs: Inputs) -> tuple[BlockSizes, str]:
    """Complete sizes, and their source: "tuned", "argument" or "default"."""
    problem, given, tuned = Problem.of(inputs), options.block_sizes, options.tuned
    nearest = defaults.nearest(choice.chip, problem)

    def resolved(requested: BlockSizes | None) -> BlockSizes:
        return choice.backend.resolve_block_sizes(requested, nearest, problem, choice.chip)

    def as_in_the_code() -> tuple[BlockSizes, str]:
        return resolved(given), "default" if given is None else "argument"

    if tuned is None:
        return as_in_the_code()
    signature = Signature.of(inputs)
    if not (found := tuned.entry_for(signature, choice.chip)) and tuned.path:
        return as_in_the_code()
    try:
        sizes = resolved(found and found.block_sizes)
    except ValueError as error:
        extras = signature.scoring or (found and not found.signature.covers(signature) and signature.mask)
        if not found or found.signature.scoring is not None or not extras:
            raise ValueError(
                f"{tuned.path} has sizes that this call cannot take: {error} Tune again."
            ) from None
        warn_once(
            f"{tuned.path} was tuned with no {extras}, and its sizes leave no room for that, so "
            f"{signature.shapes} keeps its own. Record the program, and tune it with --calls."
        )
        return as_in_the_code()
    # A GPU's fused backward sums dq in no fixed order, so users ask for the split one to get repeatable runs.
    if choice.name == "gpu" and given and not given.use_fused_bwd_kernel and sizes.use_fused_bwd_kernel:
        sizes = resolved(with_other_backward(sizes))
    return sizes, "tuned" if found else "default"


def with_other_backward(sizes: BlockSizes) -> BlockSizes:
    """Split in place of fused, or the reverse, with the backward pass's sizes left to the back end."""
    unset: dict[str, Any] = dict.fromkeys((*KERNEL_FIELDS[Kernel.DKV], *KERNEL_FIELDS[Kernel.DQ]))
    return dataclasses.replace(sizes, use_fused_bwd_kernel=not sizes.use_fused_bwd_kernel, **unset)


def note_tuned(choice: Choice, options: Options, inputs: Inputs, is_backward: bool) -> None:
    """A call that passes over the platform's kernels has no sizes to take."""
    is_by_choice = options.implementation == "xla" or choice.fallback_reason
    if options.tuned is not None and not is_by_choice:
        options.tuned.note_call(Signature.of(inputs), choice.chip, is_backward)


def settings_for(choice: Choice, options: Options, target: Target, operands: Operands) -> Settings:
    sizes, _ = block_sizes_for(choice, options, operands.inputs)
    cost = options.cost_estimates[operands.is_backward]
    is_training = operands.kind != Pass.FORWARD
    return Settings(sizes, choice.chip, options.interpret, target.multiprocessors, cost, is_training)


@library_modes()
def run_pass(choice: Choice, options: Options, target: Target, operands: Operands) -> Outputs | Gradients:
    """One pass on one device, with results as `Operands.results_like` describes them."""
    inputs, outputs, cotangents, _ = operands
    settings = settings_for(choice, options, target, operands)
    if outputs is not None and cotangents is not None:
        found = choice.backend.backward(inputs, outputs, cotangents, settings)
        return jax.tree.map(_summed_like, found, inputs.differentiated)
    out, logsumexp, remainder, max_logit, out_remainder = choice.backend.forward(inputs, settings)
    remainder = jnp.zeros_like(logsumexp) if remainder is None else remainder
    return Outputs(
        out,
        logsumexp,
        remainder if inputs.needs_remainder else None,
        max_logit if inputs.scoring.returns_max_logit else None,
        out_remainder,
    )


def refuse_platform(options: Options, target: Target, operands: Operands) -> NoReturn:
    """For kernels named on a platform that cannot run them. Faults that theirs would not cure come first."""
    settings_for(choose(options, target, Problem.of(operands.inputs)), options, target, operands)
    raise ValueError(
        f'implementation="{options.implementation}" cannot be compiled for a {target.platform.upper()}. '
        "Pass interpret=True to run its kernels here, or implementation=None to follow the platform."
    )


def _on_chip(name: str, kind: str | None, options: Options) -> Choice:
    if chip := (kind and chips.find_chip(kind)) or named_chip(name):
        return Choice(name, chip)
    if options.interpret:  # No speed is at stake.
        return Choice(name, "h100" if name == "gpu" else "v6e")
    assumption = (
        f"there are no tuned sizes for a {kind}" if kind else f"this {name.upper()} program names no chip"
    )
    return Choice(name, "h100" if name == "gpu" else chips.nearest_tpu(kind), assumption=assumption)


def _summed_like(gradient: jax.Array, primal: jax.Array) -> jax.Array:
    if broadcast := [axis for axis in range(2) if primal.shape[axis] != gradient.shape[axis]]:
        gradient = gradient.sum(broadcast, sum_dtype(gradient.dtype), keepdims=True)
    return gradient.astype(primal.dtype)
