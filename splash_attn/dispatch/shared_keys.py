"""Many rows of queries over one row of keys and values, as for the samples of one prompt.

The rows become more query heads in each kv head's group, so every back end reads the one copy, and sums
its gradient, as it does for grouped-query attention (GQA).
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from splash_attn.backends import padding
from splash_attn.core.backend import Inputs, KeyStorage, Outputs, Pass
from splash_attn.core.options import Operands
from splash_attn.core.target import mesh_of
from splash_attn.masks.lowering import with_intervals
from splash_attn.masks.pattern import Lengths, Pattern
from splash_attn.scoring.scales import Scales
from splash_attn.support.axes import Axes, Axis, axes_of, map_with_axes

type Dims = Sequence[int | None]
"""The axis that `vmap` maps in each leaf."""


def over_rows(attend: Callable[..., Outputs], inputs: Inputs, *others: Any) -> Outputs:
    """`attend(inputs, *others)`. Under keys of batch 1, the rows are a `vmap` that leaves those unmapped."""
    if inputs.k.shape[0] == inputs.q.shape[0]:
        return attend(inputs, *others)
    leaves, tree = jax.tree.flatten((inputs, *others))
    dims = [None if leaf.shape[0] == 1 else 0 for leaf in leaves]
    rows = (leaf if dim is None else jnp.expand_dims(leaf, 1) for leaf, dim in zip(leaves, dims, strict=True))
    outputs = jax.vmap(lambda *own: attend(*jax.tree.unflatten(tree, own)), dims)(*rows)
    return jax.tree.map(lambda array: array.squeeze(1), outputs)


def saves_memory(types: Operands, dims: Dims, size: Any) -> bool:
    """Whether `as_one_group` applies, and repeats fewer bytes of masks and biases than it spares of keys.

    It does not apply to a backward or tangent pass, where each mapped row may have its own dk and dv. Nor
    does it on a mesh that has yet to split the rows between its devices.
    """
    if types.needed_pass in (Pass.BACKWARD, Pass.TANGENT):
        return False
    if any(dim is not None and Axis.KV_HEAD in x.names for dim, x in zip(dims, axes_of(types), strict=True)):
        return False
    if types.inputs.key_storage == KeyStorage.PAGED:  # Rows can share pages as it is.
        return False
    mesh, (q, k, v, *others) = mesh_of(types), jax.tree.leaves(types)
    is_whole = all(mesh.shape[axis] == 1 or axis in mesh.manual_axes for axis in mesh.axis_names)
    if not (is_whole and isinstance(size * q.shape[0], int)):
        return False
    repeated = sum(
        (size * q.shape[1] - x.shape[1] * (1 if dim is None else size))
        * math.prod(x.shape[2:])
        * x.dtype.itemsize
        for x, dim, axes in zip(others, dims[3:], axes_of(types)[3:], strict=True)
        if (dim is not None or x.shape[1] > 1) and (axes.holds_pairs or x.ndim > len(axes.names))
    )
    return repeated < (size - 1) * (math.prod(k.shape[1:]) + math.prod(v.shape[1:])) * k.dtype.itemsize


def as_one_group(bind: Callable[[Operands], Any], mapped: Operands, dims: Dims, size: int) -> list[jax.Array]:
    """The leaves of the forward pass's results, with the mapped axis first."""
    kv_heads, remaining = mapped.inputs.k.shape[1], iter(dims)
    q_heads = [n for axis, n in enumerate(mapped.inputs.q.shape) if axis != dims[0]][1]
    group = q_heads // kv_heads

    def fold(array: jax.Array, axes: Axes) -> jax.Array:
        dim = next(remaining)
        is_query = axes.names[1] == Axis.HEAD and not axes.broadcasts
        if Axis.KV_HEAD in axes.names or (dim is None and array.shape[1] == 1 and not is_query):
            return array
        array = array[None] if dim is None else jnp.moveaxis(array, dim, 0)
        _, batch, _, *rest = array.shape
        array = jnp.broadcast_to(array, (size, batch, q_heads, *rest))
        array = jnp.moveaxis(array.reshape(size, batch, kv_heads, group, *rest), 0, 2)
        return array.reshape(batch, size * q_heads, *rest)

    def unfold(array: jax.Array) -> jax.Array:
        batch, _, *rest = array.shape
        array = jnp.moveaxis(array.reshape(batch, kv_heads, size, group, *rest), 2, 0)
        return array.reshape(size, batch, q_heads, *rest)

    inputs = map_with_axes(fold, mapped.inputs)
    if len(fixed := inputs.pattern.fixed) > 1:
        fixed = tuple(
            mask for first in range(0, q_heads, group) for mask in fixed[first : first + group] * size
        )
        inputs = inputs.with_pattern(fixed=fixed)
    structure = jax.tree.structure(jax.tree.map(jax.typeof, mapped._replace(inputs=inputs)).results_like())
    outputs = _with_lengths_by_head(
        lambda own: jax.tree.unflatten(structure, bind(mapped._replace(inputs=own))), inputs
    )
    return [*map(unfold, jax.tree.leaves(outputs))]


def _with_lengths_by_head(forward: Callable[[Inputs], Outputs], inputs: Inputs) -> Outputs:
    """A back end takes one length for all heads. It gets the longest, and each head's own as intervals."""
    pattern = inputs.pattern
    if all(length.shape[1] == 1 for length in jax.tree.leaves(pattern.lengths)):
        return forward(inputs)
    intervals = Pattern(pattern.q_len, pattern.kv_len, lengths=pattern.lengths).visible_keys()
    longest: Lengths = jax.tree.map(lambda length: length.max(1, keepdims=True), pattern.lengths)
    pattern = with_intervals(dataclasses.replace(pattern, lengths=longest), intervals)
    q_lengths, kv_lengths = inputs.pattern.lengths or Lengths()
    padded = inputs._replace(pattern=dataclasses.replace(pattern, lengths=Lengths(q=q_lengths)))
    own, first_bad = padding.blank_inputs(padded)._replace(pattern=pattern), None
    if kv_lengths is not None and kv_lengths.shape[1] > 1:
        own, first_bad = _with_finite_keys(own)
    outputs = forward(own)
    if first_bad is not None:
        is_reached = first_bad[..., None] < pattern.visible_keys().stop
        outputs = jax.tree.map(functools.partial(_nan_in_rows, is_reached), outputs)
    # The output is 0 there already, but its cotangent may be NaN.
    out = padding.blank_rows(padded, outputs.out)
    return padding.blank_outputs(padded, outputs._replace(out=out))


def _with_finite_keys(inputs: Inputs) -> tuple[Inputs, jax.Array]:
    """A NaN or an infinity within one row's length must not reach a shorter row, as it would through a tile.

    Returns the inputs with 0 in its place, and the first key that held one, for each query head.
    """
    q, k, _, pattern, scoring = inputs
    _, *scales = scoring.scales or Scales()
    by_key = (jnp.isfinite(x).all(tuple(range(3, x.ndim))) for x in jax.tree.leaves((inputs[1:3], scales)))
    is_finite = functools.reduce(jnp.logical_and, by_key)
    first_bad = jnp.where(is_finite, pattern.kv_len, jnp.arange(pattern.kv_len, dtype=jnp.int32)).min(-1)
    finite = inputs.with_keys(lambda x: jnp.where(jnp.isfinite(x), x, 0))
    return finite, jnp.repeat(first_bad, q.shape[1] // k.shape[1], axis=1)


def _nan_in_rows(rows: jax.Array, array: jax.Array) -> jax.Array:
    """A product, so that the gradients show it too."""
    return array * jnp.expand_dims(jnp.where(rows, jnp.nan, 1), range(3, array.ndim)).astype(array.dtype)
