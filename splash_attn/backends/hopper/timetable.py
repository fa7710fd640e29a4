"""The order in which to hand out work items of unequal cost, so that the blocks finish together."""

from __future__ import annotations

import heapq

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from splash_attn.support.axes import Array, array_module

_MARGIN = 1.1  # On an item's count of steps, for its time.
_MOVABLE = 4096
"""Of traced items, only this many of the last are moved. An earlier one has some 30 waves to finish in."""


def timetable(costs: Array, blocks: int) -> Array | None:
    """The items' numbers, with any that would hold up the end moved earlier. None if that is no help."""
    if not isinstance(costs, np.ndarray):
        fixed = max(len(costs) - _MOVABLE, 0)
        return jnp.append(np.arange(fixed, dtype=np.int32), fixed + _by_comparing(costs[fixed:], blocks))
    leads = _leads(costs, np.cumsum(costs[::-1])[::-1], blocks)
    numbers = np.argsort(-leads, stable=True).astype(np.int32)
    return numbers if time_to_finish(costs[numbers], blocks) < time_to_finish(costs, blocks) else None


def time_to_finish(costs: Array, blocks: int) -> float:
    """When each item goes, in turn, to the first block that is free."""
    busy_until = [0.0] * blocks
    for cost in costs.tolist():
        heapq.heapreplace(busy_until, busy_until[0] + cost)
    return max(busy_until)


def _leads(costs: Array, remaining: Array, blocks: int) -> Array:
    """How long before the end each item should start. `remaining` is its cost and that of all after it."""
    return array_module(costs).maximum(remaining / blocks, _MARGIN * costs)


def _by_comparing(costs: jax.Array, blocks: int) -> jax.Array:
    """Sums over every pair of items, which fill the card. XLA's scan and sort use one SM, and take 4 times
    as long, and under JAX 0.12.1 `jnp.cumsum` does not compile for a GPU at every size.

    The barriers keep what is found once for an item from being found again for each pair.
    """
    numbers, costs = jnp.arange(len(costs), dtype=jnp.int32), lax.optimization_barrier(costs)
    is_earlier = numbers < numbers[:, None]
    leads = lax.optimization_barrier(_leads(costs, jnp.where(is_earlier, 0, costs).sum(1), blocks))
    ranks = jnp.where(is_earlier, leads >= leads[:, None], leads > leads[:, None]).sum(1, dtype=jnp.int32)
    places = jnp.zeros_like(numbers).at[ranks.astype(jnp.uint32)]  # Unsigned, so that none is wrapped.
    return places.set(numbers, unique_indices=True, mode="promise_in_bounds")
