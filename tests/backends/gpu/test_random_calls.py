"""Seeded random calls on a GPU, against plain attention in NumPy: `make test-gpu`.

The reference is not JAX's, because compiling it for each shape would double the time.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splash_attn
from splash_attn.core.backend import Kernel, Problem
from tests.backends.gpu.cases import kernels_of

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*meant for a TPU")]
MOST_ERROR = {"bfloat16": 6e-3, "float16": 8e-4, "float32": 2e-6}
"""Relative, in the 2-norm. Rounding the result alone gives 2e-3, 2e-4 and 3e-8."""


def draw_problem(rng, chip):
    dtype = rng.choice(list(MOST_ERROR), p=[0.65, 0.2, 0.15])
    widest = 128 if dtype == "float32" else rng.choice([128, 256, 512], p=[0.65, 0.25, 0.1])
    if chip != "h100":
        dtype, widest = dtype.replace("float32", "bfloat16"), min(widest, 256)
    head_dim, head_dim_v = 8 * rng.integers(1, widest // 8 + 1, 2) - rng.choice([0, 3], 2, p=[0.95, 0.05])
    head_dim_v = head_dim if rng.random() < 0.7 else head_dim_v
    q_len = rng.integers(1, rng.choice([9, 300, 1100], p=[0.15, 0.35, 0.5]))
    kv_len = q_len if rng.random() < 0.5 and q_len > 8 else rng.integers(1, rng.choice([130, 1500]))
    kv_heads, group = rng.integers(1, 4), rng.choice([1, 1, 2, 3, 4, 7])
    batch = rng.integers(1, 4)
    if rng.random() < 0.3 and q_len > 300 and head_dim > 56:  # Enough for the fused kernel to cast dq itself.
        batch = min(2**22 // (q_len * kv_heads * group * head_dim) + 1, 64)
    shape = map(int, (batch, q_len, kv_len, kv_heads * group, kv_heads, head_dim, head_dim_v))
    return Problem(*shape, str(dtype), int(kv_len))


def draw_options(rng, p):
    """The call's options, and the pairs that they allow."""
    query, key = np.arange(p.q_len)[:, None], np.arange(p.kv_len)
    options, allowed = {}, np.ones((p.batch, 1, p.q_len, p.kv_len), bool)
    if rng.random() < 0.45:
        options["is_causal"] = True
        allowed = allowed & (key <= query)
    if rng.random() < 0.25:
        left, right = options["local_window_size"] = tuple(map(int, rng.integers(0, 300, 2)))
        allowed = allowed & (key >= query - left) & (key <= query + right)
    for name, index in {"query_seq_lengths": query, "key_value_seq_lengths": key}.items():
        if rng.random() < 0.25:
            options[name] = rng.integers(0, index.size + 1, p.batch, np.int32)
            allowed = allowed & (index < options[name][:, None, None, None])
    if p.q_len == p.kv_len and rng.random() < 0.25:
        ids = options["segment_ids"] = np.sort(rng.integers(0, 5, (p.batch, p.q_len), np.int32))
        allowed = allowed & (ids[:, None, :, None] == ids[:, None, None])
    if rng.random() < 0.12:
        density = rng.choice([0, 0.5, 1], (1, rng.choice([1, p.q_heads]), 16, 16))[
            ..., query // 100, key // 100
        ]
        options["mask"] = rng.random(density.shape) < density
        allowed = allowed & options["mask"]
    if rng.random() < 0.15:
        options["logits_soft_cap"] = float(rng.choice([2, 30]))
    if rng.random() < 0.2:
        options["sinks"] = rng.standard_normal(p.q_heads, np.float32)
    return options, allowed


def draw_sizes(rng, problem, chip, may_pack_heads):
    kernels = kernels_of(chip)
    fused, fields = bool(rng.random() < 0.5), {"block_q": 64, "block_kv": 64}
    for kernel in [Kernel.FORWARD, *([Kernel.FUSED] if fused else [Kernel.DKV, Kernel.DQ])]:
        space = kernels.search_space(kernel, problem, chip)
        for _ in range(100):
            drawn = {
                name: int(rng.choice(x)) for name, x in space.items() if may_pack_heads or "heads" not in name
            }
            if kernels.why_invalid(kernel, splash_attn.BlockSizes(**fields | drawn), problem, chip) is None:
                fields |= drawn
                break
        else:
            return None
    return splash_attn.BlockSizes(**fields, use_fused_bwd_kernel=fused)


def plain_attention(q, k, v, d_out, allowed, cap, sinks):
    """The output, dq, dk and dv, in float64, for one batch row."""
    group, scale = q.shape[1] // k.shape[1], q.shape[-1] ** -0.5
    q, k, v, d_out = (x.astype(np.float64).swapaxes(0, 1) for x in (q, k, v, d_out))
    k, v = k.repeat(group, 0), v.repeat(group, 0)
    logits = scale * q @ k.mT
    logits = cap * np.tanh(logits / cap) if cap else logits
    weights = np.exp(logits) * allowed
    weights /= np.maximum(
        weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None]), 1e-99
    )
    out = weights @ v
    ds = scale * weights * (d_out @ v.mT - (out * d_out).sum(-1, keepdims=True))
    ds *= 1 - (logits / cap) ** 2 if cap else 1
    dk, dv = (x.reshape(-1, group, *x.shape[1:]).sum(1) for x in (ds.mT @ q, weights.mT @ d_out))
    return [x.swapaxes(0, 1) for x in (out, ds @ k, dk, dv)]


def draw_call(seed, chip):
    rng = np.random.default_rng([seed, *chip.encode()])
    p = draw_problem(rng, chip)
    options, allowed = draw_options(rng, p)
    options["implementation"] = "hopper" if chip == "h100" else "ampere"
    if rng.random() < 0.5:
        options["block_sizes"] = draw_sizes(rng, p, chip, may_pack_heads="mask" not in options)
    queries, keys = (p.batch, p.q_len, p.q_heads), (p.batch, p.kv_len, p.kv_heads)
    shapes = (*queries, p.head_dim), (*keys, p.head_dim), (*keys, p.head_dim_v), (*queries, p.head_dim_v)
    arrays = [rng.standard_normal(shape, np.float32).astype(jnp.dtype(p.dtype)) for shape in shapes]
    traced = {name: value for name, value in options.items() if isinstance(value, np.ndarray)}

    def step(q, k, v, d_out, traced):
        def attend(*qkv):
            return splash_attn.dot_product_attention(*qkv, **options | traced)

        out, pull_back = jax.vjp(attend, q, k, v)
        return out, *pull_back(d_out)

    poisoned = [array.copy() for array in arrays]
    for array, side in zip(poisoned, ("query", "key_value", "key_value", "query"), strict=True):
        for row, length in enumerate(options.get(f"{side}_seq_lengths", ())):
            array[row, length:] = np.nan
    return jax.jit(step), (*poisoned, traced), arrays, options, allowed


@pytest.mark.parametrize("seed", range(100))
@pytest.mark.parametrize("chip", ["h100", "a100", "l4"])
def test_matches_plain_attention(seed, chip):
    step, arguments, arrays, options, allowed = draw_call(seed, chip)
    found = jax.device_get(step(*arguments))
    scoring = options.get("logits_soft_cap"), options.get("sinks")
    exact = zip(*(plain_attention(*row, *scoring) for row in zip(*arrays, allowed, strict=True)), strict=True)
    seen_keys = max(allowed.any((0, 1, 2)).sum(), 1)
    for name, actual, expected in zip(("out", "dq", "dk", "dv"), found, map(np.stack, exact), strict=True):
        most, error = MOST_ERROR[actual.dtype.name], actual.astype(np.float64) - expected
        # With one key dq and dk are 0, but the terms that cancel are about as large as the output's.
        terms = np.sqrt(expected.size * max(found[0].size / expected.size, 1)) / np.sqrt(seen_keys)
        assert np.linalg.norm(error) <= most * max(np.linalg.norm(expected), terms), (name, options)
        assert abs(error).max() <= 4 * most * max(
            abs(expected).max(), 4 * terms / np.sqrt(expected.size), 1
        ), name
