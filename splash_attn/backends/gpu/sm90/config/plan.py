"""How one kernel divides its tiles among warpgroups, and what that takes of registers and shared memory."""

from __future__ import annotations

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.backends.gpu.fragments import ROWS, WIDEST
from splash_attn.backends.gpu.mods.features import Features
from splash_attn.backends.gpu.plan import Plan, heads_to_pack, parts_of
from splash_attn.backends.gpu.sizes import is_band, must_repeat
from splash_attn.backends.gpu.sm90.config import turns
from splash_attn.backends.gpu.smem import PANEL, Matrix, panel_width
from splash_attn.backends.gpu.widening import Warps
from splash_attn.core.backend import Kernel, Problem
from splash_attn.support.rounding import tile_count

_SPARE_WARPS = 3  # Beside the one that issues the copies, in its warpgroup.
_ASSISTED_REGISTERS = 208
_SCALAR_REGISTERS = 26
_MOST_FUSED_PANELS = 5  # Of the head dims together. Shared memory has no room for more.
_FEW_KEYS = 512  # For a query. With more, ping-pong gains more than skipping a band's corners does.


@dataclasses.dataclass(frozen=True)
class HopperPlan(Plan):
    """Warpgroups are specialised: one copies, the others compute, and blocks are persistent."""

    resident_slots: int = 1
    staging_slots: int = 1
    lands_ahead: bool = False
    """Whether 8-bit tiles that must be converted have a landing slot for each stage, and not just one."""
    shares_scores: bool = False
    """Whether the forward kernel's two column groups each contract half of the head dim, and swap sums."""
    keeps_max: bool = False
    """Whether the forward kernel finds a tile's maximum only once its weights prove too large without."""
    overlaps: bool = True
    """Whether a forward warpgroup's softmax runs beside its own product with the values, which takes the
    registers for two tiles. A tangent's wider tiles gain more than that."""
    drifts: bool = False
    """Whether the dkv kernel does without ping-pong, so that each warpgroup gains from what it skips."""
    consumers_make_dq: bool = False
    """Whether the fused kernel does without a warpgroup for dq, because wide heads need its registers."""
    folds_statistics: bool = False
    """Whether the fused kernel's products subtract the row statistics: see `bwd/folded_statistics.py`."""

    def completed(self, problem: Problem, stages: int | None) -> Self:
        choose = {
            Kernel.FORWARD: self._forward,
            Kernel.DQ: self._dq,
            Kernel.DKV: self._dkv,
            Kernel.FUSED: self._fused,
        }
        plan = choose[self.kernel](problem, stages).grown(resident_slots=2).grown(staging_slots=2)
        if not stages:
            plan = plan.grown(stages=3)
            plan = plan if plan._decodes_narrow_heads(problem) else plan.grown(stages=4)
        return plan.grown(resident_slots=3) if self.kernel == Kernel.FORWARD else plan

    def _forward(self, problem: Problem, stages: int | None) -> Self:
        keys = problem.keys_per_query
        # A window's first tile leaves some rows without a max, which a narrow one never makes up for.
        is_narrow_window = keys <= 2 * self.block_kv and 2 * keys < problem.kv_len
        plan = dataclasses.replace(
            self,
            keeps_max=may_keep_max(problem) and not (is_narrow_window or any(self.moving)),
            overlaps=not self.moving.logits or self.block_kv > PANEL or self.fits_registers,
        )._with_stages(stages)
        is_plain = plan.parts == 1 and not (any(plan.moving) or plan.has_narrow_scores or plan.is_invariant)
        if plan.warpgroups == plan.column_groups == 2 and is_plain and not plan.interpret:
            plan = plan.grown(shares_scores=True)
        return plan.grown(lands_ahead=plan.converts)

    def _dq(self, problem: Problem, stages: int | None) -> Self:
        sums_delta = self.column_groups == 1 and problem.dtype != "float32"
        return dataclasses.replace(self, sums_delta=sums_delta)._with_stages(stages)

    def _dkv(self, problem: Problem, stages: int | None) -> Self:
        plan = self._with_stages(stages)
        if not plan.shares_keys:
            return dataclasses.replace(plan, drifts=problem.keys_per_query <= _FEW_KEYS)
        return plan.grown(passes_weights=plan.parts == 1 and plan.features == Features(plan.kernel))

    def _fused(self, problem: Problem, stages: int | None) -> Self:
        plan = dataclasses.replace(self, adds_in_turn=must_repeat(problem))
        plan = plan.in_splits(1) if plan.heads < problem.group else plan
        is_usual_tile = (plan.block_q, plan.block_kv) == (ROWS, 2 * ROWS)
        if is_usual_tile and not plan.fits_registers and consumers_can_make_dq(problem):
            return dataclasses.replace(plan, consumers_make_dq=True, staging_slots=2)._with_stages(stages)
        plan = plan._with_stages(stages)
        return (
            plan.grown(adds_in_turn=True)
            if turns.are_faster(problem, plan.block_kv, plan.multiprocessors)
            else plan
        )

    def _with_stages(self, stages: int | None) -> Self:
        """The caller's, or else the fewest that let copies overlap products. More come last, if they fit."""
        return dataclasses.replace(self, stages=stages) if stages else self.grown(stages=2 + self.is_latent)

    def _decodes_narrow_heads(self, problem: Problem) -> bool:
        """Ungrouped, their rows are short bursts that lie far apart, and more in flight slow the memory."""
        is_decoding = self.kernel == Kernel.FORWARD and problem.q_len <= ROWS and problem.group == 1
        return is_decoding and self.head_dim <= PANEL and not (self.page_size or self.converts)

    @property
    def has_narrow_scores(self) -> bool:
        return has_narrow_scores(self)

    @property
    def converts(self) -> bool:
        """Whether the spare warps have 8-bit tiles to convert, or their scales to bring."""
        _, k, v = self.eight_bits
        return bool(v or (k and k.is_scaled_by_token)) if self.has_narrow_scores else any(self.eight_bits)

    @property
    def converters(self) -> tuple[Warps, Warps]:
        """For queries and keys, and for values. An assistant takes whichever tiles hold the values."""
        spare = Warps(4 * self.warpgroups + 1, _SPARE_WARPS, 8 if self.warpgroups == 1 else 2)
        of_values = Warps(4 * self.warpgroups + 4, 4, 8) if self.has_assistant else spare
        return of_values if self.is_latent else spare, of_values

    @property
    def descends(self) -> bool:
        return self.keeps_max and self.features.program is not None

    @property
    def tracks_rounding(self) -> bool:
        return self.is_training and self.keeps_max

    @property
    def weight_gain(self) -> float:
        """A weight waits for its cotangent as a float16, and this keeps a small one out of the subnormals."""
        return 2.0**15 if self.dtype == "bfloat16" and self.parts == 1 else 1.0

    @property
    def shares_keys(self) -> bool:
        """Whether one warpgroup sums dv and another dk, for heads too wide for one to hold both."""
        return self.holds_keys and self.block_kv == ROWS

    @property
    def warpgroups(self) -> int:
        """Those that compute scores. One more issues the copies, and the fused kernel has one for dq."""
        return max(self.row_blocks, 2) if self.holds_keys else self.row_blocks * self.column_groups

    @property
    def ping_pongs(self) -> bool:
        # With one stage, or weights to pass on, the warpgroup whose turn it is would wait for the next.
        can = self.stages > 1 and not (self.passes_weights or self.shares_scores or self.interpret)
        # Narrow products are too short to pay, and a turn that took in dq would be too long.
        is_narrow_dq = self.kernel == Kernel.DQ and self.head_dim <= PANEL
        return can and not (self.drifts or is_narrow_dq or self.consumers_make_dq)

    @property
    def hides_pv(self) -> bool:
        """With `keeps_max`, whether the exponentials run beside the product with the values. The logits are
        kept for a second try, so that takes many registers, and pays where no other warpgroup fills in."""
        has_room = self.tile_registers + self.width // 4 + _SCALAR_REGISTERS <= self.register_limit
        return has_room and self.warpgroups == 1 and not self.interpret

    @property
    def has_dq_warpgroup(self) -> bool:
        return self.kernel == Kernel.FUSED and not self.consumers_make_dq

    @property
    def dq_warpgroups(self) -> int:
        """In the fused kernel, how many share the making of dq."""
        return self.warpgroups if self.consumers_make_dq else 1

    @property
    def adds_results(self) -> bool:
        """Whether the items that share a tile of keys add to one dk and dv, and do not write their own."""
        return self.kernel == Kernel.FUSED and self.partial_results and not self.adds_in_turn

    @property
    def has_assistant(self) -> bool:
        """Whether there is one more warpgroup: for dq, or to widen values, which spare warps do slowly."""
        widens = self.eight_bits[2] is not None
        has_room = self.warpgroups == 2 and self.tile_registers + _SCALAR_REGISTERS <= _ASSISTED_REGISTERS
        return self.has_dq_warpgroup or (widens and (self.warpgroups == 1 or has_room))

    @property
    def register_limit(self) -> int:
        """For each thread that computes scores, once the other warpgroups have given theirs up."""
        if self.has_assistant and self.warpgroups > 1:
            return _ASSISTED_REGISTERS
        return {1: 240, 2: 232 if self.consumers_make_dq else 240, 3: 160, 4: 112}[self.warpgroups]

    @property
    def helper_registers(self) -> tuple[int, int]:
        """What that leaves for each thread of the copying warpgroup, and of an assistant."""
        if self.warpgroups == 1:
            return 128, 128
        return {240: 24, 232: 40}.get(self.register_limit, 32), 64

    @property
    def widest_product(self) -> int:
        """In columns. One instruction must fit the registers that every warpgroup starts with."""
        return {4: 192, 5: 128}.get(self.warpgroups + 1 + self.has_assistant, WIDEST)

    @property
    def tile_registers(self) -> int:
        """Those of a thread's registers that hold tiles. A float32 tile takes one for every two columns."""
        widths = [self.group_width(dim) for dim in self.result_dims]
        sums = (max(widths) if self.shares_keys else sum(widths)) // 2 * self.outputs
        streamed, sums = self.width * (1 + self.moving.logits), sums + self.features.registers(self.width)
        sums += self.width // 4 * (self.scale_vectors()[0] is not None and not self.is_latent)
        if self.parts > 1:  # Each tile's product is added to its sum by hand.
            return sums + max(widths) // 2 * self.outputs + streamed * (2 + self.parts) // 4
        return sums + (streamed if self.kernel == Kernel.DQ else streamed * (6 if self.overlaps else 5) // 8)

    @property
    def fits_registers(self) -> bool:
        if self.consumers_make_dq:  # Their plain loop has fewer scalars.
            return True
        return self.warpgroups <= 4 and self.tile_registers + _SCALAR_REGISTERS <= self.register_limit

    def buffers(self) -> dict[str, Any]:
        """The shared memory of each of the kernel's pipelines and staging areas."""
        dims = [self.group_width(dim) * self.column_groups for dim in (self.head_dim, self.head_dim_v)]
        if self.kernel == Kernel.FORWARD:  # It cuts only the values into groups.
            dims = [max(self.head_dim, dims[1])] if self.is_latent else [self.head_dim, dims[1]]

        matrices = self.matrices

        def staging(dtype: Any, *slots: int) -> Matrix:
            return Matrix.of((*slots, ROWS, panel_width(dtype)), dtype, interpret=self.interpret)

        buffers: dict[str, Any] = {
            "tickets": plgpu.SMEM((self.resident_slots,), jnp.int32),
            "staging": staging(self.result_dtype, self.warpgroups, self.staging_slots),
            "terms": self.features.buffers(self.stages, self.row_blocks, self.width, self.interpret),
        }
        if not self.holds_keys:
            return buffers | self._held_queries(dims) | self._streamed_keys(dims)
        buffers["resident"] = [matrices(self.resident_slots, self.block_kv, dim) for dim in dims]
        buffers["streamed"] = [matrices(self.stages, self.block_q, dim) for dim in dims]
        buffers["statistics"] = plgpu.SMEM((self.stages, self.statistics, self.block_q), jnp.float32)
        if self.folds_statistics:
            buffers["statistics"] = plgpu.SMEM((self.stages, self.block_q, 8), jnp.bfloat16)
        if self.passes_weights:
            buffers["weights"] = [Matrix.of((2, ROWS, self.block_q), jnp.float16, interpret=self.interpret)]
        if self.kernel == Kernel.FUSED:
            buffers["ds"] = [matrices(2, self.block_kv, self.block_q)]
        if self.has_dq_warpgroup:
            buffers["dq_staging"] = self.dq_staging(jnp.float32)
        return buffers

    def dq_staging(self, dtype: Any) -> Matrix:
        """In turns, a slot holds a float32 product of 64 columns, or those columns in dq's own `dtype`."""
        if self.adds_in_turn:
            return Matrix.of((2, ROWS, 2 * panel_width(dtype)), dtype, interpret=self.interpret)
        shape = 2 * (2 if self.folds_statistics else self.staging_slots), ROWS, panel_width(jnp.float32)
        return Matrix.of(shape, jnp.float32, interpret=self.interpret)

    def _held_queries(self, dims: list[int]) -> dict[str, Any]:
        stored, shape = self.eight_bits[0], (self.resident_slots, self.row_blocks, ROWS)
        widths = dims if self.kernel == Kernel.DQ else dims[:1] * (1 + self.moving.q)
        return {
            "resident": [self.matrices(*shape, dim, stored_as=stored) for dim in widths],
            "wide_queries": self.matrices(*shape, dims[0]) if stored and not self.has_narrow_scores else None,
        }

    def _streamed_keys(self, dims: list[int]) -> dict[str, Any]:
        _, k, v = self.eight_bits
        slots, (key_dim, value_dim) = self.stages if self.lands_ahead else 1, (dims[0], dims[-1])
        keys = self.matrices(
            self.stages, self.block_kv, key_dim, stored_as=k if self.has_narrow_scores else None
        )
        values = self.matrices(self.stages, self.block_kv, value_dim, dtype=self.weights_dtype)
        landing = (None if self.has_narrow_scores else k, key_dim), (None if self.is_latent else v, value_dim)
        return {
            "streamed": [[keys] * (1 + self.moving.k), [values] * (1 + self.moving.v)][: len(dims)],
            "landing": [x and self.matrices(slots, self.block_kv, dim, stored_as=x) for x, dim in landing],
            "scales": self.scale_vectors(),
            "halves": [plgpu.SMEM((2, ROWS * self.block_kv), jnp.float32)] * self.shares_scores,
        }

    @property
    def cached_bytes(self) -> int:
        return super().cached_bytes // (4 if self.kernel == Kernel.FUSED else 1)  # So dq is cast sooner.

    def obstacle(self) -> str | None:
        if self.warpgroups > (most := 2 if self.kernel == Kernel.FUSED else 4):
            return f"need {self.warpgroups} warpgroups, of {most}, for {self.heads} heads a step"
        if self.column_groups > 1 and self.kernel == Kernel.FUSED:
            return f"are for the fused kernel, which takes head dims up to {WIDEST}"
        # Values trail their keys by a step, and latent ones hold the keys' slot that long.
        if self.stages < (fewest := 2 + self.is_latent) and self.kernel == Kernel.FORWARD:
            return f"need room for pipeline_stages={fewest} or more"
        if not self.fits_registers:
            return (
                f"need {self.tile_registers + _SCALAR_REGISTERS} registers a thread, of {self.register_limit}"
            )
        if self.width > (widest := self.features.widest_tile):
            return f"stream {self.width} tokens a step, and a table by distance allows {widest}"
        return None

    @classmethod
    def invariant_block_kv(cls, problem: Problem) -> int:
        dims = (problem.head_dim + problem.head_dim_v) * (2 if any(problem.eight_bits) else 1)
        return 128 if dims <= 256 and not problem.score_function else 64 if dims <= 512 else 32

    @classmethod
    def default_heads(cls, kernel: Kernel, block_q: int, problem: Problem) -> int:
        is_wide = parts_of(problem) * (problem.head_dim + problem.head_dim_v) > 320
        if kernel == Kernel.DQ and block_q <= ROWS and not is_wide:
            return heads_to_pack(problem, 2)
        return super().default_heads(kernel, block_q, problem)


def has_narrow_scores(call: Problem | Plan) -> bool:
    """Whether q and k are multiplied as they are stored: both in fp8, or both in int8."""
    q, k, _ = call.eight_bits
    return bool(q and k and (q.dtype == "int8") == (k.dtype == "int8")) and not call.is_latent


def consumers_can_make_dq(problem: Problem) -> bool:
    """They have no registers for a function or a stored mask. They add dq only in any order, and only to
    sums that the kernel itself prepares."""
    panels = tile_count(problem.head_dim, PANEL) + tile_count(problem.head_dim_v, PANEL)
    is_plain = is_band(problem) and not (problem.score_function or problem.has_dropout)
    can_prepare = problem.dtype != "float32" and problem.q_len >= ROWS
    return panels <= _MOST_FUSED_PANELS and is_plain and can_prepare and not must_repeat(problem)


def may_keep_max(problem: Problem) -> bool:
    """Dropout and a long function take the registers that a second try needs. And whether a warp tries again
    depends on all of its rows."""
    needs_maximum = parts_of(problem) > 1 or problem.returns_max_logit or problem.is_invariant
    return not (needs_maximum or problem.has_dropout or Features.of(Kernel.FORWARD, problem).is_long)
