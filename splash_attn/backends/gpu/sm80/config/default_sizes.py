"""Ranks block sizes, for the defaults and for the tuner's search. Only ratios of its costs mean anything.

Shared memory's bandwidth limits these kernels, so the best tiles are those that read it least for each
product, unless a mask wastes much of them.
"""

from __future__ import annotations

import functools
import itertools

from splash_attn.backends.gpu.fragments import DEPTH, ROWS
from splash_attn.backends.gpu.mods.features import Features
from splash_attn.backends.gpu.plan import heads_to_pack
from splash_attn.backends.gpu.sizes import Shape, likely_keys, sizes_of
from splash_attn.backends.gpu.sm80.config.plan import AmperePlan, is_decoding
from splash_attn.core.backend import Kernel, LiveTiles, Problem
from splash_attn.core.block_sizes import BlockSizes
from splash_attn.support.rounding import tile_count

_FEW_KEYS = 320
"""With no more for a query, moving a float32 dq costs more than computing the scores twice."""
_READ_COST = 0.6  # Of a streamed tile, as a share of its product's time. A warpgroup's blocks share it.
_STEP_COST = 8  # In columns of scores: the barriers, and reading the resident tile or adding to dq.
_ALONE = 1.25  # For a warpgroup that has no other on its SM to hide its softmax.
_IN_STEP = 1.03  # For two that wait at the same barriers.


def fuses(problem: Problem) -> bool:
    """Whether the fused backward is the faster."""
    return likely_keys(problem) > _FEW_KEYS or Features.of(Kernel.FUSED, problem).sums_bias


@functools.cache
def candidates(kernel: Kernel, problem: Problem, chip: str) -> list[Shape]:
    is_dense = likely_keys(problem) >= problem.kv_len and not problem.has_lengths
    # Tiles that meet a mask's edges at their corners waste the least.
    widths = range(DEPTH, 2 * ROWS + 1, DEPTH) if is_dense else (16, 32, 64, 128)
    heights = (ROWS, 2 * ROWS)
    axes = {
        Kernel.FORWARD: (heights, widths, {1, 1 if is_decoding(problem) else heads_to_pack(problem, 2)}),
        Kernel.DQ: (heights, widths),
        Kernel.DKV: (widths, heights),
        Kernel.FUSED: (heights, heights),
    }

    def live_tiles(block_q: int, block_kv: int) -> float:
        edges = 0 if is_dense else 1 if 2 * likely_keys(problem) >= problem.kv_len else 2
        steps = (likely_keys(problem) + edges * max(block_q, block_kv) / 2) / block_kv
        whole_row = tile_count(problem.kv_len, block_kv)
        return tile_count(problem.q_len, block_q) * (whole_row if is_dense else min(steps, whole_row))

    shapes: list[Shape] = list(itertools.product(*axes[kernel]))
    return sorted(shapes, key=lambda x: relative_cost(kernel, sizes_of(kernel, x), problem, live_tiles, chip))


def relative_cost(
    kernel: Kernel, sizes: BlockSizes, problem: Problem, live_tiles: LiveTiles, chip: str
) -> float:
    plan = AmperePlan.of(kernel, sizes, problem, chip)
    area = max(live_tiles(plan.block_q, plan.block_kv), 1) * plan.block_q * plan.block_kv
    cost = area * (1 + _READ_COST / plan.blocks_per_warpgroup) * (1 + _STEP_COST / plan.width)
    if kernel == Kernel.FUSED:
        cost *= 1 + _STEP_COST / plan.block_kv
    if is_decoding(problem):  # Its splits give each SM one block, which waits for memory.
        return cost * (_ALONE if plan.is_latent and plan.stages == 1 else 1)
    at_once = max(plan.blocks_per_sm, 1)
    rows = tile_count(
        *((problem.kv_len, plan.block_kv) if plan.holds_keys else (problem.q_len, plan.block_q))
    )
    items = problem.batch * problem.q_heads // plan.heads * rows * plan.splits
    last_wave = 1 + at_once * plan.multiprocessors / items / 2
    return cost * last_wave * (_IN_STEP if plan.warpgroups > 1 else _ALONE if at_once == 1 else 1)
