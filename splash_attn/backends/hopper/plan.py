"""How one kernel divides its tiles among warpgroups, and what that takes of registers and shared memory."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.backends.hopper.programmable.features import Features
from splash_attn.backends.hopper.smem import Matrix, panel_width
from splash_attn.backends.hopper.wgmma import ROWS, WIDEST
from splash_attn.core.backend import Kernel, Problem
from splash_attn.core.block_sizes import KERNEL_FIELDS, BlockSizes
from splash_attn.core.chips import H100_MULTIPROCESSORS
from splash_attn.support.rounding import round_up, tile_count

DIM_MULTIPLE = 8
"""TMA needs rows that start every 16 bytes."""
PANEL = panel_width(jnp.bfloat16)
SHARED_BYTES = 227 * 1024
_ALIGNMENT = 1024
_BARRIER_BYTES = 512
_FEW_KEYS = 512  # For a query. With more, turns gain more than skipping a band's corners does.
_TERMS = {"DEFAULT": 1, "HIGH": 2, "HIGHEST": 3}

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
    head_dim: int
    head_dim_v: int
    dtype: str
    """Of the products' operands, which is 16 bits wide."""
    terms: int
    """How many of those stand for one of the call's values: up to three for a float32."""
    result_dtype: str
    features: Features
    partial_results: bool = False
    """Whether the results are float32 parts, to be added or merged."""
    parts: int = 1
    """The work items that share the steps of one row of tiles."""
    stages: int = 1
    resident_slots: int = 1
    staging_slots: int = 1
    sums_delta: bool = False
    """Whether the kernel also reads the output, to spare the pass that would find `delta`. The fused one then
    does all of `housekeeping.py`."""
    passes_weights: bool = False
    """With `shares_keys`, whether dk's warpgroup takes the weights from dv's, and so spares a product."""
    keeps_peak: bool = False
    """Whether the forward kernel finds a tile's maximum only once its weights prove too large without."""
    is_training: bool = False
    """Whether a backward pass will find `delta` from the forward kernel's output."""
    drifts: bool = False
    """Whether the dkv kernel's warpgroups take no turns, so that each gains from the tiles that it skips."""
    multiprocessors: int = H100_MULTIPROCESSORS
    interpret: Any = False
    cost_estimate: Any = None

    @classmethod
    def of(cls, kernel: Kernel, sizes: BlockSizes, problem: Problem, **options: Any) -> Plan:
        """The plan for these sizes, with as much buffering as shared memory has room for."""
        block_q, block_kv, heads, stages = (getattr(sizes, name) if name else 0 for name in FIELDS[kernel])
        heads = heads or _default_heads(kernel, block_q, problem)
        shape = block_q, block_kv, heads, padded_dim(problem.head_dim), padded_dim(problem.head_dim_v)
        dtype = "bfloat16" if problem.dtype == "float32" else problem.dtype
        features = Features.of(kernel, problem)
        plan = cls(kernel, *shape, dtype, terms_of(problem), problem.dtype, features, **options)
        # A window's first tile leaves some rows without a peak, which a narrow one never makes up for.
        is_narrow_window = (
            problem.keys_per_query <= 2 * block_kv and 2 * problem.keys_per_query < problem.kv_len
        )
        if kernel == Kernel.FORWARD and may_keep_peak(problem) and not is_narrow_window:
            plan = dataclasses.replace(plan, keeps_peak=True)
        if kernel == Kernel.DKV and not plan.shares_keys and problem.keys_per_query <= _FEW_KEYS:
            plan = dataclasses.replace(plan, drifts=True)
        if kernel == Kernel.FUSED and heads < problem.group:
            plan = plan.in_parts(1)
        plan = dataclasses.replace(plan, stages=stages) if stages else plan._grown(stages=2)
        if kernel == Kernel.DQ and plan.column_groups == 1 and problem.dtype != "float32":
            plan = dataclasses.replace(plan, sums_delta=True)
        if (
            kernel == Kernel.DKV
            and plan.shares_keys
            and plan.terms == 1
            and plan.features == Features(kernel)
        ):
            plan = plan._grown(passes_weights=True)
        plan = plan._grown(resident_slots=2)._grown(staging_slots=2)
        plan = plan if stages else plan._grown(stages=3)._grown(stages=4)
        return plan._grown(resident_slots=3) if kernel == Kernel.FORWARD else plan

    def in_parts(self, parts: int) -> Plan:
        return dataclasses.replace(self, parts=parts, partial_results=True, result_dtype="float32")

    def _grown(self, **slots: Any) -> Plan:
        grown = dataclasses.replace(self, **slots)
        return grown if grown.shared_bytes <= SHARED_BYTES else self

    @property
    def is_exact(self) -> bool:
        """Whether logits are rounded as plain attention rounds them, and no function is approximated."""
        return self.terms > 1

    @property
    def has_remainder(self) -> bool:
        """Whether the logsumexp comes with what rounding it lost."""
        return self.is_exact or self.features.program is not None

    @property
    def tracks_rounding(self) -> bool:
        """Whether the forward kernel keeps a `softmax.Rounding`."""
        return self.is_training and self.keeps_peak

    @property
    def weight_gain(self) -> float:
        """What the backward kernels' weights are multiplied by, and so their sums divided by.

        A weight waits for its cotangent as a float16, and this keeps a small one out of the subnormals.
        """
        return 2.0**15 if self.dtype == "bfloat16" and self.terms == 1 else 1.0

    @property
    def width(self) -> int:
        """Of a warpgroup's tile of scores: the length of a streamed tile."""
        return self.block_q if self.holds_keys else self.block_kv

    @property
    def holds_keys(self) -> bool:
        return self.kernel in (Kernel.FUSED, Kernel.DKV)

    @property
    def shares_keys(self) -> bool:
        """Whether one warpgroup sums dv and another dk, for heads too wide for one to hold both."""
        return self.holds_keys and self.block_kv == ROWS

    @property
    def result_dims(self) -> tuple[int, ...]:
        if self.holds_keys:
            return self.head_dim, self.head_dim_v
        return (self.head_dim if self.kernel == Kernel.DQ else self.head_dim_v,)

    @property
    def column_groups(self) -> int:
        """Into how many a wide result is cut. Each computes the scores for itself: as a warpgroup of its own
        in a kernel that holds queries, and as a work item of its own in one that holds keys."""
        return tile_count(max(self.result_dims), WIDEST)

    def group_width(self, dim: int) -> int:
        return dim if self.column_groups == 1 else round_up(tile_count(dim, self.column_groups), PANEL)

    @property
    def row_blocks(self) -> int:
        """The resident tile's blocks of 64 rows."""
        return (self.block_kv if self.holds_keys else self.heads * self.block_q) // ROWS

    @property
    def warpgroups(self) -> int:
        """Those that compute scores. One more issues the copies, and the fused kernel has one for dq."""
        return max(self.row_blocks, 2) if self.holds_keys else self.row_blocks * self.column_groups

    @property
    def takes_turns(self) -> bool:
        # With one stage, or weights to pass on, the warpgroup whose turn it is would wait for the next.
        can = self.stages > 1 and not (self.passes_weights or self.interpret)
        is_narrow_dq = (
            self.kernel == Kernel.DQ and self.head_dim <= PANEL
        )  # Its products are too short to pay.
        return can and not (self.drifts or is_narrow_dq)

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
    def widest_product(self) -> int:
        """In columns. One instruction must fit the registers that every warpgroup starts with."""
        return {4: 192, 5: 128}.get(self.warpgroups + 1 + self.has_dq_warpgroup, WIDEST)

    @property
    def tile_registers(self) -> int:
        """Those of a thread's registers that hold tiles. A float32 tile takes one for every two columns."""
        widths = [self.group_width(dim) for dim in self.result_dims]
        sums = (max(widths) if self.shares_keys else sum(widths)) // 2
        streamed, sums = self.width, sums + self.features.registers(self.width)
        if self.terms > 1:  # Each tile's product is added to its sum by hand.
            return sums + max(widths) // 2 + streamed * (2 + self.terms) // 4
        return sums + (streamed if self.kernel == Kernel.DQ else streamed * 3 // 4)

    @property
    def statistics(self) -> int:
        """How many numbers the backward kernels read for each query."""
        return 4 if self.has_remainder else 2  # An even count keeps each slot on a multiple of 128 bytes.

    def buffers(self) -> dict[str, Any]:
        """The shared memory of each of the kernel's rings and staging areas."""
        dims = [self.group_width(dim) * self.column_groups for dim in (self.head_dim, self.head_dim_v)]

        def matrices(*shape: int) -> Matrix:
            return Matrix.of(shape, self.dtype, terms=self.terms, interpret=self.interpret)

        def staging(dtype: Any, *slots: int) -> Matrix:
            return Matrix.of((*slots, ROWS, panel_width(dtype)), dtype, interpret=self.interpret)

        buffers: dict[str, Any] = {
            "tickets": plgpu.SMEM((self.resident_slots,), jnp.int32),
            "staging": staging(self.result_dtype, self.warpgroups, self.staging_slots),
            "terms": self.features.buffers(self.stages, self.row_blocks, self.width, self.interpret),
        }
        if not self.holds_keys:
            resident = dims if self.kernel == Kernel.DQ else dims[:1]
            buffers["resident"] = [
                matrices(self.resident_slots, self.row_blocks, ROWS, dim) for dim in resident
            ]
            buffers["streamed"] = [matrices(self.stages, self.block_kv, dim) for dim in dims]
            return buffers
        buffers["resident"] = [matrices(self.resident_slots, self.block_kv, dim) for dim in dims]
        buffers["streamed"] = [matrices(self.stages, self.block_q, dim) for dim in dims]
        buffers["statistics"] = plgpu.SMEM((self.stages, self.statistics, self.block_q), jnp.float32)
        if self.passes_weights:
            buffers["weights"] = [Matrix.of((2, ROWS, self.block_q), jnp.float16, interpret=self.interpret)]
        if self.kernel == Kernel.FUSED:
            buffers["ds"] = [matrices(2, self.block_kv, self.block_q)]
            buffers["dq_staging"] = staging(jnp.float32, 2 * self.staging_slots)
        return buffers

    @property
    def shared_bytes(self) -> int:
        sizes = (math.prod(b.shape) * jnp.dtype(b.dtype).itemsize for b in jax.tree.leaves(self.buffers()))
        return sum(round_up(size, _ALIGNMENT) for size in sizes) + _BARRIER_BYTES


def padded_dim(dim: int) -> int:
    return round_up(dim, DIM_MULTIPLE)


def terms_of(problem: Problem) -> int:
    return _TERMS[problem.precision] if problem.dtype == "float32" else 1


def may_keep_peak(problem: Problem) -> bool:
    """A score function may raise a row's peak at every tile, as ALiBi does, and dropout takes the registers
    that a second try needs."""
    needs_maximum = terms_of(problem) > 1 or problem.returns_max_logit
    return not (needs_maximum or problem.score_function or problem.has_dropout)


def heads_to_pack(problem: Problem, most: int) -> int:
    """The most query heads, up to `most`, that can share their keys and their schedule."""
    if problem.mask_varies_by_head:
        return 1
    return max(heads for heads in range(1, max(most, 1) + 1) if problem.group % heads == 0)


def _default_heads(kernel: Kernel, block_q: int, problem: Problem) -> int:
    if kernel in (Kernel.FUSED, Kernel.DKV):
        return problem.group
    is_wide = terms_of(problem) * (problem.head_dim + problem.head_dim_v) > 320
    return 1 if kernel == Kernel.FORWARD or block_q > ROWS or is_wide else heads_to_pack(problem, 2)
