"""Which kernels a step runs, and each one's sizes."""

from splash_attn.core.backend import Kernel
from splash_attn.core.block_sizes import KERNEL_FIELDS, BlockSizes


def step_kernels(fused: bool, forward_only: bool = False) -> tuple[Kernel, ...]:
    if forward_only:
        return (Kernel.FORWARD,)
    return (Kernel.FORWARD, Kernel.FUSED) if fused else (Kernel.FORWARD, Kernel.DKV, Kernel.DQ)


def block(kernel: Kernel, sizes: BlockSizes) -> tuple[int, int]:
    """The queries and keys of one grid step."""
    fields = KERNEL_FIELDS[kernel]
    return getattr(sizes, fields.block_q), getattr(sizes, fields.block_kv)


def inner_tile(kernel: Kernel, sizes: BlockSizes) -> tuple[int, int]:
    """The queries and keys that are computed at once."""
    (queries, keys), fields = block(kernel, sizes), KERNEL_FIELDS[kernel]
    inner_q, inner_kv = getattr(sizes, fields.tile_q), getattr(sizes, fields.tile_kv)
    return min(queries, inner_q or queries), min(keys, inner_kv or keys)
