"""Attention as its definition reads, sharing no code with the library."""

import jax
import jax.numpy as jnp


def over_pairs(function, shape, *scores, query_offset=0, allowed=True):
    """A `score_mod` or a `mask_mod` on every pair of `[batch, heads, q_len, kv_len]`."""
    batch, head, q, kv = jnp.indices(shape, jnp.int32)
    q += jnp.reshape(jnp.asarray(query_offset, jnp.int32), (-1, 1, 1, 1))
    q, kv = (jnp.where(allowed, index, 0) for index in (q, kv))  # Elsewhere the function may be NaN.
    return jax.vmap(function)(*(x.ravel() for x in (*scores, batch, head, q, kv))).reshape(shape)


def plain_attention(
    q,
    k,
    v,
    allowed=True,
    sinks=None,
    *,
    scale=None,
    cap=None,
    bias=None,
    score_mod=None,
    query_offset=0,
    gains=None,
):
    """The output, logsumexp and max logit, for `[batch, seq, heads, dim]`. `gains` are dropout's.

    Each step is in the inputs' dtype, but a bias and a function make the logits at least float32.
    """
    dtype, wide = q.dtype, jnp.float64 if q.dtype == jnp.float64 else jnp.float32
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    logits = jnp.einsum("bqhd,bkhd->bhqk", q, k, precision="highest")
    logits *= q.shape[-1] ** -0.5 if scale is None else scale
    if cap is not None:
        logits = cap * jnp.tanh(logits / cap)
    if bias is not None:
        logits = logits.astype(wide) + jnp.asarray(bias).astype(wide)
    if score_mod is not None:
        logits = over_pairs(
            score_mod, logits.shape, logits.astype(wide), query_offset=query_offset, allowed=allowed
        )
    logits = jnp.where(allowed, logits, -jnp.inf)
    max_logit = jax.lax.stop_gradient(logits.max(-1))
    if sinks is not None:
        column = jnp.broadcast_to(sinks.astype(logits.dtype)[:, None, None], (*logits.shape[:3], 1))
        logits = jnp.concatenate([logits, column], axis=-1)
    peak = jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    weights = jnp.exp(logits - jnp.where(peak == -jnp.inf, 0, peak)).astype(dtype)
    total = jnp.where(peak == -jnp.inf, 1, weights.sum(-1, keepdims=True))
    weights = (weights / total)[..., : k.shape[1]]
    if gains is not None:
        weights *= jnp.asarray(gains).astype(dtype)
    rows = (peak + jnp.log(total).astype(peak.dtype))[..., 0], max_logit
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v, precision="highest"), *(x.astype(wide).mT for x in rows)
