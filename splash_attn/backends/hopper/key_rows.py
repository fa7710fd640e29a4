"""What the dkv and fused kernels share: each warpgroup holds 64 keys, and queries stream past.

Scores are transposed, keys on rows, so that the weights feed the next products straight from registers.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.backends.hopper import pipeline
from splash_attn.backends.hopper.mask import Steps
from splash_attn.backends.hopper.operands import bytes_per_head, tile_of
from splash_attn.backends.hopper.pipeline import FIRST_SLOT, Ref, Ring, Turns, accumulator
from splash_attn.backends.hopper.plan import ROWS, Plan
from splash_attn.backends.hopper.row_statistics import MINUS_DELTA, SHIFT, BackwardOperands, weight_gain
from splash_attn.backends.hopper.softmax import PER_COLUMN, across_rows, times_slope, weights_of
from splash_attn.backends.hopper.work import Item, Launch, Order, Queue, divide, make_queue
from splash_attn.masks.tiles import tile_count
from splash_attn.scoring.scoring import Scoring

_WIDEST_FUSED_PRODUCT = 192  # One instruction must fit the 128 registers that four warpgroups start with.


class Scratch(NamedTuple):
    queue: Queue
    queries: Ring
    """Each slot has q, the output's cotangent and the row statistics."""
    staging: Ref
    ds: Ring | None
    """The scores' cotangents, on their way to the warpgroup that makes dq."""

    @classmethod
    def of(cls, plan: Plan) -> Scratch:
        buffers = plan.buffers()
        queries = Ring.of(buffers["streamed"], writers=3, readers=plan.warpgroups)
        ds = Ring.of(buffers["ds"], writers=plan.block_kv // ROWS, readers=1) if "ds" in buffers else None
        return cls(make_queue(plan), queries, buffers["staging"], ds)


def order_of(plan: Plan, operands: BackwardOperands, dq_bytes: int = 0) -> Order:
    batch, q_len, q_heads, _ = operands.q.shape
    streamed = plan.heads * (bytes_per_head(plan, q_len) + dq_bytes)
    return Order.of(plan, (batch, q_heads, tile_count(operands.k.shape[1], plan.block_kv)), streamed)


def for_each_step[C](
    operands: BackwardOperands, item: Item, visit: Callable[[Steps, jax.Array, C], C], carry: C
) -> C:
    """Visits the live query tiles of each of the item's heads."""

    def visit_head(head: jax.Array, carry: C) -> C:
        steps = operands.tables.steps(item.batch, head, item.row)
        return lax.fori_loop(steps.start, steps.stop, functools.partial(visit, steps), carry)

    if (heads := operands.tables.plan.heads) == 1:
        return visit_head(item.head, carry)
    return lax.fori_loop(item.head, item.head + heads, visit_head, carry)


def sum_over_queries(
    scoring: Scoring,
    launch: Launch,
    operands: BackwardOperands,
    results: Sequence[Ref],
    scratch: Scratch,
    assist: Callable[[], None] | None = None,
) -> None:
    """Writes dk and dv to `results`, or adds to them if an item has only some of the group's heads."""
    plan = launch.plan

    def load_step(steps: Steps, step: jax.Array, slot: jax.Array) -> jax.Array:
        rows = pl.ds(operands.tables.column(steps, step) * plan.block_q, plan.block_q)
        tiles = (ref.at[steps.batch, rows, steps.head] for ref in (operands.q, operands.d_out))
        return scratch.queries.load(slot, *tiles, operands.statistics.at[steps.batch, steps.head, :, rows])

    def load(item: Item, begin: Callable[..., None], slot: jax.Array) -> jax.Array:
        begin(*(_key_tile(operands, item, ref, 0, plan.block_kv) for ref in (operands.k, operands.v)))
        return for_each_step(operands, item, load_step, slot)

    def compute(warpgroup: jax.Array) -> None:
        scratch.queries.open()
        turns = Turns.start(plan, warpgroup)

        def work(offset: Any, **wanted: Ref) -> None:
            worker = _Worker(plan, scoring, operands, scratch, turns, offset, wanted)
            scratch.queue.consume(launch.order, worker.run, _Slots(FIRST_SLOT, FIRST_SLOT))

        dk, dv = results
        if plan.shares_keys:
            lax.cond(warpgroup == 0, lambda: work(0, dk=dk), lambda: work(0, dv=dv))
        else:
            work(warpgroup * ROWS, dk=dk, dv=dv)

    pipeline.specialise(plan, lambda: scratch.queue.produce(launch, load, FIRST_SLOT), compute, assist)


def _key_tile(operands: BackwardOperands, item: Item, ref: Ref, offset: Any, size: int) -> Ref:
    kv_head, _ = divide(item.head, operands.q.shape[2] // operands.k.shape[2])
    return tile_of(ref, item.batch, kv_head, item.row * operands.tables.plan.block_kv + offset, size)


class _Slots(NamedTuple):
    queries: Any
    ds: Any


class _Tiles(NamedTuple):
    k: Ref
    v: Ref
    q: Ref
    d_out: Ref
    statistics: Ref

    def statistic(self, which: int) -> jax.Array:
        return across_rows(plgpu.load(self.statistics.at[which], layout=PER_COLUMN))


@dataclasses.dataclass(frozen=True)
class _Worker:
    plan: Plan
    scoring: Scoring
    operands: BackwardOperands
    scratch: Scratch
    turns: Turns
    offset: Any
    """Of this warpgroup's keys in the tile."""
    results: dict[str, Ref]
    """Those of `"dk"` and `"dv"` that this warpgroup sums."""

    def run(self, item: Item, resident: jax.Array, slots: _Slots) -> _Slots:
        plan, ring = self.plan, self.scratch.queue.ring

        def visit_queries(**totals: Ref) -> tuple[dict[str, jax.Array], _Slots]:
            self.turns.take()
            after = for_each_step(self.operands, item, functools.partial(self._step, resident, totals), slots)
            self.turns.give()
            return {name: total[...] for name, total in totals.items()}, after

        accumulators = {name: accumulator(ref.shape[-1]) for name, ref in self.results.items()}
        totals, after = pl.run_scoped(visit_queries, **accumulators)
        ring.release(resident)
        for name in totals:
            totals[name] *= (self.scoring.scale if name == "dk" else 1.0) / weight_gain(plan.dtype)
        pairs = [
            (totals[name], _key_tile(self.operands, item, ref, self.offset, ROWS))
            for name, ref in self.results.items()
        ]
        pipeline.store(plan, self.scratch.staging.at[self.turns.warpgroup], *pairs, add=plan.partial_results)
        return after

    def _step(
        self, resident: jax.Array, totals: dict[str, Ref], steps: Steps, step: jax.Array, slots: _Slots
    ) -> _Slots:
        queries = self.scratch.queries
        k, v = (tile.at[pl.ds(self.offset, ROWS)] for tile in self.scratch.queue.ring.afresh(resident))
        tiles = _Tiles(k, v, *queries.wait(slots.queries))
        weights, sloped = pl.run_scoped(
            functools.partial(self._weights, tiles, steps, step), accumulator(self.plan.block_q)
        )
        # With a cap there are two sets of weights, and no room for their cotangents until one is spent.
        if "dv" in totals and (not self.scoring.is_linear or "dk" not in totals):
            self._add_product(totals["dv"], weights, tiles.d_out)
            plgpu.wgmma_wait(0)
            totals = {name: total for name, total in totals.items() if name != "dv"}
        if totals:
            slots = slots._replace(ds=self._add_with_cotangents(tiles, sloped, totals, slots.ds))
        else:
            self.turns.take()
        queries.release(slots.queries)
        return slots._replace(queries=queries.after(slots.queries))

    def _add_with_cotangents(
        self, tiles: _Tiles, sloped: jax.Array, totals: dict[str, Ref], slot: jax.Array
    ) -> jax.Array:
        """Adds to dk, and to dv if it is among `totals`. Returns the next slot for ds."""
        plan, ring = self.plan, self.scratch.ds
        if ring is not None:
            # Early, since the assembler moves nothing across a wait, and would run out of registers here.
            ring.reserve(slot)
        centred = pl.run_scoped(functools.partial(self._centred, tiles), accumulator(plan.block_q))
        sloped = sloped.astype(centred.dtype)
        ds, weights = (centred * sloped).astype(plan.dtype), sloped.astype(plan.dtype)
        self.turns.take()
        if "dv" in totals:
            self._add_product(totals["dv"], weights, tiles.d_out)
        self._add_product(totals["dk"], ds, tiles.q)
        if ring is not None:
            slot = self._share(ring, ds, slot)
        plgpu.wgmma_wait(0)
        return slot

    def _weights(
        self, tiles: _Tiles, steps: Steps, step: jax.Array, products: Ref
    ) -> tuple[jax.Array, jax.Array]:
        """The weights, and the same times the cap's slope. Only 16-bit values leave room for the next
        product, and float16 loses the least."""
        plgpu.wgmma(products, tiles.k, tiles.q.T)
        self.turns.give()
        shift = tiles.statistic(SHIFT)
        scores = self.operands.tables.apply(self.scoring.scores(products[...]), steps, step, self.offset)
        weights = weights_of(self.scoring, scores, shift)
        sloped = times_slope(self.scoring, weights, scores).astype(jnp.float16)
        return weights.astype(self.plan.dtype), lax.optimization_barrier(sloped)

    def _centred(self, tiles: _Tiles, d_weights: Ref) -> jax.Array:
        """The weights' cotangents, less their weighted mean."""
        pipeline.overwrite(self.plan, d_weights, tiles.statistic(MINUS_DELTA))
        plgpu.wgmma(d_weights, tiles.v, tiles.d_out.T)
        return d_weights[...]

    def _add_product(self, total: Ref, left: jax.Array, right: Ref) -> None:
        width = total.shape[1]
        if self.plan.has_dq_warpgroup and width > _WIDEST_FUSED_PRODUCT and not self.plan.interpret:
            for half in (pl.ds(0, width // 2), pl.ds(width // 2, width // 2)):
                plgpu.wgmma(total.at[:, half], left, right.at[:, half])
        else:
            plgpu.wgmma(total, left, right)

    def _share(self, ring: Ring, ds: jax.Array, slot: jax.Array) -> jax.Array:
        for piece in range(self.plan.block_q // ROWS):
            ring.buffers[0][slot, piece, pl.ds(self.offset, ROWS)] = ds[:, piece * ROWS : (piece + 1) * ROWS]
        plgpu.commit_smem()
        ring.publish(slot)
        return ring.after(slot)
