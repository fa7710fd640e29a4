"""Splits a user's function of scalars into terms, which XLA computes, and what is left for a kernel.

Whatever depends on neither the score nor on both `q` and `kv` becomes a vector, and whatever depends on the
two only through `kv - q` a table. So lookups and their gradients take linear memory, and no gather is left.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.pair_functions import graph
from splash_attn.pair_functions.graph import PAIR, Growth, Node, Source
from splash_attn.pair_functions.spans import Span
from splash_attn.pair_functions.terms import Term, TermKind
from splash_attn.pair_functions.translation import NotElementwise, check_elementwise, is_held
from splash_attn.pair_functions.unrolling import unrolled
from splash_attn.support.jax_internals import ShardingTypeError
from splash_attn.support.varying import replicated, vary_over, varying_axes
from splash_attn.support.warn import warn_once

_CHEAP = {
    *("add", "sub", "mul", "neg", "abs", "max", "min", "convert_element_type", "select_n"),
    *("and", "or", "not"),
    *graph.COMPARISONS,
    *graph.COPIES,
}
_MOST_CHEAP_STEPS = 6
"""Up to this many, a kernel works a function of the distance out faster than it reads a table."""
_LONGEST_CHAIN = 150
"""Of operations. The graph is walked by recursion, which Python limits."""
_LARGEST_DIFFERENTIATED = 1e30
"""Past this, a value's derivative may overflow. One far below 0 is an additive mask, and is left be."""
_BY_QUERY, _BY_KEY = (TermKind.QUERY, TermKind.PAIR), (TermKind.KEY, TermKind.PAIR)
_FARTHEST_OFFSET = 2**30
"""The entry points bring a traced `query_offset` within this of 0."""
_ADVICE: dict[type[Exception], str] = {
    jax.errors.TracerArrayConversionError: "uses NumPy on its arguments. "
    "Use jax.numpy, and jnp.asarray on what it indexes.",
    jax.errors.TracerIntegerConversionError: "uses an argument as a Python int. "
    "To index a list, wrap it in jnp.asarray.",
    jax.errors.TracerBoolConversionError: "branches on its arguments. "
    "Use jnp.where, & and | for `if`, `and` and `or`.",
    jax.errors.ConcretizationTypeError: "uses an argument as a Python number. Use jax.numpy for `math`.",
    ShardingTypeError: "slices an array that is split over an explicit mesh axis, which JAX cannot do. "
    "Index it in one step, as in ids[b, q], or first apply jax.reshard(array, jax.P()).",
}


class Coordinates(NamedTuple):
    """The indices of the user's call."""

    batch: int
    heads: int
    q_len: int
    kv_len: int
    query_offset: Any = 0
    """An int, or int32 `[batch or 1, 1, 1]`."""

    def indices(self) -> tuple[jax.Array, ...]:
        """Of the batch rows, heads, queries and keys: int32 that broadcasts to `[batch, heads, length]`."""
        rows, heads, queries, keys = (jnp.arange(count, dtype=jnp.int32) for count in self[:4])
        return (
            rows[:, None, None],
            heads[None, :, None],
            queries[None, None] + self.query_offset,
            keys[None, None],
        )


class Tracing:
    """The index arguments of one call's functions, and the arrays that nodes over them come to."""

    def __init__(self, where: Coordinates) -> None:
        self.where = where
        index = jax.core.ShapedArray((), jnp.int32)
        by_row = Source.BATCH if np.shape(where.query_offset)[:1] not in ((), (1,)) else Source(0)
        rows = Span(0, where.batch - 1) if isinstance(where.batch, int) else None
        self.batch = Node(index, Source.BATCH, given_span=rows)
        self.head = Node(index, Source.HEAD, given_span=Span(0, where.heads - 1))
        # Inside `shard_map`, each device may have an offset of its own.
        position = index
        if axes := varying_axes(where.query_offset):
            position = jax.typeof(vary_over(jnp.int32(0), axes))
        is_static = isinstance(where.query_offset, int)
        low, high = (where.query_offset,) * 2 if is_static else (-_FARTHEST_OFFSET, _FARTHEST_OFFSET)
        self.query = Node(position, Source.QUERY | by_row, given_span=Span(low, high + where.q_len - 1))
        # A table by distance is worked out for the last query, and so for keys past the end.
        self.key = Node(index, Source.KEY, given_span=Span(0, where.q_len + where.kv_len - 2))

    def trace(self, name: str, function: Any, *leading: Node) -> Node:
        """`function(*leading, batch, head, q, kv)`, which must give one scalar."""
        signature = f"({'score, ' * len(leading)}batch, head, q, kv)"
        arguments = (*leading, self.batch, self.head, self.query, self.key)
        if not callable(function) or not _accepts(function, len(arguments)):
            raise TypeError(f"{name} must be a function of {signature}, but it is {function!r}.")
        try:
            result = _trace_as_run(function, arguments)
        except tuple(_ADVICE) as error:
            advice = next(text for kind, text in _ADVICE.items() if isinstance(error, kind))
            raise TypeError(f"{name} {advice}") from error
        if not isinstance(result, Node) or result.aval.shape:
            found = result.aval.str_short() if isinstance(result, Node) else type(result).__name__
            raise TypeError(f"{name} must return one scalar for each {signature}, but it returns {found}.")
        if result.depth > _LONGEST_CHAIN:
            raise ValueError(
                f"{name} chains {result.depth} operations, and the limit is {_LONGEST_CHAIN}. "
                "Replace its Python loop with a lookup in an array."
            )
        return unrolled(result)

    def tabulate(
        self,
        nodes: Sequence[Node],
        kind: TermKind,
        combine: Callable[..., Any] = lambda x: x,
        block: tuple[int, int] = (1, 1),
    ) -> jax.Array:
        """`combine` of the nodes' values, in the shape of a term of that kind. An index it lacks is 0.

        Only the first query and key of each `block` are taken.
        """
        where, sources = self.where, functools.reduce(Source.__or__, (node.sources for node in nodes))

        def value_at(batch: Any, head: Any, row: Any, key: Any, offset: Any) -> Any:
            given = {self.batch: batch, self.head: head, self.query: row + offset, self.key: key}
            return jnp.asarray(combine(*(_value_with_safe_gradient(node, given) for node in nodes)))

        zero = np.int32(0)
        rows: Any = jnp.arange(where.q_len, dtype=jnp.int32)[:: block[0]] if kind in _BY_QUERY else zero
        keys: Any = jnp.arange(where.kv_len, dtype=jnp.int32)[:: block[1]] if kind in _BY_KEY else zero
        if kind == TermKind.DISTANCE:
            rows = np.int32(where.q_len - 1)
            keys = jnp.arange(where.q_len + where.kv_len - 1, dtype=jnp.int32)
        mapped: Any = value_at
        for position, indices in ((3, keys), (2, rows)):
            if indices.ndim:
                mapped = jax.vmap(mapped, [0 if number == position else None for number in range(5)])
        batch = jnp.arange(where.batch if Source.BATCH in sources else 1, dtype=jnp.int32)
        heads = jnp.arange(where.heads if Source.HEAD in sources else 1, dtype=jnp.int32)
        offsets = jnp.ravel(replicated(jnp.asarray(where.query_offset, jnp.int32)))
        offsets = offsets if offsets.shape == batch.shape else jnp.broadcast_to(offsets[0], batch.shape)
        mapped = jax.vmap(jax.vmap(mapped, (None, 0, None, None, None)), (0, None, None, None, 0))
        try:
            return mapped(batch, heads, rows, keys, offsets)
        except ShardingTypeError as error:
            raise TypeError(f"score_mod or mask_mod {_ADVICE[ShardingTypeError]}") from error

    def term(self, node: Node, float_dtype: Any) -> Term:
        kind = term_kind(node)
        if kind == TermKind.WHOLE:
            as_array = jax.random.key_data if is_random_key(node) else lambda x: x
            return Term(self.tabulate([node], TermKind.SCALAR, as_array), kind)
        values = self.tabulate([node], kind)
        if values.dtype.itemsize > 4 and not is_held(node, float_dtype):  # For a `GeneralProgram`.
            return Term(values, kind)
        along = {TermKind.QUERY: Source.QUERY, TermKind.KEY: Source.KEY}.get(kind)
        counts_up = along is not None and node.growth[along] in (Growth(1), Growth(1, may_wrap=True))
        return Term(stored(values, kind, float_dtype), kind, counts_up and node.aval.dtype == jnp.int32)


def _trace_as_run(function: Callable[..., Any], arguments: Sequence[Node]) -> Any:
    """While it traces, JAX leaves the cast of a constant to NumPy, for which infinity is the lowest integer.

    Where NumPy has no answer, XLA works the constants out, as it does when the function is simply called.
    """
    try:
        with np.errstate(invalid="raise"):
            return graph.trace(function, arguments)
    except FloatingPointError:
        return graph.trace(jax.ensure_compile_time_eval()(function), arguments)


def is_random_key(node: Node) -> bool:
    return jax.dtypes.issubdtype(node.aval.dtype, jax.dtypes.prng_key)


def _value_with_safe_gradient(node: Node, given: dict[Node, Any]) -> Any:
    """A table holds the masked pairs too, where `slope * log(q - kv + 1)`, say, is not finite. Those get a
    cotangent of 0, which would make the slope's gradient NaN, so no gradient passes through them."""
    (value,), floats = graph.evaluate([node], given), graph.first_floats(node)
    if node.aval.shape or floats in ([], [node]):
        return value
    is_tame = jnp.isfinite(value) & (value.astype(jnp.float32) < _LARGEST_DIFFERENTIATED)
    shielded = {
        each: jnp.where(is_tame, x, jax.lax.stop_gradient(x))
        for each, x in zip(floats, graph.evaluate(floats, given), strict=True)
    }
    return graph.evaluate([node], given | shielded)[0]


def reads_query_position(name: str, function: Any) -> bool:
    """For a `score_mod` or a `mask_mod`, as `name` says."""
    leading = [Node(jax.core.ShapedArray((), jnp.float32), Source.SCORE)] if name == "score_mod" else []
    return Source.QUERY in Tracing(Coordinates(1, 1, 1, 1)).trace(name, function, *leading).sources


def stored(values: jax.Array, kind: TermKind, float_dtype: Any) -> jax.Array:
    """In the dtype that `Term` asks for."""
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return values.astype(jnp.int32)
    is_narrow_bias = kind == TermKind.PAIR and values.dtype in (jnp.bfloat16, jnp.float16)
    return values if is_narrow_bias else values.astype(float_dtype)


def warn_of_pairs(name: str, terms: Sequence[Term]) -> None:
    for values in (term.values for term in terms if term.kind == TermKind.PAIR):
        size = values.size * values.dtype.itemsize
        warn_once(
            f"{name} has a term that is neither a vector nor a table by distance, so it is "
            f"stored for every pair: {values.dtype}{list(values.shape)}"
            + (f", {size / 2**20:.3g} MiB" if isinstance(size, int) else "")
            + f". To accept that, pass the array as {'bias' if name == 'score_mod' else 'mask'}."
        )


def term_kind(node: Node) -> TermKind:
    if node.aval.shape or is_random_key(node):
        return TermKind.WHOLE
    if PAIR in node.sources:
        return TermKind.DISTANCE if node.is_by_distance else TermKind.PAIR
    if node.sources & PAIR:
        return TermKind.QUERY if Source.QUERY in node.sources else TermKind.KEY
    return TermKind.SCALAR


def find_terms(results: Sequence[Node], float_dtype: Any) -> list[Node]:
    """The nodes to compute outside the kernel. Arguments that depend on the score are not among them."""
    found: dict[Node, None] = {}

    @functools.cache
    def visit(node: Node, is_compared: bool) -> None:
        """The last bit of a value that is compared can move a pair, so XLA must be the one to round it."""
        is_fixed = Source.SCORE not in node.sources
        needs_xla = is_fixed and is_compared and _is_approximate_in_kernels(node)
        if needs_xla or (is_fixed and node.constant is None and _is_term(node, float_dtype)):
            found[node] = None
        elif node.constant is None:
            compares = is_fixed and (node.aval.dtype == jnp.bool_ or node.operation == "sign")
            for argument in node.inputs:
                visit(argument, is_compared or compares)

    for result in results:
        visit(result, False)
    return list(found)


def _is_approximate_in_kernels(node: Node) -> bool:
    if node.constant is not None:
        return node.is_approximate
    inner = _pairwise(graph.body_of(node) or node, set(node.inputs))
    return not node.aval.shape and any(x.operation in graph.APPROXIMATE for x in inner)


def _is_term(node: Node, float_dtype: Any) -> bool:
    if not node.sources & PAIR:
        return True
    if term_kind(node) == TermKind.WHOLE:
        return False
    if PAIR not in node.sources:
        return True
    inner, in_kernels = list(_pairwise(node)), functools.partial(_is_elementwise, float_dtype=float_dtype)
    if node.is_by_distance:
        return len(inner) > _MOST_CHEAP_STEPS or not all(
            x.operation in _CHEAP and in_kernels(x) for x in inner
        )
    # A bias takes in as much as it can without gaining an axis, so that there are few of them.
    awkward = [x for x in inner if not x.is_by_distance and not in_kernels(x)]
    return not in_kernels(node) or any(not (node.sources & ~x.sources & ~Source.ARRAY) for x in awkward)


def _pairwise(node: Node, seen: set[Node] | None = None) -> Iterator[Node]:
    """`node` and those behind it that also depend on both `q` and `kv`."""
    seen = set() if seen is None else seen
    if PAIR in node.sources and node not in seen:
        seen.add(node)
        yield node
        for argument in node.inputs:
            yield from _pairwise(argument, seen)


def _is_elementwise(node: Node, float_dtype: Any) -> bool:
    """Whether a kernel can compute `node` from its inputs."""

    @functools.cache
    def check(inner: Node) -> None:
        if inner not in node.inputs and inner.constant is None:
            check_elementwise(inner, float_dtype)
            for argument in inner.inputs:
                check(argument)

    try:
        check(graph.body_of(node) or node)
    except NotElementwise:
        return False
    return True


def _accepts(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True
