"""How the fused kernel sums dq fastest over long rows: each item adds its part as soon as it has it.

TMA adds the parts into a float32 array, in an order that varies from run to run.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.backends.gpu.fragments import ROWS
from splash_attn.backends.gpu.key_rows import for_each_step
from splash_attn.backends.gpu.mask_tables import Steps, Tables
from splash_attn.backends.gpu.operands import Corner, Operand
from splash_attn.backends.gpu.sm90.bwd import dq_accumulator
from splash_attn.backends.gpu.sm90.bwd.dq_pieces import Piece
from splash_attn.backends.gpu.sm90.bwd.prepostprocess import PrePostprocess
from splash_attn.backends.gpu.sm90.bwd.streamed_queries import Scratch
from splash_attn.backends.gpu.sm90.isa import pipeline
from splash_attn.backends.gpu.sm90.isa.pipeline import FIRST_SLOT, Pipeline
from splash_attn.backends.gpu.smem import Matrix
from splash_attn.backends.gpu.tile_scheduler import Item, Order


@dataclasses.dataclass(frozen=True)
class Adder:
    """Makes dq's pieces, and adds them to the sums of `processing`, or else to a float32 `dq`
    of zeros. That is the dq warpgroup's whole work or, with `consumers_make_dq`, part of each consumer's."""

    tables: Tables
    scratch: Scratch
    dq: Operand
    processing: PrePostprocess | None

    def run(self, order: Order, staging: Matrix) -> None:
        """For the dq warpgroup."""
        queue = self.scratch.queue

        def run_item(item: Item, resident: jax.Array, slot: jax.Array) -> jax.Array:
            def visit(steps: Steps, step: jax.Array, slot: jax.Array) -> jax.Array:
                self._add(resident, self._corner(steps, step), slot, staging)
                return self._ds.after(slot)

            if self.processing is not None:
                self.processing.help_prepare(item)
            slot = for_each_step(self.tables, item, visit, slot)
            queue.pipe.release(resident)
            if self.processing is not None:
                self.processing.finish(item)
            return slot

        self._ds.open()
        queue.consume(order, run_item, FIRST_SLOT)
        if self.processing is not None:
            self.processing.help_cast()

    def for_each_step[C](
        self,
        item: Item,
        resident: jax.Array,
        warpgroup: jax.Array,
        slot: jax.Array,
        visit: Callable[[Steps, jax.Array, C], C],
        carry: C,
    ) -> C:
        """For a consumer, whose `visit` shares its score cotangents from `slot` on. Each step ends with its
        half of the step before's dq, so that it need not wait for the other consumer. It has no
        registers to spare for `help_prepare`."""
        staging = self.scratch.staging[warpgroup]

        def add_last(head: jax.Array, first: jax.Array, slot: jax.Array) -> None:
            corner, before = self.dq.at(item.batch, head, first), self._ds.after(slot)  # There are two slots.
            add = functools.partial(self._add, resident, corner, before, staging, warpgroup)
            # A first step has none to add, and waits for the last item's dk and dv to leave `staging`.
            lax.cond(first >= 0, add, lambda: plgpu.wait_smem_to_gmem(0, wait_read_only=True))

        def visit_and_add(steps: Steps, step: jax.Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
            carry, head, first, slot = state
            carry, corner = visit(steps, step, carry), self._corner(steps, step)
            add_last(head, first, slot)
            return carry, corner.head, corner.first, self._ds.after(slot)

        state: Any = carry, item.head, np.int32(-1), slot
        carry, *last = for_each_step(self.tables, item, visit_and_add, state)
        add_last(*last)
        if self.processing is not None:
            self.processing.finish(item)
        return carry

    def _add(
        self,
        resident: jax.Array,
        corner: Corner,
        slot: jax.Array,
        staging: Matrix,
        consumer: jax.Array | None = None,
    ) -> None:
        """One step's dq, or every other piece of it for a `consumer`."""
        (k, _), (ds,) = self.scratch.queue.pipe.at(resident), self._ds.wait(slot)
        pieces = Piece.all_of(self.tables.plan)
        writer = pipeline.Writer(staging, [piece.width for piece in pieces], add=True)

        def add_piece(number: int) -> None:
            piece, count = pieces[number], slot * len(pieces) + number
            top, left = corner.first + piece.block * ROWS, piece.left
            product = piece.issue(ds, k).wait()
            if consumer is None and number == len(pieces) - 1:
                self._ds.release(slot)
            if self.processing is None:
                writer.write(product, corner._replace(first=top, left=left))
            else:
                rows = self.processing.sums.at[corner.batch, corner.head, pl.ds(top, ROWS)]
                dq_accumulator.add(rows, self.dq.shape[1] - top, left, product, staging, count)

        for number in range(len(pieces)):
            owner = number % 2 if number < len(pieces) // 2 * 2 else slot  # They take an odd piece in turns.
            pl.when(consumer is None or consumer == owner)(functools.partial(add_piece, number))
        if consumer is not None:
            self._ds.release(slot)

    def _corner(self, steps: Steps, step: jax.Array) -> Corner:
        return self.dq.at(steps.batch, steps.head, self.tables.column(steps, step) * self.tables.plan.block_q)

    @property
    def _ds(self) -> Pipeline:
        assert self.scratch.ds is not None
        return self.scratch.ds
