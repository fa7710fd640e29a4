"""How many queries, keys and heads one step of the XLA path takes.

Each step writes its scores to memory and reads them back, and also reads and writes the sums of its queries
and keys. So tiles are as large as memory allows, unless smaller ones skip enough of the mask to pay for that.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from splash_attn.backends.xla.whole_rows import LONGEST_KEPT_ROW
from splash_attn.core.backend import Problem
from splash_attn.core.block_sizes import BlockSizes
from splash_attn.support.rounding import round_up, tile_count


class _Limits(NamedTuple):
    most_pairs: int
    """In a step, over all its heads. The backward pass holds about 12 bytes for each."""
    fewest_pairs: int
    """Below this, launching a step's operations takes longer than running them."""
    longest_side: int
    traced_side: int
    """Under a mask that may turn out to hide nothing, tiles are at least this large."""
    longest_run: int
    """Neighbouring live tiles that make one step. Each length of run is compiled apart."""
    invariant_tile: tuple[int, int]
    """A product's shape decides the order of its sums, so an invariant call takes this tile of one head."""


_ACCELERATOR = _Limits(2**27, 2**23, 4096, 1024, 4, (256, 1024))
_CPU = _Limits(2**20, 2**16, 1024, 256, 1, (64, 256))  # The scores stay in its cache.
_SHORTEST_SIDE = 128
_ALIGNMENT = 16


def resolve_block_sizes(
    requested: BlockSizes | None, tuned: BlockSizes | None, problem: Problem, chip: str
) -> BlockSizes:
    """Requested sizes are a kernel's, and say nothing of what suits this path."""
    return tile_sizes(problem, chip)


def tile_sizes(problem: Problem, platform: str, *, takes_every_head: bool = False) -> BlockSizes:
    """Tiles are `block_q` by `block_kv_compute`, and a step takes a run of them of up to `block_kv` keys.

    `heads_per_step` counts query heads over all batch rows. None stands for all of them.
    """
    limits = _CPU if platform == "cpu" else _ACCELERATOR
    has_known_batch = isinstance(problem.batch, int)
    takes_every_head |= not has_known_batch
    if problem.is_invariant and not takes_every_head:
        return BlockSizes(*limits.invariant_tile, heads_per_step=1)
    widening_dominates = problem.group * problem.q_len < problem.head_dim + problem.head_dim_v
    if problem.page_size or (any(problem.eight_bits[1:]) and widening_dominates):
        return _for_copied_keys(problem, limits, takes_every_head)
    heads = problem.q_heads * (max(problem.batch, 1) if has_known_batch else 1)
    area = max(limits.most_pairs // (heads if takes_every_head else problem.group), _SHORTEST_SIDE**2)
    longest = min(limits.longest_side, _power_of_two(math.isqrt(area)))
    side, run = _skipping_side(problem, limits, heads), 1
    if side is None or side >= longest:
        block_q = _even_part(problem.q_len, longest)
        widest = longest if side else max(longest, min(area, longest**2) // block_q)
        tile_kv = _even_part(problem.kv_len, widest)
    else:
        block_q, tile_kv = _even_part(problem.q_len, side), _even_part(problem.kv_len, side)
        if not problem.masks_beyond_band:
            met = tile_count(2 * problem.keys_per_query + block_q, tile_kv)
            run = min(limits.longest_run, met, tile_count(problem.kv_len, tile_kv), longest**2 // side**2)
    pairs = min(block_q, problem.q_len) * min(run * tile_kv, problem.kv_len)
    # Whole rows hold half the bytes a pair, and short ones keep their weights if no loop cuts the heads.
    is_short = problem.kv_len <= min(run * tile_kv, LONGEST_KEPT_ROW)
    takes_every_head |= heads * pairs <= limits.most_pairs * (2 if is_short else 1)
    step_heads = None if takes_every_head else _dividing_heads(problem, limits.most_pairs // pairs)
    return BlockSizes(block_q, run * tile_kv, tile_kv, heads_per_step=step_heads)


def _for_copied_keys(problem: Problem, limits: _Limits, takes_every_head: bool) -> BlockSizes:
    """For keys that a step gathers from pages, or widens from 8 bits.

    A step runs if any of its rows has keys there, so it takes as few rows as are worth launching. Copying a
    key costs about as much as a pair does for each of its elements.
    """
    block_q, tile_kv = (_even_part(length, limits.traced_side) for length in (problem.q_len, problem.kv_len))
    per_key = min(block_q, problem.q_len) + (problem.head_dim + problem.head_dim_v) // problem.group
    most = max(4 * limits.fewest_pairs // (per_key * tile_kv), 1)
    return BlockSizes(
        block_q, tile_kv, heads_per_step=None if takes_every_head else _dividing_heads(problem, most)
    )


def _skipping_side(problem: Problem, limits: _Limits, heads: int) -> int | None:
    """The side at which the masked pairs in a row's tiles cost as much as moving the tiles' sums does.

    None if cutting the mask would skip too little.
    """
    # Such masks may leave tiles empty that `keys_per_query` does not tell of.
    may_hide_more = problem.masks_beyond_band > 0
    if problem.keys_per_query > 0.75 * problem.kv_len and not may_hide_more:
        return None
    sums = (problem.head_dim + problem.head_dim_v) * (1 + 2 / problem.group)
    balanced = math.sqrt(max(sums * problem.keys_per_query, limits.fewest_pairs / heads))
    side = max(_power_of_two(balanced), limits.traced_side if may_hide_more else _SHORTEST_SIDE)
    return side if max(problem.q_len, problem.kv_len) >= 2 * side else None


def _power_of_two(near: float) -> int:
    return 1 << round(math.log2(max(near, 1)))


def _even_part(length: int, most: int) -> int:
    """Of the fewest equal parts, so that the last is all but full."""
    return round_up(tile_count(length, tile_count(length, most)), _ALIGNMENT)


def _dividing_heads(problem: Problem, most: int) -> int:
    """Whole batch rows, or whole groups of one row's heads. One group, if nothing fits."""
    count, unit = (
        (problem.batch, problem.q_heads) if most >= problem.q_heads else (problem.kv_heads, problem.group)
    )
    return unit * max((n for n in range(1, most // unit + 1) if count % n == 0), default=1)
