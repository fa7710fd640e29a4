"""tokamax's splash kernel, as of its version 0.0.18. Only compiling it needs tokamax to be installed."""

from __future__ import annotations

import importlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from splash_attn.core.backend import Kernel
from splash_attn.core.block_sizes import LAYOUT_FIELDS, BlockSizes, QKVLayout
from splash_attn.masks.pattern import Band
from splash_attn.support.rounding import round_up
from tuner.libraries.fields import block, inner_tile
from tuner.libraries.peer import LANES, LARGEST_BLOCK, PeerKernels, size_fields
from tuner.libraries.tokamax_sizes import TokamaxSizes
from tuner.support.chips import MIB
from tuner.support.errors import TunerError
from tuner.workload.attention import Attention

PACKAGE = "tokamax._src.ops.splash_attention"

_LONGEST_SIDE = 4096
_SMEM_BYTES = 900_000
"""Of 1 MiB. A grid of the live blocks alone takes up to 16 bytes for each, and a whole grid up to 3."""


class Kernels(PeerKernels):
    name = "tokamax's splash kernel"

    def __init__(self, attention: Attention, chip: str, interpret: bool) -> None:
        super().__init__(attention, chip, interpret)
        if self._problem.dtype == "float16":
            raise TunerError(f"{self.name} has no float16; pass --dtype bfloat16 or float32.")
        if len(set(attention.pattern.fixed)) > 1:
            raise TunerError(f"{self.name} takes one mask for all heads; give one, or pass --kernel jax.")

    def defaults(self) -> TokamaxSizes:
        """MaxText's 512s, or the next that can run."""
        for most in (512, 1024, 2048):
            for steps in (None, 3):
                if not (reason := self._why_not(sizes := self._square(most, dq_reduction_steps=steps))):
                    return sizes
        if not self._why_not(sizes := self._square(LANES)):
            return sizes
        raise TunerError(f"{self.name} cannot run this workload: {reason}; shard it, or leave --kernel out.")

    def completed(self, sizes: BlockSizes) -> TokamaxSizes:
        if isinstance(sizes, TokamaxSizes):
            return sizes
        names = (*size_fields(Kernel.FORWARD), *size_fields(Kernel.FUSED), *LAYOUT_FIELDS)
        return TokamaxSizes(**{name: getattr(sizes, name) for name in names})

    def starts(self) -> list[BlockSizes]:
        group, found = self._problem.group, [self.defaults()]
        forms: list[dict[str, Any]] = [
            {"qk_diag_skip": True},
            {"qk_diag_skip": True, "diag_band_skip": True, "qk_diag_grid_dkv": 2},
            *[{"num_stacked_q_heads": count} for count in range(2, group + 1) if group % count == 0][:1],
        ]
        for form in forms:
            tried = (self._square(most, dq_reduction_steps=3, **form) for most in (1024, 2048, 512, 256))
            found += [sizes for sizes in tried if not self._why_not(sizes)][:1]
        return [*found]

    def search_space(self, kernel: Kernel, start: BlockSizes) -> Mapping[str, Sequence[Any]]:
        start, group = self.completed(start), self._problem.group
        q, kv = map(_sides, self._lengths)
        space: dict[str, Sequence[Any]] = dict(zip(size_fields(kernel), (q, kv, kv), strict=True))
        if kernel != Kernel.FORWARD:
            grids = {"qk_diag_grid_dkv": (2, 4, 8)} if start.diag_band_skip else {}
            return {**space, **grids, "dq_reduction_steps": (None, 1, 3)}
        if start.num_stacked_q_heads > 1:
            space["num_stacked_q_heads"] = [n for n in range(2, min(group, 16) + 1) if group % n == 0]
        return space | {"use_experimental_scheduler": (False, True)}

    def why_invalid(self, kernel: Kernel, sizes: BlockSizes) -> str | None:
        sizes, pattern = self.completed(sizes), self._attention.pattern
        (block_q, block_kv), tile_kv = block(kernel, sizes), inner_tile(kernel, sizes)[1]
        is_forward = kernel == Kernel.FORWARD
        if sizes.qk_diag_skip:
            if pattern.band != Band(high=0) or pattern.fixed:
                return "the diagonal is skipped only under a plain causal mask"
            if block_q != block_kv or not (is_forward or tile_kv == block_kv):
                return "the diagonal is skipped only in square blocks"
            if not is_forward and sizes.diag_band_skip and block_q % (LANES * (sizes.qk_diag_grid_dkv or 2)):
                return f"a band must be a multiple of {LANES} keys"
        if block_q * block_kv * (sizes.num_stacked_q_heads if is_forward else 1) > LARGEST_BLOCK:
            return "the tile takes too long to compile"
        if self._vmem_range(kernel, sizes)[0] > self.vmem_limit(kernel, sizes):
            return "the blocks do not fit VMEM"
        if (self._own_vmem_limit(kernel, sizes) or 0) > self._capacity:
            return "the kernel asks for more VMEM than the chip has"
        if self._smem_bytes(kernel, sizes) > _SMEM_BYTES:
            return "the mask tables do not fit SMEM"
        return None

    def _why_not(self, sizes: BlockSizes) -> str | None:
        return self.why_invalid(Kernel.FORWARD, sizes) or self.why_invalid(Kernel.FUSED, sizes)

    def _square(self, most: int, **form: Any) -> TokamaxSizes:
        lengths = [math.gcd(*self._lengths)] * 2 if form.get("qk_diag_skip") else self._lengths
        q, kv = (max(side for side in _sides(length) if side <= most) for length in lengths)
        tile = max(side for side in _sides(kv) if side <= 512)
        return TokamaxSizes(q, kv, tile, q, kv, kv if form.get("qk_diag_skip") else tile, **form)

    def _kernel(self, sizes: BlockSizes, soft_cap: float | None, save_residuals: bool) -> tuple[Any, Any]:
        splash, masks = (
            importlib.import_module(f"{PACKAGE}.splash_attention_{x}") for x in ("kernel", "mask")
        )
        values = self.completed(sizes).keywords()
        values |= {name: splash.QKVLayout[values[name]] for name in LAYOUT_FIELDS}
        config = splash.SplashConfig(**values, attn_logits_soft_cap=soft_cap, interpret=self._interpret)
        mask = self._masks(masks)[0]
        kernel = splash.make_splash_mha_single_device(mask, config=config, save_residuals=save_residuals)
        return kernel, splash.SegmentIds

    def _smem_bytes(self, kernel: Kernel, sizes: TokamaxSizes) -> float:
        if self._attention.is_unmasked:
            return 0
        block_q, block_kv = block(kernel, sizes)
        blocks = math.prod(self._lengths) // (block_q * block_kv)
        if kernel != Kernel.FORWARD and sizes.dq_reduction_steps is None:
            return blocks * (16 if self._problem.has_segments else 3)
        if 16 * blocks <= _SMEM_BYTES:  # Spares counting the live ones.
            return 16 * blocks
        return 16 * self._attention.host_tile_counts(block_q, block_kv).live

    def _own_vmem_limit(self, kernel: Kernel, sizes: BlockSizes) -> int | None:
        return 64 * MIB if kernel != Kernel.FORWARD and max(block(kernel, sizes)) >= 2048 else None

    def _vmem_range(self, kernel: Kernel, sizes: BlockSizes) -> tuple[int, int]:
        """The buffers, and some float32 tiles of scores. The most allows for MaxText, which passes segment
        ids, and stores the partial blocks of any mask but a causal one."""
        sizes, problem = self.completed(sizes), self._problem
        (block_q, block_kv), itemsize = block(kernel, sizes), jnp.dtype(problem.dtype).itemsize
        q, k, v = (
            itemsize * round_up(dim, 16 if getattr(sizes, name) == QKVLayout.SEQ_MINOR else LANES)
            for name, dim in zip(LAYOUT_FIELDS, (*[problem.head_dim] * 2, problem.head_dim_v), strict=True)
        )
        dim, dim_v = (round_up(each, LANES) for each in (problem.head_dim, problem.head_dim_v))
        tile_kv, column = inner_tile(kernel, sizes)[1], 4 * LANES  # A row's one value, on all the lanes.
        # Operands and results are double-buffered, and sums are float32.
        if kernel == Kernel.FORWARD:
            rows = block_q * sizes.num_stacked_q_heads
            buffers = rows * (2 * (q + itemsize * dim_v) + 4 * dim_v + 2 * column) + 2 * block_kv * (k + v)
            optional = 4 * column * rows + 4 * column * block_q  # Residuals, positions and ids.
        else:
            rows = block_q
            dq, dkv = 4 * itemsize + 4 * (tile_kv < block_kv), 2 * itemsize + 4
            if sizes.dq_reduction_steps == 1:  # dq has one buffer, and a group's dk and dv are summed in HBM.
                dq = 2 * itemsize + 4
                dkv = dkv if problem.group == 1 else 12 if problem.kv_len <= 2 * block_kv else 20
            buffers = rows * (2 * (q + itemsize * dim_v) + dq * dim)
            buffers += block_kv * (2 * (k + v) + dkv * (dim + dim_v))
            optional = 2 * column * block_kv
        is_stored = bool(self._attention.pattern.fixed) or self._attention.pattern.band.low is not None
        # Every published winner fits with two tiles. Small ones cost little to count twice.
        tile = 4 * rows * tile_kv
        most = min(4 * tile, max(2 * tile, 24 * MIB))
        return buffers + 2 * tile, buffers + optional + 2 * block_q * block_kv * is_stored + most


def _sides(length: int) -> list[int]:
    return [side for side in range(LANES, _LONGEST_SIDE + 1, LANES) if length % side == 0]
