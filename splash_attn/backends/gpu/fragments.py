"""Tiles in a warpgroup's registers: 64 rows, of which each of its four warps has 16.

`mma.sync` and WGMMA lay their results out alike, so whatever works on scores serves every architecture.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

ROWS = 64
WARP_ROWS = 16
STRIP = 8
"""The columns in which each thread has one pair of values a row."""
DEPTH = 16
"""What one instruction contracts."""
WIDEST = 256
"""The columns of float32 that a warpgroup's registers can hold beside a tile of scores."""
PER_ROW = plgpu.Layout.WGMMA.reduce(1)
PER_COLUMN = plgpu.Layout.WGMMA.reduce(0)

type Parts = tuple[jax.Array, ...]
"""16-bit tiles that sum to a wider one."""


def per_row(value: float) -> jax.Array:
    return plgpu.layout_cast(jnp.full(ROWS, value, jnp.float32), PER_ROW)


def zeros(width: int) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((ROWS, width), jnp.float32), plgpu.Layout.WGMMA)


def in_parts(value: jax.Array, dtype: Any, parts: int) -> Parts:
    """Each part is what the earlier ones leave over, rounded."""
    found = [value.astype(dtype)]
    for _ in range(parts - 1):
        value -= found[-1].astype(value.dtype)
        found.append(value.astype(dtype))
    return tuple(found)


def across_columns(values: jax.Array, width: int) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(values, (ROWS, width), [0]), plgpu.Layout.WGMMA)


def across_rows(values: jax.Array) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(values, (ROWS, *values.shape), [1]), plgpu.Layout.WGMMA)


def load_rows(vector: Any, first: Any) -> jax.Array:
    """One value for each row: those of `vector` from `first` on."""
    return plgpu.load(vector.at[pl.ds(first, ROWS)], layout=PER_ROW, optimized=False)


def load_across(vector: Any, first: Any, axis: int, width: int) -> jax.Array:
    """A tile whose rows (`axis` 0) or columns hold the values of `vector` from `first` on."""
    if axis == 0:
        return across_columns(load_rows(vector, first), width)
    return across_rows(plgpu.load(vector.at[pl.ds(first, width)], layout=PER_COLUMN, optimized=False))


def fold(combine: Callable[[jax.Array, jax.Array], jax.Array], tile: jax.Array) -> jax.Array:
    """Reduces to one strip, which needs no exchange between threads."""
    strips = [lax.slice(tile, (0, left), (ROWS, left + STRIP)) for left in range(0, tile.shape[1], STRIP)]
    return functools.reduce(combine, strips)


def diagonal(tile: jax.Array, top: int) -> jax.Array:
    """Each row's value on the diagonal that starts at row `top`, or 0 where that misses it."""
    rows, columns = (
        plgpu.broadcasted_iota(jnp.int32, (ROWS, STRIP), axis, layout=plgpu.Layout.WGMMA) for axis in (0, 1)
    )
    distance = lax.optimization_barrier(rows - columns)
    chosen = lax.concatenate([distance == top + left for left in range(0, tile.shape[1], STRIP)], 1)
    return fold(lax.add, jnp.where(chosen, tile, 0.0)).sum(axis=1)
