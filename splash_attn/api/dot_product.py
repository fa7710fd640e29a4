"""`jax.nn.dot_product_attention`'s signature, extended."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from splash_attn.api import arguments
from splash_attn.core.backend import Inputs
from splash_attn.core.block_sizes import BlockSizes
from splash_attn.dispatch import autodiff
from splash_attn.masks import lowering
from splash_attn.masks.base import Mask, is_mask
from splash_attn.masks.computable import checked_window, window_band
from splash_attn.masks.pattern import Array, Band, KeyIntervals, Pattern, SegmentIds
from splash_attn.support import checks
from splash_attn.support.promotion import default_promotion

_LAYOUT = "[batch, seq, heads, dim]"


class Scores(NamedTuple):
    """The shape of the score matrix, to which masks and biases broadcast."""

    batch: int
    heads: int
    q_len: int
    kv_len: int


@default_promotion()
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | Mask | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int | None, int | None] | None = None,
    implementation: Literal["tpu", "gpu", "cudnn", "xla"] | None = None,
    return_residual: bool = False,
    segment_ids: ArrayLike | SegmentIds | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    block_sizes: BlockSizes | None = None,
    interpret: Any = False,
) -> Any:
    """`softmax(cap(scale * query @ key.T) + bias) @ value`, over the pairs that every mask argument allows.

    A query that sees no key gives 0, and adds nothing to any gradient.

    Args:
      query: `[batch, q_len, q_heads, dim]`. The batch axis is optional.
      key: `[batch, kv_len, kv_heads, dim]`, where `kv_heads` divides `q_heads`.
      value: `[batch, kv_len, kv_heads, dim_v]`.
      bias: Floats that broadcast to `[batch, q_heads, q_len, kv_len]`. Runs on the `"xla"` path.
      mask: A `Mask`, or booleans that broadcast as `bias` does and may be traced. True attends.
      scale: `dim ** -0.5` unless given.
      is_causal: Query `i` sees keys up to `i`, whatever the two lengths are.
      query_seq_lengths: int `[batch]`. Later queries give 0, whatever they hold.
      key_value_seq_lengths: int `[batch]`. Later keys and values are ignored, whatever they hold.
      local_window_size: `(left, right)`: query `i` sees keys `i - left` to `i + right`, both included. One
        number serves both sides, and None leaves a side open.
      implementation: None chooses by the platform being compiled for. One named here never falls back.
      return_residual: Also return the logsumexp: float32 `[batch, q_len, q_heads]`, and differentiable.
      segment_ids: int `[batch, seq]` or `SegmentIds(q, kv)`. A query sees only keys with its own id.
      logits_soft_cap: Logits become `cap * tanh(logits / cap)`.
      sinks: `[q_heads]`: one more logit in each row's softmax, whose value is 0.
      block_sizes: None takes the tuned defaults for this chip, shape and mask.
      interpret: Run the kernels on the CPU: the TPU's, unless `implementation` names the GPU's.

    Returns:
      `[batch, q_len, q_heads, dim_v]`, or that and the logsumexp.
    """
    (q, k, v), added_axes = heads_first(query, key, value)
    scores = Scores._make((*q.shape[:3], k.shape[2]))
    pattern = mask_pattern(mask, scores, arguments.segments(segment_ids, scores.batch, *scores[2:]))
    pattern = lowering.with_band(pattern, band_of(is_causal, local_window_size))

    q_lengths = _lengths("query_seq_lengths", query_seq_lengths, scores.batch)
    kv_lengths = _lengths("key_value_seq_lengths", key_value_seq_lengths, scores.batch)
    pattern = dataclasses.replace(pattern, intervals=_length_intervals(q_lengths, kv_lengths, scores))
    # A weight of 0 does not cancel a NaN, so what lies past the lengths is replaced.
    q, k, v = _fill_past(q, q_lengths), _fill_past(k, kv_lengths), _fill_past(v, kv_lengths)

    q, static_scale = apply_scale(q, scale)
    options = autodiff.Options(
        scale=static_scale,
        soft_cap=arguments.soft_cap("logits_soft_cap", logits_soft_cap),
        block_sizes=arguments.block_sizes(block_sizes),
        implementation=arguments.implementation(implementation),
        interpret=arguments.interpret(interpret),
    )
    inputs = Inputs(q, k, v, pattern, arguments.sinks(sinks, scores.heads, q.dtype))
    out, logsumexp = autodiff.attend(inputs, options, bias=_bias(bias, scores))

    def as_given(result: jax.Array, padding: float) -> jax.Array:
        return _fill_past(result, q_lengths, padding).swapaxes(1, 2).squeeze(range(added_axes))

    if checks.flag("return_residual", return_residual):
        return as_given(out, 0), as_given(logsumexp, -jnp.inf)
    return as_given(out, 0)


def heads_first(query: ArrayLike, key: ArrayLike, value: ArrayLike) -> tuple[list[jax.Array], int]:
    """Each as `[batch, heads, seq, dim]`, and how many leading axes the query lacked."""
    named = dict(
        zip(("query", "key", "value"), arguments.operands(query=query, key=key, value=value), strict=True)
    )
    for name, array in named.items():
        if array.ndim not in (3, 4):
            raise ValueError(
                f"{name} must be {_LAYOUT} or [seq, heads, dim], but its shape is {array.shape}."
            )
    arguments.check_shapes(named, heads_axis=-2, layout=_LAYOUT)
    return [_with_four_axes(array).swapaxes(1, 2) for array in named.values()], 4 - named["query"].ndim


def _with_four_axes[AnyArray: Array](array: AnyArray) -> AnyArray:
    return array[(None,) * (4 - array.ndim)] if array.ndim < 4 else array  # type: ignore[return-value]


def _check_broadcasts(name: str, shape: Sequence[int], scores: Scores) -> None:
    if len(shape) > 4 or any(
        size not in (1, full) for size, full in zip(shape[::-1], scores[::-1], strict=False)
    ):
        raise ValueError(
            f"{name} has shape {tuple(shape)}, which does not broadcast to {tuple(scores)}: "
            "the [batch, q_heads, q_len, kv_len] of query and key."
        )


def mask_pattern(mask: Any, scores: Scores, segments: SegmentIds | None) -> Pattern:
    if mask is None:
        return Pattern(scores.q_len, scores.kv_len, segments=segments)
    if is_mask(mask):
        if tuple(mask.shape) not in (scores[2:], (1, *scores[2:]), scores[1:]):
            raise ValueError(
                f"mask has shape {tuple(mask.shape)}, but query and key need {scores[2:]}, "
                f"or {scores[1:]} for one mask a head."
            )
        return dataclasses.replace(lowering.to_pattern(mask), segments=segments)
    mask = arguments.mask_array(mask)
    if mask.dtype != bool:
        raise TypeError(
            f"mask must be boolean and broadcast to {tuple(scores)}, but it is {mask.dtype} of shape "
            f"{mask.shape}. Pass `mask != 0`, or pass an additive mask as `bias`."
        )
    _check_broadcasts("mask", mask.shape, scores)
    return lowering.array_pattern(_with_four_axes(mask), scores.q_len, scores.kv_len, segments)


def band_of(is_causal: bool, window: Any) -> Band:
    band = Band(high=0) if checks.flag("is_causal", is_causal) else Band()
    if window is None:
        return band
    sides = tuple(window) if isinstance(window, Sequence) or np.ndim(window) else (window, window)
    return band.intersect(window_band(checked_window("local_window_size", sides)))


def _bias(bias: ArrayLike | None, scores: Scores) -> jax.Array | None:
    if bias is None:
        return None
    if is_mask(bias):
        raise TypeError(f"bias, the fourth argument, is a {type(bias).__name__}. Pass it as mask=.")
    array = arguments.as_array("bias", bias)
    if array.dtype == bool or jnp.iscomplexobj(array):
        raise TypeError(f"bias must hold real numbers, but it is {array.dtype}. Pass booleans as `mask`.")
    _check_broadcasts("bias", array.shape, scores)
    return _with_four_axes(jnp.asarray(array))


def _lengths(name: str, value: ArrayLike | None, batch: int) -> jax.Array | None:
    """int32 `[batch, 1, 1]`."""
    if value is None:
        return None
    lengths = arguments.as_array(name, value)
    if (lengths.shape or (1,)) != (batch,) or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ValueError(
            f"{name} must be int[{batch}], one for each batch row, not {arguments.describe(lengths)}."
        )
    return jnp.array(lengths, jnp.int32, ndmin=1)[:, None, None]


def _length_intervals(
    q_lengths: jax.Array | None, kv_lengths: jax.Array | None, scores: Scores
) -> KeyIntervals | None:
    if q_lengths is None and kv_lengths is None:
        return None
    is_valid = jnp.arange(scores.q_len) < (scores.q_len if q_lengths is None else q_lengths)
    stop = jnp.where(is_valid, scores.kv_len if kv_lengths is None else kv_lengths, 0).astype(jnp.int32)
    return KeyIntervals(jnp.zeros_like(stop), stop)


def _fill_past(array: jax.Array, lengths: jax.Array | None, padding: float = 0) -> jax.Array:
    """For `[batch, heads, seq, ...]`. No gradient passes through the part that is filled."""
    if lengths is None:
        return array
    is_valid = jnp.arange(array.shape[2]) < lengths
    return jnp.where(jnp.expand_dims(is_valid, range(3, array.ndim)), array, padding)


def apply_scale(q: jax.Array, scale: ArrayLike | None) -> tuple[jax.Array, float]:
    """Kernels compile their scale in, so a traced one goes into the queries, for one more rounding."""
    if scale is None:
        return q, q.shape[-1] ** -0.5
    if not isinstance(scale, jax.core.Tracer):
        return q, checks.finite_number("scale", scale)
    if scale.size != 1:
        raise ValueError(
            f"scale must be one number, but its shape is {scale.shape}. Multiply query by it instead."
        )
    wide = jnp.promote_types(q.dtype, jnp.float32)
    return (q.astype(wide) * scale.reshape(()).astype(wide)).astype(q.dtype), 1.0
