"""The arithmetic on a warpgroup's tile of scores. Exponents are base 2, as the hardware's are."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.backends.hopper.plan import ROWS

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


@dataclasses.dataclass(frozen=True)
class Logits:
    """A logit, in base 2, is `factor * scores(q . k)`. The factor is positive, and is applied late."""

    scale: float
    soft_cap: float | None

    @property
    def factor(self) -> float:
        return LOG2_E * (self.soft_cap or (self.scale if self.scale > 0 else 1.0))

    def scores(self, products: jax.Array) -> jax.Array:
        if self.soft_cap:
            return jnp.tanh(products * (self.scale / self.soft_cap))
        return products if self.scale > 0 else products * self.scale

    def weights(self, scores: jax.Array, shift: jax.Array) -> jax.Array:
        return jnp.exp2(scores * self.factor - shift)

    def through_cap(self, weights: jax.Array, scores: jax.Array) -> jax.Array:
        """Times the cap's slope, which is taken as 0 at a masked score of -inf."""
        return weights * jnp.maximum(1.0 - scores * scores, 0.0) if self.soft_cap else weights


class RunningSoftmax(NamedTuple):
    """Each row's peak logit, and its sum of weights, which stays spread over a strip until the end."""

    peak: jax.Array
    sums: jax.Array

    @classmethod
    def empty(cls) -> RunningSoftmax:
        peak = plgpu.layout_cast(jnp.full(ROWS, -HUGE, jnp.float32), PER_ROW)
        return cls(peak, plgpu.layout_cast(jnp.zeros((ROWS, STRIP), jnp.float32), plgpu.Layout.WGMMA))

    def update(self, scores: jax.Array, logits: Logits) -> tuple[RunningSoftmax, jax.Array, jax.Array]:
        """Also returns the tile's weights, and the factor by which each row's earlier weights shrink."""
        peak = _fold(lax.max, scores).max(axis=1) * logits.factor
        peak = jnp.where(peak > self.peak + _HEADROOM, peak, self.peak)
        shrink = jnp.exp2(self.peak - peak)
        weights = logits.weights(scores, across_columns(peak, scores.shape[1]))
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
