"""The width in which sums are taken."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp


def sum_dtype(dtype: Any) -> Any:
    """float32, unless `dtype` is wider. Strict promotion has no say in it."""
    return jnp.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)


def widened[Tree](arrays: Tree) -> Tree:
    return jax.tree.map(lambda array: array.astype(sum_dtype(array.dtype)), arrays)
