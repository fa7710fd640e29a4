"""A traced function as a graph of its values, each marked with what it depends on."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from splash_attn.pair_functions import spans
from splash_attn.pair_functions.program import folded
from splash_attn.pair_functions.spans import Span
from splash_attn.support.varying import replicated, vary_over, vary_together, varying_axes

PLAIN_CALLS = ("jit", "closed_call", "remat2")
CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")
COPIES = ("copy", "pvary", "name", "optimization_barrier", "reshard", "sharding_constraint")
"""Operations whose value is their argument's."""
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
APPROXIMATE = ("exp", "exp2", "expm1", "log", "log1p", "logistic", "tanh", "erf", "erfc", "rsqrt")
"""NumPy, XLA and the kernels each round these in their own way."""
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


class Growth(NamedTuple):
    """What a value gains with each step of an index."""

    amount: Any
    may_wrap: bool = False
    """If so, the amount holds only modulo the integer's range, and says nothing of order."""


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """An argument, a known `value`, or result number `output` of an `equation` on other nodes."""

    aval: Any
    sources: Source
    equation: Any = None
    inputs: tuple[Node, ...] = ()
    output: int = 0
    value: Any = None
    given_span: Span | None = None
    depth: int = 0
    """The longest chain of operations behind it."""
    quotient_of: tuple[Node, ...] = ()
    """For the last of the operations that `x // y` becomes: x and y."""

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
    def is_approximate(self) -> bool:
        """Whether an `APPROXIMATE` operation lies behind it."""
        return self.operation in APPROXIMATE or any(node.is_approximate for node in self.inputs)

    @functools.cached_property
    def span(self) -> Span | None:
        """None unless its operation is sure to neither wrap nor round."""
        if self.constant is not None:
            return None if self.is_approximate else Span.of_number(self.constant)
        inputs: list[Any] = [node.limits for node in self.inputs]
        if self.aval.shape or not inputs or None in inputs:
            return self.given_span
        if self.operation in COPIES:
            return inputs[self.output]
        found = spans.of_operation(self.operation, inputs, jnp.issubdtype(self.aval.dtype, jnp.integer))
        return found if found and found.fits(self.aval.dtype) else None

    @property
    def limits(self) -> Span | None:
        """Even an integer that wraps stays within its type."""
        return self.span or Span.of_type(self.aval.dtype)

    @functools.cached_property
    def growth(self) -> dict[Source, Growth | None]:
        """With `q`, with `kv`, and with both at once. None where that is not an exact, known constant."""
        return {along: self._growth(along) for along in (Source.QUERY, Source.KEY, PAIR)}

    @property
    def is_by_distance(self) -> bool:
        """Whether `q` and `kv` bear on the value only through `kv - q`."""
        return self.growth[PAIR] == Growth(0)

    def _growth(self, along: Source) -> Growth | None:
        if self.equation is None or not self.sources & along:
            return Growth(int(bool(self.sources & along)))
        found: list[Any] = [node.growth[along] for node in self.inputs]
        if None in found:
            return None
        amounts, may_wrap = [x.amount for x in found], any(x.may_wrap for x in found)
        if not any(amounts):
            return Growth(0)
        if self.operation in COMPARISONS:
            keeps_its_answer = amounts[0] == amounts[1] and (not may_wrap or self.operation in ("eq", "ne"))
            return Growth(0) if keeps_its_answer else None
        if self.aval.shape or (amount := self._linear(amounts, may_wrap)) is None:
            return None
        if self.aval.dtype in (jnp.int32, jnp.int64):
            return Growth(amount, amount != 0 and (may_wrap or self.span is None))
        is_exact = self.aval.dtype in (jnp.float32, jnp.float64) and self.span and not may_wrap
        return Growth(amount) if is_exact else None

    def _linear(self, amounts: list[Any], may_wrap: bool) -> Any:
        """What the value gains when its inputs gain these amounts, or None if that varies."""
        match self.operation:
            case "add":
                return amounts[0] + amounts[1]
            case "sub":
                return amounts[0] - amounts[1]
            case "neg":
                return -amounts[0]
            case "mul":
                factors = (other.constant for other in reversed(self.inputs))
                return next((a * x for a, x in zip(amounts, factors, strict=True) if x is not None), None)
            case "max" | "min" | "clamp" if not may_wrap and len(set(amounts)) == 1:
                return amounts[0]
            case "select_n" if amounts[0] == 0 and len(set(amounts[1:])) == 1:
                return amounts[1]
            case "convert_element_type" if jnp.issubdtype(source := self.inputs[0].aval.dtype, jnp.integer):
                return None if may_wrap and self.aval.dtype.itemsize > source.itemsize else amounts[0]
        return amounts[self.output] if self.operation in COPIES else None


def build(jaxpr: Any, arguments: Sequence[Node], *, keep_custom_rules: bool = True) -> list[Node]:
    """The nodes of `jaxpr`'s results, with its calls inlined. One with its own derivative may stay whole."""
    known: dict[Any, Node] = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
        known[variable] = Node(variable.aval, Source.ARRAY, value=value)

    def read(atom: Any) -> Node:
        if not isinstance(atom, core.Literal):
            return known[atom]
        is_array = isinstance(atom.val, jax.Array) or np.ndim(atom.val)
        return Node(atom.aval, Source.ARRAY if is_array else Source(0), value=atom.val)

    for equation in jaxpr.eqns:
        inputs, name = tuple(map(read, equation.invars)), equation.primitive.name
        if name in PLAIN_CALLS or (name in CUSTOM_CALLS and not keep_custom_rules):
            results = build(_body(equation), inputs, keep_custom_rules=keep_custom_rules)
            if equation.params.get("name") == "floor_divide" and _is_from_jax_numpy(equation):
                results = [dataclasses.replace(results[0], quotient_of=inputs)]
        else:
            sources = functools.reduce(Source.__or__, (node.sources for node in inputs), Source(0))
            depth = 1 + max((node.depth for node in inputs), default=0)
            outputs = enumerate(equation.outvars)
            results = [Node(out.aval, sources, equation, inputs, n, depth=depth) for n, out in outputs]
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def body_of(node: Node) -> Node | None:
    """For a call with its own derivative: the same value, by plain operations on the same inputs."""
    if node.operation not in CUSTOM_CALLS:
        return None
    return build(_body(node.equation), node.inputs, keep_custom_rules=False)[node.output]


def _body(equation: Any) -> Any:
    return equation.params["jaxpr" if "jaxpr" in equation.params else "call_jaxpr"]


def _is_from_jax_numpy(call: Any) -> bool:
    """A user's own jitted function may have the same name."""
    return "jax/_src/numpy/" in _body(call).debug_info.func_src_info.replace("\\", "/")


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
    """The graph with each `operation` left out, and the `replacements` made."""
    return rewritten(nodes, lambda x: x.inputs[x.output] if x.operation == operation else x, replacements)


def rewritten(
    nodes: Sequence[Node], change: Callable[[Node], Node], replacements: Mapping[Node, Node] | None = None
) -> list[Node]:
    """`change` gets each node after its inputs. Nodes that no change reaches stay the same objects."""
    done = dict(replacements or {})

    def rewrite(node: Node) -> Node:
        if node not in done:
            inputs = tuple(map(rewrite, node.inputs))
            same = inputs == node.inputs
            done[node] = change(node if same else dataclasses.replace(node, inputs=inputs, quotient_of=()))
        return done[node]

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
    """A scalar node's value, or None unless NumPy is sure to give what XLA would. It needs no device."""
    if node in given or node.aval.shape or (Span.of_type(node.aval.dtype) and node.is_approximate):
        return given.get(node)
    if node.equation is None:
        return None if node.sources else folded("copy", [np.asarray(node.value)], node.aval.dtype)
    values = [on_host(x, given) if x.sources else x.constant for x in node.inputs]
    if None in values or node.operation in COPIES:
        return None if None in values else values[node.output]
    arrays = [np.asarray(value, x.aval.dtype) for value, x in zip(values, node.inputs, strict=True)]
    return folded(str(node.operation), arrays, node.aval.dtype)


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
            found = _bind(equation, values)
            results[call] = found if primitive.multiple_results else [found]
        return results[call][node.output]

    def typed(node: Node, is_widened: bool = False) -> Any:
        is_array = isinstance(node.aval, jax.core.ShapedArray)
        if not is_array or node.aval.dtype not in (jnp.bfloat16, jnp.float16):
            return value_of(node)
        return jnp.asarray(value_of(node), jnp.float32 if is_widened else node.aval.dtype)

    return [typed(node) for node in nodes]


def _bind(equation: Any, values: Sequence[Any]) -> Any:
    """A branch or a loop holds the shardings that it was traced with, which may not be these values'. So its
    body is traced again."""
    primitive, params = equation.primitive, equation.params

    def run(body: Any, *given: Any) -> list[Any]:
        arguments = [Node(variable.aval, Source.SCORE) for variable in body.invars]
        results = without("reshard", build(body, arguments), {})
        return vary_together((evaluate(results, dict(zip(arguments, given, strict=True))), values))[0]

    if primitive.name == "cond" and not params.get("branches_platforms"):
        branches = [functools.partial(run, branch, *values[1:]) for branch in params["branches"]]
        return jax.lax.switch(values[0], branches)
    if primitive.name == "while":
        for_test, for_both = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return jax.lax.while_loop(
            lambda carry: run(params["cond_jaxpr"], *values[:for_test], *carry)[0],
            lambda carry: run(params["body_jaxpr"], *values[for_test:for_both], *carry),
            vary_together(list(values))[for_both:],
        )
    if primitive.name == "scan" and "ft_in" in params:
        constants, first, scanned = map(list, params["ft_in"].update(vary_together(values)).unpack())

        def step(carry: list[Any], own: list[Any]) -> tuple[list[Any], list[Any]]:
            results = run(params["jaxpr"], *constants, *carry, *own)
            return results[: len(carry)], results[len(carry) :]

        return jax.tree.leaves(jax.lax.scan(step, first, scanned, params["length"], params["reverse"]))
    return primitive.bind(*values, **primitive.get_bind_params(params))
