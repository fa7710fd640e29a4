"""Adds a user's `mask_mod` to a `Pattern`, with each of its conditions in the cheapest part that can say it.

So causality, windows, prefixes and documents cost what the built-in arguments do, and only the rest runs as a
function of pairs.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from splash_attn.masks import lowering
from splash_attn.masks.computable import window_band
from splash_attn.masks.pattern import FARTHEST, KeyIntervals, Pattern, SegmentIds
from splash_attn.pair_functions import graph, tracing
from splash_attn.pair_functions.graph import PAIR, Node, Source
from splash_attn.pair_functions.program import Program
from splash_attn.pair_functions.terms import PairFunction, Term, TermKind
from splash_attn.pair_functions.tracing import Coordinates, Tracing
from splash_attn.pair_functions.translation import Translator, kind_of

_NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}


class _Condition(NamedTuple):
    node: Node
    is_negated: bool = False


class _Edge(NamedTuple):
    """Keys from `bound` on, or keys before it. An int is a distance from the query's row."""

    is_start: bool
    bound: int | jax.Array


def with_mask_mod(
    pattern: Pattern, mask_mod: Any, where: Coordinates, *, may_add_segments: bool = True
) -> Pattern:
    traced = Tracing(where)
    result = traced.trace("mask_mod", mask_mod)
    if result.aval.dtype != bool:
        raise TypeError(
            f"mask_mod must return a bool, but it returns {result.aval.dtype}. For floats, use score_mod."
        )
    rest = []
    for condition in _operands("and", _Condition(result)):
        if (edges := _edges(traced, condition)) is not None:
            pattern = functools.reduce(_with_edge, edges, pattern)
        elif may_add_segments and pattern.segments is None and (ids := _segments(traced, condition)):
            pattern = dataclasses.replace(pattern, segments=ids)
        else:
            rest.append(condition)
    return _with_function(pattern, traced, rest) if rest else pattern


def _plain(node: Node) -> Node:
    """Without the copies and widenings that `jax.numpy` wraps a value in."""
    while len(node.inputs) == 1 and (
        node.operation in graph.COPIES
        or (
            node.operation == "convert_element_type"
            and node.aval.dtype in (node.inputs[0].aval.dtype, jnp.int64)
            and kind_of(node.inputs[0].aval.dtype) == kind_of(node.aval.dtype)
        )
    ):
        node = node.inputs[0]
    return node


def _operands(connective: str, condition: _Condition) -> Iterator[_Condition]:
    """The conditions that `connective`, "and" or "or", joins. Negations move inwards."""
    node, is_negated = _plain(condition.node), condition.is_negated
    if node.operation == "not":
        yield from _operands(connective, _Condition(node.inputs[0], not is_negated))
    elif node.operation in ("and", "or") and (node.operation == connective) != is_negated:
        for side in node.inputs:
            yield from _operands(connective, _Condition(side, is_negated))
    else:
        yield _Condition(node, is_negated)


def _edges(traced: Tracing, condition: _Condition) -> list[_Edge] | None:
    """Edges that between them leave each query the condition's keys, if those are one interval."""
    node, where = condition.node, traced.where
    if node.constant is not None:
        return [] if node.constant != condition.is_negated else [_Edge(False, -FARTHEST)]
    if Source.KEY not in node.sources:
        holds = traced.tabulate([node], TermKind.QUERY) != condition.is_negated
        return [_Edge(False, jnp.where(holds, where.kv_len, 0).astype(jnp.int32))]
    if len(choices := list(_operands("or", condition))) > 1:
        return _united([_edges(traced, choice) for choice in choices], where.q_len)
    if node.operation not in _NEGATED or kind_of(node.inputs[0].aval.dtype) != "int":
        return None
    relation = _NEGATED[str(node.operation)] if condition.is_negated else str(node.operation)
    small, large = map(_plain, node.inputs[::-1] if relation in ("gt", "ge") else node.inputs)
    gap = int(relation in ("lt", "gt"))
    if relation in ("eq", "ne"):
        return None
    if small.operation == "abs":
        edges = [_edge(traced, sign, small.inputs[0], large, gap) for sign in (1, -1)]
    else:
        edges = [_edge(traced, 1, small, large, gap)]
    return None if None in edges else edges  # type: ignore[return-value]


def _edge(traced: Tracing, sign: int, small: Node, large: Node, gap: int) -> _Edge | None:
    """For `sign * small + gap <= large`."""
    by_query, by_key = (
        None if a is None or b is None else sign * a - b
        for a, b in zip(small.slopes, large.slopes, strict=True)
    )
    if by_key not in (1, -1):
        return None
    where, is_start = traced.where, by_key == -1
    # The condition is `by_key * kv + excess <= 0`, where `excess` is found at key 0.
    if by_query == -by_key and isinstance(where.query_offset, int):
        at_origin = [
            graph.on_host(x, {traced.query: where.query_offset, traced.key: 0}) for x in (small, large)
        ]
        if None not in at_origin:
            excess = sign * at_origin[0] + gap - at_origin[1]
            return _Edge(is_start, excess if is_start else 1 - excess)

    def bound(small: jax.Array, large: jax.Array) -> jax.Array:
        # An open side is often written as the largest integer, so the difference may wrap. Floats tell when.
        rough = sign * small.astype(float) - large.astype(float)
        exact = sign * small.astype(jnp.int32) + gap - large.astype(jnp.int32)
        excess = jnp.where(abs(rough) < FARTHEST, exact, jnp.sign(rough).astype(jnp.int32) * FARTHEST)
        return excess if is_start else 1 - excess

    return _Edge(is_start, traced.tabulate([small, large], TermKind.QUERY, bound))


def _united(choices: Sequence[list[_Edge] | None], q_len: int) -> list[_Edge] | None:
    """Intervals that are all open on the same side unite in the longest of them."""
    edges = [choice[0] for choice in choices if choice is not None and len(choice) == 1]
    if len(edges) < len(choices) or len({edge.is_start for edge in edges}) > 1:
        return None
    widest = jnp.minimum if edges[0].is_start else jnp.maximum
    rows = jnp.arange(q_len, dtype=jnp.int32)
    bounds = (rows + max(-FARTHEST, min(x, FARTHEST)) if isinstance(x, int) else x for _, x in edges)
    return [_Edge(edges[0].is_start, functools.reduce(widest, bounds))]


def _with_edge(pattern: Pattern, edge: _Edge) -> Pattern:
    if isinstance(edge.bound, int):
        return lowering.with_band(
            pattern, window_band((-edge.bound, None) if edge.is_start else (None, edge.bound - 1))
        )
    bounds: Any = (edge.bound, pattern.kv_len) if edge.is_start else (0, edge.bound)
    return lowering.with_intervals(pattern, KeyIntervals(*bounds))


def _segments(traced: Tracing, condition: _Condition) -> SegmentIds | None:
    """For something of the query that equals something of the key."""
    node = condition.node
    if (
        node.operation != ("ne" if condition.is_negated else "eq")
        or kind_of(node.inputs[0].aval.dtype) == "float"
    ):
        return None
    sides = {side.sources & PAIR: side for side in node.inputs}
    if set(sides) != {Source.QUERY, Source.KEY}:
        return None
    return SegmentIds(
        *(traced.term(sides[source], jnp.float32).values for source in (Source.QUERY, Source.KEY))
    )


def _with_function(pattern: Pattern, traced: Tracing, conditions: Sequence[_Condition]) -> Pattern:
    """A condition that needs an array of pairs becomes one itself, as booleans."""
    elementwise = []
    for node, is_negated in conditions:
        if TermKind.PAIR not in map(tracing.term_kind, tracing.find_terms([node])):
            elementwise.append(_Condition(node, is_negated))
            continue
        pairs = traced.tabulate([node], TermKind.PAIR) != is_negated
        tracing.warn_of_pairs("mask_mod", [Term(pairs, TermKind.PAIR)])
        pattern = dataclasses.replace(
            pattern, dense=pairs if pattern.dense is None else pairs & pattern.dense
        )
    if not elementwise:
        return pattern
    nodes, translator = tracing.find_terms([node for node, _ in elementwise]), Translator()
    known = {node: translator.term(number, node.aval.dtype) for number, node in enumerate(nodes)}
    result = translator.constant("bool", True)
    for node, is_negated in elementwise:
        step = translator.translate(node, known)
        result = translator.apply("and", result, translator.apply("not", step) if is_negated else step)
    terms = jax.lax.stop_gradient(tuple(traced.term(node, jnp.float32) for node in nodes))
    return dataclasses.replace(
        pattern, function=PairFunction(Program(tuple(translator.steps), result), terms)
    )
