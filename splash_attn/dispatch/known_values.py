"""Works out the values of a traced program's masks from the arguments that the user gave by value."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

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


class Unknown(Exception):
    """The value depends on an argument that has none, or on more than is worth computing."""


class Scope:
    """The variables of one jaxpr, each computed on demand: in a loop's first turn, and on a mesh's last
    shard, which a causal mask leaves the most keys."""

    def __init__(self, jaxpr: Any, arguments: Sequence[Thunk], mesh: Any = None) -> None:
        self.jaxpr, self._mesh = getattr(jaxpr, "jaxpr", jaxpr), mesh
        self._arguments = dict(zip(reversed(self.jaxpr.invars), reversed(arguments), strict=False))
        self._values = dict(zip(self.jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=False))
        self._makers = {var: eqn for eqn in self.jaxpr.eqns for var in eqn.outvars}

    def inner_scopes(self, eqn: Any) -> Iterator[Scope]:
        """An inner jaxpr's arguments are the equation's last operands."""
        arguments = [functools.partial(self._value, var) for var in eqn.invars]
        mesh = eqn.params["mesh"] if eqn.primitive.name == "shard_map" else self._mesh
        return (Scope(inner, arguments, mesh) for inner in _inner_jaxprs(eqn))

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
                self._values[var] = _part(self._arguments[var](), var.aval.shape)
            elif var in self._makers:
                self._compute(self._makers[var], var)
            else:
                raise Unknown
        return self._values[var]

    def _compute(self, eqn: Any, var: Any) -> None:
        name, position = eqn.primitive.name, eqn.outvars.index(var)
        if name in _MOVES_ONLY:
            self._values[var] = self._value(eqn.invars[position])
        elif name == "axis_index":
            axes = np.atleast_1d(eqn.params["axis_name"]).tolist()
            self._values[var] = np.int32(np.prod([self._mesh.shape[axis] for axis in axes]) - 1)
        elif name in _CALLS:
            inner = next(self.inner_scopes(eqn))
            self._values[var] = _exactly(inner._value(inner.jaxpr.outvars[position]), var.aval.shape)
        elif _does_model_work(eqn) or var.aval.size > _MOST_ELEMENTS:
            raise Unknown
        else:
            self._values.update(
                zip(eqn.outvars, _run(eqn, [self._value(x) for x in eqn.invars]), strict=True)
            )


def _run(eqn: Any, operands: list[Any]) -> Sequence[Any]:
    params = {name: None if name.endswith("sharding") else x for name, x in eqn.params.items()}
    try:
        results = eqn.primitive.bind(*operands, **params)
    except Exception as error:  # A collective, say, cannot run outside its mesh.
        raise Unknown from error
    return results if eqn.primitive.multiple_results else [results]


def _inner_jaxprs(eqn: Any) -> list[Any]:
    values = (x for value in eqn.params.values() for x in (value if isinstance(value, tuple) else [value]))
    return [value for value in values if isinstance(value, core.Jaxpr | core.ClosedJaxpr)]


def _does_model_work(eqn: Any) -> bool:
    """Or has an effect, such as printing."""
    inner = (each for jaxpr in _inner_jaxprs(eqn) for each in getattr(jaxpr, "jaxpr", jaxpr).eqns)
    return eqn.primitive.name in _MODEL_WORK or bool(eqn.effects) or any(map(_does_model_work, inner))


def _part(value: Any, shape: tuple[int, ...]) -> Any:
    """What an inner jaxpr sees of an operand: a scan's first slice, or the last shard."""
    if isinstance(value, jax.Array) and not jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = np.asarray(value if value.is_fully_addressable else _unknown())
    if np.ndim(value) == len(shape) + 1:
        value = value[0]
    if np.ndim(value) == len(shape) and np.shape(value) != shape:
        value = value[tuple(slice(-size, None) for size in shape)]
    return _exactly(value, shape)


def _exactly(value: Any, shape: tuple[int, ...]) -> Any:
    return value if np.shape(value) == shape else _unknown()


def _unknown() -> Any:
    raise Unknown


def given(leaf: Any) -> Thunk:
    """For an argument of the whole program."""
    return _unknown if isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer) else lambda: leaf
