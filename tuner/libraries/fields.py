"""Which `BlockSizes` fields belong to what."""

from splash_attn.core.backend import Kernel
from splash_attn.core.block_sizes import BlockSizes

TILE_FIELDS = {
    Kernel.FORWARD: ("block_q", "block_kv", "block_kv_compute"),
    Kernel.FUSED: ("block_q_dkv", "block_kv_dkv", "block_kv_dkv_compute"),
    Kernel.DKV: ("block_q_dkv", "block_kv_dkv", "block_kv_dkv_compute"),
    Kernel.DQ: ("block_q_dq", "block_kv_dq"),
}
"""Each kernel's query block, key block and inner key tile."""

LAYOUT_FIELDS = ("q_layout", "k_layout", "v_layout")


def step_kernels(fused: bool, forward_only: bool = False) -> tuple[Kernel, ...]:
    if forward_only:
        return (Kernel.FORWARD,)
    return (Kernel.FORWARD, Kernel.FUSED) if fused else (Kernel.FORWARD, Kernel.DKV, Kernel.DQ)


def block(kernel: Kernel, sizes: BlockSizes) -> tuple[int, int]:
    """The queries and keys of one grid step."""
    queries, keys = (getattr(sizes, name) for name in TILE_FIELDS[kernel][:2])
    return queries, keys


def inner_tile(kernel: Kernel, sizes: BlockSizes) -> tuple[int, int]:
    """The queries and keys that are computed at once."""
    queries, keys = block(kernel, sizes)
    inner_q, inner_kv = sizes.block_q_dkv_compute, sizes.block_kv_dkv_compute
    if kernel == Kernel.FORWARD:
        inner_q, inner_kv = sizes.block_q_compute, sizes.block_kv_compute
    return min(queries, inner_q or queries), min(keys, inner_kv or keys)
