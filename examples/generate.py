"""Generates from pretrained SmolLM2 with a paged cache, then takes a training step on what it wrote.

python examples/generate.py                # this platform's kernels
python examples/generate.py --interpret "Once upon a time" "2 + 2 ="

It fails unless plain attention picks the same tokens. The weights (270 MB, Hugging Face, Apache-2.0) are
downloaded on the first run.
"""

from __future__ import annotations

import argparse
import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file
from tokenizers import Tokenizer

import splash_attn

type Weights = dict[str, Any]
type Attend = Callable[[Any, jax.Array, jax.Array, jax.Array, jax.Array], tuple[Any, jax.Array]]
"""From a cache, a layer's number, q, k and v, to the new cache and the output."""

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPTS = ("Gravity is", "The three primary colours of light are", "def fibonacci(n):\n    if n < 2:\n")
PAGE_SIZE = 16
LEARNING_RATE = 1e-3


class Model:
    def __init__(self) -> None:
        self.config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())
        self.layers, self.kv_heads = self.config["num_hidden_layers"], self.config["num_key_value_heads"]
        self.head_dim = self.config["hidden_size"] // self.config["num_attention_heads"]

    def load_weights(self) -> Weights:
        """In float32, with the layers' stacked for `scan`."""
        stored = jax.tree.map(jnp.float32, load_file(hf_hub_download(MODEL, "model.safetensors")))
        names = [x.removeprefix("model.layers.0.") for x in stored if x.startswith("model.layers.0.")]
        layers = {
            name.split(".")[-2]: jnp.stack([stored[f"model.layers.{n}.{name}"] for n in range(self.layers)])
            for name in names
        }
        return {"layers": layers, **{x: stored[f"model.{x}.weight"] for x in ("embed_tokens", "norm")}}

    def logits(self, weights: Weights, tokens: Any, positions: Any, attend: Attend, cache: Any = None) -> Any:
        """And the new cache. The tokens may have any shape that `attend` takes."""
        frequencies = self.config["rope_theta"] ** -np.linspace(0, 1, self.head_dim // 2, endpoint=False)
        angles = positions[..., None, None] * frequencies

        def norm(x: jax.Array, gain: jax.Array) -> jax.Array:
            return x * gain / jnp.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"])

        def rotated(x: jax.Array) -> jax.Array:
            (left, right), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
            return jnp.concatenate([left * cos - right * sin, right * cos + left * sin], -1)

        def block(state: tuple[jax.Array, Any], numbered: tuple[jax.Array, Weights]) -> Any:
            (x, cache), (number, w) = state, numbered
            h = norm(x, w["input_layernorm"])
            q, k, v = ((h @ w[f"{n}_proj"].T).reshape(*tokens.shape, -1, self.head_dim) for n in "qkv")
            cache, attended = attend(cache, number, rotated(q), rotated(k), v)
            x += attended.reshape(x.shape) @ w["o_proj"].T
            h = norm(x, w["post_attention_layernorm"])
            x += (jax.nn.silu(h @ w["gate_proj"].T) * (h @ w["up_proj"].T)) @ w["down_proj"].T
            return (x, cache), None

        state = weights["embed_tokens"][tokens], cache
        (x, cache), _ = jax.lax.scan(block, state, (jnp.arange(self.layers), weights["layers"]))
        return norm(x, weights["norm"]) @ weights["embed_tokens"].T, cache


def generate(model: Model, weights: Weights, prompts: list[list[int]], count: int, **options: Any) -> Any:
    """Each prompt, followed by the `count` likeliest tokens."""
    rows, pages_per_row = len(prompts), -(-(max(map(len, prompts)) + count) // PAGE_SIZE)
    # One pool holds the pages of every layer, so the loop over layers updates it in place.
    shape = (model.layers, rows, pages_per_row)
    tables = jax.random.permutation(jax.random.key(0), np.prod(shape)).reshape(shape)
    cache = [jnp.full((tables.size, PAGE_SIZE, model.kv_heads, model.head_dim), jnp.nan) for _ in "kv"]

    @functools.partial(jax.jit, donate_argnames="cache")
    def step(weights: Weights, cache: Any, tokens: jax.Array, starts: jax.Array, lengths: jax.Array) -> Any:
        row = jnp.repeat(jnp.arange(rows), jnp.diff(starts), total_repeat_length=len(tokens))
        positions = lengths[row] - starts[row + 1] + jnp.arange(len(tokens))

        def attend(cache: Any, layer: jax.Array, q: jax.Array, *new: jax.Array) -> Any:
            slots = tables[layer, row, positions // PAGE_SIZE], positions % PAGE_SIZE
            k, v = cache = [pages.at[slots].set(x) for pages, x in zip(cache, new, strict=True)]
            return cache, splash_attn.paged_attention(
                q, k, v, tables[layer], lengths, query_starts=starts, **options
            )

        logits, cache = model.logits(weights, tokens, positions, attend, cache)
        return logits[starts[1:] - 1].argmax(-1), cache

    texts, unread = prompts, prompts
    for _ in range(count):
        starts, lengths = np.cumsum([0, *map(len, unread)]), np.array([*map(len, texts)])
        chosen, cache = step(weights, cache, np.concatenate(unread), starts, lengths)
        unread = [[token] for token in chosen.tolist()]
        texts = [text + new for text, new in zip(texts, unread, strict=True)]
    return texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--tokens", type=int, default=20, help="how many to add to each (default: 20)")
    parser.add_argument("--interpret", action="store_true", help="run the TPU kernels on a CPU")
    arguments = parser.parse_args()
    if arguments.tokens < 1 or not all(arguments.prompts):
        parser.error("--tokens must be at least 1, and no prompt may be empty")
    jax.config.update("jax_default_matmul_precision", "highest")
    model, tokenizer = Model(), Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    weights, prompts = model.load_weights(), [list(tokenizer.encode(x).ids) for x in arguments.prompts]
    texts = generate(model, weights, prompts, arguments.tokens, interpret=arguments.interpret)
    print(*(repr(tokenizer.decode(text)) for text in texts), sep="\n")

    positions = np.arange(max(map(len, texts)))
    tokens = np.array([np.pad(text, (0, len(positions) - len(text))) for text in texts])
    new = np.array([len(prompt) + np.arange(arguments.tokens) for prompt in prompts])
    written = np.take_along_axis(tokens, new, 1)

    def predictions(attention: Callable[..., jax.Array], weights: Weights) -> jax.Array:
        logits, _ = model.logits(
            weights, tokens, positions, lambda _, n, *x: (None, attention(*x, is_causal=True))
        )
        return jax.nn.log_softmax(jnp.take_along_axis(logits, new[..., None] - 1, 1))

    if (
        jax.jit(predictions, static_argnums=0)(jax.nn.dot_product_attention, weights).argmax(-1) != written
    ).any():
        sys.exit("Plain attention picks other tokens.")
    print("Plain attention picks the same tokens.")

    @jax.jit
    @jax.value_and_grad
    def loss_and_gradients(weights: Weights) -> jax.Array:
        attention = functools.partial(splash_attn.dot_product_attention, interpret=arguments.interpret)
        return -jnp.take_along_axis(predictions(attention, weights), written[..., None], -1).mean()

    before, gradients = loss_and_gradients(weights)
    after, _ = loss_and_gradients(jax.tree.map(lambda w, g: w - LEARNING_RATE * g, weights, gradients))
    print(f"A training step takes their loss from {before:.3f} to {after:.3f}.")


if __name__ == "__main__":
    main()
