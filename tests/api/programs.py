"""Calls that use biases, functions, dropout and traced masks, each with its plain meaning."""

import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import splash_attn
from splash_attn import BlockMask, KeyIntervals, SegmentIds
from tests import helpers
from tests.plain import over_pairs, plain_attention

KEY = 7


@dataclasses.dataclass(frozen=True)
class Program:
    """`arguments(shape, parameters)` gives keywords for a call whose scores have that shape."""

    arguments: Callable
    parameters: Callable = lambda shape: {}
    """The shapes of the float arrays that the call learns."""

    def arrays(self, shape, dtype=jnp.float32, kv_heads=None, dim=16):
        batch, heads, q_len, kv_len = shape
        keys = (batch, kv_len, kv_heads or heads, dim)
        qkv = [
            helpers.normal(seed, x, dtype) for seed, x in enumerate([(batch, q_len, heads, dim), keys, keys])
        ]
        return *qkv, {name: helpers.normal(9, size) for name, size in self.parameters(shape).items()}

    def call(self, attend, q, k, v, parameters):
        arguments = self.arguments(scores_shape(q, k), parameters)
        return attend(q, k, v, return_residual=True, return_max_logits=True, **arguments)


def scores_shape(q, k):
    return q.shape[0], q.shape[2], q.shape[1], k.shape[1]


def plain(q, k, v, *, return_residual=True, return_max_logits=True, **arguments):
    """`dot_product_attention`'s arguments, worked out pair by pair."""
    shape, offset = scores_shape(q, k), arguments.get("query_offset", 0)

    def of_rows(value):
        return jnp.reshape(jnp.asarray(value, jnp.int32), (-1, 1, 1, 1))

    row, key = jnp.arange(shape[2])[:, None], jnp.arange(shape[3])
    ahead = key - (row + of_rows(offset))
    allowed = (ahead <= 0) | (not arguments.get("is_causal"))
    for sign, side in zip((-1, 1), arguments.get("local_window_size", ()), strict=False):
        allowed &= True if side is None else sign * ahead <= of_rows(side)
    match mask := arguments.get("mask"):
        case KeyIntervals(start, stop):
            allowed &= (key >= jnp.asarray(start)[..., None]) & (key < jnp.asarray(stop)[..., None])
        case SegmentIds(q_ids, kv_ids):
            allowed &= q_ids[:, None, :, None] == kv_ids[:, None, None, :]
        case BlockMask(indices, (queries, keys)):
            allowed &= (indices[..., row[:, 0] // queries, :, None] == key // keys).any(-2)
        case _ if mask is not None:
            allowed &= mask
    if "mask_mod" in arguments:
        allowed &= over_pairs(arguments["mask_mod"], shape, query_offset=offset)
    gains = None
    if rate := arguments.get("dropout_rate"):
        gains = kept_pairs(shape, rate, offset) / (1 - rate)
    meaning = {name: arguments.get(name) for name in ("sinks", "scale", "bias", "score_mod")}
    return plain_attention(
        q, k, v, allowed, **meaning, cap=arguments.get("logits_soft_cap"), query_offset=offset, gains=gains
    )


@functools.cache
def kept_pairs(shape, rate, query_offset=0, seed=KEY, **how):
    """bool `[batch, heads, q_len, kv_len]`, read off the output for values that are one-hot."""
    batch, heads, q_len, kv_len = shape

    def weights():
        q, k = (jnp.zeros((batch, length, heads, 8), jnp.bfloat16) for length in (q_len, kv_len))
        one_hot = jnp.broadcast_to(
            jnp.eye(kv_len, dtype=jnp.bfloat16)[:, None], (batch, kv_len, heads, kv_len)
        )
        options = {"implementation": "xla", **how, "query_offset": query_offset}
        return splash_attn.dot_product_attention(
            q, k, one_hot, dropout_rate=rate, dropout_rng=jax.random.key(seed), **options
        )

    # A thread of its own is outside whatever is being traced, and whatever mesh is in force.
    with ThreadPoolExecutor(1) as pool:
        return np.asarray(pool.submit(jax.jit(weights)).result()).swapaxes(1, 2) > 0


def integers(seed, low, high, shape):
    return jnp.asarray(np.random.default_rng(seed).integers(low, high, shape, np.int32))


def documents(shape, length):
    return jnp.asarray(np.arange(length) // (17 + 40 * np.arange(shape[0])[:, None]), jnp.int32)


def t5_bucket(q, kv, buckets=8, farthest=64):
    magnitude, exact = jnp.maximum(q, kv) - jnp.minimum(q, kv), buckets // 2
    ratio = jnp.maximum(magnitude, 1).astype(jnp.float32) / exact
    far = exact + (jnp.log(ratio) / np.float32(np.log(farthest / exact)) * exact + np.float32(1e-3)).astype(
        jnp.int32
    )
    return (kv > q) * buckets + jnp.where(magnitude < exact, magnitude, jnp.minimum(far, buckets - 1))


def scored(function, parameters=lambda shape: {}, **others):
    """`function(parameters, score, batch, head, q, kv)`."""
    return Program(lambda shape, p: {"score_mod": functools.partial(function, p), **others}, parameters)


def masked(function, **others):
    """`function(shape, batch, head, q, kv)`."""
    return Program(lambda shape, _: {"mask_mod": functools.partial(function, shape), **others})


def biased(*kept_axes):
    def parameters(shape):
        return {"bias": tuple(size if axis in kept_axes else 1 for axis, size in enumerate(shape))}

    return Program(lambda shape, p: {"bias": p["bias"], "is_causal": True}, parameters)


def decay(shape, parameters):
    total = jax.nn.log_sigmoid(parameters["gates"] + 3) @ jnp.triu(jnp.ones((max(shape[2:]),) * 2))
    return {"score_mod": lambda s, b, h, q, kv: s + total[b, h, q] - total[b, h, kv], "is_causal": True}


def everything(shape, parameters):
    slopes, sinks = parameters["slopes"], parameters["sinks"]
    return {
        "bias": parameters["bias"],
        "score_mod": lambda s, b, h, q, kv: s * (1 + b / 4) - slopes[h] * jnp.abs(q - kv) / 64,
        "mask_mod": lambda b, h, q, kv: (q + kv + h) % 5 != 0,
        "mask": SegmentIds(documents(shape, shape[2]) // 3, documents(shape, shape[3]) // 3),
        "local_window_size": (jnp.int32(90), 40),
        "query_offset": 3,
        "logits_soft_cap": 4.0,
        "sinks": sinks,
        "dropout_rate": 0.2,
        "dropout_rng": jax.random.key(KEY),
    }


def top_blocks(queries, keys):
    def arguments(shape, _):
        q_blocks, kv_blocks = -(-shape[2] // queries), -(-shape[3] // keys)
        return {"mask": BlockMask(integers(1, -1, kv_blocks, (*shape[:2], q_blocks, 3)), (queries, keys))}

    return Program(arguments)


def per_head(shape):
    return {"w": shape[1:2]}


def neighbourhood(shape, b, h, q, kv):
    return (jnp.abs(q // 12 - kv // 12) <= 2) & (jnp.abs(q % 12 - kv % 12) <= 3)


def same_document(shape, b, h, q, kv):
    ids = documents(shape, max(shape[2:]))
    return (ids[b, q] == ids[b, kv]) & (q >= kv)


LINEAR = {
    "alibi": scored(lambda p, s, b, h, q, kv: s + p["w"][h] / 32 * (kv - q), per_head, is_causal=True),
    "t5": scored(
        lambda p, s, b, h, q, kv: s + p["w"][t5_bucket(q, kv), h], lambda shape: {"w": (16, shape[1])}
    ),
    "temperature": scored(lambda p, s, b, h, q, kv: s * jnp.exp(p["w"][h]), per_head),
    "decay": Program(decay, lambda shape: {"gates": (*shape[:2], max(shape[2:]))}),
    "soft cap": scored(lambda p, s, b, h, q, kv: (2 + p["w"][h] ** 2) * jnp.tanh(s / 2), per_head),
    "minus infinity": scored(lambda p, s, b, h, q, kv: jnp.where((q - kv) % 3 == 1, s, -jnp.inf)),
    "NaN where masked": scored(
        lambda p, s, b, h, q, kv: s * p["w"][h] / jnp.sqrt(q - kv + 1.0 + 0 * s), per_head, is_causal=True
    ),
    "prefix": masked(lambda shape, b, h, q, kv: (kv <= q) | (kv < integers(0, 0, shape[3], shape[0])[b])),
    "documents": masked(same_document),
    "global tokens": masked(lambda shape, b, h, q, kv: (jnp.abs(q - kv) <= 20) | (q < 3) | (kv < 3)),
    "dilation": masked(lambda shape, b, h, q, kv: ((q - kv) % (h + 2) == 0) & (q - kv < 100), is_causal=True),
    "neighbourhood": masked(neighbourhood),
    "intervals": Program(
        lambda shape, _: {
            "mask": KeyIntervals(
                integers(0, -9, shape[3] // 2, shape[1:3]), integers(1, 0, shape[3] + 9, (shape[0], 1, 1))
            )
        }
    ),
    "offsets": Program(
        lambda shape, _: {
            "query_offset": integers(0, -5, 60, shape[0]),
            "is_causal": True,
            "local_window_size": (jnp.int32(50), None),
            "score_mod": lambda s, b, h, q, kv: s + jnp.sin(kv - q) + jnp.cos(q) * s,
        }
    ),
    "dropout": Program(
        lambda shape, _: {"dropout_rate": 0.3, "dropout_rng": jax.random.key(KEY), "is_causal": True}
    ),
    "key bias": biased(0, 3),
    "query bias": biased(1, 2),
    "head bias": biased(1),
}
"""These take memory linear in length."""

PROGRAMS = LINEAR | {
    "aligned blocks": top_blocks(128, 128),
    "small blocks": top_blocks(1, 24),
    "table of blocks": masked(
        lambda shape, b, h, q, kv: integers(2, 0, 3, (shape[1], 9, 9))[h, q // 64, kv // 64] > 0,
        is_causal=True,
    ),
    "shared bias": biased(1, 2, 3),
    "row bias": biased(0, 2, 3),
    "one bias": biased(2, 3),
    "whole bias": biased(0, 1, 2, 3),
    "swin": scored(
        lambda p, s, b, h, q, kv: s + p["w"][h, (q // 12 - kv // 12) % 5, (q % 12 - kv % 12) + 11],
        lambda shape: {"w": (shape[1], 5, 23)},
    ),
    "everything": Program(
        everything, lambda shape: {"bias": (1, *shape[1:]), "slopes": shape[1:2], "sinks": shape[1:2]}
    ),
}
