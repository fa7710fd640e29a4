"""Visits the live tiles of each row of tiles, and works out their logits."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.core.backend import Inputs, Settings
from splash_attn.masks import schedule, tiles
from splash_attn.masks.live_tiles import live_tiles
from splash_attn.masks.pattern import KeyIntervals, Pattern, TileKind
from splash_attn.pair_functions.evaluation import apply_to_tile
from splash_attn.pair_functions.terms import Term, TermKind, on_pairs
from splash_attn.support.rounding import tile_count


class _Tile(NamedTuple):
    """One tile's operands, as `[batch or 1, heads or 1, queries or keys, ...]`.

    Outside the loops, the arrays of the queries lead with an axis of rows, and those of keys with columns.
    """

    q: Any
    k: Any
    v: Any
    intervals: KeyIntervals
    segments: Any
    stored_index: Any
    score_terms: list[Any]
    mask_terms: list[Any]
    seeds: list[Any]


def fold_tiles(
    step: Callable[..., Any],
    state: Any,
    inputs: Inputs,
    settings: Settings,
    precision: jax.lax.Precision,
    *per_query: Any,
) -> Any:
    """Runs `state = step(state, logits, times_values, *per_query)` along each row of tiles.

    `times_values` applies dropout to a tile's weights, and multiplies them by its values.
    """
    pattern, scoring, sizes = inputs.pattern, inputs.scoring, settings.block_sizes
    cutter = _Cutter(pattern, min(sizes.block_q, pattern.q_len), min(sizes.block_kv, pattern.kv_len))
    visited, is_live = _visits(pattern, cutter.block_q, cutter.block_kv)
    stored = schedule.stored_tiles(pattern, cutter.block_q, cutter.block_kv, visited)
    dropout = scoring.dropout
    operands = _Tile(
        cutter.queries(inputs.q),
        cutter.keys(inputs.k),
        cutter.keys(inputs.v),
        KeyIntervals(*(cutter.queries(jnp.asarray(bound)) for bound in pattern.visible_keys())),  # type: ignore[arg-type]
        pattern.segments and (cutter.queries(pattern.segments.q), cutter.keys(pattern.segments.kv)),
        stored and _Cut(by_tile=lambda row, _: jnp.moveaxis(jnp.asarray(stored.index)[:, :, row], 2, 0)),
        [cutter.term(term) for term in scoring.terms],
        [cutter.term(term) for term in (pattern.function.terms if pattern.function else ())],
        [cutter.term(term) for term in (() if dropout is None else (dropout.query_seeds, dropout.key_seeds))],
    )
    cuts: list[_Cut]
    structure: Any
    cuts, structure = jax.tree.flatten(operands)

    def visit_tile(state: Any, per_query: Any, tile: _Tile, row: jax.Array, column: jax.Array) -> Any:
        def on_tile(terms: Any, values: list[Any]) -> list[jax.Array]:
            return [on_pairs(term.kind, x, cutter.block_q) for term, x in zip(terms, values, strict=True)]

        queries, keys = cutter.positions(row, column)
        allowed = (keys >= tile.intervals.start[..., None]) & (keys < tile.intervals.stop[..., None])
        if tile.segments is not None:
            allowed &= tile.segments[0][..., :, None] == tile.segments[1][..., None, :]
        if stored is not None:
            allowed &= jnp.asarray(stored.tiles)[tile.stored_index]
        if pattern.blocks is not None:
            allowed &= pattern.blocks.at(queries, keys)
        if pattern.function is not None:
            allowed &= apply_to_tile(pattern.function, None, on_tile(pattern.function.terms, tile.mask_terms))

        logits = scoring.scores(_grouped_dot(precision, tile.q, tile.k, axis=3)) * scoring.unit
        if scoring.function is not None:
            logits = apply_to_tile(
                scoring.function, logits, on_tile(scoring.terms, tile.score_terms), allowed
            )

        def times_values(weights: jax.Array) -> jax.Array:
            if dropout is not None:
                kept = dropout.keeps(*on_tile((dropout.query_seeds, dropout.key_seeds), tile.seeds))
                weights = jnp.where(kept, weights * dropout.gain, 0)
            return _grouped_dot(precision, weights, tile.v, axis=2)

        return step(state, jnp.where(allowed, logits, -jnp.inf), times_values, *per_query)

    def visit_row(arguments: Any) -> Any:
        state, per_query, own, row, (columns, is_live) = arguments

        def visit_if_live(state: Any, visit: Any) -> tuple[Any, None]:
            is_live, column, visited = visit
            tile = structure.unflatten(cut.in_tile(*x) for cut, *x in zip(cuts, own, visited, strict=True))
            return jax.lax.cond(
                is_live, visit_tile, lambda state, *_: state, state, per_query, tile, row, column
            ), None

        # One gather for the row: a slice for each tile would have a gradient as long as all the keys.
        visited = [cut.visited(x, row, columns) for cut, x in zip(cuts, own, strict=True)]
        return jax.lax.scan(_recomputed(visit_if_live), state, (is_live, columns, visited))[0]

    by_row = (*_split((state, per_query), cutter.block_q), [cut.by_row for cut in cuts])
    rows = jax.lax.map(_recomputed(visit_row), (*by_row, visited.rows[:, 0], (visited.columns, is_live)))
    return jax.tree.map(lambda x: _join(x, pattern.q_len), rows)


@dataclasses.dataclass(frozen=True, eq=False)
class _Cut:
    """An operand in the form that the loops take it. One of the first four is set."""

    by_row: Any = None
    by_column: Any = None
    by_tile: Callable[[jax.Array, jax.Array], jax.Array] | None = None
    """Takes a row and its columns."""
    whole: Any = None
    has_columns: bool = False
    """Whether each row of `by_row` is in columns too."""

    def visited(self, own_row: Any, row: jax.Array, columns: jax.Array) -> Any:
        if self.by_tile is not None:
            return self.by_tile(row, columns)
        source = own_row if self.has_columns else self.by_column
        return None if source is None else source.take(columns, axis=0, mode="clip")

    def in_tile(self, own_row: Any, visited: Any) -> jax.Array:
        return next(x for x in (visited, own_row, self.whole) if x is not None)


@dataclasses.dataclass(frozen=True)
class _Cutter:
    pattern: Pattern
    block_q: int
    block_kv: int

    def queries(self, array: jax.Array) -> _Cut:
        return _Cut(by_row=_split(array, self.block_q))

    def keys(self, array: jax.Array) -> _Cut:
        return _Cut(by_column=_split(array, self.block_kv))

    def term(self, term: Term) -> _Cut:
        match term.kind:
            case TermKind.QUERY:
                return self.queries(term.values)
            case TermKind.KEY:
                return self.keys(term.values)
            case TermKind.DISTANCE:
                return _Cut(by_tile=functools.partial(self._diagonals, term.values))
            case TermKind.PAIR:
                by_column = _split(term.values.mT, self.block_kv)
                by_row = jax.vmap(lambda x: _split(x.mT, self.block_q), out_axes=1)(by_column)
                return _Cut(by_row=by_row, has_columns=True)
        return _Cut(whole=term.values)

    def positions(self, row: jax.Array, column: jax.Array) -> tuple[jax.Array, jax.Array]:
        queries, keys = (jnp.arange(size, dtype=jnp.int32) for size in (self.block_q, self.block_kv))
        return (row * self.block_q + queries)[:, None], column * self.block_kv + keys

    def _diagonals(self, table: jax.Array, row: jax.Array, columns: jax.Array) -> jax.Array:
        first = columns[:, None] * self.block_kv - (row + 1) * self.block_q + self.pattern.q_len
        distances = first + jnp.arange(self.block_q + self.block_kv - 1, dtype=jnp.int32)
        return jnp.moveaxis(table.take(distances, axis=2, mode="clip"), 2, 0)


def _recomputed[Function: Callable[..., Any]](function: Function) -> Any:
    return jax.checkpoint(function, prevent_cse=False)


def _grouped_dot(
    precision: jax.lax.Precision, per_query: jax.Array, per_key: jax.Array, axis: int
) -> jax.Array:
    """Contracts `per_query`'s last axis with `axis` of the kv head that each query head shares."""
    stacked = per_query.reshape(*per_key.shape[:2], -1, per_query.shape[-1])
    product = jax.lax.dot_general(stacked, per_key, (((3,), (axis,)), ((0, 1), (0, 1))), precision=precision)
    return product.reshape(*per_query.shape[:3], -1)


def _visits(pattern: Pattern, block_q: int, block_kv: int) -> tuple[tiles.TileIndices, Any]:
    """`[rows, steps]`: the tiles that the fixed part leaves live, and whether the whole pattern does."""
    rows, columns = live_tiles(pattern, block_q, block_kv)
    counts = np.bincount(rows, minlength=tile_count(pattern.q_len, block_q))
    is_listed = np.arange(counts.max(initial=1)) < counts[:, None]
    visited = tiles.TileIndices(
        np.arange(len(counts), dtype=np.int32)[:, None], np.zeros(is_listed.shape, np.int32)
    )
    visited.columns[is_listed] = columns
    if not jax.tree.leaves(pattern):
        return visited, is_listed
    kinds = tiles.tile_kinds(pattern, block_q, block_kv, visited)
    return visited, _any_under_vmap((kinds != TileKind.EMPTY.value).any(axis=(0, 1))) & is_listed


@jax.custom_batching.custom_vmap
def _any_under_vmap(flags: jax.Array) -> jax.Array:
    """`vmap` turns a branch on a mapped flag into a select, which skips nothing and has no transpose."""
    return flags


@_any_under_vmap.def_vmap
def _any_over_mapped_axis(size: int, is_mapped: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return _any_under_vmap(flags.any(0) if is_mapped[0] else flags), False


def _split(arrays: Any, block: int) -> Any:
    """`[batch, heads, length, ...]` to `[tiles, batch, heads, block, ...]`, padded with zeros."""

    def split(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, -x.shape[2] % block if axis == 2 else 0) for axis in range(x.ndim)])
        return jnp.moveaxis(x.reshape(*x.shape[:2], -1, block, *x.shape[3:]), 2, 0)

    return jax.tree.map(split, arrays)


def _join(x: jax.Array, length: int) -> jax.Array:
    return jnp.moveaxis(x, 0, 2).reshape(*x.shape[1:3], -1, x.shape[-1])[:, :, :length]
