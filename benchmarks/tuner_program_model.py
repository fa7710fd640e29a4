"""The user's script in `tuner_program`: times a small Flax model's gradient, and explains its attention."""

from __future__ import annotations

import functools
import json
import statistics
import time
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import splash_attn

BATCH, SEQ, WIDTH, HEADS = 4, 8192, 1024, 8
WINDOWS = ((511, 0), (511, 0), None) * 2
MEAN_DOCUMENT = 2000
SIZES = splash_attn.BlockSizes(512, 512, 512, 512, 512, 512, use_fused_bwd_kernel=True)


class Model(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, documents: jax.Array) -> jax.Array:
        for window in WINDOWS:
            options: dict[str, Any] = {"is_causal": True, "local_window_size": window, "block_sizes": SIZES}
            attend = functools.partial(splash_attn.flax_attention_fn, **options)
            layer = nn.MultiHeadDotProductAttention(HEADS, dtype=jnp.bfloat16, attention_fn=attend)
            x += layer(x, mask=splash_attn.SegmentIds(documents, documents))
        return jnp.mean(jnp.square(x.astype(jnp.float32)))


def main() -> None:
    random = np.random.default_rng(0)
    documents = jnp.asarray(
        np.cumsum(random.random((BATCH, SEQ)) < 1 / MEAN_DOCUMENT, axis=1, dtype=np.int32)
    )
    x = jnp.asarray(random.standard_normal((BATCH, SEQ, WIDTH), np.float32).astype(jnp.bfloat16))
    shapes = jax.eval_shape(Model().init, jax.random.key(0), x, documents)
    params = jax.tree.map(lambda p: jnp.asarray(0.02 * random.standard_normal(p.shape, np.float32)), shapes)
    step = jax.jit(jax.value_and_grad(Model().apply))

    def timed() -> tuple[float, Any]:
        time.sleep(0.05)  # A GPU that never rests lowers its clock.
        start = time.perf_counter()
        loss, _ = jax.block_until_ready(step(params, x, documents))
        return (time.perf_counter() - start) * 1e3, loss

    times, losses = zip(*(timed() for _ in range(16)), strict=True)
    rows = splash_attn.explain(step, params, x, documents)
    print(rows)
    calls = [{"mask": row.mask, "source": row.source, "block_sizes": repr(row.block_sizes)} for row in rows]
    print(
        json.dumps(
            {"step_ms": round(statistics.median(times[1:]), 3), "loss": float(losses[0]), "calls": calls}
        )
    )


if __name__ == "__main__":
    main()
