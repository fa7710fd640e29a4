"""What JAX tracks of a value on a mesh: the manual axes that it varies over, and its explicit sharding."""

from __future__ import annotations

from typing import Any

import jax


def varying_axes(value: Any) -> frozenset[str]:
    """Of an array, or of its type."""
    kind: Any = value if isinstance(value, jax.core.AbstractValue) else jax.typeof(value)
    return kind.manual_axis_type.varying


def vary_over(array: Any, axes: frozenset[str]) -> jax.Array:
    missing = tuple(sorted(axes - varying_axes(array), key=str))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def vary_together[Tree](arrays: Tree) -> Tree:
    """Marks each array as varying over every manual axis that any of them does, as the operands of loops
    and branches must inside `shard_map`."""
    axes = frozenset[str]().union(*map(varying_axes, jax.tree.leaves(arrays)))
    return jax.tree.map(lambda array: vary_over(array, axes), arrays)


def replicated(array: Any) -> Any:
    """Over the explicit axes. JAX refuses to gather from an array that is split over one."""
    sharding = jax.typeof(array).sharding
    return jax.reshard(array, sharding.update(spec=jax.P())) if any(sharding.spec) else array
