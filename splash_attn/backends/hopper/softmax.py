"""The arithmetic on a warpgroup's tile of scores. Exponents are base 2, as the hardware's are."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.backends.hopper.plan import ROWS
from splash_attn.scoring.scoring import Scoring

LOG2_E = math.log2(math.e)
PER_ROW = plgpu.Layout.WGMMA.reduce(1)
PER_COLUMN = plgpu.Layout.WGMMA.reduce(0)
STRIP = 8
"""The columns in which each thread has one pair of values a row."""
HUGE = 1e38
"""Stands in for infinity where two infinities would otherwise be subtracted."""
_HEADROOM = 8.0
"""A row keeps its old peak until a logit passes it by this much, so that most steps rescale nothing."""


def across_columns(per_row: jax.Array, width: int) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_row, (ROWS, width), [0]), plgpu.Layout.WGMMA)


def across_rows(per_column: jax.Array) -> jax.Array:
    return plgpu.layout_cast(
        lax.broadcast_in_dim(per_column, (ROWS, *per_column.shape), [1]), plgpu.Layout.WGMMA
    )


def exponent_factor(scoring: Scoring) -> float:
    """A logit, in base 2, is this times a score. It is positive, and is applied late."""
    return LOG2_E * scoring.unit


def weights_of(scoring: Scoring, scores: jax.Array, shift: jax.Array) -> jax.Array:
    return jnp.exp2(scores * exponent_factor(scoring) - shift)


def times_slope(scoring: Scoring, weights: jax.Array, scores: jax.Array) -> jax.Array:
    """The slope is taken as 0 at a masked score of -inf."""
    return weights if scoring.is_linear else weights * jnp.maximum(scoring.slope(scores), 0.0)


class RunningSoftmax(NamedTuple):
    """Each row's peak logit, and its sum of weights, which stays spread over a strip until the end."""

    peak: jax.Array
    sums: jax.Array

    @classmethod
    def empty(cls) -> RunningSoftmax:
        peak = plgpu.layout_cast(jnp.full(ROWS, -HUGE, jnp.float32), PER_ROW)
        return cls(peak, plgpu.layout_cast(jnp.zeros((ROWS, STRIP), jnp.float32), plgpu.Layout.WGMMA))

    def update(self, scores: jax.Array, scoring: Scoring) -> tuple[RunningSoftmax, jax.Array, jax.Array]:
        """Also returns the tile's weights, and the factor by which each row's earlier weights shrink."""
        peak = _fold(lax.max, scores).max(axis=1) * exponent_factor(scoring)
        peak = jnp.where(peak > self.peak + _HEADROOM, peak, self.peak)
        shrink = jnp.exp2(self.peak - peak)
        weights = weights_of(scoring, scores, across_columns(peak, scores.shape[1]))
        sums = self.sums * across_columns(shrink, STRIP) + _fold(lax.add, weights)
        return RunningSoftmax(peak, sums), weights, shrink

    def finish(self, sink: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """The factor that normalises each row (0 for one that saw nothing), and its natural logsumexp."""
        peak, total = self.peak, self.sums.sum(axis=1)
        shrink: jax.Array | float = 1.0
        if sink is not None:
            peak = jnp.maximum(peak, sink * LOG2_E)
            shrink = jnp.exp2(self.peak - peak)
            total = total * shrink + jnp.exp2(sink * LOG2_E - peak)
        return jnp.where(total == 0, 0.0, shrink / total), peak / LOG2_E + jnp.log(total)


def _fold(combine: Callable[[jax.Array, jax.Array], jax.Array], tile: jax.Array) -> jax.Array:
    """Reduces to one strip, which needs no exchange between threads."""
    strips = [lax.slice(tile, (0, left), (ROWS, left + STRIP)) for left in range(0, tile.shape[1], STRIP)]
    return functools.reduce(combine, strips)
