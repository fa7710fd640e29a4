"""The integer operands that steer each Pallas kernel, as they would lie in a TPU's memory."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from tuner.programs.hlo import Array
from tuner.support.errors import ReplayError


class PallasCall(NamedTuple):
    name: str
    integers: dict[int, np.ndarray]
    """By position, those that follow from the values given."""


def pallas_calls(closed: Any, args: Sequence[Any]) -> list[PallasCall]:
    """Runs on the CPU whatever part of a jaxpr does not depend on a `jax.ShapeDtypeStruct` or a kernel."""
    names: list[str] = []

    def operands_of_calls(values: list[Any]) -> list[dict[int, Any]]:
        calls: list[PallasCall] = []
        _evaluate(closed.jaxpr, [*closed.consts, *values], calls)
        names.extend(call.name for call in calls)
        return [call.integers for call in calls]

    values = [None if isinstance(arg, jax.ShapeDtypeStruct) else arg for arg in args]
    found = jax.device_get(jax.jit(operands_of_calls)(values))
    return [PallasCall(name, integers) for name, integers in zip(names, found, strict=True)]


def match(kernel: str, arrays: Sequence[Array], calls: Sequence[PallasCall]) -> dict[int, bytes]:
    """The operands of the traced call that the compiler turned into `kernel`."""

    def has_shapes(call: PallasCall) -> bool:
        return all(i < len(arrays) and x.size == arrays[i].size for i, x in call.integers.items())

    def shared_name(call: PallasCall) -> int:
        return len(call.name) if re.sub(r"\W", "_", call.name) in re.sub(r"\W", "_", kernel) else 0

    fitting = [call for call in calls if has_shapes(call)]
    longest = max(map(shared_name, fitting), default=0)
    choices = [
        {i: _in_memory(x, arrays[i]) for i, x in call.integers.items()}
        for call in fitting
        if shared_name(call) == longest
    ]
    if not choices or any(choice != choices[0] for choice in choices):
        raise ReplayError(f"{kernel} matches {len(choices)} traced Pallas calls; give each its own name")
    return choices[0]


def _evaluate(jaxpr: Any, values: Sequence[Any], calls: list[PallasCall]) -> list[Any]:
    """None stands for a value that is not known."""
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), values, strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, core.Literal) else known.get(variable)

    for equation in jaxpr.eqns:
        outputs = _apply(equation, [read(variable) for variable in equation.invars], calls)
        known.update(zip(equation.outvars, outputs, strict=False))
    return [read(variable) for variable in jaxpr.outvars]


def _apply(equation: Any, inputs: list[Any], calls: list[PallasCall]) -> Sequence[Any]:
    primitive, params = equation.primitive, equation.params
    if primitive.name == "pallas_call":
        kinds = [np.dtype(variable.aval.dtype).kind for variable in equation.invars]
        integers = {i: x for i, x in enumerate(inputs) if x is not None and kinds[i] in "iub"}
        calls.append(PallasCall(params.get("name") or "", integers))
        return ()
    if platforms := params.get("branches_platforms"):
        index = next(i for i, names in enumerate(platforms) if names is None or "tpu" in names)
        return _call(params["branches"][index], inputs[1:], calls)
    inner = next((params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in params), None)
    if primitive.name in ("while", "scan", "cond", "reduce"):
        if _holds_kernel(equation):
            raise ReplayError(f"a kernel inside XLA's {primitive.name} is not modelled")
    elif inner is not None:
        return _call(inner, inputs, calls)
    if primitive.name in ("sharding_constraint", "layout_constraint", "reshard"):
        return inputs
    if primitive.name == "platform_index" or any(x is None for x in inputs):
        return ()
    result = primitive.bind(*inputs, **primitive.get_bind_params(params))
    return result if primitive.multiple_results else [result]


def _call(inner: Any, inputs: list[Any], calls: list[PallasCall]) -> list[Any]:
    return _evaluate(getattr(inner, "jaxpr", inner), [*getattr(inner, "consts", ()), *inputs], calls)


def _holds_kernel(equation: Any) -> bool:
    return equation.primitive.name == "pallas_call" or any(
        _holds_kernel(inner) for jaxpr in core.jaxprs_in_params(equation.params) for inner in jaxpr.eqns
    )


def _in_memory(values: np.ndarray, array: Array) -> bytes:
    """Values narrower than a word share it with those in the rows below, a vector counting as rows of 128."""
    if values.dtype == bool and array.dtype != "pred":
        values = values.astype(np.int32)
    pack = max(4 // values.itemsize, 1)
    if len(array.shape) < 2:
        padded = np.pad(values.ravel(), (0, -values.size % (128 * pack)))
        return padded.reshape(-1, pack, 128).transpose(0, 2, 1).tobytes()
    rows, lanes = array.tile if len(array.tile) == 2 else (pack, 128)
    values = values.reshape(array.shape).transpose(array.minor_to_major[::-1])
    values = values.reshape(-1, *values.shape[-2:])
    values = np.pad(values, [(0, 0), (0, -values.shape[1] % rows), (0, -values.shape[2] % lanes)])
    tiles = values.reshape(len(values), -1, rows // pack, pack, values.shape[2] // lanes, lanes)
    return tiles.transpose(0, 1, 4, 2, 5, 3).tobytes()
