"""Tunes SmolLM2-135M's attention for a TPU v6e that is not there, then runs and checks the kernels.

With libtpu the tuner compiles each candidate for the chip. Without it, it models them.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import splash_attn
import tuner

SEQ, Q_HEADS, KV_HEADS, HEAD_DIM = 2048, 9, 3, 64
TUNED = Path("build/demo-tuned.json")


def tune() -> splash_attn.BlockSizes:
    workload = tuner.Workload(seq=SEQ, q_heads=Q_HEADS, kv_heads=KV_HEADS, head_dim=HEAD_DIM, mask="causal")
    result = tuner.tune(workload, chip="v6e", hbm_budget="1GiB", trials=8, storage=":memory:", progress=True)
    TUNED.parent.mkdir(exist_ok=True)
    result.save(TUNED)
    print(f"One step: {result.ms:.3f} ms ({result.method}), {result.hbm_bytes / 2**20:.0f} MiB of HBM")
    return splash_attn.BlockSizes.load(TUNED)


def plain_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="xla")


def output_and_gradients(attention: Callable[..., jax.Array], arrays: list[np.ndarray]) -> list[np.ndarray]:
    def step(q: jax.Array, k: jax.Array, v: jax.Array, d_out: jax.Array) -> Any:
        out, pull_back = jax.vjp(attention, q, k, v)
        return out, *pull_back(d_out)

    return [np.asarray(result, np.float32) for result in jax.jit(step)(*arrays)]


def check(sizes: splash_attn.BlockSizes) -> bool:
    """Against `jax.nn` in float32, the kernels may have at most twice its own error in bfloat16."""

    def kernels(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return splash_attn.dot_product_attention(q, k, v, is_causal=True, block_sizes=sizes, interpret=True)

    random = np.random.default_rng(0)
    shapes = [(1, SEQ, heads, HEAD_DIM) for heads in (Q_HEADS, KV_HEADS, KV_HEADS, Q_HEADS)]
    arrays = [random.standard_normal(shape).astype(jnp.bfloat16) for shape in shapes]
    ours, plain = output_and_gradients(kernels, arrays), output_and_gradients(plain_attention, arrays)
    exact = output_and_gradients(plain_attention, [array.astype(np.float32) for array in arrays])
    print("Largest error   kernels   plain attention")
    passed = []
    for name, wanted, *results in zip(("out", "dq", "dk", "dv"), exact, ours, plain, strict=True):
        error, plain_error = (np.abs(result - wanted).max() for result in results)
        passed.append(error <= 2 * plain_error)
        print(f"{name:15} {error:7.4f} {plain_error:17.4f}   {'ok' if passed[-1] else 'TOO LARGE'}")
    return all(passed)


def main() -> int:
    jax.config.update("jax_platforms", "cpu")
    warnings.showwarning = lambda message, *_, **__: print(message)
    print(f"1. Tuning for v6e: {Q_HEADS} query and {KV_HEADS} kv heads of {HEAD_DIM}, {SEQ} causal tokens")
    try:
        sizes = tune()
    except tuner.TunerError as error:
        sys.exit(f"The tuner stopped: {error}")
    print(f"{sizes}\nSaved to {TUNED}\n\n2. Running the TPU kernels with those sizes, in the interpreter")
    return 0 if check(sizes) else 1


if __name__ == "__main__":
    sys.exit(main())
