"""Rewrites a reduction over a short vector, such as a pair's coordinates, as arithmetic on its elements.

`jnp.all(jnp.abs(place[q] - place[kv]) <= 3)` then needs two vectors for each side, and no array of pairs.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from splash_attn.pair_functions import graph
from splash_attn.pair_functions.graph import PAIR, Node, Source
from splash_attn.pair_functions.translation import ELEMENTWISE

_LONGEST = 4
"""Each element is a vector for the kernel to hold."""
_REDUCTIONS: Mapping[str | None, Callable[[Any, Any], Any]] = {
    "reduce_and": operator.and_,
    "reduce_or": operator.or_,
    "reduce_sum": operator.add,
    "reduce_max": jnp.maximum,
    "reduce_min": jnp.minimum,
}


def unrolled(result: Node) -> Node:
    def unroll(node: Node) -> Node:
        if node.operation not in _REDUCTIONS or not _is_by_pair(node) or node.aval.shape:
            return node
        if not 0 < (vector := node.inputs[0]).aval.size <= _LONGEST:
            return node
        elements: list[Any] = [element(vector, index) for index in np.ndindex(vector.aval.shape)]
        combine = _REDUCTIONS[node.operation]
        return node if None in elements else graph.trace(lambda *x: functools.reduce(combine, x), elements)

    @functools.cache
    def element(node: Node, index: tuple[int, ...]) -> Node | None:
        if not node.aval.shape:
            return node
        if not _is_by_pair(node):
            own = tuple(
                min(position, size - 1) for position, size in zip(index, node.aval.shape, strict=True)
            )
            return graph.trace(lambda array: array[own], [node])
        if node.operation == "broadcast_in_dim" and not node.inputs[0].aval.shape:
            return node.inputs[0]
        if node.operation not in ELEMENTWISE or node.equation.primitive.multiple_results:
            return None
        inputs: list[Any] = [element(argument, index) for argument in node.inputs]
        equation = node.equation
        return (
            None
            if None in inputs
            else graph.trace(functools.partial(equation.primitive.bind, **equation.params), inputs)
        )

    return graph.rewritten([result], unroll)[0]


def _is_by_pair(node: Node) -> bool:
    return PAIR in node.sources or Source.SCORE in node.sources
