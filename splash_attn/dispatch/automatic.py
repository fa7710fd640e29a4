"""Splits a pass over a mesh's automatic axes, once the compiler has settled the operands' shardings."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding

from splash_attn.backend import Gradients, Outputs, Problem
from splash_attn.dispatch import jax_internals
from splash_attn.dispatch.choice import Operands, Options, Target, choose_kernels, settings_for
from splash_attn.dispatch.lowering import run_on_device
from splash_attn.dispatch.placement import Placement


def split_over_automatic_axes(
    operands: Operands, options: Options, expected: Target | None, mesh: Any
) -> Outputs | Gradients:
    if mesh.manual_axes:
        whole = functools.partial(run_on_device, options=options, expected=expected)
        if not mesh.auto_axes:
            return whole(operands)
        # Kernels need every axis manual, and `custom_partitioning` cannot work under some manual axes.
        specs = {"in_specs": jax.P(), "out_specs": jax.P()}
        return jax.shard_map(whole, **specs, axis_names={*mesh.auto_axes}, check_vma=False)(operands)
    if mesh.size == 1:
        return run_on_device(operands, options, expected)
    if not mesh.empty and expected is not None and options.block_sizes is not None:
        problem = Problem.of(operands.inputs)
        if (kernels := choose_kernels(options, expected, problem)) is not None:
            settings_for(kernels, options, problem)  # An error from inside the compiler is hard to read.

    # With no mesh in sight, `jit`'s own `in_shardings` may still bring one.
    @custom_partitioning
    def splittable(operands: Operands) -> Outputs | Gradients:
        return run_on_device(operands, options, expected, trace_now=mesh.empty)

    rule, factors = _sharding_rule(operands)

    def rule_for_lowering(mesh: Mesh, *_: Any) -> tuple[str, dict[str, Any]]:
        if not mesh.empty and mesh.devices.flat[0].platform == "tpu":
            jax_internals.register_partitioner_with_libtpu()
        return rule, factors

    partition = functools.partial(_partition, options, expected)
    splittable.def_partition(partition, decode_shardings=False, sharding_rule=rule_for_lowering)
    return splittable(operands)


def _sharding_rule(operands: Operands) -> tuple[str, dict[str, Any]]:
    """Tells the compiler that batch and heads pass through, and that nothing else can be split."""
    q, k, v = operands.inputs[:3]
    group = q.shape[1] // k.shape[1]
    grouped = group > 1 and k.shape[1] > 1
    whole: list[str] = []

    def factors(shape: tuple[int, ...], heads: str) -> str:
        names = [name if size > 1 else None for name, size in zip(("batch", heads), shape, strict=False)]
        names += [None] * (len(shape) - 2)
        for position, name in enumerate(names):
            if name is None:
                whole.append(f"whole{len(whole)}")
                names[position] = whole[-1]
        return " ".join(map(str, names))

    q_heads = "(heads group)" if grouped else "heads"
    arguments = [
        factors(x.shape, "heads" if i in (1, 2) else q_heads) for i, x in enumerate(jax.tree.leaves(operands))
    ]
    if operands.is_backward:
        results = [factors(q.shape, q_heads), factors(k.shape, "heads"), factors(v.shape, "heads")]
    else:
        results = [factors((*q.shape[:3], v.shape[3]), q_heads), factors(q.shape[:3], q_heads)]
    sizes = {"group": group} if grouped else {}
    return f"{', '.join(arguments)} -> {', '.join(results)}", {
        "need_replication_factors": tuple(whole),
        **sizes,
    }


def _partition(
    options: Options, expected: Target | None, mesh: Mesh, arguments: tuple[Operands], results: Any
) -> tuple[Mesh, Callable[[Operands], Any], Any, Any]:
    (operands,) = arguments
    q = operands.inputs.q
    finest = min((q, results[0]), key=lambda x: math.prod(x.sharding.shard_shape(x.shape)[:2]))
    if mesh.empty:
        mesh = Mesh(np.array(sorted(q.sharding.device_set, key=lambda device: device.id)), ("devices",))
        placement = Placement((), (), ())
    else:
        mesh = _prime_mesh(mesh)
        placement = Placement.of(
            q, operands.inputs.k, mesh, _axes_of(finest, 0, mesh), _axes_of(finest, 1, mesh)
        )
    q_spec, kv_spec = placement.q_spec, placement.kv_spec
    argument_specs = jax.tree.map(lambda _: q_spec, operands)._replace(
        inputs=placement.specs(operands.inputs)
    )
    result_specs = Gradients(q_spec, kv_spec, kv_spec) if operands.is_backward else Outputs(q_spec, q_spec)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), (result_specs, (argument_specs,)))
    target = expected if expected and expected.device_kind else Target.of(mesh.devices.flat[0])
    return mesh, functools.partial(_run_shard, options, target, placement), *shardings


def _run_shard(options: Options, target: Target, placement: Placement, operands: Operands) -> Any:
    inputs = operands.inputs
    own_kv = functools.partial(placement.own_kv, inputs.q.shape[1])
    own = inputs._replace(k=own_kv(inputs.k), v=own_kv(inputs.v))

    def run(pattern: Any) -> Any:
        shard = operands._replace(inputs=own._replace(pattern=pattern))
        return run_on_device(shard, options, target, trace_now=False)

    results = placement.with_own_masks(run, inputs.pattern)
    if not operands.is_backward or not placement.group:
        return results

    def total(gradient: jax.Array, primal: jax.Array) -> jax.Array:
        wide = jnp.promote_types(primal.dtype, jnp.float32)
        (placed,) = jax.vjp(own_kv, primal.astype(wide))[1](gradient.astype(wide))
        return jax.lax.psum(placed, placement.group).astype(primal.dtype)

    return Gradients(results.q, total(results.k, inputs.k), total(results.v, inputs.v))


def _prime_mesh(mesh: Mesh) -> Mesh:
    """The same devices with every axis cut into primes, so that kv heads can take part of an axis."""
    sizes = []
    for size in mesh.axis_sizes:
        for prime in itertools.takewhile(lambda _: size > 1, itertools.count(2)):  # noqa: B023
            while size % prime == 0:
                sizes.append(prime)
                size //= prime
    return Mesh(mesh.devices.reshape(sizes), tuple(f"axis{i}" for i in range(len(sizes))))


def _axes_of(array: Any, dimension: int, mesh: Mesh) -> list[str]:
    """The mesh axes along which a step moves the shard in `dimension`, longest stride first."""
    slices = array.sharding.devices_indices_map(array.shape)
    neighbours = (mesh.devices[tuple(step)] for step in np.eye(mesh.devices.ndim, dtype=int))
    strides = {
        axis: slices[device][dimension].start
        for axis, device in zip(mesh.axis_names, neighbours, strict=True)
    }
    return sorted((axis for axis, stride in strides.items() if stride), key=lambda axis: -strides[axis])
