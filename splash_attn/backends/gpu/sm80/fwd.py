"""The forward kernel, as in FlashAttention-2: each warp keeps its own rows, and walks the keys."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from splash_attn.backends.gpu.forward_pass import (
    ForwardOperands,
    Results,
    epilogue,
    masked_logits,
    softmax_step,
)
from splash_attn.backends.gpu.fragments import across_columns, zeros
from splash_attn.backends.gpu.query_rows import Queries, Share, order_of
from splash_attn.backends.gpu.sm80.config.plan import AmperePlan
from splash_attn.backends.gpu.sm80.isa import copies, mma
from splash_attn.backends.gpu.sm80.mainloop import Scratch, key_pipeline, own_blocks, run_kernel
from splash_attn.backends.gpu.smem import Matrix, Ref
from splash_attn.backends.gpu.softmax import RunningSoftmax, empty_softmax
from splash_attn.backends.gpu.tile_scheduler import Item
from splash_attn.backends.tile.tangents import Factors, factors

type _Progress = tuple[list[list[jax.Array]], list[RunningSoftmax]]
"""The unnormalised output and any tangent of it, and the softmax, each for all of a warpgroup's blocks."""


def forward(operands: ForwardOperands, results: Sequence[Any], plan: AmperePlan) -> Sequence[jax.Array]:
    return run_kernel(_kernel, plan, order_of(plan, operands.q[0], operands.k[0]), operands, results)


def _kernel(
    plan: AmperePlan, item: Item, operands: ForwardOperands, refs: Sequence[Ref], scratch: Scratch
) -> None:
    tables, scorer, steps, blocks = operands.tables, operands.scorer, operands.steps(item), own_blocks(plan)
    keys, values = scratch.streamed[: len(operands.k)], scratch.streamed[len(operands.k) :]
    loads = [list(zip(*each, strict=False)) for each in ((operands.k, keys), (operands.v, values))]
    if plan.is_latent:  # The one tile is in use all through a step, as only a pipeline's second may be.
        loads, values = loads[::-1], keys
    share = Share.of(plan, lax.axis_index("warpgroup"))
    pipeline = key_pipeline(scorer, tables, scratch, item, steps, operands.q, *loads)
    queries = [Queries.of(plan, item, block) for block in blocks]
    terms = [scorer.rows(each.place) for each in queries]

    def visit(step: jax.Array, slot: Any, halfway: Callable[[], None], last: _Progress) -> _Progress:
        def logits_of(n: int) -> list[jax.Array]:
            mask = functools.partial(tables.apply, steps=steps, step=step, offset=queries[n].offset)
            return masked_logits(tiles[n], [each[n] for each in products], mask)

        if plan.is_latent:
            halfway()
        q = [[tile[block] for block in blocks] for tile in scratch.resident]
        products = [_sum(each) for each in factors(q, [k[slot].T for k in keys])]
        if not plan.is_latent:
            halfway()
        tiles = [
            rows.tile(scratch.terms_at(slot, block), lambda: tables.column(steps, step))
            for rows, block in zip(terms, blocks, strict=True)
        ]
        logits = [logits_of(n) for n in range(len(blocks))]
        softmaxes, weights, shrinks = zip(*map(softmax_step, tiles, logits, last[1]), strict=True)
        shrinks = tuple(across_columns(shrink, share.width) for shrink in shrinks)
        pairs = factors(list(zip(*weights, strict=True)), [share.columns(v[slot]) for v in values])
        shrunk = (list(map(lax.mul, out, shrinks)) for out in last[0])
        return list(map(_sum, pairs, shrunk)), list(softmaxes)

    outs = [[zeros(share.width) for _ in blocks] for _ in range(plan.outputs)]
    outs, softmaxes = pipeline.run(visit, (outs, [empty_softmax(plan) for _ in blocks]))
    for each, softmax, *sums in zip(queries, softmaxes, *outs, strict=True):
        for tile, corner in epilogue(
            operands, Results.of(refs, plan), item, each, share.first_panel, sums, softmax
        ):
            copies.store(plan, tile, corner)


def _sum(pairs: Factors[Any, Matrix], total: Sequence[jax.Array] = ()) -> list[jax.Array]:
    for lefts, right in pairs:
        total = mma.multiply(lefts, right, total)
    return list(total)
