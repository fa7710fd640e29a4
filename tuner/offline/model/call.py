"""What every library's counts start from: one call's arrays in HBM, and its live tiles."""

from __future__ import annotations

import dataclasses
import functools

import jax.numpy as jnp

from splash_attn.core.block_sizes import QKVLayout
from splash_attn.support.rounding import round_up, tile_count
from tuner.support.chips import TPUS, Tpu
from tuner.workload.attention import Attention

LANES = 128
VREG = 8 * LANES
"""The float32 values in one vector register."""


@dataclasses.dataclass(frozen=True)
class Array:
    """`[batch, heads, seq, dim]` in HBM, where the last two axes are padded to whole tiles."""

    planes: int
    """Batch rows times heads."""
    length: int
    dim: int
    itemsize: int

    def nbytes(self, layout: QKVLayout | None = None) -> int:
        """With no layout, in the one that XLA gives a program's arguments and results."""
        major, minor = self.length, self.dim
        if (layout or self.own_layout) == QKVLayout.SEQ_MINOR:
            major, minor = minor, major
        return self.planes * round_up(major, 8) * round_up(minor, LANES) * self.itemsize

    @functools.cached_property
    def own_layout(self) -> QKVLayout:
        """The one that pads least."""
        return min(QKVLayout, key=self.nbytes)


@dataclasses.dataclass(frozen=True)
class Call:
    attention: Attention
    chip: str
    producer: str
    forward_only: bool
    keeps_remainder: bool
    """Whether our forward kernel also writes what rounding its output lost, as it does in training."""

    @property
    def tpu(self) -> Tpu:
        return TPUS[self.chip]

    @functools.cached_property
    def arrays(self) -> dict[str, Array]:
        """q, k, v and the output."""
        return {
            name: Array(x.shape[0] * x.shape[1], x.shape[2], x.shape[3], jnp.dtype(x.dtype).itemsize)
            for name, x in zip(("q", "k", "v", "out"), self.attention.shapes(), strict=True)
        }

    @property
    def heads(self) -> int:
        """Query heads over all batch rows."""
        return self.attention.problem.batch * self.attention.problem.q_heads

    @property
    def statistic_bytes(self) -> int:
        """One float32 for each query."""
        return 4 * self.heads * round_up(self.attention.pattern.q_len, LANES)

    def copy_traffic(self, name: str, wanted: Array, layout: QKVLayout) -> int:
        """What that copy reads and writes."""
        size = self.copy_bytes(name, wanted, layout)
        return size and size + self.arrays[name].nbytes()

    def copy_bytes(self, name: str, wanted: Array, layout: QKVLayout) -> int:
        """The size of the copy that gives a kernel the array `name` as it wants it, or 0 if none is made."""
        array = self.arrays[name]
        if self.producer == "none":
            is_copied = layout != array.own_layout
        elif self.producer == "transpose":  # With the sequence minor, the heads' place makes no difference.
            is_copied = not layout == array.own_layout == QKVLayout.SEQ_MINOR
        else:  # A projection's matmul writes any layout, but RoPE on a narrow head does not.
            is_rotated = "rope" in self.producer and name in ("q", "k")
            is_copied = is_rotated and layout == QKVLayout.HEAD_DIM_MINOR and array.dim < LANES
        return wanted.nbytes(layout) if is_copied or wanted != array else 0

    def transfer_ms(self, nbytes: float) -> float:
        return nbytes / (self.tpu.hbm_bytes_per_s * self.tpu.cores) * 1e3

    def busiest_core_share(self, parallel_steps: int) -> float:
        """Of a kernel's work, when the cores divide that many independent steps between them."""
        return tile_count(parallel_steps, self.tpu.cores) / parallel_steps
