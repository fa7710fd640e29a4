"""The arithmetic on a warpgroup's tile of scores. Exponents are base 2, as the hardware's are."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.backends.hopper.plan import ROWS, Plan
from splash_attn.backends.hopper.smem import Ref
from splash_attn.scoring.scoring import Scoring

LOG2_E = math.log2(math.e)
PER_ROW = plgpu.Layout.WGMMA.reduce(1)
PER_COLUMN = plgpu.Layout.WGMMA.reduce(0)
STRIP = 8
"""The columns in which each thread has one pair of values a row."""
HUGE = 1e38
"""Stands in for infinity where two infinities would otherwise be subtracted."""
LARGEST_SUMS = {"float16": 2.0**14, "bfloat16": 2.0**32}
"""Of a thread's weights in one row of a tile. A weight must fit the dtype, and its products a float32."""
_HEADROOM = 2.0
"""A row keeps its old peak until a logit passes it by this much, so that most steps rescale nothing. With
more, a weight that is rounded could outweigh the peak's own by far: see `Rounding`."""
DOMINANT = 2.0
"""Times the sum of a row's earlier weights, the largest weight whose rounding may go uncounted."""
_COARSE = 2.0**24
"""From here on, float32's steps are 2 or more."""


def across_columns(per_row: jax.Array, width: int) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_row, (ROWS, width), [0]), plgpu.Layout.WGMMA)


def across_rows(per_column: jax.Array) -> jax.Array:
    return plgpu.layout_cast(
        lax.broadcast_in_dim(per_column, (ROWS, *per_column.shape), [1]), plgpu.Layout.WGMMA
    )


def load_across(vector: Ref, first: Any, axis: int, width: int) -> jax.Array:
    """A tile whose rows (`axis` 0) or columns hold the values of `vector` from `first` on."""
    if axis == 0:
        return across_columns(
            plgpu.load(vector.at[pl.ds(first, ROWS)], layout=PER_ROW, optimized=False), width
        )
    return across_rows(plgpu.load(vector.at[pl.ds(first, width)], layout=PER_COLUMN, optimized=False))


def exponent_factor(scoring: Scoring) -> float:
    """A logit, in base 2, is this times a score. It is positive, and is applied late."""
    return LOG2_E * scoring.unit


def weights_of(scoring: Scoring, scores: jax.Array, shift: jax.Array, remainder: Any = None) -> jax.Array:
    """`shift` is in base 2. Beside a `remainder`, which is in base 2, it is the natural logsumexp."""
    if remainder is None:
        return jnp.exp2(scores * exponent_factor(scoring) - shift)
    return jnp.exp2(_below(scoring, scores, shift) * LOG2_E - remainder)


def _below(scoring: Scoring, scores: jax.Array, peak: jax.Array) -> jax.Array:
    """The minimum keeps the product from fusing with the difference, so both passes round a logit alike."""
    return jnp.minimum(scores * scoring.unit, peak) - peak


def times_slope(scoring: Scoring, weights: jax.Array, scores: jax.Array) -> jax.Array:
    """The slope is taken as 0 at a masked score of -inf."""
    return weights if scoring.is_linear else weights * jnp.maximum(scoring.slope(scores), 0.0)


class Rounding(NamedTuple):
    """What rounding a row's dominant weights to 16 bits has added to their sum, for `Outputs.out_remainder`.

    The weight at the peak is exactly 1. But one far above a kept peak is rounded, which scales nearly the
    whole output. Counting every tile's rounding would cost a sixth of the pass, so few tiles are counted.
    """

    excess: jax.Array
    total: jax.Array
    """The row's sum of weights when it was last counted."""


class RunningSoftmax(NamedTuple):
    """Each row's peak logit in base 2, and its sum of weights, spread over a strip until the end."""

    peak: jax.Array
    sums: jax.Array
    top: jax.Array | None
    """The largest score, if the call returns it. The peak may lag behind it."""
    rounding: Rounding | None

    def update(self, scores: jax.Array, scoring: Scoring) -> tuple[RunningSoftmax, jax.Array, jax.Array]:
        """Also returns the tile's weights, and the factor by which each row's earlier weights shrink."""
        # A fused multiply-add keeps what rounding the peak dropped, which in a huge one would overflow the
        # exponential. Such a row takes the next power of two as its factor, and its products are exact.
        factor, top = exponent_factor(scoring), _fold(lax.max, scores).max(axis=1)
        peak = top * _if_coarse(top * factor, _power_of_two(factor), factor)
        peak = jnp.where(peak > self.peak + _HEADROOM, peak, self.peak)
        return self._with(top, peak, _weights_under(peak, scores, factor), jnp.exp2(self.peak - peak))

    def at_same_peak(self, scores: jax.Array, scoring: Scoring) -> tuple[jax.Array, jax.Array]:
        """A tile's weights and their sums, without its maximum. They stand within `LARGEST_SUMS`."""
        weights = _weights_under(self.peak, scores, exponent_factor(scoring))
        return weights, _fold(lax.add, weights)

    def _with(
        self, top: jax.Array, peak: jax.Array, weights: jax.Array, shrink: jax.Array
    ) -> tuple[Any, jax.Array, jax.Array]:
        sums = self.sums * across_columns(shrink, STRIP) + _fold(lax.add, weights)
        top = None if self.top is None else jnp.maximum(self.top, top)
        rounding = self.rounding and Rounding(self.rounding.excess * shrink, sums.sum(axis=1))
        return type(self)(peak, sums, top, rounding), weights, shrink

    def with_rounding_of(self, rounded: jax.Array, sums: jax.Array) -> RunningSoftmax:
        """Counts a tile whose weights, with these `sums`, have been added already."""
        assert self.rounding is not None
        excess = (_fold(lax.add, rounded.astype(jnp.float32)) - sums).sum(axis=1)
        return self._replace(rounding=Rounding(self.rounding.excess + excess, self.sums.sum(axis=1)))

    def natural_peak(self, scoring: Scoring) -> jax.Array:
        return self.peak * _if_coarse(
            self.peak, scoring.unit / _power_of_two(exponent_factor(scoring)), 1 / LOG2_E
        )

    def finish(self, scoring: Scoring, sink: jax.Array | None) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The factor that normalises each row (0 for one that saw nothing), its natural logsumexp, and
        what rounding that lost."""
        peak, total = self.natural_peak(scoring), self.sums.sum(axis=1)
        shrink: jax.Array | float = 1.0
        if sink is not None:
            lower, peak = jnp.minimum(peak, sink), jnp.maximum(peak, sink)
            ratio = jnp.exp2((lower - peak) * LOG2_E)
            shrink = jnp.where(peak > sink, 1.0, ratio)
            total = total * shrink + jnp.where(peak > sink, ratio, 1.0)
        logsumexp = peak + jnp.log(total)
        remainder = jnp.where(total == 0, 0.0, (peak - logsumexp) + jnp.log(total))
        return jnp.where(total == 0, 0.0, shrink / total), logsumexp, remainder


class ExactSoftmax(RunningSoftmax):
    """The peak is a natural logit, rounded as in plain attention, for three more instructions a pair."""

    def update(self, scores: jax.Array, scoring: Scoring) -> tuple[RunningSoftmax, jax.Array, jax.Array]:
        top = _fold(lax.max, scores).max(axis=1)
        peak = jnp.maximum(self.peak, top * scoring.unit)
        weights = jnp.exp2(_below(scoring, scores, across_columns(peak, scores.shape[1])) * LOG2_E)
        return self._with(top, peak, weights, jnp.exp2((self.peak - peak) * LOG2_E))

    def natural_peak(self, scoring: Scoring) -> jax.Array:
        return self.peak


class LogitSoftmax(ExactSoftmax):
    """For a score function's logits. Those can be too large to multiply before the peak is subtracted."""

    def update(self, scores: jax.Array, scoring: Scoring) -> tuple[RunningSoftmax, jax.Array, jax.Array]:
        top = _fold(lax.max, scores).max(axis=1)
        peak = jnp.where(top > self.peak + _HEADROOM / LOG2_E, top, self.peak)
        weights = jnp.exp2((scores - across_columns(peak, scores.shape[1])) * LOG2_E)
        return self._with(top, peak, weights, jnp.exp2((self.peak - peak) * LOG2_E))


def empty_softmax(plan: Plan) -> RunningSoftmax:
    has_function = plan.features.program is not None
    kind = ExactSoftmax if plan.is_exact else LogitSoftmax if has_function else RunningSoftmax
    peak = _per_row(float(np.finfo(np.float32).min) if has_function else -HUGE)
    sums = plgpu.layout_cast(jnp.zeros((ROWS, STRIP), jnp.float32), plgpu.Layout.WGMMA)
    top = _per_row(-math.inf) if plan.features.returns_max_logit else None
    return kind(peak, sums, top, Rounding(_per_row(0), _per_row(0)) if plan.tracks_rounding else None)


def diagonal(tile: jax.Array, top: int) -> jax.Array:
    """Each row's value on the diagonal that starts at row `top`, or 0 where that misses it."""
    rows, columns = (
        plgpu.broadcasted_iota(jnp.int32, (ROWS, STRIP), axis, layout=plgpu.Layout.WGMMA) for axis in (0, 1)
    )
    distance = lax.optimization_barrier(rows - columns)
    chosen = lax.concatenate([distance == top + left for left in range(0, tile.shape[1], STRIP)], 1)
    return _fold(lax.add, jnp.where(chosen, tile, 0.0)).sum(axis=1)


def _weights_under(peak: jax.Array, scores: jax.Array, factor: float) -> jax.Array:
    factors = across_columns(_if_coarse(peak, _power_of_two(factor), factor), scores.shape[1])
    return jnp.exp2(scores * factors - across_columns(peak, scores.shape[1]))


def _per_row(value: float) -> jax.Array:
    return plgpu.layout_cast(jnp.full(ROWS, value, jnp.float32), PER_ROW)


def _if_coarse(logits: jax.Array, coarse: float, otherwise: float) -> jax.Array:
    return jnp.where(abs(logits) > _COARSE, _per_row(coarse), _per_row(otherwise))


def _power_of_two(least: float) -> float:
    return 2.0 ** math.ceil(math.log2(least))


def _fold(combine: Callable[[jax.Array, jax.Array], jax.Array], tile: jax.Array) -> jax.Array:
    """Reduces to one strip, which needs no exchange between threads."""
    strips = [lax.slice(tile, (0, left), (ROWS, left + STRIP)) for left in range(0, tile.shape[1], STRIP)]
    return functools.reduce(combine, strips)
