"""A block mask as tiles of another size see it."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.masks.pattern import Pattern
from splash_attn.support.rounding import round_up

_WORD_BITS = 32


class BlockBits(NamedTuple):
    """A pair attends if `query_words[..., key // span, w, query] & key_bits[w, key]` for some `w`.

    Both are int32, and cover whole tiles. One word holds 32 blocks, so there is nearly always only one.
    """

    span: int
    """The keys of as many tiles as can share a word."""
    query_words: jax.Array
    """`[batch or 1, heads or 1, spans, words, queries]`: which of the span's blocks each query sees."""
    key_bits: np.ndarray
    """`[words, keys]`: the bit of each key's own block."""


def live_and_full(pattern: Pattern, block_q: int, block_kv: int) -> tuple[jax.Array, jax.Array]:
    """Whether any, and whether all, of the blocks that each tile touches are allowed."""
    assert pattern.blocks is not None
    live = full = pattern.blocks.allowed
    sides = zip(
        (2, 3), (pattern.q_len, pattern.kv_len), pattern.blocks.shape, (block_q, block_kv), strict=True
    )
    for axis, length, block, tile in sides:
        touched = _touched_blocks(length, block, tile)
        live = jnp.take(live, touched, axis, mode="clip").any(axis + 1)
        full = jnp.take(full, touched, axis, mode="clip").all(axis + 1)
    return live, full


def block_bits(
    pattern: Pattern, block_q: int, block_kv: int, tiles_at_hand: int | None = None
) -> BlockBits | None:
    """What a partial tile needs of `pattern.blocks`. None if every tile lies within one block.

    If a kernel fetches its key tiles `tiles_at_hand` at a time, no span straddles two fetches.
    """
    if pattern.blocks is None:
        return None
    queries, keys = pattern.blocks.shape
    touched = _touched_blocks(pattern.kv_len, keys, block_kv)
    if touched.shape[1] == 1 and _touched_blocks(pattern.q_len, queries, block_q).shape[1] == 1:
        return None
    fitting = range(1, min(_WORD_BITS // touched.shape[1], len(touched)) + 1)
    span = block_kv * max((n for n in fitting if (tiles_at_hand or n) % n == 0), default=1)
    touched = _touched_blocks(pattern.kv_len, keys, span)
    place = np.arange(touched.shape[1])
    words = np.arange(place[-1] // _WORD_BITS + 1)[:, None]
    bits = np.where(place // _WORD_BITS == words, 1 << place % _WORD_BITS, 0).astype(np.uint32).view(np.int32)
    seen = jnp.take(pattern.blocks.allowed, touched, axis=3, mode="clip")
    by_block = jnp.moveaxis(jnp.where(seen[..., None, :], bits, 0).sum(-1, dtype=jnp.int32), 2, -1)
    rows = np.arange(round_up(pattern.q_len, block_q), dtype=np.int32)
    key = np.arange(round_up(pattern.kv_len, block_kv))
    own_place = np.minimum(key // keys - touched[key // span, 0], place[-1])
    return BlockBits(span, jnp.take(by_block, rows // queries, axis=-1, mode="clip"), bits[:, own_place])


def _touched_blocks(length: int, block: int, tile: int) -> np.ndarray:
    """int32 `[tiles, most]`. A tile that touches fewer than the most repeats its last."""
    first = np.arange(0, length, tile)
    first, last = first // block, (np.minimum(first + tile, length) - 1) // block
    return np.minimum(first[:, None] + np.arange((last - first).max() + 1), last[:, None]).astype(np.int32)
