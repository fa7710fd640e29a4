"""Which tokens each sequence shard holds, and the order that gives each the same causal work."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import numpy as np

from splash_attn.support import checks


@dataclasses.dataclass(frozen=True)
class SequenceSplit:
    """A sequence is cut into equal chunks. Shard `i` holds chunk `i` and, if balanced, its mirror image."""

    shards: int
    balanced: bool

    @property
    def chunks(self) -> np.ndarray:
        """`[shards, 1 or 2]`, ascending along each row."""
        first = np.arange(self.shards)
        return np.stack([first, 2 * self.shards - 1 - first] if self.balanced else [first], axis=1)

    def chunk_length(self, length: int, name: str = "the sequence") -> int:
        count = self.chunks.size
        if length % count:
            raise ValueError(
                f"{name} has length {length}, which does not divide into {count} chunks for "
                f"{self.shards} shards. Pad it to {length + -length % count}."
            )
        return length // count


def balance_sequence[Tree](arrays: Tree, shards: int, axis: int = 1) -> Tree:
    """Reorders `axis` of each array so that its `shards` equal slices hold equal causal work.

    Slice `i` gets chunks `i` and `2 * shards - 1 - i` of `2 * shards`. Apply it to the tokens, positions,
    segment ids and labels once, and pass `balanced=True` to `context_parallel_attention`.
    """
    return _reorder(arrays, shards, axis, restore=False)


def restore_sequence[Tree](arrays: Tree, shards: int, axis: int = 1) -> Tree:
    """Undoes `balance_sequence`."""
    return _reorder(arrays, shards, axis, restore=True)


def _reorder(arrays: Any, shards: int, axis: int, *, restore: bool) -> Any:
    split = SequenceSplit(checks.integer("shards", shards, minimum=1), balanced=True)
    order = np.argsort(split.chunks.ravel()) if restore else split.chunks.ravel()

    def reorder(array: Any) -> Any:
        at = np.lib.array_utils.normalize_axis_index(checks.integer("axis", axis), np.ndim(array))
        length = split.chunk_length(array.shape[at], f"axis {axis}")
        chunks = array.reshape(*array.shape[:at], len(order), length, *array.shape[at + 1 :])
        if isinstance(chunks, jax.Array) and (sharding := jax.typeof(chunks).sharding).spec[at] is not None:
            return chunks.at[(slice(None),) * at + (order,)].get(out_sharding=sharding).reshape(array.shape)
        return chunks.take(order, axis=at).reshape(array.shape)

    return jax.tree.map(reorder, arrays)
