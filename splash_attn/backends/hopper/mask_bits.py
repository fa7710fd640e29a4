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

from splash_attn.backends.hopper.operands import pad_axis
from splash_attn.backends.hopper.plan import ROWS, Plan
from splash_attn.backends.hopper.smem import Ref
from splash_attn.backends.hopper.softmax import PER_ROW, STRIP, across_columns
from splash_attn.masks import tiles
from splash_attn.support.axes import Array, array_module


def pack(pairs: Array, plan: Plan) -> Array:
    """int32, from bool `[..., queries, keys]`. The streamed axis must fill its last word."""
    axis, bits = _streamed_axis(plan), _bits_per_word(plan)
    by_word = array_module(pairs).moveaxis(tiles.split_into_tiles(pairs, bits, axis), axis, 0)
    # XLA runs this as one pass with wide loads. As a sum over an axis, it would take a byte at a time.
    return functools.reduce(operator.or_, (by_word[bit].astype(np.int32) << bit for bit in range(bits)))


def pack_array(mask: jax.Array, plan: Plan) -> tuple[jax.Array, Array]:
    """Each tile's words and its kind, by `[batch, heads, query tile, key tile]`, in one pass."""
    axis, bits = _streamed_axis(plan), _bits_per_word(plan)
    mask = pad_axis(tiles.unfolded(mask), axis, bits)
    if not plan.holds_keys:  # Wide loads need rows that start a word, so ragged ones are copied first.
        mask = lax.optimization_barrier(mask)
    height, width = (
        (plan.width // bits, plan.block_kv) if plan.holds_keys else (plan.block_q, plan.width // bits)
    )
    words = pad_axis(pad_axis(pack(mask, plan), -2, height), -1, width)
    words = tiles.split_into_tiles(tiles.split_into_tiles(words, width), height, axis=-3).swapaxes(-3, -2)
    words = lax.optimization_barrier(words)
    is_live, is_full = (words != 0).any((-2, -1)), (lax.population_count(words) == bits).all((-2, -1))
    return words, tiles.kinds_of(is_live, is_full)


def allowed(tile: Ref, offset: Any, plan: Plan) -> jax.Array:
    """For a warpgroup's scores, which are the rows of a tile from `offset` on."""
    rows, bits = pl.ds(offset, ROWS), _bits_per_word(plan)
    within_strip = plgpu.broadcasted_iota(jnp.int32, (ROWS, STRIP), 1, layout=plgpu.Layout.WGMMA)

    def load(word: int) -> jax.Array:
        by_row = tile.at[word, rows] if plan.holds_keys else tile.at[rows, word]
        return across_columns(plgpu.load(by_row, layout=PER_ROW, optimized=False), STRIP) >> within_strip

    words = [load(word) for word in range(plan.width // bits)]
    strips = [words[left // bits] & (1 << left % bits) != 0 for left in range(0, plan.width, STRIP)]
    return lax.concatenate(strips, 1)


def _streamed_axis(plan: Plan) -> int:
    return -2 if plan.holds_keys else -1


def _bits_per_word(plan: Plan) -> int:
    """So that every tile starts a word."""
    return math.gcd(plan.width, 32)
