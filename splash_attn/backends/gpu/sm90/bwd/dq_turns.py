"""How the fused kernel sums dq in a fixed order: the tiles of keys take turns at each tile of queries.

The first writes a float32 sum, the next ones add to it, and the last reads it back and writes dq. So no pass
has to zero the sums or to cast them. A counter for each tile of queries says whose turn it is.

An item waits only for items with earlier tickets, and only a running block takes a ticket. So the earliest
unfinished item is always running, however few SMs there are.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.backends.gpu import ptx
from splash_attn.backends.gpu.fragments import ROWS
from splash_attn.backends.gpu.key_rows import for_each_step
from splash_attn.backends.gpu.mask_tables import Steps, Tables
from splash_attn.backends.gpu.operands import Operand
from splash_attn.backends.gpu.sm90.bwd.dq_pieces import Piece
from splash_attn.backends.gpu.sm90.bwd.prepostprocess import PrePostprocess
from splash_attn.backends.gpu.sm90.bwd.streamed_queries import Scratch
from splash_attn.backends.gpu.sm90.bwd.turn_sums import Sum
from splash_attn.backends.gpu.sm90.isa import counters
from splash_attn.backends.gpu.sm90.isa.pipeline import FIRST_SLOT, Pipeline, copies
from splash_attn.backends.gpu.smem import Matrix, Ref
from splash_attn.backends.gpu.tile_scheduler import Item, Order
from splash_attn.support.rounding import tile_count

_SPACING = 8  # Each counter has a sector of L2 to itself.
_NO_TILE = np.int32(-1)


def counters_needed(order: Order, tables: Tables) -> int:
    tiles = order.batch * order.head_blocks * order.heads * tile_count(tables.q_len, tables.plan.block_q)
    return _SPACING * tiles if order.rows > 1 else 0


class _Visit(NamedTuple):
    """One item's step, at a tile of dq."""

    steps: Steps
    column: jax.Array
    tile: jax.Array
    """Its number among those of all the heads."""
    turn: Any
    is_last: Any


@dataclasses.dataclass(frozen=True)
class Turns:
    """A warpgroup makes the pieces, and hands them through `staging` to a warp that waits and copies.
    Memory's latency would otherwise hold up the products."""

    order: Order
    tables: Tables
    scratch: Scratch
    staging: Pipeline
    counters: Ref | None
    """The last of them are the tiles'. The interpreter has none, since it runs one item at a time."""
    sums: Ref | None
    """None with a single tile of keys, whose pieces are complete."""
    dq: Operand
    factor: float
    """From the sums to dq."""

    def make_pieces(self, processing: PrePostprocess | None) -> None:
        """For the dq warpgroup."""
        queue, cotangents, staging = self.scratch.queue, self.scratch.ds, self.staging
        assert cotangents is not None

        def run_step(k: Matrix, steps: Steps, step: jax.Array, slots: Any) -> Any:
            ds_slot, slot = slots
            (ds,) = cotangents.wait(ds_slot)
            for piece in self._pieces:
                issued = piece.issue(ds, k)
                if is_first := piece == self._pieces[0]:  # The tables are read while the product runs.
                    visit = self._visit(steps, step)
                staging.reserve(slot)
                self._fetch_if_last(visit, piece, slot, waits=is_first)
                product = issued.wait()
                if piece == self._pieces[-1]:
                    cotangents.release(ds_slot)
                self._stage(visit, piece, slot, product)
                slot = staging.after(slot)
            return cotangents.after(ds_slot), slot

        def run_item(item: Item, resident: jax.Array, slots: Any) -> Any:
            if processing is not None:
                processing.help_prepare(item)
            k, _ = queue.pipe.at(resident)
            slots = for_each_step(self.tables, item, functools.partial(run_step, k), slots)
            queue.pipe.release(resident)
            return slots

        cotangents.open()
        queue.consume(self.order, run_item, (FIRST_SLOT, FIRST_SLOT))

    def send_pieces(self) -> None:
        """For one warp. A step's copies run on into the next, until it has looked up its own turn."""
        queue, staging = self.scratch.queue, self.staging

        def finish_step(slot: jax.Array, tile: Any, was_last: Any) -> None:
            @pl.when(tile != _NO_TILE)
            def _() -> None:
                plgpu.wait_smem_to_gmem(0)
                staging.release(staging.after(slot))  # Of two slots, that is also the one before.
                if self._has_counters:
                    pl.when(~was_last)(lambda: counters.signal(self._counter(tile)))

        def run_step(steps: Steps, step: jax.Array, state: Any) -> Any:
            visit, slot = self._visit(steps, step), state[0]
            seen = counters.acquire(self._counter(visit.tile)) if self._has_counters else None
            finish_step(*state)
            if seen is not None:  # In the last turn, the warpgroup does the waiting.
                counters.spin_until(self._counter(visit.tile), jnp.where(visit.is_last, 0, visit.turn), seen)
            for piece in self._pieces:
                self._send(visit, piece, slot)
                slot = staging.after(slot)
                if piece != self._pieces[0]:
                    plgpu.wait_smem_to_gmem(1, wait_read_only=True)
                    staging.release(slot)
            return slot, visit.tile, jnp.asarray(visit.is_last)

        def run_item(item: Item, resident: jax.Array, slot: jax.Array) -> jax.Array:
            queue.pipe.release(resident)
            state = for_each_step(self.tables, item, run_step, (slot, _NO_TILE, np.False_))
            finish_step(*state)
            return state[0]

        staging.open()
        queue.consume(self.order, run_item, FIRST_SLOT)

    def _fetch_if_last(self, visit: _Visit, piece: Piece, slot: jax.Array, *, waits: bool) -> None:
        def fetch() -> None:
            if waits and self._has_counters:
                counters.spin_until(self._counter(visit.tile), visit.turn)
            self._sum(visit, piece, slot).fetch()

        if self.sums is not None:
            pl.when(visit.is_last & (visit.turn > 0))(fetch)

    def _stage(self, visit: _Visit, piece: Piece, slot: jax.Array, product: jax.Array) -> None:
        def stage_dq(total: jax.Array) -> None:
            self.staging.at(slot)[0].columns(0, piece.width).write(total * self.factor)

        if self.sums is None:
            stage_dq(product)
        else:
            own = self._sum(visit, piece, slot)
            lax.cond(visit.is_last, lambda: stage_dq(own.total(product)), lambda: own.stage(product))
        ptx.fence_smem(self.tables.plan.interpret)
        self.staging.publish(slot)

    def _send(self, visit: _Visit, piece: Piece, slot: jax.Array) -> None:
        (staged,) = self.staging.wait(slot)

        def send_dq() -> None:
            corner = self.dq.at(visit.steps.batch, visit.steps.head, self._top(visit, piece), piece.left)
            for window, panel in copies(corner, staged.columns(0, piece.width)):
                plgpu.copy_smem_to_gmem(panel, window, commit_group=False)

        if self.sums is None:
            send_dq()
        else:
            lax.cond(visit.is_last, send_dq, lambda: self._sum(visit, piece, slot).send())
        plgpu.commit_smem_to_gmem_group()

    def _visit(self, steps: Steps, step: jax.Array) -> _Visit:
        tables, column = self.tables, self.tables.column(steps, step)
        head = steps.batch * self.dq.shape[2] + steps.head
        tile = head * tile_count(tables.q_len, tables.plan.block_q) + column
        if self.sums is None:
            return _Visit(steps, column, tile, 0, True)
        turn, visits = tables.turn(steps, step), tables.visits(steps.batch, steps.head, column, steps.lengths)
        return _Visit(steps, column, tile, turn, turn + 1 == visits)

    def _sum(self, visit: _Visit, piece: Piece, slot: jax.Array) -> Sum:
        assert self.sums is not None
        rows = self.sums.at[visit.steps.batch, visit.steps.head, pl.ds(self._top(visit, piece), ROWS)]
        return Sum(rows, piece.left, piece.width, visit.turn, self.staging.at(slot)[0])

    def _top(self, visit: _Visit, piece: Piece) -> jax.Array:
        return visit.column * self.tables.plan.block_q + piece.block * ROWS

    def _counter(self, tile: jax.Array) -> Ref:
        assert self.counters is not None
        first = self.counters.shape[0] - counters_needed(self.order, self.tables)
        return self.counters.at[pl.ds(first + _SPACING * tile, 1)]

    @property
    def _has_counters(self) -> bool:
        return self.counters is not None and self.sums is not None

    @property
    def _pieces(self) -> list[Piece]:
        return Piece.all_of(self.tables.plan)
