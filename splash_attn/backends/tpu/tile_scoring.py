"""Passes a `Scoring`'s arrays to a kernel, and applies it there to the pieces of a tile."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax

from splash_attn.backends.tile.scoring import Scored, kept
from splash_attn.backends.tpu.grid import Grid
from splash_attn.backends.tpu.term_operands import TermReader, Tile, term_operands
from splash_attn.backends.tpu.tile_math import Piece
from splash_attn.scoring.scoring import Scoring


class ScoringOperands(NamedTuple):
    """Arrays, their block specs or their refs."""

    terms: Any
    seeds: Any


def prepare_scoring(scoring: Scoring, grid: Grid) -> tuple[ScoringOperands, ScoringOperands]:
    """The arrays, and their specs."""
    arrays, specs = zip(term_operands(scoring.terms, grid), term_operands(scoring.seeds, grid), strict=True)
    return ScoringOperands(*arrays), ScoringOperands(*specs)


class TileScoring:
    def __init__(
        self, scoring: Scoring, refs: ScoringOperands, tile: Tile, allowed: jax.Array | None
    ) -> None:
        self._scoring, self._allowed = scoring, allowed
        self._terms = TermReader(scoring.terms, refs.terms, tile)
        self._seeds = TermReader(scoring.seeds, refs.seeds, tile)

    def score(self, piece: Piece, products: jax.Array) -> Scored:
        read_term = functools.partial(self._terms, piece)
        return Scored.of(self._scoring, products, read_term, lambda x: piece.mask(x, self._allowed))

    def drop(self, piece: Piece, weights: jax.Array) -> jax.Array:
        return kept(self._scoring.dropout, functools.partial(self._seeds, piece), weights)
