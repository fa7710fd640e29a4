"""The error of dq in bfloat16 on pretrained GPT-2's own heads: `python -m benchmarks.gradient_accuracy`.

The GPU's libraries are included where there is one. The TPU kernels are interpreted where there is none.
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import splash_attn
from benchmarks.reporting import markdown

type Gradient = Callable[..., np.ndarray]
"""dq, from q, k, v and the output's cotangent, each `[layers, tokens, heads, dim]`."""

TOKENS = 384


def activations() -> np.ndarray:
    """q, k and v of every layer, on Python's manual."""
    from examples import gpt2

    model, found = gpt2.load_model(), []

    def attention(*qkv: jax.Array, **options: Any) -> jax.Array:
        jax.debug.callback(lambda *qkv: found.append(np.stack(qkv)), *qkv, ordered=True)
        return jax.nn.dot_product_attention(*qkv, **options)

    gpt2.loss(model.config, attention, "float32", model.weights, gpt2.tokenize(gpt2.TEXT)[: TOKENS + 1])
    jax.effects_barrier()
    return np.stack(found, axis=1).astype(jnp.bfloat16)


def exact(*arrays: np.ndarray) -> np.ndarray:
    q, k, v, d_out = (x.astype(np.float64).swapaxes(1, 2) for x in arrays)
    scale = q.shape[-1] ** -0.5
    logits = np.where(np.tri(q.shape[2], dtype=bool), scale * q @ k.mT, -np.inf)
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    weights, d_weights = weights / weights.sum(-1, keepdims=True), d_out @ v.mT
    d_logits = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
    return (scale * d_logits @ k).swapaxes(1, 2)


def in_jax(attention: Callable[..., jax.Array], **options: Any) -> Gradient:
    # With excess precision, XLA may skip the very roundings that are being measured.
    @functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
    def dq(q: jax.Array, k: jax.Array, v: jax.Array, d_out: jax.Array) -> jax.Array:
        return jax.vjp(functools.partial(attention, is_causal=True, **options), q, k, v)[1](d_out)[0]

    return lambda *arrays: np.asarray(dq(*arrays))


def flash_attention_4(*arrays: np.ndarray) -> np.ndarray:
    import torch
    from flash_attn.cute import flash_attn_func

    q, k, v, d_out = (torch.tensor(x.astype(np.float32)).cuda().bfloat16().requires_grad_() for x in arrays)
    out, _ = flash_attn_func(q, k, v, causal=True)
    return torch.autograd.grad(out, q, d_out)[0].float().cpu().numpy()


def libraries() -> dict[str, Gradient]:
    ours, platform = functools.partial(in_jax, splash_attn.dot_product_attention), jax.default_backend()
    found = {"jax.nn": in_jax(jax.nn.dot_product_attention), "XLA path": ours(implementation="xla")}
    if platform != "gpu":
        return found | {"TPU kernels": ours(implementation="tpu", interpret=platform != "tpu")}
    found |= {f"{name.title()} kernels": ours(implementation=name) for name in ("hopper", "ampere")}
    found["cuDNN"] = in_jax(jax.nn.dot_product_attention, implementation="cudnn")
    return found | ({"FlashAttention-4": flash_attention_4} if importlib.util.find_spec("flash_attn") else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, help="a .npy file for the activations, read if it exists")
    cache = parser.parse_args().cache
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false")
    qkv = np.load(cache).view(jnp.bfloat16) if cache and cache.exists() else activations()
    if cache and not cache.exists():
        np.save(cache, qkv.view(np.uint16))
    arrays = *qkv, np.random.default_rng(0).standard_normal(qkv.shape[1:]).astype(jnp.bfloat16)
    expected = exact(*arrays)
    norm = functools.partial(np.linalg.norm, axis=(1, 3))
    errors = {name: norm(dq(*arrays) - expected) / norm(expected) for name, dq in libraries().items()}
    rows = [["", "Median head", "Worst head", "Worst multiple of `jax.nn`'s", "Heads over 7 times"]]
    for name, error in errors.items():
        ratio = error / errors["jax.nn"]
        figures = (
            f"{np.median(error):.2%}",
            f"{error.max():.2%}",
            f"{ratio.max():.1f}",
            str((ratio > 7).sum()),
        )
        rows.append([name, *figures])
    print(markdown(rows))


if __name__ == "__main__":
    main()
