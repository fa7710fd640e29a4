"""Splits a pass over the mesh axes that are still left when it is lowered.

The compiler settles automatic shardings only after the kernels' shapes are fixed, and libtpu cannot call
back (it lacks `custom_partitioning`). So the split follows the shardings that the program itself states.
A wrong reading costs a reshard, and never changes a result.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from splash_attn.core.backend import Gradients, Inputs, Outputs
from splash_attn.dispatch.choice import Operands
from splash_attn.sharding.annotations import Annotation, read_annotations
from splash_attn.sharding.explicit import map_over_devices
from splash_attn.sharding.placement import Axes, Placement, as_axes

type Pass = Callable[[Operands], Outputs | Gradients]


class _Dimension(NamedTuple):
    size: int
    axes: Axes


def needs_splitting(mesh: Any) -> bool:
    """Kernels run on one device or, once any mesh axis is manual, only if all are."""
    return not mesh.are_all_axes_manual if mesh.manual_axes else mesh.size > 1 or bool(mesh.explicit_axes)


def split_over_devices(ctx: mlir.LoweringRuleContext, run: Pass, types: Operands, mesh: Any) -> Pass | None:
    """`run` on each device's shard, or None if there is nothing to split over."""
    devices = getattr(ctx.module_context.axis_context, "num_devices", 1)
    if not (devices > 1 if mesh.empty else needs_splitting(mesh)):
        return None
    annotations = read_annotations(ctx.module_context.module)
    if mesh.empty:  # Only `jit`'s own shardings have one.
        meshes = (found.mesh for found in annotations if math.prod(found.mesh.values()) == devices)
        sizes = next(meshes, {"devices": devices})
        kinds = (jax.sharding.AxisType.Auto,) * len(sizes)
        mesh = jax.sharding.AbstractMesh(tuple(sizes.values()), tuple(sizes), kinds)
    placement = _placement(types.inputs, mesh, annotations)
    q_spec, kv_spec = placement.q_spec, placement.kv_spec
    specs = jax.tree.map(lambda _: q_spec, types)._replace(inputs=placement.specs(types.inputs))
    out_specs = Gradients._make((q_spec, kv_spec, kv_spec)) if types.is_backward else q_spec
    return map_over_devices(
        functools.partial(_run_shard, run, placement), mesh, (specs,), out_specs, check_vma=False
    )


def _run_shard(run: Pass, placement: Placement, operands: Operands) -> Any:
    inputs = operands.inputs
    own_kv = functools.partial(placement.own_kv, inputs.q.shape[1])
    own = inputs._replace(k=own_kv(inputs.k), v=own_kv(inputs.v))
    results: Any = placement.with_own_masks(
        lambda pattern: run(operands._replace(inputs=own._replace(pattern=pattern))), inputs.pattern
    )
    if not operands.is_backward or not placement.group:
        return results

    def total(gradient: jax.Array, primal: jax.Array) -> jax.Array:
        wide = jnp.promote_types(primal.dtype, jnp.float32)
        (placed,) = jax.vjp(own_kv, primal.astype(wide))[1](gradient.astype(wide))
        return jax.lax.psum(placed, placement.group).astype(primal.dtype)

    return Gradients(results.q, total(results.k, inputs.k), total(results.v, inputs.v))


def _placement(inputs: Inputs, mesh: Any, annotations: Sequence[Annotation]) -> Placement:
    """Follows an array shaped like the queries. Without one, the batch follows any array that starts
    `[batch, seq]`, and the heads take every other axis that the program uses."""
    q: Any = inputs.q
    seen = (_dimensions(found, mesh) for found in annotations)
    arrays = [array for array in seen if any(dimension.axes for dimension in array)]
    batch, heads = next(filter(None, (_as_queries(array, q.shape) for array in arrays)), (None, ()))
    if batch is None:
        batch = next(filter(None, (_batch_axes(array, q.shape) for array in arrays)), ())
        used = {axis for array in arrays for dimension in array for axis in dimension.axes}
        heads = tuple(axis for axis in mesh.auto_axes if axis in used and axis not in batch)
    # An explicit axis is left only if `vmap` hid it, and then it splits the batch.
    return Placement.of(q, inputs.k, mesh, as_axes(q.sharding.spec[0]) + batch, heads)


def _dimensions(annotation: Annotation, mesh: Any) -> list[_Dimension]:
    """The array as it looks from here, where the manual axes have already split it."""
    if annotation.mesh != {str(axis): size for axis, size in mesh.shape.items()}:
        return []
    manual = {str(axis) for axis in mesh.manual_axes}
    automatic = {str(axis): axis for axis in mesh.auto_axes if mesh.shape[axis] > 1}
    return [
        _Dimension(
            size // math.prod(annotation.mesh[name] for name in names if name in manual),
            tuple(automatic[name] for name in names if name in automatic),
        )
        for size, names in zip(annotation.shape, annotation.axes, strict=True)
    ]


def _as_queries(array: list[_Dimension], q_shape: tuple[int, ...]) -> tuple[Axes, Axes] | None:
    """The batch and head axes of `[*batch, seq, heads, dim]` or `[*batch, heads, seq, dim]`."""
    batch, heads, length, dim = q_shape
    if len(array) < 3 or array[-1].size != dim or math.prod(d.size for d in array[:-3]) != batch:
        return None
    for seq, head in (array[-3:-1], array[-2:-4:-1]):
        if (seq.size, head.size) == (length, heads):
            # Exchanging a split sequence for split heads is cheaper than gathering it.
            return _joined(array[:-3]), head.axes + seq.axes + array[-1].axes
    return None


def _batch_axes(array: list[_Dimension], q_shape: tuple[int, ...]) -> Axes:
    """Those of `[*batch, seq, ...]`. Token arrays often hold one more position, for the labels."""
    for count, dimension in enumerate(array):
        if dimension.size - q_shape[2] in (0, 1) and math.prod(d.size for d in array[:count]) == q_shape[0]:
            return _joined(array[:count])
    return ()


def _joined(dimensions: Sequence[_Dimension]) -> Axes:
    return tuple(axis for dimension in dimensions for axis in dimension.axes)
