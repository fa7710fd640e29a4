"""Chooses the next configuration to compile: the model's favourite or, where it has none, Optuna's."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import optuna

from splash_attn.core.backend import TPU_CHIPS
from tuner.offline.model import StepModel
from tuner.programs.builders import AttentionPrograms
from tuner.search.space import Space
from tuner.support.chips import entry_for

_PATIENCE = 6
"""After this many trials in a row with no gain, the model's order is taken to be of no more help."""


class Candidates(NamedTuple):
    points: np.ndarray
    """Each one's sizes, the start first."""
    forecast: np.ndarray
    """Log times, up to a constant."""


def cost(ms: float, hbm_bytes: float, budget: float) -> float:
    """Log time. Overshooting the budget counts as being slow, the more so the further over."""
    excess = hbm_bytes / budget
    return math.log(ms) + (0.5 + 4 * math.log(excess) if excess > 1 else 0)


def forecast(programs: AttentionPrograms, space: Space, budget: float, step_hbm_bytes: int = 0) -> np.ndarray:
    """Each candidate's `cost`, up to a constant. `step_hbm_bytes` is of the whole step with the first."""
    costs = [_for_one_mask(x, space, budget, step_hbm_bytes) + math.log(n) for x, n in programs.by_mask()]
    return np.logaddexp.reduce(costs)


def _for_one_mask(
    programs: AttentionPrograms, space: Space, budget: float, step_hbm_bytes: int
) -> np.ndarray:
    candidates = space.configurations
    if programs.chip not in TPU_CHIPS:
        attention, relative_cost = programs.attention, entry_for(programs.chip).backend.relative_cost
        call = attention.problem, lambda *tile: attention.tile_counts(*tile).live, programs.chip
        return np.log([relative_cost(space.kernel, sizes, *call) for sizes in candidates])
    model = StepModel(programs)
    outcomes = [model.outcome(sizes, space.kernel) for sizes in candidates]
    rest = max(step_hbm_bytes - outcomes[0].hbm_bytes, 0)
    return np.array([cost(outcome.ms, outcome.hbm_bytes + rest, budget) for outcome in outcomes])


def propose(
    candidates: Candidates, costs: dict[int, float], pending: set[int], rng: np.random.Generator
) -> int:
    """A candidate that is neither tried nor pending.

    `costs` are log times in the order of their trials, and infinite for a failure.
    """
    favourite = in_forecast_order(candidates, costs, pending, rng)
    if not favourite or not costs:
        return favourite
    choices = np.setdiff1d(np.arange(len(candidates.points)), [*costs, *pending])
    if len(costs) - np.argmin(list(costs.values())) <= _PATIENCE:
        choices = choices[candidates.forecast[choices] == candidates.forecast[favourite]]
    return by_tpe(candidates, costs, choices, rng) if len(choices) > 1 else favourite


def in_forecast_order(
    candidates: Candidates, costs: dict[int, float], pending: set[int], rng: np.random.Generator
) -> int:
    """The start, and then the rest from the best forecast down."""
    order = (0, *np.argsort(candidates.forecast, kind="stable").tolist())
    return next(row for row in order if row not in costs and row not in pending)


def by_tpe(
    candidates: Candidates, costs: dict[int, float], choices: np.ndarray, rng: np.random.Generator
) -> int:
    """The choice nearest to what TPE asks for, since it knows nothing of which sizes are valid together."""
    ranks = np.stack([np.unique(column, return_inverse=True)[1] for column in candidates.points.T], axis=1)
    axes: dict[str, Any] = {
        str(axis): optuna.distributions.IntDistribution(0, int(top)) for axis, top in enumerate(ranks.max(0))
    }
    study = optuna.create_study(
        sampler=optuna.samplers.TPESampler(seed=int(rng.integers(1 << 31)), n_startup_trials=3)
    )
    for row, cost in costs.items():
        params = dict(zip(axes, ranks[row].tolist(), strict=True))
        study.add_trial(optuna.trial.create_trial(params=params, distributions=axes, value=cost))
    asked = study.ask(axes).params
    distances = np.abs(ranks[choices] - [asked[axis] for axis in axes]).sum(1)
    return int(rng.choice(choices[distances == distances.min()]))
