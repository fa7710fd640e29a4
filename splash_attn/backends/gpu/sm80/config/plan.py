"""How one kernel divides its tiles among warpgroups, and what that takes of registers and shared memory."""

from __future__ import annotations

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.backends.gpu.fragments import ROWS
from splash_attn.backends.gpu.plan import Plan, heads_to_pack
from splash_attn.backends.gpu.smem import Matrix
from splash_attn.core.backend import Kernel, Problem
from splash_attn.support.rounding import tile_count

_TILE_REGISTERS = 200
"""Of a thread's 255, those that sums and scores may take. The rest hold operands and addresses."""
_MOST_WARPGROUPS = 2  # An SM's registers are enough for this many at 255 a thread.
_WIDEST_TOGETHER = 256  # The columns of dk and dv that leave a thread room for a tile of 64 queries.
_FEWEST_STEPS = 4  # In a split of the dkv kernel.


@dataclasses.dataclass(frozen=True)
class AmperePlan(Plan):
    """Every warp both copies and computes, and a block takes one work item."""

    @classmethod
    def default_heads(cls, kernel: Kernel, block_q: int, problem: Problem) -> int:
        """Two heads fill a warpgroup as two blocks of queries do, and waste less at a band's edges."""
        if (
            kernel == Kernel.DQ
            and block_q == ROWS
            and problem.head_dim + problem.head_dim_v <= _WIDEST_TOGETHER
        ):
            return heads_to_pack(problem, 2)
        return super().default_heads(kernel, block_q, problem)

    @classmethod
    def invariant_block_kv(cls, problem: Problem) -> int:
        return 64 if problem.head_dim + problem.head_dim_v <= _WIDEST_TOGETHER else 32

    def completed(self, problem: Problem, stages: int | None) -> Self:
        plan = self
        if self.holds_keys:  # Splits of the queries fill the card where there are too few tiles of keys.
            items = problem.batch * problem.q_heads // self.heads * tile_count(problem.kv_len, self.block_kv)
            steps = self.heads * problem.q_len * problem.keys_per_query // (problem.kv_len * self.block_q)
            room = self.multiprocessors * _MOST_WARPGROUPS // self.warpgroups
            splits = max(min(2 * room // items, steps // _FEWEST_STEPS), 1)
            if splits > 1 or self.heads < problem.group:
                plan = plan.in_splits(splits)
        plan = dataclasses.replace(plan, stages=stages or 1)
        if plan.is_latent and not stages:  # With one, nothing is copied while a step computes.
            plan = plan.grown(stages=2)
        if plan.shares_keys and not plan.features.differentiated:
            plan = plan.grown(passes_weights=True)
        # A second block hides waits better than a second stage, but decoding has no second block.
        deeper = plan if stages else plan.grown(stages=2)
        return deeper if is_decoding(problem) or deeper.blocks_per_sm == plan.blocks_per_sm else plan

    def obstacle(self) -> str | None:
        if (registers := self.block_registers) > _TILE_REGISTERS:
            return f"need {registers} registers a thread for their tiles, of {_TILE_REGISTERS}"
        if self.warpgroups > _MOST_WARPGROUPS:
            return f"need {self.warpgroups} warpgroups, of {_MOST_WARPGROUPS}, for {self.heads} heads a step"
        return None

    @property
    def column_groups(self) -> int:
        return super().column_groups if self.kernel == Kernel.FORWARD and not self.interpret else 1

    @property
    def shares_keys(self) -> bool:
        """Whether one warpgroup sums dv and another dk, for heads too wide for one to hold both."""
        return self.holds_keys and self.block_kv == ROWS and sum(self.result_dims) > _WIDEST_TOGETHER

    @property
    def block_registers(self) -> int:
        """What a thread holds of one block of 64 rows. A float32 tile takes one register for two columns."""
        sums = max(self.result_dims) if self.shares_keys else sum(self.result_dims)
        scores = self.width * (1 + self.moving.logits if self.kernel == Kernel.FORWARD else 2)
        return (self.group_width(sums) * self.outputs + scores) // 2 + self.features.registers(self.width)

    @property
    def blocks_per_warpgroup(self) -> int:
        """Two halve the reads of the streamed tiles from shared memory."""
        if self.interpret:
            return self.row_blocks
        return (
            2
            if self.row_blocks % 2 == 0
            and self.column_groups == 1
            and 2 * self.block_registers <= _TILE_REGISTERS
            else 1
        )

    @property
    def warpgroups(self) -> int:
        sharing = 2 if self.shares_keys and not self.interpret else self.column_groups
        return self.row_blocks // self.blocks_per_warpgroup * sharing

    @property
    def blocks_per_sm(self) -> int:
        """The thread blocks that are sure to fit at once. Each takes a KiB that the limit leaves out."""
        return min(
            (self.shared_limit + 1024) // (self.shared_bytes + 1024), _MOST_WARPGROUPS // self.warpgroups
        )

    def buffers(self) -> dict[str, Any]:
        matrices = self.matrices
        values = self.group_width(self.head_dim_v) * self.column_groups
        dims = max(self.head_dim, values * self.is_latent), values
        terms = self.features.buffers(self.stages, self.row_blocks, self.width, self.interpret)
        resident = dims[:1] * (1 + self.moving.q) if self.kernel == Kernel.FORWARD else dims
        q, k, v = self.eight_bits
        streamed = [(dims[0], k)] * (1 + self.moving.k) + [(dims[1], v)] * (
            1 + self.moving.v - self.is_latent
        )
        wide = [
            q and matrices(self.row_blocks, ROWS, dims[0]),
            k and matrices(self.width, dims[0]),
            None if self.is_latent else v and matrices(self.width, dims[1], dtype=self.weights_dtype),
        ]
        buffers: dict[str, Any] = {
            "resident": [matrices(self.row_blocks, ROWS, dim, stored_as=q) for dim in resident],
            "streamed": [matrices(self.stages, self.width, dim, stored_as=x) for dim, x in streamed],
            "wide": wide,
            "scales": self.scale_vectors(),
            # Only a bias goes through shared memory. Vectors are small enough to stay in L1.
            "terms": {
                n: x for n, x in zip(self.features.streamed, terms, strict=True) if isinstance(x, Matrix)
            },
        }
        if self.holds_keys:
            buffers["statistics"] = plgpu.SMEM((self.stages, self.statistics, self.block_q), jnp.float32)
        if self.kernel == Kernel.FUSED:
            buffers["ds"] = matrices(self.row_blocks, ROWS, self.block_q)
        if self.passes_weights:
            buffers["weights"] = Matrix.of((ROWS, self.block_q), jnp.float32, interpret=self.interpret)
        return buffers


def is_decoding(problem: Problem) -> bool:
    return problem.q_len <= ROWS // 2
