"""Arrays as the operations that give them, so that equal ones are seen to be equal without computing them.

Layer after layer builds the same mask, which may take gigabytes and seconds to build once.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

_SMALL = 1 << 12
"""Elements. An array this small is computed at once, and compared by its contents."""
_MOST_TURNS = 1 << 20
_MOST_CARRIED = 1 << 22
_MOST_IN_A_LOOP = 1 << 33
"""Elements computed, over all its turns."""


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


class Slice(NamedTuple):
    """What a `scan` takes from a stack, at a turn that is traced."""

    reverse: bool

    def __call__(self, stack: Any, turn: Any) -> Any:
        return jax.lax.dynamic_index_in_dim(stack, ~turn if self.reverse else turn, keepdims=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """An `array`, or an `operation` on `inputs`. With neither, a variable that a `Recurrence` sets."""

    shape: tuple[int, ...]
    array: Any = None
    operation: Bind | Index | Slice | None = None
    inputs: tuple[Formula, ...] = ()


class Formulas:
    """Makes each distinct one once, so that equal ones are the same object."""

    def __init__(self) -> None:
        self._made: dict[object, Formula] = {}
        self.computed_elements = 0

    def of_array(self, value: Any) -> Formula:
        if isinstance(value, jax.ShapeDtypeStruct | jax.core.Tracer):
            raise Unknown
        array = _on_host(value)
        key: object = id(array)  # Holding the array keeps its address from being used again.
        if isinstance(array, np.ndarray):
            contents = array.tobytes() if array.size <= _SMALL else (array.ctypes.data, array.strides)
            key = array.dtype, array.shape, contents
        return self._made.setdefault(key, Formula(array.shape, array))

    def of(
        self, operation: Bind | Index | Slice, inputs: tuple[Formula, ...], shape: tuple[int, ...]
    ) -> Formula:
        if (key := (operation, inputs)) not in self._made:
            is_cheap = isinstance(operation, Index) or math.prod(shape) <= _SMALL
            if is_cheap and all(each.array is not None for each in inputs):
                self._made[key] = self.of_array(operation(*(each.array for each in inputs)))
            else:
                self._made[key] = Formula(shape, None, operation, inputs)
        return self._made[key]

    def evaluate(
        self, formulas: Sequence[Formula], variables: Mapping[Formula, Any] | None = None
    ) -> list[Any]:
        """Nothing is kept from one call to the next."""
        found = dict(variables or {})

        def value_of(formula: Formula) -> Any:
            if formula.array is None and formula not in found:
                if formula.operation is None:
                    raise Unknown
                found[formula] = formula.operation(*map(value_of, formula.inputs))
                self.computed_elements += math.prod(formula.shape)
            return found.get(formula, formula.array)

        try:
            return list(map(value_of, formulas))
        finally:
            found.clear()  # `value_of` refers to itself, so these would wait for the garbage collector.


class Recurrence:
    """The few values of a loop that a mask or the loop's condition needs, compiled as a loop of their own."""

    def __init__(
        self,
        formulas: Formulas,
        turn: Formula,
        carries: Mapping[Formula, tuple[Formula, Formula]],
        condition: Formula | None,
    ) -> None:
        """`carries` gives each variable its first value, and its next one."""
        if sum(math.prod(each.shape) for each in carries) > _MOST_CARRIED:
            raise Unknown

        def evaluated(wanted: Sequence[Formula], state: Any) -> list[Any]:
            return formulas.evaluate(wanted, dict(zip((turn, *carries), state, strict=True)))

        def step(state: Any) -> Any:
            return [state[0] + 1, *evaluated([following for _, following in carries.values()], state)]

        def run(state: Any, stop: Any) -> Any:
            def goes_on(state: Any) -> Any:
                return (state[0] < stop) & (True if condition is None else evaluated([condition], state)[0])

            return jax.lax.while_loop(goes_on, step, state)

        self._first = self._latest = [np.int32(0), *formulas.evaluate([x for x, _ in carries.values()])]
        before = formulas.computed_elements
        self._run = jax.jit(run).lower(self._first, np.int32(0)).compile()
        self._most_turns = min(_MOST_TURNS, _MOST_IN_A_LOOP // (formulas.computed_elements - before + 1))

    def after(self, turns: float) -> list[Any]:
        """How many turns were made, which is fewer if the condition fails, and then the values."""
        start = self._latest if self._latest[0] <= turns else self._first
        self._latest = self._run(start, np.int32(min(turns, self._most_turns)))
        if self._latest[0] == self._most_turns < turns:
            raise Unknown
        return self._latest


def _on_host(value: Any) -> Any:
    if isinstance(value, jax.core.Tracer):  # A `Recurrence` is being compiled.
        return value
    if not isinstance(value, jax.Array):
        return np.asarray(value)
    if not value.is_fully_addressable:
        raise Unknown
    return value if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key) else np.asarray(value)
