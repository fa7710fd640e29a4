"""What a bias, or any other array that a score function reads, adds to our kernels' traffic and memory."""

from __future__ import annotations

import math

from splash_attn.backends.tpu.tiling import Tiling
from splash_attn.core.backend import Kernel
from splash_attn.pair_functions.terms import TermKind
from tuner.offline.model.call import Call

_SUMMING = (Kernel.FUSED, Kernel.DKV)
_COPIES_OF_A_VECTOR = 32
"""At most: eight sublanes, in overlapping windows, for the values and for their gradient."""


def traffic(call: Call, kernel: Kernel, tiling: Tiling, live_blocks: float) -> tuple[float, float]:
    """The bytes that are streamed, and those that are awaited, as a gradient's sums are at each step."""
    streamed = awaited = 0.0
    for term in call.attention.inputs.scoring.terms:
        if term.kind == TermKind.PAIR:
            planes = call.heads / (1 if term.type.varies_by_head else tiling.heads)
            values = planes * live_blocks * tiling.block_q * tiling.block_kv
            streamed += values * term.values.dtype.itemsize
            awaited += 2 * 4 * values * (term.needs_gradient and kernel in _SUMMING)
    return streamed, awaited


def temp_bytes(call: Call, kernel: Kernel, tiling: Tiling) -> int:
    problem, total = call.attention.problem, 0
    queries, keys = tiling.q_blocks * tiling.block_q, tiling.kv_blocks * tiling.block_kv
    for term in call.attention.inputs.scoring.terms:
        planes = math.prod(term.values.shape[:2])
        if term.kind != TermKind.PAIR:
            total += (
                4 * _COPIES_OF_A_VECTOR * (call.heads if term.needs_gradient else planes) * (queries + keys)
            )
            continue
        is_padded = (tiling.padded_q_len, tiling.padded_kv_len) != (problem.q_len, problem.kv_len)
        # The float32 sums lie keys by queries, and are transposed at the end.
        copies = is_padded + 2 * (term.needs_gradient and kernel in _SUMMING)
        total += 4 * copies * planes * queries * keys
    return total
