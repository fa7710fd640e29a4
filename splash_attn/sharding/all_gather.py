"""Context parallelism in which every device gathers all the keys and values."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp

from splash_attn.core.backend import Inputs, Outputs
from splash_attn.dispatch import autodiff, eight_bits
from splash_attn.masks import lowering
from splash_attn.masks.pattern import Pattern, SegmentIds
from splash_attn.sharding import blocks, cutting
from splash_attn.sharding.balance import restore_sequence
from splash_attn.sharding.placement import switch_on
from splash_attn.sharding.plan import Plan
from splash_attn.support.dtypes import widened
from splash_attn.support.modes import library_modes


def all_gather_attention(plan: Plan, local: Inputs, segments: SegmentIds | None) -> Outputs:
    local, own_keys = eight_bits.with_wide_gradients(local), local.k.shape[2]
    local = local.with_keys(lambda array: _gather_keys(plan, array) if array.shape[2] == own_keys else array)
    if segments is not None:
        local = local.with_pattern(segments=segments._replace(kv=_gather(plan, segments.kv)))
    count = plan.split.chunks.shape[1]
    step = 1 if cutting.needs_consecutive_tokens(local) else count
    parts = [_attend(plan, local, slice(first, first + step)) for first in range(0, count, step)]
    return jax.tree.map(lambda *rows: jnp.concatenate(rows, axis=2), *parts)


def _attend(plan: Plan, local: Inputs, chunks: slice) -> Outputs:
    """For some of the device's chunks of queries."""
    whole, length = plan.pattern, plan.query_chunk
    queries = slice(chunks.start * length, chunks.stop * length)

    def attend(host: Pattern) -> Outputs:
        inputs = cutting.cut(plan, local, cutting.Piece(queries, None, host), local.k, local.v)
        if host.intervals is not None:
            inputs = inputs._replace(
                pattern=lowering.with_intervals(inputs.pattern, host.intervals, whole.keys_per_query())
            )
        return plan.placement.with_own_masks(functools.partial(autodiff.attend, options=plan.options), inputs)

    if whole.needs_stored_tiles or whole.varies_by_head:
        keys = [range(whole.kv_len)]
        patterns = [blocks.cut(whole, blocks.spans(own[chunks], length), keys) for own in plan.split.chunks]
        return switch_on(jax.lax.axis_index(plan.axes), patterns, attend)
    # Traced intervals let one kernel serve every shard.
    positions = (plan.chunks()[chunks, None] * length + jnp.arange(length, dtype=jnp.int32)).ravel()
    intervals = None if whole.band.is_open and not whole.fixed else whole.visible_keys(positions)
    return attend(Pattern(len(positions), whole.kv_len, intervals=intervals))


def _gather(plan: Plan, array: jax.Array, dtype: Any = None) -> jax.Array:
    whole = jax.lax.all_gather(array, plan.axes, axis=2, tiled=True).astype(dtype or array.dtype)
    return restore_sequence(whole, plan.split.shards, axis=2) if plan.split.balanced else whole


def _gather_keys(plan: Plan, array: jax.Array) -> jax.Array:
    return (_gather_floats if jnp.issubdtype(array.dtype, jnp.floating) else _gather)(plan, array)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _gather_floats(plan: Plan, array: jax.Array) -> jax.Array:
    return _gather(plan, array)


@_gather_floats.defjvp
@library_modes()
def _gather_floats_jvp(plan: Plan, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """The tangent travels in float32, so that its transpose sums the devices' gradients in that."""
    (array,), (tangent,) = primals, tangents
    return _gather_floats(plan, array), _gather(plan, widened(tangent), array.dtype)
