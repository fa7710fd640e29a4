"""A scalar function's derivatives, as graphs that a kernel can multiply a cotangent by."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import jax

from splash_attn.pair_functions import graph
from splash_attn.pair_functions.graph import Node, Source
from splash_attn.pair_functions.translation import NotElementwise

_SUMS = ("add", "add_any", "sub", "neg", "convert_element_type", *graph.COPIES)
_FINE_FLOATS = ("float64", "float32", "bfloat16", "float16")
"""A cast to anything else quantises."""

type Function = Callable[..., jax.Array]


def value_and_slopes(
    function: Function, traced: Node, arguments: list[Node], by: Sequence[int]
) -> tuple[Node, list[Node]]:
    """JAX differentiates the function, so that the slopes follow `stop_gradient` and any custom rule.

    `traced` is the graph that `function` runs.
    """
    has_custom_vjp = _depends_on(lambda node: node.operation == "custom_vjp_call")
    if has_custom_vjp(traced):
        _check_pullback_is_linear(function, arguments, by)
    value, slopes = graph.trace(jax.value_and_grad(function, by), arguments, keep_custom_rules=False)
    return value, _on_one_device(slopes)


def with_plain_erf(node: Node) -> Node:
    """From 0.12 on, JAX differentiates `erf` and `erfc` by operations that the kernels lack."""
    if node.operation not in ("erf", "erfc") or node.aval.dtype == "float64":
        return node
    primitive, gain = node.equation.primitive, (2 if node.operation == "erf" else -2) / math.sqrt(math.pi)
    function = jax.custom_jvp(lambda x: primitive.bind(x))
    function.defjvps(lambda tangent, _, x: tangent * (gain * jax.lax.exp(-x * x)))
    return graph.trace(function, node.inputs)


def _depends_on(is_sought: Callable[[Node], bool]) -> Callable[[Node], bool]:
    """Tests whether a node is such a one, or has one behind it."""

    @functools.cache
    def depends(node: Node) -> bool:
        return is_sought(node) or any(map(depends, node.inputs))

    return depends


def _check_pullback_is_linear(function: Function, arguments: list[Node], by: Sequence[int]) -> None:
    """No slope can stand for a rule that clips its cotangent, say."""
    cotangent = Node(graph.trace(function, arguments).aval, Source.SCORE)
    depends = _depends_on(lambda node: node is cotangent)

    def pull_back(given: jax.Array, *values: jax.Array) -> list[jax.Array]:
        gradients = jax.vjp(function, *values)[1](given)
        return [gradients[number] for number in by]

    @functools.cache
    def is_linear(node: Node) -> bool:
        if node is cotangent or not node.inputs:
            return node is cotangent or node.constant == 0
        if node.aval.dtype not in _FINE_FLOATS:
            return False
        first, *rest = node.inputs
        if node.operation in ("mul", "div") and not depends(rest[0]) and is_linear(first):
            return True
        if node.operation in ("mul", "select_n") and not depends(first):
            return all(map(is_linear, rest))
        return node.operation in _SUMS and all(map(is_linear, node.inputs))

    gradients = graph.trace(pull_back, [cotangent, *arguments], keep_custom_rules=False)
    if not all(map(is_linear, _on_one_device(gradients))):
        raise NotElementwise("a custom_vjp that is not linear in its cotangent")


def _on_one_device(gradients: Sequence[Node]) -> list[Node]:
    """Inside `shard_map`, JAX sums the gradient of a shared value over the devices. That comes later here."""
    return graph.without("psum_invariant", gradients, {})
