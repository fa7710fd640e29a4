"""Rewrites a graph of scalar JAX operations in the few that a `Program` has."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from splash_attn.pair_functions import graph
from splash_attn.pair_functions.graph import Node
from splash_attn.pair_functions.program import ON_HOST, OPERATIONS, Kind, Step

_INT32 = np.iinfo(np.int32)
_RENAMED = {"add_any": "add", "lt_to": "lt", "le_to": "le", "eq_to": "eq"}
_SELECTING = (
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "max",
    "min",
    "select_n",
    "convert_element_type",
    *graph.COPIES,
)
"""These give the same on a narrow integer as on the int32 that holds it."""


class NotElementwise(Exception):
    """Its argument names the operation."""


def kind_of(dtype: Any) -> Kind:
    if dtype == np.bool_:
        return "bool"
    for kind, family in (("int", jnp.integer), ("float", jnp.floating)):
        if jnp.issubdtype(dtype, family):
            return kind  # type: ignore[return-value]
    raise NotElementwise(f"{dtype} values")


class Translator:
    """Steps are numbered as they are made. Equal ones are made once, and constants are folded."""

    def __init__(self) -> None:
        self._numbers: dict[Step, int] = {}
        self.steps: list[Step] = []

    def add(self, step: Step) -> int:
        if step not in self._numbers:
            self._numbers[step] = len(self.steps)
            self.steps.append(step)
        return self._numbers[step]

    def constant(self, kind: Kind, value: Any) -> int:
        number = {"float": float, "int": int, "bool": bool}[kind](value)
        if kind == "int":
            number = min(max(number, _INT32.min), _INT32.max)
        return self.add(Step("constant", kind, value=number))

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
                check_elementwise(node)
                known[node] = self.equation(node, *(self.translate(x, known) for x in node.inputs))
        return known[node]

    def equation(self, node: Node, *arguments: int) -> int:
        name, kind = str(node.operation), kind_of(node.aval.dtype)
        if name == "stop_gradient" and kind == "float" and self.steps[arguments[0]].operation != "constant":
            return self.add(Step(name, kind, arguments))
        if name in (*graph.COPIES, "stop_gradient"):
            return arguments[node.output]
        if name == "convert_element_type":
            return self._convert(arguments[0], kind)
        if name == "integer_pow":
            return self._power(arguments[0], node.equation.params["y"])
        if name in ("div", "rem") and kind == "int":
            return self.apply(f"int_{name}", *arguments)
        if name in _COMPOSED:
            return _COMPOSED[name](self.apply, functools.partial(self.constant, kind), *arguments)
        return self.apply(_RENAMED.get(name, name), *arguments)

    def apply(self, operation: str, *arguments: int) -> int:
        steps = [self.steps[number] for number in arguments]
        values = [step.value if step.operation == "constant" else None for step in steps]
        kind: Kind = "bool" if operation in ("eq", "ne", "lt", "le") else steps[-1].kind
        if steps[-1].kind == "bool" and operation in _ON_BOOLEANS:
            return _ON_BOOLEANS[operation](self.apply, *arguments)
        if operation == "where" and values[0] is not None:
            return arguments[1 if values[0] else 2]
        if None not in values:
            with np.errstate(all="ignore"):
                return self.constant(kind, ON_HOST[operation](*values))
        for position, neutral in _NEUTRAL.get(operation, ()):
            if (
                values[position] is not None
                and values[position] == neutral
                and (kind == "bool") == isinstance(neutral, bool)
            ):
                return arguments[1 - position]
        return self.add(Step(operation, kind, arguments))

    def _convert(self, argument: int, kind: Kind) -> int:
        step = self.steps[argument]
        if step.kind == kind:
            return argument
        if step.operation == "constant":
            return self.constant(kind, step.value)
        if kind == "bool":
            return self.apply("ne", argument, self.constant(step.kind, 0))
        if step.kind == "bool":
            return self.apply("where", argument, self.constant(kind, 1), self.constant(kind, 0))
        return self.add(Step("to_float", kind, (argument,)))

    def _power(self, base: int, exponent: int) -> int:
        one = self.constant(self.steps[base].kind, 1)
        if exponent < 0:
            return self.apply("div", one, self._power(base, -exponent))
        if exponent == 0:
            return one
        half = self._power(base, exponent // 2)
        return self.apply("mul", self.apply("mul", half, half), base if exponent % 2 else one)


def check_elementwise(node: Node) -> None:
    """Whether `Translator.equation` takes this one operation, whatever its inputs come from."""
    name, dtypes = str(node.operation), [x.aval.dtype for x in (node, *node.inputs)]
    kinds = list(map(kind_of, dtypes))
    if any(x.aval.shape for x in (node, *node.inputs)):
        raise NotElementwise(f"{name} on an array")
    if not (name in ELEMENTWISE or (name == "rem" and kinds[0] == "int")):
        raise NotElementwise(name)
    if name == "select_n" and (len(kinds) != 4 or kinds[1] != "bool"):
        raise NotElementwise("a choice among more than two")
    if name == "convert_element_type" and kinds[0] == "int" and kinds[1] == "float":
        raise NotElementwise("rounding to an integer")
    for dtype, kind in zip(dtypes, kinds, strict=True):
        if kind == "int" and dtype not in (jnp.int32, jnp.int64):
            narrows = name == "convert_element_type" and dtypes[0] == dtype and kinds[1] == "int"
            fits = dtype.itemsize < 4 and name in _SELECTING and not narrows
            if not (fits or name in ("eq", "ne")):
                raise NotElementwise(f"{name} on {dtype}")


type _Rule = Callable[..., int]

_NEUTRAL: Mapping[str, list[tuple[int, Any]]] = {
    "add": [(0, 0), (1, 0)],
    "sub": [(1, 0)],
    "mul": [(0, 1), (1, 1)],
    "div": [(1, 1)],
    "and": [(0, True), (1, True)],
    "or": [(0, False), (1, False)],
}
"""The argument, by position, and the value that leaves the other one as it is."""

_COMPOSED: Mapping[str, _Rule] = {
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
