"""A mask's stored pairs, packed as bits along the streamed axis, so that a row of scores needs few loads."""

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

from splash_attn.backends.gpu.fragments import PER_ROW, ROWS, STRIP, across_columns
from splash_attn.backends.gpu.operands import pad_axis
from splash_attn.backends.gpu.plan import Plan
from splash_attn.backends.gpu.smem import Ref
from splash_attn.masks import tiles
from splash_attn.support.axes import Array, array_module


def pack(pairs: Array, plan: Plan) -> Array:
    """Words, from bool `[..., queries, keys]`. The streamed axis must fill its last word."""
    return _as_bits(pairs, _streamed_axis(plan), _word_type(plan))


def pack_array(mask: jax.Array, plan: Plan) -> tuple[jax.Array, Array]:
    """Each tile's words and its kind, by `[batch, heads, query tile, key tile]`, in one pass."""
    axis, bits = _streamed_axis(plan), _bits_per_word(plan)
    mask = pad_axis(tiles.unfolded(mask), axis, bits)
    if plan.holds_keys:
        words = _tiled(pack(mask, plan), plan.width // bits, plan.block_kv)
    else:
        # Wide loads need rows that start a word, so ragged ones are copied first. Packing into bytes
        # keeps the loads of neighbouring threads together.
        octets = _as_bits(lax.optimization_barrier(mask), axis, np.dtype(np.int8))
        octets = tiles.split_into_tiles(_tiled(octets, plan.block_q, plan.width // 8), bits // 8)
        words = lax.optimization_barrier(lax.bitcast_convert_type(octets, _word_type(plan)))
    return words, tiles.kinds_of((words != 0).any((-2, -1)), (words == -1).all((-2, -1)))


def allowed(tile: Ref, offset: Any, plan: Plan) -> jax.Array:
    """For a warpgroup's scores, which are the rows of a tile from `offset` on."""
    rows, bits = pl.ds(offset, ROWS), _bits_per_word(plan)
    within_strip = plgpu.broadcasted_iota(jnp.int32, (ROWS, STRIP), 1, layout=plgpu.Layout.WGMMA)

    def load(word: int) -> jax.Array:
        by_row = tile.at[word, rows] if plan.holds_keys else tile.at[rows, word]
        loaded = plgpu.load(by_row, layout=PER_ROW, optimized=False).astype(jnp.int32)
        return across_columns(loaded, STRIP) >> within_strip

    words = [load(word) for word in range(plan.width // bits)]
    strips = [words[left // bits] & (1 << left % bits) != 0 for left in range(0, plan.width, STRIP)]
    return lax.concatenate(strips, 1)


def _as_bits(pairs: Array, axis: int, dtype: np.dtype) -> Array:
    bits = 8 * dtype.itemsize
    by_word = array_module(pairs).moveaxis(tiles.split_into_tiles(pairs, bits, axis), axis, 0)
    # XLA runs this as one pass with wide loads. As a sum over an axis, it would take a byte at a time.
    return functools.reduce(operator.or_, (by_word[bit].astype(dtype) << bit for bit in range(bits)))


def _tiled(words: Array, height: int, width: int) -> jax.Array:
    words = pad_axis(pad_axis(words, -2, height), -1, width)
    by_tile = tiles.split_into_tiles(tiles.split_into_tiles(words, width), height, axis=-3)
    return lax.optimization_barrier(by_tile.swapaxes(-3, -2))


def _word_type(plan: Plan) -> np.dtype:
    return np.dtype(f"int{_bits_per_word(plan)}")


def _streamed_axis(plan: Plan) -> int:
    return -2 if plan.holds_keys else -1


def _bits_per_word(plan: Plan) -> int:
    """So that every tile starts a word."""
    return math.gcd(plan.width, 32)
