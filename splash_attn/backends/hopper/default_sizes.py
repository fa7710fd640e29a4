"""The block sizes worth taking by default, best first. `sizes.py` takes the first that fits.

The constants are fitted to an H100's timings. A rule serves odd lengths and head dims better than a table
of tuned shapes, since so much depends on how the last tile and the last wave of items fill.
"""

from __future__ import annotations

import itertools
import math
import operator

from splash_attn.backends.hopper.plan import heads_to_pack, padded_dim, terms_of
from splash_attn.backends.hopper.programmable.features import Features
from splash_attn.backends.hopper.wgmma import DEPTH, ROWS
from splash_attn.core.backend import Kernel, Problem
from splash_attn.core.chips import H100_MULTIPROCESSORS
from splash_attn.masks.tiles import round_up, tile_count

type Shape = tuple[int, ...]
"""`block_q`, `block_kv`, and perhaps the heads of an item."""

_NARROW = 640
"""With fewer keys a query than this, moving a float32 dq costs more than computing the scores twice."""
_TYPICAL_DOCUMENT = 1024
_DKV_QUERIES = {128: 128, 768: 64, math.inf: 16}
"""By `_width`, the dkv kernel's best tile: wider heads leave it fewer registers, and then fewer stages."""

# The forward kernel's time for one key against 64 queries, in ns, by the warpgroups that share an SM:
# a base, and a rate for each of `head_dim + head_dim_v`. The tensor cores put a floor under it.
_KEY_TIME = {1: (6.0, 0.021), 2: (3.9, 0.006), 3: (2.2, 0.011), 4: (2.0, 0.0105)}
_TENSOR_CORE_RATE = 0.0205
_STEP_KEYS, _ITEM_KEYS = 24, 75  # What starting a step and an item costs, in keys.


def fuses(problem: Problem) -> bool:
    """Whether the fused backward is the faster."""
    if _width(problem) > 256:  # A warpgroup could not sum both dk and dv.
        return False
    features = Features.of(Kernel.FUSED, problem)
    if features.sums_bias:  # In a fixed order, as the split form does it, that takes twice as long.
        return True
    if features.is_long or (_width(problem) > 128 and features.has_costly_gradients):
        return False
    # The split form cannot share out a tile of keys among the SMs.
    items = problem.batch * problem.kv_heads * tile_count(problem.kv_len, 2 * ROWS)
    return problem.keys_per_query >= _NARROW or problem.kv_len <= 2 * ROWS or items < H100_MULTIPROCESSORS


def candidates(kernel: Kernel, problem: Problem) -> list[Shape]:
    # A tile that straddles a mask's blocks is live more often, and never full.
    sides = [side if side % ROWS == 0 else 0 for side in problem.mask_block_shape or (0, 0)]
    return sorted(_by_speed(kernel, problem), key=lambda shape: any(map(operator.mod, sides, shape)))


def _by_speed(kernel: Kernel, problem: Problem) -> list[Shape]:
    if kernel == Kernel.FORWARD:
        return sorted(_forward_shapes(problem), key=lambda shape: _forward_time(problem, *shape))
    is_narrow = problem.keys_per_query < _NARROW
    if kernel == Kernel.DQ:
        # 64 queries of two heads waste less at a band's edges, and wide heads need the room for stages.
        is_small = _width(problem) > 384 or (
            is_narrow and not _is_dense(problem) and heads_to_pack(problem, 2) > 1
        )
        shapes = [*([] if is_small else [(128, 128), (128, 64)]), (64, 64), (64, 32), (64, 16)]
        return [(block_q, _evened(problem, block_kv, problem.kv_len)) for block_q, block_kv in shapes]
    if kernel == Kernel.FUSED:
        fills = round_up(problem.q_len, 128) < 1.05 * round_up(problem.q_len, 64)
        has_room = _width(problem) <= 128 and not (
            problem.has_dropout or Features.of(kernel, problem).differentiated
        )
        return [*[(128, 128)] * (fills and not is_narrow and has_room), (64, 128), (64, 64)]
    most = next(size for width, size in _DKV_QUERIES.items() if _width(problem) <= width)
    shapes = [shape for shape in [(128, 128), (64, 128), (64, 64), (32, 64), (16, 64)] if shape[0] <= most]
    return [(_evened(problem, block_q, problem.q_len), block_kv) for block_q, block_kv in shapes]


def _forward_shapes(problem: Problem) -> list[Shape]:
    keys = [_evened(problem, size, problem.kv_len) for size in (128, 64, 32)]
    if _is_band(problem):
        keys += [
            _evened(problem, 96, problem.kv_len),
            *[round_up(problem.kv_len, DEPTH)] * (problem.kv_len <= 256),
        ]
    most_rows = min(tile_count(problem.q_len, ROWS), 4)
    shapes = itertools.product(
        range(1, most_rows + 1), keys, {heads_to_pack(problem, n) for n in range(1, 5)}
    )
    # Masks that are read from memory take registers, which more than two warpgroups cannot spare.
    most = 4 if _is_band(problem) else 2
    return [(rows * ROWS, size, heads) for rows, size, heads in shapes if rows * heads <= most]


def _forward_time(problem: Problem, block_q: int, block_kv: int, heads: int) -> float:
    warpgroups, dims = heads * block_q // ROWS, _width(problem) * (terms_of(problem) + 1) / 2
    base, rate = _KEY_TIME[warpgroups]
    key_time = warpgroups * max(base + rate * dims, _TENSOR_CORE_RATE * dims)

    def item_time(steps: float) -> float:
        return key_time * (steps * (block_kv + _STEP_KEYS) + _ITEM_KEYS)

    waves = (
        problem.batch * problem.q_heads // heads * tile_count(problem.q_len, block_q) / H100_MULTIPROCESSORS
    )
    all_steps = tile_count(problem.kv_len, block_kv)
    if _is_dense(problem):
        return item_time(all_steps) * (math.ceil(waves) if waves > 0.5 else waves)  # Fewer split their keys.
    keys = min(problem.keys_per_query, _TYPICAL_DOCUMENT if problem.has_segments else problem.kv_len)
    edges = 1 if 2 * keys >= problem.kv_len else 2
    steps = min((keys + edges * (block_q + block_kv - math.gcd(block_q, block_kv)) / 2) / block_kv, all_steps)
    return max(waves * item_time(steps), item_time(all_steps if edges == 1 else steps) * (waves > 0.5))


def _evened(problem: Problem, most: int, length: int) -> int:
    """As many tiles as with `most`, but with the least left over."""
    if not _is_dense(problem) or not _is_band(problem) or problem.has_lengths:
        return most
    return round_up(tile_count(length, tile_count(length, most)), DEPTH)


def _width(problem: Problem) -> int:
    return terms_of(problem) * (padded_dim(problem.head_dim) + padded_dim(problem.head_dim_v))


def _is_dense(problem: Problem) -> bool:
    return problem.keys_per_query >= problem.kv_len and not (problem.has_segments or problem.has_stored_tiles)


def _is_band(problem: Problem) -> bool:
    """Or a band and lengths."""
    reads = problem.has_segments, problem.has_stored_tiles, problem.mask_function, problem.mask_block_shape
    return not any(reads) and (problem.has_lengths or not problem.has_intervals)
