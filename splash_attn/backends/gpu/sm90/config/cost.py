"""Orders configurations for the tuner's search. It gives no time: only ratios mean anything."""

from __future__ import annotations

from splash_attn.backends.gpu.fragments import ROWS
from splash_attn.backends.gpu.sm90.config.default_sizes import forward_time
from splash_attn.backends.gpu.sm90.config.plan import HopperPlan
from splash_attn.core.backend import Kernel, LiveTiles, Problem
from splash_attn.core.block_sizes import BlockSizes
from splash_attn.support.rounding import tile_count

_TILE_OVERHEAD = 24
"""In rows of the streamed operand: barriers, and rescaling the accumulators."""
_SHARED_KEYS = 1.5
"""Two warpgroups that share their keys both compute the scores."""
_SPLIT_GROUP = 1.25
"""A group's heads in separate work items write float32 parts of dk and dv, to be summed."""


def relative_cost(
    kernel: Kernel, sizes: BlockSizes, problem: Problem, live_tiles: LiveTiles, chip: str
) -> float:
    plan = HopperPlan.of(kernel, sizes, problem, chip)
    waits = 1 + 0.5 / plan.stages**2.5
    if kernel == Kernel.FORWARD:
        return forward_time(problem, plan.block_q, plan.block_kv, plan.heads) * waits
    keys = ROWS if plan.drifts else plan.block_kv
    area = max(live_tiles(plan.block_q, keys), 1) * plan.block_q * keys
    if plan.holds_keys:
        streamed, items = plan.block_q, tile_count(problem.kv_len, plan.block_kv)
        stalls = (_SHARED_KEYS if plan.shares_keys else 1) * (_SPLIT_GROUP if plan.partial_results else 1)
    else:
        streamed, items = plan.block_kv, tile_count(problem.q_len, plan.block_q)
        # One warpgroup's softmax hides behind the others' matrix products.
        stalls = 1 + 0.95 / plan.warpgroups**1.7
    items *= problem.batch * problem.q_heads // plan.heads
    idle = tile_count(items, plan.multiprocessors) * plan.multiprocessors / items
    return area * (1 + _TILE_OVERHEAD / streamed) * stalls * waits * idle
