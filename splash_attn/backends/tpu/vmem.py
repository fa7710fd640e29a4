"""Works out a kernel's VMEM before compiling, since an overflow takes the compiler long to find."""

from __future__ import annotations

from splash_attn.backends.tpu.tiling import LANES, Tiling
from splash_attn.core.backend import Kernel
from splash_attn.core.block_sizes import BlockSizes, QKVLayout
from splash_attn.core.chips import tpu_info
from splash_attn.masks.tiles import round_up

MIB = 1 << 20


def capacity_bytes(chip: str) -> int:
    """What one kernel may take, less a sixteenth that the compiler keeps."""
    return tpu_info(chip).vmem_capacity_bytes * 15 // 16


def needed_bytes(kernel: Kernel, tiling: Tiling, sizes: BlockSizes) -> int:
    """The buffers exactly, and a bound on the registers that spill."""
    problem = tiling.problem
    itemsize = 2 if problem.dtype == "bfloat16" else 4

    def per_position(dim: int, layout: QKVLayout) -> int:
        return itemsize * round_up(dim, 16 if layout == QKVLayout.SEQ_MINOR else LANES)

    q, k = (per_position(problem.head_dim, layout) for layout in (sizes.q_layout, sizes.k_layout))
    v = per_position(problem.head_dim_v, sizes.v_layout)
    sum_qk, sum_v = (4 * round_up(dim, 8) for dim in (problem.head_dim, problem.head_dim_v))
    statistic = 4 * 8
    # Operands and results are double-buffered.
    if kernel == Kernel.FORWARD:
        per_query, per_key = 2 * (q + v + statistic) + sum_v + 2 * statistic, 2 * (k + v)
    else:
        per_query, per_key = 2 * (q + 2 * v + 2 * statistic), 2 * (k + v)
        if kernel != Kernel.DKV:
            per_query += 2 * q + sum_qk
        if kernel != Kernel.DQ:
            per_key += 2 * (k + v) + sum_qk + sum_v
    blocks = tiling.heads * tiling.block_q * per_query + tiling.kv_heads * tiling.block_kv * per_key
    mask_rows = (
        2
        * statistic
        * (3 * tiling.block_q + tiling.block_kv)
        * (problem.has_segments or problem.has_intervals)
    )
    tile = tiling.tile_q * tiling.tile_kv
    prepared = tiling.heads * tiling.tile_q * (q + v + 2 * statistic)
    spills = 8 * tile + min(tiling.heads * tile, MIB) * 4 * itemsize + MIB
    return blocks + mask_rows + prepared + spills


def limit_bytes(kernel: Kernel, tiling: Tiling, sizes: BlockSizes, chip: str) -> int:
    """Asked for in the kernel itself, so that no compiler flag is needed."""
    return min(capacity_bytes(chip), needed_bytes(kernel, tiling, sizes) * 3 // 2 + 8 * MIB)
