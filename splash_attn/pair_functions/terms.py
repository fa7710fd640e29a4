"""The arrays that a function of pairs reads, and the function together with them."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from splash_attn.pair_functions.program import GeneralProgram, Program
from splash_attn.support import axes
from splash_attn.support.axes import STATIC


class TermKind(enum.StrEnum):
    """What a term varies with. Each shape here follows `[batch or 1, q_heads or 1]`."""

    SCALAR = "scalar"
    """Nothing follows: one value for each batch row and head."""
    QUERY = "query"
    """`[q_len]`."""
    KEY = "key"
    """`[kv_len]`."""
    DISTANCE = "distance"
    """`[q_len + kv_len - 1]`, read at `key - query + q_len - 1`."""
    PAIR = "pair"
    """`[q_len, kv_len]`: a bias."""
    WHOLE = "whole"
    """Any shape. Only a `GeneralProgram` reads these."""


_AXES = {
    TermKind.SCALAR: axes.PER_HEAD,
    TermKind.QUERY: axes.PER_QUERY,
    TermKind.KEY: axes.PER_KEY,
    TermKind.DISTANCE: axes.PER_DISTANCE,
    TermKind.PAIR: axes.PER_PAIR,
    TermKind.WHOLE: axes.PER_HEAD,
}


class TermType(NamedTuple):
    """What bears on a kernel's registers and buffers."""

    kind: TermKind
    dtype: str
    varies_by_batch: bool
    varies_by_head: bool
    is_position: bool
    needs_gradient: bool


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Term:
    """Indices reach a kernel as terms too, so they stay those of the user's call however it is split.

    Values are int32, or float32 unless the score is wider. A `PAIR` term may also be a 16-bit float or int8.
    Only a `GeneralProgram` reads wider ones.
    """

    values: jax.Array
    kind: TermKind = dataclasses.field(metadata=STATIC)
    is_position: bool = dataclasses.field(default=False, metadata=STATIC)
    """Each value is the one before plus 1, so a kernel may read a tile's first and count from there."""
    needs_gradient: bool = dataclasses.field(default=False, metadata=STATIC)
    """Set for the backward pass."""

    @property
    def axes(self) -> axes.Axes:
        return dataclasses.replace(_AXES[self.kind], broadcasts=not self.needs_gradient)

    @property
    def type(self) -> TermType:
        batch, heads = self.values.shape[:2]
        dtype = jnp.dtype(self.values.dtype).name
        return TermType(self.kind, dtype, batch != 1, heads != 1, self.is_position, self.needs_gradient)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PairFunction:
    program: Program | GeneralProgram = dataclasses.field(metadata=STATIC)
    terms: tuple[Term, ...] = ()

    @property
    def kernel_program(self) -> Program:
        """The registry hands a kernel no `GeneralProgram`."""
        assert isinstance(self.program, Program)
        return self.program


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SampledFunction(PairFunction):
    """A mask function that reads no array, and so could be tried on some queries before the call runs."""

    live_keys: int = dataclasses.field(default=0, metadata=STATIC)
    """About how many keys lie in the small tiles that a query sees any of. It only guides the sizes."""


def on_pairs(kind: TermKind, values: Any, queries: int) -> Any:
    """A term's values for `queries` queries and some keys, as `[batch, heads, queries or 1, keys or 1]`."""
    match kind:
        case TermKind.SCALAR:
            return values[..., None, None]
        case TermKind.QUERY:
            return values[..., None]
        case TermKind.KEY:
            return values[..., None, :]
        case TermKind.DISTANCE:
            return toeplitz(values, queries)
    return values


def toeplitz(diagonals: jax.Array, rows: int) -> jax.Array:
    """`[..., rows, n - rows + 1]`, whose element `(i, j)` is `diagonals[..., j - i + rows - 1]`.

    Rows of `n + 1` values, read back as rows of `n`, each slip by one. So neither this nor its gradient
    needs a gather.
    """
    *leading, count = diagonals.shape
    padded = jnp.pad(diagonals, [(0, 0)] * len(leading) + [(0, 1)])
    repeated = jnp.broadcast_to(padded[..., None, :], (*leading, rows, count + 1)).reshape(*leading, -1)
    return repeated[..., : rows * count].reshape(*leading, rows, count)[..., rows - 1 :]
