"""What the backward kernels need to know of each query, and their common operands."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from splash_attn.backends.hopper.mask import Tables
from splash_attn.backends.hopper.operands import pad_axis, to_kernel
from splash_attn.backends.hopper.pipeline import Ref
from splash_attn.backends.hopper.plan import Plan
from splash_attn.backends.hopper.softmax import HUGE, LOG2_E
from splash_attn.core.backend import Cotangents, Inputs, Outputs

SHIFT, MINUS_DELTA = 0, 1


def weight_gain(dtype: str) -> float:
    """What the backward kernels' weights are multiplied by, and so their sums divided by.

    A weight waits for its cotangent as a float16, and this keeps a small one out of the subnormals.
    """
    return 2.0**15 if dtype == "bfloat16" else 1.0


def row_statistics(outputs: Outputs, cotangents: Cotangents, multiple: int) -> jax.Array:
    """What to subtract from each row's base-2 logits, and what to add to its weights' cotangents.

    float32 `[batch, heads, 2, q_len]`, padded to a `multiple`. Empty and padded rows get weights of 0.
    """
    out, d_out = (array.swapaxes(1, 2).astype(jnp.float32) for array in (outputs.out, cotangents.out))
    # Fused with the transposition, this sum runs at a sixth of the memory's speed.
    minus_delta = -jax.lax.optimization_barrier((out * d_out).sum(-1)).swapaxes(1, 2)
    if cotangents.logsumexp is not None:
        minus_delta += cotangents.logsumexp
    empty = jnp.isneginf(outputs.logsumexp)
    shift = outputs.logsumexp * LOG2_E - math.log2(weight_gain(cotangents.out.dtype.name))
    shift = pad_axis(jnp.where(empty, HUGE, shift), -1, multiple, HUGE)
    return jnp.stack([shift, pad_axis(jnp.where(empty, 0.0, minus_delta), -1, multiple)], axis=2)


class BackwardOperands(NamedTuple):
    q: Ref
    k: Ref
    v: Ref
    d_out: Ref
    statistics: Ref
    tables: Tables

    @classmethod
    def of(cls, inputs: Inputs, d_out: jax.Array, statistics: jax.Array, plan: Plan) -> BackwardOperands:
        q, k, v, d_out = map(to_kernel, (inputs.q, inputs.k, inputs.v, d_out))
        return cls(q, k, v, d_out, statistics, Tables.of(inputs.pattern, plan))
