"""The dk and dv kernel. One item sums a whole head group, so it repeats exactly.

Scores are transposed, keys on rows, so that the weights feed the next products straight from registers.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.backends.gpu.fragments import PER_COLUMN, ROWS, across_rows, zeros
from splash_attn.backends.gpu.key_rows import order_of
from splash_attn.backends.gpu.mask_tables import Steps
from splash_attn.backends.gpu.mods.scorer import dropped
from splash_attn.backends.gpu.mods.terms import Place
from splash_attn.backends.gpu.operands import Operand
from splash_attn.backends.gpu.row_statistics import MINUS_DELTA, BackwardOperands, shifts
from splash_attn.backends.gpu.sm80.config.plan import AmperePlan
from splash_attn.backends.gpu.sm80.isa import copies, mma
from splash_attn.backends.gpu.sm80.mainloop import Pipeline, Scratch, own_blocks, run_kernel
from splash_attn.backends.gpu.smem import Ref
from splash_attn.backends.gpu.tile_scheduler import Item, divide

type _Totals = dict[str, list[jax.Array]]
"""Those of `"dk"` and `"dv"` that a launch sums, for each of a warpgroup's blocks."""


def dkv(operands: BackwardOperands, plan: AmperePlan) -> Sequence[jax.Array]:
    order, like = (
        order_of(plan, operands.q.shape[:3], operands.k.shape[1]),
        {"dk": operands.k, "dv": operands.v},
    )

    def launch(*names: str) -> list[jax.Array]:
        shapes = [like[name].shape for name in names]
        results = [jax.ShapeDtypeStruct((plan.splits * x[0], *x[1:]), plan.result_dtype) for x in shapes]
        found = run_kernel(functools.partial(_kernel, names), plan, order, operands, results)
        return found if plan.splits == 1 else [x.reshape(plan.splits, -1, *x.shape[1:]).sum(0) for x in found]

    return [*launch("dk"), *launch("dv")] if plan.sums_apart else launch("dk", "dv")


def _kernel(
    names: Sequence[str],
    plan: AmperePlan,
    item: Item,
    operands: BackwardOperands,
    results: Sequence[Ref],
    scratch: Scratch,
) -> None:
    tables, blocks = operands.tables, own_blocks(plan)
    kv_head, first = divide(item.head, plan.heads)[0], item.row * plan.block_kv
    length = tables.steps(item.batch, item.head, item.row).lengths.kv
    for operand, tiles in list(zip((operands.k, operands.v), scratch.resident, strict=True))[
        : 1 + ("dk" in names)
    ]:
        for block in range(plan.row_blocks):
            copies.load(plan, tiles[block], operand.at(item.batch, kv_head, first + block * ROWS), length)

    def sum_heads(count: int, head: jax.Array, totals: _Totals) -> _Totals:
        totals = _Heads(plan, operands, scratch, tables.steps(item.batch, head, item.row), count).run(
            item, totals
        )
        copies.wait(plan, 0)
        return totals

    widths = {"dk": plan.head_dim, "dv": plan.head_dim_v}
    totals = {name: [zeros(widths[name]) for _ in blocks] for name in names}
    if tables.bounds.shape[1] == 1:
        totals = sum_heads(plan.heads, item.head, totals)
    else:
        totals = lax.fori_loop(item.head, item.head + plan.heads, functools.partial(sum_heads, 1), totals)
    batch = item.split * operands.k.shape[0] + item.batch
    for name, ref in zip(names, results, strict=True):
        for block, total in zip(blocks, totals[name], strict=True):
            result = total * operands.scorer.scoring.scale if name == "dk" else total
            copies.store(plan, result, Operand((ref,)).at(batch, kv_head, first + block * ROWS))


@dataclasses.dataclass(frozen=True)
class _Heads:
    """`count` query heads that share their steps. Each turn of the loop is one head of one step."""

    plan: AmperePlan
    operands: BackwardOperands
    scratch: Scratch
    steps: Steps
    count: int

    def run(self, item: Item, totals: _Totals) -> _Totals:
        turns = self.steps._replace(start=self.steps.start * self.count, stop=self.steps.stop * self.count)
        turns = turns.share(item.split, self.plan.splits)
        return Pipeline(self.plan, turns.start, turns.stop, lambda *_: None, self._load).run(
            self._visit, totals
        )

    def _at(self, turn: jax.Array) -> tuple[Steps, jax.Array]:
        step, head = divide(turn, self.count)
        return self.steps._replace(head=self.steps.head + head), step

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
        halfway()
        plan, tables, scorer, scratch = self.plan, self.operands.tables, self.operands.scorer, self.scratch
        (steps, step), blocks, totals = self._at(turn), own_blocks(self.plan), dict(totals)
        (k, v), (q, d_out) = scratch.resident, (tiles[slot] for tiles in scratch.streamed)

        def statistic(which: int) -> jax.Array:
            return across_rows(plgpu.load(scratch.statistics.at[slot, which], layout=PER_COLUMN))

        def weigh(block: Any, products: jax.Array) -> tuple[Any, ...]:
            rows = scorer.rows(self._place(steps, block))
            tile = rows.tile(scratch.terms_at(slot, block), lambda: tables.column(steps, step))
            mask = functools.partial(tables.apply, steps=steps, step=step, offset=block * ROWS)
            weights = tile.weights(scorer.scoring.scores(products), mask, shifts(plan, statistic))
            return *weights, tile.dropout_factors()

        products = mma.multiply([k[block] for block in blocks], q.T)
        weights, sloped, factors = zip(*map(weigh, blocks, products), strict=True)
        if "dv" in totals:
            totals["dv"] = mma.multiply(list(map(dropped, weights, factors)), d_out, totals["dv"])
        if "dk" in totals:
            d_weights = map(dropped, mma.multiply([v[block] for block in blocks], d_out.T), factors)
            ds = [(x + statistic(MINUS_DELTA)) * y for x, y in zip(d_weights, sloped, strict=True)]
            totals["dk"] = mma.multiply(ds, q, totals["dk"])
        return totals
