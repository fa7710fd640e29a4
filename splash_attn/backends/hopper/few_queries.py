"""Few queries against many keys, as in decoding: too few rows of tiles to fill the chip.

A head group's queries then share one tile, and the keys are split among blocks and merged by logsumexp.
"""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.backends.hopper.forward import attend
from splash_attn.backends.hopper.plan import ROWS, Plan
from splash_attn.backends.hopper.softmax import Logits
from splash_attn.backends.hopper.work import MULTIPROCESSORS
from splash_attn.core.backend import Inputs, Outputs, Problem
from splash_attn.masks.pattern import KeyIntervals, Pattern, array_module
from splash_attn.masks.tiles import tile_count

_FEWEST_STEPS = 4  # In a part. Any fewer, and starting it costs more than it saves.


def applies(problem: Problem, plan: Plan) -> bool:
    return _can_fold(problem) or count_parts(problem, plan) > 1


def count_parts(problem: Problem, plan: Plan) -> int:
    items = problem.batch * problem.q_heads // plan.heads * tile_count(problem.q_len, plan.block_q)
    return max(min(MULTIPROCESSORS // items, problem.keys_per_query // (_FEWEST_STEPS * plan.block_kv)), 1)


def attend_in_parts(inputs: Inputs, logits: Logits, plan: Plan) -> Outputs:
    folded = inputs._replace(sinks=None)
    if _can_fold(Problem.of(inputs)):
        folded = _fold_groups(folded)
        plan = dataclasses.replace(plan, heads=1, block_q=ROWS)
    parts = count_parts(Problem.of(folded), plan)
    out, logsumexp = attend(folded, logits, dataclasses.replace(plan, partial_results=True), parts)
    rows = (parts, *inputs.q.shape[:3])
    merged = _merge(out.reshape(*rows, -1), logsumexp.reshape(rows), inputs.sinks)
    return merged._replace(out=merged.out.astype(inputs.q.dtype))


def _can_fold(problem: Problem) -> bool:
    same_keys = problem.group > 1 and not problem.mask_varies_by_head and not problem.has_stored_tiles
    return same_keys and problem.q_len <= ROWS // 2


def _fold_groups(inputs: Inputs) -> Inputs:
    """Each group's heads become one head with that many times the queries."""
    batch, q_heads, q_len, dim = inputs.q.shape
    pattern, group = inputs.pattern, q_heads // inputs.k.shape[1]
    intervals = pattern.band.key_intervals(np.arange(q_len, dtype=np.int32)[None, None], pattern.kv_len)
    if (given := pattern.key_intervals()) is not None:
        intervals = intervals.intersect(given)
    intervals = KeyIntervals(*(array_module(bound).tile(bound, group) for bound in intervals))
    segments = pattern.segments and pattern.segments._replace(q=jnp.tile(pattern.segments.q, group))
    pattern = Pattern(group * q_len, pattern.kv_len, intervals=intervals, segments=segments)
    return inputs._replace(q=inputs.q.reshape(batch, -1, group * q_len, dim), pattern=pattern)


def _merge(outs: jax.Array, logsumexps: jax.Array, sinks: jax.Array | None) -> Outputs:
    logsumexp = jax.nn.logsumexp(logsumexps, axis=0)
    if sinks is not None:
        logsumexp = jnp.logaddexp(logsumexp, sinks[..., None])
    shares = jnp.exp(logsumexps - jnp.where(jnp.isneginf(logsumexp), 0.0, logsumexp))
    return Outputs((outs * shares[..., None]).sum(0), logsumexp)
