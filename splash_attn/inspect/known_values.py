"""Works out the values of a traced program's masks from the arguments that the user gave by value."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

from splash_attn.core.options import JOINT_PRIMITIVE, LINEAR_PRIMITIVE, PASS_PRIMITIVE
from splash_attn.inspect.formulas import Bind, Formula, Formulas, Index, Recurrence, Slice, Unknown
from splash_attn.pair_functions import graph

type Thunk = Callable[[], Formula]

_MODEL_WORK = ("dot_general", "conv_general_dilated", "ragged_dot_general", "pallas_call", PASS_PRIMITIVE)
"""A mask that comes through these would take a run of the model."""
_CALLS = (*graph.PLAIN_CALLS, *graph.CUSTOM_CALLS, "shard_map", JOINT_PRIMITIVE, LINEAR_PRIMITIVE)
_LOOPS = ("scan", "while")
_MOVES_ONLY = (*graph.COPIES, "device_put")
_MOST_ELEMENTS = 1 << 28


class Place(NamedTuple):
    """Of one shard among several."""

    number: int
    size: int

    def cut(self, length: int) -> slice:
        own = length // self.size
        return slice(self.number * own, (self.number + 1) * own)


type Shard = Mapping[Any, Place]
"""By mesh axis."""


class Scope:
    """The variables of one jaxpr, each as a `Formula` that is made on demand."""

    def __init__(self, program: Program, jaxpr: Any, arguments: Sequence[Thunk], shard: Shard) -> None:
        self._program, self._jaxpr, self._shard = program, jaxpr, shard
        self._arguments = dict(zip(reversed(self._jaxpr.invars), reversed(arguments), strict=False))
        constants = (functools.partial(program.formulas.of_array, x) for x in jaxpr.consts)
        self._arguments.update(zip(self._jaxpr.constvars, constants, strict=False))
        self._formulas: dict[Any, Formula] = {}
        self._inner: dict[object, Scope] = {}
        self._loops: dict[int, _Loop] = {}

    def turns(self, eqn: Any, jaxpr: Any) -> int | None:
        """How often `eqn` runs one of its jaxprs. None if that depends on what is unknown."""
        try:
            if eqn.primitive.name in _LOOPS:
                return self._loop(eqn).turns
            if eqn.primitive.name != "cond":
                return 1
            (index,) = self._program.formulas.evaluate([self._formula(eqn.invars[0])])
        except (Unknown, RecursionError):
            return None
        return int(eqn.params["branches"][np.clip(index, 0, len(eqn.params["branches"]) - 1)] is jaxpr)

    def inner(self, eqn: Any, jaxpr: Any, turn: int | None = 0, shard: Shard | None = None) -> Scope:
        """That of one of `eqn`'s jaxprs. `turn` is of a loop, and None leaves what changes in it unknown."""
        shard = shard if shard is not None and eqn.primitive.name == "shard_map" else self._shard
        if (key := (id(eqn), id(jaxpr), turn, *shard.items())) in self._inner:
            return self._inner[key]
        if eqn.primitive.name in _LOOPS:
            return self._inner.setdefault(key, self._loop(eqn).at(jaxpr, turn))
        specs = eqn.params["in_specs"] if eqn.primitive.name == "shard_map" else [()] * len(eqn.invars)

        def argument(outer: Any, spec: Any, own: Any) -> Formula:
            whole, shape = self._formula(outer), own.aval.shape
            if whole.shape == shape or not any(spec):
                return _exactly(whole, shape)
            cuts = (_place(axes, shard).cut(length) for axes, length in zip(spec, whole.shape, strict=False))
            return self._program.formulas.of(Index(tuple(cuts)), (whole,), shape)

        # The jaxpr's arguments are the equation's last operands.
        operands = zip(reversed(eqn.invars), reversed(specs), reversed(jaxpr.invars), strict=False)
        arguments = [functools.partial(argument, *x) for x in operands][::-1]
        return self._inner.setdefault(key, Scope(self._program, jaxpr, arguments, shard))

    def _loop(self, eqn: Any) -> _Loop:
        if id(eqn) not in self._loops:
            self._loops[id(eqn)] = _Loop(self, eqn)
        return self._loops[id(eqn)]

    def known(self, var: Any) -> Formula | None:
        try:
            return self._formula(var)
        except (Unknown, RecursionError):
            return None

    def _formula(self, var: Any) -> Formula:
        if isinstance(var, core.Literal):
            return self._program.formulas.of_array(np.asarray(var.val, getattr(var.aval, "dtype", None)))
        if var not in self._formulas:
            self._formulas[var] = self._arguments[var]() if var in self._arguments else self._result(var)
        return self._formulas[var]

    def _result(self, var: Any) -> Formula:
        if (eqn := self._program.makers(self._jaxpr).get(var)) is None:
            raise Unknown
        name, position, formulas = eqn.primitive.name, eqn.outvars.index(var), self._program.formulas
        if name in _MOVES_ONLY:
            return self._formula(eqn.invars[position])
        if name == "axis_index":
            return formulas.of_array(np.int32(_place(eqn.params["axis_name"], self._shard).number))
        if name in _CALLS:
            inner = self.inner(eqn, next(core.jaxprs_in_params(eqn.params)))
            return _exactly(inner._formula(inner._jaxpr.outvars[position]), var.aval.shape)
        if name in _LOOPS and position < self._loop(eqn).carries:
            return self._loop(eqn).carried(position, self._loop(eqn).turns)
        if _does_model_work(eqn) or var.aval.size > _MOST_ELEMENTS:
            raise Unknown
        params = tuple((name, None if name.endswith("sharding") else x) for name, x in eqn.params.items())
        inputs = tuple(map(self._formula, eqn.invars))
        return formulas.of(Bind(eqn.primitive, params, position), inputs, var.aval.shape)


class _Loop:
    """A `scan` or a `while_loop`. Its jaxprs take constants, then what it carries, then a `scan`'s slices."""

    def __init__(self, outer: Scope, eqn: Any) -> None:
        self._outer, self._eqn, self._formulas = outer, eqn, outer._program.formulas
        self._is_scan = eqn.primitive.name == "scan"
        self._body = body = eqn.params["jaxpr" if self._is_scan else "body_jaxpr"]
        self.carries = sum(
            a.aval.shape == b.aval.shape for a, b in zip(eqn.outvars, body.outvars, strict=True)
        )
        pairs = zip(reversed(eqn.invars), reversed(body.invars), strict=False)
        end = len(eqn.invars) - sum(a.aval.shape != b.aval.shape for a, b in pairs)
        start = end - self.carries
        self._constants, self._first = eqn.invars[:start], eqn.invars[start:end]
        self._stacks = eqn.invars[end:]
        self._recurrence = functools.cache(self._compile)

    @functools.cached_property
    def turns(self) -> int | None:
        if self._is_scan:
            return self._eqn.params["length"]
        try:
            return int(self._run(None, math.inf)[0])
        except (Unknown, RecursionError):
            return None

    def at(self, jaxpr: Any, turn: int | None) -> Scope:
        number = Formula(()) if turn is None else self._formulas.of_array(np.int32(turn))
        return self._scope(jaxpr, number, lambda carry: self.carried(carry, turn))

    def carried(self, carry: int, turn: int | None) -> Formula:
        if turn is None:
            raise Unknown
        if turn == 0:
            return self._outer._formula(self._first[carry])
        return self._formulas.of_array(self._run(carry, turn)[1])

    def _run(self, carry: int | None, turns: float) -> list[Any]:
        if (recurrence := self._recurrence(carry)) is None:
            raise Unknown
        return recurrence.after(turns)

    def _compile(self, wanted: int | None) -> Recurrence | None:
        """For one carry, which then comes first, or for a `while_loop`'s condition."""
        turn, variables = Formula(()), dict[int, Formula]()

        def variable_for(carry: int) -> Formula:
            return variables.setdefault(carry, Formula(self._first[carry].aval.shape))

        body, condition = self._scope(self._body, turn, variable_for), None
        carries: dict[Formula, tuple[Formula, Formula]] = {}
        try:
            if wanted is None:
                scope = self._scope(self._eqn.params["cond_jaxpr"], turn, variable_for)
                condition = _exactly(scope._formula(scope._jaxpr.outvars[0]), ())
            else:
                variable_for(wanted)
            while len(carries) < len(variables):  # A carry's next value may read further carries.
                carry, own = list(variables.items())[len(carries)]
                carries[own] = self.carried(carry, 0), body._formula(body._jaxpr.outvars[carry])
            return Recurrence(self._formulas, turn, carries, condition)
        except (Unknown, RecursionError):
            return None

    def _scope(self, jaxpr: Any, turn: Formula, carried: Callable[[int], Formula]) -> Scope:
        outer, split = self._outer, self._eqn.params.get("cond_nconsts", 0)

        def sliced(stack: Any) -> Formula:
            whole, reverse = outer._formula(stack), self._eqn.params["reverse"]
            if turn.array is None:
                return self._formulas.of(Slice(reverse), (whole, turn), whole.shape[1:])
            row = ~int(turn.array) if reverse else int(turn.array)
            return self._formulas.of(Index((row,)), (whole,), whole.shape[1:])

        constants = self._constants[split:] if jaxpr is self._body else self._constants[:split]
        arguments = [
            *(functools.partial(outer._formula, var) for var in constants),
            *(functools.partial(carried, carry) for carry in range(self.carries)),
            *(functools.partial(sliced, stack) for stack in self._stacks),
        ]
        return Scope(outer._program, jaxpr, arguments, outer._shard)


class Program:
    """What the scopes of one traced program share."""

    def __init__(self, jaxpr: Any, arguments: Sequence[Any]) -> None:
        self.formulas = Formulas()
        self.makers = functools.cache(lambda jaxpr: {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars})
        self.scope = Scope(self, jaxpr, [functools.partial(self.formulas.of_array, x) for x in arguments], {})


def _does_model_work(eqn: Any) -> bool:
    """Or has an effect, such as printing."""
    inner = (each for jaxpr in core.jaxprs_in_params(eqn.params) for each in jaxpr.eqns)
    return eqn.primitive.name in _MODEL_WORK or bool(eqn.effects) or any(map(_does_model_work, inner))


def _place(axes: Any, shard: Shard) -> Place:
    """Along one mesh axis, or several taken as one."""
    number, size = 0, 1
    for axis in axes if isinstance(axes, tuple) else [axes]:
        own = shard.get(axis, Place(0, 1))
        number, size = number * own.size + own.number, size * own.size
    return Place(number, size)


def _exactly(formula: Formula, shape: tuple[int, ...]) -> Formula:
    if formula.shape != shape:
        raise Unknown
    return formula
