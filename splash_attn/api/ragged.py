"""Cuts a ragged batch's queries into chunks of one size, each of which a back end takes for a batch row."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from splash_attn.core.backend import Outputs
from splash_attn.support.rounding import tile_count

_FEWEST_ROWS, _MOST_ROWS = 32, 128
"""Of a chunk, counting each head of a GQA group. A kernel packs these into one tile, so a token that is being
decoded reads its keys once, and costs no more for the idle rows beside it."""
_LONG_CHUNKS = (128, 512)
"""The range of sizes for a batch that is mostly prefill. Each head then fills tiles by itself."""


@dataclasses.dataclass(frozen=True)
class Chunks:
    """How many there are depends only on the shapes, and is enough for any `starts`. The rest stay empty."""

    starts: jax.Array
    """int32 `[batch + 1]`."""
    tokens: int
    size: int

    @classmethod
    def of(cls, starts: jax.Array, tokens: int, group: int) -> Chunks:
        mean = tile_count(tokens, len(starts) - 1)
        if mean >= 2 * _LONG_CHUNKS[0]:
            return cls(starts, tokens, min(1 << int(math.log2(mean / 2)), _LONG_CHUNKS[1]))
        size = max(min(max(mean, _FEWEST_ROWS // group), _MOST_ROWS // group, tokens), 1)
        # A GPU packs up to 32 queries of each head, and otherwise works in blocks of 64.
        return cls(starts, tokens, size if size <= 32 else 1 << int(math.log2(size)))

    @property
    def is_long(self) -> bool:
        return self.size >= _LONG_CHUNKS[0]

    @functools.cached_property
    def rows(self) -> jax.Array:
        """The batch row of each chunk."""
        count = (self.tokens + (len(self.starts) - 1) * (self.size - 1)) // self.size
        return _stretch_of(self._first_chunks, count)

    @functools.cached_property
    def _first_chunks(self) -> jax.Array:
        """Of each batch row: where it would start if every earlier row ended in the most padding."""
        return (self.starts + jnp.arange(len(self.starts), dtype=jnp.int32) * (self.size - 1)) // self.size

    @functools.cached_property
    def _first_tokens(self) -> jax.Array:
        within_row = jnp.arange(len(self.rows), dtype=jnp.int32) - self._first_chunks[self.rows]
        return self.starts[self.rows] + within_row * self.size

    @functools.cached_property
    def remaining(self) -> jax.Array:
        """The row's queries from each chunk's first on. It is not positive for an unused chunk."""
        return self.starts[self.rows + 1] - self._first_tokens

    def cut(self, query: jax.Array) -> jax.Array:
        """`[tokens, heads, dim]` as `[chunks, heads, size, dim]`. A row's last query fills its last chunk."""
        within = jnp.minimum(jnp.arange(self.size, dtype=jnp.int32), self.remaining[:, None] - 1)
        tokens = jnp.maximum(self._first_tokens[:, None] + within, 0)
        return _rows_at(query, tokens).swapaxes(1, 2)

    def joined(self, outputs: Outputs) -> Outputs:
        """As one batch row, in which a token that belongs to no row has seen no key."""
        tokens, rows = jnp.arange(self.tokens, dtype=jnp.int32), _stretch_of(self.starts, self.tokens)
        chunks, within = jnp.divmod(
            self._first_chunks[rows] * self.size + tokens - self.starts[rows], self.size
        )
        is_used = (tokens >= self.starts[0]) & (tokens < self.starts[-1])

        def by_token(array: jax.Array, padding: float) -> jax.Array:
            found = _rows_at(array.swapaxes(1, 2), chunks, within)
            found = jnp.where(jnp.expand_dims(is_used, range(1, found.ndim)), found, padding)
            return found.swapaxes(0, 1)[None]

        return Outputs(by_token(outputs.out, 0), by_token(outputs.logsumexp, -jnp.inf))

    def by_batch_row(self, function: Any) -> Any:
        """A `score_mod` or a `mask_mod` that is called with a chunk's number, and hands on its row's."""

        def call(*arguments: Any) -> Any:
            *score, chunk, head, q, kv = arguments
            # The clip changes nothing, but tells the function's tracer the range of the batch index.
            return function(*score, jnp.clip(rows[chunk], 0, last_row), head, q, kv)

        rows, last_row = self.rows, len(self.starts) - 2
        return functools.wraps(function, updated=())(call) if callable(function) else function


def _stretch_of(starts: jax.Array, count: int) -> jax.Array:
    """For each number `n` below `count`, the `i` for which `starts[i] <= n < starts[i + 1]`, or the nearest.

    Comparing every pair takes a GPU one launch, where a binary search would take many.
    """
    return (starts[1:-1] <= jnp.arange(count, dtype=jnp.int32)[:, None]).sum(1, dtype=jnp.int32)


def _rows_at(array: jax.Array, *indices: jax.Array) -> jax.Array:
    """Keeps any explicit sharding of the axes that follow."""
    sharding = jax.typeof(array).sharding
    spec = jax.P(*[None] * indices[0].ndim, *sharding.spec[len(indices) :])
    placed = sharding.update(spec=spec) if sharding.mesh.explicit_axes else None
    return array.at[indices].get(mode="clip", out_sharding=placed)
