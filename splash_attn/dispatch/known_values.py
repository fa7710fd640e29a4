"""Works out the values of a traced program's masks from the arguments that the user gave by value."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

type Thunk = Callable[[], Any]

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
_SMALL_ARRAY = 1 << 12
_REMEMBERED_OPERATIONS = 64


class Place(NamedTuple):
    """Of one shard among several."""

    number: int
    size: int

    def cut(self, length: int) -> slice:
        own = length // self.size
        return slice(self.number * own, (self.number + 1) * own)


type Shard = Mapping[Any, Place]
"""By mesh axis."""


class Unknown(Exception):
    """The value depends on an argument that has none, or on more than is worth computing."""


class _Memory:
    """What a program's scopes share, since layer after layer and turn after turn builds the same mask."""

    def __init__(self) -> None:
        self.run = functools.lru_cache(_REMEMBERED_OPERATIONS)(_run)
        self.makers = functools.cache(lambda jaxpr: {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars})


class Scope:
    """The variables of one jaxpr, each computed on demand."""

    def __init__(
        self, jaxpr: Any, arguments: Sequence[Thunk], shard: Shard, memory: _Memory | None = None
    ) -> None:
        self.jaxpr, self._shard = getattr(jaxpr, "jaxpr", jaxpr), shard
        self._memory = memory or _Memory()
        self._arguments = dict(zip(reversed(self.jaxpr.invars), reversed(arguments), strict=False))
        self._values = dict(zip(self.jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=False))

    def inner(self, eqn: Any, jaxpr: Any, turn: int = 0, shard: Shard | None = None) -> Scope:
        """That of one of `eqn`'s jaxprs, whose arguments are the equation's last operands.

        `turn` picks the slice of a `scan`'s stacked operands. What a loop carries keeps its first value.
        """
        shard = self._shard if shard is None else shard
        specs = eqn.params["in_specs"] if eqn.primitive.name == "shard_map" else [()] * len(eqn.invars)

        def argument(outer: Any, spec: Any, own: Any) -> Any:
            value = self._value(outer)
            value = value[turn] if np.ndim(value) == own.aval.ndim + 1 else value
            return _exactly(_on_shard(value, spec, shard), own.aval.shape)

        own_vars = getattr(jaxpr, "jaxpr", jaxpr).invars
        pairs = zip(reversed(eqn.invars), reversed(specs), reversed(own_vars), strict=False)
        return Scope(jaxpr, [functools.partial(argument, *pair) for pair in pairs][::-1], shard, self._memory)

    def known(self, var: Any) -> np.ndarray | None:
        try:
            return np.asarray(self._value(var))
        except (Unknown, RecursionError):
            return None

    def _value(self, var: Any) -> Any:
        if isinstance(var, core.Literal):
            return np.asarray(var.val, getattr(var.aval, "dtype", None))
        if var not in self._values:
            if var in self._arguments:
                self._values[var] = self._arguments[var]()
            elif var in (makers := self._memory.makers(self.jaxpr)):
                self._compute(makers[var], var)
            else:
                raise Unknown
        self._values[var] = _on_host(self._values[var])
        return self._values[var]

    def _compute(self, eqn: Any, var: Any) -> None:
        name, position = eqn.primitive.name, eqn.outvars.index(var)
        if name in _MOVES_ONLY:
            self._values[var] = self._value(eqn.invars[position])
        elif name == "axis_index":
            self._values[var] = np.int32(_place(eqn.params["axis_name"], self._shard).number)
        elif name in _CALLS:
            inner = self.inner(eqn, inner_jaxprs(eqn)[0])
            self._values[var] = _exactly(inner._value(inner.jaxpr.outvars[position]), var.aval.shape)
        elif _does_model_work(eqn) or var.aval.size > _MOST_ELEMENTS:
            raise Unknown
        else:
            params = tuple((name, None if name.endswith("sharding") else x) for name, x in eqn.params.items())
            results = self._memory.run(eqn.primitive, params, Arrays(self._value(x) for x in eqn.invars))
            self._values.update(zip(eqn.outvars, results, strict=True))


class Arrays:
    """Values as a key that is quick to compare: small ones by their contents, and large ones by address."""

    def __init__(self, values: Iterable[Any]) -> None:
        self.values = tuple(values)  # Holding them keeps their addresses from being used again.
        self._key = tuple(map(self._key_of, self.values))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Arrays) and self._key == other._key

    @staticmethod
    def _key_of(value: Any) -> object:
        if not isinstance(value, np.ndarray | np.generic):
            return id(value)
        array = np.asarray(value)
        is_small = array.size <= _SMALL_ARRAY
        return array.dtype, array.shape, array.tobytes() if is_small else (array.ctypes.data, array.strides)


def _run(primitive: Any, params: tuple[tuple[str, Any], ...], operands: Arrays) -> list[Any]:
    try:
        results = primitive.bind(*operands.values, **dict(params))
    except Exception as error:  # A collective, say, cannot run outside its mesh.
        raise Unknown from error
    return list(map(_on_host, results if primitive.multiple_results else [results]))


def inner_jaxprs(eqn: Any) -> list[Any]:
    values = (x for value in eqn.params.values() for x in (value if isinstance(value, tuple) else [value]))
    return [value for value in values if isinstance(value, core.Jaxpr | core.ClosedJaxpr)]


def equations(jaxpr: Any) -> Sequence[Any]:
    return getattr(jaxpr, "jaxpr", jaxpr).eqns


def _does_model_work(eqn: Any) -> bool:
    """Or has an effect, such as printing."""
    inner = (each for jaxpr in inner_jaxprs(eqn) for each in equations(jaxpr))
    return eqn.primitive.name in _MODEL_WORK or bool(eqn.effects) or any(map(_does_model_work, inner))


def _on_host(value: Any) -> Any:
    if not isinstance(value, jax.Array) or jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return value
    return np.asarray(value if value.is_fully_addressable else _unknown())


def _place(axes: Any, shard: Shard) -> Place:
    """Along one mesh axis, or several taken as one."""
    number, size = 0, 1
    for axis in axes if isinstance(axes, tuple) else [axes]:
        own = shard.get(axis, Place(0, 1))
        number, size = number * own.size + own.number, size * own.size
    return Place(number, size)


def _on_shard(value: Any, spec: Sequence[Any], shard: Shard) -> Any:
    places = (_place(axes, shard) for axes in spec)
    cuts = tuple(place.cut(length) for place, length in zip(places, np.shape(value), strict=False))
    return value[cuts] if cuts else value


def _exactly(value: Any, shape: tuple[int, ...]) -> Any:
    return value if np.shape(value) == shape else _unknown()


def _unknown() -> Any:
    raise Unknown


def given(leaf: Any) -> Thunk:
    """For an argument of the whole program."""
    return _unknown if isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer) else lambda: leaf
