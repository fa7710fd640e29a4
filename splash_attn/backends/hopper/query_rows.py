"""What the forward and dq kernels share: each warpgroup holds 64 queries, and keys stream past."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax

from splash_attn.backends.hopper.operands import bytes_per_head, tile_of
from splash_attn.backends.hopper.pipeline import Ref, Ring
from splash_attn.backends.hopper.plan import ROWS, Plan
from splash_attn.backends.hopper.work import Item, Order, Queue, divide, make_queue
from splash_attn.masks.tiles import tile_count


class Scratch(NamedTuple):
    queue: Queue
    keys: Ring
    values: Ring
    staging: Ref

    @classmethod
    def of(cls, plan: Plan) -> Scratch:
        buffers = plan.buffers()
        keys, values = (Ring.of([tiles], writers=1, readers=plan.warpgroups) for tiles in buffers["streamed"])
        return cls(make_queue(plan), keys, values, buffers["staging"])


class Queries(NamedTuple):
    """One warpgroup's share of an item."""

    batch: jax.Array
    head: jax.Array
    first: jax.Array
    offset: Any
    """From the start of the tile."""

    @classmethod
    def of(cls, plan: Plan, item: Item, warpgroup: Any) -> Queries:
        split = divmod if isinstance(warpgroup, int) else divide
        head, block = split(warpgroup, plan.block_q // ROWS)
        return cls(item.batch, item.head + head, item.row * plan.block_q + block * ROWS, block * ROWS)

    def tile(self, ref: Ref) -> Ref:
        return tile_of(ref, self.batch, self.head, self.first)


def resident_tiles(plan: Plan, item: Item, ref: Ref) -> list[Ref]:
    return [Queries.of(plan, item, warpgroup).tile(ref) for warpgroup in range(plan.warpgroups)]


def key_tile(plan: Plan, item: Item, ref: Ref, column: jax.Array, q_heads: int) -> Ref:
    kv_head, _ = divide(item.head, q_heads // ref.shape[2])
    return tile_of(ref, item.batch, kv_head, column * plan.block_kv, plan.block_kv)


def order_of(plan: Plan, q: jax.Array, k: jax.Array, parts: int = 1) -> Order:
    batch, q_len, q_heads, _ = q.shape
    streamed = bytes_per_head(plan, k.shape[1]) * plan.heads * k.shape[2] // q_heads
    return Order.of(plan, (batch, q_heads, tile_count(q_len, plan.block_q)), streamed, parts)
