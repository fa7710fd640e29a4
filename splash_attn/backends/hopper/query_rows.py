"""What the forward and dq kernels share: each warpgroup holds 64 queries, and keys stream past."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax

from splash_attn.backends.hopper.operands import Corner, Operand, bytes_per_head
from splash_attn.backends.hopper.pipeline import Ring
from splash_attn.backends.hopper.plan import PANEL, ROWS, Plan
from splash_attn.backends.hopper.programmable.scorer import Scorer, ring_of
from splash_attn.backends.hopper.programmable.terms import Place
from splash_attn.backends.hopper.smem import Matrix
from splash_attn.backends.hopper.work import Item, Order, Queue, divide, make_queue
from splash_attn.support.rounding import tile_count


class Scratch(NamedTuple):
    queue: Queue
    keys: Ring
    values: Ring
    staging: Matrix
    terms: Ring | None

    @classmethod
    def of(cls, plan: Plan) -> Scratch:
        buffers = plan.buffers()
        keys, values = (Ring.of([tiles], readers=plan.warpgroups) for tiles in buffers["streamed"])
        return cls(make_queue(plan), keys, values, buffers["staging"], ring_of(plan))

    @property
    def streamed(self) -> list[Ring]:
        """The rings that move on by one slot at each step. The first always has room for the output."""
        return list(filter(None, (self.values, self.keys, self.terms)))

    def open(self) -> None:
        for ring in self.streamed:
            ring.open()


class Share(NamedTuple):
    """One warpgroup's part of every item: a block of rows, and some columns of their result."""

    block: Any
    first_panel: Any
    width: int

    @classmethod
    def of(cls, plan: Plan, warpgroup: jax.Array) -> Share:
        width = plan.group_width(*plan.result_dims)
        group, block = (0, warpgroup) if plan.column_groups == 1 else divide(warpgroup, plan.row_blocks)
        return cls(block, group * (width // PANEL), width)

    def columns(self, tile: Matrix) -> Matrix:
        return tile.columns(self.first_panel, self.width)


class Queries(NamedTuple):
    """One of an item's blocks of 64 rows."""

    batch: jax.Array
    head: jax.Array
    first: jax.Array
    offset: Any
    """From the start of the tile."""

    @classmethod
    def of(cls, plan: Plan, item: Item, block: Any) -> Queries:
        split = divmod if isinstance(block, int) else divide
        head, block = split(block, plan.block_q // ROWS)
        return cls(item.batch, item.head + head, item.row * plan.block_q + block * ROWS, block * ROWS)

    @property
    def place(self) -> Place:
        return Place(self.batch, self.head, self.first)

    def corner(self, operand: Operand, first_panel: Any = 0) -> Corner:
        return operand.at(self.batch, self.head, self.first, first_panel * PANEL)


def resident_corners(plan: Plan, item: Item, operand: Operand) -> list[Corner]:
    return [Queries.of(plan, item, block).corner(operand) for block in range(plan.row_blocks)]


def load_terms(scorer: Scorer, scratch: Scratch, item: Item, slot: jax.Array, column: jax.Array) -> None:
    if scratch.terms is not None:
        places = [Queries.of(scorer.plan, item, block).place for block in range(scorer.plan.row_blocks)]
        scorer.load(scratch.terms, slot, places, column)


def key_corner(plan: Plan, item: Item, operand: Operand, column: jax.Array, q_heads: int) -> Corner:
    kv_head, _ = divide(item.head, q_heads // operand.shape[2])
    return operand.at(item.batch, kv_head, column * plan.block_kv)


def order_of(plan: Plan, q: Operand, k: Operand) -> Order:
    batch, q_len, q_heads, _ = q.shape
    streamed = bytes_per_head(plan, k.shape[1]) * plan.heads * k.shape[2] // q_heads
    return Order.of(plan, (batch, q_heads, tile_count(q_len, plan.block_q)), streamed)
