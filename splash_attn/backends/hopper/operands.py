"""Arrays in global memory, as TMA (the Tensor Memory Accelerator, which copies tiles) addresses them."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from splash_attn.backends.hopper.plan import DIM_MULTIPLE, Plan
from splash_attn.backends.hopper.smem import Ref
from splash_attn.masks.pattern import array_module


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """Arrays outside a kernel and refs inside, `[batch, seq, heads, dim]`, that sum to q, say."""

    terms: tuple[Ref, ...]
    heads_first: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether they are `[batch, heads, seq, dim]` instead."""

    @classmethod
    def of(cls, array: jax.Array, plan: Plan, *, heads_first: bool = False) -> Operand:
        """From a back end's `[batch, heads, seq, dim]`."""
        rest, terms = pad_axis(array if heads_first else array.swapaxes(1, 2), 3, DIM_MULTIPLE), []
        for _ in range(plan.terms - 1):
            terms.append(lax.reduce_precision(rest, 8, 7))  # XLA would skip a cast there and back.
            rest -= terms[-1]
        return cls(tuple(term.astype(plan.dtype) for term in (*terms, rest)), heads_first)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Always batch, seq, heads and dim."""
        batch, second, third, dim = self.terms[0].shape
        return (batch, third, second, dim) if self.heads_first else (batch, second, third, dim)

    def at(self, batch: Any, head: Any, first: Any, left: Any = 0) -> Corner:
        return Corner(self, batch, head, first, left)


class Corner(NamedTuple):
    """Where a tile starts. It may run past the operand's ends: TMA reads zeros there, and writes nothing."""

    operand: Operand
    batch: Any
    head: Any
    first: Any
    left: Any

    def window(self, term: int, left: int, shape: tuple[int, ...]) -> Ref:
        # Traced, since Pallas refuses a constant slice that runs past the end.
        rows, columns = pl.ds(self.first, shape[0]), pl.ds(jnp.add(self.left, left), shape[1])
        middle = (self.head, rows) if self.operand.heads_first else (rows, self.head)
        return self.operand.terms[term].at[self.batch, *middle, columns]


def pad_axis(array: Any, axis: int, multiple: int, value: float = 0) -> Any:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return array_module(array).pad(array, widths, constant_values=value) if widths[axis][1] else array


def bytes_per_head(plan: Plan, length: int) -> int:
    """Of k and v together, or of q and the output's cotangent."""
    return 2 * plan.terms * length * (plan.head_dim + plan.head_dim_v)
