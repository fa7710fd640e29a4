"""Functions that no kernel has an instruction for, from those that it has. They are as exact as float32."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

type Apply = Callable[..., int]
"""Takes an operation's name and the numbers of its argument steps, and gives that of its own."""
type Number = Callable[[float], int]

_ERFC_ZERO = 10.5
"""From here on, `erfc` underflows."""


def expm1(do: Apply, number: Number, x: int) -> int:
    near_zero = _polynomial(do, number, [1 / math.factorial(n + 1) for n in range(8)], x)
    is_near = do("lt", do("abs", x), number(0.5))
    return do("where", is_near, do("mul", x, near_zero), do("sub", do("exp", x), number(1)))


def erf(do: Apply, number: Number, x: int) -> int:
    taylor = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6)]
    near_zero = do("mul", x, _polynomial(do, number, taylor, do("mul", x, x)))
    is_near = do("lt", do("abs", x), number(0.5))
    return do("where", is_near, near_zero, do("sub", number(1), erfc(do, number, x)))


def erfc(do: Apply, number: Number, x: int) -> int:
    """For positive x, `exp(-x * x) * t` times a polynomial in `t = 2 / (2 + x)`."""
    t = do("div", number(2), do("add", number(2), do("abs", x)))
    smooth = do("mul", t, _polynomial(do, number, _erfc_coefficients(), do("sub", t, number(0.5))))
    tail = do("mul", do("exp", do("neg", do("mul", x, x))), smooth)
    return do("where", do("lt", x, number(0)), do("sub", number(2), tail), tail)


@functools.cache
def _erfc_coefficients() -> list[float]:
    """Of the powers of `t - 0.5`."""

    def smooth(centred: float) -> float:
        x = 2 / (t := centred + 0.5) - 2
        return math.erfc(x) * math.exp(x * x) / t

    fitted = np.polynomial.Chebyshev.interpolate(np.vectorize(smooth), 9, [2 / (2 + _ERFC_ZERO) - 0.5, 0.5])
    return fitted.convert(kind=np.polynomial.Polynomial).coef.tolist()


def _polynomial(do: Apply, number: Number, coefficients: list[float], x: int) -> int:
    highest_first = map(number, reversed(coefficients))
    return functools.reduce(lambda total, term: do("add", do("mul", total, x), term), highest_first)
