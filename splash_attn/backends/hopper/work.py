"""Deals work items to a grid of blocks that each stay on their multiprocessor until none are left."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.backends.hopper import counters
from splash_attn.backends.hopper.pipeline import FIRST_SLOT, Ring, Source, copies
from splash_attn.backends.hopper.plan import Plan
from splash_attn.backends.hopper.smem import Ref
from splash_attn.backends.hopper.timetable import timetable
from splash_attn.masks.pattern import Array, array_module

_TAKES_COST_ESTIMATE = "cost_estimate" in inspect.signature(plgpu.kernel).parameters  # Not in JAX 0.11.
_COMPILER_PARAMS = plgpu.CompilerParams(
    unsafe_no_auto_barriers=True,
    reduction_scratch_bytes=0,
    lowering_semantics=plgpu.LoweringSemantics.Lane,
)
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
    batch_innermost: bool
    """So that the items that read one tile of a bias, or add to its gradient, run together."""

    @classmethod
    def of(cls, plan: Plan, shape: tuple[int, int, int], streamed_bytes: int) -> Order:
        """`shape` is (batch, query heads, rows of tiles), and `streamed_bytes` is for one item's heads."""
        batch, q_heads, rows = shape
        parts = plan.parts * (plan.column_groups if plan.holds_keys else 1)
        lanes = batch * q_heads // plan.heads * parts
        room = _CACHED_BYTES // 4 if plan.has_dq_warpgroup else _CACHED_BYTES  # Housekeeping follows sooner.
        most = min(max(room * parts // streamed_bytes, 1), lanes)
        section = max(size for size in range(1, most + 1) if lanes % size == 0)
        directions = not plan.holds_keys, plan.features.shares_bias
        return cls(batch, q_heads // plan.heads, plan.heads, rows, parts, section, *directions)

    @property
    def count(self) -> int:
        return self.batch * self.head_blocks * self.rows * self.parts

    def item(self, ticket: jax.Array) -> Item:
        rest, lane = divide(ticket, self.section)
        section, row = divide(rest, self.rows)
        rest, part = divide(section * self.section + lane, self.parts)
        batch, head_block = (
            divide(rest, self.batch)[::-1] if self.batch_innermost else divide(rest, self.head_blocks)
        )
        return Item(batch, head_block * self.heads, self.rows - 1 - row if self.last_row_first else row, part)

    def costs(self, steps: Array) -> Array:
        """Each item's time, in steps. `steps` is `[batch or 1, heads or 1, rows]`, taken first to last."""
        xp, shape = array_module(steps), (self.batch, self.head_blocks, self.heads, self.rows)
        costs = xp.broadcast_to(steps, (self.batch, self.head_blocks * self.heads, self.rows)).reshape(shape)
        costs = costs.swapaxes(0, 1) if self.batch_innermost else costs
        costs = xp.repeat(costs.sum(2).astype(np.float32) / self.parts, self.parts, axis=1)
        return costs.reshape(-1, self.section, self.rows).swapaxes(1, 2).ravel() + 1

    def timetable(self, steps: Array, blocks: int) -> Array | None:
        return None if self.count <= blocks else timetable(self.costs(steps), blocks)


def divide(number: jax.Array, divisor: int) -> tuple[jax.Array, jax.Array]:
    """`divmod` for numbers known not to be negative."""
    return lax.div(number, np.int32(divisor)), lax.rem(number, np.int32(divisor))


class Queue(NamedTuple):
    """The ring of resident tiles. Each slot also carries the ticket of the item that it is for."""

    ring: Ring
    tickets: Ref

    def produce[C](self, launch: Launch, load: Callable[[Item, Callable[..., None], C], C], carry: C) -> None:
        """Calls `load(item, begin, carry)` for each item that this block wins. `load` first passes
        `begin` the sources of the resident tiles."""
        order, ring = launch.order, self.ring

        def announce(slot: jax.Array, ticket: jax.Array) -> None:
            ring.reserve(slot)
            self.tickets[slot] = ticket

        def load_item(state: tuple[jax.Array, jax.Array, C]) -> tuple[jax.Array, jax.Array, C]:
            ticket, slot, carry = state
            number = ticket if launch.timetable is None else launch.timetable[ticket]
            item = order.item(number)

            def begin(*sources: Source) -> None:
                if ring.slots == 1 and not launch.plan.interpret:  # The slot frees late: fetch as far as L2.
                    for source, buffer in zip(sources, ring.at(slot), strict=True):
                        for window, _ in copies(source, buffer):
                            plgpu.async_prefetch(window)
                announce(slot, number)
                ring.fill(slot, sources)
                if launch.gate is not None:
                    launch.gate(item)

            carry = load(item, begin, carry)
            return launch.ticket_after(ticket), ring.after(slot), carry

        state = (launch.first_ticket(), FIRST_SLOT, carry)
        ticket, slot, _ = lax.while_loop(lambda state: state[0] < order.count, load_item, state)
        announce(slot, ticket)
        ring.leave_empty(slot)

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


def make_queue(plan: Plan) -> Queue:
    """The queue's scratch types."""
    buffers, readers = plan.buffers(), plan.warpgroups + plan.has_dq_warpgroup
    return Queue(Ring.of(buffers["resident"], readers=readers), buffers["tickets"])


@dataclasses.dataclass(frozen=True)
class Launch:
    """What every warpgroup of a running kernel knows."""

    plan: Plan
    order: Order
    blocks: int
    counter: Ref | None
    """Starts at 0. The first numbers the items, and any others are the kernel's own."""
    timetable: Ref | None
    gate: Callable[[Item], None] | None = None
    """Holds back an item's streamed tiles until other blocks' work allows them."""

    def first_ticket(self) -> jax.Array:
        # Blocks that wait for one another must own no item before they run: some may not get an SM.
        return lax.axis_index("block") if self.gate is None else counters.take_ticket(self.counter)

    def ticket_after(self, ticket: jax.Array) -> jax.Array:
        taken = ticket if self.counter is None else counters.take_ticket(self.counter)
        return taken + (self.blocks if self.gate is None else 0)


def run_kernel(
    body: Callable[..., None],
    plan: Plan,
    order: Order,
    operands: Any,
    *,
    results: Sequence[Any],
    scratch: Any,
    timetable: Array | None = None,
    more_counters: int = 0,
) -> list[jax.Array]:
    """Calls `body(launch, operands, results, scratch)` with refs, on every warpgroup of every block.

    A result given as an array starts with that array's values, and one given as a type starts undefined.
    """
    blocks = min(order.count, 1 if plan.interpret else plan.multiprocessors)
    competes = (order.count > blocks or more_counters) and not plan.interpret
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
        compiler_params=dataclasses.replace(_COMPILER_PARAMS, approx_math=not plan.is_exact),
        **({"cost_estimate": plan.cost_estimate} if _TAKES_COST_ESTIMATE else {}),
    )

    @pl.run_state  # Unlike `jax.new_ref`, this leaves no effect for the caller's primitives to handle.
    def update(refs: tuple[Ref | None, list[Ref], list[Any]]) -> None:
        counter, results, addressed = *refs[:2], iter(refs[2])
        given = jax.tree.map(
            lambda x: next(addressed) if _is_addressed(x) else x, tables, is_leaf=_is_addressed
        )
        written = call(given, counter, [ref for ref, new in zip(results, is_new, strict=True) if not new])
        for ref, value in zip(itertools.compress(results, is_new), written, strict=True):
            ref[...] = value

    initial = [jnp.zeros_like(result) if new else result for result, new in zip(results, is_new, strict=True)]
    addressed = list(filter(_is_addressed, jax.tree.leaves(tables, is_leaf=_is_addressed)))
    return update((jnp.zeros(1 + more_counters, jnp.int32) if competes else None, initial, addressed))[1]


def _is_addressed(operand: Any) -> bool:
    """Pallas takes inline code to write whatever it addresses, so such operands go in as refs."""
    return getattr(operand, "is_addressed", False)
