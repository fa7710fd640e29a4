"""Arrays as the copy engine takes them: `[batch, seq, heads, dim]`, in whole swizzled tiles."""

from __future__ import annotations

from typing import Any

import jax
from jax.experimental import pallas as pl

from splash_attn.backends.hopper.plan import ROWS, Plan
from splash_attn.support.axes import array_module

_SWIZZLED_ROWS = 8


def pad_axis(array: Any, axis: int, multiple: int, value: float = 0) -> Any:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return array_module(array).pad(array, widths, constant_values=value) if widths[axis][1] else array


def to_kernel(array: jax.Array) -> jax.Array:
    """Lengths need not fill a block: the copy engine reads zeros past the end, and writes nothing there."""
    return pad_axis(pad_axis(array.swapaxes(1, 2), 1, _SWIZZLED_ROWS), 3, ROWS)


def from_kernel(array: jax.Array, length: int, dim: int) -> jax.Array:
    return array[:, :length, :, :dim].swapaxes(1, 2)


def tile_of(ref: Any, batch: Any, head: Any, first: Any, size: int = ROWS) -> Any:
    return ref.at[batch, pl.ds(first, size), head]


def bytes_per_head(plan: Plan, length: int) -> int:
    """Of k and v together, or of q and the output's cotangent."""
    return 2 * length * (plan.head_dim + plan.head_dim_v)
