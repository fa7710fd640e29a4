"""The dk and dv kernel, which in its fused form also adds up dq, as FlashAttention-2's backward does.

Scores are transposed, keys on rows, so that the weights feed the next products straight from registers.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.backends.gpu.fragments import PER_COLUMN, ROWS, across_rows, zeros
from splash_attn.backends.gpu.key_rows import order_of, result_corner, result_types, summed
from splash_attn.backends.gpu.mask_tables import Steps
from splash_attn.backends.gpu.mods.scorer import Tile, dropped
from splash_attn.backends.gpu.mods.terms import Place
from splash_attn.backends.gpu.row_statistics import MINUS_DELTA, BackwardOperands, row_statistics, shifts
from splash_attn.backends.gpu.sm80.bwd import dq_accumulator
from splash_attn.backends.gpu.sm80.config.plan import AmperePlan
from splash_attn.backends.gpu.sm80.isa import copies, mma
from splash_attn.backends.gpu.sm80.mainloop import Pipeline, Scratch, own_blocks, run_kernel
from splash_attn.backends.gpu.smem import Ref
from splash_attn.backends.gpu.tile_scheduler import Item, divide
from splash_attn.core.backend import Cotangents, Inputs, Kernel, Outputs, Settings

type _Totals = dict[str, list[jax.Array]]
"""Those of `"dk"` and `"dv"` that a warpgroup sums, for each of its blocks."""


def fused(
    inputs: Inputs, outputs: Outputs, cotangents: Cotangents, plan: AmperePlan, _: Settings
) -> Sequence[jax.Array]:
    """dq, dk, dv and the gradients of the terms."""
    statistics = row_statistics(outputs, cotangents, plan, plan.block_q)
    operands = BackwardOperands.of(inputs, cotangents.out, statistics, plan)
    sums = dq_accumulator.zeros(plan, *operands.q.shape[:3]), *operands.scorer.zeros()
    dk, dv, dq, *terms = dkv(operands, plan, sums)
    return dq_accumulator.as_rows(dq) * inputs.scoring.scale, dk, dv, *operands.scorer.finish(terms)


def dkv(operands: BackwardOperands, plan: AmperePlan, sums: Sequence[jax.Array] = ()) -> list[jax.Array]:
    """dk and dv, and then `sums` with the fused kernel's additions."""
    order, types = order_of(plan, operands.q.shape[:3], operands.k.shape[1]), result_types(operands, plan)
    numbers = order.longest_first(operands.tables.step_counts, plan.multiprocessors * plan.blocks_per_sm)
    dk, dv, *sums = run_kernel(_kernel, plan, order, operands, [*types, *sums], longest_first=numbers)
    return [summed(dk, operands, plan), summed(dv, operands, plan), *sums]


def _kernel(
    plan: AmperePlan, item: Item, operands: BackwardOperands, results: Sequence[Ref], scratch: Scratch
) -> None:
    dq, operands = results[2] if plan.kernel == Kernel.FUSED else None, operands.adding_to(results[3:])
    tables, blocks, refs = operands.tables, own_blocks(plan), dict(zip(("dk", "dv"), results, strict=False))
    kv_head, _ = divide(item.head, operands.q.shape[2] // operands.k.shape[2])
    first, length = item.row * plan.block_kv, tables.steps(item.batch, item.head, item.row).lengths.kv
    for operand, tiles in zip((operands.k, operands.v), scratch.resident, strict=True):
        for block in range(plan.row_blocks):
            copies.load(plan, tiles[block], operand.at(item.batch, kv_head, first + block * ROWS), length)

    def sum_heads(count: int, head: jax.Array, totals: _Totals) -> _Totals:
        steps = tables.steps(item.batch, head, item.row)
        totals = _Heads(plan, operands, dq, scratch, steps, count).run(item, totals)
        copies.wait(plan, 0)
        return totals

    def find(*names: str) -> None:
        totals = {name: [zeros(refs[name].shape[3]) for _ in blocks] for name in names}
        if tables.bounds.shape[1] == 1:
            totals = sum_heads(plan.heads, item.head, totals)
        else:
            totals = lax.fori_loop(item.head, item.head + plan.heads, functools.partial(sum_heads, 1), totals)
        for name, (n, block) in itertools.product(names, enumerate(blocks)):
            total = totals[name][n] * operands.scorer.scoring.scale if name == "dk" else totals[name][n]
            copies.store(plan, total, result_corner(plan, refs[name], item, block * ROWS))

    if plan.shares_keys and not plan.interpret:
        lax.cond(lax.axis_index("warpgroup") == 0, lambda: find("dv"), lambda: find("dk"))
    else:
        find("dk", "dv")


@dataclasses.dataclass(frozen=True)
class _Heads:
    """`count` query heads that share their steps. Each turn of the loop is one head of one step."""

    plan: AmperePlan
    operands: BackwardOperands
    dq: Ref | None
    scratch: Scratch
    steps: Steps
    count: int

    def run(self, item: Item, totals: _Totals) -> _Totals:
        turns = self.steps._replace(
            start=jnp.int32(0), stop=(self.steps.stop - self.steps.start) * self.count
        )
        turns = turns.share(item.split, self.plan.splits)
        pipeline = Pipeline(self.plan, turns.start, turns.stop, self._load, lambda *_: None)
        return pipeline.run(self._visit, totals)

    def _at(self, turn: jax.Array) -> tuple[Steps, jax.Array]:
        """From the last step back: causal rows all end together, so neighbours find their tiles in L2."""
        back, head = divide(turn, self.count)
        return self.steps._replace(head=self.steps.head + head), self.steps.stop - 1 - back

    def _place(self, steps: Steps, block: Any) -> Place:
        return Place(steps.batch, steps.head, steps.row * self.plan.block_kv + block * ROWS)

    def _load(self, turn: jax.Array, slot: Any) -> None:
        plan, operands, scratch, (steps, step) = self.plan, self.operands, self.scratch, self._at(turn)
        column = operands.tables.column(steps, step)
        first = column * plan.block_q
        for operand, tiles in zip((operands.q, operands.d_out), scratch.streamed, strict=True):
            copies.load(plan, tiles[slot], operand.at(steps.batch, steps.head, first), steps.lengths.q)
        statistics = operands.statistics.at[steps.batch, steps.head, :, pl.ds(first, plan.block_q)]
        copies.load_vectors(plan, scratch.statistics.at[slot], statistics)
        places = [self._place(steps, block) for block in range(plan.row_blocks)]
        scratch.load_terms(operands.scorer, slot, places, column)

    def _visit(self, turn: jax.Array, slot: Any, halfway: Callable[[], None], totals: _Totals) -> _Totals:
        plan, tables, scorer, scratch = self.plan, self.operands.tables, self.operands.scorer, self.scratch
        (steps, step), blocks, totals = self._at(turn), own_blocks(self.plan), dict(totals)
        (k, v), (q, d_out) = scratch.resident, (tiles[slot] for tiles in scratch.streamed)

        def statistic(which: int) -> jax.Array:
            return across_rows(plgpu.load(scratch.statistics.at[slot, which], layout=PER_COLUMN))

        def tile_of(block: Any) -> Tile:
            rows = scorer.rows(self._place(steps, block))
            return rows.tile(scratch.terms_at(slot, block), lambda: tables.column(steps, step))

        def weigh(n: int) -> tuple[jax.Array, jax.Array]:
            mask = functools.partial(tables.apply, steps=steps, step=step, offset=blocks[n] * ROWS)
            return tiles[n].weights(scores[n], mask, shifts(plan, statistic))

        def cotangents(n: int) -> jax.Array:
            centred = dropped(d_weights[n], factors[n]) + statistic(MINUS_DELTA)
            return tiles[n].cotangents(scores[n], sloped[n], centred, 0).astype(plan.dtype)

        tiles = list(map(tile_of, blocks))
        scores: list[Any] = [None]
        if "dv" in totals or not plan.passes_weights:
            scores = list(map(scorer.scoring.scores, mma.multiply([k[block] for block in blocks], q.T)))
            weights, sloped = zip(*map(weigh, range(len(blocks))), strict=True)
        factors = [tile.dropout_factors() for tile in tiles]
        if "dv" in totals:
            if plan.passes_weights:
                scratch.weights.write(*sloped)
                copies.sync(plan)
            totals["dv"] = mma.multiply(list(map(dropped, weights, factors)), d_out, totals["dv"])
        if "dk" in totals:
            d_weights = mma.multiply([v[block] for block in blocks], d_out.T)
            if plan.passes_weights:
                copies.sync(plan)
                sloped = (scratch.weights.read(),)
            ds = list(map(cotangents, range(len(blocks))))
            for block, tile in zip(blocks if self.dq is not None else (), ds, strict=False):
                scratch.ds[block].write(tile)
            totals["dk"] = mma.multiply(ds, q, totals["dk"])
        halfway()
        if self.dq is not None:
            place = Place(steps.batch, steps.head, tables.column(steps, step) * plan.block_q)
            dq_accumulator.add(plan, self.dq, place, scratch.ds, k)
        return totals
