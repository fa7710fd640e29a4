"""The library's plain attention, with a user's arguments worked out pair by pair and not traced."""

import jax
import jax.numpy as jnp

from splash_attn.backends import reference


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
    """The output, logsumexp and max logit, for `[batch, seq, heads, dim]`. `gains` are dropout's."""

    def function(logits):
        logits += 0 if bias is None else jnp.asarray(bias).astype(logits.dtype)
        if score_mod is None:
            return logits
        return over_pairs(score_mod, logits.shape, logits, query_offset=query_offset, allowed=allowed)

    outputs = reference.plain_attention(
        *(x.swapaxes(1, 2) for x in (q, k, v)),
        allowed,
        sinks,
        scale=q.shape[-1] ** -0.5 if scale is None else scale,
        soft_cap=cap,
        function=None if bias is None and score_mod is None else function,
        gains=gains,
    )
    return tuple(x.swapaxes(1, 2) for x in (outputs.out, outputs.logsumexp, outputs.max_logit))
