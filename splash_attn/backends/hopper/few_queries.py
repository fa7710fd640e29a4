"""Few queries against many keys, as in decoding: too few rows of tiles to fill the chip.

A head group's queries then share one tile, and the keys are split among blocks and merged by logsumexp.
"""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from splash_attn.backends.hopper.forward import attend
from splash_attn.backends.hopper.plan import ROWS, Plan
from splash_attn.backends.hopper.work import MULTIPROCESSORS
from splash_attn.core.backend import Inputs, Outputs, Problem
from splash_attn.core.softmax import merge
from splash_attn.masks.pattern import KeyIntervals, Pattern
from splash_attn.masks.tiles import tile_count
from splash_attn.support.axes import array_module

_FEWEST_STEPS = 4  # In a part. Any fewer, and starting it costs more than it saves.


def applies(problem: Problem, plan: Plan) -> bool:
    return _can_fold(problem) or count_parts(problem, plan) > 1


def count_parts(problem: Problem, plan: Plan) -> int:
    items = problem.batch * problem.q_heads // plan.heads * tile_count(problem.q_len, plan.block_q)
    return max(min(MULTIPROCESSORS // items, problem.keys_per_query // (_FEWEST_STEPS * plan.block_kv)), 1)


def attend_in_parts(inputs: Inputs, plan: Plan) -> Outputs:
    folded = inputs._replace(scoring=inputs.scoring.for_further_keys())
    if _can_fold(Problem.of(inputs)):
        folded = _fold_groups(folded)
        plan = dataclasses.replace(plan, heads=1, block_q=ROWS)
    parts = count_parts(Problem.of(folded), plan)
    found = attend(folded, dataclasses.replace(plan, partial_results=True), parts)
    rows = (parts, *inputs.q.shape[:3])
    merged = merge(jax.tree.map(lambda x: x.reshape(*rows, *x.shape[3:]), found), inputs.scoring)
    return merged._replace(out=merged.out.astype(inputs.q.dtype))


def _can_fold(problem: Problem) -> bool:
    same_keys = problem.group > 1 and not problem.mask_varies_by_head and not problem.has_stored_tiles
    return same_keys and problem.q_len <= ROWS // 2


def _fold_groups(inputs: Inputs) -> Inputs:
    """Each group's heads become one head with that many times the queries."""
    batch, q_heads, q_len, dim = inputs.q.shape
    pattern, group = inputs.pattern, q_heads // inputs.k.shape[1]
    intervals = KeyIntervals(*(array_module(bound).tile(bound, group) for bound in pattern.visible_keys()))
    segments = pattern.segments and pattern.segments._replace(q=jnp.tile(pattern.segments.q, group))
    pattern = Pattern(group * q_len, pattern.kv_len, intervals=intervals, segments=segments)
    return inputs._replace(q=inputs.q.reshape(batch, -1, group * q_len, dim), pattern=pattern)
