"""The code that models put around attention, whose preferred layouts decide what gets copied."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tuner.workload.attention import Attention

PROJECTING = ("projection", "rope", "qk_norm_rope")
PRODUCERS = ("none", "transpose", *PROJECTING)
"""With the first two, q, k and v are the program's arguments: heads first, or `[batch, seq, heads, dim]`."""

type Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""On `[batch, seq, heads, dim]` arrays."""


def layer_shapes(attention: Attention) -> tuple[dict[str, jax.ShapeDtypeStruct], jax.ShapeDtypeStruct]:
    """Of `layer`'s arrays, and of its result. The model is as wide as its query heads together."""
    q, k, v, _ = attention.shapes()
    width = attention.problem.q_heads * attention.problem.head_dim
    shapes = {f"w_{name}": (width, x.shape[1], x.shape[3]) for name, x in zip("qkv", (q, k, v), strict=True)}
    shapes["w_out"] = (attention.problem.q_heads, attention.problem.head_dim_v, width)
    shapes["x"] = (attention.problem.batch, attention.pattern.q_len, width)
    if attention.pattern.kv_len != attention.pattern.q_len:
        shapes["context"] = (attention.problem.batch, attention.pattern.kv_len, width)
    arrays = {name: jax.ShapeDtypeStruct(shape, q.dtype) for name, shape in shapes.items()}
    return arrays, arrays["x"]


def rotation_shapes(attention: Attention) -> dict[str, jax.ShapeDtypeStruct]:
    """Models work out RoPE's sines and cosines once for all layers, so a layer is given them."""
    length = max(attention.pattern.q_len, attention.pattern.kv_len)
    return dict.fromkeys(
        ("sin", "cos"), jax.ShapeDtypeStruct((length, attention.problem.head_dim // 2), jnp.float32)
    )


def layer(producer: str, attend: Attend, arrays: dict[str, Any]) -> jax.Array:
    """Each part runs under its tensor's name, so that a copy can be traced to it."""
    operands = []
    for name in "qkv":
        with jax.named_scope(name):
            source = arrays["x"] if name == "q" else arrays.get("context", arrays["x"])
            x = jnp.einsum("bsm,mhd->bshd", source, arrays[f"w_{name}"])
            if name != "v" and producer == "qk_norm_rope":
                x = _rms_norm(x)
            operands.append(
                _rope(x, arrays["sin"], arrays["cos"]) if name != "v" and producer != "projection" else x
            )
    out = attend(*operands)
    with jax.named_scope("out"):
        return jnp.einsum("bshd,hdm->bsm", out, arrays["w_out"])


def _rms_norm(x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + 1e-6)).astype(x.dtype)


def _rope(x: jax.Array, sin: jax.Array, cos: jax.Array) -> jax.Array:
    """Rotates the first half of each head against the second, as Llama and Gemma do."""
    half = x.shape[-1] // 2
    sin, cos = sin[: x.shape[1], None], cos[: x.shape[1], None]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    rotated = (first * cos - second * sin, second * cos + first * sin)
    return jnp.concatenate([*(part.astype(x.dtype) for part in rotated), rest], axis=-1)
