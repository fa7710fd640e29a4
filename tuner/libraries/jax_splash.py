"""JAX's own splash kernel, for those who cannot switch yet."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from splash_attn.core.backend import Kernel
from splash_attn.core.block_sizes import LAYOUT_FIELDS, BlockSizes
from splash_attn.support.rounding import round_up
from tuner.libraries.fields import block
from tuner.libraries.peer import LANES, LARGEST_BLOCK, PeerKernels, size_fields

_SIZES = (128, 256, 512, 1024, 2048, 4096)
_SMEM_TABLE_ENTRIES = 300_000
"""Up to three one-byte tables with an entry for each tile must fit 1 MiB of scalar memory."""


class Kernels(PeerKernels):
    name = "JAX's splash kernel"

    def defaults(self) -> BlockSizes:
        """JAX's own default, 128, is far slower than the 512 that MaxText passes, so that is the bar."""
        for size in (512, 1024, 2048):
            q, kv = (max(x for x in _SIZES if x <= size and length % x == 0) for length in self._lengths)
            if self._tiles(q, kv) <= _SMEM_TABLE_ENTRIES:
                break
        return BlockSizes(q, kv, min(kv, 512), q, kv, min(kv, 512), q, kv)

    def completed(self, sizes: BlockSizes) -> BlockSizes:
        return sizes

    def starts(self) -> list[BlockSizes]:
        return [dataclasses.replace(self.defaults(), use_fused_bwd_kernel=fused) for fused in (False, True)]

    def search_space(self, kernel: Kernel, start: BlockSizes) -> Mapping[str, Sequence[Any]]:
        q, kv = ([size for size in _SIZES if length % size == 0] for length in self._lengths)
        return dict(zip(size_fields(kernel), (q, kv, [size for size in kv if size <= 2048]), strict=False))

    def why_invalid(self, kernel: Kernel, sizes: BlockSizes) -> str | None:
        block_q, block_kv = block(kernel, sizes)
        if block_q * block_kv > LARGEST_BLOCK:
            return "the tile takes too long to compile"
        if self._tiles(block_q, block_kv) > _SMEM_TABLE_ENTRIES:
            return "the mask tables do not fit SMEM"
        if self._vmem_range(kernel, sizes)[0] > self.vmem_limit(kernel, sizes):
            return "the blocks do not fit VMEM"
        return None

    def _kernel(self, sizes: BlockSizes, soft_cap: float | None, save_residuals: bool) -> tuple[Any, Any]:
        values = {field.name: getattr(sizes, field.name) for field in dataclasses.fields(splash.BlockSizes)}
        values |= {name: splash.QKVLayout(values[name]) for name in LAYOUT_FIELDS}
        if sizes.use_fused_bwd_kernel:
            values |= {"block_q_dq": None, "block_kv_dq": None}
        masks = self._masks(splash.splash_attention_mask)
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask(masks * (self._problem.q_heads // len(masks))),
            block_sizes=splash.BlockSizes(**values),
            save_residuals=save_residuals,
            attn_logits_soft_cap=soft_cap,
            interpret=self._interpret,
        )
        return kernel, splash.SegmentIds

    def _tiles(self, block_q: int, block_kv: int) -> int:
        return self._lengths[0] // block_q * max(self._lengths[1] // block_kv, LANES)

    def _vmem_range(self, kernel: Kernel, sizes: BlockSizes) -> tuple[int, int]:
        """The blocks and a float32 tile, or six such tiles."""
        block_q, block_kv, *inner = (getattr(sizes, name) for name in size_fields(kernel))
        width = sum(round_up(dim, LANES) for dim in (self._problem.head_dim, self._problem.head_dim_v))
        blocks = 2 * (block_q + block_kv) * width * jnp.dtype(self._problem.dtype).itemsize
        tile = 4 * block_q * min([block_kv, *inner])
        return blocks + tile, 5 * blocks + 6 * 4 * block_q * block_kv
