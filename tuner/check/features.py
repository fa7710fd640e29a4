"""The keywords that switch on each feature, for a call of a given shape.

The score and mask functions must also work on arrays that broadcast, which is how the reference calls them.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

import splash_attn
from splash_attn.support.rounding import tile_count
from tuner.check.case import Keywords, Shape, normal

_T5_BUCKET_STARTS = (1, 2, 3, 4, 6, 9, 14, 22, 35, 55, 90)


def causal(shape: Shape) -> Keywords:
    return {"is_causal": True}


def window(shape: Shape) -> Keywords:
    return {"is_causal": True, "local_window_size": (shape.kv_len // 4, 0)}


def traced_window(shape: Shape) -> Keywords:
    return {"local_window_size": (np.array(shape.kv_len // 3, np.int32), np.array(41, np.int32))}


def query_offset(shape: Shape) -> Keywords:
    """From the queries being the last keys, down to the first of them seeing none."""
    offsets = np.linspace(shape.kv_len - shape.q_len, -2, shape.batch)
    return {"is_causal": True, "query_offset": offsets.astype(np.int32)}


def documents(shape: Shape) -> Keywords:
    """Ids that are unsorted and reused."""
    lengths = shape.q_len // 7 + 31 * np.arange(shape.batch)[:, None]
    return {"segment_ids": (np.arange(shape.q_len) // lengths * 3 % 5).astype(np.int32)}


def key_lengths(shape: Shape) -> Keywords:
    return {"key_value_seq_lengths": np.linspace(shape.kv_len - 3, 77, shape.batch).astype(np.int32)}


def last_tokens(shape: Shape) -> Keywords:
    """Of rows that differ in length, as in a cache."""
    lengths = np.linspace(shape.kv_len - 3, shape.q_len + 76, shape.batch).astype(np.int32)
    return {"key_value_seq_lengths": lengths, "is_causal": True, "query_offset": lengths - shape.q_len}


def query_lengths(shape: Shape) -> Keywords:
    return {"query_seq_lengths": np.linspace(shape.q_len // 2 + 1, shape.q_len, shape.batch).astype(np.int32)}


def chunks(shape: Shape) -> Keywords:
    return {"mask": splash_attn.ChunkedCausalMask((shape.q_len, shape.kv_len), shape.q_len // 3)}


def mask_per_head(shape: Shape) -> Keywords:
    """Stored tiles, which differ between heads."""
    pairs = shape.q_len, shape.kv_len
    kinds = splash_attn.NumpyMask(_speckled_triangle(pairs)), splash_attn.LocalMask(pairs, (150, 20), 0)
    return {"mask": splash_attn.MultiHeadMask([kinds[head % 2] for head in range(shape.q_heads)])}


def array_mask(shape: Shape) -> Keywords:
    return {"mask": _speckled_triangle((shape.batch, 1, shape.q_len, shape.kv_len))}


def key_intervals(shape: Shape) -> Keywords:
    """Some are empty, and some reach past the keys."""
    start = np.arange(shape.q_len, dtype=np.int32) // 2 + _integers(-40, 40, (shape.q_heads, 1))
    widths = _integers(-20, shape.kv_len * 2 // 3, (shape.batch, 1, shape.q_len))
    return {"mask": splash_attn.KeyIntervals(start, start + widths)}


def whole_blocks(shape: Shape) -> Keywords:
    return _block_mask(shape, 128, 128)


def small_blocks(shape: Shape) -> Keywords:
    return _block_mask(shape, 1, 48)


def prefix(shape: Shape) -> Keywords:
    def sees(lengths: Any, batch: Any, head: Any, q: Any, kv: Any) -> Any:
        return (kv <= q) | (kv < lengths[batch])

    return {"mask_mod": Partial(sees, _integers(1, shape.kv_len // 2, (shape.batch,)))}


def neighbourhood(shape: Shape) -> Keywords:
    """In an image 30 wide, with a reach that depends on the head. No row's keys are one interval."""

    def sees(batch: Any, head: Any, q: Any, kv: Any) -> Any:
        return (jnp.abs(q // 30 - kv // 30) <= 6) & (jnp.abs(q % 30 - kv % 30) <= 4 + head)

    return {"mask_mod": sees}


def sinks(shape: Shape) -> Keywords:
    return {"sinks": 2 + normal(5, (shape.q_heads,))}


def soft_cap(shape: Shape) -> Keywords:
    return {"logits_soft_cap": 3.0}


def statistics(shape: Shape) -> Keywords:
    return {"return_residual": True, "return_max_logits": True}


def dropout(shape: Shape) -> Keywords:
    return {"dropout_rate": 0.2, "dropout_rng": np.array([0, 7], np.uint32)}


def shared_bias(shape: Shape) -> Keywords:
    """Its gradient is summed over the batch."""
    return {"bias": normal(6, (1, shape.q_heads, shape.q_len, shape.kv_len), "bfloat16")}


def row_bias(shape: Shape) -> Keywords:
    """Its gradient is summed over the heads, and its -inf masks."""
    pairs = shape.batch, 1, shape.q_len, shape.kv_len
    return {"bias": np.where(_speckled_triangle(pairs), normal(6, pairs), np.float32(-np.inf))}


def key_bias(shape: Shape) -> Keywords:
    return {"bias": normal(6, (shape.batch, 1, 1, shape.kv_len))}


def alibi(shape: Shape) -> Keywords:
    def score_mod(slopes: Any, score: Any, batch: Any, head: Any, q: Any, kv: Any) -> Any:
        return score - slopes[head] * jnp.abs(kv - q)

    return {"score_mod": Partial(score_mod, np.geomspace(1 / 4, 1 / 256, shape.q_heads, dtype=np.float32))}


def t5_buckets(shape: Shape) -> Keywords:
    """The buckets are found with integers, since two devices may round a logarithm into different ones."""

    def score_mod(table: Any, score: Any, batch: Any, head: Any, q: Any, kv: Any) -> Any:
        bucket = sum((jnp.abs(kv - q) >= start).astype(jnp.int32) for start in _T5_BUCKET_STARTS)
        return score + table[head, 2 * bucket + (kv - q > 0)]

    return {"score_mod": Partial(score_mod, normal(7, (shape.q_heads, 2 * len(_T5_BUCKET_STARTS) + 2)))}


def gates(shape: Shape) -> Keywords:
    """Not linear in the score, with a learned vector along the queries and another along the keys."""

    def score_mod(of_queries: Any, of_keys: Any, score: Any, batch: Any, head: Any, q: Any, kv: Any) -> Any:
        return 2 * jnp.tanh(score * of_queries[batch, head, q]) + of_keys[batch, head, kv]

    of_queries, of_keys = (normal(8, (shape.batch, shape.q_heads, n)) for n in (shape.q_len, shape.kv_len))
    return {"score_mod": Partial(score_mod, of_queries / 2, of_keys)}


def _block_mask(shape: Shape, queries: int, keys: int) -> Keywords:
    q_blocks, kv_blocks = tile_count(shape.q_len, queries), tile_count(shape.kv_len, keys)
    indices = _integers(-1, kv_blocks, (shape.batch, shape.q_heads, q_blocks, 4))
    return {"mask": splash_attn.BlockMask(indices, (queries, keys))}


def _speckled_triangle(shape: tuple[int, ...]) -> np.ndarray:
    """It has full, partial and empty tiles."""
    ahead = np.arange(shape[-1]) - np.arange(shape[-2])[:, None]
    return (ahead < -300) | ((ahead <= 0) & (_integers(0, 3, shape) > 0))


def _integers(low: int, high: int, shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(9).integers(low, high, shape, np.int32)
