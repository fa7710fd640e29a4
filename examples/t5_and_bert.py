"""Takes a fine-tuning step of pretrained T5-small and BERT through the kernels and through plain attention.

python examples/t5_and_bert.py             # the TPU kernels, interpreted, unless there is a TPU

T5's relative positions are a `score_mod`, whose table gets its gradient. BERT's padding is an additive
`bias`. Both drop a tenth of their attention weights. The weights (240 and 440 MB, Google, Apache-2.0) come
from Hugging Face on the first run.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import splash_attn

type Attention = Callable[..., jax.Array]
type Weights = dict[str, Any]

T5, BERT = "google-t5/t5-small", "google-bert/bert-base-uncased"
HEAD_DIM, LENGTHS, DROPOUT_RATE, TOLERANCE = 64, np.array([160, 90]), 0.1, 1e-3


def plain_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, *, dropout_rate: float, dropout_rng: jax.Array, **options: Any
) -> jax.Array:
    """With the whole score matrix in memory."""
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * options.get("scale", HEAD_DIM**-0.5) + options.get(
        "bias", 0
    )
    batch, head, query, key = jnp.indices(scores.shape)
    if "score_mod" in options:
        scores = options["score_mod"](scores, batch, head, query, key)
    allowed = (key <= query) | (not options.get("is_causal"))
    if "key_value_seq_lengths" in options:
        allowed &= key < jnp.asarray(options["key_value_seq_lengths"])[batch]
    # With equal scores and one-hot values, attention's output shows which pairs a key drops.
    one_hot = jnp.broadcast_to(jnp.eye(k.shape[1])[:, None], (*k.shape[:3], k.shape[1]))
    dropout = {"dropout_rate": dropout_rate, "dropout_rng": dropout_rng, "implementation": "xla"}
    kept = splash_attn.dot_product_attention(jnp.zeros_like(q), jnp.zeros_like(k), one_hot, **dropout) > 0  # type: ignore[arg-type]
    weights = jax.nn.softmax(scores, where=allowed) * kept.swapaxes(1, 2) / (1 - dropout_rate)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def attend(attention: Attention, projections: list[jax.Array], rng: jax.Array, **options: Any) -> jax.Array:
    q, k, v = (x.reshape(*x.shape[:2], -1, HEAD_DIM) for x in projections)
    return attention(q, k, v, dropout_rate=DROPOUT_RATE, dropout_rng=rng, **options).reshape(
        projections[0].shape
    )


def t5_bucket(distance: jax.Array, bidirectional: bool) -> jax.Array:
    """One of 32: a bucket for each short distance, and then logarithmically wider ones up to 128."""
    count = 16 if bidirectional else 32
    magnitude, exact = jnp.abs(distance) if bidirectional else jnp.maximum(-distance, 0), count // 2
    wide = exact + (jnp.log(jnp.maximum(magnitude, 1) / exact) / math.log(128 / exact) * exact).astype(
        jnp.int32
    )
    return jnp.where(magnitude < exact, magnitude, jnp.minimum(wide, count - 1)) + count * (
        (distance > 0) & bidirectional
    )


def t5_loss(attention: Attention, weights: Weights, tokens: jax.Array) -> jax.Array:
    """The decoder is to repeat the start of the text."""

    def norm(scale: jax.Array, x: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * scale

    def stack(name: str, x: jax.Array, encoded: jax.Array | None = None) -> jax.Array:
        table = weights[f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
        is_encoder, padding = encoded is None, {"key_value_seq_lengths": LENGTHS}

        def relative(
            score: jax.Array, batch: jax.Array, head: jax.Array, q: jax.Array, kv: jax.Array
        ) -> jax.Array:
            return score + table[t5_bucket(kv - q, is_encoder), head]

        def block(x: jax.Array, step: tuple[Weights, jax.Array]) -> tuple[jax.Array, None]:
            layer, rngs = step
            own = {"score_mod": relative, **(padding if is_encoder else {"is_causal": True})}
            kinds = [("SelfAttention", own)] + [("EncDecAttention", padding)] * (not is_encoder)
            for number, (kind, options) in enumerate(kinds):
                normed = norm(layer[f"layer.{number}.layer_norm.weight"], x)
                sources = {"q": normed} | dict.fromkeys("kv", encoded if number else normed)
                qkv = [y @ layer[f"layer.{number}.{kind}.{part}.weight"].T for part, y in sources.items()]
                x += (
                    attend(attention, qkv, rngs[number], scale=1.0, **options)
                    @ layer[f"layer.{number}.{kind}.o.weight"].T
                )
            dense = f"layer.{len(kinds)}"
            hidden = (
                norm(layer[f"{dense}.layer_norm.weight"], x) @ layer[f"{dense}.DenseReluDense.wi.weight"].T
            )
            return x + jax.nn.relu(hidden) @ layer[f"{dense}.DenseReluDense.wo.weight"].T, None

        x, _ = jax.lax.scan(
            block,
            x,
            (layers(weights, f"{name}.block", 6), jax.random.split(jax.random.key(int(is_encoder)), (6, 2))),
        )
        return norm(weights[f"{name}.final_layer_norm.weight"], x)

    embedding, targets = weights["shared.weight"], tokens[:, :48]
    decoded = stack(
        "decoder", embedding[jnp.pad(targets[:, :-1], [(0, 0), (1, 0)])], stack("encoder", embedding[tokens])
    )
    return cross_entropy(decoded * embedding.shape[1] ** -0.5 @ embedding.T, targets)


def bert_loss(attention: Attention, weights: Weights, tokens: jax.Array) -> jax.Array:
    """It is to fill in every seventh of the first tokens."""

    def linear(layer: Weights, name: str, x: jax.Array) -> jax.Array:
        return x @ layer[f"{name}.weight"].T + layer[f"{name}.bias"]

    def norm(layer: Weights, name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=1e-12)
        return x * layer[f"{name}.LayerNorm.gamma"] + layer[f"{name}.LayerNorm.beta"]

    def block(x: jax.Array, step: tuple[Weights, jax.Array]) -> tuple[jax.Array, None]:
        layer, rng = step
        qkv = [linear(layer, f"attention.self.{part}", x) for part in ("query", "key", "value")]
        x = norm(
            layer,
            "attention.output",
            x + linear(layer, "attention.output.dense", attend(attention, qkv, rng, bias=padding)),
        )
        hidden = jax.nn.gelu(linear(layer, "intermediate.dense", x), approximate=False)
        return norm(layer, "output", x + linear(layer, "output.dense", hidden)), None

    hidden, mask_token = np.arange(3, LENGTHS.min(), 7), 103
    padding = jnp.where(np.arange(tokens.shape[1]) < LENGTHS[:, None], 0, jnp.finfo(jnp.float32).min)[
        :, None, None
    ]
    words, places, kinds = (
        weights[f"bert.embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")
    )
    x = norm(
        weights,
        "bert.embeddings",
        words[tokens.at[:, hidden].set(mask_token)] + places[: tokens.shape[1]] + kinds[0],
    )
    x, _ = jax.lax.scan(
        block, x, (layers(weights, "bert.encoder.layer", 12), jax.random.split(jax.random.key(0), 12))
    )
    x = jax.nn.gelu(linear(weights, "cls.predictions.transform.dense", x[:, hidden]), approximate=False)
    logits = norm(weights, "cls.predictions.transform", x) @ words.T + weights["cls.predictions.bias"]
    return cross_entropy(logits, tokens[:, hidden])


def layers(weights: Weights, prefix: str, count: int) -> Weights:
    """Stacked by layer, for `scan`."""
    names = [name.removeprefix(f"{prefix}.1.") for name in weights if name.startswith(f"{prefix}.1.")]
    return {name: jnp.stack([weights[f"{prefix}.{i}.{name}"] for i in range(count)]) for name in names}


def cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], axis=-1).mean()


def worst_error(gradients: Weights, expected: Weights) -> float:
    """The largest relative error of a weight's gradient, in the 2-norm.

    A key's bias cancels in the softmax, so its gradient is only rounding.
    """
    norms = {name: np.linalg.norm(x) for name, x in expected.items() if not name.endswith("key.bias")}
    return float(
        np.max(
            [np.linalg.norm(gradients[name] - expected[name]) / norm for name, norm in norms.items() if norm]
        )
    )


def agrees(model: str, loss: Callable[..., jax.Array], kernels: Attention) -> bool:
    weights = load_file(hf_hub_download(model, "model.safetensors"))
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json")).compile()
    texts = (" ".join(topics[topic].split()) for topic in ("execmodel", "objects"))
    tokens = jnp.array([tokenizer.encode(text).ids[: LENGTHS.max()] for text in texts])
    (value, gradients), (plain_value, expected) = (
        jax.jit(jax.value_and_grad(functools.partial(loss, attention)))(weights, tokens)
        for attention in (kernels, plain_attention)
    )
    error = worst_error(gradients, expected)
    print(f"{model:<32}{value:>14.5f}{plain_value:>12.5f}{error:>16.1e}", flush=True)
    return bool(abs(value / plain_value - 1) < TOLERANCE and error < TOLERANCE)


def main() -> None:
    jax.config.update("jax_default_matmul_precision", "highest")
    kernels = functools.partial(
        splash_attn.dot_product_attention, implementation="tpu", interpret=jax.default_backend() != "tpu"
    )
    print(f"{'model':<32}{'kernels, loss':>14}{'plain, loss':>12}{'gradient error':>16}")
    if not all([agrees(T5, t5_loss, kernels), agrees(BERT, bert_loss, kernels)]):
        sys.exit("The kernels and plain attention disagree.")
    print("The kernels and plain attention agree.")


if __name__ == "__main__":
    main()
