"""The scalar unit's operations, on unsigned 32-bit words."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn

from tuner.support.errors import ReplayError

WORD = 0xFFFFFFFF
SIGN = 0x80000000


class _Unknown:
    """A value from the vector unit, a float, or an operand given by shape alone.

    It spreads through arithmetic, and stops the replay if a decision comes to rest on it.
    """

    def _spread(self, *_: object) -> Any:
        return self

    def _refuse(self) -> NoReturn:
        raise ReplayError(
            "the kernel is steered by a value that the replay cannot compute (from the vector unit, an "
            "instruction that it does not know, or an integer operand given by shape and not by value)"
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _spread
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = _spread
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = bit_length = _spread
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _spread
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _spread
    __bool__ = __index__ = __hash__ = _refuse


UNKNOWN: Any = _Unknown()

COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}

UNARY: dict[str, Callable[[Any], Any]] = {
    "pneg": lambda a: a ^ 1,
    "sclz": lambda a: 32 - a.bit_length(),
}

BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "sadd": operator.add,
    "scalar_lea": operator.add,
    "ssub": operator.sub,
    "smul": operator.mul,
    "smulhi": lambda a, b: a * b >> 32,
    "sand": operator.and_,
    "sor": operator.or_,
    "sxor": operator.xor,
    "sshll": lambda a, b: a << min(b, 32),
    "sshrl": operator.rshift,
    "sshra": lambda a, b: (a ^ SIGN) - SIGN >> b,
    "smin.u32": min,
    "smax.u32": max,
    "smin.s32": lambda a, b: min(a ^ SIGN, b ^ SIGN) ^ SIGN,
    "smax.s32": lambda a, b: max(a ^ SIGN, b ^ SIGN) ^ SIGN,
    "por": operator.or_,
    "pand": operator.and_,
    "pnand": lambda a, b: a & b ^ 1,
}

DIVISIONS: dict[str, Callable[[Any, Any], Any]] = {"sdiv": operator.floordiv, "sdivrem": operator.mod}
