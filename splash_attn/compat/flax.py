"""An `attention_fn` for Flax's NNX and Linen attention modules. It does not import Flax."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.api import arguments
from splash_attn.api.dot_product import dot_product_attention
from splash_attn.masks.base import is_mask


def flax_attention_fn(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: Any = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    *,
    is_causal: bool = False,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    **options: Any,
) -> jax.Array:
    """Pass as `attention_fn` to `nnx.MultiHeadAttention` or `linen.MultiHeadDotProductAttention`.

    Arrays are `[batch..., seq, heads, dim]`. As in Flax, any mask entry but 0 attends. `precision` has no
    effect: products keep the inputs' precision, and sums are float32. Bind further `options` of
    `dot_product_attention` with `functools.partial`.
    """
    if dropout_rate > 0 and not deterministic:
        raise NotImplementedError(
            f"dropout_rate={dropout_rate}: attention dropout is not supported. Set it to 0."
        )
    if module is not None:
        raise NotImplementedError("sow_weights: the attention weights are never formed. Leave it False.")
    if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
        raise NotImplementedError("The kernels do their own products. Leave the *_einsum_cls fields None.")
    if "input_positions" in options:
        raise NotImplementedError("input_positions: apply RoPE in a function that then calls this one.")

    dtype = jnp.result_type(query, key, value, float) if dtype is None else dtype
    if mask is not None and not is_mask(mask):
        mask = arguments.mask_array(mask).astype(bool)
    batch = query.shape[:-3]
    q, k, v = (_merge_batch(jnp.asarray(x, dtype), batch) for x in (query, key, value))
    bias, mask = (x if x is None or is_mask(x) else _merge_batch(x, batch) for x in (bias, mask))
    out = dot_product_attention(q, k, v, bias, mask, is_causal=is_causal, **options)
    return out.reshape(*batch, *out.shape[1:]) if len(batch) > 1 else out


def _merge_batch(array: Any, batch: tuple[int, ...]) -> Any:
    """Joins several batch axes into one. An array that is the same for the whole batch stays small."""
    if len(batch) < 2 or np.ndim(array) <= 3:
        return array
    if math.prod(array.shape[:-3]) > 1:
        array = jnp.broadcast_to(array, (*batch, *array.shape[-3:]))
    return array.reshape(-1, *array.shape[-3:])
