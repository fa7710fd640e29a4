"""The arrays of the passes. Each declares its axes, as `support/axes.py` describes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Container
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp

from splash_attn.core.storage import KeyStorage, Paged
from splash_attn.masks.pattern import Pattern
from splash_attn.scoring.scoring import Scoring
from splash_attn.support.axes import KV_ROWS, QUERY_ROWS, Axis, map_with_axes
from splash_attn.support.dtypes import eight_bit_name, output_dtype, widened

_ALWAYS_APPLIED = ("q_len", "kv_len", "expected_keys", "scale", "precision", "rounded_from")


def _is_set(value: Any, default: Any) -> bool:
    return value is not None if default is None else value != default


class Gradients(NamedTuple):
    """Something for each array that a backward pass differentiates, in that array's shape and dtype.

    Tangents come in this form too. Among those, q, k and v are each None for a symbolic zero.
    """

    q: Annotated[jax.Array, QUERY_ROWS]
    k: Annotated[jax.Array, KV_ROWS]
    v: Annotated[jax.Array, KV_ROWS]
    terms: tuple[jax.Array, ...] = ()
    """For those of `Scoring.terms` that are marked `needs_gradient`, in order.

    A back end may give any float dtype, and leave the sum over a broadcast batch or head axis undone.
    """


class Inputs(NamedTuple):
    """Arrays are `[batch, heads, seq, dim]`. A back end that transposes them undoes the entry point's
    own transposition, and the compiler drops the pair."""

    q: Annotated[jax.Array, QUERY_ROWS]
    k: Annotated[Any, KV_ROWS]
    """An array or, in a call that is never differentiated, `Paged`. `v` is stored in the same way."""
    v: Annotated[Any, KV_ROWS]
    pattern: Pattern
    scoring: Scoring = Scoring()

    @property
    def dtype(self) -> Any:
        """Of the output, and of each of q, k and v that is wider than 8 bits."""
        return jnp.dtype(self.scoring.rounded_from or output_dtype(self.q, self.k, self.v))

    @property
    def has_eight_bits(self) -> bool:
        """Whether any of q, k and v is 8-bit, or is to be rounded to that."""
        return self.scoring.rounded_from is not None or any(eight_bit_name(x.dtype) for x in self[:3])

    @property
    def key_storage(self) -> KeyStorage:
        return KeyStorage.PAGED if isinstance(self.k, Paged) else KeyStorage.DENSE

    @property
    def features(self) -> frozenset[str]:
        """The names of the optional fields of the pattern and the scoring that this call uses."""
        return frozenset(
            f"{part}.{field.name}"
            for part, values in (("pattern", self.pattern), ("scoring", self.scoring))
            for field in dataclasses.fields(values)
            if field.name not in _ALWAYS_APPLIED and _is_set(getattr(values, field.name), field.default)
        )

    @property
    def needs_remainder(self) -> bool:
        """Rounding the logsumexp matters where a bias can make it huge, or where the inputs are as exact."""
        return self.scoring.function is not None or self.dtype.itemsize > 2

    def with_pattern(self, **changes: Any) -> Inputs:
        return self._replace(pattern=dataclasses.replace(self.pattern, **changes))

    def with_scoring(self, **changes: Any) -> Inputs:
        return self._replace(scoring=dataclasses.replace(self.scoring, **changes))

    def with_keys(self, function: Callable[[jax.Array], jax.Array]) -> Inputs:
        """With `function` applied to dense k and v, and to what goes with them, such as their scales."""
        return map_with_axes(lambda x, axes: function(x) if Axis.KV_HEAD in axes.names else x, self)

    def marked(self, terms: Container[int]) -> Inputs:
        """With `needs_gradient` on the terms that have these numbers, and on no others."""
        marked = (dataclasses.replace(t, needs_gradient=i in terms) for i, t in enumerate(self.scoring.terms))
        return self._replace(scoring=self.scoring.with_terms(tuple(marked)))

    @property
    def differentiated(self) -> Gradients:
        """The leaves that have a gradient, be they arrays, types or shardings."""
        terms = tuple(term.values for term in self.scoring.terms if term.needs_gradient)
        return Gradients(self.q, self.k, self.v, terms)

    def with_differentiated(self, leaves: Gradients) -> Inputs:
        """The inverse of `differentiated`."""
        values = iter(leaves.terms)
        terms = (
            dataclasses.replace(t, values=next(values)) if t.needs_gradient else t for t in self.scoring.terms
        )
        return Inputs(leaves.q, leaves.k, leaves.v, self.pattern, self.scoring.with_terms(tuple(terms)))


class Outputs(NamedTuple):
    """The row statistics are `[batch, q_heads, q_len]`: float32, unless the queries are wider."""

    out: Annotated[jax.Array, QUERY_ROWS]
    logsumexp: Annotated[jax.Array, QUERY_ROWS]
    """Natural log, before dropout, the sink included. -inf for a row with no key and no sink."""
    remainder: Annotated[Any, QUERY_ROWS] = None
    """With `Inputs.needs_remainder`, what rounding `logsumexp` lost: `(row_max - logsumexp) + log(total)`.

    A weight is `exp((logit - logsumexp) - remainder)`. Under a bias of -1e9 this holds all of `log(total)`.
    It is 0 for an empty row, and a back end that returns None says that it is 0 for all.
    """
    max_logit: Annotated[Any, QUERY_ROWS] = None
    """With `Scoring.returns_max_logit`: exact, over the pairs that attend, and without the sink."""
    out_remainder: Annotated[Any, QUERY_ROWS] = None
    """What rounding `out` to 16 bits lost, in the same dtype, where a backward pass is to follow.

    That pass subtracts `delta = sum(out * d_out)` from each weight's cotangent. Where a row attends to few
    keys the two all but cancel, and the error of a rounded `out` would be most of what is left.
    """

    @property
    def unrounded_out(self) -> jax.Array:
        """At least float32."""
        out, remainder = widened((self.out, self.out_remainder))
        return out if remainder is None else out + remainder

    def rounded(self, dtype: Any, *, keep_remainder: bool) -> Outputs:
        """From a wider `out` that has no remainder."""
        if not keep_remainder or self.out.dtype == dtype:
            return self._replace(out=self.out.astype(dtype))
        # The barrier keeps XLA from skipping the cast there and back.
        out = jax.lax.optimization_barrier(self.out.astype(dtype))
        return self._replace(out=out, out_remainder=(self.out - out.astype(self.out.dtype)).astype(dtype))


class Cotangents(NamedTuple):
    """Those of the two outputs that have a derivative, or their tangents."""

    out: Annotated[jax.Array, QUERY_ROWS]
    logsumexp: Annotated[jax.Array | None, QUERY_ROWS] = None
    """None when the loss does not use it."""
