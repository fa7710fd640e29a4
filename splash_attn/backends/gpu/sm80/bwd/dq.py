"""The dq kernel. One warp sums each row of dq, so it repeats exactly."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from splash_attn.backends.gpu.fragments import load_across, zeros
from splash_attn.backends.gpu.mods.runs import in_runs
from splash_attn.backends.gpu.mods.scorer import dropped
from splash_attn.backends.gpu.operands import Operand
from splash_attn.backends.gpu.query_rows import Queries, order_of
from splash_attn.backends.gpu.row_statistics import MINUS_DELTA, BackwardOperands, shifts
from splash_attn.backends.gpu.sm80.config.plan import AmperePlan
from splash_attn.backends.gpu.sm80.isa import copies, mma
from splash_attn.backends.gpu.sm80.mainloop import Scratch, Stream, key_pipeline, own_blocks, run_kernel
from splash_attn.backends.gpu.smem import Ref
from splash_attn.backends.gpu.tile_scheduler import Item
from splash_attn.core.backend import Outputs


def dq(operands: BackwardOperands, outputs: Outputs, plan: AmperePlan) -> Sequence[jax.Array]:
    run = operands.scorer.run
    order = in_runs(order_of(plan, operands.q, operands.k), run)
    results = [jax.ShapeDtypeStruct(operands.q.shape, plan.result_dtype), *operands.scorer.zeros()]
    dq, *sums = run_kernel(_kernel, plan, order, operands, results, run_length=run.length)
    return dq, operands.statistics, *operands.scorer.finish(sums)


def _kernel(
    plan: AmperePlan, item: Item, operands: BackwardOperands, results: Sequence[Ref], scratch: Scratch
) -> None:
    tables, scorer = operands.tables, operands.adding_to(results[1:]).scorer
    steps = tables.steps(item.batch, item.head, item.row)
    (q, d_out), (k, v), blocks = scratch.resident, scratch.streamed, own_blocks(plan)
    streamed = [Stream(operands.v, v)], [Stream(operands.k, k)]  # The values are done with first.
    pipeline = key_pipeline(scorer, tables, scratch, item, steps, [operands.q, operands.d_out], *streamed)
    queries = [Queries.of(plan, item, block) for block in blocks]

    def statistic(own: Queries, which: int) -> jax.Array:
        return load_across(operands.statistics.at[own.batch, own.head, which], own.first, 0, plan.block_kv)

    terms = [scorer.rows(each.place) for each in queries]
    shift = [shifts(plan, functools.partial(statistic, each)) for each in queries]
    minus_delta = [statistic(each, MINUS_DELTA) for each in queries]

    def visit(step: jax.Array, slot: Any, halfway: Callable[[], None], totals: list[jax.Array]) -> Any:
        d_weights = mma.multiply([d_out[block] for block in blocks], v[slot].T)
        halfway()
        products = mma.multiply([q[block] for block in blocks], k[slot].T)

        def cotangents(n: int) -> jax.Array:
            tile = terms[n].tile(scratch.terms_at(slot, blocks[n]), lambda: tables.column(steps, step))
            scores = scorer.scoring.scores(products[n])
            _, sloped = tile.weights(
                scores, lambda x: tables.apply(x, steps, step, queries[n].offset), shift[n]
            )
            centred = dropped(d_weights[n], tile.dropout_factors()) + minus_delta[n]
            return tile.cotangents(scores, sloped, centred, 0).astype(plan.dtype)

        return mma.multiply([cotangents(n) for n in range(len(blocks))], k[slot], totals)

    totals = pipeline.run(visit, [zeros(plan.head_dim) for _ in blocks])
    for each, total in zip(queries, totals, strict=True):
        copies.store(plan, total * scorer.scoring.scale, each.corner(Operand((results[0],))))
