"""A mask that lists, for each block of queries, the blocks of keys that it sees."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from splash_attn.support import checks
from splash_attn.support.axes import STATIC

_PICTURE_SIDE = 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class BlockMask:
    """Top-k block attention, as in NSA and MoBA. Pass it as `mask`; `indices` may be traced.

    Attributes:
      indices: Ints that broadcast to `[batch, q_heads, q_blocks, k]`: the key blocks that each query block
        sees. -1 is none, and a repeat counts once.
      block_shape: (queries, keys) in a block. Multiples of 128 are fastest.

    Each of four query blocks sees the first key block and its own:

    >>> print(BlockMask(np.array([[0, -1], [0, 1], [0, 2], [0, 3]]), (128, 128)))
    BlockMask of 128 x 128 blocks, from indices of shape (4, 2)
    █···
    ██··
    █·█·
    █··█
    """

    indices: Any
    block_shape: tuple[int, int] = dataclasses.field(metadata=STATIC)

    def __post_init__(self) -> None:
        if not isinstance(self.block_shape, Sequence) or len(self.block_shape) != 2:
            raise ValueError(f"block_shape must be a pair (queries, keys), but it is {self.block_shape!r}.")
        sides = tuple(checks.integer("block_shape", side, minimum=1) for side in self.block_shape)
        object.__setattr__(self, "block_shape", sides)

    def __str__(self) -> str:
        """A picture of the first batch row and head, as far as it fits."""
        queries, keys = self.block_shape
        title = f"BlockMask of {queries} x {keys} blocks, from indices of shape {np.shape(self.indices)}"
        if isinstance(self.indices, jax.core.Tracer | jax.ShapeDtypeStruct) or np.ndim(self.indices) < 2:
            return title
        rows = np.asarray(self.indices)[(0,) * (np.ndim(self.indices) - 2)][:_PICTURE_SIDE]
        columns = range(min(int(rows.max(initial=0)) + 1, _PICTURE_SIDE))
        return "\n".join([title, *("".join("█" if key in row else "·" for key in columns) for row in rows)])
