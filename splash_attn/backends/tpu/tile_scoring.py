"""Applies a `Scoring` to the pieces of a tile: the soft cap, the score function, the mask and dropout."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from splash_attn.backends.tpu.grid import Grid
from splash_attn.backends.tpu.term_operands import TermReader, Tile, term_operands
from splash_attn.backends.tpu.tile_math import Piece
from splash_attn.pair_functions.program import Program
from splash_attn.pair_functions.terms import Term
from splash_attn.scoring.scoring import Scoring


class ScoringOperands(NamedTuple):
    """Arrays, their block specs or their refs."""

    terms: Any
    seeds: Any


def prepare_scoring(scoring: Scoring, grid: Grid) -> tuple[ScoringOperands, ScoringOperands]:
    """The arrays, and their specs."""
    arrays, specs = zip(term_operands(scoring.terms, grid), term_operands(_seeds(scoring), grid), strict=True)
    return ScoringOperands(*arrays), ScoringOperands(*specs)


def logit_unit(scoring: Scoring) -> float:
    """A kernel holds logits divided by this, so that the scale can ride on the exponent's multiply."""
    return scoring.unit if scoring.function is None else 1.0


class TileScoring:
    def __init__(
        self, scoring: Scoring, refs: ScoringOperands, tile: Tile, allowed: jax.Array | None
    ) -> None:
        self._scoring, self._allowed = scoring, allowed
        self._terms = TermReader(scoring.terms, refs.terms, tile)
        self._seeds = TermReader(_seeds(scoring), refs.seeds, tile)

    def score(self, piece: Piece, products: jax.Array) -> Scored:
        scoring = self._scoring
        scores = scoring.scores(products)
        if scoring.function is None:
            return Scored(scoring, scores, piece.mask(scores, self._allowed))
        program = _program(scoring)
        value_of = program.evaluator(scores * scoring.unit, functools.partial(self._terms, piece))
        logits = jnp.broadcast_to(value_of(program.result), scores.shape)
        return Scored(scoring, scores, piece.mask(logits, self._allowed), value_of)

    def drop(self, piece: Piece, weights: jax.Array) -> jax.Array:
        """Zeroes the weights that dropout takes. The gain on the rest is left to the caller."""
        if (dropout := self._scoring.dropout) is None:
            return weights
        return jnp.where(dropout.keeps(self._seeds(piece, 0), self._seeds(piece, 1)), weights, 0.0)


@dataclasses.dataclass(frozen=True)
class Scored:
    """One piece's logits, and the way back from their gradients."""

    scoring: Scoring
    scores: jax.Array
    logits: jax.Array
    """In units of `logit_unit`, and -inf where masked."""
    value_of: Callable[[int], Any] | None = None

    def score_gradient(self, d_logits: jax.Array) -> jax.Array:
        """By the scaled products."""
        if self.value_of is not None:
            d_logits = self._times_slope(_program(self.scoring).score_slope, d_logits)
        return d_logits if self.scoring.is_linear else d_logits * self.scoring.slope(self.scores)

    def term_gradient(self, number: int, d_logits: jax.Array) -> jax.Array:
        return self._times_slope(_program(self.scoring).term_slopes[number], d_logits)

    def _times_slope(self, step: int | None, d_logits: jax.Array) -> jax.Array:
        assert self.value_of is not None and step is not None
        if _program(self.scoring).is_constant(step, 1):
            return d_logits
        # A masked pair's gradient is 0 already, but its slope may be NaN.
        return jnp.where(self.logits == -jnp.inf, 0.0, d_logits * self.value_of(step))


def _program(scoring: Scoring) -> Program:
    assert scoring.function is not None and isinstance(scoring.function.program, Program)
    return scoring.function.program


def _seeds(scoring: Scoring) -> tuple[Term, ...]:
    return () if scoring.dropout is None else (scoring.dropout.query_seeds, scoring.dropout.key_seeds)
