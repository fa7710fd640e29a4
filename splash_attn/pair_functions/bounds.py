"""Interval arithmetic over a mask function: whether it can be true, or false, anywhere in each tile.

Each term is reduced to its least and greatest value in a tile, so no pair is visited. A bound may be loose,
which makes an empty or full tile count as partial, but it is never wrong.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.pair_functions.program import OPERATIONS, ROUNDINGS, Step
from splash_attn.pair_functions.terms import PairFunction, Term, TermKind
from splash_attn.support.rounding import tile_count

_INT32 = np.iinfo(np.int32)
_WIDEST = {"float": (-np.inf, np.inf), "int": (_INT32.min, _INT32.max), "bool": (False, True)}
_DTYPES = {"float": np.float32, "int": np.int32, "bool": np.bool_}
_ROUNDING = 1e-5
"""Floats are widened by this much, since a kernel may fuse or approximate their arithmetic."""


type _Tiles = tuple[np.ndarray, np.ndarray]
"""Rows and columns of tiles, which broadcast together."""


class _Range(NamedTuple):
    """A float that may be NaN has NaN bounds, of which no comparison is sure."""

    low: Any
    high: Any


def live_and_full(
    function: PairFunction, lengths: tuple[int, int], tile: tuple[int, int], at: _Tiles | None = None
) -> tuple[jax.Array, jax.Array]:
    """Whether the function may be true in each tile, or in those `at`, and whether it must be."""
    if at is None:
        rows, columns = (
            np.arange(tile_count(n, size), dtype=np.int32) for n, size in zip(lengths, tile, strict=True)
        )
        at = rows[:, None], columns[None]
    program = function.kernel_program
    ranges: list[_Range] = []
    for step in program.steps:
        if step.operation == "term":
            found = _term_range(function.terms[step.value], lengths, tile, at)  # type: ignore[index]
        elif step.operation == "constant":
            found = _Range(step.value, step.value)
        else:
            found = _step_range(step, *(ranges[number] for number in step.arguments))
        ranges.append(_Range(*(jnp.asarray(bound, _DTYPES[step.kind]) for bound in found)))
    full, live = ranges[program.result]
    return live, full


def _term_range(term: Term, lengths: tuple[int, int], tile: tuple[int, int], at: _Tiles) -> _Range:
    def extreme(reduce: Callable[..., jax.Array]) -> jax.Array:
        if term.kind == TermKind.DISTANCE:
            return _by_distance(reduce, term.values, lengths, tile, at)
        if term.kind == TermKind.SCALAR:
            return jnp.expand_dims(term.values, range(2, 2 + at[0].ndim))
        side = int(term.kind == TermKind.KEY)
        return jnp.take(_in_runs(reduce, term.values, tile[side]), at[side], axis=2, mode="clip")

    return _Range(extreme(jnp.min), extreme(jnp.max))


def _in_runs(reduce: Callable[..., jax.Array], values: jax.Array, size: int, before: int = 0) -> jax.Array:
    padded = jnp.pad(values, [(0, 0), (0, 0), (before, -(before + values.shape[2]) % size)], mode="edge")
    return reduce(padded.reshape(*values.shape[:2], -1, size), axis=-1)


def _by_distance(
    reduce: Callable[..., jax.Array],
    table: jax.Array,
    lengths: tuple[int, int],
    tile: tuple[int, int],
    at: _Tiles,
) -> jax.Array:
    """Tile `(i, j)` reads a stretch of the table that starts at a multiple of the tile sizes' gcd."""
    unit, rows = int(np.gcd(*tile)), tile_count(lengths[0], tile[0])
    before = rows * tile[0] - lengths[0]
    start = (jnp.asarray(at[1] * tile[1]) + jnp.asarray((rows - 1 - at[0]) * tile[0])) // unit
    # The stretch is one short of whole runs, so its last run is reduced without its last value.
    runs = _in_runs(reduce, table, unit, before)
    padded = jnp.pad(
        table, [(0, 0), (0, 0), (before, runs.shape[2] * unit - before - table.shape[2])], mode="edge"
    )
    count = sum(tile) // unit
    windows = np.arange(runs.shape[2])[:, None] + np.arange(count)
    parts = [jnp.take(runs, windows[:, :-1], axis=2, mode="clip")]
    if unit > 1:
        shortened = reduce(padded.reshape(*runs.shape, unit)[..., :-1], axis=-1)
        parts.append(jnp.take(shortened, windows[:, -1:], axis=2, mode="clip"))
    return jnp.take(reduce(jnp.concatenate(parts, axis=-1), axis=-1), start, axis=2, mode="clip")


def _step_range(step: Step, *arguments: _Range) -> _Range:
    first, last = arguments[0], arguments[-1]
    match step.operation:
        case "lt":
            return _Range(first.high < last.low, ~(first.low >= last.high))
        case "le":
            return _Range(first.high <= last.low, ~(first.low > last.high))
        case "eq":
            return _equality(first, last)
        case "ne":
            return _Range(*(~bound for bound in reversed(_equality(first, last))))
        case "not":
            return _Range(~first.high, ~first.low)
        case name if name in ("max", "min") or (name in ("and", "or") and step.kind == "bool"):
            return _Range(*map(OPERATIONS[name], first, last))
        case "where":
            either = _Range(
                jnp.minimum(arguments[1].low, last.low), jnp.maximum(arguments[1].high, last.high)
            )
            return _choose(first.low, arguments[1], _choose(first.high, either, last))
        case "to_float" | "stop_gradient":
            return first
        case name if name in ROUNDINGS:
            return _Range(*map(OPERATIONS[name], first))
        case "abs":
            negated = _arithmetic(step._replace(operation="neg"), first)
            low = jnp.maximum(jnp.maximum(first.low, negated.low), 0)
            may_wrap = step.kind == "int" and negated.low == _INT32.min  # The lowest is its own negation.
            return _choose(may_wrap, negated, _Range(low, jnp.maximum(first.high, negated.high)))
        case "add" | "sub" | "mul" | "neg" | "exp" | "log" | "log1p" | "tanh" | "sqrt":
            return _arithmetic(step, *arguments)
        case "div" | "int_div":
            return _choose((last.low > 0) | (last.high < 0), _arithmetic(step, *arguments), _unknown(step))
    # Nothing is known of the rest, unless their arguments are the same throughout the tile.
    is_fixed = functools.reduce(jnp.logical_and, (x.low == x.high for x in arguments))
    value = OPERATIONS[step.operation](*(x.low for x in arguments))
    return _choose(is_fixed & (step.kind != "float"), _Range(value, value), _unknown(step))


def _arithmetic(step: Step, *arguments: _Range) -> _Range:
    """For an operation that is monotonic in each argument, and so has its extremes at the corners."""
    operation, corners = OPERATIONS[step.operation], list(itertools.product(*arguments))
    values = [operation(*corner) for corner in corners]
    low, high = functools.reduce(jnp.minimum, values), functools.reduce(jnp.maximum, values)
    if step.kind == "float":
        size = functools.reduce(jnp.maximum, map(jnp.abs, (low, high, *corners[0], *corners[-1])))
        # An infinity can make a NaN between the corners, as in `0 * inf`.
        slack = jnp.where(size < np.inf, _ROUNDING * size, np.nan)
        return _Range(low - slack, high + slack)
    if step.operation == "int_div":
        return _Range(low, high)
    sizes = [jnp.abs(operation(*(x.astype(jnp.float32) for x in corner))) for corner in corners]
    may_wrap = functools.reduce(jnp.maximum, sizes) > _INT32.max * (1 - _ROUNDING)
    return _choose(may_wrap, _unknown(step), _Range(low, high))


def _equality(first: _Range, second: _Range) -> _Range:
    always = (first.low == second.high) & (first.high == second.low)
    return _Range(always, ~((first.low > second.high) | (second.low > first.high)))


def _unknown(step: Step) -> _Range:
    return _Range(np.nan, np.nan) if step.kind == "float" else _Range(*_WIDEST[step.kind])


def _choose(condition: Any, first: _Range, second: _Range) -> _Range:
    return _Range(*(jnp.where(condition, a, b) for a, b in zip(first, second, strict=True)))
