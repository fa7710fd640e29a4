"""A mask's stored pairs, packed as bits along the keys."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.backends.gpu.fragments import ROWS, STRIP, across_columns, load_rows
from splash_attn.backends.gpu.mods.threads import Threads, offsets
from splash_attn.backends.gpu.operands import pad_axis
from splash_attn.backends.gpu.plan import Plan
from splash_attn.backends.gpu.smem import Ref
from splash_attn.masks import tiles
from splash_attn.support.axes import Array

_NARROW_TILE = 64
"""In keys. XLA transposes such short rows in tiles. Fused with that, the packing loads single bytes."""


def pack(pairs: Array, plan: Plan) -> Array:
    """Words for `allowed`, from bool `[..., queries, keys]` with whole words of keys."""
    return _oriented(_as_bits(pairs, _word_type(plan)), plan)


def pack_array(mask: jax.Array, plan: Plan) -> tuple[Array, Array]:
    """As `pack` for each tile of keys, and each tile's kind by `[batch, heads, query tile, key tile]`.

    Kernels with the same `block_kv` start with the same operations, so XLA reads the mask once for them all.
    """
    bits = _bits_per_word(plan)
    # XLA cannot fold what depends on this, yet can still fuse the packing with whatever builds the mask.
    mask &= tiles.unfolded(jnp.array(True))
    if mask.shape[-1] % 8:  # Wide loads need aligned rows, so ragged ones are copied first.
        mask = lax.optimization_barrier(pad_axis(mask, -1, bits))
    # Packing into bytes keeps the loads of neighbouring threads together.
    octets = pad_axis(_as_bits(mask, np.dtype(np.int8)), -1, plan.block_kv // 8)
    if plan.block_kv <= _NARROW_TILE:
        octets = lax.optimization_barrier(octets)
    octets = lax.optimization_barrier(tiles.split_into_tiles(octets, plan.block_kv // 8).swapaxes(-3, -2))
    words = lax.bitcast_convert_type(tiles.split_into_tiles(octets, bits // 8), _word_type(plan))
    words = pad_axis(lax.optimization_barrier(words), -2, plan.block_q)
    by_tile = tiles.split_into_tiles(words, plan.block_q, axis=-2)
    kinds = tiles.kinds_of((by_tile != 0).any((-2, -1)), (by_tile == -1).all((-2, -1)))
    return _oriented(words, plan), kinds.swapaxes(-1, -2)


def allowed(words: Ref, first_query: Any, offset: Any, plan: Plan) -> jax.Array:
    """For a warpgroup's scores, from the `words` of a tile of keys. Any that it holds start at `offset`."""
    bits = _bits_per_word(plan)
    if plan.holds_keys:  # A thread's two keys are 8 apart, and in one word.
        threads = Threads(bool(plan.interpret))
        seat, columns = threads.seat(), sorted({across for _, across in offsets(plan.width)})
        own = (seat.tile_row >> 5) * words.shape[1] + seat.column + first_query
        found = threads.gather(words.at[pl.ds(offset >> 5, ROWS // bits)], own, columns)
        key_bit = 1 << (seat.tile_row & (bits - 1))
        return threads.join(lambda down, across: found[across] & (key_bit << down), plan.width) != 0
    within_strip = plgpu.broadcasted_iota(jnp.int32, (ROWS, STRIP), 1, layout=plgpu.Layout.WGMMA)
    loaded = (load_rows(words.at[:, word], first_query) for word in range(plan.width // bits))
    shifted = [across_columns(word.astype(jnp.int32), STRIP) >> within_strip for word in loaded]
    strips = [shifted[left // bits] & (1 << left % bits) != 0 for left in range(0, plan.width, STRIP)]
    return lax.concatenate(strips, 1)


def _oriented(words: Array, plan: Plan) -> Array:
    """The streamed axis goes last, so that the words of a row of scores lie together."""
    return words.swapaxes(-1, -2) if plan.holds_keys else words


def _as_bits(pairs: Array, dtype: np.dtype) -> Array:
    bits = 8 * dtype.itemsize
    by_word = tiles.split_into_tiles(pairs, bits)
    # XLA runs this as one pass with wide loads. As a sum over an axis, it would take a byte at a time.
    return functools.reduce(operator.or_, (by_word[..., bit].astype(dtype) << bit for bit in range(bits)))


def _word_type(plan: Plan) -> np.dtype:
    return np.dtype(f"int{_bits_per_word(plan)}")


def _bits_per_word(plan: Plan) -> int:
    """So that every tile starts a word."""
    return math.gcd(plan.block_kv, 32)
