"""What the model expects of each candidate, so that the likeliest are compiled first."""

from __future__ import annotations

import math

import numpy as np

from splash_attn.core.backend import TPU_CHIPS
from tuner.offline.model import StepModel
from tuner.programs.builders import AttentionPrograms
from tuner.search.space import Space
from tuner.support.chips import entry_for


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
