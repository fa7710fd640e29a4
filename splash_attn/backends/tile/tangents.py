"""Forward mode: which further products the forward kernel makes, to find the output's tangent in one sweep.

With `P` the weights and `tL` the logits' tangent, it is `(P * tL) @ V + P @ tV - rowsum(P * tL) * out`. Each
operand is a list: the array, and then its tangent if it has one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from splash_attn.core.inputs import Gradients

type Factors[L, R] = list[tuple[L, R]]
"""Their products are summed."""
NO_TANGENTS: Any = Gradients(*[None] * 3)  # type: ignore[arg-type]


class Moving(NamedTuple):
    """Which operands have a tangent. One that has none costs no product."""

    q: bool = False
    k: bool = False
    v: bool = False
    terms: bool = False

    @property
    def logits(self) -> bool:
        return self.q or self.k or self.terms

    @classmethod
    def of(cls, tangents: Gradients) -> Moving:
        return cls._make(bool(jax.tree.leaves(x)) for x in tangents)


def factors[L, R](lefts: Sequence[L], rights: Sequence[R]) -> list[Factors[L, R]]:
    """Of a product and then, if either side has a tangent, of the product's."""
    tangent = [(x, rights[0]) for x in lefts[1:]] + [(lefts[0], x) for x in rights[1:]]
    return [[(lefts[0], rights[0])], *[tangent] * bool(tangent)]
