"""Inside `shard_map`, loops and branches need their operands to vary over the same mesh axes."""

from __future__ import annotations

import jax


def vary_together[Tree](arrays: Tree) -> Tree:
    """Marks each array as varying over every manual axis that any of them does."""

    def axes_of(array: jax.Array) -> frozenset[str]:
        return jax.typeof(array).manual_axis_type.varying

    axes = frozenset[str]().union(*map(axes_of, jax.tree.leaves(arrays)))

    def vary(array: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - axes_of(array), key=str))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(vary, arrays)
