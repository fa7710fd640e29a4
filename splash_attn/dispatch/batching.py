"""Folds `vmap`'s axis into the batch axis, as each operand's declared axes allow, or into a GQA group."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import batching

from splash_attn.core.options import Options
from splash_attn.core.storage import Paged
from splash_attn.dispatch import primitives, shared_keys
from splash_attn.support.axes import Axis, axes_of
from splash_attn.support.modes import library_modes

type Bind = Callable[[Any, Options], Sequence[jax.Array]]


def fold_vmap_into_batch(primitive: core.Primitive, bind: Bind) -> None:
    """For a primitive over flattened `Operands`."""

    @library_modes()
    def rule(axis: Any, leaves: Any, dims: Any, *, tree: Any, options: Options, **params: Any) -> Any:
        if all(dim is None for dim in dims):
            results = primitive.bind(*leaves, tree=tree, options=options, **params)
            return results, [None] * len(results)
        size, mesh_axis = axis.size, primitives.vmapped_mesh_axis(leaves, dims)
        types: list[Any] = [
            core.mapped_aval(size, dim, jax.typeof(leaf)) for leaf, dim in zip(leaves, dims, strict=True)
        ]
        likes, _ = primitive.abstract_eval(*types, tree=tree, options=options, **params)
        if size == 0:
            return [jnp.zeros((0, *like.shape), like.dtype) for like in likes], [0] * len(likes)
        operands = tree.unflatten(types)
        if shared_keys.saves_memory(operands, dims, size):
            results = shared_keys.as_one_group(lambda x: bind(x, options), tree.unflatten(leaves), dims, size)
            return results, [0] * len(results)
        declared = axes_of(operands)
        batch = types[0].shape[0]
        leaves, dims = _with_one_pool(tree, leaves, dims, size, mesh_axis)
        # A pool of pages needs no folding, and nor does an unmapped array that every batch row shares.
        stays = [
            Axis.PAGE in axes.names or (dim is None and axes.broadcasts and kind.shape[0] == 1)
            for dim, axes, kind in zip(dims, declared, types, strict=True)
        ]
        # Folding would repeat a bias that only one of the two axes shares. A loop takes less memory.
        copies_a_bias = batch != 1 and any(
            axes.holds_pairs and kind.dtype != bool and not kept and (dim is None or kind.shape[0] == 1)
            for kind, axes, kept, dim in zip(types, declared, stays, dims, strict=True)
        )
        if copies_a_bias and mesh_axis is None:
            results = _one_by_one(lambda arrays: bind(tree.unflatten(arrays), options), leaves, dims)
            return results, [0] * len(results)

        def fold(leaf: jax.Array, dim: int | None, kept: bool) -> jax.Array:
            if kept:
                return leaf
            leaf = batching.bdim_at_front(leaf, dim, size, mesh_axis)
            return jnp.broadcast_to(leaf, (size, batch, *leaf.shape[2:])).reshape(
                size * batch, *leaf.shape[2:]
            )

        def unfold(result: jax.Array, like: Any) -> jax.Array:
            result = result.reshape(size, batch, *result.shape[1:])
            return result if like.shape[0] == batch else result.sum(1, keepdims=True)  # A gradient.

        folded = bind(tree.unflatten(map(fold, leaves, dims, stays)), options)
        return list(map(unfold, folded, likes)), [0] * len(folded)

    batching.fancy_primitive_batchers[primitive] = rule


def _with_one_pool(tree: Any, leaves: Any, dims: Any, size: Any, mesh_axis: Any) -> Any:
    """Lays mapped pools of pages end to end, with their scales, and renumbers their tables."""
    leaves, dims = list(leaves), list(dims)
    for numbers in tree.unflatten(range(len(leaves))).inputs[1:3]:
        if not isinstance(numbers, Paged):
            continue
        by_page, table = jax.tree.leaves((numbers.pool, numbers.scale)), cast(int, numbers.table)
        if all(dims[number] is None for number in by_page):
            continue
        position = numbers.axes[0].names.index(Axis.PAGE)
        arrays = [batching.bdim_at_front(leaves[number], dims[number], size, mesh_axis) for number in by_page]
        count = arrays[0].shape[position + 1]
        for number, array in zip(by_page, arrays, strict=True):
            array = jnp.moveaxis(array, 0, position)
            array = jnp.broadcast_to(
                array, (*array.shape[: position + 1], count, *array.shape[position + 2 :])
            )
            leaves[number], dims[number] = jax.lax.collapse(array, position, position + 2), None
        own = jnp.clip(batching.bdim_at_front(leaves[table], dims[table], size, mesh_axis), 0, count - 1)
        leaves[table], dims[table] = own + count * jnp.arange(size, dtype=jnp.int32)[:, None, None, None], 0
    return leaves, dims


def _one_by_one(run: Callable[[list[Any]], Sequence[jax.Array]], leaves: Any, dims: Any) -> list[jax.Array]:
    mapped = {i: jnp.moveaxis(leaves[i], dim, 0) for i, dim in enumerate(dims) if dim is not None}
    return jax.lax.map(lambda own: list(run([own.get(i, leaf) for i, leaf in enumerate(leaves)])), mapped)
