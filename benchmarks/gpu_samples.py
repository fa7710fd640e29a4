"""The GPU benchmark's inputs, and the results that every library must match.

One head group of one batch row is drawn, and the others repeat it, so that plain attention need only
compute that one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from benchmarks.workloads import Workload

RESULTS = ("out", "dq", "dk", "dv", "dbias")
_MOST_ERROR = {"fp8": 0.06, "bfloat16": 0.01, "float32": 1e-5}
"""Relative, in the 2-norm. Rounding the result to bfloat16 alone gives 0.002, and to fp8 0.027."""


class Unsupported(Exception):
    """The library has no way to express the workload."""


def draw(workload: Workload) -> list[np.ndarray]:
    """The output's cotangent, q, k, v and any bias, in float32. Each is `[1, seq, heads, ...]`."""
    w, group, rng = workload, workload.q_heads // workload.kv_heads, np.random.default_rng(0)
    shapes = [(w.seq, group, w.head_dim_v), (w.seq, group, w.head_dim)]
    shapes += [(w.kv_len, 1, w.head_dim), (w.kv_len, 1, w.head_dim_v), *[(w.seq, group, w.kv_len)] * w.bias]
    drawn = [
        rng.standard_normal((1, *shape), np.float32)
        .astype(getattr(ml_dtypes, dtype, dtype))
        .astype(np.float32)
        for shape, dtype in zip(shapes, w.stored_dtypes, strict=True)
    ]
    drawn[1] *= w.spread  # A power of two, so q stays exact.
    return [*drawn[:3], drawn[2][..., : w.head_dim_v].copy()] if w.is_latent else drawn


def copies(workload: Workload) -> Sequence[tuple[int, ...]]:
    """How often each of `draw`'s arrays repeats along each axis."""
    return [(workload.batch, 1, workload.kv_heads, 1)] * 4 + [(1, 1, workload.kv_heads, 1)] * workload.bias


def laid_out(workload: Workload, arrays: Sequence[Any]) -> list[Any]:
    """The repeated samples, from JAX or PyTorch, as a call takes them."""
    if not (w := workload).page_size:
        return list(arrays)
    d_out, q, k, v = arrays
    if w.queries:
        q = q.reshape(-1, *q.shape[2:])[np.flatnonzero(np.arange(w.seq) < np.diff(w.query_starts())[:, None])]
    order = np.argsort(w.page_table().ravel())
    return [d_out, q, *(x.reshape(-1, w.page_size, *x.shape[2:])[order] for x in (k, v))]


def checked_part(workload: Workload, result: Any) -> Any:
    """Of a float32 `[batch, seq, heads, ...]`, from JAX or PyTorch. Every copy has its own draws of
    dropout, and their mean is close to the result with none. Of a paged call, it is the last two rows."""
    if workload.page_size:
        tokens = result.reshape(
            -1, workload.kv_heads, result.shape[-2] // workload.kv_heads, result.shape[-1]
        )
        return tokens[int(workload.query_starts()[-3:][0]) :, workload.kv_heads // 2]
    batch, seq, heads, dim = result.shape
    groups = result.reshape(batch, seq, workload.kv_heads, heads // workload.kv_heads, dim)
    return groups.mean((0, 2)) if workload.dropout else groups[batch // 2, :, workload.kv_heads // 2]


def exact_results(workload: Workload, samples: Sequence[np.ndarray]) -> list[np.ndarray]:
    """`checked_part` of each of `RESULTS`, from plain attention in float32, a few queries at a time."""
    import jax
    import jax.numpy as jnp

    w, row, ids = workload, workload.batch // 2, workload.segment_ids()
    keys, slopes = np.arange(w.kv_len), w.slopes().reshape(w.kv_heads, -1, 1)[w.kv_heads // 2]
    queries = positions = np.arange(w.seq)
    if w.page_size:
        row, counts = w.batch - 1, np.diff(w.query_starts())[-2:]
        queries = np.concatenate([*map(np.arange, counts)])
        positions = queries + np.repeat(w.key_lengths()[-2:] - counts, counts)

    def attention(q: jax.Array, k: jax.Array, v: jax.Array, *bias: jax.Array) -> jax.Array:
        def one_query(query: tuple[jax.Array, ...]) -> jax.Array:
            heads, position, *bias = query
            logits = jnp.dot(heads, k[:, 0].T, precision="highest") * w.head_dim**-0.5
            if w.soft_cap:
                logits = w.soft_cap * jnp.tanh(logits / w.soft_cap)
            logits += sum(bias) + (slopes * (keys - position) if w.alibi else 0)
            allowed = (keys <= position) | (not w.causal) | (keys < w.prefix_lengths()[row])
            allowed &= (position - keys < (w.window or w.seq + w.kv_len)) & (keys < w.key_lengths()[row])
            if ids is not None:
                allowed &= ids[row] == jnp.asarray(ids[row])[position]
            return jnp.dot(jax.nn.softmax(logits, where=allowed), v[:, 0], precision="highest")

        return jax.lax.map(
            jax.checkpoint(one_query), (q[queries] if w.page_size else q, positions, *bias), batch_size=256
        )

    def results(d_out: jax.Array, *primals: jax.Array) -> list[jax.Array]:
        if w.forward_only:
            return [attention(*primals)]
        out, pull_back = jax.vjp(attention, *primals)
        dq, dk, dv, *d_bias = pull_back(d_out)
        return [out, dq, dk, dv, *(w.batch * gradient for gradient in d_bias)]

    run = jax.jit(results, compiler_options={"xla_gpu_autotune_level": 0})
    return jax.device_get(run(*(sample[0] for sample in samples)))


def errors(found: Sequence[np.ndarray], exact: Sequence[np.ndarray]) -> dict[str, float]:
    triples = zip(RESULTS[: len(exact)], found, exact, strict=True)
    return {name: float(np.linalg.norm(x - y) / np.linalg.norm(y)) for name, x, y in triples}


def most_error(workload: Workload) -> float:
    noise = (workload.dropout / (1 - workload.dropout) / (workload.batch * workload.kv_heads)) ** 0.5
    multiplies_in_fp8 = workload.precision == "fp8" or "q" in workload.eight_bits
    return _MOST_ERROR["fp8" if multiplies_in_fp8 else workload.dtype] + 2 * noise
