"""Works out the values of a traced program's masks from the arguments that the user gave by value."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from splash_attn.dispatch.formulas import Bind, Formula, Formulas, Index, Unknown

type Thunk = Callable[[], Formula]

_MODEL_WORK = ("dot_general", "conv_general_dilated", "ragged_dot_general", "pallas_call", "splash_attention")
"""A mask that comes through these would take a run of the model."""
_CALLS = (
    "jit",
    "pjit",
    "closed_call",
    "checkpoint",
    "remat2",
    "custom_jvp_call",
    "custom_vjp_call",
    "shard_map",
)
_MOVES_ONLY = (
    "sharding_constraint",
    "reshard",
    "mesh_cast",
    "device_put",
    "pvary",
    "pcast",
    "optimization_barrier",
)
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
        self._program, self._jaxpr, self._shard = program, _open(jaxpr), shard
        self._arguments = dict(zip(reversed(self._jaxpr.invars), reversed(arguments), strict=False))
        constants = (functools.partial(program.given, x) for x in getattr(jaxpr, "consts", ()))
        self._arguments.update(zip(self._jaxpr.constvars, constants, strict=False))
        self._formulas: dict[Any, Formula] = {}

    def inner(self, eqn: Any, jaxpr: Any, turn: int = 0, shard: Shard | None = None) -> Scope:
        """That of one of `eqn`'s jaxprs, whose arguments are the equation's last operands.

        `turn` picks the slice of a `scan`'s stacked operands. What a loop carries keeps its first value.
        """
        shard = self._shard if shard is None else shard
        specs = eqn.params["in_specs"] if eqn.primitive.name == "shard_map" else [()] * len(eqn.invars)

        def argument(outer: Any, spec: Any, own: Any) -> Formula:
            whole, shape = self._formula(outer), own.aval.shape
            if len(whole.shape) == len(shape) + 1:
                return self._program.formulas.of(Index((turn,)), (_exactly(whole, shape, 1),), shape)
            if whole.shape == shape or not any(spec):
                return _exactly(whole, shape)
            cuts = (_place(axes, shard).cut(length) for axes, length in zip(spec, whole.shape, strict=False))
            return self._program.formulas.of(Index(tuple(cuts)), (whole,), shape)

        operands = zip(reversed(eqn.invars), reversed(specs), reversed(_open(jaxpr).invars), strict=False)
        return Scope(self._program, jaxpr, [functools.partial(argument, *x) for x in operands][::-1], shard)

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
            inner = self.inner(eqn, inner_jaxprs(eqn)[0])
            return _exactly(inner._formula(inner._jaxpr.outvars[position]), var.aval.shape)
        if _does_model_work(eqn) or var.aval.size > _MOST_ELEMENTS:
            raise Unknown
        params = tuple((name, None if name.endswith("sharding") else x) for name, x in eqn.params.items())
        inputs = tuple(map(self._formula, eqn.invars))
        return formulas.of(Bind(eqn.primitive, params, position), inputs, var.aval.shape)


class Program:
    """What the scopes of one traced program share."""

    def __init__(self, jaxpr: Any, arguments: Sequence[Any]) -> None:
        self.formulas = Formulas()
        self.makers = functools.cache(lambda jaxpr: {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars})
        self.scope = Scope(self, jaxpr, [functools.partial(self.given, x) for x in arguments], {})

    def given(self, value: Any) -> Formula:
        if isinstance(value, jax.ShapeDtypeStruct | jax.core.Tracer):
            raise Unknown
        return self.formulas.of_array(value)


def inner_jaxprs(eqn: Any) -> list[Any]:
    values = (x for value in eqn.params.values() for x in (value if isinstance(value, tuple) else [value]))
    return [value for value in values if isinstance(value, core.Jaxpr | core.ClosedJaxpr)]


def equations(jaxpr: Any) -> Sequence[Any]:
    return _open(jaxpr).eqns


def _does_model_work(eqn: Any) -> bool:
    """Or has an effect, such as printing."""
    inner = (each for jaxpr in inner_jaxprs(eqn) for each in equations(jaxpr))
    return eqn.primitive.name in _MODEL_WORK or bool(eqn.effects) or any(map(_does_model_work, inner))


def _place(axes: Any, shard: Shard) -> Place:
    """Along one mesh axis, or several taken as one."""
    number, size = 0, 1
    for axis in axes if isinstance(axes, tuple) else [axes]:
        own = shard.get(axis, Place(0, 1))
        number, size = number * own.size + own.number, size * own.size
    return Place(number, size)


def _exactly(formula: Formula, shape: tuple[int, ...], leading_axes: int = 0) -> Formula:
    if formula.shape[leading_axes:] != shape:
        raise Unknown
    return formula


def _open(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)
