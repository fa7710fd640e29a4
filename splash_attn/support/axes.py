"""How an operand declares its axes. Batching, sharding, the ring and the gradients' sums all read this.

Annotate a field of a NamedTuple or a registered dataclass, as in `ids: Annotated[jax.Array, PER_QUERY]`.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import typing
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

type Array = jax.Array | np.ndarray


def array_module(*arrays: object) -> Any:
    """NumPy when every array is on the host, so that a fixed mask is worked out before compiling."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


STATIC = {"static": True}
"""The metadata of a dataclass field that is compiled in, where the others are operands."""


class Axis(enum.Enum):
    BATCH = enum.auto()
    HEAD = enum.auto()
    KV_HEAD = enum.auto()
    QUERY = enum.auto()
    KEY = enum.auto()
    DISTANCE = enum.auto()
    """Holds `key - query`, from `1 - q_len` to `kv_len - 1`."""
    PAGE = enum.auto()
    SLOT = enum.auto()
    """Within a page."""


@dataclasses.dataclass(frozen=True)
class Axes:
    """What an array's leading axes run over. All but a pool of pages start with the batch and the heads.

    Along queries or keys, an axis shorter than the sequence has one entry for each equal run of tokens.
    """

    names: tuple[Axis, ...]
    broadcasts: bool = True
    """Whether a batch axis of size 1 stands for every row."""

    @property
    def holds_pairs(self) -> bool:
        return Axis.QUERY in self.names and Axis.KEY in self.names

    def position_of(self, axis: Axis, array: Any) -> int | None:
        """None if `array` is the same all along `axis`."""
        position = self.names.index(axis) if axis in self.names else None
        return position if position is not None and array.shape[position] != 1 else None


PER_HEAD = Axes((Axis.BATCH, Axis.HEAD))
PER_QUERY = Axes((*PER_HEAD.names, Axis.QUERY))
PER_KEY = Axes((*PER_HEAD.names, Axis.KEY))
PER_PAIR = Axes((*PER_QUERY.names, Axis.KEY))
PER_DISTANCE = Axes((*PER_HEAD.names, Axis.DISTANCE))
QUERY_ROWS = Axes(PER_QUERY.names, broadcasts=False)
KV_ROWS = Axes((Axis.BATCH, Axis.KV_HEAD, Axis.KEY), broadcasts=False)


def axes_of(node: Any, declared: Axes | None = None) -> list[Axes]:
    """The `Axes` of each array in a pytree, in the order of its leaves.

    A dataclass whose axes depend on its static fields gives them in an `axes` property instead: one for all
    its arrays, or a list.
    """
    if not (leaves := jax.tree.leaves(node)):
        return []
    if given := getattr(node, "axes", declared):
        return given if isinstance(given, list) else [given] * len(leaves)
    if fields := _declarations(node.__class__):
        return [axes for name, given in fields for axes in axes_of(getattr(node, name), given)]
    if isinstance(node, tuple):
        return [axes for child in node for axes in axes_of(child)]
    raise TypeError(f"An operand of type {type(node).__name__} declares no axes.")


def map_with_axes[Tree](function: Any, tree: Tree) -> Tree:
    """`jax.tree.map`, with each array's `Axes` as a second argument."""
    declared = iter(axes_of(tree))
    return jax.tree.map(lambda array: function(array, next(declared)), tree)


@functools.cache
def _declarations(cls: Any) -> list[tuple[str, Axes | None]]:
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls) if not field.metadata.get("static")]
    else:
        names = getattr(cls, "_fields", [])
    hints = typing.get_type_hints(cls, include_extras=True) if names else {}
    return [(name, next(iter(getattr(hints[name], "__metadata__", ())), None)) for name in names]
