"""Which `BlockSizes` fields belong to what."""

from splash_attn.backend import Kernel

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
