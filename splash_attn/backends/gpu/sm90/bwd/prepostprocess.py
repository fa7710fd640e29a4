"""The fused backward's passes over memory, run inside it by warps that would otherwise idle.

Before a head's first step, its `delta` must be known and its float32 dq zeroed. After its last, dq must be
cast. As kernels of their own these take up to a sixth of the backward pass, with the tensor cores idle.
Items that add to dq in turn need only `delta`, and zeros in the tiles of dq that none of them visits.

Both jobs are cut into chunks of rows, which warps claim in order from a counter. Preparing waits for
nothing, and nothing waits for casting, so no order of blocks can deadlock.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.backends.gpu.mask_tables import Tables
from splash_attn.backends.gpu.sm90.bwd import dq_accumulator, row_passes
from splash_attn.backends.gpu.sm90.isa import counters
from splash_attn.backends.gpu.smem import Ref
from splash_attn.backends.gpu.tile_scheduler import Item, Order, divide
from splash_attn.support.rounding import tile_count

_CHUNK_ROWS = 32  # A few microseconds of one warp's time.
_PREPARE, _CAST, _JOBS = 0, 1, 2
_SPACING = 32  # Each counter has a cache line to itself, after the one that numbers the items.


def counters_needed(order: Order) -> int:
    """For each job, one that numbers its chunks. Then one for each head block: its chunks that are
    prepared, or its items that are finished."""
    return _SPACING * (1 + _JOBS * (1 + order.batch * order.head_blocks))


class _Chunk(NamedTuple):
    batch: jax.Array
    head: jax.Array
    rows: Any
    row_count: jax.Array
    """How many of `rows` exist."""
    head_block: jax.Array
    """Numbers the sets of heads that share their items, across the batch."""
    is_first: jax.Array
    """Whether this warp has claimed no other of that head block."""


@dataclasses.dataclass(frozen=True)
class PrePostprocess:
    order: Order
    counters: Ref
    tables: Tables
    out: Ref
    out_remainder: Ref
    d_out: Ref
    minus_delta: Ref
    """`[batch, heads, seq]`."""
    sums: Ref
    """As `dq_accumulator` lays them out. Times `factor`, they are dq. Unused with `Plan.adds_in_turn`."""
    dq: Ref
    factor: float
    dq_warpgroups: int

    def run_in_background(self) -> None:
        """For the warps of the copying warpgroup that have no other job."""
        self._prepare_until(np.int32(self._total))
        if not self.tables.plan.adds_in_turn:
            self._cast_the_rest()

    def wait_until_prepared(self, item: Item) -> None:
        self._wait_for_preparing(self._head_block(item))

    def help_prepare(self, item: Item) -> None:
        """For a warpgroup that is about to wait for the item anyway."""
        end = (self._head_block(item) + 1) * self._chunks_per_block
        plgpu.warp_map(lambda _: self._prepare_until(end))

    def finish(self, item: Item) -> None:
        """For each warpgroup that makes dq, once it has issued the item's last additions to `sums`."""
        plgpu.wait_smem_to_gmem(0)
        finished = self._progress(_CAST, self._head_block(item))
        plgpu.warp_map(lambda warp: pl.when(warp == 0)(lambda: counters.signal(finished)))

    def help_cast(self) -> None:
        plgpu.warp_map(lambda _: self._cast_the_rest())

    def _prepare_until(self, end: jax.Array | np.int32) -> None:
        def prepare(chunk: _Chunk) -> None:
            arrays = self.out, self.out_remainder, self.d_out
            out, remainder, d_out = (ref.at[chunk.batch, chunk.rows, chunk.head] for ref in arrays)
            for rows in (out, remainder, d_out):
                plgpu.async_prefetch(rows)
            tables, live = self.tables, chunk.row_count
            lengths = tables.lengths_of(chunk.batch, chunk.head)
            if not tables.plan.adds_in_turn:
                dq_accumulator.zero(self.sums.at[chunk.batch, chunk.head, chunk.rows], chunk.row_count)
            elif not tables.visits_every_column:
                column, _ = divide(chunk.rows.start, tables.plan.block_q)
                is_unvisited = tables.visits(chunk.batch, chunk.head, column, lengths) == 0
                dq = self.dq.at[chunk.batch, chunk.rows, chunk.head]
                pl.when(is_unvisited)(lambda: row_passes.zero(dq, chunk.row_count))
            if lengths.q is not None:  # What lies past it may be NaN.
                live = jnp.minimum(live, lengths.q - chunk.rows.start)
            minus_delta = self.minus_delta.at[chunk.batch, chunk.head, chunk.rows]
            row_passes.subtract_dots(minus_delta, out, remainder, d_out, live)
            counters.signal(self._progress(_PREPARE, chunk.head_block))

        self._claim_chunks(_PREPARE, end, prepare)

    def _wait_for_preparing(self, head_block: jax.Array) -> None:
        counters.wait_for(self._progress(_PREPARE, head_block), self._chunks_per_block, every_ns=300)

    def _cast_the_rest(self) -> None:
        def cast(chunk: _Chunk) -> None:
            finished = self._progress(_CAST, chunk.head_block)
            signals = self.order.rows * self.order.splits * self.dq_warpgroups

            @pl.when(chunk.is_first)
            def _() -> None:
                # Items with no live step finish without waiting for their sums to be zeroed.
                self._wait_for_preparing(chunk.head_block)
                counters.wait_for(finished, signals, every_ns=2000)

            sums = self.sums.at[chunk.batch, chunk.head, chunk.rows]
            dq_accumulator.cast(
                self.dq.at[chunk.batch, chunk.rows, chunk.head], sums, self.factor, chunk.row_count
            )

        self._claim_chunks(_CAST, np.int32(self._total), cast)

    def _claim_chunks(self, job: int, end: Any, do: Callable[[_Chunk], None]) -> None:
        """Until all before `end` are claimed, by this warp or by others."""

        def claim(last: Any) -> Any:
            number = counters.take_ticket(self._counter(job))
            pl.when(number < self._total)(lambda: do(self._chunk(number, last)))
            return number

        @pl.when(counters.peek(self._counter(job)) < end)
        def _() -> None:
            lax.while_loop(lambda last: last + 1 < end, claim, np.int32(-1))

    def _chunk(self, number: jax.Array, last: jax.Array) -> _Chunk:
        _, q_len, heads, _ = self.dq.shape
        flat_head, tile = divide(number, tile_count(q_len, _CHUNK_ROWS))
        (batch, head), (head_block, _) = divide(flat_head, heads), divide(flat_head, self.order.heads)
        first, is_first = tile * _CHUNK_ROWS, last < head_block * self._chunks_per_block
        count = jnp.minimum(q_len - first, _CHUNK_ROWS)
        return _Chunk(batch, head, pl.ds(first, _CHUNK_ROWS), count, head_block, is_first)

    def _head_block(self, item: Item) -> jax.Array:
        return item.batch * self.order.head_blocks + divide(item.head, self.order.heads)[0]

    def _progress(self, job: int, head_block: jax.Array) -> Ref:
        return self._counter(_JOBS * (1 + head_block) + job)

    def _counter(self, number: Any) -> Ref:
        return self.counters.at[pl.ds(_SPACING * (1 + number), 1)]

    @property
    def _chunks_per_block(self) -> int:
        return self.order.heads * tile_count(self.dq.shape[1], _CHUNK_ROWS)

    @property
    def _total(self) -> int:
        return self.order.batch * self.order.head_blocks * self._chunks_per_block
