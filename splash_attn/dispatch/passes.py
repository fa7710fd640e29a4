"""The forward and backward passes as one primitive, under which `vmap` becomes the batch axis."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import batching, mlir

from splash_attn.backend import Cotangents, Gradients, Inputs, Outputs
from splash_attn.dispatch import jax_internals, lowering
from splash_attn.dispatch.automatic import split_over_automatic_axes
from splash_attn.dispatch.choice import Operands, Options, expected_target, mesh_of
from splash_attn.dispatch.explicit import map_over_devices
from splash_attn.dispatch.placement import as_axes
from splash_attn.varying import vary_together

pass_p = core.Primitive("splash_attention")
pass_p.multiple_results = True


def forward(inputs: Inputs, options: Options) -> Outputs:
    return Outputs(*bind_pass(Operands(inputs), options))


def backward(inputs: Inputs, outputs: Outputs, cotangents: Cotangents, options: Options) -> Gradients:
    """As `Backend.backward`."""
    return Gradients(*bind_pass(Operands(inputs, outputs, cotangents), options))


def bind_pass(operands: Operands, options: Options) -> Sequence[jax.Array]:
    leaves, tree = jax.tree.flatten(vary_together(operands))
    mesh = mesh_of(leaves)
    # The batching rule is about to bind again with other shapes, so a trace of these would be wasted.
    vmapped = any(map(jax_internals.is_vmapped, leaves))
    call = None if vmapped else lowering.trace(_split_and_run, (tree, options, mesh), leaves)
    return pass_p.bind(*leaves, tree=tree, options=options, call=call)


def fold_into_batch(
    bind: Callable[[Any, Options], Sequence[jax.Array]],
    leaves: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    tree: Any,
    options: Options,
    **_: Any,
) -> tuple[list[jax.Array], list[int]]:
    """The batching rule of a primitive over a flattened tuple that starts with `Inputs`."""
    leaves = [
        x[None] if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(leaves, dims, strict=True)
    ]
    may_broadcast = range(3, tree.children()[0].num_leaves)

    def run(*leaves: jax.Array) -> list[jax.Array]:
        size = next(x.shape[0] for x, dim in zip(leaves, dims, strict=True) if dim is not None)
        batch = leaves[0].shape[1]

        def fold(position: int, leaf: jax.Array) -> jax.Array:
            if position in may_broadcast and leaf.shape[:2] == (1, 1):
                return leaf[0]
            return jnp.broadcast_to(leaf, (size, batch, *leaf.shape[2:])).reshape(-1, *leaf.shape[2:])

        results = bind(tree.unflatten(fold(*pair) for pair in enumerate(leaves)), options)
        return [result.reshape(size, batch, *result.shape[1:]) for result in results]

    # A mapped axis that is explicitly sharded was hidden when the call was split over the mesh.
    axes = max((as_axes(jax.typeof(leaf).sharding.spec[0]) for leaf in leaves), key=len)
    specs = tuple(jax.P() if dim is None else jax.P(axes) for dim in dims)
    results = map_over_devices(run, mesh_of(leaves), {*axes}, specs, jax.P(axes))(*leaves)
    return results, [0] * len(results)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _split_and_run(tree: Any, options: Options, mesh: Any, *leaves: jax.Array) -> list[jax.Array]:
    return list(
        split_over_automatic_axes(tree.unflatten(leaves), options, expected_target(options, mesh), mesh)
    )


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, tree: Any, options: Options, call: Any) -> Any:
    if call is None:
        call = lowering.trace(_split_and_run, (tree, options, ctx.avals_in[0].sharding.mesh), ctx.avals_in)
    return lowering.lower_inline(ctx, core.jaxpr_as_fun(call), *values)


pass_p.def_effectful_abstract_eval(lowering.pass_types)
lowering.compile_when_eager(pass_p)
mlir.register_lowering(pass_p, _lower)
batching.primitive_batchers[pass_p] = functools.partial(fold_into_batch, bind_pass)
