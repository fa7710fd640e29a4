"""Plain attention, with the whole score matrix in memory: what every back end is measured against."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.backends import padding
from splash_attn.core.backend import Inputs, Outputs
from splash_attn.masks.pattern import Pattern
from splash_attn.pair_functions.evaluation import apply_to_tile
from splash_attn.pair_functions.terms import Term, TermKind, on_pairs
from splash_attn.support.modes import library_modes


def dense_mask(pattern: Pattern, rows: np.ndarray | None = None) -> jax.Array:
    """bool `[batch or 1, heads or 1, queries, kv_len]`, worked out pair by pair and with no schedule.

    `rows` picks some of the queries.
    """
    picked = slice(None) if rows is None else rows
    query, key = jnp.arange(pattern.q_len)[picked, None], jnp.arange(pattern.kv_len)
    allowed = jnp.ones((1, 1, len(query), pattern.kv_len), bool)
    if pattern.band.low is not None:
        allowed &= key - query >= pattern.band.low
    if pattern.band.high is not None:
        allowed &= key - query <= pattern.band.high
    if pattern.fixed:
        strips = [slice(None)] if rows is None else [slice(row, row + 1) for row in rows]
        allowed &= np.stack([np.vstack([mask[strip, :] for strip in strips]) for mask in pattern.fixed])[None]
    if pattern.intervals is not None:
        start, stop = (bound[:, :, picked, None] for bound in pattern.intervals)
        allowed &= (key >= start) & (key < stop)
    for index, length in zip((query, key), pattern.lengths or (), strict=False):
        allowed &= True if length is None else index < length[..., None, None]
    if pattern.segments is not None:
        allowed &= pattern.segments.q[:, :, picked, None] == pattern.segments.kv[..., None, :]
    if pattern.dense is not None:
        allowed &= pattern.dense[:, :, picked]
    if pattern.blocks is not None:
        allowed &= pattern.blocks.at(query, key)
    if pattern.function is not None:
        terms = [_on_rows(term, query, key, pattern.q_len) for term in pattern.function.terms]
        allowed &= apply_to_tile(pattern.function, None, terms)
    return allowed


@library_modes()
def attention(inputs: Inputs) -> Outputs:
    """Every step is in the inputs' dtype, but for the score function, which is at least float32."""
    q, k, v, pattern, scoring = padding.blank_inputs(inputs)
    dtype, wide = q.dtype, jnp.promote_types(q.dtype, jnp.float32)
    k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    allowed = dense_mask(pattern)
    logits = jnp.einsum("bhqd,bhkd->bhqk", q, k, precision="highest") * scoring.scale
    if scoring.soft_cap is not None:
        logits = scoring.soft_cap * jnp.tanh(logits / scoring.soft_cap)
    if scoring.function is not None:
        terms = _whole(scoring.terms, pattern.q_len)
        logits = apply_to_tile(scoring.function, logits.astype(wide), terms, allowed)
    logits = jnp.where(allowed, logits, -jnp.inf)
    max_logit = jax.lax.stop_gradient(logits.max(-1)).astype(wide) if scoring.returns_max_logit else None
    if scoring.sinks is not None:
        sinks = jnp.broadcast_to(scoring.sinks.astype(logits.dtype)[..., None, None], (*q.shape[:3], 1))
        logits = jnp.concatenate([logits, sinks], axis=-1)

    row_max = jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    is_blind = row_max == -jnp.inf
    weights = jnp.exp(logits - jnp.where(is_blind, 0, row_max)).astype(dtype)
    total = jnp.where(is_blind, 1, weights.sum(-1, keepdims=True))
    weights = (weights / total)[..., : k.shape[2]]
    if (dropout := scoring.dropout) is not None:
        kept = dropout.keeps(*_whole((dropout.query_seeds, dropout.key_seeds), pattern.q_len))
        weights = jnp.where(kept, weights * dropout.gain, 0)
    out = jnp.einsum("bhqk,bhkd->bhqd", weights, v, precision="highest")
    logsumexp = (row_max + jnp.log(total))[..., 0].astype(wide)
    return padding.blank_outputs(inputs, Outputs(out, logsumexp, max_logit=max_logit))


def _on_rows(term: Term, query: jax.Array, key: jax.Array, q_len: int) -> jax.Array:
    """A mask function's term, for positions of shapes `[n, 1]` and `[m]`."""
    if term.kind == TermKind.SCALAR:
        return term.values[..., None, None]
    at = {TermKind.QUERY: query, TermKind.KEY: key[None], TermKind.DISTANCE: key - query + q_len - 1}
    return jnp.asarray(term.values)[:, :, at[term.kind]]


def _whole(terms: tuple[Term, ...], q_len: int) -> list[jax.Array]:
    return [on_pairs(term.kind, term.values, q_len) for term in terms]
