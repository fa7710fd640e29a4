"""Makes a call that was found in a program ready to run, by giving values to the integers that lack them."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.inspect import codec, known_mask
from splash_attn.inspect.call import Call
from splash_attn.masks.pattern import KeyIntervals, Lengths, Pattern, SegmentIds
from splash_attn.pair_functions.terms import Term
from tuner.workload.attention import Attention

_DOCUMENT_TOKENS = 1000


def attention_of(call: Call) -> tuple[Attention, list[str]]:
    """And what had to be assumed of the mask."""
    pattern, assumed = call.inputs.pattern, []
    for name, assume in _ASSUMPTIONS.items():
        if not all(isinstance(x, np.ndarray) for x in jax.tree.leaves(getattr(pattern, name))):
            value, assumption = assume(pattern)
            pattern = dataclasses.replace(pattern, **{name: value})
            assumed.append(assumption)
    scoring = jax.tree.map(_with_integers, call.inputs.scoring, is_leaf=lambda x: isinstance(x, Term))
    inputs = call.inputs._replace(pattern=pattern, scoring=scoring)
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


def _positions(pattern: Pattern) -> tuple[np.ndarray, np.ndarray]:
    """Of the queries, taken to be the last, and of the keys."""
    return np.arange(pattern.kv_len - pattern.q_len, pattern.kv_len).clip(0), np.arange(pattern.kv_len)


def _segments(pattern: Any) -> tuple[SegmentIds, str]:
    if pattern.q_len < pattern.kv_len:  # There they most often stand for a mask of the cache's empty slots.
        return SegmentIds(*(_like(ids, 0) for ids in pattern.segments)), "segment ids hide no key"
    ids = map(_like, pattern.segments, (x // _DOCUMENT_TOKENS for x in _positions(pattern)))
    return SegmentIds(*ids), f"segment ids hold documents of {_DOCUMENT_TOKENS:,} tokens"


def _intervals(pattern: Any) -> tuple[KeyIntervals, str]:
    keys = pattern.expected_keys or pattern.kv_len
    stop = np.maximum(_positions(pattern)[0] + 1, keys)
    bounds = map(_like, pattern.intervals, (stop - keys, stop))
    return KeyIntervals(*bounds), f"key intervals hold {keys:,} keys"


def _lengths(pattern: Any) -> tuple[Lengths, str]:
    wholes = zip(pattern.lengths, (pattern.q_len, pattern.kv_len), strict=True)
    lengths = (None if kind is None else _like(kind, whole) for kind, whole in wholes)
    return Lengths(*lengths), "no row is padded"


def _dense(pattern: Any) -> tuple[np.ndarray, str]:
    if pattern.q_len == pattern.kv_len:
        return _like(pattern.dense, np.tri(pattern.q_len, dtype=bool)), "the mask array is causal"
    return _like(pattern.dense, True), "the mask array hides nothing"


def _blocks(pattern: Any) -> tuple[Any, str]:
    rows, columns = pattern.blocks.allowed.shape[2:]
    stride = max(round(pattern.kv_len / (pattern.expected_keys or pattern.kv_len)), 1)
    allowed = _like(pattern.blocks.allowed, (np.arange(rows)[:, None] - np.arange(columns)) % stride == 0)
    blocks = dataclasses.replace(pattern.blocks, allowed=allowed)
    return blocks, f"one block in {stride} is listed, evenly spread"


def _function(pattern: Any) -> tuple[Any, str]:
    terms = tuple(
        term if isinstance(term.values, np.ndarray) else _counting(term) for term in pattern.function.terms
    )
    return dataclasses.replace(pattern.function, terms=terms), "mask_mod reads positions, and otherwise zeros"


def _counting(term: Term) -> Term:
    values = np.arange(term.values.shape[-1]) if term.is_position else 0
    return dataclasses.replace(term, values=_like(term.values, values))


def _with_integers(leaf: Any) -> Any:
    """A score function's values change no kernel's time. Floats get random ones in the worker."""
    is_integer_term = isinstance(leaf, Term) and not jnp.issubdtype(leaf.values.dtype, jnp.floating)
    return _counting(leaf) if is_integer_term else leaf


_ASSUMPTIONS = {
    "segments": _segments,
    "intervals": _intervals,
    "lengths": _lengths,
    "dense": _dense,
    "blocks": _blocks,
    "function": _function,
}
"""By `Pattern`'s fields."""
