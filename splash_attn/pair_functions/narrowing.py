"""Takes 64-bit values out of what a kernel must compute, in the two cases where 32 bits lose nothing."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp

from splash_attn.pair_functions import graph
from splash_attn.pair_functions.graph import PAIR, Node, Source
from splash_attn.pair_functions.terms import TermKind
from splash_attn.pair_functions.tracing import Tracing
from splash_attn.pair_functions.translation import is_held


def with_ranks(traced: Tracing, result: Node) -> Node:
    """Compares a query's wide value with a key's, such as two timestamps, by their ranks among the keys'."""

    def rank(node: Node) -> Node:
        sides = {side.sources & (PAIR | Source.SCORE): side for side in node.inputs if not side.aval.shape}
        if node.operation not in graph.COMPARISONS or set(sides) != {Source.QUERY, Source.KEY}:
            return node
        is_wide = node.inputs[0].aval.dtype in (jnp.int64, jnp.uint64, jnp.float64)
        is_small = all(is_held(side, jnp.float32) for side in node.inputs)
        return _by_rank(traced, node, sides[Source.KEY]) if is_wide and not is_small else node

    return graph.rewritten([result], rank)[0]


def _by_rank(traced: Tracing, comparison: Node, keys: Node) -> Node:
    ordered = jnp.sort(jax.lax.stop_gradient(traced.tabulate([keys], TermKind.KEY)))

    def compare(batch: Any, head: Any, *sides: jax.Array) -> jax.Array:
        row = ordered[
            batch if Source.BATCH in keys.sources else 0, head if Source.HEAD in keys.sources else 0
        ]
        # The two ends of a value's run are one place if no key has it, so such a value equals none.
        ranks = (jnp.searchsorted(row, x, "left") + jnp.searchsorted(row, x, "right") for x in sides)
        holds = comparison.equation.primitive.bind(*ranks)
        if not jnp.issubdtype(keys.aval.dtype, jnp.floating):
            return holds
        has_nan = jnp.isnan(sides[0]) | jnp.isnan(sides[1])
        return holds | has_nan if comparison.operation == "ne" else holds & ~has_nan

    return graph.trace(compare, [traced.batch, traced.head, *comparison.inputs])


def as_logit(node: Node, dtype: Any) -> Node:
    """The node, cast to the score's dtype.

    One float64 factor and one float64 addend are cast first, which rounds no more than the score and the
    logit are rounded anyway. A second addend could cancel the first, so that stays in float64.
    """
    if node.aval.dtype == dtype:
        return node
    if Source.SCORE in node.sources and node.aval.dtype == jnp.float64:
        if _is_widened(node):
            return as_logit(node.inputs[0], dtype)
        is_sum = node.operation in ("add", "sub") and all(map(_is_product, node.inputs))
        if is_sum or _is_product(node) or node.operation in ("select_n", "max", "min"):
            inputs = [as_logit(x, dtype) if x.aval.dtype == jnp.float64 else x for x in node.inputs]
            return graph.trace(
                functools.partial(node.equation.primitive.bind, **node.equation.params), inputs
            )
    return graph.trace(lambda x: x.astype(dtype), [node])


def _is_widened(node: Node) -> bool:
    """Or does not depend on the score."""
    if Source.SCORE not in node.sources:
        return True
    return node.operation == "convert_element_type" and node.inputs[0].aval.dtype == jnp.float32


def _is_product(node: Node) -> bool:
    return _is_widened(node) or (node.operation in ("mul", "div") and all(map(_is_widened, node.inputs)))
