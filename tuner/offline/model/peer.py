"""What JAX's splash kernels and tokamax's both do. Scores stream through the MXU."""

from __future__ import annotations

import math

from splash_attn.core.backend import KERNEL_PRODUCTS, Kernel
from splash_attn.core.block_sizes import BlockSizes, QKVLayout
from splash_attn.support.rounding import round_up, tile_count
from tuner.libraries.fields import block
from tuner.offline.model.call import LANES, VREG, Call

WIDE = QKVLayout.HEAD_DIM_MINOR
"""The layout of the output and of every gradient, whatever the operands' are."""
_SLACK_SHARE = 0.02


def grid(call: Call, kernel: Kernel, sizes: BlockSizes) -> tuple[int, int]:
    """The blocks of queries and of keys."""
    (block_q, block_kv), pattern = block(kernel, sizes), call.attention.pattern
    return tile_count(pattern.q_len, block_q), tile_count(pattern.kv_len, block_kv)


def dims(call: Call) -> tuple[int, int]:
    """Of q and of v, in whole vectors."""
    problem = call.attention.problem
    return round_up(problem.head_dim, LANES), round_up(problem.head_dim_v, LANES)


def macs_per_score(call: Call, kernel: Kernel, keys: int) -> float:
    """For a vector of scores, in products that take this many keys at once."""
    width = call.tpu.matrix_width
    depth = sum(n * round_up(dim, width) for n, dim in zip(KERNEL_PRODUCTS[kernel], dims(call), strict=True))
    return VREG * depth * round_up(keys, width) / keys


def vector_work(call: Call, kernel: Kernel, scores: float, tile_q: int, tile_kv: int) -> dict[str, float]:
    """For that many vectors of scores."""
    (dim, dim_v), width = dims(call), call.tpu.matrix_width
    query_sums = {Kernel.FORWARD: dim_v, Kernel.DKV: 0}.get(kernel, dim)
    key_sums = dim + dim_v if kernel in (Kernel.FUSED, Kernel.DKV) else 0
    return {
        "scores": scores,
        "score operations": scores * call.attention.operations_per_score,
        "sums": scores * (query_sums / tile_kv + key_sums / tile_q),
        "row statistics": scores * LANES / tile_kv,
        # A row of scores that is wider than the MXU is stored and loaded again between the softmax's steps.
        f"spills past {width}": scores * math.log2(max(tile_kv / width, 1)),
    }


def traffic(call: Call, kernel: Kernel, sizes: BlockSizes, steps: float) -> tuple[float, float]:
    """The bytes that the pipeline hides, but for dq and statistics; and its first and last blocks'."""
    q, k, v = (call.arrays[name].nbytes(getattr(sizes, f"{name}_layout")) for name in "qkv")
    out, (rows, columns) = call.arrays["out"].nbytes(WIDE), grid(call, kernel, sizes)
    q_block, kv_block = (q + out) / call.heads / rows, (k + v) / call.arrays["k"].planes / columns
    awaited = (q_block + kv_block) * call.tpu.cores
    if kernel in (Kernel.FORWARD, Kernel.DQ):
        return (k + v if columns == 1 else steps * kv_block) + q + out, awaited
    return steps * q_block + 2 * (k + v), awaited


def bytes_moved_around(call: Call, kernel: Kernel, sizes: BlockSizes) -> int:
    """By XLA: copies, the forward pass's statistics off their lanes, and the backward pass's delta."""
    if kernel != Kernel.FORWARD:
        gradients = ("k", "v", *"q" * (kernel == Kernel.FUSED and call.producer == "transpose"))
        return 2 * call.arrays["out"].nbytes(WIDE) + wide_traffic(call, "out", *gradients)
    narrowing = LANES * call.statistic_bytes * (not call.forward_only)
    return operand_traffic(call, sizes) + wide_traffic(call, "out") + narrowing


def operand_traffic(call: Call, sizes: BlockSizes) -> int:
    q, k, v = (call.copy_traffic(x, call.arrays[x], getattr(sizes, f"{x}_layout")) for x in "qkv")
    return max(q, 2 * _scaled_q_bytes(call)) + k + v


def wide_traffic(call: Call, *names: str) -> int:
    return sum(call.copy_traffic(name, call.arrays[name], WIDE) for name in names)


def wide_copies(call: Call, *names: str) -> int:
    return sum(call.copy_bytes(name, call.arrays[name], WIDE) for name in names)


def temp_bytes(
    call: Call, sizes: BlockSizes, forward_only: bool, statistics: int, partial_dqs: int, key_sums: int = 0
) -> int:
    """The largest of the step's phases.

    Args:
      statistics: How many arrays of a value for each query the forward pass holds, each on all 128 lanes.
      partial_dqs: How many arrays like dq the fused backward kernel writes, to be summed afterwards.
      key_sums: The bytes in which it sums dk and dv, if those are not the results themselves.
    """
    attention, out = call.attention, wide_copies(call, "out")
    q, k, v = (call.copy_bytes(x, call.arrays[x], getattr(sizes, f"{x}_layout")) for x in "qkv")
    operands = max(q, _scaled_q_bytes(call)) + k + v
    phases = [operands + out]
    if not forward_only:
        on_lanes, on_sublanes = LANES * call.statistic_bytes, 2 * 8 * call.statistic_bytes
        dq, dkv = wide_copies(call, "q"), key_sums or wide_copies(call, "k", "v")
        phases = [
            operands + out * (1 + (call.chip == "7x")) + max(statistics * on_lanes, on_lanes + on_sublanes)
        ]
        if partial_dqs:
            summed = partial_dqs * call.arrays["q"].nbytes(WIDE)
            phases.append(summed + dkv + on_sublanes + max(operands + out, dq * (partial_dqs > 1)))
        else:
            phases.append(operands + out + max(dq, dkv) + on_sublanes)
    positions = 4 * LANES * attention.pattern.q_len * (not attention.is_unmasked)
    ids = positions * attention.problem.batch * 9 // 8 if attention.problem.has_segments else 0
    stored = 4 * attention.stored_tile_bytes(*block(Kernel.FORWARD, sizes))
    arrays = sum(array.nbytes() for array in call.arrays.values())
    return max(phases) + positions + ids + stored * (1 if forward_only else 3) + int(_SLACK_SHARE * arrays)


def _scaled_q_bytes(call: Call) -> int:
    """With no projection to fold the scale into, q is copied whatever its layout."""
    return call.arrays["q"].nbytes() * (call.producer == "transpose")
