"""What the dkv and fused kernels share: an item's keys are resident, and queries stream past."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from splash_attn.backends.gpu.mask_tables import Steps, Tables
from splash_attn.backends.gpu.operands import Corner, Operand, bytes_per_head
from splash_attn.backends.gpu.plan import Plan
from splash_attn.backends.gpu.row_statistics import BackwardOperands
from splash_attn.backends.gpu.smem import Ref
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
    """Visits the live query tiles of each of the item's heads.

    Causal rows differ in where they start, but not in where they end. So from the last tile back, with the
    heads innermost, neighbouring items keep their distance. Each then finds its tiles in L2, and its turn to
    add to dq, where it has to wait for one. A row's splits take its steps in rotation, for the same reason.

    With `pairs_rows`, the short rows go forwards. Each begins as the long row that it follows ends, so they
    too reach every tile together.
    """
    plan = tables.plan

    def visit_heads(count: int, first: jax.Array, carry: C) -> C:
        steps = tables.steps(item.batch, first, item.row)
        visits = (steps.stop - steps.start) * count

        def visit_one(number: jax.Array, carry: C) -> C:
            done, head = divide(number if plan.splits == 1 else number * plan.splits + item.split, count)
            step = steps.stop - 1 - done if count > 1 or plan.adds_in_turn else steps.start + done
            if plan.pairs_rows:
                step = lax.select(item.row < tables.bounds.shape[2] // 2, step, steps.start + done)
            return visit(steps._replace(head=first + head), step, carry)

        if plan.splits > 1:
            visits, _ = divide(visits + (plan.splits - 1) - item.split, plan.splits)
        return lax.fori_loop(0, visits, visit_one, carry)

    fits = plan.heads <= heads_in_l2(plan) and tables.segments is None and not plan.adds_in_turn
    if plan.heads > 1 and (fits or tables.bounds.shape[1] > 1 or tables.band.low is not None):
        return lax.fori_loop(item.head, item.head + plan.heads, functools.partial(visit_heads, 1), carry)
    return visit_heads(plan.heads, item.head, carry)


def result_types(operands: BackwardOperands, plan: Plan) -> list[jax.ShapeDtypeStruct]:
    """Of dk and dv. Items that share a tile of keys each write their own part of its gradients."""
    (batch, kv_len, *_), q_heads = operands.k.shape, operands.q.shape[2]
    rows = plan.splits * batch, kv_len, q_heads // plan.heads
    return [jax.ShapeDtypeStruct((*rows, dim), plan.result_dtype) for dim in plan.result_dims]


def result_corner(plan: Plan, result: Ref, item: Item, offset: Any, left: Any = 0) -> Corner:
    """Where an item's keys from `offset` on go, in one of `result_types`."""
    batch = item.batch if plan.splits == 1 else item.split * (result.shape[0] // plan.splits) + item.batch
    return Operand((result,)).at(
        batch, divide(item.head, plan.heads)[0], item.row * plan.block_kv + offset, left
    )


def summed(result: jax.Array, operands: BackwardOperands, plan: Plan) -> jax.Array:
    """dk or dv, from the items' parts."""
    if not plan.partial_results:
        return result
    return result.reshape(plan.splits, *operands.k.shape[:3], -1, result.shape[3]).sum((0, 4))
