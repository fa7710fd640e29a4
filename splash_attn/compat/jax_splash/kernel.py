"""The kernel makers of JAX's splash package. Arrays are `[heads, seq, dim]`, and q is not scaled."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from splash_attn.api import arguments
from splash_attn.compat.jax_splash.calls import (
    DEFAULT_MASK_VALUE,
    SplashCustomReturnType,
    attend_shard,
    check_divides,
    check_mask_value,
    checkpoint_name,
    lower_mask,
    splash_inputs,
    splash_result,
)
from splash_attn.core.backend import Inputs
from splash_attn.core.block_sizes import BlockSizes
from splash_attn.core.options import Options
from splash_attn.masks.base import Mask
from splash_attn.masks.pattern import Pattern, SegmentIds
from splash_attn.scoring.scoring import Scoring
from splash_attn.support import checks
from splash_attn.support.modes import entry_point


@dataclasses.dataclass(frozen=True)
class _Static:
    pattern: Pattern
    """The whole mask as far as it is known on the host. It holds no arrays."""
    mask_heads: int
    head_shards: int
    scoring: Scoring
    """It holds no arrays either."""
    options: Options
    is_mqa: bool
    save_residuals: bool


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SplashAttentionKernel:
    """Attention under one mask. It is a pytree: pass it to `jit` or `shard_map`, or close over it.

    `shard_map` cuts `_heads` and `_rows` as it cuts q, which tells each shard what part of the mask it has.
    Uncut, their shapes alone show that the whole mask applies, so it stays known at compile time.
    """

    _heads: Any
    _rows: Any
    _dense: Any
    """A mask given as a JAX array, or None."""
    _static: _Static = dataclasses.field(metadata={"static": True})

    @entry_point
    def __call__(
        self, q: Any, k: Any, v: Any, segment_ids: SegmentIds | None = None, sinks: Any = None
    ) -> SplashCustomReturnType:
        """
        Args:
          q: `[q_heads, q_len, dim]`, already scaled. Use `vmap` for a batch.
          k: `[kv_heads, kv_len, dim]`, or `[kv_len, dim]` for a multi-query kernel.
          v: As `k`, with a last axis of its own.
          segment_ids: int `[q_len]` and `[kv_len]`.
          sinks: `[q_heads]`.

        Returns:
          `[q_heads, q_len, dim_v]`, or with `save_residuals`, `(that, (logsumexp,))`.
        """
        static = self._static
        inputs = splash_inputs(q, k, v, segment_ids, sinks, static.scoring, is_mqa=static.is_mqa)
        self._check_fits(inputs)
        outputs = attend_shard(static.pattern, self._heads, self._rows, self._dense, inputs, static.options)
        return splash_result(outputs, static.save_residuals)

    def manual_sharding_spec(self, sharding: NamedSharding) -> SplashAttentionKernel:
        """This kernel's entry in `shard_map`'s `in_specs`, given how `[q_heads, q_len]` is sharded."""
        head_axes, row_axes, *others = (*sharding.spec, None, None)
        if any(axes is not None for axes in others):
            raise ValueError(
                f"sharding may split heads and queries, but not keys. Its spec is {sharding.spec}."
            )
        if self._static.mask_heads == 1:
            head_axes = None
        spec = PartitionSpec(head_axes, row_axes)
        shape = (self._static.mask_heads, self._static.pattern.q_len)
        try:
            NamedSharding(sharding.mesh, spec).shard_shape(shape)
        except ValueError:
            raise ValueError(
                f"sharding {spec} must divide the mask's [heads, q_len], {shape}, evenly."
            ) from None
        dense = None if self._dense is None else spec
        return SplashAttentionKernel(PartitionSpec(head_axes), PartitionSpec(row_axes), dense, self._static)

    def _check_fits(self, inputs: Inputs) -> None:
        static = self._static
        mask = (len(self._heads), len(self._rows), static.pattern.kv_len)
        needed = (*inputs.q.shape[1:3], inputs.k.shape[2])
        # With one mask for all heads, it does not matter which of them a shard holds.
        may_be_a_shard = static.head_shards > 1 or bool(jax.sharding.get_abstract_mesh().manual_axes)
        is_shared = self._dense is None and not static.pattern.varies_by_head
        heads_fit = mask[0] in (1, needed[0]) or (may_be_a_shard and is_shared and mask[0] % needed[0] == 0)
        if not heads_fit or mask[1:] != needed[1:]:
            hint = " Pass the kernel to shard_map, with its manual_sharding_spec." if may_be_a_shard else ""
            raise ValueError(
                f"mask has shape {mask}, but q and k need [heads, q_len, kv_len] = {needed}.{hint}"
            )


def _make_splash_attention(
    mask: np.ndarray | jax.Array | Mask,
    *,
    block_sizes: BlockSizes | None = None,
    is_mqa: bool,
    save_residuals: bool = False,
    mask_value: float = DEFAULT_MASK_VALUE,
    attn_logits_soft_cap: float | None = None,
    downcast_smem_data: bool = True,
    head_shards: int,
    q_seq_shards: int,
    residual_checkpoint_name: str | None = None,
    interpret: Any = False,
    implementation: str | None = None,
    invariant: bool = False,
) -> SplashAttentionKernel:
    """Makes the kernel for a mask.

    Args:
      mask: `[heads, q_len, kv_len]`: a `MultiHeadMask`, or a boolean array, which may be traced.
      block_sizes: None takes the tuned defaults for this chip, shape and mask.
      is_mqa: Keys and values have no head axis.
      save_residuals: Also return the logsumexp, which is differentiable.
      mask_value: Any very negative number. A masked pair's weight is exactly 0.
      attn_logits_soft_cap: Logits become `cap * tanh(logits / cap)`.
      downcast_smem_data: Has no effect: the schedule is always compact.
      head_shards: Into how many parts `shard_map` will cut the heads.
      q_seq_shards: Into how many parts it will cut the queries.
      residual_checkpoint_name: Names the output and logsumexp, for a `jax.checkpoint` policy to keep.
      interpret: Run the kernels on the CPU: the TPU's, unless `implementation` names the GPU's.
      implementation: As in `dot_product_attention`.
      invariant: Likewise.
    """
    check_mask_value(mask_value)
    soft_cap = arguments.soft_cap("attn_logits_soft_cap", attn_logits_soft_cap)
    scoring = Scoring(soft_cap=soft_cap, is_invariant=checks.flag("invariant", invariant))
    options = arguments.options(block_sizes, implementation, interpret)
    options = dataclasses.replace(options, residual_checkpoint_name=checkpoint_name(residual_checkpoint_name))
    advice = "For one mask on every head, pass MultiHeadMask([mask]) or array[None]."
    pattern, dense = lower_mask(mask, ("heads", "q_len", "kv_len"), advice)
    heads = np.shape(mask)[0]
    head_shards = checks.integer("head_shards", head_shards, 1)
    if heads > 1:
        check_divides("head_shards", head_shards, heads, "heads")
    check_divides("q_seq_shards", q_seq_shards, pattern.q_len, "queries")
    static = _Static(
        pattern, heads, head_shards, scoring, options, is_mqa, checks.flag("save_residuals", save_residuals)
    )
    # NumPy leaves belong to no trace, so a kernel made under one `jit` can be kept for another.
    head_numbers, rows = (np.arange(count, dtype=np.int32) for count in (heads, pattern.q_len))
    return SplashAttentionKernel(head_numbers, rows, dense, static)


make_splash_mha = functools.partial(_make_splash_attention, is_mqa=False)
make_splash_mqa = functools.partial(_make_splash_attention, is_mqa=True)
make_splash_mha_single_device = functools.partial(make_splash_mha, head_shards=1, q_seq_shards=1)
make_splash_mqa_single_device = functools.partial(make_splash_mqa, head_shards=1, q_seq_shards=1)
