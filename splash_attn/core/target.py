"""What a program is compiled for, and when that becomes known."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

import jax

from splash_attn.core import chips
from splash_attn.core.options import Options

CHIP_VARIABLE = "SPLASH_ATTN_CHIP"
PLATFORMS = {"tpu": "tpu", "cuda": "gpu", "rocm": "gpu"}
"""Ours, by the names that JAX lowers for."""


@dataclasses.dataclass(frozen=True)
class Target:
    platform: str
    device_kind: str | None = None
    multiprocessors: int | None = None
    """A GPU's SMs."""
    capability: str | None = None
    """A GPU's compute capability, which tells its family whatever its name."""
    is_exported: bool = False
    """For a GPU: whether `jax.export` is to store the program."""

    @property
    def chip(self) -> str | None:
        """One of `chips.CHIPS`, if the device is known to be one."""
        if self.capability is not None:
            return chips.gpu_of(self.capability)
        return self.device_kind and chips.find_chip(self.device_kind)

    @classmethod
    def of_chip(cls, chip: str) -> Target:
        """For one of `chips.CHIPS`."""
        return cls(chips.platform_of(chip), chip)

    @classmethod
    def of(cls, device: Any) -> Target:
        """For a real, a described or an abstract device."""
        if PLATFORMS.get(device.platform, device.platform) != "gpu":
            return cls(device.platform, device.device_kind)
        if not isinstance(device, jax.sharding.AbstractDevice):
            cores, capability = (getattr(device, name, None) for name in ("core_count", "compute_capability"))
            return cls("gpu", device.device_kind, cores, capability)
        attached = jax.devices()[0]
        is_attached = attached.device_kind == device.device_kind
        return cls.of(attached) if is_attached else cls("gpu", device.device_kind, device.num_cores)


def mesh_of(tree: Any) -> jax.sharding.AbstractMesh:
    """The mesh in force, or else that of the first array or type with one. It may be empty."""
    types = (x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x) for x in jax.tree.leaves(tree))
    meshes = (kind.sharding.mesh for kind in types)
    current = jax.sharding.get_abstract_mesh()
    return next((mesh for mesh in meshes if not mesh.empty), current) if current.empty else current


def needs_splitting(mesh: Any) -> bool:
    """Kernels run on one device or, once any mesh axis is manual, only if all are."""
    return not mesh.are_all_axes_manual if mesh.manual_axes else mesh.size > 1 or bool(mesh.explicit_axes)


def expected_target(options: Options, mesh: jax.sharding.AbstractMesh) -> Target | None:
    """The target, if tracing can tell it. A CPU mesh tells nothing: it may be lowered for any platform."""
    if mesh.abstract_device is not None and mesh.abstract_device.platform != "cpu":
        return Target.of(mesh.abstract_device)
    if options.platform is None:
        return None
    attached = Target.of(jax.devices()[0])
    is_attached = options.interpret or options.platform in (attached.platform, "xla")
    return attached if is_attached else Target(options.platform)


def lowering_target(ctx: Any, platform: str, expected: Target | None) -> Target:
    module, found = ctx.module_context, expected
    if found is None or found.platform != platform or found.device_kind is None:
        found = None if module.backend is None else Target.of(module.backend.devices()[0])
    if found is None or found.platform != platform:
        found = Target(platform)
    return dataclasses.replace(found, is_exported=platform == "gpu" and module.lowering_parameters.for_export)


def runs_here(ctx: Any) -> bool:
    """Whether the program being lowered is for this process's devices, and is not being exported."""
    module = ctx.module_context
    if module.lowering_parameters.for_export:
        return False
    attached = Target.of((module.backend or jax).devices()[0]).platform
    return [PLATFORMS.get(name, name) for name in module.platforms] == [attached]


def named_chip(platform: str) -> str | None:
    """The chip that the user names for a device that JAX cannot see, if it is of this platform."""
    if not (name := os.environ.get(CHIP_VARIABLE)):
        return None
    if (chip := chips.find_chip(name)) is None:
        raise ValueError(f"{CHIP_VARIABLE}={name!r} is no known chip; choose from {', '.join(chips.CHIPS)}.")
    return chip if chips.platform_of(chip) == platform else None
