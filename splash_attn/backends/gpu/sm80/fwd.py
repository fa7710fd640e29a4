"""The forward kernel, as in FlashAttention-2: each warp keeps its own rows, and walks the keys."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from splash_attn.backends.gpu.forward_pass import ForwardOperands, as_outputs, epilogue
from splash_attn.backends.gpu.fragments import across_columns, zeros
from splash_attn.backends.gpu.query_rows import Queries, order_of
from splash_attn.backends.gpu.sm80.config.plan import AmperePlan
from splash_attn.backends.gpu.sm80.isa import copies, mma
from splash_attn.backends.gpu.sm80.mainloop import Scratch, key_pipeline, own_blocks, run_kernel
from splash_attn.backends.gpu.smem import Ref
from splash_attn.backends.gpu.softmax import RunningSoftmax, empty_softmax
from splash_attn.backends.gpu.tile_scheduler import Item

type _Progress = tuple[list[jax.Array], list[RunningSoftmax]]
"""The unnormalised output and the softmax of each of a warpgroup's blocks."""


def forward(operands: ForwardOperands, results: Sequence[Any], plan: AmperePlan) -> Sequence[jax.Array]:
    return run_kernel(_kernel, plan, order_of(plan, operands.q, operands.k), operands, results)


def _kernel(
    plan: AmperePlan, item: Item, operands: ForwardOperands, results: Sequence[Ref], scratch: Scratch
) -> None:
    tables, scorer, steps = operands.tables, operands.scorer, operands.steps(item)
    (q,), k, blocks = scratch.resident, scratch.streamed[0], own_blocks(plan)
    v = dataclasses.replace(scratch.streamed[-1], width=plan.head_dim_v)  # Latent values are the keys.
    streamed = list(zip((operands.k, operands.v), scratch.streamed, strict=False))
    pipeline = key_pipeline(scorer, tables, scratch, item, steps, [operands.q], streamed)
    queries = [Queries.of(plan, item, block) for block in blocks]
    terms = [scorer.rows(each.place) for each in queries]

    def visit(step: jax.Array, slot: Any, halfway: Callable[[], None], last: _Progress) -> _Progress:
        if plan.is_latent:  # The one tile is in use all through the step, as only a second may be.
            halfway()
        products = mma.multiply([q[block] for block in blocks], k[slot].T)
        if not plan.is_latent:
            halfway()
        tiles = [
            rows.tile(scratch.terms_at(slot, block), lambda: tables.column(steps, step))
            for rows, block in zip(terms, blocks, strict=True)
        ]
        logits = [
            tables.apply(tile.logits(scorer.scoring.scores(x)), steps, step, each.offset)
            for tile, x, each in zip(tiles, products, queries, strict=True)
        ]
        weights, outs, softmaxes = [], [], []
        for tile, own_logits, out, before in zip(tiles, logits, *last, strict=True):
            softmax, own_weights, shrink = before.update(own_logits, scorer.for_softmax)
            weights.append(tile.kept(own_weights).astype(plan.dtype))
            outs.append(out * across_columns(shrink, plan.head_dim_v))
            softmaxes.append(softmax)
        return mma.multiply(weights, v[slot], outs), softmaxes

    empty = [zeros(plan.head_dim_v) for _ in blocks], [empty_softmax(plan) for _ in blocks]
    for each, out, softmax in zip(queries, *pipeline.run(visit, empty), strict=True):
        for tile, corner in epilogue(operands, as_outputs(results, plan), item, each, 0, out, softmax):
            copies.store(plan, tile, corner)
