"""tokamax's ring attention. Its kernel is called inside `shard_map`, on one shard of q, k and v."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.api import arguments, operands
from splash_attn.api.splash_config import SplashConfig
from splash_attn.compat.jax_splash.calls import DEFAULT_MASK_VALUE, check_divides
from splash_attn.compat.tokamax.calls import KernelSettings, SplashCustomReturnType, lower_mask
from splash_attn.core.backend import Inputs
from splash_attn.core.target import mesh_of
from splash_attn.masks import foreign
from splash_attn.masks.base import Mask, is_mask
from splash_attn.masks.computable import ComputableMask
from splash_attn.masks.pattern import Pattern, SegmentIds
from splash_attn.sharding import context_parallel
from splash_attn.sharding.balance import SequenceSplit, balance_sequence, restore_sequence
from splash_attn.sharding.placement import MeshAxes, Placement, mesh_axes, stated_axes
from splash_attn.sharding.plan import Plan
from splash_attn.sharding.ring import ring_attention
from splash_attn.support import checks
from splash_attn.support.modes import entry_point, user_watches_infinities
from splash_attn.support.varying import vary_together

__all__ = ["RingSplashAttentionKernel", "SegmentIds", "SplashConfig", "make_ring_attention"]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class RingSplashAttentionKernel:
    """Attention over a sequence that `ring_axis` splits. It is a pytree with no arrays."""

    ring_axis: str | tuple[str, ...]
    _pattern: Pattern
    """The whole sequence's. If `_zigzag_shards`, it is in the original order, and the arrays are not."""
    _zigzag_shards: int | None
    _settings: KernelSettings

    @entry_point
    def __call__(
        self,
        q: Any,
        k: Any,
        v: Any,
        segment_ids: SegmentIds | None = None,
        sinks: Any = None,
        indexer_mask: Any = None,
        **overrides: Any,
    ) -> SplashCustomReturnType:
        """As `SplashAttentionKernel`'s call, on this device's queries, keys, values and segment ids.

        `indexer_mask`, which MaxText's fork adds, is `[this device's queries, every key]`. True attends, or
        0 if it holds numbers.
        """
        settings = self._settings.overridden(overrides)
        if settings.invariant:
            raise ValueError(
                "invariant=True needs all of a row's keys on one device, and a ring splits them."
            )
        if rate := settings.config.dropout_rate:
            raise ValueError(f"dropout_rate={rate}: this ring takes no key. Use context_parallel_attention.")
        mesh = mesh_of(operands.checked(q=q, k=k, v=v))
        axes = mesh_axes("ring_axis", self.ring_axis, mesh)
        if not set(axes) <= set(mesh.manual_axes):
            raise ValueError(f"Call a ring kernel inside a shard_map over its ring_axis={self.ring_axis!r}.")
        inputs = settings.inputs(q, k, v, segment_ids, sinks, axes)
        plan, segments = self._plan(inputs, mesh, axes, settings), inputs.pattern.segments
        if indexer_mask is None:
            outputs = context_parallel.attend(
                plan, "ring", mesh, inputs._replace(pattern=plan.pattern), segments
            )
        else:  # `attend` would cut this device's rows from a mask, but this one has no others.
            pattern = dataclasses.replace(plan.pattern, dense=_indexed_pairs(indexer_mask, plan))
            own = context_parallel.with_scales_of_shards(inputs._replace(pattern=pattern), axes)
            outputs = ring_attention(plan, *vary_together((own, segments)))
        return settings.result(inputs, outputs)

    def manual_sharding_spec(self) -> RingSplashAttentionKernel:
        """This kernel's entry in `shard_map`'s `in_specs`."""
        return self

    def _plan(self, inputs: Inputs, mesh: Any, axes: MeshAxes, settings: KernelSettings) -> Plan:
        shards = jax.lax.axis_size(axes)
        if self._zigzag_shards not in (None, shards):
            raise ValueError(f"q_seq_shards is {self._zigzag_shards}, but ring_axis has {shards} devices.")
        mask = self._pattern.q_len, self._pattern.kv_len
        if mask != (needed := (shards * inputs.pattern.q_len, shards * inputs.pattern.kv_len)):
            raise ValueError(f"mask has shape {mask}, but {shards} shards of q and k need {needed}.")
        placement = Placement.of(
            inputs.q, inputs.k, mesh, *stated_axes(inputs.q, mesh, None, None, taken=axes)
        )
        options = dataclasses.replace(settings.options(), hides_infinities=user_watches_infinities())
        split = SequenceSplit(shards, balanced=self._zigzag_shards is not None)
        return Plan(self._pattern, axes, split, placement, options)


def make_ring_attention(
    mask: np.ndarray | Mask,
    *,
    config: SplashConfig | None = None,
    is_mqa: bool,
    save_residuals: bool = False,
    mask_value: float = DEFAULT_MASK_VALUE,
    downcast_smem_data: bool = True,
    partial_mask_blocks_dtype: jax.typing.DTypeLike = np.int8,
    ring_axis: str,
    q_seq_shards: int = 1,
    kv_seq_shards: int = 1,
    implementation: str | None = None,
) -> RingSplashAttentionKernel:
    """Makes the ring's kernel for the whole sequence's mask, which must be known on the host.

    Args:
      ring_axis: The mesh axis that splits the sequence.
      q_seq_shards: Its size.
      kv_seq_shards: Its size too.

    The other arguments are those of `make_splash_mha`.
    """
    settings = KernelSettings.of(config, is_mqa, save_residuals, mask_value, implementation)
    if isinstance(mask, jax.Array):
        raise TypeError("A ring's mask must be a Mask or a NumPy array. Pass a traced one as indexer_mask.")
    in_order = _without_zigzag(mask, checks.integer("q_seq_shards", q_seq_shards, 1))
    pattern, _ = lower_mask(mask if in_order is None else in_order)
    check_divides("q_seq_shards", q_seq_shards, pattern.q_len, "queries")
    check_divides("kv_seq_shards", kv_seq_shards, pattern.kv_len, "keys")
    return RingSplashAttentionKernel(ring_axis, pattern, None if in_order is None else q_seq_shards, settings)


def _without_zigzag(mask: Any, shards: int) -> Mask | None:
    """If queries and keys are both in `balance_sequence`'s order, as MaxText puts them: the mask before that.

    It is usually a band, whose blocks are few and need no scan of the pairs.
    """

    def is_zigzag(positions: Any, length: int) -> bool:
        if positions is None or shards == 1 or length % (2 * shards):
            return False
        return np.array_equal(positions, balance_sequence(np.arange(length), shards, axis=0))

    mask = foreign.adopt(mask) if is_mask(mask) else None
    if not isinstance(mask, ComputableMask) or type(mask).__getitem__ is not ComputableMask.__getitem__:
        return None
    if not all(map(is_zigzag, (mask.q_sequence, mask.kv_sequence), mask.shape)):
        return None
    mask = copy.copy(mask)
    mask.q_sequence, mask.kv_sequence = np.arange(mask.shape[0], dtype=np.int32), None
    return mask


def _indexed_pairs(indexer_mask: Any, plan: Plan) -> jax.Array:
    """bool `[1, 1, this device's queries, keys]`, the keys in their original order."""
    pairs = jnp.asarray(arguments.as_array("indexer_mask", indexer_mask))
    if pairs.shape != (needed := (plan.pattern.q_len // plan.split.shards, plan.pattern.kv_len)):
        raise ValueError(
            f"indexer_mask must be [a shard's q_len, kv_len] = {needed}, but it is {pairs.shape}."
        )
    pairs = (pairs if pairs.dtype == bool else pairs == 0)[None, None]
    return restore_sequence(pairs, plan.split.shards, axis=3) if plan.split.balanced else pairs
