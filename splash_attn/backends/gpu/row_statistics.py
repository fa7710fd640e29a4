"""What the backward kernels need to know of each query, and their common operands."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from splash_attn.backends.gpu.mask_tables import Tables
from splash_attn.backends.gpu.mods.scorer import Scorer
from splash_attn.backends.gpu.operands import Operand, pad_axis
from splash_attn.backends.gpu.plan import Plan
from splash_attn.backends.gpu.smem import Ref
from splash_attn.backends.gpu.softmax import HUGE
from splash_attn.backends.tile.scoring import LOG2_E
from splash_attn.core.backend import Cotangents, Inputs, Outputs

SHIFT, MINUS_DELTA, REMAINDER = range(3)
_ROUNDING = 2.0**-21
"""Bounds the relative error that a logsumexp gathers between the two passes."""


def row_statistics(outputs: Outputs, cotangents: Cotangents, plan: Plan, multiple: int) -> jax.Array:
    """What to subtract from each row's logits, and what to add to its weights' cotangents.

    float32 `[batch, heads, plan.statistics, q_len]`, padded to a `multiple`. Empty and padded rows get
    weights of 0. `delta` is the row's output times its cotangent, and is left out with `Plan.sums_delta`.
    """
    logsumexp = outputs.logsumexp
    zeros = jnp.zeros_like(logsumexp)
    minus_delta = zeros if cotangents.logsumexp is None else cotangents.logsumexp
    if not plan.sums_delta:
        out, d_out = (x.swapaxes(1, 2).astype(jnp.float32) for x in (outputs.unrounded_out, cotangents.out))
        if plan.parts == 1 and cotangents.out.dtype == jnp.float32:
            d_out = jax.lax.reduce_precision(d_out, 8, 7)  # As in the product that `delta` must cancel.
        # Fused with the transposition, this sum runs at a sixth of the memory's speed.
        minus_delta -= jax.lax.optimization_barrier((out * d_out).sum(-1)).swapaxes(1, 2)
    remainder = (zeros if outputs.remainder is None else outputs.remainder) * LOG2_E
    if plan.has_remainder:
        statistics = [logsumexp, minus_delta, remainder - math.log2(plan.weight_gain), zeros]
    else:
        shift = logsumexp * LOG2_E + remainder
        # Where rounding could double a weight, the shift errs upwards, so that no weight overflows.
        shift += jnp.maximum(abs(shift) * _ROUNDING - 0.5, 0) - math.log2(plan.weight_gain)
        statistics = [shift, minus_delta]
    empty, fills = jnp.isneginf(logsumexp), (HUGE, 0.0, 0.0, 0.0)
    padded = [
        pad_axis(jnp.where(empty, x, rows), -1, multiple, x)
        for rows, x in zip(statistics, fills, strict=False)
    ]
    return jnp.stack(padded, axis=2)


def out_parts(outputs: Outputs, plan: Plan) -> list[Operand]:
    """What a kernel reads to find `delta` itself, if it does: the output and its remainder."""
    parts = jax.tree.leaves((outputs.out, outputs.out_remainder)) if plan.sums_delta else []
    return [Operand.of(part, plan) for part in parts]


def shifts(plan: Plan, read: Callable[[int], jax.Array]) -> list[jax.Array]:
    """What `weights_of` takes after the scores."""
    return [read(SHIFT), read(REMAINDER)] if plan.has_remainder else [read(SHIFT)]


class BackwardOperands(NamedTuple):
    q: Operand
    k: Operand
    v: Operand
    d_out: Operand
    statistics: Ref
    scorer: Scorer
    tables: Tables

    @classmethod
    def of(cls, inputs: Inputs, d_out: jax.Array, statistics: jax.Array, plan: Plan) -> BackwardOperands:
        q, k, v, d_out_terms = (Operand.of(array, plan) for array in (inputs.q, inputs.k, inputs.v, d_out))
        return cls(q, k, v, d_out_terms, statistics, Scorer.of(inputs, plan), Tables.of(inputs.pattern, plan))

    def adding_to(self, sums: Sequence[Ref]) -> BackwardOperands:
        """With the kernel's results for the terms' gradients."""
        return self._replace(scorer=dataclasses.replace(self.scorer, sums=sums))
