"""`shard_map` for code that cannot know which mesh axes its caller has already taken."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import jax

from splash_attn.sharding.placement import MeshAxes, as_axes
from splash_attn.support import jax_internals


def without_own_residuals[Function: Callable[..., Any]](function: Function, mesh: Any) -> Any:
    """In a `shard_map` inside another, JAX misshapes any residual but an input or a result.
    So a function that has any other is computed again in the backward pass."""
    return jax.checkpoint(function) if mesh.manual_axes else function


def map_over_devices(
    function: Callable[..., Any],
    mesh: Any,
    in_specs: tuple[Any, ...],
    out_specs: Any,
    axes: MeshAxes | None = None,
    **options: Any,
) -> Callable[..., Any]:
    """Maps over those of `axes`, or of the mesh's, that are left. It reshards its arguments over the
    explicit ones first, and needs no mesh in force."""
    left = {*(axes or mesh.axis_names)} - {*mesh.manual_axes} - jax_internals.vmapped_mesh_axes()

    def explicit_part(spec: jax.P) -> jax.P:
        return jax.P(*(tuple(a for a in as_axes(entry) if a in mesh.explicit_axes) or None for entry in spec))

    def mapped(*arguments: Any) -> Any:
        with contextlib.ExitStack() as stack:
            if jax.sharding.get_abstract_mesh().empty:
                stack.enter_context(jax.sharding.use_abstract_mesh(mesh))
            if mesh.explicit_axes:
                arguments = jax.reshard(arguments, jax.tree.map(explicit_part, in_specs))
            split = jax.shard_map(
                function, in_specs=in_specs, out_specs=out_specs, axis_names=left, **options
            )
            return split(*arguments)

    return mapped if left else function
