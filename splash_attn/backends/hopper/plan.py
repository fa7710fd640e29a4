"""How one kernel divides its tiles among warpgroups, and what that takes of registers and shared memory."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.core.backend import Kernel, Problem
from splash_attn.core.block_sizes import KERNEL_FIELDS, BlockSizes
from splash_attn.masks.tiles import round_up

ROWS = 64
"""The rows of one warpgroup's matrix instruction, and the 16-bit columns of one swizzled row."""
SHARED_BYTES = 227 * 1024
_ALIGNMENT = 1024
_BARRIER_BYTES = 512

FIELDS = {
    kernel: (
        fields.block_q,
        fields.block_kv,
        fields.heads if kernel in (Kernel.FORWARD, Kernel.FUSED) else None,
        None if kernel == Kernel.DQ else fields.stages,
    )
    for kernel, fields in KERNEL_FIELDS.items()
}
"""The `BlockSizes` fields that give each kernel's `block_q`, `block_kv`, `heads` and `stages`."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """A kernel keeps one operand's tile resident, and streams the other's through `stages` slots."""

    kernel: Kernel
    block_q: int
    block_kv: int
    heads: int
    """The query heads in one work item."""
    stages: int
    head_dim: int
    head_dim_v: int
    dtype: str
    partial_results: bool = False
    """Whether the results are float32 parts, to be merged later."""
    resident_slots: int = 1
    staging_slots: int = 1
    interpret: Any = False

    @classmethod
    def of(cls, kernel: Kernel, sizes: BlockSizes, problem: Problem) -> Plan:
        """The plan for these sizes, with as much buffering as shared memory has room for."""
        block_q, block_kv, heads, stages = (getattr(sizes, name) if name else 0 for name in FIELDS[kernel])
        heads = heads or _default_heads(kernel, block_q, problem)
        splits_group = kernel == Kernel.FUSED and heads < problem.group
        dims = round_up(problem.head_dim, ROWS), round_up(problem.head_dim_v, ROWS)
        plan = cls(kernel, block_q, block_kv, heads, 1, *dims, problem.dtype, splits_group)
        plan = dataclasses.replace(plan, stages=stages) if stages else plan._grown(stages=2)
        plan = plan._grown(resident_slots=2)._grown(staging_slots=2)
        return plan if stages else plan._grown(stages=3)._grown(stages=4)

    def _grown(self, **slots: Any) -> Plan:
        grown = dataclasses.replace(self, **slots)
        return grown if grown.shared_bytes <= SHARED_BYTES else self

    @property
    def holds_keys(self) -> bool:
        return self.kernel in (Kernel.FUSED, Kernel.DKV)

    @property
    def shares_keys(self) -> bool:
        """Whether one warpgroup sums dv and another dk, for heads too wide for one to hold both."""
        return self.holds_keys and self.block_kv == ROWS

    @property
    def warpgroups(self) -> int:
        """Those that compute scores. One more issues the copies, and the fused kernel has one for dq."""
        if self.holds_keys:
            return max(self.block_kv // ROWS, 2)
        return self.heads * self.block_q // ROWS

    @property
    def has_dq_warpgroup(self) -> bool:
        return self.kernel == Kernel.FUSED

    @property
    def register_limit(self) -> int:
        """For each thread that computes scores, once the other warpgroups have given theirs up."""
        if self.has_dq_warpgroup:
            return 208
        return {1: 240, 2: 240, 3: 160, 4: 112}[self.warpgroups]

    @property
    def tile_registers(self) -> int:
        """Those of a thread's registers that hold tiles. A float32 tile takes one for every two columns."""
        if self.kernel == Kernel.FORWARD:
            return self.head_dim_v // 2 + self.block_kv * 3 // 4
        if self.kernel == Kernel.DQ:
            return self.head_dim // 2 + self.block_kv
        dims = (self.head_dim, self.head_dim_v)
        return (max(dims) if self.shares_keys else sum(dims)) // 2 + self.block_q * 3 // 4

    @property
    def result_dtype(self) -> Any:
        return jnp.float32 if self.partial_results else self.dtype

    def buffers(self) -> dict[str, Any]:
        """The shared memory of each of the kernel's rings and staging areas."""
        groups, dims = self.warpgroups, (self.head_dim, self.head_dim_v)
        buffers: dict[str, Any] = {
            "tickets": plgpu.SMEM((self.resident_slots,), jnp.int32),
            "staging": _swizzled(
                self.result_dtype, groups, self.staging_slots, ROWS, _row_items(self.result_dtype)
            ),
        }
        if not self.holds_keys:
            resident = dims if self.kernel == Kernel.DQ else dims[:1]
            buffers["resident"] = [
                _swizzled(self.dtype, self.resident_slots, groups, ROWS, dim) for dim in resident
            ]
            buffers["streamed"] = [_swizzled(self.dtype, self.stages, self.block_kv, dim) for dim in dims]
            return buffers
        buffers["resident"] = [_swizzled(self.dtype, self.resident_slots, self.block_kv, dim) for dim in dims]
        buffers["streamed"] = [_swizzled(self.dtype, self.stages, self.block_q, dim) for dim in dims]
        buffers["streamed"].append(plgpu.SMEM((self.stages, 2, self.block_q), jnp.float32))
        if self.kernel == Kernel.FUSED:
            buffers["ds"] = [_swizzled(self.dtype, 2, self.block_q // ROWS, self.block_kv, ROWS)]
            buffers["dq_staging"] = _swizzled(jnp.float32, self.staging_slots, ROWS, ROWS)
        return buffers

    @property
    def shared_bytes(self) -> int:
        sizes = (math.prod(b.shape) * jnp.dtype(b.dtype).itemsize for b in jax.tree.leaves(self.buffers()))
        return sum(round_up(size, _ALIGNMENT) for size in sizes) + _BARRIER_BYTES


def heads_to_pack(problem: Problem, most: int) -> int:
    """The most query heads, up to `most`, that can share their keys and their schedule."""
    if problem.mask_varies_by_head:
        return 1
    return max(heads for heads in range(1, max(most, 1) + 1) if problem.group % heads == 0)


def _default_heads(kernel: Kernel, block_q: int, problem: Problem) -> int:
    if kernel in (Kernel.FUSED, Kernel.DKV):
        return problem.group
    if kernel == Kernel.FORWARD or block_q > ROWS or problem.head_dim + problem.head_dim_v > 320:
        return 1
    return heads_to_pack(problem, 2)


def _row_items(dtype: Any) -> int:
    return 128 // jnp.dtype(dtype).itemsize


def _swizzled(dtype: Any, *shape: int) -> Any:
    """Swizzled, as both the copy engine and the tensor cores want them."""
    transforms = (plgpu.TilingTransform((8, _row_items(dtype))), plgpu.SwizzleTransform(128))  # type: ignore[abstract]
    return plgpu.SMEM(shape, jnp.dtype(dtype), transforms=transforms)
