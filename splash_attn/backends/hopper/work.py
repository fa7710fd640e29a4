"""Deals work items to a grid of blocks that each stay on their multiprocessor until none are left."""

from __future__ import annotations

import dataclasses
import heapq
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.backends.hopper import ptx
from splash_attn.backends.hopper.pipeline import FIRST_SLOT, Ref, Ring
from splash_attn.backends.hopper.plan import Plan
from splash_attn.support.axes import Array, array_module

MULTIPROCESSORS = 132
_COMPILER_PARAMS = plgpu.CompilerParams(
    approx_math=True,
    unsafe_no_auto_barriers=True,
    reduction_scratch_bytes=0,
    lowering_semantics=plgpu.LoweringSemantics.Lane,
)
_MARGIN = 1.1  # On an item's count of steps, for its time.
_CACHED_BYTES = 24 * 2**20  # About half of L2, each half of which keeps its own copy of what it reads.


class Item(NamedTuple):
    """One row of tiles for a few heads, or one of the parts that it is split into."""

    batch: jax.Array
    head: jax.Array
    """The first query head."""
    row: jax.Array
    part: jax.Array


@dataclasses.dataclass(frozen=True)
class Order:
    """Numbers the items. Heads go in sections whose streamed operands fit in L2 together, and within
    a section the rows that a causal mask makes longest go first, so that the blocks finish together."""

    batch: int
    head_blocks: int
    heads: int
    rows: int
    parts: int
    section: int
    last_row_first: bool

    @classmethod
    def of(cls, plan: Plan, shape: tuple[int, int, int], streamed_bytes: int, parts: int = 1) -> Order:
        """`shape` is (batch, query heads, rows of tiles), and `streamed_bytes` is for one item's heads."""
        batch, q_heads, rows = shape
        lanes = batch * q_heads // plan.heads * parts
        most = min(max(_CACHED_BYTES * parts // streamed_bytes, 1), lanes)
        section = max(size for size in range(1, most + 1) if lanes % size == 0)
        return cls(batch, q_heads // plan.heads, plan.heads, rows, parts, section, not plan.holds_keys)

    @property
    def count(self) -> int:
        return self.batch * self.head_blocks * self.rows * self.parts

    def item(self, ticket: jax.Array) -> Item:
        rest, lane = divide(ticket, self.section)
        section, row = divide(rest, self.rows)
        rest, part = divide(section * self.section + lane, self.parts)
        batch, head_block = divide(rest, self.head_blocks)
        return Item(batch, head_block * self.heads, self.rows - 1 - row if self.last_row_first else row, part)

    def timetable(self, steps: Array) -> Array | None:
        """The items' numbers, with any that would hold up the end moved earlier. None if that is no help.

        `steps` is `[batch or 1, heads or 1, rows]`, for rows taken first to last and in one part.
        """
        if self.count <= MULTIPROCESSORS:
            return None
        xp = array_module(steps)
        costs = xp.broadcast_to(steps, (self.batch, self.head_blocks * self.heads, self.rows)).astype(
            np.float32
        )
        costs = costs.reshape(-1, self.section, self.heads, self.rows).sum(2).swapaxes(1, 2).ravel() + 1
        finished = xp.cumsum(costs) / MULTIPROCESSORS
        starts, latest = finished - costs / MULTIPROCESSORS, finished[-1] - _MARGIN * costs
        numbers = xp.argsort(xp.minimum(starts, latest), stable=True).astype(np.int32)
        return None if xp is np and time_to_finish(costs[numbers]) >= time_to_finish(costs) else numbers


def time_to_finish(costs: Array) -> float:
    """When each item goes, in turn, to the first block that is free."""
    blocks = [0.0] * MULTIPROCESSORS
    for cost in costs.tolist():
        heapq.heapreplace(blocks, blocks[0] + cost)
    return max(blocks)


def divide(number: jax.Array, divisor: int) -> tuple[jax.Array, jax.Array]:
    """`divmod` for numbers known not to be negative."""
    return lax.div(number, np.int32(divisor)), lax.rem(number, np.int32(divisor))


class Queue(NamedTuple):
    """The ring of resident tiles. Each slot also carries the ticket of the item that it is for."""

    ring: Ring
    tickets: Ref

    def produce[C](self, launch: Launch, load: Callable[[Item, Callable[..., None], C], C], carry: C) -> None:
        """Calls `load(item, begin, carry)` for each item that this block wins. `load` first passes
        `begin` the resident tiles: for each buffer, one source or a list with one for each warpgroup."""
        order, ring = launch.order, self.ring

        def announce(slot: jax.Array, ticket: jax.Array) -> None:
            ring.reserve(slot)
            self.tickets[slot] = ticket

        def load_item(state: tuple[jax.Array, jax.Array, C]) -> tuple[jax.Array, jax.Array, C]:
            ticket, slot, carry = state
            number = ticket if launch.timetable is None else launch.timetable[ticket]

            def begin(*sources: Any) -> None:
                copies = _pair_up(sources, ring.at(slot))
                if ring.slots == 1 and not launch.plan.interpret:  # The slot frees late: fetch as far as L2.
                    for source, _ in copies:
                        plgpu.async_prefetch(source)
                announce(slot, number)
                for source, buffer in copies:
                    plgpu.copy_gmem_to_smem(source, buffer, ring.full.at[slot])

            carry = load(order.item(number), begin, carry)
            return launch.ticket_after(ticket), ring.after(slot), carry

        state = (lax.axis_index("block"), FIRST_SLOT, carry)
        ticket, slot, _ = lax.while_loop(lambda state: state[0] < order.count, load_item, state)
        announce(slot, ticket)
        for _ in range(resident_copies(launch.plan)):
            ring.publish(slot)

    def consume[C](self, order: Order, run: Callable[[Item, jax.Array, C], C], carry: C) -> None:
        """Calls `run(item, slot, carry)` once each item's tiles have arrived. `run` releases the slot."""

        def receive(slot: Any) -> jax.Array:
            self.ring.wait(slot)
            return self.tickets[slot]

        def run_item(state: tuple[jax.Array, jax.Array, C]) -> tuple[jax.Array, jax.Array, C]:
            ticket, slot, carry = state
            carry = run(order.item(ticket), slot, carry)
            slot = self.ring.after(slot)
            return receive(slot), slot, carry

        self.ring.open()
        lax.while_loop(lambda state: state[0] < order.count, run_item, (receive(0), FIRST_SLOT, carry))


def resident_copies(plan: Plan) -> int:
    return len(plan.buffers()["resident"]) * (1 if plan.holds_keys else plan.warpgroups)


def make_queue(plan: Plan) -> Queue:
    """The queue's scratch types."""
    buffers, readers = plan.buffers(), plan.warpgroups + plan.has_dq_warpgroup
    return Queue(
        Ring.of(buffers["resident"], writers=resident_copies(plan), readers=readers), buffers["tickets"]
    )


@dataclasses.dataclass(frozen=True)
class Launch:
    """What every warpgroup of a running kernel knows."""

    plan: Plan
    order: Order
    blocks: int
    counter: Ref | None
    timetable: Ref | None

    def ticket_after(self, ticket: jax.Array) -> jax.Array:
        return self.blocks + (ticket if self.counter is None else ptx.take_ticket(self.counter))


def run_kernel(
    body: Callable[..., None],
    plan: Plan,
    order: Order,
    operands: Any,
    *,
    results: Sequence[Any],
    scratch: Any,
    timetable: Array | None = None,
) -> list[jax.Array]:
    """Calls `body(launch, operands, results, scratch)` with refs, on every warpgroup of every block.

    A result given as an array starts with that array's values, and one given as a type starts undefined.
    """
    blocks = min(order.count, 1 if plan.interpret else MULTIPROCESSORS)
    competes = order.count > blocks and not plan.interpret
    tables = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, (operands, timetable))
    is_new = [isinstance(result, jax.ShapeDtypeStruct) for result in results]

    def kernel(tables: Any, counter: Ref | None, updated: list[Ref], *refs: Any) -> None:
        sources = iter(updated), iter(refs)
        body(
            Launch(plan, order, blocks, counter, tables[1]),
            tables[0],
            [next(sources[new]) for new in is_new],
            refs[-1],
        )

    call = plgpu.kernel(
        kernel,
        out_type=list(itertools.compress(results, is_new)),
        scratch_types=[scratch],
        grid=(blocks,),
        grid_names=("block",),
        num_threads=plan.warpgroups + 1 + plan.has_dq_warpgroup,
        thread_name="warpgroup",
        kernel_name=f"splash_{plan.kernel}",
        interpret=plgpu.InterpretGPUParams() if plan.interpret is True else plan.interpret or None,
        compiler_params=_COMPILER_PARAMS,
    )

    @pl.run_state  # Unlike `jax.new_ref`, this leaves no effect for the caller's primitives to handle.
    def update(refs: tuple[Ref | None, list[Ref]]) -> None:
        counter, results = refs
        written = call(tables, counter, [ref for ref, new in zip(results, is_new, strict=True) if not new])
        for ref, value in zip(itertools.compress(results, is_new), written, strict=True):
            ref[...] = value

    initial = [jnp.zeros_like(result) if new else result for result, new in zip(results, is_new, strict=True)]
    return update((jnp.zeros(1, jnp.int32) if competes else None, initial))[1]


def _pair_up(sources: Sequence[Any], buffers: Sequence[Ref]) -> list[tuple[Ref, Ref]]:
    copies = []
    for source, buffer in zip(sources, buffers, strict=True):
        if isinstance(source, list):
            copies += [(part, buffer.at[number]) for number, part in enumerate(source)]
        else:
            copies.append((source, buffer))
    return copies
