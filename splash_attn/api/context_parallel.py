"""The entry point for a sequence that is split over a mesh axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
from jax.typing import ArrayLike

from splash_attn.api import arguments, dot_product
from splash_attn.core.backend import Outputs
from splash_attn.core.block_sizes import BlockSizes
from splash_attn.dispatch.choice import Options, mesh_of
from splash_attn.masks import lowering
from splash_attn.masks.base import Mask, is_mask
from splash_attn.masks.pattern import SegmentIds
from splash_attn.sharding.all_gather import all_gather_attention
from splash_attn.sharding.balance import SequenceSplit
from splash_attn.sharding.explicit import map_over_devices
from splash_attn.sharding.placement import Axes, Placement, as_axes
from splash_attn.sharding.plan import Plan, Shard
from splash_attn.sharding.ring import ring_attention
from splash_attn.support import checks
from splash_attn.support.promotion import default_promotion
from splash_attn.support.varying import vary_together

type AxisName = str | tuple[str, ...]

_STRATEGIES: dict[str, Callable[[Plan, Shard], Outputs]] = {
    "ring": ring_attention,
    "all_gather": all_gather_attention,
}


@default_promotion()
def context_parallel_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: AxisName,
    strategy: Literal["ring", "all_gather"] = "ring",
    balanced: bool = False,
    batch_axis_name: AxisName | None = None,
    head_axis_name: AxisName | None = None,
    mask: Mask | None = None,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    local_window_size: int | tuple[int | None, int | None] | None = None,
    implementation: Literal["tpu", "gpu", "cudnn", "xla"] | None = None,
    return_residual: bool = False,
    segment_ids: ArrayLike | SegmentIds | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    block_sizes: BlockSizes | None = None,
    interpret: Any = False,
) -> Any:
    """`dot_product_attention` over a sequence that is split across the mesh axis `axis_name`.

    The arrays are whole or, inside a `shard_map` over that axis, this device's shards. Either way `mask`,
    `is_causal` and `local_window_size` describe the whole sequence, in its original order.

    Args:
      axis_name: The mesh axis, or axes, that split the sequence.
      strategy: `"ring"` passes keys and values between neighbours, so that memory falls with the number of
        shards. `"all_gather"` gives each device all of them.
      balanced: The arrays, segment ids included, are in the order of `balance_sequence`, as the results are.
      batch_axis_name: The mesh axis that splits the batch. An explicit mesh needs none: `query`'s type says.
      head_axis_name: The same for the heads.

    The other arguments, and the results, are those of `dot_product_attention`.
    """
    if not isinstance(strategy, str) or strategy not in _STRATEGIES:
        raise ValueError(f'strategy must be "ring" or "all_gather", but it is {strategy!r}.')
    if mask is not None and not is_mask(mask):
        raise TypeError(
            "mask must be a Mask of the whole sequence. Use NumpyMask, or segment_ids for padding."
        )
    (q, k, v), added_axes = dot_product.heads_first(query, key, value)
    mesh = mesh_of((q, k, v))
    axes = _mesh_axes("axis_name", axis_name, mesh)
    split = SequenceSplit(math.prod(mesh.shape[axis] for axis in axes), checks.flag("balanced", balanced))
    copies = split.shards if _is_manual(axes, mesh) else 1
    scores = dot_product.Scores(q.shape[0], q.shape[1], q.shape[2] * copies, k.shape[2] * copies)
    split.chunk_length(scores.q_len, "query's sequence")
    split.chunk_length(scores.kv_len, "key's sequence")

    pattern = dot_product.mask_pattern(mask, scores, None)
    pattern = lowering.with_band(pattern, dot_product.band_of(is_causal, local_window_size))
    q, static_scale = dot_product.apply_scale(q, scale)
    options = Options(
        scale=static_scale,
        soft_cap=arguments.soft_cap("logits_soft_cap", logits_soft_cap),
        block_sizes=arguments.block_sizes(block_sizes),
        implementation=arguments.implementation(implementation),
        interpret=arguments.interpret(interpret),
    )
    segments = arguments.segments(segment_ids, scores.batch, q.shape[2], k.shape[2])
    shard = Shard(q, k, v, segments, arguments.sinks(sinks, scores.heads, q.dtype))
    placement = _placement(shard, mesh, axes, batch_axis_name, head_axis_name)
    outputs = _attend(Plan(pattern, axes, split, placement, options), strategy, mesh, shard)
    out, logsumexp = (result.swapaxes(1, 2).squeeze(range(added_axes)) for result in outputs)
    return (out, logsumexp) if checks.flag("return_residual", return_residual) else out


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _attend(plan: Plan, strategy: str, mesh: Any, shard: Shard) -> Outputs:
    def on_device(shard: Shard) -> Outputs:
        k, v = (plan.placement.own_kv(shard.q.shape[1], array) for array in (shard.k, shard.v))
        return _STRATEGIES[strategy](plan, vary_together(shard._replace(k=k, v=v)))

    placement, sequence = plan.placement, None if _is_manual(plan.axes, mesh) else plan.axes
    q_spec, kv_spec = jax.P(*placement.q_spec, sequence), jax.P(*placement.kv_spec, sequence)
    segments = jax.tree.map(lambda ids: jax.P(*placement.broadcast_spec(ids), sequence), shard.segments)
    sinks = jax.tree.map(placement.broadcast_spec, shard.sinks)
    specs = Shard._make((q_spec, kv_spec, kv_spec, segments, sinks))
    return map_over_devices(on_device, mesh, (specs,), q_spec)(shard)


def _mesh_axes(name: str, value: Any, mesh: Any) -> Axes:
    if mesh.empty:
        raise ValueError(
            f"{name}={value!r} needs a mesh. Call this under jax.set_mesh, or pass sharded arrays."
        )
    axes = as_axes(value)
    if not axes or any(axis not in mesh.axis_names for axis in axes):
        raise ValueError(f"{name} is {value!r}, but the mesh's axes are {mesh.axis_names}.")
    return axes


def _is_manual(axes: Axes, mesh: Any) -> bool:
    manual = [axis in mesh.manual_axes for axis in axes]
    if any(manual) != all(manual):
        raise ValueError(f"The enclosing shard_map must be over all of axis_name={axes!r}, or none of it.")
    return all(manual)


def _placement(shard: Shard, mesh: Any, sequence: Axes, batch: Any, heads: Any) -> Placement:
    taken, chosen = [*sequence], []
    typed = jax.typeof(shard.q).sharding.spec
    for name, value, entry in (("batch_axis_name", batch, typed[0]), ("head_axis_name", heads, typed[1])):
        axes = as_axes(entry) if value is None else _mesh_axes(name, value, mesh)
        if shared := [axis for axis in axes if axis in taken]:
            raise ValueError(f"{name}: mesh axis {shared[0]!r} cannot split two dimensions of query.")
        taken += axes
        chosen.append([axis for axis in axes if axis not in mesh.manual_axes])
    return Placement.of(shard.q, shard.k, mesh, *chosen)
