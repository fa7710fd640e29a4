"""Chooses the next configuration to compile, from the few compiled so far.

Time is close to a sum of smooth effects of each size's logarithm, which a Gaussian process learns from a
dozen trials. Optuna's own samplers need several times that, or PyTorch.
"""

from __future__ import annotations

import itertools
import math

import numpy as np

_LENGTH_SCALES = (1.0, 2.0, 4.0)
"""In doublings of a size."""
_ADDITIVE_SHARES = (0.3, 0.8)
_NOISE = 0.03
_REACH = 2
"""How many steps from the best so far a trial may lie, while any such is left. Far corners of the space
are the most uncertain, the slowest to compile, and seldom good."""
_TIE = 0.03
"""In log time. Trials this close to the best are as likely to lie beside the optimum, so steps count from
any of them."""

_normal_cdf = np.vectorize(lambda z: 0.5 * math.erfc(-z / math.sqrt(2)), otypes=[float])


def propose(points: np.ndarray, costs: dict[int, float], pending: set[int], rng: np.random.Generator) -> int:
    """The row of `points` with the best expected improvement, among those not tried or pending.

    `points` holds the log2 of each candidate's sizes, the start first. `costs` are log times, and
    infinite for a failure.
    """
    untried = np.array([row for row in range(len(points)) if row not in costs and row not in pending])
    if untried[0] == 0:
        return 0
    finite = [cost for cost in costs.values() if math.isfinite(cost)]
    leaders = [row for row, cost in costs.items() if cost <= min(finite) + _TIE] if finite else [0]
    steps = np.stack([np.unique(column, return_inverse=True)[1] for column in points.T], axis=1)
    distance = np.abs(steps[untried, None] - steps[leaders]).sum(2).min(1)
    near = untried[distance <= max(_REACH, distance.min())]
    if len(set(finite)) < 2:
        return int(rng.choice(near))

    # Far worse than the best is all one: its size must not flatten the differences near the top.
    known = np.log(np.minimum(list(costs.values()), max(finite) + 0.05) - min(finite) + 0.1)
    known = (known - known.mean()) / known.std()
    mean, spread = _posterior(points, list(costs), known, sorted(pending), near)
    gain = (known.min() - mean) / spread
    improvement = spread * (gain * _normal_cdf(gain) + np.exp(-(gain**2) / 2) / math.sqrt(2 * math.pi))
    return int(near[np.argmax(improvement * rng.uniform(0.999, 1, len(near)))])


def _posterior(
    points: np.ndarray, tried: list[int], values: np.ndarray, pending: list[int], asked: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation at `asked`. A pending trial lowers the uncertainty around it."""

    def gram(rows: list[int], shape: tuple[float, float]) -> np.ndarray:
        return _covariance(points[rows], points[rows], *shape) + _NOISE**2 * np.eye(len(rows))

    def negative_likelihood(shape: tuple[float, float]) -> float:
        matrix = gram(tried, shape)
        return len(tried) * np.log(values @ np.linalg.solve(matrix, values)) + np.linalg.slogdet(matrix)[1]

    shape = min(itertools.product(_LENGTH_SCALES, _ADDITIVE_SHARES), key=negative_likelihood)
    weights = np.linalg.solve(gram(tried, shape), values)
    across = _covariance(points[asked], points[tried + pending], *shape)
    explained = (across * np.linalg.solve(gram(tried + pending, shape), across.T).T).sum(1)
    variance = np.maximum(1 - explained, 1e-9) * (values @ weights / len(tried))
    return across[:, : len(tried)] @ weights, np.sqrt(variance)


def _covariance(a: np.ndarray, b: np.ndarray, length_scale: float, additive_share: float) -> np.ndarray:
    gaps = math.sqrt(3) * np.abs(a[:, None] - b[None]) / length_scale
    by_size = (1 + gaps) * np.exp(-gaps)
    return additive_share * by_size.mean(-1) + (1 - additive_share) * by_size.prod(-1)
