"""Chooses the next configuration to compile, from a model's forecast and the few compiled so far.

A Gaussian process learns where the forecast is wrong: by how much to scale it, and a smooth effect of each
size's logarithm. `benchmarks.tuner_search` compares it with Optuna's TPE sampler.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np
from scipy import special

_LENGTH_SCALES = (1.0, 2.0, 4.0)
"""In doublings of a size."""
_ADDITIVE_SHARES = (0.3, 0.8)
_ERRORS = (0.05, 0.1, 0.2, 0.4)
"""The forecast's, in log time."""
_SCALE_DOUBT = 0.3
"""How far the forecast's differences may be too large or too small, as a share of them."""
_NOISE = 0.005
_FAILURE = 0.3
"""In log time: a failed trial counts as this much worse than both its forecast and the best."""


class Candidates(NamedTuple):
    points: np.ndarray
    """The log2 of each one's sizes, the start first."""
    forecast: np.ndarray
    """Log times, up to a constant."""


class _Shape(NamedTuple):
    length_scale: float
    additive_share: float
    error: float


def propose(
    candidates: Candidates, costs: dict[int, float], pending: set[int], rng: np.random.Generator
) -> int:
    """The candidate with the best expected improvement, among those not tried or pending.

    `costs` are log times, and infinite for a failure.
    """
    untried = np.setdiff1d(np.arange(len(candidates.points)), [*costs, *pending])
    finite = {row: cost for row, cost in costs.items() if math.isfinite(cost)}
    if untried[0] == 0 or not finite:
        return in_forecast_order(candidates, costs, pending, rng)
    leader = min(finite, key=finite.__getitem__)
    forecast = candidates.forecast - candidates.forecast[leader]
    surprises = {
        row: finite[row] - finite[leader] - forecast[row]
        if row in finite
        else _FAILURE - min(forecast[row], 0)
        for row in costs
    }
    mean, spread = _posterior(candidates._replace(forecast=forecast), surprises, sorted(pending), untried)
    gain = -(forecast[untried] + mean) / spread
    improvement = spread * (gain * special.ndtr(gain) + np.exp(-(gain**2) / 2) / math.sqrt(2 * math.pi))
    return int(untried[np.argmax(improvement * rng.uniform(0.9, 1, len(untried)))])


def in_forecast_order(
    candidates: Candidates, costs: dict[int, float], pending: set[int], rng: np.random.Generator
) -> int:
    """The start, and then the rest from the best forecast down."""
    order = (0, *np.argsort(candidates.forecast, kind="stable").tolist())
    return next(row for row in order if row not in costs and row not in pending)


def _posterior(
    candidates: Candidates, known: dict[int, float], pending: list[int], asked: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation at `asked`. A pending trial lowers the uncertainty around it."""
    tried, values = list(known), np.array(list(known.values()))

    def gram(rows: list[int], shape: _Shape) -> np.ndarray:
        return _covariance(candidates, rows, rows, shape) + _NOISE**2 * np.eye(len(rows))

    def negative_log_likelihood(shape: _Shape) -> float:
        matrix = gram(tried, shape)
        unlikeliness = math.log2(shape.error / _ERRORS[1]) ** 2
        return values @ np.linalg.solve(matrix, values) + np.linalg.slogdet(matrix)[1] + unlikeliness

    shapes = itertools.starmap(_Shape, itertools.product(_LENGTH_SCALES, _ADDITIVE_SHARES, _ERRORS))
    shape = min(shapes, key=negative_log_likelihood)
    across = _covariance(candidates, asked, tried + pending, shape)
    explained = (across * np.linalg.solve(gram(tried + pending, shape), across.T).T).sum(1)
    variance = 1 + shape.error**2 + (_SCALE_DOUBT * candidates.forecast[asked]) ** 2 - explained
    mean = across[:, : len(tried)] @ np.linalg.solve(gram(tried, shape), values)
    return mean, np.sqrt(np.maximum(variance, 1e-10))


def _covariance(candidates: Candidates, a: np.ndarray | list[int], b: list[int], shape: _Shape) -> np.ndarray:
    """An unknown offset, an unknown scale of the forecast, and a Matérn kernel over the sizes."""
    points, forecast = candidates
    gaps = math.sqrt(3) * np.abs(points[a][:, None] - points[b][None]) / shape.length_scale
    by_size = (1 + gaps) * np.exp(-gaps)
    smooth = shape.additive_share * by_size.mean(-1) + (1 - shape.additive_share) * by_size.prod(-1)
    return 1 + _SCALE_DOUBT**2 * np.outer(forecast[a], forecast[b]) + shape.error**2 * smooth
