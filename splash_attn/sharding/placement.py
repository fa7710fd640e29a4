"""How batch rows and heads are dealt out to the devices of a mesh."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from splash_attn.core.backend import Inputs
from splash_attn.masks.pattern import Pattern

type Axes = tuple[Any, ...]


def as_axes(entry: Any) -> Axes:
    """For one entry of a `PartitionSpec`."""
    return () if entry is None else tuple(entry) if isinstance(entry, tuple | list) else (entry,)


def dividing_prefix(axes: Sequence[Any], mesh: Any, size: int) -> Axes:
    """The leading mesh axes that split `size` evenly."""
    kept = tuple(axes)
    while size % math.prod(mesh.shape[axis] for axis in kept):
        kept = kept[:-1]
    return kept


@dataclasses.dataclass(frozen=True)
class Placement:
    """The mesh axes that split each dimension, most significant first."""

    batch: Axes
    kv_heads: Axes
    group: Axes
    """These split the query heads further, once the kv heads have run out."""

    @classmethod
    def of(cls, q: Any, k: Any, mesh: Any, batch: Sequence[Any], heads: Sequence[Any]) -> Placement:
        heads = dividing_prefix(heads, mesh, q.shape[1])
        kv_heads = dividing_prefix(heads, mesh, k.shape[1])
        return cls(dividing_prefix(batch, mesh, q.shape[0]), kv_heads, heads[len(kv_heads) :])

    @property
    def q_heads(self) -> Axes:
        return self.kv_heads + self.group

    @property
    def q_spec(self) -> jax.P:
        return jax.P(self.batch or None, self.q_heads or None)

    @property
    def kv_spec(self) -> jax.P:
        return jax.P(self.batch or None, self.kv_heads or None)

    def specs(self, inputs: Inputs) -> Any:
        specs = jax.tree.map(self.broadcast_spec, inputs)
        return specs._replace(q=self.q_spec, k=self.kv_spec, v=self.kv_spec)

    def broadcast_spec(self, array: Any) -> jax.P:
        """For an array that leads with `[batch or 1, q_heads or 1]`."""
        return jax.P(
            *(axes if size > 1 else None for axes, size in zip(self.q_spec, array.shape, strict=False))
        )

    def own_kv(self, q_heads: int, keys: jax.Array) -> jax.Array:
        """Of the kv heads on this device, those that its `q_heads` query heads read."""
        if not self.group or keys.shape[1] == 1:
            return keys
        group = q_heads * jax.lax.axis_size(self.group) // keys.shape[1]
        firsts = jax.lax.axis_index(self.group) * q_heads + jnp.arange(0, q_heads, math.gcd(q_heads, group))
        return jnp.take(keys, firsts // group, axis=1, mode="clip")

    def with_own_masks[T](self, function: Callable[[Pattern], T], pattern: Pattern) -> T:
        """Calls `function` with this device's heads of the fixed masks. Each distinct set is a branch."""
        if len(pattern.fixed) <= 1 or not self.q_heads:
            return function(pattern)
        count = len(pattern.fixed) // jax.lax.axis_size(self.q_heads)
        shards = [pattern.fixed[first : first + count] for first in range(0, len(pattern.fixed), count)]
        index = jax.lax.axis_index(self.q_heads)
        return switch_on(index, shards, lambda own: function(dataclasses.replace(pattern, fixed=own)))


def switch_on[Case, T](index: jax.Array, cases: Sequence[Case], function: Callable[[Case], T]) -> T:
    """`function(cases[index])`, traced once for each distinct case."""
    numbers = {case: number for number, case in enumerate(dict.fromkeys(cases))}
    if len(numbers) == 1:
        return function(cases[0])
    branch = jnp.asarray([numbers[case] for case in cases], jnp.int32)[index]
    return jax.lax.switch(branch, [functools.partial(function, case) for case in numbers])
