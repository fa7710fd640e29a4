"""Finds a tile of keys or values in a paged cache."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from splash_attn.backends.gpu.mask_tables import Steps
from splash_attn.backends.gpu.operands import Corner, Operand
from splash_attn.backends.gpu.tile_scheduler import divide
from splash_attn.core.backend import Paged


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PagedOperand:
    """In place of an `Operand`."""

    paged: Paged

    @property
    def shape(self) -> tuple[int, int, int, int]:
        batch, heads, length, dim = self.paged.shape
        return batch, length, heads, dim

    def start(self, steps: Steps) -> Any:
        """The row's first key that is sure not to be NaN, or None for key 0."""
        return None if self.paged.start is None else jnp.maximum(self.paged.start[steps.batch, 0], 0)

    def pieces(self, steps: Steps, head: jax.Array, first: jax.Array, height: int) -> list[Corner]:
        """A tile is part of one page, or several whole ones. A page in use stands in for any that is not."""
        paged, size, start = self.paged, self.paged.page_size, self.start(steps)
        (page, slot), head = divide(first, size), paged.interleaved[0] + head * paged.interleaved[1]
        last, _ = divide(jnp.clip(steps.lengths.kv, 1, self.shape[1]) - 1, size)
        pool = Operand((paged.pool,), paged.heads_first)

        def corner(entry: jax.Array) -> Corner:
            entry = jnp.minimum(entry if start is None else jnp.maximum(entry, divide(start, size)[0]), last)
            number = jnp.clip(paged.table[steps.batch, 0, entry], 0, paged.page_count - 1)
            return pool.at(head, number, slot) if paged.heads_first else pool.at(number, head, slot)

        return [corner(page + n) for n in range(max(height // size, 1))]


type Keys = Operand | PagedOperand
"""Or values."""
