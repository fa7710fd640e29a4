"""The forward pass is an online softmax. Given its logsumexp, the derivative is that of `_weighted_sums`,
in which no tile depends on another, so JAX can differentiate it while keeping no scores."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.backends import padding
from splash_attn.backends.tile import softmax
from splash_attn.backends.xla.tile_walk import fold_tiles
from splash_attn.core.backend import Cotangents, Gradients, Inputs, Outputs, Problem, Settings
from splash_attn.core.block_sizes import BlockSizes
from splash_attn.support.dtypes import widened
from splash_attn.support.varying import vary_together

# The operands are widened to float32. These keep every bit that they had.
_PRECISION = {"bfloat16": jax.lax.Precision.DEFAULT, "float16": jax.lax.Precision.HIGH}


def unsupported(problem: Problem, chip: str) -> None:
    return None


def resolve_block_sizes(
    requested: BlockSizes | None, tuned: BlockSizes | None, problem: Problem, chip: str
) -> BlockSizes:
    """Small enough to skip most of a mask's empty area, and large enough to amortise a loop step.

    Requested sizes are a kernel's, and say nothing of what suits this path.
    """
    block_q, block_kv = (128 * int(np.clip(n // 1024, 1, 4)) for n in (problem.q_len, problem.kv_len))
    return BlockSizes(block_q, block_kv)


def forward(inputs: Inputs, settings: Settings) -> Outputs:
    def step(state: Any, logits: jax.Array, times_values: Callable[[jax.Array], jax.Array]) -> Any:
        out, total, row_max = state
        new_max = jnp.maximum(row_max, logits.max(-1, keepdims=True))
        weights, decay = (_exp_below(x, softmax.finite(new_max)) for x in (logits, row_max))
        return out * decay + times_values(weights), total * decay + weights.sum(-1, keepdims=True), new_max

    wide = _widened(vary_together(inputs))
    out, total = _zero_sums(wide)
    out, total, row_max = fold_tiles(step, (out, total, total - jnp.inf), wide, settings, _precision(inputs))
    statistics = softmax.logsumexp_and_remainder(row_max[..., 0], total[..., 0])
    found = Outputs(out / jnp.where(total == 0, 1, total), *statistics, row_max[..., 0])
    found = softmax.with_sinks(found, inputs.scoring)
    return padding.blank_outputs(inputs, found.rounded(inputs.q.dtype, keep_remainder=settings.is_training))


def backward(inputs: Inputs, outputs: Outputs, cotangents: Cotangents, settings: Settings) -> Gradients:
    inputs, outputs, cotangents = vary_together((inputs, outputs, cotangents))
    d_out, d_logsumexp = padding.blank_cotangents(inputs, cotangents)
    d_out = d_out.astype(outputs.logsumexp.dtype)
    d_total = (0 if d_logsumexp is None else d_logsumexp) - (d_out * outputs.unrounded_out).sum(-1)
    sums = functools.partial(_weighted_sums, inputs, outputs, settings)
    return jax.vjp(sums, inputs.differentiated)[1]((d_out, d_total))[0]


def tangent(inputs: Inputs, outputs: Outputs, tangents: Gradients, settings: Settings) -> Cotangents:
    """The transpose of `backward`, which only this back end has."""
    inputs, outputs, tangents = vary_together((inputs, outputs, tangents))
    sums = functools.partial(_weighted_sums, inputs, outputs, settings)
    _, (d_sum, d_total) = jax.jvp(sums, (inputs.differentiated,), (tangents,))
    d_out = d_sum - outputs.unrounded_out * d_total[..., None]
    return Cotangents(d_out.astype(outputs.out.dtype), d_total)


def _weighted_sums(
    inputs: Inputs, outputs: Outputs, settings: Settings, arrays: Gradients
) -> tuple[jax.Array, jax.Array]:
    """Each row's sums of `p * v` and of `p`, where `p = exp(logit - logsumexp)`."""

    def step(state: Any, logits: jax.Array, times_values: Callable[[jax.Array], jax.Array], row: Any) -> Any:
        weights = _exp_below(logits, *row)
        return state[0] + times_values(weights), state[1] + weights.sum(-1, keepdims=True)

    wide = _widened(inputs.with_differentiated(arrays))
    row = jax.tree.map(lambda x: x[..., None], (softmax.finite(outputs.logsumexp), outputs.remainder))
    out, total = fold_tiles(step, _zero_sums(wide), wide, settings, _precision(inputs), row)
    return out, total[..., 0]


def _exp_below(logits: jax.Array, shift: jax.Array, remainder: jax.Array | None = None) -> jax.Array:
    """No logit is above the shift. But the compiler may round a huge one differently each time that it is
    computed, by enough to overflow, so the excess is taken off again. That has no derivative."""
    exponent = logits - shift if remainder is None else (logits - shift) - remainder
    excess = jax.lax.stop_gradient(jnp.where(exponent > 1, exponent, 0))
    return jnp.exp(exponent - excess)


def _precision(inputs: Inputs) -> jax.lax.Precision:
    return _PRECISION.get(inputs.q.dtype.name, inputs.scoring.precision)


def _widened(inputs: Inputs) -> Inputs:
    """Gradients are summed in their operand's dtype, so this is what makes those sums float32."""
    q, k, v = widened(padding.blank_inputs(inputs)[:3])
    return inputs._replace(q=q, k=k, v=v)


def _zero_sums(inputs: Inputs) -> tuple[jax.Array, jax.Array]:
    rows = inputs.q.shape[:3]
    out, total = (jnp.zeros_like(inputs.q, shape=(*rows, width)) for width in (inputs.v.shape[-1], 1))
    return out, total
