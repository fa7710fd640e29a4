"""The references of JAX's splash package: plain attention in float32, called as the kernels are."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from splash_attn.api import arguments, operands
from splash_attn.backends import reference
from splash_attn.compat.jax_splash.calls import (
    DEFAULT_MASK_VALUE,
    SplashCustomReturnType,
    check_mask_value,
    splash_inputs,
    splash_result,
)
from splash_attn.masks.pattern import SegmentIds
from splash_attn.scoring.scoring import Scoring


def make_attention_reference(
    mask: Any, is_mqa: bool, backward_impl: str = "vanilla", **params: Any
) -> Callable[..., SplashCustomReturnType]:
    """Plain attention under a `[heads, q_len, kv_len]` mask. `params` are defaults for each call.

    Every `backward_impl` is differentiated by JAX itself, since they name forms of the same derivative.
    """
    if len(mask.shape) != 3:
        raise ValueError(f"mask must be [heads, q_len, kv_len], but its shape is {mask.shape}.")
    return functools.partial(_attend, is_mqa, mask[:, :, :], **params)


make_masked_mha_reference = functools.partial(make_attention_reference, is_mqa=False)
make_masked_mqa_reference = functools.partial(make_attention_reference, is_mqa=True)


def attention_reference(
    mask: jax.Array,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segment_ids: SegmentIds | None,
    sinks: jax.Array | None = None,
    *,
    mask_value: float = DEFAULT_MASK_VALUE,
    save_residuals: bool = False,
    custom_type: str = "flash",
    attn_logits_soft_cap: float | None = None,
) -> SplashCustomReturnType:
    """One head: `mask` is `[q_len, kv_len]`, q, k and v are `[seq, dim]`, and `sinks` is one number."""
    q, k, v = operands.promoted(q, k, v, dtype=jnp.float32)
    attend = make_masked_mqa_reference(
        mask[None],
        mask_value=mask_value,
        save_residuals=save_residuals,
        attn_logits_soft_cap=attn_logits_soft_cap,
    )
    result = attend(q[None], k, v, segment_ids, None if sinks is None else jnp.reshape(sinks, 1))
    return jax.tree.map(lambda array: array[0], result)


attention_reference_custom = attention_reference


def _attend(
    is_mqa: bool,
    mask: jax.Array,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segment_ids: SegmentIds | None = None,
    sinks: jax.Array | None = None,
    *,
    mask_value: float = DEFAULT_MASK_VALUE,
    save_residuals: bool = False,
    attn_logits_soft_cap: float | None = None,
) -> SplashCustomReturnType:
    check_mask_value(mask_value)
    q, k, v = operands.promoted(q, k, v, dtype=jnp.float32)
    scoring = Scoring(soft_cap=arguments.soft_cap("attn_logits_soft_cap", attn_logits_soft_cap))
    inputs = splash_inputs(q, k, v, segment_ids, sinks, scoring, is_mqa=is_mqa)
    needed = (*q.shape[:2], k.shape[-2])
    if mask.shape not in (needed, (1, *needed[1:])):
        raise ValueError(f"mask has shape {mask.shape}, but q and k need [heads, q_len, kv_len] = {needed}.")
    inputs = inputs.with_pattern(dense=jnp.asarray(mask, bool)[None])
    return splash_result(reference.attention(inputs), save_residuals)
