"""What the dkv and fused kernels share: an item's keys are resident, and queries stream past."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
from jax import lax

from splash_attn.backends.gpu.mask_tables import Steps, Tables
from splash_attn.backends.gpu.operands import bytes_per_head
from splash_attn.backends.gpu.plan import Plan
from splash_attn.backends.gpu.tile_scheduler import Item, Order, divide
from splash_attn.core.backend import Kernel
from splash_attn.support.rounding import tile_count

_L2_BYTES = 36 * 2**20  # Of 50 MiB, what can be counted on.


def order_of(plan: Plan, queries: Sequence[int], kv_len: int) -> Order:
    """`queries` is their batch, length and heads."""
    batch, q_len, q_heads = queries
    streamed = plan.heads * _streamed_bytes(plan, q_len)
    return Order.of(plan, (batch, q_heads, tile_count(kv_len, plan.block_kv)), streamed)


def heads_in_l2(plan: Plan) -> int:
    """Causal items go through their heads at different paces, so all of those are in use at once. This
    many fit in L2, whatever the length: the longer the rows, the fewer of them the SMs cover."""
    return max(_L2_BYTES // _streamed_bytes(plan, plan.multiprocessors * plan.block_kv), 1)


def _streamed_bytes(plan: Plan, queries: int) -> int:
    return bytes_per_head(plan, queries) + (plan.kernel == Kernel.FUSED) * 4 * queries * plan.head_dim


def for_each_step[C](tables: Tables, item: Item, visit: Callable[[Steps, jax.Array, C], C], carry: C) -> C:
    """Visits the live query tiles of each of the item's heads."""
    heads = tables.plan.heads

    def steps_of(head: jax.Array) -> Steps:
        return tables.steps(item.batch, head, item.row).share(item.split, tables.plan.splits)

    def visit_head(head: jax.Array, carry: C) -> C:
        steps = steps_of(head)
        return lax.fori_loop(steps.start, steps.stop, functools.partial(visit, steps), carry)

    if heads == 1:
        return visit_head(item.head, carry)
    fits = heads <= heads_in_l2(tables.plan) and tables.segments is None
    if fits or tables.bounds.shape[1] > 1 or tables.band.low is not None:
        return lax.fori_loop(item.head, item.head + heads, visit_head, carry)
    # Causal rows differ in where they start, but not in where they end. So from the last tile back, with the
    # heads innermost, neighbouring items read the same tiles at about the same time, and find them in L2.
    steps = steps_of(item.head)

    def visit_pair(number: jax.Array, carry: C) -> C:
        back, head = divide(number, heads)
        return visit(steps._replace(head=item.head + head), steps.stop - 1 - back, carry)

    return lax.fori_loop(0, (steps.stop - steps.start) * heads, visit_pair, carry)
