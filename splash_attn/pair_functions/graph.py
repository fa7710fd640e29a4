"""A traced function as a graph of its values, each marked with what it depends on."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from splash_attn.pair_functions.program import ON_HOST
from splash_attn.support.varying import replicated, vary_over, varying_axes

_PLAIN_CALLS = ("jit", "pjit", "closed_call", "checkpoint", "remat2", "remat")
_CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")
COPIES = ("copy", "copy_p", "pvary", "name", "optimization_barrier", "reshard", "sharding_constraint")
"""Operations whose value is their argument's."""
_RESHAPES = ("reduce_sum", "broadcast_in_dim", "reshape", "squeeze", "transpose")
_LOOKUPS = ("gather", "dynamic_slice", "select_n")
_MOVES = (*_LOOKUPS, "broadcast_in_dim", "reshape", "squeeze", "convert_element_type")
"""These give the same values from wider floats."""


class Source(enum.Flag):
    SCORE = enum.auto()
    BATCH = enum.auto()
    HEAD = enum.auto()
    QUERY = enum.auto()
    KEY = enum.auto()
    ARRAY = enum.auto()
    """Something that the function closes over, other than a Python number."""


PAIR = Source.QUERY | Source.KEY
type Slopes = tuple[float | None, float | None]


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """An argument, a known `value`, or result number `output` of an `equation` on other nodes."""

    aval: Any
    sources: Source
    equation: Any = None
    inputs: tuple[Node, ...] = ()
    output: int = 0
    value: Any = None
    given_slopes: Slopes | None = None
    depth: int = 0
    """The longest chain of operations behind it."""

    @property
    def operation(self) -> str | None:
        name = self.equation and self.equation.primitive.name
        keeps_a_scalar = name in _RESHAPES and not self.aval.shape and not self.inputs[0].aval.shape
        return "copy" if keeps_a_scalar else name

    @functools.cached_property
    def constant(self) -> Any:
        """The value of a scalar that simple arithmetic on Python numbers gives, or None."""
        return None if self.sources else on_host(self, {})

    @functools.cached_property
    def slopes(self) -> Slopes:
        """How much the value grows with `q`, and with `kv`. None where that is not a known constant."""
        if self.given_slopes is not None:
            return self.given_slopes
        return self._slope(0, Source.QUERY), self._slope(1, Source.KEY)

    def _slope(self, which: int, source: Source) -> float | None:
        return self._linear([node.slopes[which] for node in self.inputs]) if source in self.sources else 0

    def _linear(self, found: list[Any]) -> float | None:
        """How much the value grows when its inputs grow by `found`, if the operation is linear."""
        if self.aval.shape or None in found or not _counts_exactly(self.aval.dtype):
            return None
        match self.operation:
            case "add":
                return found[0] + found[1]
            case "sub":
                return found[0] - found[1]
            case "neg":
                return -found[0]
            case "mul":
                factors = (other.constant for other in reversed(self.inputs))
                return next(
                    (slope * x for slope, x in zip(found, factors, strict=True) if x is not None), None
                )
            case "convert_element_type" if jnp.issubdtype(self.inputs[0].aval.dtype, jnp.integer):
                return found[0]
        return found[0] if self.operation in COPIES and len(found) == 1 else None

    @property
    def is_by_distance(self) -> bool:
        """Whether `q` and `kv` bear on the value only through `kv - q`."""
        return self._drift == 0

    @functools.cached_property
    def _drift(self) -> float | None:
        """How much the value grows when `q` and `kv` both grow by 1, if that is a known constant."""
        by_query, by_key = self.slopes
        if by_query is not None and by_key is not None:
            return by_query + by_key
        drifts = [node._drift for node in self.inputs]
        if self.equation is None or None in drifts:
            return None
        if not any(drifts):
            return 0
        if self.operation in ("eq", "ne", "lt", "le", "gt", "ge"):
            return 0 if drifts[0] == drifts[1] else None
        if self.operation in ("max", "min", "clamp") or (self.operation == "select_n" and drifts.pop(0) == 0):
            return drifts[0] if len(set(drifts)) == 1 else None
        return self._linear(drifts)


def _counts_exactly(dtype: Any) -> bool:
    """Narrower and unsigned types would round or wrap a position."""
    return dtype in (jnp.int32, jnp.int64, jnp.float32, jnp.float64)


def build(jaxpr: Any, arguments: Sequence[Node], *, keep_custom_rules: bool = True) -> list[Node]:
    """The nodes of `jaxpr`'s results, with its calls inlined. One with its own derivative may stay whole."""
    known: dict[Any, Node] = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, value in zip(jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=True):
        known[variable] = Node(variable.aval, Source.ARRAY, value=value)

    def read(atom: Any) -> Node:
        if not isinstance(atom, core.Literal):
            return known[atom]
        is_array = isinstance(atom.val, jax.Array) or np.ndim(atom.val)
        return Node(atom.aval, Source.ARRAY if is_array else Source(0), value=atom.val)

    for equation in jaxpr.eqns:
        inputs, name = tuple(map(read, equation.invars)), equation.primitive.name
        if name in _PLAIN_CALLS or (name in _CUSTOM_CALLS and not keep_custom_rules):
            results = build(_body(equation), inputs, keep_custom_rules=keep_custom_rules)
        else:
            sources = functools.reduce(Source.__or__, (node.sources for node in inputs), Source(0))
            depth = 1 + max((node.depth for node in inputs), default=0)
            outputs = enumerate(equation.outvars)
            results = [Node(out.aval, sources, equation, inputs, n, depth=depth) for n, out in outputs]
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def body_of(node: Node) -> Node | None:
    """For a call with its own derivative: the same value, by plain operations on the same inputs."""
    if node.operation not in _CUSTOM_CALLS:
        return None
    return build(_body(node.equation), node.inputs, keep_custom_rules=False)[node.output]


def _body(equation: Any) -> Any:
    return equation.params["jaxpr" if "jaxpr" in equation.params else "call_jaxpr"]


def trace(function: Callable[..., Any], arguments: Sequence[Node], **options: bool) -> Any:
    """The function's result, with a node for each array in it."""
    types = [jax.ShapeDtypeStruct(node.aval.shape, node.aval.dtype) for node in arguments]

    # A new function each time, since JAX would reuse a trace even when what the user's reads has changed.
    def on_mesh(*values: jax.Array) -> Any:
        return function(*map(vary_over, values, (varying_axes(node.aval) for node in arguments)))

    jaxpr, shape = jax.make_jaxpr(on_mesh, return_shape=True)(*types)
    return jax.tree.unflatten(jax.tree.structure(shape), build(jaxpr, arguments, **options))


def detached(nodes: Sequence[Node], inputs: Sequence[Node]) -> list[Node]:
    """The graph as if it started at `inputs`, so that it holds nothing of what lies behind them."""
    starts = {node: Node(node.aval, node.sources | Source.ARRAY) for node in inputs}
    return without("reshard", nodes, starts)  # A kernel's inputs are not split.


def without(operation: str, nodes: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """The graph with each `operation` left out, and the `replacements` made. Nodes that neither of these
    reaches stay the same objects."""
    rewritten = dict(replacements)

    def rewrite(node: Node) -> Node:
        if node not in rewritten and node.operation == operation:
            return rewrite(node.inputs[node.output])
        if node not in rewritten:
            inputs = tuple(map(rewrite, node.inputs))
            rewritten[node] = node if inputs == node.inputs else dataclasses.replace(node, inputs=inputs)
        return rewritten[node]

    return list(map(rewrite, nodes))


def first_floats(result: Node) -> list[Node]:
    """The float scalars through which closed-over arrays first meet arithmetic on their way to `result`,
    among those that vary over the same mesh axes as it does."""

    @functools.cache
    def behind(node: Node) -> dict[Node, None]:
        is_float = Source.ARRAY in node.sources and jnp.issubdtype(node.aval.dtype, jnp.floating)
        if not is_float or varying_axes(node.aval) != varying_axes(result.aval):
            return {}
        earlier = {found: None for argument in node.inputs for found in behind(argument)}
        is_moved = node.operation in _MOVES and earlier.keys() <= set(node.inputs)
        return earlier if node.aval.shape or (earlier and not is_moved) else {node: None}

    return list(behind(result))


def on_host(node: Node, given: Mapping[Node, Any]) -> Any:
    """A scalar node's value, or None if it takes more than simple arithmetic. It needs no device."""
    if node in given or node.aval.shape:
        return given.get(node)
    if node.equation is None:
        return None if node.sources else np.asarray(node.value).item()
    if node.operation not in (*COPIES, "convert_element_type", *ON_HOST):
        return None
    if None in (values := [on_host(argument, given) for argument in node.inputs]):
        return None
    with np.errstate(all="ignore"):
        value = ON_HOST[str(node.operation)](*values) if node.operation in ON_HOST else values[node.output]
        return np.asarray(value).astype(node.aval.dtype).item()


def evaluate(nodes: Sequence[Node], given: Mapping[Node, Any]) -> list[Any]:
    """Runs what lies between the `given` nodes and these, and nothing else."""
    results: dict[tuple[int, tuple[Node, ...]], Sequence[Any]] = {}

    def value_of(node: Node) -> Any:
        if node in given:
            return given[node]
        if (equation := node.equation) is None:
            return node.value
        if node.operation == "pvary":  # A given value may vary over those axes already.
            return vary_over(value_of(node.inputs[node.output]), varying_axes(node.aval))
        if (call := (id(equation), node.inputs)) not in results:
            primitive = equation.primitive
            # A table's gradient adds up an entry's many uses, which 16 bits cannot do.
            values = [typed(x, is_widened=primitive.name in _MOVES) for x in node.inputs]
            if node.sources & ~Source.ARRAY:  # Mapped over an index, a lookup becomes a gather.
                values = list(map(replicated, values))
            found = primitive.bind(*values, **primitive.get_bind_params(equation.params))
            results[call] = found if primitive.multiple_results else [found]
        return results[call][node.output]

    def typed(node: Node, is_widened: bool = False) -> Any:
        is_array = isinstance(node.aval, jax.core.ShapedArray)
        if not is_array or node.aval.dtype not in (jnp.bfloat16, jnp.float16):
            return value_of(node)
        return jnp.asarray(value_of(node), jnp.float32 if is_widened else node.aval.dtype)

    return [typed(node) for node in nodes]
