"""Numbers a kernel's work items, and orders those of unequal cost so that the blocks finish together."""

from __future__ import annotations

import dataclasses
import heapq
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from splash_attn.backends.gpu.plan import Plan
from splash_attn.support.axes import Array, array_module

_MARGIN = 1.25  # On an item's count of steps, for its time.
_MOVABLE = 4096
"""Of traced items, only this many of the last are moved. An earlier one has some 30 waves to finish in."""


class Item(NamedTuple):
    """One row of tiles for a few heads, or one of its splits."""

    batch: jax.Array
    head: jax.Array
    """The first query head."""
    row: jax.Array
    split: jax.Array


@dataclasses.dataclass(frozen=True)
class Order:
    """Numbers the items. Heads go in sections whose streamed operands fit in L2 together, and within
    a section the rows that a causal mask makes longest go first, so that the blocks finish together."""

    batch: int
    head_blocks: int
    heads: int
    rows: int
    splits: int
    section: int
    last_row_first: bool
    batch_innermost: bool
    """So that the items that read one tile of a bias, or add to its gradient, run together."""
    keeps_rows_in_order: bool = False
    """Whether an item may wait for its heads' earlier rows, which must then be taken before it."""

    @classmethod
    def of(cls, plan: Plan, shape: tuple[int, int, int], streamed_bytes: int) -> Order:
        """`shape` is (batch, query heads, rows of tiles), and `streamed_bytes` is for one item's heads."""
        batch, q_heads, rows = shape
        splits = plan.splits * (plan.column_groups if plan.holds_keys else 1)
        lanes = batch * q_heads // plan.heads * splits
        sizes = [size for size in range(1, lanes + 1) if lanes % size == 0]
        if plan.adds_in_turn:  # A row may wait for any split of an earlier one, so they share a section.
            sizes = [size for size in sizes if size % splits == 0]
            section = min(sizes, key=lambda size: abs(math.log(size / splits / plan.lanes)))
        elif plan.pairs_rows:  # Two waves make a section.
            section = max(size for size in sizes if size <= max(2 * plan.multiprocessors // rows, 1))
        else:
            section = max(
                size for size in sizes if size <= max(plan.cached_bytes * splits // streamed_bytes, 1)
            )
        directions = not plan.holds_keys, plan.features.shares_bias, plan.adds_in_turn
        return cls(batch, q_heads // plan.heads, plan.heads, rows, splits, section, *directions)

    @property
    def count(self) -> int:
        return self.batch * self.head_blocks * self.rows * self.splits

    def item(self, ticket: jax.Array) -> Item:
        rest, lane = divide(ticket, self.section)
        section, row = divide(rest, self.rows)
        rest, split = divide(section * self.section + lane, self.splits)
        batch, head_block = (
            divide(rest, self.batch)[::-1] if self.batch_innermost else divide(rest, self.head_blocks)
        )
        return Item(
            batch, head_block * self.heads, self.rows - 1 - row if self.last_row_first else row, split
        )

    def costs(self, steps: Array) -> Array:
        """Each item's time, in steps. `steps` is `[batch or 1, heads or 1, rows]`, taken first to last."""
        xp, shape = array_module(steps), (self.batch, self.head_blocks, self.heads, self.rows)
        costs = xp.broadcast_to(steps, (self.batch, self.head_blocks * self.heads, self.rows)).reshape(shape)
        costs = costs.swapaxes(0, 1) if self.batch_innermost else costs
        costs = xp.repeat(costs.sum(2).astype(np.float32) / self.splits, self.splits, axis=1)
        return costs.reshape(-1, self.section, self.rows).swapaxes(1, 2).ravel() + 1

    def longest_first(self, steps: Array, blocks: int) -> Array | None:
        if self.count <= blocks:
            return None
        costs = urgent = self.costs(steps)
        if self.keeps_rows_in_order:  # An item must start as early as any that may wait for it.
            by_row = costs.reshape(-1, self.rows, self.section)
            if isinstance(by_row, np.ndarray):
                urgent = np.maximum.accumulate(by_row[:, ::-1], axis=1)[:, ::-1].ravel()
            else:
                window, padding = (1, self.rows, 1), [(0, 0), (0, self.rows - 1), (0, 0)]
                urgent = lax.reduce_window(by_row, -np.inf, lax.max, window, (1, 1, 1), padding).ravel()
        return longest_first(costs, blocks, urgent)


def divide(number: jax.Array, divisor: int) -> tuple[jax.Array, jax.Array]:
    """`divmod` for numbers known not to be negative."""
    return lax.div(number, np.int32(divisor)), lax.rem(number, np.int32(divisor))


def longest_first(costs: Array, blocks: int, urgent: Array) -> Array | None:
    """The items' numbers, with any that would hold up the end moved earlier. None if that is no help.

    Each is to start at least its `urgent` steps before the end. None overtakes one that is as urgent.
    """
    if not isinstance(costs, np.ndarray):
        fixed = max(len(costs) - _MOVABLE, 0)
        moved = _by_comparing(costs[fixed:], urgent[fixed:], blocks)
        return jnp.append(np.arange(fixed, dtype=np.int32), fixed + moved)
    leads = _leads(urgent, np.cumsum(costs[::-1])[::-1], blocks)
    numbers = np.argsort(-leads, stable=True).astype(np.int32)
    return numbers if time_to_finish(costs[numbers], blocks) < time_to_finish(costs, blocks) else None


def time_to_finish(costs: Array, blocks: int) -> float:
    """When each item goes, in turn, to the first block that is free."""
    busy_until = [0.0] * blocks
    for cost in costs.tolist():
        heapq.heapreplace(busy_until, busy_until[0] + cost)
    return max(busy_until)


def descending_ranks(values: jax.Array) -> jax.Array:
    """Each value's place in a stable sort. Comparing every pair is one launch, and XLA's sort is several."""
    numbers = jnp.arange(len(values), dtype=jnp.int32)
    is_ahead = jnp.where(numbers < numbers[:, None], values >= values[:, None], values > values[:, None])
    return is_ahead.sum(1, dtype=jnp.int32)


def _leads(urgent: Array, remaining: Array, blocks: int) -> Array:
    """How long before the end each item should start. `remaining` is its cost and that of all after it."""
    return array_module(urgent).maximum(remaining / blocks, _MARGIN * urgent)


def _by_comparing(costs: jax.Array, urgent: Array, blocks: int) -> jax.Array:
    """Sums over every pair of items, which fill the card. XLA's scan and sort use one SM, and take 4 times
    as long, and under JAX 0.12.1 `jnp.cumsum` does not compile for a GPU at every size.

    The barriers keep what is found once for an item from being found again for each pair.
    """
    numbers, costs = jnp.arange(len(costs), dtype=jnp.int32), lax.optimization_barrier(costs)
    is_earlier = numbers < numbers[:, None]
    leads = lax.optimization_barrier(_leads(urgent, jnp.where(is_earlier, 0, costs).sum(1), blocks))
    ranks = descending_ranks(leads)
    places = jnp.zeros_like(numbers).at[ranks.astype(jnp.uint32)]  # Unsigned, so that none is wrapped.
    return places.set(numbers, unique_indices=True, mode="promise_in_bounds")
