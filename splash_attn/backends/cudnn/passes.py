"""cuDNN's two passes. It reads past the lengths, and leaves its results there unwritten, so both sides of
each pass are blanked."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from splash_attn.backends import padding
from splash_attn.backends.cudnn.limits import TILE
from splash_attn.backends.tile import softmax
from splash_attn.core.backend import Cotangents, Gradients, Inputs, Outputs, Settings
from splash_attn.masks.pattern import Lengths
from splash_attn.support import jax_internals


def forward(inputs: Inputs, settings: Settings) -> Outputs:
    live = _without_empty_rows(inputs)
    out, logsumexp = _run(live)
    found = Outputs(padding.blank_rows(live, out.swapaxes(1, 2)), logsumexp)
    found = softmax.with_sinks(padding.blank_outputs(live, found), inputs.scoring)
    return padding.blank_outputs(inputs, found.rounded(inputs.q.dtype, keep_remainder=False))


def backward(inputs: Inputs, outputs: Outputs, cotangents: Cotangents, settings: Settings) -> Gradients:
    live = _without_empty_rows(inputs)
    logsumexp, out, d_out = padding.blank_rows(live, (outputs.logsumexp, outputs.out, cotangents.out))
    found = _run(live, logsumexp, out.swapaxes(1, 2), d_out.swapaxes(1, 2))
    gradients = Gradients(*(gradient.swapaxes(1, 2) for gradient in found))  # type: ignore[arg-type]
    return padding.blank_inputs(live.with_differentiated(gradients)).differentiated


def _without_empty_rows(inputs: Inputs) -> Inputs:
    """With lengths that end at the last query that sees a key, and at the last key that a query sees."""
    pattern, band = inputs.pattern, inputs.pattern.band
    if pattern.lengths is None:
        return inputs
    queries, keys = (
        whole if length is None else jnp.clip(length, 0, whole)
        for length, whole in zip(pattern.lengths, (pattern.q_len, pattern.kv_len), strict=True)
    )
    queries = jnp.where(keys > 0, queries if band.low is None else jnp.minimum(queries, keys - band.low), 0)
    keys = jnp.where(queries > 0, keys if band.high is None else jnp.minimum(keys, queries), 0)
    return inputs.with_pattern(lengths=Lengths(queries, keys))


def _run(inputs: Inputs, *for_backward: jax.Array) -> list[jax.Array]:
    """The results are `[batch, seq, heads, dim]`, but for the logsumexp."""
    pattern = inputs.pattern
    q, k, v = (array.swapaxes(1, 2) for array in padding.blank_inputs(inputs)[:3])
    lengths = []
    # Without lengths, its backward pass scores the keys past a ragged end as 0, which can overflow.
    if is_padded := pattern.lengths is not None or pattern.kv_len % TILE != 0:
        lengths = [  # A row with nothing live gets one blank token.
            jnp.broadcast_to(jnp.maximum(length, 1), (len(q), 1))[:, 0].astype(jnp.int32)
            for length in pattern.lengths or (pattern.q_len, pattern.kv_len)
        ]
    mask = ["PADDING"] * is_padded + ["CAUSAL"] * (not pattern.band.is_open)
    return jax_internals.cudnn_attention(
        (q, k, v),
        lengths,
        for_backward,
        scale=inputs.scoring.scale,
        mask_type="_".join(mask) or "NO_MASK",
        window=None if pattern.band.low is None else 1 - pattern.band.low,
    )
