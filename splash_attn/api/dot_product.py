"""`jax.nn.dot_product_attention`'s signature, extended."""

from __future__ import annotations

from typing import Any

import jax
from jax.typing import ArrayLike

from splash_attn.api import arguments, mask_arguments, shapes
from splash_attn.api.results import results, without_pairs
from splash_attn.api.scoring_arguments import scoring_of
from splash_attn.api.types import AnyMask, AxisName, MaskMod, Operand, ScoreMod, Window
from splash_attn.core.backend import Inputs
from splash_attn.core.block_sizes import BlockSizes
from splash_attn.masks.pattern import SegmentIds
from splash_attn.sharding import batch_and_heads
from splash_attn.support.modes import entry_point


@entry_point
def dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    bias: ArrayLike | None = None,
    mask: AnyMask | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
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
    invariant: bool = False,
    precision: jax.lax.PrecisionLike = None,
    batch_axis_name: AxisName | None = None,
    head_axis_name: AxisName | None = None,
    block_sizes: BlockSizes | None = None,
    interpret: Any = False,
) -> Any:
    """`dropout(softmax(score_mod(cap(scale * query @ key.T) + bias))) @ value`, over the pairs that every
    mask argument allows.

    A query that sees no key gives 0, and adds nothing to any gradient. A logit of -inf is a masked pair.

    Causal attention with ALiBi, in which each row also sees the whole of its own prefix:

    >>> q = k = v = jax.numpy.ones((2, 256, 4, 64))
    >>> slopes, prefix = 2.0 ** -jax.numpy.arange(4), jax.numpy.array([16, 80])
    >>> dot_product_attention(
    ...     q, k, v,
    ...     score_mod=lambda score, batch, head, q, kv: score + slopes[head] * (kv - q),
    ...     mask_mod=lambda batch, head, q, kv: (kv <= q) | (kv < prefix[batch]),
    ... ).shape
    (2, 256, 4, 64)

    Args:
      query: `[batch, q_len, q_heads, dim]`. The batch axis is optional. Each of query, key and value may
        also be an 8-bit array or a `Quantized`.
      key: `[batch, kv_len, kv_heads, dim]`, where `kv_heads` divides `q_heads`. All rows share a batch of 1.
      value: `[batch, kv_len, kv_heads, dim_v]`.
      bias: Floats that broadcast to `[batch, q_heads, q_len, kv_len]`.
      mask: A `Mask`; or, and these may be traced, `KeyIntervals`, a `BlockMask`, `SegmentIds`, or booleans
        that broadcast as `bias` does. True attends.
      scale: `dim ** -0.5` unless given.
      is_causal: Query `i` sees keys up to `i + query_offset`, whatever the two lengths are.
      query_seq_lengths: int `[batch]`. Later queries give 0, whatever they hold.
      key_value_seq_lengths: int `[batch]`. Later keys and values are ignored, whatever they hold.
      local_window_size: `(left, right)`: the query at position `i` sees keys `i - left` to `i + right`, both
        included. One number serves both sides, None leaves a side open, and a side may be traced.
      implementation: None chooses by the platform being compiled for. One named here never falls back.
      return_residual: Also return the logsumexp: float32 `[batch, q_len, q_heads]`, and differentiable.
      segment_ids: int `[batch, seq]` or `SegmentIds(q, kv)`. A query sees only keys with its own id.
      logits_soft_cap: Logits become `cap * tanh(logits / cap)`.
      sinks: `[q_heads]`: one more logit in each row's softmax, whose value is 0.
      score_mod: `(score, batch, head, q, kv) -> score`, on scalars, as in FlexAttention. It may close over
        arrays, and the float ones get their gradients. `head` is the query head.
      mask_mod: `(batch, head, q, kv) -> bool`, likewise.
      query_offset: Where query 0 stands among the keys: an int, or a traced int `[]` or `[batch]`. It moves
        `is_causal`, the window, dropout, and the `q` of both functions.
      dropout_rate: The share of the weights to drop. The rest are divided by `1 - dropout_rate`.
      dropout_rng: A key. It drops the same pairs on every back end and mesh, and at every block size.
      return_max_logits: Also return each row's largest logit, after any logsumexp and in its shape. It
        leaves the sink out, is -inf for a row that sees no key, and has no gradient.
      invariant: A query's output has the same bits in every call that shows it the same keys and values at
        the same positions, here or in `paged_attention`, and gradients have the same bits on every run.
      precision: Of float32 products, as in `jax.lax`. None is the highest. "fp8" rounds 16-bit queries and
        keys to 8 bits for the forward pass, which is less exact, and faster on long rows.
      batch_axis_name: The mesh axes that split the batch. With this and `head_axis_name` both None, the
        split follows the program's own shardings.
      head_axis_name: The same for the heads.
      block_sizes: None takes the tuned defaults for this chip, shape and mask.
      interpret: Run the kernels on the CPU: the TPU's, unless `implementation` names the GPU's.

    Returns:
      `[batch, q_len, q_heads, dim_v]`, or a tuple of that and the statistics asked for.
    """
    (q, k, v), scales, added_axes = shapes.heads_first(query, key, value)
    scores = shapes.Scores._make((*q.shape[:3], k.shape[2]))
    if 0 in scores:
        outputs = without_pairs(q, k, v, sinks, query_seq_lengths, return_max_logits)
        return results(outputs, added_axes, return_residual)
    where = shapes.coordinates(scores, query_offset)
    mask, segments = mask_arguments.split_off_segments(mask, segment_ids, scores.batch, *scores[2:])
    pattern = mask_arguments.pattern_of(
        where,
        mask=mask,
        segments=segments,
        is_causal=is_causal,
        window=local_window_size,
        query_offset=query_offset,
        mask_mod=mask_mod,
    )
    pattern = mask_arguments.with_lengths(pattern, scores.batch, query_seq_lengths, key_value_seq_lengths)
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
        invariant=invariant,
    )
    options = arguments.options(block_sizes, implementation, interpret)
    outputs = batch_and_heads.attend(
        Inputs(q, k, v, pattern, scoring), options, batch_axis_name, head_axis_name
    )
    if score_mod is not None or mask_mod is not None:
        outputs = shapes.nan_where_positions_overflow(outputs, scores, query_offset)
    return results(outputs, added_axes, return_residual)
