"""Context parallelism in which every device gathers all the keys and values."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from splash_attn.core.backend import Outputs
from splash_attn.dispatch import autodiff
from splash_attn.masks.pattern import KeyIntervals, Pattern
from splash_attn.sharding import blocks
from splash_attn.sharding.balance import balance_sequence, restore_sequence
from splash_attn.sharding.placement import switch_on
from splash_attn.sharding.plan import Plan, Shard


def all_gather_attention(plan: Plan, shard: Shard) -> Outputs:
    segments = shard.segments and shard.segments._replace(kv=_gather(plan, shard.segments.kv))
    k, v = (_gather_summing_in_float32(plan, array) for array in (shard.k, shard.v))
    shard = shard._replace(k=k, v=v, segments=segments)

    def attend(pattern: Pattern) -> Outputs:
        return plan.placement.with_own_masks(
            lambda own: autodiff.attend(shard.under(own), plan.options), pattern
        )

    whole, index = plan.pattern, jax.lax.axis_index(plan.axes)
    length = plan.split.chunk_length(whole.q_len)
    if whole.needs_stored_tiles or whole.varies_by_head:
        keys = [range(whole.kv_len)]
        patterns = [blocks.cut(whole, blocks.spans(chunks, length), keys) for chunks in plan.split.chunks]
        return switch_on(index, patterns, attend)
    # Traced intervals let one kernel serve every shard.
    chunks = jnp.asarray(plan.split.chunks, jnp.int32)[index]
    positions = (chunks[:, None] * length + jnp.arange(length, dtype=jnp.int32)).ravel()
    return attend(Pattern(len(positions), whole.kv_len, intervals=_intervals(whole, positions)))


def _intervals(whole: Pattern, positions: jax.Array) -> KeyIntervals | None:
    if whole.band.is_open and not whole.fixed:
        return None
    intervals = whole.band.key_intervals(positions[None, None], whole.kv_len)
    if (fixed := whole.key_intervals()) is None:
        return intervals
    return intervals.intersect(KeyIntervals(*(jnp.asarray(bound)[..., positions] for bound in fixed)))


def _gather(plan: Plan, array: jax.Array) -> jax.Array:
    whole = jax.lax.all_gather(array, plan.axes, axis=2, tiled=True)
    return restore_sequence(whole, plan.split.shards, axis=2) if plan.split.balanced else whole


def _scatter(plan: Plan, _: None, gradient: jax.Array) -> tuple[jax.Array]:
    if plan.split.balanced:
        gradient = balance_sequence(gradient, plan.split.shards, axis=2)
    wide = gradient.astype(jnp.promote_types(gradient.dtype, jnp.float32))
    return (jax.lax.psum_scatter(wide, plan.axes, scatter_dimension=2, tiled=True).astype(gradient.dtype),)


_gather_summing_in_float32 = jax.custom_vjp(_gather, nondiff_argnums=(0,))
_gather_summing_in_float32.defvjp(lambda plan, array: (_gather(plan, array), None), _scatter)
