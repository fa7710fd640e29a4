"""Trains a small byte-level transformer, with grouped heads and packed documents, on Python's own library.

python examples/train.py --steps 300 --compare          # the same run on JAX's attention, side by side
python examples/train.py --mesh data=2,seq=2,model=2    # on a CPU, set JAX_NUM_CPU_DEVICES=8
"""

from __future__ import annotations

import argparse
import functools
import json
import math
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import splash_attn

type Attention = Callable[..., jax.Array]

VOCABULARY = 256
MESH_AXES = ("data", "seq", "model")
TOLERANCE = 0.03
"""How far apart two loss curves may be. Rounding alone makes bfloat16 runs drift."""


class Batch(NamedTuple):
    tokens: Any
    targets: Any
    documents: Any
    positions: Any


def batches(rows: int, length: int, seed: int) -> Iterator[Batch]:
    """Each top-level definition is a document. A row packs as many as fit, and cuts the last one short."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    documents = [part for file in files for part in file.read_bytes().split(b"\n\n\n") if len(part) > 1]
    random = np.random.default_rng(seed)

    def row() -> np.ndarray:
        packed: list[np.ndarray] = []
        while sum(part.shape[1] for part in packed) < length:
            text = np.frombuffer(documents[random.integers(len(documents))][: length + 1], np.uint8)
            positions = np.arange(len(text) - 1)
            packed.append(np.stack([text[:-1], text[1:], np.full_like(positions, len(packed)), positions]))
        return np.concatenate(packed, axis=1)[:, :length]

    while True:
        yield Batch(*np.stack([row() for _ in range(rows)], axis=1).astype(np.int32))


def rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    angles = positions[..., None, None] * 10_000.0 ** -np.linspace(0, 1, x.shape[-1] // 2, endpoint=False)
    cos, sin, (first, second) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


class Transformer(nn.Module):
    attention: Attention
    layers: int
    q_heads: int
    kv_heads: int
    head_dim: int

    @nn.compact
    def __call__(self, batch: Batch) -> jax.Array:
        width = self.q_heads * self.head_dim
        dense = functools.partial(nn.DenseGeneral, use_bias=False, dtype=jnp.bfloat16)
        x = nn.Embed(VOCABULARY, width)(batch.tokens)
        for _ in range(self.layers):
            normed = nn.RMSNorm()(x)
            q, k, v = (
                dense((n, self.head_dim))(normed) for n in (self.q_heads, self.kv_heads, self.kv_heads)
            )
            q, k = rotate(q, batch.positions), rotate(k, batch.positions)
            x += dense(width, axis=(-2, -1))(self.attention(q, k, v, segment_ids=batch.documents))
            x += dense(width)(nn.gelu(dense(4 * width)(nn.RMSNorm()(x))))
        return dense(VOCABULARY)(nn.RMSNorm()(x)).astype(jnp.float32)


def jax_attention(q: jax.Array, k: jax.Array, v: jax.Array, segment_ids: jax.Array) -> jax.Array:
    same_document = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    return jax.nn.dot_product_attention(q, k, v, mask=same_document, is_causal=True)


def splash_attention(args: argparse.Namespace) -> Attention:
    options = {"is_causal": True, "implementation": args.implementation, "interpret": args.interpret}
    if args.mesh["seq"] > 1:
        axes = {"axis_name": "seq", "batch_axis_name": "data", "head_axis_name": "model"}
        options |= {"strategy": args.strategy, "balanced": True, **axes}
        return functools.partial(splash_attn.context_parallel_attention, **options)

    def attention(q: jax.Array, k: jax.Array, v: jax.Array, segment_ids: jax.Array) -> jax.Array:
        q = jax.lax.with_sharding_constraint(q, jax.P("data", None, "model"))
        return splash_attn.dot_product_attention(q, k, v, segment_ids=segment_ids, **options)

    return attention


def train(name: str, attention: Attention, args: argparse.Namespace, balance_over: int = 1) -> list[float]:
    """The loss at each step. Every call starts from the same weights and reads the same batches."""
    model = Transformer(attention, args.layers, args.q_heads, args.kv_heads, args.head_dim)
    rate = optax.warmup_cosine_decay_schedule(0, args.learning_rate, args.steps // 10, args.steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate))

    def loss_of(weights: Any, batch: Batch) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(
            model.apply(weights, batch), batch.targets
        ).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1), out_shardings=jax.P())
    def step(weights: Any, state: Any, batch: Batch) -> tuple[Any, Any, jax.Array]:
        loss, gradients = jax.value_and_grad(loss_of)(weights, batch)
        updates, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state, loss

    def place(batch: Batch) -> Batch:
        # Only attention looks across tokens, so the model can run on the balanced order throughout.
        batch = splash_attn.balance_sequence(batch, balance_over) if balance_over > 1 else batch
        return jax.device_put(batch, jax.P("data", "seq"))

    data = map(place, batches(args.batch, args.seq, args.seed))
    weights = jax.jit(model.init, out_shardings=jax.P())(jax.random.key(args.seed), next(data))
    state = jax.jit(optimizer.init, out_shardings=jax.P())(weights)
    losses, start = [], time.perf_counter()
    for number in range(1, args.steps + 1):
        weights, state, loss = step(weights, state, next(data))
        losses.append(float(loss))
        if number == 1 or number % max(args.steps // 10, 1) == 0:
            print(
                f"{name}: step {number:4}  loss {losses[-1]:.4f}  {time.perf_counter() - start:5.1f} s",
                flush=True,
            )
    return losses


def largest_gap(ours: list[float], theirs: list[float]) -> float:
    """The largest relative difference between the means of the curves' tenths."""
    parts = np.array_split(np.array([ours, theirs]), min(10, len(ours)), axis=1)
    return float(np.max([abs(part[0].mean() / part[1].mean() - 1) for part in parts]))


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def mesh_sizes(text: str) -> dict[str, int]:
    given = {
        name.strip(): size.strip() for name, _, size in (part.partition("=") for part in text.split(","))
    }
    if not given.keys() <= {*MESH_AXES}:
        raise argparse.ArgumentTypeError(f"expected sizes such as data=2,seq=2,model=2, not {text!r}")
    return {name: positive(given.get(name, "1")) for name in MESH_AXES}


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    sizes = {"steps": 100, "batch": 4, "seq": 256, "layers": 2, "q-heads": 4, "kv-heads": 2, "head-dim": 64}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help="default: %(default)s")
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mesh", type=mesh_sizes, default="data=1", help="devices along data, seq and model")
    parser.add_argument("--strategy", choices=["ring", "all_gather"], default="ring", help="for the seq axis")
    parser.add_argument("--implementation", choices=["tpu", "gpu", "xla"], help="default: by platform")
    parser.add_argument("--interpret", action="store_true", help="run the kernels in the interpreter")
    parser.add_argument("--compare", action="store_true", help="fail unless JAX's attention trains alike")
    parser.add_argument("--out", type=Path, help="write the loss curves to this JSON file")
    args = parser.parse_args(argv)
    if (needed := math.prod(args.mesh.values())) > jax.device_count():
        parser.error(
            f"--mesh needs {needed} devices, not {jax.device_count()}. On a CPU, set JAX_NUM_CPU_DEVICES."
        )
    chunks = 2 * args.mesh["seq"] if args.mesh["seq"] > 1 else 1
    multiples = {"batch": args.mesh["data"], "seq": chunks, "q_heads": args.kv_heads, "head_dim": 2}
    for name, factor in multiples.items():
        if getattr(args, name) % factor:
            parser.error(f"--{name.replace('_', '-')} must be a multiple of {factor}.")
    return args


def main(argv: list[str] | None = None) -> int:
    args = parse_arguments(argv)
    automatic = (jax.sharding.AxisType.Auto,) * len(MESH_AXES)
    with jax.set_mesh(jax.make_mesh(tuple(args.mesh.values()), MESH_AXES, automatic)):
        curves = {"splash_attn": train("splash_attn", splash_attention(args), args, args.mesh["seq"])}
        if args.compare:
            curves["jax.nn"] = train("jax.nn", jax_attention, args)
    if args.out:
        args.out.parent.mkdir(parents=True, exist_ok=True)
        args.out.write_text(json.dumps({"device": jax.devices()[0].device_kind, "losses": curves}))
    if not args.compare:
        return 0
    gap = largest_gap(*curves.values())
    print(f"The loss curves differ by at most {gap:.2%}; {TOLERANCE:.0%} is allowed.")
    return 0 if gap <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
