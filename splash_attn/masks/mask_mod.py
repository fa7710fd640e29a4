"""Adds a user's `mask_mod` to a `Pattern`, with each of its conditions in the cheapest part that can say it.

So causality, windows, prefixes and documents cost what the built-in arguments do, and only the rest runs as a
function of pairs.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.masks import lowering
from splash_attn.masks.computable import window_band
from splash_attn.masks.pattern import FARTHEST, Blocks, KeyIntervals, Pattern, SegmentIds, saturated
from splash_attn.pair_functions import graph, narrowing, tracing
from splash_attn.pair_functions.graph import PAIR, Growth, Node, Source
from splash_attn.pair_functions.program import ON_HOST, Program
from splash_attn.pair_functions.terms import PairFunction, SampledFunction, Term, TermKind
from splash_attn.pair_functions.tracing import Coordinates, Tracing
from splash_attn.pair_functions.translation import NotElementwise, Translator, is_held
from splash_attn.support.rounding import tile_count

_NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}
_FEWEST_BLOCK_KEYS = 8
"""With fewer, the bits that tell a tile's blocks apart cost a kernel more than a stored tile does."""
_SAMPLE = (8, 256, 128)
"""Queries, tiles of keys, and keys in a tile."""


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
            continue
        narrowed = condition._replace(node=narrowing.with_ranks(traced, condition.node))
        if may_add_segments and pattern.segments is None and (ids := _segments(traced, narrowed)):
            pattern = dataclasses.replace(pattern, segments=ids)
        elif TermKind.PAIR in map(tracing.term_kind, tracing.find_terms([narrowed.node], jnp.float32)):
            pattern = _with_table(pattern, traced, condition)
        else:
            rest.append(narrowed)
    return _with_function(pattern, traced, rest) if rest else pattern


def _plain(node: Node) -> Node:
    """Without the copies and widenings that `jax.numpy` wraps a value in."""
    while len(node.inputs) == 1 and (
        node.operation in graph.COPIES
        or (
            node.operation == "convert_element_type"
            and (node.inputs[0].aval.dtype, node.aval.dtype)
            in ((node.aval.dtype,) * 2, (jnp.int32, jnp.int64))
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
    if node.operation not in _NEGATED or not jnp.issubdtype(node.inputs[0].aval.dtype, jnp.integer):
        return None
    relation = _NEGATED[str(node.operation)] if condition.is_negated else str(node.operation)
    small, large = map(_plain, node.inputs[::-1] if relation in ("gt", "ge") else node.inputs)
    gap = int(relation in ("lt", "gt"))
    if small.operation != "abs":
        return _linear_edges(traced, 1, small, large, gap)
    if small.span is None:  # The lowest integer is its own `abs`.
        return None
    left, right = (_linear_edges(traced, sign, small.inputs[0], large, gap) for sign in (1, -1))
    return left and right and left + right


def _linear_edges(traced: Tracing, sign: int, small: Node, large: Node, gap: int) -> list[_Edge] | None:
    """The keys for which `sign * small + gap <= large`. None unless that moves by 1 from key to key."""
    sides, where = (small, large), traced.where

    def net_growth(along: Source) -> Growth | None:
        a, b = (side.growth[along] for side in sides)
        return a and b and Growth(sign * a.amount - b.amount, a.may_wrap or b.may_wrap)

    if (by_key := net_growth(Source.KEY)) is None or by_key.amount not in (1, -1):
        return None
    is_start = by_key.amount == -1
    # The condition is `by_key * kv + excess <= 0`, where `excess` is found at key 0.
    is_band = net_growth(Source.QUERY) == Growth(-by_key.amount) and not by_key.may_wrap
    if is_band and None not in (at_origin := [_at_origin(traced, side) for side in sides]):
        excess = sign * at_origin[0] + gap - at_origin[1]
        return [_Edge(is_start, excess if is_start else 1 - excess)]

    def bound(small: jax.Array, large: jax.Array) -> jax.Array:
        # An open side is often written as the largest integer, so the difference may wrap.
        rough = sign * small.astype(float) - large.astype(float)
        exact = sign * small.astype(jnp.int32) + gap - large.astype(jnp.int32)
        excess = saturated(rough, exact)
        return excess if is_start else 1 - excess

    if not by_key.may_wrap:
        return [_Edge(is_start, traced.tabulate(sides, TermKind.QUERY, bound))]
    # If one side wraps along a row and the other is far from both ends, the answer flips once, at the wrap.
    moving, still = sides if Source.KEY in small.sources else sides[::-1]
    is_modest = still.span is not None and max(-still.span.low, still.span.high) + where.kv_len < 2**31 - 1
    if Source.KEY in still.sources or not is_modest or sign != 1:
        return None
    first, ends = traced.tabulate([moving], TermKind.QUERY), jnp.iinfo(moving.aval.dtype)
    room = ends.max - first if (moving is small) != is_start else first - ends.min
    wraps, opening = (room >= 0) & (room < where.kv_len), FARTHEST * by_key.amount
    return [
        _Edge(is_start, jnp.where(wraps, opening, traced.tabulate(sides, TermKind.QUERY, bound))),
        _Edge(not is_start, jnp.where(wraps, room.astype(jnp.int32) + 1, -opening)),
    ]


def _at_origin(traced: Tracing, node: Node) -> Any:
    """Its value for the first query and key, if that is known now."""
    offset = traced.where.query_offset
    return graph.on_host(node, {traced.query: offset if isinstance(offset, int) else None, traced.key: 0})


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
    if node.operation != ("ne" if condition.is_negated else "eq"):
        return None
    if not all(x.limits and (x.aval.dtype.itemsize <= 4 or is_held(x, jnp.float32)) for x in node.inputs):
        return None
    sides = {side.sources & PAIR: side for side in node.inputs}
    if set(sides) != {Source.QUERY, Source.KEY}:
        return None
    return SegmentIds(
        *(traced.term(sides[source], jnp.float32).values for source in (Source.QUERY, Source.KEY))
    )


def _with_table(pattern: Pattern, traced: Tracing, condition: _Condition) -> Pattern:
    """For a condition that no kernel can compute: a boolean for each block, or failing that for each pair."""
    sides = [_block_side(traced, condition.node, along) for along in (Source.QUERY, Source.KEY)]
    given = pattern.blocks
    queries, keys = map(math.gcd, sides, given.shape if given else sides)
    if keys < _FEWEST_BLOCK_KEYS:
        pairs = traced.tabulate([condition.node], TermKind.PAIR) != condition.is_negated
        tracing.warn_of_pairs("mask_mod", [Term(pairs, TermKind.PAIR)])
        return dataclasses.replace(pattern, dense=pairs if pattern.dense is None else pairs & pattern.dense)
    allowed = traced.tabulate([condition.node], TermKind.PAIR, block=(queries, keys)) != condition.is_negated
    if given is not None:
        allowed &= given.at(np.arange(0, pattern.q_len, queries)[:, None], np.arange(0, pattern.kv_len, keys))
    return dataclasses.replace(pattern, blocks=Blocks(allowed, (queries, keys)))


def _block_side(traced: Tracing, result: Node, along: Source) -> int:
    """The value is the same for each run of this many queries, or keys, as it is under `q // 128`."""

    @functools.cache
    def side(node: Node) -> int:
        if along not in node.sources:
            return 0  # Any side will do, and `gcd` ignores this one.
        numerator, divisor = _as_quotient(node)
        if divisor > 0 and numerator.sources & PAIR == along and numerator.growth[along] == Growth(1):
            return 1 if (first := _at_origin(traced, numerator)) is None else math.gcd(divisor, first)
        return math.gcd(*map(side, node.inputs)) or 1

    return side(result)


def _as_quotient(node: Node) -> tuple[Node, int]:
    """Of an integer and a constant, rounded down. The divisor is 0 for any other node."""
    operands = node.quotient_of or node.inputs
    if len(operands) != 2 or not isinstance(operands[1].constant, int):
        return node, 0
    numerator, number = operands[0], operands[1].constant
    if not jnp.issubdtype(numerator.aval.dtype, jnp.integer):
        return node, 0
    if node.operation == "shift_right_arithmetic" and 0 <= number < 31:
        return numerator, 1 << number
    never_negative = numerator.limits is not None and numerator.limits.low >= 0
    return numerator, number if node.quotient_of or (node.operation == "div" and never_negative) else 0


def _with_function(pattern: Pattern, traced: Tracing, conditions: Sequence[_Condition]) -> Pattern:
    nodes = tracing.find_terms([x.node for x in conditions], jnp.float32)
    terms = jax.lax.stop_gradient(tuple(traced.term(node, jnp.float32) for node in nodes))
    program, live_keys = _program(conditions, nodes), _live_keys(traced, conditions)
    function = SampledFunction(program, terms, live_keys) if live_keys else PairFunction(program, terms)
    return dataclasses.replace(pattern, function=function)


def _program(conditions: Sequence[_Condition], terms: Sequence[Node]) -> Program:
    translator = Translator(jnp.float32)
    known = {node: translator.term(number, node.aval.dtype) for number, node in enumerate(terms)}
    result = translator.constant("bool", True)
    for node, is_negated in conditions:
        step = translator.translate(node, known)
        result = translator.apply("and", result, translator.apply("not", step) if is_negated else step)
    return Program(tuple(translator.steps), result)


def _live_keys(traced: Tracing, conditions: Sequence[_Condition]) -> int | None:
    """From a few queries and tiles, on the host. None unless the conditions are arithmetic on the indices."""
    try:
        program = _program(conditions, [traced.batch, traced.head, traced.query, traced.key])
    except NotElementwise:
        return None
    _, heads, q_len, kv_len, offset = traced.where
    (queries, tiles, keys), first = _SAMPLE, offset if isinstance(offset, int) else kv_len - q_len
    rows = first + (np.arange(queries)[:, None, None] + 0.5) * q_len / queries
    starts = np.arange(0, kv_len, keys * tile_count(kv_len, tiles * keys))[:, None]
    indices = np.int32(0), np.int32(heads - 1), rows, np.minimum(starts + np.arange(keys), kv_len - 1)
    with np.errstate(all="ignore"):
        value_of = program.evaluator(None, indices.__getitem__, ON_HOST)
        return max(1, round(np.atleast_1d(value_of(program.result)).any(-1).mean() * kv_len))
