"""Runs pretrained GPT-2 on a real text through the kernels and through plain attention, and compares them.

python examples/gpt2.py                    # the TPU kernels, interpreted, unless there is a TPU
python examples/gpt2.py --text story.txt --tokens 1024

The weights (550 MB, OpenAI, MIT licence) come from Hugging Face on the first run.
"""

from __future__ import annotations

import argparse
import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import splash_attn

type Attention = Callable[..., jax.Array]
type Weights = dict[str, Any]

MODEL = "openai-community/gpt2"
TEXT = " ".join(topics["execmodel"].split())
FLOAT32_TOLERANCE = 1e-4


class Model(NamedTuple):
    config: dict[str, Any]
    weights: Weights
    """The blocks' weights are stacked by layer under "blocks", for `scan`."""


def load_model() -> Model:
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    stored_masks = ("attn.bias", "attn.masked_bias")
    names = {name.removeprefix("h.0.") for name in stored if name.startswith("h.0.")}.difference(stored_masks)
    blocks = {name: np.stack([stored[f"h.{i}.{name}"] for i in range(config["n_layer"])]) for name in names}
    others = {name: array for name, array in stored.items() if not name.startswith("h.")}
    return Model(config, jax.device_put({**others, "blocks": blocks}))


def loss(
    config: dict[str, Any], attention: Attention, dtype: Any, weights: Weights, tokens: jax.Array
) -> jax.Array:
    """The mean cross-entropy of each next token. Only attention runs in `dtype`; the rest is float32."""

    def linear(layer: Weights, name: str, x: jax.Array) -> jax.Array:
        return x @ layer[f"{name}.weight"] + layer[f"{name}.bias"]

    def norm(layer: Weights, name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=config["layer_norm_epsilon"])
        return x * layer[f"{name}.weight"] + layer[f"{name}.bias"]

    def block(x: jax.Array, layer: Weights) -> tuple[jax.Array, None]:
        qkv = linear(layer, "attn.c_attn", norm(layer, "ln_1", x)).reshape(len(x), 3, config["n_head"], -1)
        attended = attention(*jnp.unstack(qkv.astype(dtype), axis=1), is_causal=True)
        x += linear(layer, "attn.c_proj", attended.reshape(x.shape).astype(x.dtype))
        hidden = jax.nn.gelu(linear(layer, "mlp.c_fc", norm(layer, "ln_2", x)))
        return x + linear(layer, "mlp.c_proj", hidden), None

    x = weights["wte.weight"][tokens[:-1]] + weights["wpe.weight"][: len(tokens) - 1]
    x, _ = jax.lax.scan(block, x, weights["blocks"])
    log_probabilities = jax.nn.log_softmax(norm(weights, "ln_f", x) @ weights["wte.weight"].T)
    return -jnp.take_along_axis(log_probabilities, tokens[1:, None], axis=-1).mean()


def evaluate(model: Model, tokens: jax.Array, attention: Attention, dtype: Any) -> tuple[float, Weights]:
    """The perplexity, and the loss's gradient for every weight."""
    step = jax.jit(jax.value_and_grad(functools.partial(loss, model.config, attention, dtype)))
    value, gradients = step(model.weights, tokens)
    return float(jnp.exp(value)), gradients


@jax.jit
def worst_error(gradients: Weights, expected: Weights) -> jax.Array:
    """The largest relative error, in the 2-norm, of any one kind of weight's gradient."""
    errors = jax.tree.map(lambda x, y: jnp.linalg.norm(x - y) / jnp.linalg.norm(y), gradients, expected)
    return jnp.stack(jax.tree.leaves(errors)).max()


def tokenize(text: str) -> jax.Array:
    return jnp.array(Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile().encode(text).ids)


def read_tokens() -> jax.Array:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--text", type=Path, help="a UTF-8 file (default: Python's manual on its execution model)"
    )
    parser.add_argument(
        "--tokens", type=int, default=500, help="how many to predict, up to 1024 (default: 500)"
    )
    arguments = parser.parse_args()
    if not 2 <= arguments.tokens <= 1024:
        parser.error("--tokens must be from 2 to 1024")
    try:
        text = arguments.text.read_text("utf-8-sig") if arguments.text else TEXT
    except (OSError, UnicodeError) as error:
        parser.error(f"--text must be a readable UTF-8 file: {error}")
    tokens = tokenize(text)
    if len(tokens) < 3:
        parser.error("--text must hold at least three tokens")
    return tokens[: arguments.tokens + 1]


def main() -> None:
    tokens, model = read_tokens(), load_model()
    jax.config.update("jax_default_matmul_precision", "highest")
    is_interpreted = jax.default_backend() != "tpu"
    kernels = functools.partial(
        splash_attn.dot_product_attention, implementation="tpu", interpret=is_interpreted
    )
    print(f"{MODEL}, {len(tokens) - 1} tokens, TPU kernels{' interpreted' * is_interpreted}")
    print(f"{'attention':<20}{'perplexity':>12}{'gradient error':>16}")
    expected_perplexity, expected = evaluate(model, tokens, jax.nn.dot_product_attention, "float32")
    print(f"{'plain, float32':<20}{expected_perplexity:>12.4f}")

    def compare(name: str, attention: Attention, dtype: str) -> tuple[float, float]:
        perplexity, gradients = evaluate(model, tokens, attention, dtype)
        error = float(worst_error(gradients, expected))
        print(f"{f'{name}, {dtype}':<20}{perplexity:>12.4f}{error:>16.1e}", flush=True)
        return abs(perplexity / expected_perplexity - 1), error

    in_float32 = compare("kernels", kernels, "float32")
    _, plain_error = compare("plain", jax.nn.dot_product_attention, "bfloat16")
    _, kernel_error = compare("kernels", kernels, "bfloat16")
    if not (np.max(in_float32) < FLOAT32_TOLERANCE and kernel_error <= 2 * plain_error):
        sys.exit("The kernels and plain attention disagree.")
    print("The kernels and plain attention agree.")


if __name__ == "__main__":
    main()
