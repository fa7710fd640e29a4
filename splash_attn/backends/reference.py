"""Plain attention, with the whole score matrix in memory: what every back end is measured against."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.core.backend import Inputs, Outputs
from splash_attn.masks.pattern import Pattern
from splash_attn.support.promotion import default_promotion


def dense_mask(pattern: Pattern) -> jax.Array:
    """bool `[batch or 1, heads or 1, q_len, kv_len]`, worked out pair by pair and with no schedule."""
    query, key = jnp.arange(pattern.q_len)[:, None], jnp.arange(pattern.kv_len)
    allowed = jnp.ones((1, 1, pattern.q_len, pattern.kv_len), bool)
    if pattern.band.low is not None:
        allowed &= key - query >= pattern.band.low
    if pattern.band.high is not None:
        allowed &= key - query <= pattern.band.high
    if pattern.fixed:
        allowed &= np.stack([mask[:, :] for mask in pattern.fixed])[None]
    if pattern.intervals is not None:
        allowed &= (key >= pattern.intervals.start[..., None]) & (key < pattern.intervals.stop[..., None])
    if pattern.segments is not None:
        allowed &= pattern.segments.q[..., :, None] == pattern.segments.kv[..., None, :]
    if pattern.dense is not None:
        allowed &= pattern.dense
    return allowed


@default_promotion()
def attention(
    inputs: Inputs, scale: float, soft_cap: float | None = None, bias: jax.Array | None = None
) -> Outputs:
    """Every step is in the inputs' dtype. The bias is added after the cap."""
    q, dtype = inputs.q, inputs.q.dtype
    k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (inputs.k, inputs.v))
    logits = jnp.einsum("bhqd,bhkd->bhqk", q, k, precision="highest") * scale
    if soft_cap is not None:
        logits = soft_cap * jnp.tanh(logits / soft_cap)
    if bias is not None:
        logits = logits + bias
    logits = jnp.where(dense_mask(inputs.pattern), logits.astype(dtype), -jnp.inf)
    if inputs.sinks is not None:
        sinks = jnp.broadcast_to(inputs.sinks.astype(dtype)[..., None, None], (*q.shape[:3], 1))
        logits = jnp.concatenate([logits, sinks], axis=-1)

    peak = jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    is_blind = peak == -jnp.inf
    weights = jnp.exp(logits - jnp.where(is_blind, 0, peak))
    total = jnp.where(is_blind, 1, weights.sum(-1, keepdims=True))
    out = jnp.einsum("bhqk,bhkd->bhqd", (weights / total)[..., : k.shape[2]], v, precision="highest")
    return Outputs(out, (peak + jnp.log(total))[..., 0].astype(jnp.promote_types(dtype, jnp.float32)))
