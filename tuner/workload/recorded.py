"""Makes a call that was found in a program ready to run, by giving values to the integers that lack them."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.core.backend import Inputs, Paged
from splash_attn.inspect import codec, known_mask
from splash_attn.inspect.call import Call
from splash_attn.masks.pattern import KeyIntervals, Lengths, SegmentIds
from splash_attn.pair_functions.terms import Term
from tuner.workload.attention import Attention

_DOCUMENT_TOKENS = 1000


def attention_of(call: Call) -> tuple[Attention, list[str]]:
    """And what had to be assumed of the mask."""
    pattern, assumed = call.inputs.pattern, []
    for name in ("segments", "intervals", "lengths", "dense", "blocks", "function"):
        if not all(isinstance(x, np.ndarray) for x in jax.tree.leaves(getattr(pattern, name))):
            value, assumption = _stand_in(name, pattern)
            pattern = dataclasses.replace(pattern, **{name: value})
            assumed.append(assumption)
    scoring = jax.tree.map(_with_integers, call.inputs.scoring, is_leaf=lambda x: isinstance(x, Term))
    k, v = (_with_table(x) if isinstance(x, Paged) else x for x in (call.inputs.k, call.inputs.v))
    inputs = Inputs(call.inputs.q, k, v, pattern, scoring)
    fingerprint = hashlib.sha256(json.dumps(codec.encode(inputs)).encode()).hexdigest()
    return Attention(inputs, fingerprint), assumed


def with_full_cache(call: Call) -> Attention | None:
    """For a step of decoding whose masks never reach the second half of the keys: the same with every key.

    The program was shown as its cache began to fill, and the same sizes will have to serve when it is full.
    """
    q_len, kv_len = call.signature.q_len, call.signature.kv_len
    if call.backward_passes or 2 * q_len > kv_len or not jax.tree.leaves(call.types.pattern):
        return None
    for part, _ in call.split_by_mask():
        pattern = known_mask.folded(attention_of(part)[0].pattern)
        if known_mask.tile_kinds(pattern, q_len, (kv_len + 1) // 2)[..., 1:].any():
            return None
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), call.types)
    return attention_of(Call(types))[0]


def _like(kind: Any, values: Any) -> Any:
    return np.broadcast_to(np.asarray(values, kind.dtype), kind.shape)


def _with_table(pages: Paged) -> Paged:
    """Shuffled pages, as a cache has them after some use. Rows share some only if there are too few."""
    table = np.resize(np.random.default_rng(0).permutation(pages.page_count), pages.table.shape)
    start = None if pages.start is None else _like(pages.start, 0)
    return dataclasses.replace(pages, table=_like(pages.table, table), start=start)


def _stand_in(part: str, pattern: Any) -> tuple[Any, str]:
    """Values for that field of the pattern, and what they assume. The queries are taken to be the last."""
    kinds, q_len, kv_len = getattr(pattern, part), pattern.q_len, pattern.kv_len
    queries, keys_seen = np.arange(kv_len - q_len, kv_len).clip(0), pattern.expected_keys or kv_len
    match part:
        case "segments" if q_len < kv_len:  # There they most often mask the cache's empty slots.
            return SegmentIds(*(_like(ids, 0) for ids in kinds)), "segment ids hide no key"
        case "segments":
            ids = map(_like, kinds, (x // _DOCUMENT_TOKENS for x in (queries, np.arange(kv_len))))
            return SegmentIds(*ids), f"segment ids hold documents of {_DOCUMENT_TOKENS:,} tokens"
        case "intervals":
            stop = np.maximum(queries + 1, keys_seen)
            bounds = map(_like, kinds, (stop - keys_seen, stop))
            return KeyIntervals(*bounds), f"key intervals hold {keys_seen:,} keys"
        case "lengths":
            wholes = zip(kinds, (q_len, kv_len), strict=True)
            return Lengths(*(None if x is None else _like(x, n) for x, n in wholes)), "no row is padded"
        case "dense" if q_len == kv_len:
            return _like(kinds, np.tri(q_len, dtype=bool)), "the mask array is causal"
        case "dense":
            return _like(kinds, True), "the mask array hides nothing"
        case "blocks":
            (rows, columns), stride = kinds.allowed.shape[2:], max(round(kv_len / keys_seen), 1)
            allowed = _like(kinds.allowed, (np.arange(rows)[:, None] - np.arange(columns)) % stride == 0)
            return dataclasses.replace(
                kinds, allowed=allowed
            ), f"one block in {stride} is listed, evenly spread"
        case "function":
            terms = tuple(x if isinstance(x.values, np.ndarray) else _counting(x) for x in kinds.terms)
            return dataclasses.replace(kinds, terms=terms), "mask_mod reads positions, and otherwise zeros"
    raise NotImplementedError(f"the tuner has no stand-in for a mask's {part}")


def _counting(term: Term) -> Term:
    values = np.arange(term.values.shape[-1]) if term.is_position else 0
    return dataclasses.replace(term, values=_like(term.values, values))


def _with_integers(leaf: Any) -> Any:
    """A score function's values change no kernel's time. Floats get random ones in the worker."""
    is_integer_term = isinstance(leaf, Term) and not jnp.issubdtype(leaf.values.dtype, jnp.floating)
    return _counting(leaf) if is_integer_term else leaf
