"""Chooses the back end, the chip and the block sizes for a call."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import re
import warnings
from typing import Any, Literal, NamedTuple, NoReturn

import jax

from splash_attn.backends import xla
from splash_attn.core.backend import Backend, Cotangents, Gradients, Inputs, Outputs, Problem, Settings
from splash_attn.core.block_sizes import BlockSizes
from splash_attn.dispatch import defaults
from splash_attn.support.promotion import default_promotion

_PACKAGES = {"tpu": "splash_attn.backends.tpu", "gpu": "splash_attn.backends.hopper"}
_TPU_KINDS = {
    "TPU v4": "v4",
    "TPU v5 lite": "v5e",
    "TPU v5e": "v5e",
    "TPU v5": "v5p",
    "TPU v5p": "v5p",
    "TPU v6 lite": "v6e",
    "TPU v6e": "v6e",
    "TPU7x": "7x",
}
_HOPPER_KIND = re.compile(r"\bG?H\d{2,3}")


@dataclasses.dataclass(frozen=True)
class Options:
    """What the caller chose, apart from the arrays."""

    scale: float
    soft_cap: float | None = None
    block_sizes: BlockSizes | None = None
    implementation: Literal["tpu", "gpu", "xla"] | None = None
    interpret: Any = False
    residual_checkpoint_name: str | None = None

    @property
    def requested(self) -> str | None:
        """The back end to use whatever the platform, if any."""
        return self.implementation or ("tpu" if self.interpret else None)


class Operands(NamedTuple):
    """Those of the forward pass or, with `outputs` and `cotangents`, of the backward pass."""

    inputs: Inputs
    outputs: Outputs | None = None
    cotangents: Cotangents | None = None

    @property
    def is_backward(self) -> bool:
        return self.cotangents is not None


@dataclasses.dataclass(frozen=True)
class Target:
    """What a program is compiled for."""

    platform: str
    device_kind: str | None = None

    @classmethod
    def of(cls, device: Any) -> Target:
        return cls("gpu" if device.platform in ("cuda", "rocm") else device.platform, device.device_kind)


class Kernels(NamedTuple):
    backend: Backend
    chip: str


def mesh_of(tree: Any) -> jax.sharding.AbstractMesh:
    """The mesh in force, or else that of the first array or type with one. It may be empty."""
    types = (x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x) for x in jax.tree.leaves(tree))
    meshes = (kind.sharding.mesh for kind in types)
    current = jax.sharding.get_abstract_mesh()
    return next((mesh for mesh in meshes if not mesh.empty), current) if current.empty else current


def expected_target(options: Options, mesh: jax.sharding.AbstractMesh) -> Target | None:
    """The target, if tracing can tell it. A CPU mesh tells nothing: it may be lowered for any platform."""
    if mesh.abstract_device is not None and mesh.abstract_device.platform != "cpu":
        return Target.of(mesh.abstract_device)
    if options.requested is None:
        return None
    attached = Target.of(jax.devices()[0])
    return (
        attached if options.interpret or attached.platform == options.requested else Target(options.requested)
    )


def choose_kernels(
    options: Options, target: Target, problem: Problem, has_bias: bool = False
) -> Kernels | None:
    """None means the XLA path. Warns if that is a fall-back, and refuses if a back end was named."""
    name = options.requested or target.platform
    if name not in _PACKAGES:
        return None
    backend: Any = importlib.import_module(_PACKAGES[name])
    kind = target.device_kind if target.platform == name else None
    if has_bias:
        obstacle = "they take no bias"
    elif name == "gpu" and kind is not None and not options.interpret and not _HOPPER_KIND.search(kind):
        obstacle = f"they need a Hopper GPU, not {kind}"
    else:
        obstacle = backend.unsupported(problem)
    if obstacle is None:
        return Kernels(backend, _chip(name, kind, options))
    reason = f"the {name.upper()} kernels cannot run this call ({obstacle})"
    if options.implementation is not None:
        raise ValueError(f'implementation="{name}": {reason}. Pass implementation="xla".')
    warn_once(
        f'splash_attn: {reason}, so it takes the slower XLA path. Pass implementation="xla" to accept that.'
    )
    return None


def settings_for(kernels: Kernels, options: Options, problem: Problem) -> Settings:
    tuned = defaults.nearest(kernels.chip, problem)
    sizes = kernels.backend.resolve_block_sizes(options.block_sizes, tuned, problem, kernels.chip)
    return Settings(options.scale, options.soft_cap, sizes, kernels.chip, options.interpret)


@default_promotion()
def run_pass(operands: Operands, options: Options, target: Target) -> Outputs | Gradients:
    """One pass on one device."""
    inputs, outputs, cotangents = operands
    problem = Problem.of(inputs)
    kernels = choose_kernels(options, target, problem)
    if kernels is None:
        if outputs is None or cotangents is None:
            return xla.attention(inputs, options.scale, options.soft_cap)
        return xla.backward(inputs, outputs, cotangents, options.scale, options.soft_cap)
    settings = settings_for(kernels, options, problem)
    if outputs is None or cotangents is None:
        return kernels.backend.forward(inputs, settings)
    return kernels.backend.backward(inputs, outputs, cotangents, settings)


def refuse_platform(options: Options, target: Target, problem: Problem) -> NoReturn:
    """For kernels named on a platform that cannot run them. Faults that theirs would not cure come first."""
    if (kernels := choose_kernels(options, target, problem)) is not None:
        settings_for(kernels, options, problem)
    raise ValueError(
        f'implementation="{options.implementation}" cannot be compiled for a {target.platform.upper()}. '
        "Pass interpret=True to run its kernels here, or implementation=None to follow the platform."
    )


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _chip(name: str, kind: str | None, options: Options) -> str:
    if name == "gpu":
        return "h100"
    # What fits v4's memories fits every chip's.
    return _TPU_KINDS.get(kind or "", "v6e" if options.interpret else "v4")
