"""Checks and converts the arguments that the entry points share, apart from queries, keys and values."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.api import splash_config
from splash_attn.backends.registry import IMPLEMENTATIONS
from splash_attn.core.block_sizes import BlockSizes
from splash_attn.core.options import Options
from splash_attn.masks.pattern import FARTHEST, SegmentIds
from splash_attn.masks.segments import as_int32
from splash_attn.support import checks
from splash_attn.support.axes import Array, array_module
from splash_attn.support.dtypes import sum_dtype

NUMERIC_MASK_ADVICE = (
    "If 1 attends and 0 hides, pass `mask == 1`. "
    "If it is additive, so that 0 attends, pass `mask == 0`, or pass it as `bias`."
)


def as_array(name: str, value: Any) -> Array:
    """What is on the host stays there, so that it can be inspected before compiling."""
    if isinstance(value, jax.Array):
        return value
    try:
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
        array = jnp.asarray(value) if is_traced else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array, and this {type(value).__name__} is not one.") from error
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise TypeError(f"{name} must be an array, but it is {type(value).__name__}.")
    return array


def mask_array(value: Any) -> Array:
    try:
        return as_array("mask", value)
    except TypeError:
        given = type(value).__name__
        raise TypeError(
            f"mask must be a boolean array or a Mask, such as CausalMask or MultiHeadMask, not {given}."
        ) from None


def describe(array: Array) -> str:
    return f"{array.dtype}{list(array.shape)}"


def positions(integers: Array) -> jax.Array:
    """As int32. Those far past any length, such as `sys.maxsize` for an open side, are brought nearer."""
    limits = np.iinfo(integers.dtype)
    nearer = array_module(integers).clip(integers, max(limits.min, -FARTHEST), min(limits.max, FARTHEST))
    return jnp.asarray(nearer.astype(np.int32))


def counts(integers: Array) -> jax.Array:
    """As `positions`, for lengths and page numbers.

    int32 is left as it is, since clipping it would cost a decoding step a launch of its own.
    """
    return jnp.asarray(integers) if integers.dtype == np.int32 else positions(integers)


def is_segment_ids(value: object) -> bool:
    """True for our `SegmentIds`, and for JAX's and tokamax's classes of that name."""
    return type(value).__name__ == "SegmentIds"


def segments(
    segment_ids: Any, batch: int, q_len: int, kv_len: int, name: str = "segment_ids", split_over: Any = ()
) -> SegmentIds | None:
    """From one array for queries and keys alike, or from a pair: any library's `SegmentIds`, or a tuple.

    `split_over` is as in `as_int32`.
    """
    if segment_ids is None:
        return None
    if is_segment_ids(segment_ids):  # One of tokamax's is no tuple.
        q, kv = segment_ids.q, segment_ids.kv
    elif isinstance(segment_ids, tuple) and len(segment_ids) == 2 and not np.isscalar(segment_ids[0]):
        q, kv = segment_ids
        if batch == 2 and np.shape(q) == np.shape(kv) == (q_len,) and q is not kv:
            raise ValueError(f"{name} may be two batch rows or a pair. Pass one array, or SegmentIds(q, kv).")
    elif q_len == kv_len:
        ids = _ids(name, segment_ids, batch, q_len)
        numbered, _ = as_int32(ids, ids[..., :0], split_over)
        return SegmentIds(numbered, numbered)
    else:
        raise ValueError(f"With {q_len} queries and {kv_len} keys, segment_ids must be SegmentIds(q, kv).")
    return as_int32(_ids(f"{name}.q", q, batch, q_len), _ids(f"{name}.kv", kv, batch, kv_len), split_over)


def _ids(name: str, value: Any, batch: int, length: int) -> Array:
    ids = as_array(name, value)
    if ids.dtype != bool and not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, but it is {describe(ids)}.")
    if ids.shape not in ((length,), (1, length), (batch, length)):
        expected = f"({length},)" if batch == 1 else f"({batch}, {length}) or ({length},)"
        raise ValueError(f"{name} must have shape {expected}, but it has {ids.shape}.")
    return ids[None, None] if ids.ndim == 1 else ids[:, None]


def sinks(value: Any, q_heads: int, q_dtype: Any = np.float32) -> jax.Array | None:
    """float32, unless the queries are wider."""
    if value is None:
        return None
    array = as_array("sinks", value)
    if array.shape != (q_heads,):
        raise ValueError(
            f"sinks must have shape ({q_heads},), one for each query head, but it has {array.shape}."
        )
    return jnp.asarray(array, sum_dtype(q_dtype))[None]


def soft_cap(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if (cap := checks.finite_number(name, value)) <= 0:
        raise ValueError(f"{name} must be positive, but it is {value}. Pass None for no cap.")
    return cap


def options(sizes: Any, backend: Any, interpreted: Any) -> Options:
    """From `block_sizes`, `implementation` and `interpret`."""
    return Options(block_sizes(sizes), implementation(backend), interpret(interpreted))


def block_sizes(value: Any) -> BlockSizes | None:
    """Accepts JAX's own `BlockSizes` too, and tokamax's `SplashConfig`."""
    if value is None or isinstance(value, BlockSizes):
        return value
    if splash_config.is_config(value):
        return splash_config.only_sizes_of(value)
    if type(value).__name__ == "BlockSizes" and dataclasses.is_dataclass(value):
        return BlockSizes.from_dict(
            {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        )
    raise TypeError(f"block_sizes must be a splash_attn.BlockSizes or None, but it is {value!r}.")


def interpret(value: Any) -> Any:
    """A flag, or the parameters of one of Pallas's interpreters."""
    return value if dataclasses.is_dataclass(value) else checks.flag("interpret", value)


def implementation(value: Any) -> Any:
    if value is not None and not (isinstance(value, str) and value in IMPLEMENTATIONS):
        names = ", ".join(f'"{name}"' for name in IMPLEMENTATIONS)
        raise ValueError(f"implementation must be None or one of {names}, but it is {value!r}.")
    return value and IMPLEMENTATIONS[value]
