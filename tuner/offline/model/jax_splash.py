"""What JAX's splash kernels do. They compute every pair of a live block, and ignore documents' edges."""

from __future__ import annotations

import math

from splash_attn.core.backend import KERNEL_PRODUCTS, Kernel
from splash_attn.core.block_sizes import BlockSizes, QKVLayout
from splash_attn.support.rounding import round_up, tile_count
from tuner.libraries.fields import block, inner_tile
from tuner.offline.model.call import LANES, VREG, Call
from tuner.offline.model.timing import Work

_WIDE = QKVLayout.HEAD_DIM_MINOR
"""The layout of the output and of every gradient, whatever the operands' are."""
_KEYS_IN_REGISTERS = 256
"""A wider row of scores is stored and loaded again between the steps of the softmax."""
_SLACK_SHARE = 0.02


def work(call: Call, kernel: Kernel, sizes: BlockSizes) -> Work:
    attention, width = call.attention, call.tpu.matrix_width
    block_q, block_kv = block(kernel, sizes)
    tile_kv = block_kv if kernel == Kernel.DQ else inner_tile(kernel, sizes)[1]
    blocks = attention.host_tile_counts(block_q, block_kv)
    rows = tile_count(attention.pattern.q_len, block_q)
    columns = tile_count(attention.pattern.kv_len, block_kv)
    # The grid shrinks to the longest run of live blocks, except in the fused kernel.
    steps_per_head = {Kernel.FUSED: rows * columns, Kernel.DKV: columns * blocks.most_in_a_column}.get(
        kernel, rows * blocks.most_in_a_row
    )
    steps, live = call.heads * steps_per_head, call.heads * blocks.live
    tiles = live * block_kv / tile_kv
    scores = live * block_q * block_kv / VREG

    dim, dim_v = (
        round_up(each, LANES) for each in (attention.problem.head_dim, attention.problem.head_dim_v)
    )
    over_qk, over_v = KERNEL_PRODUCTS[kernel]
    depth = over_qk * round_up(dim, width) + over_v * round_up(dim_v, width)
    query_sums = {Kernel.FORWARD: dim_v, Kernel.DKV: 0}.get(kernel, dim)
    key_sums = dim + dim_v if kernel in (Kernel.FUSED, Kernel.DKV) else 0
    streamed, awaited = _traffic(call, kernel, sizes, live, rows, columns)
    parallel_steps = call.heads if kernel == Kernel.FORWARD else attention.problem.batch
    return Work(
        kernel,
        call.chip,
        mxu_macs=live * block_q * round_up(block_kv, width) * depth,
        vpu={
            "scores": scores,
            "masked scores": scores * attention.mask_parts * (not attention.is_unmasked),
            "score operations": scores * attention.operations_per_score,
            "sums": tiles * (block_q * query_sums + tile_kv * key_sums) / VREG,
            "row statistics": tiles * block_q * LANES / VREG,
            "spills": scores * math.log2(max(tile_kv / _KEYS_IN_REGISTERS, 1)),
        },
        serial={
            "narrow tiles": scores * (tile_kv == LANES),
            "blocks": live,
            "query blocks": live * block_q * (dim + dim_v) / VREG,
            "key blocks": live * block_kv * (dim + dim_v) / VREG,
            "transposes": live * block_q * dim * (sizes.q_layout == QKVLayout.SEQ_MINOR) / VREG,
            "steps": steps,
        },
        streamed_bytes=streamed,
        awaited_bytes=awaited,
        steps=steps,
        core_share=call.busiest_core_share(parallel_steps),
    )


def bytes_moved_around(call: Call, kernel: Kernel, sizes: BlockSizes) -> int:
    q, _, _, out = (array.nbytes(_WIDE) for array in call.arrays.values())
    if kernel == Kernel.FORWARD:
        narrowing = 0 if call.forward_only else LANES * call.statistic_bytes
        return 2 * (_operand_copies(call, sizes) + _wide_copies(call, "out")) + narrowing
    if kernel == Kernel.DQ:
        return 2 * _wide_copies(call, "q") + LANES * call.statistic_bytes * (call.attention.problem.batch > 1)
    delta = 2 * out
    key_blocks = tile_count(call.attention.pattern.kv_len, block(kernel, sizes)[1])
    summing_dq = (key_blocks + 1) * q if kernel == Kernel.FUSED and key_blocks > 1 else 0
    return delta + summing_dq + 2 * _wide_copies(call, "out", "k", "v")


def temp_bytes(call: Call, sizes: BlockSizes, forward_only: bool) -> int:
    """The largest of the step's phases. The kernels hold each row's statistics on all 128 lanes."""
    attention, operands, out = call.attention, _operand_copies(call, sizes), _wide_copies(call, "out")
    phases = [operands + out]
    if not forward_only:
        on_lanes, on_sublanes = LANES * call.statistic_bytes, 2 * 8 * call.statistic_bytes
        dq, dkv = _wide_copies(call, "q"), _wide_copies(call, "k", "v")
        # Batching makes the split kernels copy the statistics, and on 7x so does a copied output.
        is_7x_copy = call.chip == "7x" and out > 0
        lane_copies = (
            2 if is_7x_copy or (attention.problem.batch > 1 and not sizes.use_fused_bwd_kernel) else 1
        )
        phases = [operands + out * (1 + is_7x_copy) + max(lane_copies * on_lanes, on_lanes + on_sublanes)]
        if sizes.use_fused_bwd_kernel:
            key_blocks = tile_count(attention.pattern.kv_len, block(Kernel.FUSED, sizes)[1])
            partial_dq = key_blocks * call.arrays["q"].nbytes(_WIDE)
            phases.append(partial_dq + dkv + on_sublanes + max(operands + out, dq * (key_blocks > 1)))
        else:
            phases.append(operands + out + max(dq, dkv) + on_sublanes)
    positions = 4 * LANES * attention.pattern.q_len * (not attention.is_unmasked)
    ids = positions * attention.problem.batch * 9 // 8 if attention.problem.has_segments else 0
    stored = 4 * attention.stored_tile_bytes(*block(Kernel.FORWARD, sizes))
    arrays = sum(array.nbytes() for array in call.arrays.values())
    return max(phases) + positions + ids + stored * (1 if forward_only else 3) + int(_SLACK_SHARE * arrays)


def _operand_copies(call: Call, sizes: BlockSizes) -> int:
    return sum(call.copy_bytes(name, call.arrays[name], getattr(sizes, f"{name}_layout")) for name in "qkv")


def _wide_copies(call: Call, *names: str) -> int:
    return sum(call.copy_bytes(name, call.arrays[name], _WIDE) for name in names)


def _traffic(
    call: Call, kernel: Kernel, sizes: BlockSizes, live: float, rows: int, columns: int
) -> tuple[float, float]:
    """The bytes that the pipeline hides, and those of its first and last blocks."""
    q, k, v = (call.arrays[name].nbytes(getattr(sizes, f"{name}_layout")) for name in "qkv")
    dq, out = call.arrays["q"].nbytes(_WIDE), call.arrays["out"].nbytes(_WIDE)
    q_block, kv_block = (q + out) / call.heads / rows, (k + v) / call.arrays["k"].planes / columns
    awaited = (q_block + kv_block) * call.tpu.cores
    if kernel in (Kernel.FORWARD, Kernel.DQ):
        written = dq if kernel == Kernel.DQ else LANES * call.statistic_bytes * (not call.forward_only)
        return (k + v if columns == 1 else live * kv_block) + q + out + written, awaited
    # The fused kernel writes a block of dq at every step, even an empty one.
    return live * q_block + 2 * (k + v) + columns * dq * (kernel == Kernel.FUSED), awaited
