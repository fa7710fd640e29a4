"""The entry point for a sequence that is split over a mesh axis."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Literal

import jax
from jax.typing import ArrayLike

from splash_attn.api import arguments, mask_arguments, shapes
from splash_attn.api.results import results, without_pairs
from splash_attn.api.scoring_arguments import scoring_of
from splash_attn.api.types import AnyMask, AxisName, MaskMod, Operand, ScoreMod, Window
from splash_attn.core.backend import Inputs
from splash_attn.core.block_sizes import BlockSizes
from splash_attn.core.target import mesh_of
from splash_attn.masks.mask_mod import with_mask_mod
from splash_attn.masks.pattern import SegmentIds
from splash_attn.sharding import context_parallel
from splash_attn.sharding.balance import SequenceSplit
from splash_attn.sharding.placement import MeshAxes, Placement, mesh_axes, stated_axes
from splash_attn.sharding.plan import Plan
from splash_attn.support import checks
from splash_attn.support.modes import entry_point, user_watches_infinities


@entry_point
def context_parallel_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    *,
    axis_name: AxisName,
    strategy: Literal["ring", "all_gather"] = "ring",
    balanced: bool = False,
    batch_axis_name: AxisName | None = None,
    head_axis_name: AxisName | None = None,
    bias: ArrayLike | None = None,
    mask: AnyMask | None = None,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    local_window_size: Window | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    segment_ids: ArrayLike | SegmentIds | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    query_offset: ArrayLike = 0,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
    return_max_logits: bool = False,
    precision: jax.lax.PrecisionLike = None,
    block_sizes: BlockSizes | None = None,
    interpret: Any = False,
) -> Any:
    """`dot_product_attention` over a sequence that is split across the mesh axis `axis_name`.

    Query, key, value and segment ids are whole or, inside a `shard_map` over that axis, this device's
    shards. Either way, every other argument describes the whole sequence, in its original order.

    Args:
      axis_name: The mesh axis, or axes, that split the sequence.
      strategy: `"ring"` passes keys and values between neighbours, so that memory falls with the number of
        shards. `"all_gather"` gives each device all of them.
      balanced: Query, key, value and segment ids are in the zigzag order of `balance_sequence`, as the
        results are.
      batch_axis_name: The mesh axis that splits the batch. An explicit mesh needs none: `query`'s type says.
      head_axis_name: The same for the heads.

    The other arguments, and the results, are those of `dot_product_attention`.
    """
    if not isinstance(strategy, str) or strategy not in context_parallel.STRATEGIES:
        raise ValueError(f'strategy must be "ring" or "all_gather", but it is {strategy!r}.')
    (q, k, v), scales, added_axes = shapes.heads_first(query, key, value)
    mesh = mesh_of((q, k, v))
    axes = mesh_axes("axis_name", axis_name, mesh)
    split = SequenceSplit(math.prod(mesh.shape[axis] for axis in axes), checks.flag("balanced", balanced))
    copies, split_over = (split.shards, axes) if _is_manual(axes, mesh) else (1, ())
    scores = shapes.Scores(q.shape[0], q.shape[1], q.shape[2] * copies, k.shape[2] * copies)
    split.chunk_length(scores.q_len, "query's sequence")
    split.chunk_length(scores.kv_len, "key's sequence")
    if 0 in scores:
        return results(without_pairs(q, k, v, sinks, None, return_max_logits), added_axes, return_residual)

    where = shapes.coordinates(scores, query_offset)
    mask, segments = mask_arguments.split_off_segments(
        mask, segment_ids, scores.batch, q.shape[2], k.shape[2], split_over
    )
    pattern = mask_arguments.pattern_of(
        where,
        mask=mask,
        segments=None,
        is_causal=is_causal,
        window=local_window_size,
        query_offset=query_offset,
        mask_mod=None,
    )
    if segments is not None and pattern.segments is not None:
        raise ValueError(
            "mask hides whole keys or queries, as segment_ids can. Give those tokens an id of their own."
        )
    if mask_mod is not None:
        pattern = with_mask_mod(pattern, mask_mod, where, may_add_segments=segments is None)
    q, scoring = scoring_of(
        q,
        k,
        v,
        where,
        scales=scales,
        scale=scale,
        logits_soft_cap=logits_soft_cap,
        bias=bias,
        score_mod=score_mod,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_rng=dropout_rng,
        precision=precision,
        return_max_logits=return_max_logits,
    )
    options = arguments.options(block_sizes, implementation, interpret)
    options = dataclasses.replace(options, hides_infinities=user_watches_infinities())
    placement = Placement.of(q, k, mesh, *stated_axes(q, mesh, batch_axis_name, head_axis_name, taken=axes))
    plan = Plan(pattern.host_part, axes, split, placement, options)
    outputs = context_parallel.attend(plan, strategy, mesh, Inputs(q, k, v, pattern, scoring), segments)
    if score_mod is not None or mask_mod is not None:
        outputs = shapes.nan_where_positions_overflow(outputs, scores, query_offset)
    return results(outputs, added_axes, return_residual)


def _is_manual(axes: MeshAxes, mesh: Any) -> bool:
    if not axes:
        raise ValueError(f"axis_name must name one of the mesh's axes, {mesh.axis_names}.")
    manual = [axis in mesh.manual_axes for axis in axes]
    if any(manual) != all(manual):
        raise ValueError(f"The enclosing shard_map must be over all of axis_name={axes!r}, or none of it.")
    return all(manual)
