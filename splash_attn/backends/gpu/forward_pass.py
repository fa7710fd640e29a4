"""What surrounds every architecture's forward main loop: its operands, its results and its epilogue."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.backends.gpu.fragments import PER_ROW, ROWS, across_columns
from splash_attn.backends.gpu.mask_tables import Steps, Tables
from splash_attn.backends.gpu.mods.scorer import Scorer
from splash_attn.backends.gpu.mods.terms import index_of
from splash_attn.backends.gpu.operands import Corner, Operand, pad_axis
from splash_attn.backends.gpu.paged_kv import Keys, PagedOperand
from splash_attn.backends.gpu.plan import Plan
from splash_attn.backends.gpu.query_rows import Queries
from splash_attn.backends.gpu.smem import Ref
from splash_attn.backends.gpu.softmax import RunningSoftmax
from splash_attn.backends.gpu.tile_scheduler import Item
from splash_attn.core.backend import Inputs, Outputs, Paged
from splash_attn.support.rounding import round_up

type ForwardKernel[P] = Callable[[ForwardOperands, Sequence[Any], P], Sequence[jax.Array]]
"""Takes the types of the results, and returns them filled."""


class ForwardOperands(NamedTuple):
    q: Operand
    k: Keys
    v: Keys
    sinks: Ref | None
    """One for each head or, where heads are packed, for each query."""
    scorer: Scorer
    tables: Tables

    def steps(self, item: Item) -> Steps:
        return self.tables.steps(item.batch, item.head, item.row).share(item.split, self.tables.plan.splits)


def attend[P: Plan](kernel: ForwardKernel[P], inputs: Inputs, plan: P, *, heads_first: bool) -> Outputs:
    """Each of the plan's `splits` takes a share of the keys, and the batch axis is `splits` times as long.

    With `heads_first`, q and the output stay in memory as `Inputs` has them.
    """
    q = Operand.of(inputs.q, plan, heads_first=heads_first)
    k, v = (PagedOperand(x) if isinstance(x, Paged) else Operand.of(x, plan) for x in (inputs.k, inputs.v))
    if (sinks := inputs.scoring.sinks) is not None and sinks.ndim == 3:
        sinks = pad_axis(sinks, 2, plan.block_q)
    scorer, tables = Scorer.of(inputs, plan), Tables.of(inputs.pattern, plan)
    batch, q_heads, q_len, _ = inputs.q.shape
    out = jax.ShapeDtypeStruct(
        (plan.splits * batch, *q.parts[0].shape[1:3], plan.head_dim_v), plan.result_dtype
    )
    rows = jax.ShapeDtypeStruct((plan.splits * batch, q_heads, round_up(q_len, plan.block_q)), jnp.float32)
    types = [x for x, is_wanted in zip((out, rows, rows, rows, out), _wanted(plan), strict=True) if is_wanted]

    def trimmed(result: jax.Array) -> jax.Array:
        if result.ndim == 3:
            return result[..., :q_len]
        return (result if heads_first else result.swapaxes(1, 2))[..., : inputs.v.shape[-1]]

    found = kernel(ForwardOperands(q, k, v, sinks, scorer, tables), types, plan)
    return as_outputs([*map(trimmed, found)], plan)


def as_outputs(results: Sequence[Any], plan: Plan) -> Outputs:
    given = iter(results)
    return Outputs._make(next(given) if is_wanted else None for is_wanted in _wanted(plan))


def _wanted(plan: Plan) -> tuple[bool, ...]:
    """Of the fields of `Outputs`."""
    is_rounded = plan.is_training and plan.result_dtype != "float32"
    return True, True, plan.has_remainder, plan.features.returns_max_logit, is_rounded


def epilogue(
    operands: ForwardOperands,
    results: Outputs,
    item: Item,
    queries: Queries,
    first_panel: Any,
    out: jax.Array,
    softmax: RunningSoftmax,
) -> list[tuple[jax.Array, Corner]]:
    """Writes a block's row statistics, and returns the tiles to store, with where they go."""
    q, sinks, scorer, width = operands.q, operands.sinks, operands.scorer, out.shape[1]
    sink = None
    if sinks is not None:
        own = sinks.at[index_of(sinks, queries.place)]
        by_row = functools.partial(plgpu.load, layout=PER_ROW, optimized=False)
        sink = by_row(own.at[pl.ds(queries.first, ROWS)]) if own.shape else own[...]
    normaliser, logsumexp, remainder = softmax.finish(scorer.for_softmax, sink)
    max_logit = None if softmax.top is None else softmax.top * scorer.for_softmax.unit
    queries = queries._replace(batch=item.split * q.shape[0] + item.batch)
    for ref, values in zip(results[1:4], (logsumexp, remainder, max_logit), strict=True):
        if ref is not None:
            ref[queries.batch, queries.head, pl.ds(queries.first, ROWS)] = values
    if scorer.dropout is not None:
        normaliser *= scorer.dropout.gain

    def at(ref: Ref) -> Corner:
        return queries.corner(Operand((ref,), q.heads_first), first_panel)

    unrounded = result = out * across_columns(normaliser, width)
    if softmax.rounding is not None:
        unrounded = out * across_columns(normaliser / (1 + softmax.rounding.excess * normaliser), width)
    if results.out_remainder is None:
        return [(unrounded, at(results.out))]
    result = result.astype(scorer.plan.result_dtype)  # The very bits of a call that is not differentiated.
    lost = (unrounded - result.astype(jnp.float32)).astype(result.dtype)
    return [(result, at(results.out)), (lost, at(results.out_remainder))]
