"""Splits a pass over the mesh axes that are still left when it is lowered.

The compiler settles automatic shardings only after the kernels' shapes are fixed, and libtpu cannot call
back (it lacks `custom_partitioning`). So the split is the one that the caller names, or else is inferred from
the shardings that the program states. A wrong one costs a reshard, and never changes a result.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import jax
from jax.interpreters import mlir

from splash_attn.core.backend import Gradients, Pass
from splash_attn.core.options import Operands, RunPass
from splash_attn.core.target import needs_splitting
from splash_attn.sharding.annotations import read_annotations
from splash_attn.sharding.devices import map_over_devices
from splash_attn.sharding.inference import infer_axes
from splash_attn.sharding.placement import MeshAxes, Placement, as_axes
from splash_attn.support.dtypes import widened
from splash_attn.support.warn import warn_once


@dataclasses.dataclass(frozen=True)
class AutomaticSplit:
    """A `Partitioner`."""

    stated: tuple[MeshAxes, MeshAxes] | None = None
    """The automatic axes of the batch and of the heads, if the caller named them."""

    def __call__(
        self, ctx: mlir.LoweringRuleContext, run: RunPass, types: Operands, mesh: Any
    ) -> RunPass | None:
        devices = getattr(ctx.module_context.axis_context, "num_devices", 1)
        if not (devices > 1 if mesh.empty else needs_splitting(mesh)):
            return None
        annotations = [] if self.stated else read_annotations(ctx.module_context.module)
        if mesh.empty:  # Only `jit`'s own shardings have one.
            meshes = (found.mesh for found in annotations if math.prod(found.mesh.values()) == devices)
            sizes = next(meshes, {"devices": devices})
            kinds = (jax.sharding.AxisType.Auto,) * len(sizes)
            mesh = jax.sharding.AbstractMesh(tuple(sizes.values()), tuple(sizes), kinds)
        q: Any = types.inputs.q
        k = types.inputs.k
        batch, heads, doubt = (
            (*self.stated, None) if self.stated else infer_axes(q.shape, k, mesh, annotations)
        )
        # An explicit axis is left only if `vmap` hid it, and then it splits the batch.
        placement = Placement.of(q, k, mesh, as_axes(q.sharding.spec[0]) + batch, heads)
        if unused := [axis for axis in batch + heads if axis not in placement.batch + placement.q_heads]:
            doubt = (
                doubt
                or f"mesh axis {unused[0]!r} does not divide a batch of {q.shape[0]} with {q.shape[1]} heads"
            )
        if doubt:
            warn_once(
                f"{doubt}. Attention splits its batch over {placement.batch} and its heads over "
                f"{placement.q_heads}, which may move or replicate data. To state the split, pass "
                "batch_axis_name and head_axis_name; () is none."
            )
        specs = placement.specs(types)
        out_specs = specs.inputs.differentiated if types.kind == Pass.BACKWARD else placement.rows_spec()
        on_shard = functools.partial(_run_shard, run, placement, out_specs)
        return map_over_devices(on_shard, mesh, (specs,), out_specs, check_vma=False)


def _run_shard(run: RunPass, placement: Placement, out_specs: Any, operands: Operands) -> Any:
    inputs = operands.inputs
    if (tangents := operands.tangents) is not None:
        k, v = jax.tree.map(functools.partial(placement.own_kv, inputs.q.shape[1]), (tangents.k, tangents.v))
        operands = operands._replace(tangents=tangents._replace(k=k, v=v))
    results: Any = placement.with_own_masks(
        lambda own: run(operands._replace(inputs=own)), placement.with_own_kv(inputs)
    )
    if operands.kind != Pass.BACKWARD:
        return results
    if placement.group:

        def own_part(arrays: Gradients) -> Gradients:
            return placement.with_own_kv(inputs.with_differentiated(arrays)).differentiated

        (results,) = jax.vjp(own_part, widened(inputs.differentiated))[1](widened(results))

    def total(gradient: jax.Array, primal: jax.Array, spec: jax.P) -> jax.Array:
        """Over the devices that hold copies of the same array."""
        split = {axis for entry in spec for axis in as_axes(entry)}
        copies = tuple(axis for axis in placement.batch + placement.q_heads if axis not in split)
        return (jax.lax.psum(widened(gradient), copies) if copies else gradient).astype(primal.dtype)

    return jax.tree.map(total, results, inputs.differentiated, out_specs)
