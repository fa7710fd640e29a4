"""Beyond the fused backward's block sizes: how to cut and order its items, and who finds `delta`."""

from __future__ import annotations

import dataclasses

import numpy as np

from splash_attn.backends.gpu.fragments import ROWS
from splash_attn.backends.gpu.key_rows import heads_in_l2, order_of
from splash_attn.backends.gpu.mask_tables import Tables
from splash_attn.backends.gpu.sm90.config.plan import HopperPlan
from splash_attn.backends.gpu.sm90.config.turns import lanes_side_by_side
from splash_attn.backends.gpu.smem import PANEL
from splash_attn.backends.gpu.tile_scheduler import time_to_finish
from splash_attn.core.backend import Inputs, Problem

_FEW_WAVES = 8  # With more items than this for each block, the last wave's idle blocks hardly matter.
_ADDING_STEPS = 2  # What an item pays to add its dk and dv in float32, in steps.
_WRITING_STEPS = 5  # Or to write its own, for a later pass to sum.
_MOST_SPLITS = 16
_LONG_ROW = 4096
_FULL_WAVES = 0.95  # Of the SMs, those that a section of paired rows must keep busy.
_FEWEST_VALUES = 2**22  # In q. With fewer, every SM would start by waiting for the preprocessing.
_SMALLEST_SCALE = 2.0**-100  # A shift that is divided by it stays finite.
_FEWEST_KEYS = 512  # For a query. With fewer, the spare warps cannot keep up with the tensor cores.


def spread(plan: HopperPlan, inputs: Inputs) -> HopperPlan:
    """Cuts items into fewer heads, and then into parts, where there are too few to keep every SM busy.

    Long causal rows whose heads do not fit in L2 together are paired or, failing that, cut until they fit.
    That saves more than adding dk and dv costs.
    """
    (batch, q_heads, q_len, _), pattern = inputs.q.shape, inputs.pattern
    queries, fitting = (batch, q_len, q_heads), heads_in_l2(plan)
    is_causal = pattern.band.low is None and pattern.band.high is not None and pattern.segments is None
    if is_causal and q_len >= _LONG_ROW and plan.heads > fitting:
        if paired := _in_pairs(plan, inputs):
            return paired
        heads = max(heads for heads in range(1, fitting + 1) if plan.heads % heads == 0)
        plan = dataclasses.replace(plan, heads=heads).in_splits(1)
    if order_of(plan, queries, pattern.kv_len).count >= _FEW_WAVES * plan.multiprocessors:
        return plan
    steps = Tables.of(pattern.host_part, plan).step_counts
    cuts = [(heads, 1) for heads in range(plan.heads - 1, 0, -1) if plan.heads % heads == 0]
    cuts += [(1, splits) for splits in range(2, min(_MOST_SPLITS, int(steps.max())) + 1)]

    extra = _WRITING_STEPS if plan.adds_in_turn else _ADDING_STEPS

    def time(plan: HopperPlan) -> float:
        costs = order_of(plan, queries, pattern.kv_len).costs(steps) + plan.partial_results * extra
        if len(costs) >= _FEW_WAVES * plan.multiprocessors:
            return float(costs.sum() / plan.multiprocessors + costs.mean() / 2)
        return time_to_finish(np.sort(costs)[::-1], plan.multiprocessors)

    return min(
        [plan, *(dataclasses.replace(plan, heads=heads).in_splits(splits) for heads, splits in cuts)],
        key=time,
    )


def _in_pairs(plan: HopperPlan, inputs: Inputs) -> HopperPlan | None:
    """Blocks that keep in step read each tile while it is in L2, however many heads an item has. That takes
    sections that fill two waves, and enough of them to hide the first's preprocessing."""
    (batch, q_heads, q_len, _), pattern = inputs.q.shape, inputs.pattern
    if plan.adds_in_turn or not pattern.is_band or pattern.kv_len != q_len or pattern.band.high:
        return None
    plan = dataclasses.replace(plan, pairs_rows=True)
    order = order_of(plan, (batch, q_len, q_heads), q_len)
    items = order.section * order.rows
    fills = _FULL_WAVES <= items / (2 * plan.multiprocessors) <= 1
    return plan if fills and order.count // items >= plan.heads / 2 else None


def with_lanes(plan: HopperPlan, inputs: Inputs) -> HopperPlan:
    lanes = lanes_side_by_side(Problem.of(inputs), plan.heads, plan.block_q, plan.multiprocessors)
    return dataclasses.replace(plan, lanes=lanes)


def with_prepostprocess(plan: HopperPlan, inputs: Inputs) -> HopperPlan:
    """Has the kernel find `delta`, and zero and cast dq, where it can and where that pays."""
    can = inputs.q.dtype == plan.dtype and inputs.pattern.q_len >= ROWS and not plan.interpret
    can = can and not plan.features.shares_bias  # Its chunks go in another order than such a call's items.
    pays = inputs.q.size >= _FEWEST_VALUES and inputs.pattern.keys_per_query() >= _FEWEST_KEYS
    return dataclasses.replace(plan, sums_delta=can and (pays or plan.consumers_make_dq))


def with_folded_statistics(plan: HopperPlan, inputs: Inputs) -> HopperPlan:
    """Where a logit is a plain multiple of its product. Narrow heads are not bound by shared memory."""
    scoring = inputs.scoring
    is_plain = scoring.is_linear and scoring.function is None and scoring.dropout is None
    can = is_plain and scoring.scale > _SMALLEST_SCALE and not (plan.is_exact or plan.interpret)
    pays = plan.head_dim + plan.head_dim_v > 2 * PANEL and plan.has_dq_warpgroup and not plan.shares_keys
    if not (can and pays):
        return plan
    folded = plan.grown(folds_statistics=True)
    return folded if folded.folds_statistics else plan.grown(folds_statistics=True, staging_slots=1)
