"""A plain estimate, for when the replay cannot read a listing. It is good for ranking and no more."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp

from splash_attn.core.backend import Kernel
from splash_attn.core.block_sizes import BlockSizes
from tuner.libraries.fields import block, inner_tile
from tuner.support.chips import Tpu
from tuner.workload.attention import Attention

_MATRIX_UTILISATION = 0.7
_CYCLES_PER_TILE = 200
_CYCLES_PER_GRID_STEP = 700


def kernel_ms(attention: Attention, kernel: Kernel, sizes: BlockSizes, tpu: Tpu) -> float:
    """The longer of computing the live tiles and streaming their blocks, plus a charge for each step."""
    (block_q, block_kv), (tile_q, tile_kv) = block(kernel, sizes), inner_tile(kernel, sizes)
    if kernel == Kernel.DQ and sizes.block_q_dkv_compute is None:
        tile_q, tile_kv = block_q, block_kv
    heads = (sizes.heads_per_step if kernel == Kernel.FORWARD else sizes.heads_per_step_bwd) or 1
    tiles, blocks = attention.live_tiles(tile_q, tile_kv), attention.live_tiles(block_q, block_kv)

    qk, v = (
        -(-dim // tpu.matrix_width) * tpu.matrix_width for dim in (attention.head_dim, attention.head_dim_v)
    )
    macs = (
        tiles
        * tile_q
        * tile_kv
        * dataclasses.replace(attention, head_dim=qk, head_dim_v=v).macs_per_pair(kernel)
    )
    compute = macs / (tpu.matrix_macs_per_cycle * _MATRIX_UTILISATION) + tiles / heads * _CYCLES_PER_TILE

    streamed_rows = blocks * (block_kv if kernel in (Kernel.FORWARD, Kernel.DQ) else block_q)
    row_bytes = (attention.head_dim + attention.head_dim_v) * jnp.dtype(attention.dtype).itemsize
    transfer = streamed_rows * row_bytes / tpu.hbm_bytes_per_s * tpu.clock_hz

    cycles = max(compute, transfer) + blocks / heads * _CYCLES_PER_GRID_STEP
    return cycles / tpu.cores / tpu.clock_hz * 1e3
