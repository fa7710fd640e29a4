"""An `attention_fn` for Flax's NNX and Linen attention modules. It does not import Flax."""

from __future__ import annotations

import functools
import inspect
import math
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.api import arguments, operands
from splash_attn.api.dot_product import dot_product_attention
from splash_attn.api.scoring_arguments import BroadcastKey
from splash_attn.masks.base import is_mask
from splash_attn.masks.block_mask import BlockMask
from splash_attn.masks.pattern import KeyIntervals
from splash_attn.pair_functions.tracing import reads_query_position
from splash_attn.support.axes import array_module
from splash_attn.support.modes import entry_point

_FROM_CACHE = "cache"
_FLAX_ATTENTION = ("flax.linen.attention", "flax.nnx.nn.attention")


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
    of `dot_product_attention` with `functools.partial`.

    When the module decodes, its one query stands at the slot of the cache that it has just written.
    """
    if module is not None:
        raise NotImplementedError("sow_weights: the attention weights are never formed. Leave it False.")
    if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
        raise NotImplementedError("The kernels do their own products. Leave the *_einsum_cls fields None.")
    if "input_positions" in options:
        raise NotImplementedError("input_positions: apply RoPE in a function that then calls this one.")
    caller = _module_frame()
    mask, is_causal, precision, dtype, broadcast_dropout, dropout_rate = _with_bound_options(
        caller,
        mask=mask,
        is_causal=is_causal,
        precision=precision,
        dtype=dtype,
        broadcast_dropout=broadcast_dropout,
        dropout_rate=dropout_rate,
    )
    qkv = operands.promoted(query, key, value, dtype=dtype)
    batch = qkv[0].shape[:-3]
    q, k, v = jax.tree.map(lambda array: _merge_batch(array, batch), qkv)
    bias, mask = _merge_batch(bias, batch), _merged_mask(mask, batch)
    options["query_offset"] = _query_offset(caller, q, k, mask, is_causal, options)
    if not deterministic:
        rng = BroadcastKey(dropout_rng) if broadcast_dropout else dropout_rng
        options |= {"dropout_rate": dropout_rate, "dropout_rng": rng}
    results = dot_product_attention(q, k, v, bias, mask, is_causal=is_causal, precision=precision, **options)
    return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), results) if len(batch) > 1 else results


def _module_frame() -> FrameType | None:
    """That of the Flax module which is calling: it passes neither its cache's index nor what it overrode.

    The search stops at a JAX transformation, whose trace may be used again in a later step.
    """
    frame = inspect.currentframe()
    while frame is not None and not (package := frame.f_globals.get("__name__", "")).startswith("jax."):
        if package.startswith("flax."):
            return frame if package in _FLAX_ATTENTION else None
        frame = frame.f_back
    return None


def _with_bound_options(caller: FrameType | None, **received: Any) -> list[Any]:
    """A module passes these even when they are unset, which replaces what `functools.partial` had bound."""
    partial: Any = caller and caller.f_locals["self"].attention_fn
    is_bound = isinstance(partial, functools.partial) and partial.func is flax_attention_fn
    for name, bound in partial.keywords.items() if is_bound else ():
        if name not in received or _is_same(bound, received[name]):
            continue
        unset = inspect.signature(flax_attention_fn).parameters[name].default
        if _is_same(bound, unset):
            continue
        # A module with no dropout of its own passes no key, and does not say whether it is training.
        if name == "dropout_rate" or not _is_same(received[name], unset):
            raise ValueError(
                f"{name} is bound to attention_fn, but Flax passes its own. Give it only to the module, or "
                "to the module's call."
            )
        received[name] = bound
    return list(received.values())


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (
        isinstance(first, int | float | str) and np.ndim(second) == 0 and first == second
    )


def _query_offset(
    caller: FrameType | None, q: jax.Array, k: jax.Array, mask: Any, is_causal: Any, options: dict[str, Any]
) -> Any:
    given = options.get("query_offset")
    if given is not None and not (isinstance(given, str) and given == _FROM_CACHE):
        return given
    if q.shape[-3] != 1 or k.shape[-3] == 1 or not isinstance(mask, jax.Array | np.ndarray):
        return 0
    readers = [
        name
        for name in ("local_window_size", "score_mod", "mask_mod")
        if options.get(name) is not None
        and (name == "local_window_size" or reads_query_position(name, options[name]))
    ]
    if not (readers or is_causal or given):
        return 0
    if caller is not None and not _is_decoding(caller):
        return 0
    if options.get("query_seq_lengths") is not None:
        raise ValueError(
            "query_seq_lengths cannot tell which step of decoding this is. Leave it unbound to decode."
        )
    if caller is not None:
        index, slots = _cache_index_and_length(caller.f_locals["self"])
        if slots == k.shape[-3]:
            return index - 1  # The module has counted this token already.
    if readers:
        raise ValueError(
            f"{readers[0]} reads the position of a single query, which is known, as for "
            f'query_offset="{_FROM_CACHE}", only if a Flax module passes its cache with no jit or checkpoint '
            "in between. Pass the position as query_offset."
        )
    return k.shape[-3] - 1  # The mask of a decoding step is causal already.


def _is_decoding(caller: FrameType) -> bool:
    """In NNX, an argument of the call may override the module's own flag."""
    in_call = caller.f_locals.get("decode")
    return bool(caller.f_locals["self"].decode if in_call is None else in_call)


def _cache_index_and_length(module: Any) -> tuple[jax.Array, int]:
    is_linen = hasattr(module, "get_variable")
    index, keys = (
        module.get_variable("cache", name) if is_linen else getattr(module, name)[...]
        for name in ("cache_index", "cached_key")
    )
    return index, keys.shape[-3]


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
        # JAX would drop the high bits of NumPy's integers.
        xp = array_module(array) if array.dtype.kind in "iu" else jnp
        array = xp.broadcast_to(array, (*batch, *array.shape[-own_axes:]))
    return array.reshape(math.prod(array.shape[:-own_axes]), *array.shape[-own_axes:])
