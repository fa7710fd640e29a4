"""Arrays as the operations that give them, so that equal ones are seen to be equal without computing them.

Layer after layer builds the same mask, which may take gigabytes and seconds to build once.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

_SMALL = 1 << 12
"""Elements. An array this small is computed at once, and compared by its contents."""


class Unknown(Exception):
    """The value depends on an argument that has none, or on more than is worth computing."""


class Bind(NamedTuple):
    """One result of a JAX primitive."""

    primitive: Any
    params: tuple[tuple[str, Any], ...]
    output: int

    def __call__(self, *operands: Any) -> Any:
        try:
            results = self.primitive.bind(*operands, **dict(self.params))
        except Exception as error:  # A collective, say, cannot run outside its mesh.
            raise Unknown from error
        return _on_host(results[self.output] if self.primitive.multiple_results else results)


class Index(NamedTuple):
    at: tuple[int | slice, ...]

    def __call__(self, array: Any) -> Any:
        return array[self.at]


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """Has either an `array`, or an `operation` on `inputs`."""

    shape: tuple[int, ...]
    array: Any = None
    operation: Bind | Index | None = None
    inputs: tuple[Formula, ...] = ()


class Formulas:
    """Makes each distinct one once, so that equal ones are the same object."""

    def __init__(self) -> None:
        self._made: dict[object, Formula] = {}
        self.computed_elements = 0

    def of_array(self, value: Any) -> Formula:
        array = _on_host(value)
        key: object = id(array)  # Holding the array keeps its address from being used again.
        if isinstance(array, np.ndarray):
            contents = array.tobytes() if array.size <= _SMALL else (array.ctypes.data, array.strides)
            key = array.dtype, array.shape, contents
        return self._made.setdefault(key, Formula(array.shape, array))

    def of(self, operation: Bind | Index, inputs: tuple[Formula, ...], shape: tuple[int, ...]) -> Formula:
        if (key := (operation, inputs)) not in self._made:
            is_cheap = isinstance(operation, Index) or math.prod(shape) <= _SMALL
            if is_cheap and all(each.operation is None for each in inputs):
                self._made[key] = self.of_array(operation(*(each.array for each in inputs)))
            else:
                self._made[key] = Formula(shape, None, operation, inputs)
        return self._made[key]

    def evaluate(self, formulas: Sequence[Formula]) -> list[Any]:
        """Nothing is kept from one call to the next."""
        found: dict[Formula, Any] = {}

        def value_of(formula: Formula) -> Any:
            if formula.operation is not None and formula not in found:
                found[formula] = formula.operation(*map(value_of, formula.inputs))
                self.computed_elements += math.prod(formula.shape)
            return found.get(formula, formula.array)

        try:
            return list(map(value_of, formulas))
        finally:
            found.clear()  # `value_of` refers to itself, so these would wait for the garbage collector.


def _on_host(value: Any) -> Any:
    if not isinstance(value, jax.Array):
        return np.asarray(value)
    if not value.is_fully_addressable:
        raise Unknown
    return value if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key) else np.asarray(value)
