"""A scalar function's derivatives, as graphs that a kernel can multiply a cotangent by."""

from __future__ import annotations

import dataclasses
import functools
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
    if _has_custom_vjp(traced):
        _check_pullback_is_linear(function, arguments, by)
    value, slopes = graph.trace(jax.value_and_grad(function, by), arguments, keep_custom_rules=False)
    return value, _on_one_device(slopes)


def _has_custom_vjp(result: Node) -> bool:
    @functools.cache
    def has_one(node: Node) -> bool:
        return node.operation == "custom_vjp_call" or any(map(has_one, node.inputs))

    return has_one(result)


def _check_pullback_is_linear(function: Function, arguments: list[Node], by: Sequence[int]) -> None:
    """No slope can stand for a rule that clips its cotangent, say."""
    cotangent = Node(graph.trace(function, arguments).aval, Source.SCORE)

    def pull_back(given: jax.Array, *values: jax.Array) -> list[jax.Array]:
        gradients = jax.vjp(function, *values)[1](given)
        return [gradients[number] for number in by]

    @functools.cache
    def depends(node: Node) -> bool:
        return node is cotangent or any(map(depends, node.inputs))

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

    @functools.cache
    def unsummed(node: Node) -> Node:
        if node.operation == "psum_invariant":
            return unsummed(node.inputs[node.output])
        inputs = tuple(map(unsummed, node.inputs))
        return node if inputs == node.inputs else dataclasses.replace(node, inputs=inputs)

    return list(map(unsummed, gradients))
