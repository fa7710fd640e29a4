"""Checks the queries, keys and values, which may each be an array or a `Quantized`."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp

from splash_attn.api import arguments
from splash_attn.api.quantized import Quantized, is_quantized
from splash_attn.support.dtypes import EIGHT_BITS, eight_bit_name

_DTYPES = ("bfloat16", "float16", "float32", "float64")


def checked(**named: Any) -> list[Quantized]:
    """Query, key and value, under their entry point's names.

    A scale comes back as float32 with as many axes as its values. A plain array's is None.
    """
    found = {name: _operand(name, value) for name, value in named.items()}
    wide = {x.dtype for x in found.values() if not eight_bit_name(x.dtype)}
    dtypes = ", ".join(f"{name} is {x.dtype}" for name, x in found.items())
    if len(wide) > 1:
        raise TypeError(f"Cast the inputs to one dtype: {dtypes}.")
    if any(eight_bit_name(x.dtype) for x in found.values()) and any(dtype.itemsize > 2 for dtype in wide):
        raise TypeError(f"Beside 8-bit inputs, cast the others to bfloat16 or float16: {dtypes}.")
    return list(found.values())


def promoted(*qkv: Any, dtype: Any = None) -> list[Any]:
    """For the interfaces that cast query, key and value to `dtype`, or else to a common one.

    The 8-bit ones come back as `Quantized`, unless `dtype` asks for more than 16 bits.
    """
    found = [
        _operand(name, x) if is_quantized(x) or eight_bit_name(jnp.result_type(x)) else x
        for name, x in zip(("query", "key", "value"), qkv, strict=True)
    ]
    if dtype is not None and jnp.dtype(dtype).itemsize > 2:
        return [x.astype(dtype) if isinstance(x, Quantized) else jnp.asarray(x, dtype) for x in found]
    if dtype is None and (wide := [x for x in found if not isinstance(x, Quantized)]):
        dtype = jnp.result_type(*wide)
    return [x if isinstance(x, Quantized) else jnp.asarray(x, dtype) for x in found]


def _operand(name: str, value: Any) -> Quantized:
    scale = None
    if is_quantized(value):
        if getattr(value, "zero_point", None) is not None:
            raise ValueError(f"{name} has a zero point. Quantise it symmetrically, with a scale alone.")
        value, scale = value.values if isinstance(value, Quantized) else value.qvalue, value.scale
    array = jnp.asarray(arguments.as_array(name, value))
    if not eight_bit_name(array.dtype) and (scale is not None or array.dtype.itemsize == 1):
        raise TypeError(f"{name} holds {array.dtype}. Cast it to an 8-bit format of {', '.join(EIGHT_BITS)}.")
    if array.dtype.name not in (*_DTYPES, *EIGHT_BITS):
        raise TypeError(f"{name} must be bfloat16, float16 or float32, but it is {array.dtype}. Cast it.")
    if not all(isinstance(size, int) for size in array.shape[-3:]):
        raise ValueError(
            f"{name} has shape {array.shape}, but only the batch may be symbolic. Export each length."
        )
    return Quantized(array, None if scale is None else _scale(f"{name}.scale", scale, array.shape))


def _scale(name: str, value: Any, shape: tuple[int, ...]) -> jax.Array:
    scale, fullest = arguments.as_array(name, value), (*shape[:-1], 1)
    if scale.dtype == bool or jnp.iscomplexobj(scale):
        raise TypeError(f"{name} must hold real numbers, but it is {scale.dtype}.")
    padded = (1,) * (len(shape) - scale.ndim) + scale.shape
    if len(padded) > len(shape) or any(n not in (1, whole) for n, whole in zip(padded, fullest, strict=True)):
        raise ValueError(
            f"{name} has shape {scale.shape}, but must broadcast to {fullest}: one number for each "
            "token of each head at most. Reduce with keepdims=True, over the last axis at least."
        )
    return jnp.expand_dims(jnp.asarray(scale, jnp.float32), range(len(shape) - scale.ndim))


def check_shapes(named: dict[str, Quantized], heads_axis: int | None, layout: str) -> None:
    """`heads_axis` is None where keys and values have no such axis."""
    (q_name, q), (k_name, k), (v_name, v) = named.items()

    def refuse(rule: str) -> ValueError:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in named.items())
        return ValueError(f"{rule}. The shapes are {shapes}, read as {layout}.")

    if 0 in (k.shape[-1], v.shape[-1], 1 if heads_axis is None else k.shape[heads_axis]):
        raise refuse(f"{k_name} and {v_name} need at least one head, and a head dim of at least 1")
    if k.shape[:-1] != v.shape[:-1]:
        raise refuse(f"{k_name} and {v_name} may differ only in their last axis")
    if q.shape[-1] != k.shape[-1]:
        raise refuse(f"{q_name} and {k_name} must have the same head dim")
    if math.prod(k.shape[:-3]) not in (1, math.prod(q.shape[:-3])):
        raise refuse(f"{q_name} and {k_name} must have the same batch size, unless {k_name}'s is 1")
    if heads_axis is not None and q.shape[heads_axis] % k.shape[heads_axis]:
        counts = (
            f"{q_name}'s {q.shape[heads_axis]} heads must be a multiple of {k_name}'s {k.shape[heads_axis]}"
        )
        raise refuse(counts)
