"""An `attention_fn` for Flax's NNX and Linen attention modules. It does not import Flax."""

from __future__ import annotations

import functools
import inspect
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.api import arguments
from splash_attn.api.dot_product import dot_product_attention
from splash_attn.api.scoring_arguments import BroadcastKey
from splash_attn.masks.base import is_mask
from splash_attn.masks.block_mask import BlockMask
from splash_attn.masks.pattern import KeyIntervals
from splash_attn.pair_functions.tracing import reads_query_position
from splash_attn.support.modes import entry_point
from splash_attn.support.warn import warn_once

_FROM_CACHE = "cache"


@entry_point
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
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    **options: Any,
) -> Any:
    """Pass as `attention_fn` to `nnx.MultiHeadAttention` or `linen.MultiHeadDotProductAttention`.

    Arrays are `[batch..., seq, heads, dim]`. As in Flax, any mask entry but 0 attends. Bind further `options`
    of `dot_product_attention` with `functools.partial`, but give the module those that it passes itself:
    `mask`, dropout, `precision` and, in NNX, `is_causal`.

    When Flax decodes, it passes one query, its whole cache, and a mask of the slots written so far. With
    `is_causal`, a window or `query_offset="cache"`, the query then stands at the last of those slots.
    """
    if module is not None:
        raise NotImplementedError("sow_weights: the attention weights are never formed. Leave it False.")
    if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
        raise NotImplementedError("The kernels do their own products. Leave the *_einsum_cls fields None.")
    if "input_positions" in options:
        raise NotImplementedError("input_positions: apply RoPE in a function that then calls this one.")
    # A decoding step's mask is causal already.
    _warn_of_lost_options(mask=mask, dropout_rate=dropout_rate, is_causal=is_causal or query.shape[-3] == 1)

    dtype = jnp.result_type(query, key, value, float) if dtype is None else dtype
    batch = query.shape[:-3]
    q, k, v = (_merge_batch(jnp.asarray(x, dtype), batch) for x in (query, key, value))
    bias, mask = _merge_batch(bias, batch), _merged_mask(mask, batch)
    options["query_offset"] = _query_offset(q, k, mask, is_causal, options)
    if not deterministic:
        rng = BroadcastKey(dropout_rng) if broadcast_dropout else dropout_rng
        options |= {"dropout_rate": dropout_rate, "dropout_rng": rng}
    results = dot_product_attention(q, k, v, bias, mask, is_causal=is_causal, precision=precision, **options)
    return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), results) if len(batch) > 1 else results


def _warn_of_lost_options(**received: Any) -> None:
    """A module passes these even when they are unset, which replaces what `functools.partial` had bound.

    No trace of that reaches the callee, so this looks at the module that is calling.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("splash_attn."):
        frame = frame.f_back
    bound = frame and getattr(frame.f_locals.get("self"), "attention_fn", None)
    if not isinstance(bound, functools.partial):
        return
    for name, value in received.items():
        if _is_unset(value) and not _is_unset(bound.keywords.get(name)):
            warn_once(
                f"{name} is bound to attention_fn, but has no effect: Flax passes its own {name}={value}. "
                "Give it to the module, or to the module's call."
            )


def _is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, int | float) and not value)


def _query_offset(q: jax.Array, k: jax.Array, mask: Any, is_causal: Any, options: dict[str, Any]) -> Any:
    given = options.get("query_offset")
    if given is not None and not (isinstance(given, str) and given == _FROM_CACHE):
        return given
    if q.shape[-3] != 1 or k.shape[-3] == 1 or not isinstance(mask, jax.Array | np.ndarray):
        return 0
    if given is None and not is_causal and options.get("local_window_size") is None:
        # It may as well be cross-attention from one query.
        for name in ("score_mod", "mask_mod"):
            if options.get(name) is not None and reads_query_position(name, options[name]):
                raise ValueError(
                    f"{name} reads the position of a single query, which Flax does not pass on. Bind "
                    f'query_offset="{_FROM_CACHE}" if this is a decoding step, or else the position itself.'
                )
        return 0
    if options.get("query_seq_lengths") is not None:
        raise ValueError(
            "query_seq_lengths cannot tell which step of decoding this is. Leave it unbound to decode."
        )
    slots = jnp.where(mask[(None,) * (4 - mask.ndim)], jnp.arange(k.shape[-3], dtype=jnp.int32), 0)
    return slots.max(axis=(1, 2, 3))


def _merged_mask(mask: Any, batch: tuple[int, ...]) -> Any:
    if mask is None or is_mask(mask):
        return mask
    if isinstance(mask, BlockMask):
        return BlockMask(_merge_batch(mask.indices, batch), mask.block_shape)
    if isinstance(mask, KeyIntervals):
        return KeyIntervals(*(_merge_batch(bound, batch, own_axes=2) for bound in mask))
    if arguments.is_segment_ids(mask):
        return type(mask)(*(_merge_batch(ids, batch, own_axes=1) for ids in (mask.q, mask.kv)))
    return _merge_batch(arguments.mask_array(mask).astype(bool), batch)


def _merge_batch(array: Any, batch: tuple[int, ...], own_axes: int = 3) -> Any:
    """Joins several batch axes into one. An array that is the same for the whole batch stays small."""
    if len(batch) < 2 or np.ndim(array) <= own_axes:
        return array
    if math.prod(array.shape[:-own_axes]) != 1:
        array = jnp.broadcast_to(array, (*batch, *array.shape[-own_axes:]))
    return array.reshape(-1, *array.shape[-own_axes:])
