"""The block sizes worth taking by default, best first. `gpu/sizes.py` takes the first that fits.

A rule serves odd lengths and head dims better than a table of tuned shapes, since so much depends on how the
last tile and the last wave of items fill. `python -m benchmarks.hopper_costs` refits its `ForwardCosts`.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from splash_attn.backends.gpu.fragments import DEPTH, ROWS
from splash_attn.backends.gpu.mods.features import Features
from splash_attn.backends.gpu.plan import heads_to_pack, padded_dim, parts_of
from splash_attn.backends.gpu.sizes import Shape, is_band, likely_keys, must_repeat
from splash_attn.backends.gpu.sm90.config.plan import consumers_can_make_dq, has_narrow_scores, may_keep_max
from splash_attn.backends.gpu.sm90.config.turns import waits_too_long
from splash_attn.backends.gpu.smem import PANEL
from splash_attn.core.backend import Kernel, Problem
from splash_attn.core.chips import GPUS
from splash_attn.support.rounding import round_up, tile_count

MULTIPROCESSORS = GPUS["h100"].multiprocessors
_NARROW = 640
"""With fewer keys a query than this, smaller tiles pay."""
_FEWEST_FUSED, _FEWEST_FUSED_IF_WIDE, _FEWEST_FUSED_IF_SLOW = 576, 2000, 448
"""With fewer keys a query than this, moving a float32 dq costs more than computing the scores twice."""
_TYPICAL_DOCUMENT = 1024
_DKV_QUERIES = {128: 128, 768: 64, math.inf: 16}
"""By `_width`, the dkv kernel's best tile: wider heads leave it fewer registers, and then fewer stages."""

ITEM_KEYS = 75  # What starting a forward item costs, in keys.
_FUNCTION_TIME = 0.4  # In ns for a key, what a score function adds unless a third warpgroup hides it.
_IDLE_SHARE = 0.65  # Of a step's time, what a warpgroup that sits it out still costs.


class ForwardCosts(NamedTuple):
    """In ns, for one key against 64 queries. Rates are for each of `head_dim + head_dim_v`."""

    base_and_rate: dict[int, tuple[float, float]]
    """By the warpgroups that share an SM."""
    tensor_core_rate: float
    """A floor."""
    step_keys: int
    """What starting a step costs, in keys."""

    def per_key(self, warpgroups: int, dims: float) -> float:
        base, rate = self.base_and_rate[warpgroups]
        return max(base + rate * dims, self.tensor_core_rate * dims)


TRACKING_MAX = ForwardCosts({1: (6.0, 0.021), 2: (3.9, 0.006), 3: (2.2, 0.011), 4: (2.0, 0.0105)}, 0.0205, 24)
KEEPING_MAX = ForwardCosts({1: (6.0, 0.021), 2: (3.9, 0.0056), 3: (2.5, 0.008), 4: (2.0, 0.0097)}, 0.0165, 16)


def fuses(problem: Problem) -> bool:
    """Whether the fused backward is the faster."""
    if _width(problem) > 256:  # A warpgroup for dq would leave the others too few registers.
        return consumers_can_make_dq(problem) and likely_keys(problem) >= _FEWEST_FUSED_IF_WIDE
    features = Features.of(Kernel.FUSED, problem)
    if features.sums_bias:  # In a fixed order, as the split form does it, that takes twice as long.
        return True
    if features.is_long or (_width(problem) > 128 and features.has_costly_gradients):
        return False
    if must_repeat(problem) and problem.kv_len > 2 * ROWS and waits_too_long(problem, MULTIPROCESSORS):
        return False
    # The split form cannot share out a tile of keys among the SMs.
    items = problem.batch * problem.kv_heads * tile_count(problem.kv_len, 2 * ROWS)
    # Narrow products do not hide a function or dropout, which the split form computes twice. Unmasked
    # dropout would gain only 1%, and lose its repeatable gradients.
    is_slow = problem.score_function is not None or (problem.has_dropout and not _is_dense(problem))
    fewest = _FEWEST_FUSED_IF_SLOW if is_slow and _width(problem) <= 2 * PANEL else _FEWEST_FUSED
    return likely_keys(problem) >= fewest or problem.kv_len <= 2 * ROWS or items < MULTIPROCESSORS


def fused_repeats(problem: Problem) -> bool:
    """Whether the fused backward can sum in a fixed order. A shared bias's gradient gets atomic adds."""
    return not Features.of(Kernel.FUSED, problem).sums_bias


def candidates(kernel: Kernel, problem: Problem, chip: str) -> list[Shape]:
    if kernel == Kernel.FORWARD:
        return sorted(_forward_shapes(problem), key=lambda shape: forward_time(problem, *shape))
    is_narrow = likely_keys(problem) < _NARROW
    if kernel == Kernel.DQ:
        # 64 queries of two heads waste less at a band's edges, and wide heads need the room for stages.
        is_small = _width(problem) > 384 or (
            is_narrow and not _is_dense(problem) and heads_to_pack(problem, 2) > 1
        )
        # Short rows would rather have room for the output, from which the kernel finds `delta`.
        large = [(128, 64)] if is_narrow and _width(problem) > 2 * PANEL else [(128, 128), (128, 64)]
        shapes = [*([] if is_small else large), (64, 64), (64, 32), (64, 16)]
        return [(block_q, _evened(problem, block_kv, problem.kv_len)) for block_q, block_kv in shapes]
    if kernel == Kernel.FUSED:
        fills = round_up(problem.q_len, 128) < 1.05 * round_up(problem.q_len, 64)
        features = Features.of(kernel, problem)
        is_costly = (
            features.has_dropout or features.differentiated or (features.program and not is_band(problem))
        )
        has_room = _width(problem) <= 128 and not is_costly
        return [*[(128, 128)] * (fills and not is_narrow and has_room), (64, 128), (64, 64)]
    most = next(size for width, size in _DKV_QUERIES.items() if _width(problem) <= width)
    if not _is_dense(problem) and problem.keys_per_query <= 256:  # Small tiles waste less at a band's edges.
        most = min(most, ROWS)
    shapes = [shape for shape in [(128, 128), (64, 128), (64, 64), (32, 64), (16, 64)] if shape[0] <= most]
    return [(_evened(problem, block_q, problem.q_len), block_kv) for block_q, block_kv in shapes]


def _forward_shapes(problem: Problem) -> list[Shape]:
    keys = [_evened(problem, size, problem.kv_len) for size in (128, 64, 32)]
    if is_band(problem) and not problem.page_size:
        has_slow_softmax = has_narrow_scores(problem) or problem.score_function is not None
        keys += [
            *(_evened(problem, size, problem.kv_len) for size in (96, 80)[: 1 + has_slow_softmax]),
            *[round_up(problem.kv_len, DEPTH)] * (problem.kv_len <= 256),
        ]
    # Only under a band does a warpgroup skip the tiles of its neighbours, and documents have many edges.
    heights = (1, 2, 3, 4) if is_band(problem) else (1, 2) if problem.has_segments else (1, 2, 4)
    shapes = itertools.product(
        {min(rows, tile_count(problem.q_len, ROWS)) for rows in heights},
        keys,
        {heads_to_pack(problem, n) for n in range(1, 5)},
    )
    # Heads wider than a panel leave three warpgroups too little shared memory for the longest tiles.
    longest = {3: 96} if _width(problem) > 2 * PANEL else {}
    if problem.eight_bits[2] and _width(problem) > 384:  # Or no second tile can land while one is widened.
        longest[2] = 80
    return [
        (rows * ROWS, size, heads)
        for rows, size, heads in shapes
        if rows * heads <= 4 and size <= longest.get(rows * heads, size)
    ]


def forward_time(problem: Problem, block_q: int, block_kv: int, heads: int) -> float:
    """In ns. It is fitted to rank shapes, and leaves out the time that memory takes."""
    warpgroups, dims = heads * block_q // ROWS, _width(problem) * (parts_of(problem) + 1) / 2
    dims -= has_narrow_scores(problem) * problem.head_dim / 2
    costs = KEEPING_MAX if may_keep_max(problem) else TRACKING_MAX
    is_exposed = problem.score_function is not None and may_keep_max(problem) and warpgroups < 3
    key_time = warpgroups * (costs.per_key(warpgroups, dims) + is_exposed * _FUNCTION_TIME)

    def item_time(steps: float) -> float:
        return key_time * (steps * (block_kv + costs.step_keys) + ITEM_KEYS)

    waves = problem.batch * problem.q_heads // heads * tile_count(problem.q_len, block_q) / MULTIPROCESSORS
    all_steps = tile_count(problem.kv_len, block_kv)
    if _is_dense(problem):
        return item_time(all_steps) * (math.ceil(waves) if waves > 0.5 else waves)  # Fewer split their keys.
    keys = min(likely_keys(problem), _TYPICAL_DOCUMENT if problem.has_segments else problem.kv_len)
    edges = 1 if 2 * keys >= problem.kv_len else 2
    if edges == 1:  # The last tile of queries is the longest, however few it holds.
        keys = keys * round_up(problem.q_len, block_q) // problem.q_len
    own, shared = ((rows + block_kv - math.gcd(rows, block_kv)) / 2 for rows in (ROWS, block_q))
    masked_keys = own + (_IDLE_SHARE if is_band(problem) else 1) * (shared - own)  # At each edge.
    steps = min((keys + edges * masked_keys) / block_kv, all_steps)
    return max(waves * item_time(steps), item_time(all_steps if edges == 1 else steps) * (waves > 0.5))


def _evened(problem: Problem, most: int, length: int) -> int:
    """As many tiles as with `most`, but with the least left over."""
    if not _is_dense(problem) or not is_band(problem) or problem.has_lengths:
        return most
    return round_up(tile_count(length, tile_count(length, most)), DEPTH)


def _width(problem: Problem) -> int:
    return parts_of(problem) * (padded_dim(problem.head_dim) + padded_dim(problem.head_dim_v))


def _is_dense(problem: Problem) -> bool:
    return problem.keys_per_query >= problem.kv_len and not (problem.has_segments or problem.has_stored_tiles)
