"""tokamax's kernel makers. Arrays are `[heads, seq, dim]`, q is not scaled, and one mask serves all heads."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from splash_attn.api import scoring_arguments, shapes
from splash_attn.api.splash_config import SplashConfig
from splash_attn.compat.jax_splash.calls import DEFAULT_MASK_VALUE, attend_shard, check_divides
from splash_attn.compat.tokamax.calls import KernelSettings, SplashCustomReturnType, lower_mask
from splash_attn.core.backend import Inputs
from splash_attn.core.block_sizes import QKVLayout
from splash_attn.masks.base import Mask
from splash_attn.masks.pattern import Pattern, SegmentIds
from splash_attn.support.modes import entry_point

__all__ = [
    "DEFAULT_MASK_VALUE",
    "LOG2E",
    "NUM_LANES",
    "NUM_SUBLANES",
    "QKVLayout",
    "SegmentIds",
    "SplashAttentionKernel",
    "SplashConfig",
    "make_dynamic_splash_mha",
    "make_dynamic_splash_mqa",
    "make_splash_mha",
    "make_splash_mha_single_device",
    "make_splash_mqa",
    "make_splash_mqa_single_device",
]

NUM_LANES, NUM_SUBLANES = 128, 8
LOG2E = float(np.log2(np.e))
"""What q is multiplied by, for `q_prescaled_log2e`."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SplashAttentionKernel:
    """Attention under one mask. It is a pytree: pass it to `jit` or `shard_map`, or close over it.

    Each leaf leads with the queries, so one `PartitionSpec` of them serves as the whole kernel's.
    """

    _rows: Any
    _dense: Any
    """A mask given as a JAX array, or None."""
    _pattern: Pattern = dataclasses.field(metadata={"static": True})
    _settings: KernelSettings = dataclasses.field(metadata={"static": True})

    @entry_point
    def __call__(
        self,
        q: Any,
        k: Any,
        v: Any,
        segment_ids: SegmentIds | None = None,
        sinks: Any = None,
        *,
        max_logit_value: Any = None,
        prng_key: jax.Array | None = None,
        **overrides: Any,
    ) -> SplashCustomReturnType:
        """The arrays are those of JAX's `SplashAttentionKernel`. Use `vmap` for a batch.

        Args:
          max_logit_value: An estimate that spares tokamax finding each row's maximum. It is unused.
          prng_key: One key, for a config with a `dropout_rate`.
          **overrides: Of the maker's arguments, such as `save_residuals`.

        Returns:
          `[q_heads, q_len, dim_v]`, or with `save_residuals`, that and a dict of `"logsumexp"` and
          `"max_logits"`, each `[q_heads, q_len]`.
        """
        settings = self._settings.overridden(overrides)
        inputs = settings.inputs(q, k, v, segment_ids, sinks)
        self._check_fits(inputs, max_logit_value)
        if settings.config.dropout_rate:
            inputs = self._with_dropout(inputs, settings.config.dropout_rate, prng_key)
        one_head = np.zeros(1, np.int32)
        outputs = attend_shard(self._pattern, one_head, self._rows, self._dense, inputs, settings.options())
        return settings.result(inputs, outputs)

    def manual_sharding_spec(self, sharding: NamedSharding) -> SplashAttentionKernel:
        """This kernel's entry in `shard_map`'s `in_specs`, given how `[q_len]` is sharded."""
        if len(sharding.spec) > 1:
            raise ValueError(f"The spec must be of the queries alone, as P('seq') is, not {sharding.spec}.")
        try:
            sharding.shard_shape((self._pattern.q_len,))
        except ValueError:
            raise ValueError(
                f"{sharding.spec} must divide the mask's {self._pattern.q_len} queries."
            ) from None
        return jax.tree.map(lambda _: sharding.spec, self)

    def _check_fits(self, inputs: Inputs, max_logit_value: Any) -> None:
        heads, needed = inputs.q.shape[1], (inputs.pattern.q_len, inputs.pattern.kv_len)
        if (mask := (len(self._rows), self._pattern.kv_len)) != needed:
            is_manual = jax.sharding.get_abstract_mesh().manual_axes
            hint = " Pass the kernel to shard_map, with its manual_sharding_spec." if is_manual else ""
            raise ValueError(f"mask has shape {mask}, but q and k need [q_len, kv_len] = {needed}.{hint}")
        if (shape := np.shape(max_logit_value)) not in ((), (1,), (heads,)):
            raise ValueError(f"max_logit_value must have shape () or ({heads},), but it has {shape}.")

    def _with_dropout(self, inputs: Inputs, rate: float, prng_key: Any) -> Inputs:
        if not isinstance(prng_key, jax.Array | np.ndarray):
            raise ValueError(f"dropout_rate={rate} needs prng_key=jax.random.key(seed), not {prng_key!r}.")
        scores = shapes.Scores(1, inputs.q.shape[1], inputs.pattern.q_len, inputs.pattern.kv_len)
        # A shard's queries draw as they would in the whole sequence.
        where = shapes.coordinates(scores, query_offset=self._rows[0])
        return inputs.with_scoring(dropout=scoring_arguments.dropout(rate, prng_key, where))


def _make_splash_attention(
    mask: np.ndarray | jax.Array | Mask,
    *,
    config: SplashConfig | None = None,
    is_mqa: bool,
    save_residuals: bool = False,
    mask_value: float = DEFAULT_MASK_VALUE,
    downcast_smem_data: bool = True,
    partial_mask_blocks_dtype: jax.typing.DTypeLike = np.int8,
    q_seq_shards: int,
    implementation: str | None = None,
    invariant: bool = False,
) -> SplashAttentionKernel:
    """Makes the kernel for a mask.

    Args:
      mask: `[q_len, kv_len]`: a `Mask`, or a boolean array.
      config: None takes the tuned defaults for this chip, shape and mask.
      is_mqa: Keys and values have no head axis.
      save_residuals: Also return each row's logsumexp and largest logit. Neither has a gradient.
      mask_value: Any very negative number: the statistics of a row that sees no key.
      downcast_smem_data: Has no effect: the schedule is always compact.
      partial_mask_blocks_dtype: Has no effect either.
      q_seq_shards: Into how many parts `shard_map` will cut the queries.
      implementation: As in `dot_product_attention`.
      invariant: Likewise.
    """
    settings = KernelSettings.of(config, is_mqa, save_residuals, mask_value, implementation, invariant)
    pattern, dense = lower_mask(mask)
    check_divides("q_seq_shards", q_seq_shards, pattern.q_len, "queries")
    # A NumPy leaf belongs to no trace, so a kernel made under one `jit` can be kept for another.
    return SplashAttentionKernel(np.arange(pattern.q_len, dtype=np.int32), dense, pattern, settings)


def _make_dynamic_splash_attention(
    mask: jax.Array,
    *,
    mesh: Mesh | None = None,
    mask_spec: PartitionSpec | None = None,
    config: SplashConfig | None = None,
    is_mqa: bool,
    save_residuals: bool = False,
    mask_value: float = DEFAULT_MASK_VALUE,
    downcast_smem_data: bool = True,
    partial_mask_blocks_dtype: jax.typing.DTypeLike = np.int8,
    implementation: str | None = None,
    invariant: bool = False,
) -> Any:
    """As `make_splash_mha`, for a boolean `[q_len, kv_len]` array that may be traced.

    Given a `mesh` and the `mask_spec` of the queries, returns the kernel and its `manual_sharding_spec`.
    """
    if (mesh is None) != (mask_spec is None):
        raise ValueError("Give both mesh and mask_spec, or neither.")
    kernel = _make_splash_attention(
        jnp.asarray(mask) if isinstance(mask, np.ndarray) else mask,
        config=config,
        is_mqa=is_mqa,
        save_residuals=save_residuals,
        mask_value=mask_value,
        q_seq_shards=1,
        implementation=implementation,
        invariant=invariant,
    )
    if mesh is None or mask_spec is None:
        return kernel
    return kernel, kernel.manual_sharding_spec(NamedSharding(mesh, mask_spec))


make_splash_mha = functools.partial(_make_splash_attention, is_mqa=False)
make_splash_mqa = functools.partial(_make_splash_attention, is_mqa=True)
make_splash_mha_single_device = functools.partial(make_splash_mha, q_seq_shards=1)
make_splash_mqa_single_device = functools.partial(make_splash_mqa, q_seq_shards=1)
make_dynamic_splash_mha = functools.partial(_make_dynamic_splash_attention, is_mqa=False)
make_dynamic_splash_mqa = functools.partial(_make_dynamic_splash_attention, is_mqa=True)
