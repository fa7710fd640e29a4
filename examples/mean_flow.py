"""Trains a small MeanFlow model, whose every step takes a `jvp` of the network, through the kernels.

python examples/mean_flow.py               # the TPU kernels, interpreted, unless there is an accelerator

The model learns to draw a sine wave from noise in one step (Geng and others, arXiv 2505.13447). It is trained
again with plain attention, and the run fails if the losses differ.
"""

from __future__ import annotations

import argparse
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen

import splash_attn

BATCH, TOKENS, PATCH, WIDTH, HEADS, LAYERS = 8, 64, 4, 64, 2, 2
TOLERANCE = 0.01


class MeanVelocity(linen.Module):
    """Between the times `start` and `end`, of the flow that passes through `z` at `end`."""

    attention: Callable[..., jax.Array]

    @linen.compact
    def __call__(self, z: jax.Array, start: jax.Array, end: jax.Array) -> jax.Array:
        times = jnp.concatenate([end, end - start], -1)
        places = self.param("places", linen.initializers.normal(0.1), (TOKENS, WIDTH))
        x = linen.Dense(WIDTH)(z) + linen.Dense(WIDTH)(times) + places
        for _ in range(LAYERS):
            x += linen.MultiHeadAttention(HEADS, attention_fn=self.attention)(linen.LayerNorm()(x))
            x += linen.Dense(WIDTH)(linen.gelu(linen.Dense(2 * WIDTH)(linen.LayerNorm()(x))))
        return linen.Dense(PATCH, kernel_init=linen.initializers.zeros)(x)


def loss(model: MeanVelocity, weights: Any, key: jax.Array) -> jax.Array:
    phase_key, noise_key, time_key = jax.random.split(key, 3)
    angles = jnp.linspace(0, 4 * np.pi, TOKENS * PATCH).reshape(TOKENS, PATCH)
    waves = jnp.sin(angles + jax.random.uniform(phase_key, (BATCH, 1, 1), maxval=2 * np.pi))
    velocity = jax.random.normal(noise_key, waves.shape) - waves
    start, end = jax.random.uniform(time_key, (2, BATCH, 1, 1)).sort(0)
    start = start.at[::2].set(end[::2])  # Rows of plain flow matching keep the training steady.

    def along_the_flow(z: jax.Array, end: jax.Array) -> Any:
        return model.apply(weights, z, start, end)

    mean, rate = jax.jvp(along_the_flow, (waves + end * velocity, end), (velocity, jnp.ones_like(end)))
    return jnp.mean((mean - jax.lax.stop_gradient(velocity - (end - start) * rate)) ** 2)


def train(attention: Callable[..., jax.Array], steps: int) -> np.ndarray:
    """The loss at each step."""
    model, optimiser, time = MeanVelocity(attention), optax.adam(5e-4), jnp.zeros((BATCH, 1, 1))
    weights = jax.jit(model.init)(jax.random.key(0), jnp.zeros((BATCH, TOKENS, PATCH)), time, time)

    def step(state: Any, key: jax.Array) -> Any:
        weights, moments = state
        value, gradients = jax.value_and_grad(loss, 1)(model, weights, key)
        updates, moments = optimiser.update(gradients, moments)
        return (optax.apply_updates(weights, updates), moments), value

    keys = jax.random.split(jax.random.key(1), steps)
    return np.asarray(jax.lax.scan(step, (weights, optimiser.init(weights)), keys)[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=100, help="default: 100")
    if (steps := parser.parse_args().steps) < 10:
        parser.error("--steps must be at least 10")
    jax.config.update("jax_default_matmul_precision", "highest")
    kernels = functools.partial(splash_attn.flax_attention_fn, interpret=jax.default_backend() == "cpu")
    ours, plain = (train(attention, steps) for attention in (kernels, linen.dot_product_attention))
    print(f"{'steps':<12}{'kernels':>10}{'plain':>10}")
    for part in np.array_split(np.arange(steps), 5):
        print(
            f"{f'{part[0] + 1} to {part[-1] + 1}':<12}{ours[part].mean():>10.4f}{plain[part].mean():>10.4f}"
        )
    if not (gap := np.abs(ours / plain - 1).max()) < TOLERANCE:
        sys.exit(f"The losses differ by up to {gap:.1%}.")
    print(f"The losses agree within {gap:.0e}.")


if __name__ == "__main__":
    main()
