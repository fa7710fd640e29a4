"""Keras 3 on JAX. Its layers take no attention function, and name JAX's own implementations."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import jax

from splash_attn.api import operands
from splash_attn.api.dot_product import dot_product_attention
from splash_attn.api.quantized import is_quantized


def use_in_keras(*, invariant: bool = False) -> None:
    """From now on, `keras.ops.dot_product_attention` and the attention layers run this library's kernels.

    `invariant` is as in `dot_product_attention`.
    """
    backend = importlib.import_module("keras.src.backend")
    if backend.backend() != "jax":
        raise RuntimeError(
            f"Keras is running on {backend.backend()}. Set KERAS_BACKEND=jax before importing it."
        )
    operations = backend.nn if hasattr(backend, "nn") else backend.ops.nn  # Later releases have the second.
    operations.dot_product_attention = functools.partial(_attention, invariant=invariant)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    scale: Any = None,
    is_causal: bool = False,
    flash_attention: bool | None = None,
    attn_logits_soft_cap: float | None = None,
    *,
    invariant: bool,
) -> jax.Array:
    as_tensor = importlib.import_module("keras").ops.convert_to_tensor
    q, k, v = operands.promoted(*(x if is_quantized(x) else as_tensor(x) for x in (query, key, value)))
    return dot_product_attention(
        q,
        k,
        v,
        None if bias is None else as_tensor(bias),
        None if mask is None else as_tensor(mask, "bool"),
        scale=as_tensor(scale) if hasattr(scale, "trainable") else scale,
        is_causal=is_causal,
        logits_soft_cap=attn_logits_soft_cap,
        invariant=invariant,
        implementation="xla" if flash_attention is False else None,
    )
