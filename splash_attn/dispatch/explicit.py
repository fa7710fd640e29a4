"""Splits a call over a mesh's explicit axes, as the operands' types say."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import jax

from splash_attn.backend import Inputs, Outputs
from splash_attn.dispatch.choice import mesh_of
from splash_attn.dispatch.placement import Axes, Placement
from splash_attn.varying import vary_together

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

    with contextlib.ExitStack() as stack:
        if jax.sharding.get_abstract_mesh().empty:
            stack.enter_context(jax.sharding.use_abstract_mesh(mesh))
        split = jax.shard_map(
            on_device, in_specs=specs, out_specs=placement.q_spec, axis_names={*mesh.explicit_axes}
        )
        return split(*jax.reshard((inputs, bias), specs))


def _placement(inputs: Inputs, mesh: Any) -> Placement:
    specs = {
        name: jax.typeof(array).sharding.spec
        for name, array in zip(("query", "key", "value"), inputs, strict=False)
    }
    for name, spec in specs.items():
        if split := [axis for entry in spec[2:] for axis in _axes(entry) if mesh.shape[axis] > 1]:
            raise ValueError(
                f"{name} is sharded along its sequence or head dim, over {split[0]!r}. Shard only the batch "
                "and heads, or use splash_attn.context_parallel_attention to split the sequence."
            )
    return Placement.of(inputs, mesh, _axes(specs["query"][0]), _axes(specs["query"][1]))


def _axes(entry: Any) -> Axes:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)
