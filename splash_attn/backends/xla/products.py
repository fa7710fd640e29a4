"""A tile's matrix products."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from splash_attn.core.backend import Inputs, Settings
from splash_attn.support.dtypes import sum_dtype, widened

_PARTS = 3  # In bfloat16, which together hold a float32.
_MORE_COLUMNS = 8  # Rows stay aligned to 16 bytes.


@dataclasses.dataclass(frozen=True)
class Products:
    """Operands are rounded to the call's dtype, and sums are at least float32.

    The query heads that share a kv head are stacked, so that each product is one matrix for each kv head.
    """

    dtype: Any
    precision: jax.lax.Precision
    group: int

    @classmethod
    def of(cls, inputs: Inputs, settings: Settings) -> Products:
        dtype = inputs.q.dtype
        precision = inputs.scoring.precision if dtype.itemsize > 2 else jax.lax.Precision.DEFAULT
        group = inputs.q.shape[1] // inputs.k.shape[1]
        return cls(dtype, precision, min(group, settings.block_sizes.heads_per_step or group))

    def for_pairs(self, per_query: jax.Array, per_key: jax.Array) -> jax.Array:
        return self._unstacked(self._dot(self._stacked(per_query), per_key, 3, 3))

    def for_pairs_less(self, per_query: jax.Array, per_key: jax.Array, by_row: jax.Array) -> jax.Array:
        """`for_pairs` less a number for each query.

        A bfloat16 product subtracts it itself, in a few more columns. The difference can then be stored in 16
        bits, even where the two all but cancel. float16 would overflow.
        """
        if self.dtype != jnp.bfloat16:
            return self.for_pairs(per_query, per_key) - by_row[..., None]
        parts = []
        for _ in range(_PARTS):
            # Unlike a cast there and back, XLA never skips this.
            parts.append(jax.lax.reduce_precision(by_row, exponent_bits=8, mantissa_bits=7))
            by_row -= parts[-1]
        columns = jnp.stack(parts + [jnp.zeros_like(by_row)] * (_MORE_COLUMNS - _PARTS), axis=-1)
        per_query = jnp.concatenate([per_query, columns.astype(per_query.dtype)], axis=-1)
        per_key = jnp.pad(per_key, [(0, 0)] * 3 + [(0, _MORE_COLUMNS)], constant_values=-1)
        return widened(self.rounded(self.for_pairs(per_query, per_key)))

    def for_queries(self, per_pair: jax.Array, per_key: jax.Array) -> jax.Array:
        return self._unstacked(self._dot(self._stacked(per_pair), per_key, 3, 2))

    def for_keys(self, per_pair: jax.Array, per_query: jax.Array) -> jax.Array:
        return self._dot(self._stacked(per_pair), self._stacked(per_query), 2, 2)

    def rounded(self, per_pair: Any) -> Any:
        """The barrier has XLA store these, and not the wider arrays that they are made from."""
        return jax.lax.optimization_barrier(jax.tree.map(lambda array: array.astype(self.dtype), per_pair))

    def _dot(self, left: jax.Array, right: jax.Array, left_axis: int, right_axis: int) -> jax.Array:
        axes = ((left_axis,), (right_axis,)), ((0, 1), (0, 1))
        left, right = left.astype(self.dtype), right.astype(self.dtype)
        return jax.lax.dot_general(left, right, axes, self.precision, sum_dtype(self.dtype))

    def _stacked(self, array: jax.Array) -> jax.Array:
        batch, heads, rows, columns = array.shape
        return array.reshape(batch, heads // self.group, self.group * rows, columns)

    def _unstacked(self, array: jax.Array) -> jax.Array:
        batch, kv_heads, rows, columns = array.shape
        return array.reshape(batch, kv_heads * self.group, rows // self.group, columns)
