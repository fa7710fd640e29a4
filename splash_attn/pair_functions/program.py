"""Elementwise arithmetic on a score and some terms, as plain data that a kernel can run."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

type Kind = Literal["float", "int", "bool"]
"""Floats are as wide as the score, and integers are int32."""


def _truncating(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: operation(*jnp.broadcast_arrays(*values))


OPERATIONS: Mapping[str, Callable[..., Any]] = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.true_divide,
    "int_div": _truncating(lax.div),
    "int_rem": _truncating(lax.rem),
    "neg": jnp.negative,
    "abs": jnp.abs,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "exp": jnp.exp,
    "log": jnp.log,
    "log1p": jnp.log1p,
    "tanh": jnp.tanh,
    "sqrt": jnp.sqrt,
    "rsqrt": lax.rsqrt,
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "and": jnp.bitwise_and,
    "or": jnp.bitwise_or,
    "xor": jnp.bitwise_xor,
    "not": jnp.bitwise_not,
    "where": jnp.where,
}
"""Each broadcasts its arguments, which are of one kind, but for `where`'s first. `where` never picks
between booleans, nor are those compared."""

ON_HOST: Mapping[str, Callable[..., Any]] = {
    name: getattr(np, operation.__name__)
    for name, operation in OPERATIONS.items()
    if hasattr(np, operation.__name__)
} | {
    "div": np.true_divide,
    "int_div": lambda x, y: np.trunc(np.true_divide(x, y)),
    "int_rem": np.fmod,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
"""The same in NumPy, for constants."""


class Step(NamedTuple):
    operation: str
    """One of `OPERATIONS`, or "score", "term" (number `value`), "constant", "to_float" (of an integer) or
    "stop_gradient"."""
    kind: Kind
    arguments: tuple[int, ...] = ()
    """Earlier steps, by number."""
    value: float | int | bool | None = None


@dataclasses.dataclass(frozen=True)
class Program:
    """Steps that give one result and, for a score function, its derivatives."""

    steps: tuple[Step, ...]
    result: int
    score_slope: int | None = None
    """The step that gives d result / d score. A mask function has none."""
    term_slopes: tuple[int | None, ...] = ()
    """The same for each term. None for an integer one."""

    def evaluator(
        self,
        score: Any,
        read_term: Callable[[int], Any],
        operations: Mapping[str, Callable[..., Any]] = OPERATIONS,
    ) -> Callable[[int], Any]:
        """A function from a step's number to its value, which computes each step once, and only on demand.

        `read_term(i)` is term `i`, in its stored dtype and any shape that broadcasts with the others.
        A step that depends on nothing gives a NumPy scalar.
        """
        dtypes = {
            "float": np.float32 if score is None else score.dtype.type,
            "int": np.int32,
            "bool": np.bool_,
        }

        @functools.cache
        def value_of(number: int) -> Any:
            operation, kind, arguments, value = self.steps[number]
            match operation:
                case "score":
                    return score
                case "constant":
                    return np.dtype(dtypes[kind]).type(value)
                case "term":
                    return read_term(value).astype(dtypes[kind])  # type: ignore[arg-type]
                case "to_float":
                    return value_of(arguments[0]).astype(dtypes[kind])
                case "stop_gradient" if operation not in operations:  # Only a second derivative sees it.
                    return value_of(arguments[0])
            return operations[operation](*map(value_of, arguments))

        return value_of

    def is_constant(self, number: int | None, value: float) -> bool:
        """A slope of 1, as a bias has, needs no multiplication."""
        step = None if number is None else self.steps[number]
        return step is not None and step.operation == "constant" and step.value == value

    def steps_behind(self, *numbers: int) -> Sequence[Step]:
        """Those that are needed to compute these, in order."""
        needed = set(numbers)
        for number in reversed(range(len(self.steps))):
            if number in needed:
                needed.update(self.steps[number].arguments)
        return [self.steps[number] for number in sorted(needed)]


@dataclasses.dataclass(frozen=True, eq=False)
class GeneralProgram:
    """A score function that is not elementwise arithmetic, and so runs only on the XLA path."""

    on_scalars: Callable[..., Any]
    """Takes the score, and one pair's value of each term."""
    obstacle: str
