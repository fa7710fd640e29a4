"""Splits a call over a mesh's explicit axes, as the operands' types say."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import jax

from splash_attn.core.backend import Inputs, Outputs
from splash_attn.dispatch.choice import mesh_of
from splash_attn.sharding.placement import Axes, Placement, as_axes
from splash_attn.support import jax_internals
from splash_attn.support.varying import vary_together

type Attention = Callable[[Inputs, jax.Array | None], Outputs]


def split_over_explicit_axes(attention: Attention, inputs: Inputs, bias: jax.Array | None) -> Outputs:
    mesh = mesh_of(inputs)
    if not mesh.explicit_axes:
        return attention(*vary_together((inputs, bias)))
    placement = _placement(inputs, mesh)
    specs = (placement.specs(inputs), jax.tree.map(placement.broadcast_spec, bias))

    def on_device(inputs: Inputs, bias: jax.Array | None) -> Outputs:
        k, v = (placement.own_kv(inputs.q.shape[1], array) for array in (inputs.k, inputs.v))
        inputs, bias = vary_together((inputs._replace(k=k, v=v), bias))
        return placement.with_own_masks(
            lambda own: attention(inputs._replace(pattern=own), bias), inputs.pattern
        )

    return map_over_devices(on_device, mesh, specs, placement.q_spec, mesh.explicit_axes)(inputs, bias)


def map_over_devices(
    function: Callable[..., Any],
    mesh: Any,
    in_specs: tuple[Any, ...],
    out_specs: Any,
    axes: Axes | None = None,
    **options: Any,
) -> Callable[..., Any]:
    """`shard_map` over those of `axes`, or of the mesh's, that are left. It reshards its arguments over the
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


def _placement(inputs: Inputs, mesh: Any) -> Placement:
    for name, array in (("query", inputs.q), ("key", inputs.k), ("value", inputs.v)):
        inner = [axis for entry in jax.typeof(array).sharding.spec[2:] for axis in as_axes(entry)]
        if split := [axis for axis in inner if mesh.shape[axis] > 1]:
            raise ValueError(
                f"{name} is sharded along its sequence or head dim, over {split[0]!r}. Shard only the batch "
                "and heads, or use splash_attn.context_parallel_attention to split the sequence."
            )
    batch, heads = jax.typeof(inputs.q).sharding.spec[:2]
    return Placement.of(inputs.q, inputs.k, mesh, as_axes(batch), as_axes(heads))
