"""The calling convention of JAX's splash package, which its kernels, its references and tokamax share."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from splash_attn.api import arguments, operands, shapes
from splash_attn.api.quantized import scales_of
from splash_attn.core.backend import Inputs, Outputs
from splash_attn.core.options import Options
from splash_attn.masks import lowering, shards
from splash_attn.masks.base import is_mask
from splash_attn.masks.pattern import Pattern
from splash_attn.scoring.scoring import Scoring
from splash_attn.sharding import batch_and_heads
from splash_attn.support import checks
from splash_attn.support.varying import vary_together

DEFAULT_MASK_VALUE = -0.7 * float(np.finfo(np.float32).max)
_UNDERFLOW = -100.0  # exp of anything lower is below float32's normal range.

type SplashCustomReturnType = jax.Array | tuple[jax.Array, tuple[jax.Array]]


def splash_inputs(
    q: Any,
    k: Any,
    v: Any,
    segment_ids: Any,
    sinks: Any,
    scoring: Scoring,
    *,
    is_mqa: bool,
    split_over: Any = (),
) -> Inputs:
    """A batch of one, masked by the segment ids alone. A ring's are `split_over` its mesh axes."""
    q, k, v = operands.checked(q=q, k=k, v=v)
    kv_rank, kv_layout = (2, "[seq, dim]") if is_mqa else (3, "[heads, seq, dim]")
    if (q.ndim, k.ndim, v.ndim) != (3, kv_rank, kv_rank):
        raise ValueError(
            f"q must be [heads, seq, dim] and k and v {kv_layout}, but their shapes are {q.shape}, {k.shape} "
            f"and {v.shape}. Use jax.vmap for a batch."
        )
    layout = "[heads, seq, dim] and [seq, dim]" if is_mqa else kv_layout
    operands.check_shapes({"q": q, "k": k, "v": v}, heads_axis=None if is_mqa else 0, layout=layout)
    if not q.shape[0]:
        raise ValueError(f"q must have at least one head, but its shape is {q.shape}.")
    q, k, v = jax.tree.map(lambda array: shapes.with_axes(array, 4), (q, k, v))
    lengths = q.shape[2], k.shape[2]
    pattern = Pattern(*lengths, segments=arguments.segments(segment_ids, 1, *lengths, split_over=split_over))
    sinks, scales = arguments.sinks(sinks, q.shape[1], q.dtype), scales_of(q.scale, k.scale, v.scale)
    return Inputs(
        q.values, k.values, v.values, pattern, dataclasses.replace(scoring, sinks=sinks, scales=scales)
    )


def lower_mask(mask: Any, axes: tuple[str, ...], advice: str) -> tuple[Pattern, jax.Array | None]:
    """What is known of a mask on the host, and what is not. It must have these `axes`."""
    if not is_mask(mask):
        mask = arguments.mask_array(mask)
        if mask.dtype != bool:
            raise TypeError(
                f"mask must be bool[{', '.join(axes)}], but it is {arguments.describe(mask)}. "
                f"{arguments.NUMERIC_MASK_ADVICE}"
            )
    if len(mask.shape) != len(axes) or 0 in mask.shape:
        raise ValueError(f"mask must be [{', '.join(axes)}], but its shape is {mask.shape}. {advice}")
    if isinstance(mask, jax.Array):
        return Pattern(*mask.shape[-2:]), mask
    return lowering.to_pattern(mask), None


def attend_shard(
    whole: Pattern, heads: Any, rows: Any, dense: Any, inputs: Inputs, options: Options
) -> Outputs:
    """Under those `heads` and `rows` of `lower_mask`'s results that `shard_map` has left this device."""

    def attend(pattern: Pattern, inputs: Inputs) -> Outputs:
        pattern = dataclasses.replace(pattern, segments=inputs.pattern.segments)
        return batch_and_heads.attend(inputs._replace(pattern=pattern), options)

    if dense is not None:
        return attend(Pattern(len(rows), whole.kv_len, dense=shapes.with_axes(dense, 4)), inputs)
    patterns, choice = shards.select(whole, heads, rows)
    if choice is None:
        return attend(patterns[0], inputs)
    # This keeps the sum of a replicated operand's gradient out of the branches, which only some run.
    choice, inputs = vary_together((choice, inputs))
    return jax.lax.switch(choice, [functools.partial(attend, pattern) for pattern in patterns], inputs)


def splash_result(outputs: Outputs, save_residuals: bool) -> SplashCustomReturnType:
    out = outputs.out.squeeze(0)
    return (out, (outputs.logsumexp.squeeze(0),)) if save_residuals else out


def check_mask_value(mask_value: float) -> None:
    """Masked pairs are dropped exactly, which is what any very negative `mask_value` asks for."""
    if mask_value != -np.inf and checks.finite_number("mask_value", mask_value) > _UNDERFLOW:
        raise ValueError(
            f"mask_value={mask_value} would give masked pairs some weight, and here they have none. "
            "Leave it out, or use dot_product_attention's bias."
        )


def check_divides(name: str, shard_count: int, length: int, unit: str) -> None:
    if length % checks.integer(name, shard_count, 1):
        raise ValueError(f"{name}={shard_count} must divide the mask's {length} {unit}.")


def checkpoint_name(value: Any) -> str | None:
    if not isinstance(value, str | None):
        raise TypeError(f"residual_checkpoint_name must be a string or None, not {value!r}.")
    return value
