"""`dot_product_attention`'s keywords, worked out pair by pair.

It reads the public arguments itself, so a fault in the library's tracing of masks and functions cannot hide
in both. Only dropout's hash is shared, since that hash is the definition of the draw.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn import BlockMask, KeyIntervals, Mask
from splash_attn.scoring.dropout import Dropout


class _Pairs(NamedTuple):
    """Indices that broadcast to `[batch, heads, q_len, kv_len]`. `q` is `row` moved by the query offset."""

    batch: Any
    head: Any
    q: Any
    kv: Any
    row: Any


def attention(query: Any, key: Any, value: Any, **keywords: Any) -> list[jax.Array]:
    """Every step is in the inputs' dtype, but that a bias or a function makes the logits at least float32."""
    dtype, wide = query.dtype, jnp.promote_types(query.dtype, jnp.float32)
    batch, head, row, kv = jnp.indices(
        (len(query), query.shape[2], query.shape[1], key.shape[1]), sparse=True
    )
    pairs = _Pairs(batch, head, row + _of_rows(keywords.get("query_offset", 0)), kv, row)
    query = _zero_past(query, keywords.get("query_seq_lengths"))
    key, value = (
        jnp.repeat(_zero_past(x, keywords.get("key_value_seq_lengths")), query.shape[2] // x.shape[2], axis=2)
        for x in (key, value)
    )

    logits = jnp.einsum("bqhd,bkhd->bhqk", query, key, precision="highest")
    logits *= keywords.get("scale", query.shape[-1] ** -0.5)
    if cap := keywords.get("logits_soft_cap"):
        logits = cap * jnp.tanh(logits / cap)
    if "bias" in keywords:
        logits = logits.astype(wide) + keywords["bias"].astype(wide)
    if "score_mod" in keywords:
        logits = keywords["score_mod"](logits.astype(wide), *pairs[:4])
    logits = jnp.where(functools.reduce(operator.and_, _masks(pairs, keywords), True), logits, -jnp.inf)

    max_logit = jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    sinks = keywords["sinks"].astype(logits.dtype)[head] if "sinks" in keywords else -jnp.inf
    peak = jax.lax.stop_gradient(jnp.maximum(max_logit, sinks))
    is_empty = peak == -jnp.inf
    weights, sink_weights = (jnp.exp(x - jnp.where(is_empty, 0, peak)).astype(dtype) for x in (logits, sinks))
    total = jnp.where(is_empty, 1, weights.sum(-1, keepdims=True) + sink_weights)
    weights /= total
    if rate := keywords.get("dropout_rate"):
        weights = jnp.where(_kept(pairs, rate, keywords["dropout_rng"]), weights / (1 - rate), 0)

    statistics = {"return_residual": peak + jnp.log(total), "return_max_logits": max_logit}
    wanted = [x[..., 0].mT.astype(wide) for flag, x in statistics.items() if keywords.get(flag)]
    return [jnp.einsum("bhqk,bkhd->bqhd", weights, value, precision="highest"), *wanted]


def _masks(pairs: _Pairs, keywords: dict[str, Any]) -> Iterator[Any]:
    batch, head, q, kv, row = pairs
    if keywords.get("is_causal"):
        yield kv <= q
    if "local_window_size" in keywords:
        left, right = keywords["local_window_size"]
        yield (q - left <= kv) & (kv <= q + right)
    for index, name in ((row, "query_seq_lengths"), (kv, "key_value_seq_lengths")):
        if name in keywords:
            yield index < _of_rows(keywords[name])
    if "segment_ids" in keywords:
        yield keywords["segment_ids"][batch, row] == keywords["segment_ids"][batch, kv]
    if "mask_mod" in keywords:
        yield keywords["mask_mod"](batch, head, q, kv)
    match mask := keywords.get("mask"):
        case KeyIntervals(start, stop):
            yield (start[..., None] <= kv) & (kv < stop[..., None])
        case BlockMask(indices, (queries, keys)):
            yield (indices[:, :, row.ravel() // queries, None] == kv[..., None] // keys).any(-1)
        case Mask():
            yield np.asarray(mask[(slice(None),) * len(mask.shape)])
        case _ if mask is not None:
            yield mask


def _kept(pairs: _Pairs, rate: float, rng: Any) -> jax.Array:
    dropout = Dropout.of(rate, rng, pairs.batch, pairs.head, pairs.q, pairs.kv)
    return dropout.keeps(dropout.query_seeds.values, dropout.key_seeds.values)


def _of_rows(values: Any) -> jax.Array:
    return jnp.reshape(jnp.asarray(values), (-1, 1, 1, 1))


def _zero_past(array: Any, lengths: Any) -> jax.Array:
    if lengths is None:
        return array
    return jnp.where(jnp.arange(array.shape[1])[:, None, None] < _of_rows(lengths), array, 0)
