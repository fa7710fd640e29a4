"""Which kernels a step runs, and each one's sizes."""

from collections.abc import Mapping
from typing import Any

from splash_attn.core.backend import Kernel
from splash_attn.core.block_sizes import KERNEL_FIELDS, BlockSizes
from tuner.libraries.tokamax_sizes import TokamaxSizes

type Part = tuple[Kernel, str]
"""A kernel, and its form if that changes which sizes it can take. Each has a study of its own."""


def form(sizes: BlockSizes) -> str:
    """What is chosen for a whole step: the backward pass or, for tokamax, how blocks are computed."""
    if isinstance(sizes, TokamaxSizes):
        return sizes.form
    return "fused" if sizes.use_fused_bwd_kernel else "split"


def parts(sizes: BlockSizes, forward_only: bool) -> tuple[Part, ...]:
    variant = sizes.form if isinstance(sizes, TokamaxSizes) else ""
    return tuple((kernel, variant) for kernel in step_kernels(sizes.use_fused_bwd_kernel, forward_only))


def sizes_from_dict(values: Mapping[str, Any]) -> BlockSizes:
    return (TokamaxSizes if "qk_diag_skip" in values else BlockSizes).from_dict(values)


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
