"""Dropout by a hash of the key and a pair's indices, so that no draw is stored or depends on the tiling."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.pair_functions.terms import Term, TermKind
from splash_attn.support.axes import STATIC


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dropout:
    """Each query row and each key has a well-mixed odd seed, and a pair's draw is their product.

    That is multiply-shift hashing: the product's high bits are uniform, and pairwise all but independent.
    It costs a kernel one multiply and one compare.
    """

    rate: float = dataclasses.field(metadata=STATIC)
    query_seeds: Term
    key_seeds: Term

    @classmethod
    def of(cls, rate: float, rng: jax.Array, batch: Any, heads: Any, queries: Any, keys: Any) -> Dropout:
        """The indices are those of the user's call, and broadcast to `[batch, heads, length]`."""
        *for_rows, for_keys, again = jax.random.bits(rng, (5,), jnp.uint32)
        rows = jnp.zeros((), jnp.uint32)
        for word, index in zip(for_rows, (batch, heads, queries), strict=True):
            rows = _mix(rows + _mix(index.astype(jnp.uint32) ^ word))
        columns = _mix(_mix(keys.astype(jnp.uint32) ^ for_keys) + again)
        return cls(rate, Term(_odd(rows), TermKind.QUERY), Term(_odd(columns), TermKind.KEY))

    @property
    def gain(self) -> float:
        """What the kept weights are multiplied by."""
        return 1 / (1 - self.rate)

    def keeps(self, query_seeds: jax.Array, key_seeds: jax.Array) -> jax.Array:
        return query_seeds * key_seeds >= np.int32(int(self.rate * 2**32) - 2**31)


def _mix(word: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: a bijection in which each input bit flips half of the output's."""
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        word = (word ^ (word >> shift)) * np.uint32(multiplier)
    return word ^ (word >> 16)


def _odd(words: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(words | 1, jnp.int32)
