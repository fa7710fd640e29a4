"""Passes a `Scoring`'s arrays to a kernel, and applies it there to the pieces of a tile."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from splash_attn.backends.tile.scoring import Scored, kept
from splash_attn.backends.tpu.grid import Grid
from splash_attn.backends.tpu.term_operands import TermReader, Tile, term_operands
from splash_attn.backends.tpu.tile_math import Piece
from splash_attn.pair_functions.terms import Term
from splash_attn.scoring.scoring import Scoring


class ScoringOperands(NamedTuple):
    """Arrays, their block specs or their refs."""

    terms: Any
    seeds: Any
    tangents: Any
    """Of the terms that need a gradient, in the tangent pass."""


def prepare_scoring(
    scoring: Scoring, grid: Grid, tangents: Sequence[jax.Array] = ()
) -> tuple[ScoringOperands, ScoringOperands]:
    """The arrays, and their specs."""
    moved = [
        dataclasses.replace(x, values=y) for x, y in zip(_moving(scoring).values(), tangents, strict=False)
    ]
    arrays, specs = zip(*(term_operands(x, grid) for x in (scoring.terms, scoring.seeds, moved)), strict=True)
    return ScoringOperands(*arrays), ScoringOperands(*specs)


def _moving(scoring: Scoring) -> dict[int, Term]:
    return {number: term for number, term in enumerate(scoring.terms) if term.needs_gradient}


class TileScoring:
    def __init__(
        self, scoring: Scoring, refs: ScoringOperands, tile: Tile, allowed: jax.Array | None
    ) -> None:
        self._scoring, self._allowed = scoring, allowed
        self._terms = TermReader(scoring.terms, refs.terms, tile)
        self._seeds = TermReader(scoring.seeds, refs.seeds, tile)
        self._tangents = TermReader([*_moving(scoring).values()], refs.tangents, tile)

    def score(self, piece: Piece, products: jax.Array) -> Scored:
        read_term = functools.partial(self._terms, piece)
        return Scored.of(self._scoring, products, read_term, lambda x: piece.mask(x, self._allowed))

    def tangent(self, piece: Piece, scored: Scored, d_products: jax.Array | None) -> jax.Array:
        d_terms = {term: self._tangents(piece, n) for n, term in enumerate(_moving(self._scoring))}
        return scored.tangent(d_products, d_terms)

    def drop(self, piece: Piece, weights: jax.Array) -> jax.Array:
        return kept(self._scoring.dropout, functools.partial(self._seeds, piece), weights)
