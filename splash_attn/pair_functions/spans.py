"""The values that a scalar can take, where that is known before the call runs.

A rewrite of a function is exact only if no integer wraps and no float rounds on the way. A span shows that.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax.numpy as jnp

_ARITHMETIC: dict[str, Any] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "max": max,
    "min": min,
}
"""These have their extremes where their arguments have."""


class Span(NamedTuple):
    """Multiples of `1 / denominator`, which is a power of two, from `low` to `high`."""

    low: int | Fraction
    high: int | Fraction
    denominator: int = 1

    @classmethod
    def of_number(cls, value: float) -> Span | None:
        return cls(x := Fraction(value), x, x.denominator) if math.isfinite(value) else None

    @classmethod
    def of_type(cls, dtype: Any) -> Span | None:
        if jnp.issubdtype(dtype, jnp.integer):
            return cls(int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max))
        return cls(0, 1) if dtype == jnp.bool_ else None

    def fits(self, dtype: Any) -> bool:
        """Whether the type holds each of these values exactly."""
        if (whole := Span.of_type(dtype)) is not None:
            return self.denominator == 1 and whole.low <= self.low and self.high <= whole.high
        if not jnp.issubdtype(dtype, jnp.floating) or jnp.dtype(dtype).itemsize == 1:
            return False
        floats = jnp.finfo(dtype)
        has_digits = max(-self.low, self.high) * self.denominator <= 2 ** (floats.nmant + 1)
        return has_digits and self.denominator <= 2**-floats.minexp


def of_operation(name: str | None, inputs: Sequence[Span], is_integer: bool) -> Span | None:
    """What it would give with no limit on range or digits."""
    first, denominators = inputs[0], [x.denominator for x in inputs]
    if name in _ARITHMETIC:
        corners = [_ARITHMETIC[name](*corner) for corner in itertools.product(*(x[:2] for x in inputs))]
        return Span(min(corners), max(corners), (math.prod if name == "mul" else max)(denominators))
    if name in ("select_n", "clamp"):
        return Span(min(x.low for x in inputs), max(x.high for x in inputs), max(denominators))
    if name == "abs":
        return Span(0, max(-first.low, first.high), first.denominator)
    if is_integer and (name == "sign" or (name in ("div", "rem") and inputs[1].low > 0)):
        return Span(min(first.low, 0), max(first.high, 0))  # None of these moves away from 0.
    return first if name in ("copy", "convert_element_type") else None
