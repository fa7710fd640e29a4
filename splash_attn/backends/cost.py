"""What a kernel tells XLA of its cost. Without it, XLA sees no time to hide collectives behind."""

from __future__ import annotations

import math
from typing import Any

import jax
from jax.experimental import pallas as pl

from splash_attn.core.backend import Kernel, Problem, Settings, macs_per_pair
from splash_attn.masks import schedule
from splash_attn.masks.pattern import Pattern

_LARGEST = 2**63 - 1
"""XLA reads an int64, which a batch of millions of tokens can pass."""


def live_pairs(problem: Problem, pattern: Pattern, tile_q: int, tile_kv: int) -> int:
    """In the live tiles of every batch row and head. A traced mask counts as far as its share is known."""
    fixed = pattern.host_part
    tiles = sum(schedule.tile_counts(fixed, tile_q, tile_kv).values())
    share = 1 if pattern.expected_keys is None else problem.keys_per_query / fixed.keys_per_query()
    batch = problem.batch if isinstance(problem.batch, int) else 1  # XLA takes no symbolic cost.
    return round(batch * problem.q_heads * tiles * share * tile_q * tile_kv)


def estimate(
    kernel: Kernel, problem: Problem, settings: Settings, pairs: int, arrays: Any
) -> pl.CostEstimate:
    """`arrays` is a pytree of the kernel's operands and results, or of their shapes.

    The caller's own estimate is of a whole pass, so a split backward's two kernels share it.
    """
    if (given := settings.cost_estimate) is not None:
        return _share_of(given, kernel, problem)
    sizes = (
        math.prod(n for n in x.shape if isinstance(n, int)) * x.dtype.itemsize
        for x in jax.tree.leaves(arrays)
    )
    return pl.CostEstimate(
        flops=min(2 * pairs * macs_per_pair(kernel, problem), _LARGEST),
        transcendentals=pairs,
        bytes_accessed=sum(sizes),
    )


def _share_of(whole: pl.CostEstimate, kernel: Kernel, problem: Problem) -> pl.CostEstimate:
    if kernel in (Kernel.FORWARD, Kernel.FUSED):
        return whole
    dq, dkv = (macs_per_pair(each, problem) for each in (Kernel.DQ, Kernel.DKV))

    def share(total: int) -> int:
        of_dq = total * dq // (dq + dkv)
        return of_dq if kernel == Kernel.DQ else total - of_dq

    return pl.CostEstimate(**{name: share(total) for name, total in vars(whole).items()})
