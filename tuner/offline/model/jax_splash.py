"""What JAX's splash kernels do. They compute and mask every pair of a live block, and ignore documents."""

from __future__ import annotations

from splash_attn.core.backend import Kernel
from splash_attn.core.block_sizes import BlockSizes, QKVLayout
from tuner.libraries.fields import block, inner_tile
from tuner.offline.model import peer
from tuner.offline.model.call import LANES, VREG, Call
from tuner.offline.model.peer import WIDE
from tuner.offline.model.timing import Work


def work(call: Call, kernel: Kernel, sizes: BlockSizes) -> Work:
    attention = call.attention
    block_q, block_kv = block(kernel, sizes)
    tile_kv = block_kv if kernel == Kernel.DQ else inner_tile(kernel, sizes)[1]
    blocks = attention.host_tile_counts(block_q, block_kv)
    rows, columns = peer.grid(call, kernel, sizes)
    # The grid shrinks to the longest run of live blocks, except in the fused kernel.
    steps_per_head = {Kernel.FUSED: rows * columns, Kernel.DKV: columns * blocks.most_in_a_column}.get(
        kernel, rows * blocks.most_in_a_row
    )
    steps, live = call.heads * steps_per_head, call.heads * blocks.live
    scores, (dim, dim_v) = live * block_q * block_kv / VREG, peer.dims(call)
    streamed, awaited = peer.traffic(call, kernel, sizes, live)
    written = {
        Kernel.FORWARD: LANES * call.statistic_bytes * (not call.forward_only),
        Kernel.DQ: call.arrays["q"].nbytes(WIDE),
        # A block of dq at every step, even a dead one.
        Kernel.FUSED: columns * call.arrays["q"].nbytes(WIDE),
    }
    return Work(
        kernel,
        mxu_macs=scores * peer.macs_per_score(call, kernel, block_kv),
        vpu=peer.vector_work(call, kernel, scores, block_q, tile_kv)
        | {"masked scores": scores * attention.mask_parts * (not attention.is_unmasked)},
        serial={
            "narrow tiles": scores * (tile_kv == LANES),
            "blocks": live,
            "query blocks": live * block_q * (dim + dim_v) / VREG,
            "key blocks": live * block_kv * (dim + dim_v) / VREG,
            "transposes": live * block_q * dim * (sizes.q_layout == QKVLayout.SEQ_MINOR) / VREG,
            "steps": steps,
        },
        streamed_bytes=streamed + written.get(kernel, 0),
        awaited_bytes=awaited,
        steps=steps,
        core_share=call.busiest_core_share(
            call.heads if kernel == Kernel.FORWARD else attention.problem.batch
        ),
    )


def bytes_moved_around(call: Call, kernel: Kernel, sizes: BlockSizes) -> int:
    if kernel == Kernel.DQ:
        statistics = LANES * call.statistic_bytes * (call.attention.problem.batch > 1)
        return peer.wide_traffic(call, "q") + statistics
    key_blocks = peer.grid(call, kernel, sizes)[1]
    sums_dq = kernel == Kernel.FUSED and key_blocks > 1
    dq_bytes = sums_dq * (key_blocks + 1) * call.arrays["q"].nbytes(WIDE)
    return peer.bytes_moved_around(call, kernel, sizes) + dq_bytes


def temp_bytes(call: Call, sizes: BlockSizes, forward_only: bool) -> int:
    # Batching makes the split kernels copy the statistics, and on 7x so does a copied output.
    is_7x_copy = call.chip == "7x" and peer.wide_copies(call, "out") > 0
    is_split_batch = call.attention.problem.batch > 1 and not sizes.use_fused_bwd_kernel
    key_blocks = 0
    if sizes.use_fused_bwd_kernel and not forward_only:
        key_blocks = peer.grid(call, Kernel.FUSED, sizes)[1]
    return peer.temp_bytes(call, sizes, forward_only, 1 + (is_7x_copy or is_split_batch), key_blocks)
