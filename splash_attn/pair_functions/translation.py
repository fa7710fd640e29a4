"""Rewrites a graph of scalar JAX operations in the few that a `Program` has."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from splash_attn.pair_functions import graph, series
from splash_attn.pair_functions.graph import Node
from splash_attn.pair_functions.program import OPERATIONS, ROUNDINGS, Kind, Step, folded

_RENAMED = {"add_any": "add"}
_SELECTING = ("max", "min", "clamp", "select_n", "neg", "abs", "sign", "stop_gradient", *graph.COPIES)
"""These round no float."""


class NotElementwise(Exception):
    """Its argument names the operation."""


def kind_of(dtype: Any) -> Kind:
    if dtype == np.bool_:
        return "bool"
    for kind, family in (("int", jnp.integer), ("float", jnp.floating)):
        if jnp.issubdtype(dtype, family):
            return kind  # type: ignore[return-value]
    raise NotElementwise(f"{dtype} values")


def is_held(node: Node, float_dtype: Any) -> bool:
    """Whether a `Program` whose floats are of this dtype can hold the node's values."""
    dtype = node.aval.dtype
    if jnp.issubdtype(dtype, jnp.floating):
        return dtype in (float_dtype, *ROUNDINGS.values())
    return dtype == jnp.int32 or bool(node.limits and node.limits.fits(jnp.int32))


class Translator:
    """Steps are numbered as they are made. Equal ones are made once, and constants are folded."""

    def __init__(self, float_dtype: Any) -> None:
        self._dtypes = {"float": float_dtype, "int": np.int32, "bool": np.bool_}
        self._numbers: dict[Step, int] = {}
        self.steps: list[Step] = []

    def add(self, step: Step) -> int:
        if step not in self._numbers:
            self._numbers[step] = len(self.steps)
            self.steps.append(step)
        return self._numbers[step]

    def constant(self, kind: Kind, value: Any) -> int:
        return self.add(Step("constant", kind, value=np.asarray(value).astype(self._dtypes[kind]).item()))

    def term(self, number: int, dtype: Any) -> int:
        """Booleans are stored as integers."""
        if (kind := kind_of(dtype)) != "bool":
            return self.add(Step("term", kind, value=number))
        return self.apply("ne", self.add(Step("term", "int", value=number)), self.constant("int", 0))

    def translate(self, node: Node, known: dict[Node, int]) -> int:
        """`known` has the steps of the graph's inputs, and gains those of the rest."""
        if node not in known:
            if node.constant is not None:
                known[node] = self.constant(kind_of(node.aval.dtype), node.constant)
            elif (body := graph.body_of(node)) is not None:
                known[node] = self.translate(body, known)
            else:
                check_elementwise(node, self._dtypes["float"])
                known[node] = self.equation(node, *(self.translate(x, known) for x in node.inputs))
        return known[node]

    def equation(self, node: Node, *arguments: int) -> int:
        name, kind = str(node.operation), kind_of(node.aval.dtype)
        number = functools.partial(self.constant, kind)
        is_narrow = kind == "float" and node.aval.dtype != self._dtypes["float"] and name not in _SELECTING

        def rounded(step: int) -> int:
            return self.apply(f"to_{node.aval.dtype}", step) if is_narrow else step

        if name == "stop_gradient" and kind == "float" and self.steps[arguments[0]].operation != "constant":
            return self.add(Step(name, kind, arguments))
        if name in (*graph.COPIES, "stop_gradient"):
            return arguments[node.output]
        if name == "convert_element_type":
            return rounded(self._convert(node, arguments[0]))
        if name == "integer_pow":
            return _power(lambda *x: rounded(self.apply(*x)), number, arguments[0], node.equation.params["y"])
        if name in ("div", "rem") and kind == "int":
            divisor = node.inputs[1].limits
            if divisor and divisor.low > 0:
                return self.apply(f"int_{name}", *arguments)
            return _any_division(self.apply, number, name, *arguments)
        if name in _COMPOSED:
            return rounded(_COMPOSED[name](self.apply, number, *arguments))
        return rounded(self.apply(_RENAMED.get(name, name), *arguments))

    def apply(self, operation: str, *arguments: int) -> int:
        steps = [self.steps[number] for number in arguments]
        values = [step.value if step.operation == "constant" else None for step in steps]
        kind: Kind = "bool" if operation in graph.COMPARISONS else steps[-1].kind
        kind = "float" if operation in ROUNDINGS else kind
        if steps[-1].kind == "bool" and operation in _ON_BOOLEANS:
            return _ON_BOOLEANS[operation](self.apply, *arguments)
        if operation == "where" and values[0] is not None:
            return arguments[1 if values[0] else 2]
        if None not in values:
            arrays = [np.asarray(step.value, self._dtypes[step.kind]) for step in steps]
            if (value := folded(operation, arrays, ROUNDINGS.get(operation, self._dtypes[kind]))) is not None:
                return self.constant(kind, value)
        for position, neutral in _NEUTRAL.get((operation, kind), ()):
            if steps[position] == Step("constant", kind, value=neutral):
                return arguments[1 - position]
        return self.add(Step(operation, kind, arguments))

    def _convert(self, node: Node, argument: int) -> int:
        step, kind = self.steps[argument], kind_of(node.aval.dtype)
        if step.kind == kind:
            return argument
        if step.operation == "constant":
            return self.constant(kind, step.value)
        if kind == "bool":
            return self.apply("ne", argument, self.constant(step.kind, 0))
        if step.kind == "bool":
            return self.apply("where", argument, self.constant(kind, 1), self.constant(kind, 0))
        if (limits := node.inputs[0].limits) and limits.fits(self._dtypes["float"]):
            return self.add(Step("to_float", kind, (argument,)))
        return self.apply("to_float32", argument)


def _power(do: series.Apply, number: series.Number, base: int, exponent: int) -> int:
    """By the products that JAX makes, in the same order."""
    if exponent < 0:
        return do("div", number(1), _power(do, number, base, -exponent))
    factors = []
    while exponent:
        factors += [base] * (exponent % 2)
        if exponent := exponent // 2:
            base = do("mul", base, base)
    return functools.reduce(functools.partial(do, "mul"), factors) if factors else number(1)


def _any_division(do: series.Apply, number: series.Number, name: str, x: int, y: int) -> int:
    """XLA defines what 0 and -1 give as divisors, which the hardware does not."""
    by_zero, negates = do("eq", y, number(0)), do("eq", y, number(-1))
    safe = do(f"int_{name}", x, do("where", do("or", by_zero, negates), number(1), y))
    if name == "rem":
        return do("where", by_zero, x, safe)
    return do("where", by_zero, number(-1), do("where", negates, do("neg", x), safe))


def check_elementwise(node: Node, float_dtype: Any) -> None:
    """Whether `Translator.equation` gives what JAX does for this one operation, whatever its inputs are."""
    name, operands = str(node.operation), (node, *node.inputs)
    if not (name in ELEMENTWISE or (name == "rem" and kind_of(node.aval.dtype) == "int")):
        raise NotElementwise(name)
    if any(x.aval.shape for x in operands):
        raise NotElementwise(f"{name} on an array")
    kinds = [kind_of(x.aval.dtype) for x in operands]
    if name == "select_n" and (len(kinds) != 4 or kinds[1] != "bool"):
        raise NotElementwise("a choice among more than two")
    if name == "convert_element_type" and kinds[0] == "int" and kinds[1] == "float":
        raise NotElementwise("rounding to an integer")
    if name in _SERIES and float_dtype != jnp.float32:
        raise NotElementwise(name)
    for x in operands:
        # Other integers wrap where int32 does not. Equal ones of 32 bits have equal bits, though.
        wraps = x is node and kinds[0] == "int" and x.aval.dtype != jnp.int32 and x.span is None
        if wraps or not (is_held(x, float_dtype) or (name in ("eq", "ne") and x.aval.dtype == jnp.uint32)):
            raise NotElementwise(f"{x.aval.dtype} arithmetic")


type _Rule = Callable[..., int]

_NEUTRAL: Mapping[tuple[str, Kind], list[tuple[int, Any]]] = {
    ("add", "int"): [(0, 0), (1, 0)],
    ("add", "float"): [(0, -0.0), (1, -0.0)],
    ("sub", "int"): [(1, 0)],
    ("sub", "float"): [(1, 0.0)],
    ("mul", "int"): [(0, 1), (1, 1)],
    ("mul", "float"): [(0, 1.0), (1, 1.0)],
    ("div", "float"): [(1, 1.0)],
    ("and", "bool"): [(0, True), (1, True)],
    ("or", "bool"): [(0, False), (1, False)],
}
"""The argument, by position, and the value that leaves the other one as it is."""

_SERIES = {"expm1": series.expm1, "erf": series.erf, "erfc": series.erfc}

_COMPOSED: Mapping[str, _Rule] = {
    **_SERIES,
    "gt": lambda do, number, x, y: do("lt", y, x),
    "ge": lambda do, number, x, y: do("le", y, x),
    "select_n": lambda do, number, condition, no, yes: do("where", condition, yes, no),
    "clamp": lambda do, number, low, x, high: do("min", do("max", x, low), high),
    "square": lambda do, number, x: do("mul", x, x),
    "one_minus_square": lambda do, number, x: do("sub", number(1), do("mul", x, x)),
    "exp2": lambda do, number, x: do("exp", do("mul", x, number(math.log(2)))),
    "logistic": lambda do, number, x: do("div", number(1), do("add", number(1), do("exp", do("neg", x)))),
    "sign": lambda do, number, x: do(
        "where", do("lt", x, number(0)), number(-1), do("where", do("lt", number(0), x), number(1), x)
    ),
}

_ON_BOOLEANS: Mapping[str, _Rule] = {
    "where": lambda do, condition, yes, no: do(
        "or", do("and", condition, yes), do("and", do("not", condition), no)
    ),
    "ne": lambda do, x, y: do("xor", x, y),
    "eq": lambda do, x, y: do("not", do("xor", x, y)),
    "lt": lambda do, x, y: do("and", do("not", x), y),
    "le": lambda do, x, y: do("or", do("not", x), y),
    "max": lambda do, x, y: do("or", x, y),
    "min": lambda do, x, y: do("and", x, y),
}
"""Kernels hold booleans as masks, which have only logical operations."""

ELEMENTWISE = {
    *OPERATIONS,
    *_COMPOSED,
    *_RENAMED,
    *graph.COPIES,
    "convert_element_type",
    "integer_pow",
    "stop_gradient",
}
"""The JAX operations that a `Translator` takes."""
