"""The arithmetic on a warpgroup's tile of scores. Exponents are base 2, as the hardware's are."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from splash_attn.backends.gpu.fragments import STRIP, across_columns, fold, per_row, zeros
from splash_attn.backends.gpu.plan import Plan
from splash_attn.backends.tile.scoring import LOG2_E, below, exp
from splash_attn.scoring.scoring import Scoring

HUGE = 1e38
"""Stands in for infinity where two infinities would otherwise be subtracted."""
LARGEST_SUMS = {"float16": 2.0**14, "bfloat16": 2.0**32}
"""Of a thread's weights in one row of a tile. A weight must fit the dtype, and its products a float32."""
_HEADROOM = 2.0
"""A row keeps its old max until a logit passes it by this much, so that most steps rescale nothing. With
more, a weight that is rounded could outweigh the row max's own by far: see `Rounding`."""
DOMINANT = 2.0
"""Times the sum of a row's earlier weights, the largest weight whose rounding may go uncounted."""
_MOST_LIFT = 32
_COARSE = 2.0**24
"""From here on, float32's steps are 2 or more."""


def exponent_factor(scoring: Scoring) -> float:
    """A logit, in base 2, is this times a score. It is positive, and is applied late."""
    return LOG2_E * scoring.unit


def weights_of(scoring: Scoring, scores: jax.Array, shift: jax.Array, remainder: Any = None) -> jax.Array:
    """`shift` is in base 2. Beside a `remainder`, which is in base 2, it is the natural logsumexp."""
    if remainder is None:
        return jnp.exp2(scores * exponent_factor(scoring) - shift)
    return jnp.exp2(below(scores * scoring.unit, shift) * LOG2_E - remainder)


def times_slope(scoring: Scoring, weights: jax.Array, scores: jax.Array) -> jax.Array:
    """The slope is taken as 0 at a masked score of -inf."""
    return weights if scoring.is_linear else weights * jnp.maximum(scoring.slope(scores), 0.0)


class Rounding(NamedTuple):
    """What rounding a row's dominant weights to 16 bits has added to their sum, for `Outputs.out_remainder`.

    The weight at the row max is exactly 1. But one far above a kept max is rounded, which scales nearly the
    whole output. Counting every tile's rounding would cost a sixth of the pass, so few tiles are counted.
    """

    excess: jax.Array
    total: jax.Array
    """The row's sum of weights when it was last counted."""


class RunningSoftmax(NamedTuple):
    """Each row's max in base 2, and its sum of weights, spread over a strip until the end."""

    row_max: jax.Array
    sums: jax.Array
    top: jax.Array | None
    """The largest score, if the call returns it. The row max may lag behind it."""
    rounding: Rounding | None
    tangent_sums: tuple[jax.Array, ...] = ()
    """Of the weights times their logits' tangents: as they are, and as rounded for the product."""
    scale: jax.Array | None = None
    """Each row's scores have yet to be multiplied by it. It is positive, and makes no logit coarse."""

    def update(self, scores: jax.Array, scoring: Scoring) -> tuple[RunningSoftmax, jax.Array, jax.Array]:
        """Also returns the tile's weights, and the factor by which each row's earlier weights shrink."""
        # A fused multiply-add keeps what rounding the row max dropped, which in a huge one would overflow the
        # exponential. Such a row takes the next power of two as its factor, and its products are exact.
        factor, top = exponent_factor(scoring), fold(lax.max, scores).max(axis=1)
        top = top if self.scale is None else top * self.scale
        row_max = self._lifted(top * _if_coarse(top * factor, _power_of_two(factor), factor))
        row_max = jnp.where(row_max > self.row_max + _HEADROOM, row_max, self.row_max)
        weights = self._replace(row_max=row_max)._weights(scores, scoring)
        return self._with(top, row_max, weights, jnp.exp2(self.row_max - row_max))

    def at_same_max(self, scores: jax.Array, scoring: Scoring) -> tuple[jax.Array, jax.Array]:
        """A tile's weights and their sums, without its maximum. They stand within `LARGEST_SUMS`."""
        weights = self._weights(scores, scoring)
        return weights, fold(lax.add, weights)

    def _lifted(self, row_max: jax.Array) -> jax.Array:
        return row_max

    def _weights(self, scores: jax.Array, scoring: Scoring) -> jax.Array:
        factor, width = exponent_factor(scoring), scores.shape[1]
        factors = _if_coarse(self.row_max, _power_of_two(factor), factor)
        factors = factors if self.scale is None else factors * self.scale
        return jnp.exp2(scores * across_columns(factors, width) - across_columns(self.row_max, width))

    def _with(
        self, top: jax.Array, row_max: jax.Array, weights: jax.Array, shrink: jax.Array
    ) -> tuple[Any, jax.Array, jax.Array]:
        sums = self.sums * across_columns(shrink, STRIP) + fold(lax.add, weights)
        largest = None if self.top is None else jnp.maximum(self.top, top)
        rounding = self.rounding and Rounding(self.rounding.excess * shrink, sums.sum(axis=1))
        tangent_sums = tuple(x * across_columns(shrink, STRIP) for x in self.tangent_sums)
        return type(self)(row_max, sums, largest, rounding, tangent_sums, self.scale), weights, shrink

    def with_tangent(
        self, weights: jax.Array, d_logits: jax.Array, plan: Plan
    ) -> tuple[RunningSoftmax, jax.Array]:
        """Counts a tile after `update`, and returns the tangent of its weights."""
        moved = jnp.where(weights == 0, 0.0, weights * d_logits)
        # Where a row attends to few keys, the output's share all but cancels these, if it is rounded alike.
        rounded = moved if plan.is_exact else moved.astype(plan.dtype).astype(jnp.float32)
        sums = (x + fold(lax.add, y) for x, y in zip(self.tangent_sums, (moved, rounded), strict=True))
        return self._replace(tangent_sums=tuple(sums)), rounded

    def with_rounding_of(self, rounded: jax.Array, sums: jax.Array) -> RunningSoftmax:
        """Counts a tile whose weights, with these `sums`, have been added already."""
        assert self.rounding is not None
        excess = (fold(lax.add, rounded.astype(jnp.float32)) - sums).sum(axis=1)
        return self._replace(rounding=Rounding(self.rounding.excess + excess, self.sums.sum(axis=1)))

    def natural_max(self, scoring: Scoring) -> jax.Array:
        return self.row_max * _if_coarse(
            self.row_max, scoring.unit / _power_of_two(exponent_factor(scoring)), 1 / LOG2_E
        )

    def finish(self, scoring: Scoring, sink: jax.Array | None) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The factor that normalises each row (0 for one that saw nothing), its natural logsumexp, and
        what rounding that lost."""
        row_max, total = self.natural_max(scoring), self.sums.sum(axis=1)
        shrink: jax.Array | float = 1.0
        if sink is not None:
            lower, row_max = jnp.minimum(row_max, sink), jnp.maximum(row_max, sink)
            ratio = exp(lower - row_max)
            shrink = jnp.where(row_max > sink, 1.0, ratio)
            total = total * shrink + jnp.where(row_max > sink, ratio, 1.0)
        logsumexp = row_max + jnp.log(total)
        remainder = jnp.where(total == 0, 0.0, (row_max - logsumexp) + jnp.log(total))
        return jnp.where(total == 0, 0.0, shrink / total), logsumexp, remainder


class LiftedSoftmax(RunningSoftmax):
    """For a row max that is kept, and weights with bfloat16's range. A large logit promises a wide spread,
    so the max is set higher still, by whole bits, and later tiles seldom need a second try."""

    def _lifted(self, row_max: jax.Array) -> jax.Array:
        size = abs(row_max)
        bits = jnp.minimum(size / 2, _MOST_LIFT).astype(jnp.int32).astype(jnp.float32)
        return jnp.where(size < _COARSE / 2, row_max + bits, row_max)


class ExactSoftmax(RunningSoftmax):
    """The row max is a natural logit, rounded as in plain attention, for three more instructions a pair."""

    def update(self, scores: jax.Array, scoring: Scoring) -> tuple[RunningSoftmax, jax.Array, jax.Array]:
        top = fold(lax.max, scores).max(axis=1)
        row_max = jnp.maximum(self.row_max, top * scoring.unit)
        shift = across_columns(row_max, scores.shape[1])
        weights = exp(below(scores * scoring.unit, shift))
        return self._with(top, row_max, weights, exp(self.row_max - row_max))

    def natural_max(self, scoring: Scoring) -> jax.Array:
        return self.row_max


class LogitSoftmax(ExactSoftmax):
    """For a score function's logits. Those can be too large to multiply before the row max is subtracted."""

    def update(self, scores: jax.Array, scoring: Scoring) -> tuple[RunningSoftmax, jax.Array, jax.Array]:
        top = fold(lax.max, scores).max(axis=1)
        row_max = jnp.where(top > self.row_max + _HEADROOM / LOG2_E, top, self.row_max)
        weights = self._replace(row_max=row_max)._weights(scores, scoring)
        return self._with(top, row_max, weights, exp(self.row_max - row_max))

    def _weights(self, scores: jax.Array, scoring: Scoring) -> jax.Array:
        return exp(scores - across_columns(self.row_max, scores.shape[1]))


def empty_softmax(plan: Plan, usual: type[RunningSoftmax] = RunningSoftmax) -> RunningSoftmax:
    has_function = plan.features.program is not None
    # A tangent needs a dominant weight to be exactly 1, which only the true row max makes it.
    kind = ExactSoftmax if plan.is_exact or any(plan.moving) else LogitSoftmax if has_function else usual
    row_max = per_row(float(np.finfo(np.float32).min) if has_function else -HUGE)
    sums = zeros(STRIP)
    top = per_row(-math.inf) if plan.features.returns_max_logit else None
    rounding = Rounding(per_row(0), per_row(0)) if plan.tracks_rounding else None
    return kind(row_max, sums, top, rounding, (sums, sums) * plan.moving.logits)


def _if_coarse(logits: jax.Array, coarse: float, otherwise: float) -> jax.Array:
    return jnp.where(abs(logits) > _COARSE, per_row(coarse), per_row(otherwise))


def _power_of_two(least: float) -> float:
    return 2.0 ** math.ceil(math.log2(least))
