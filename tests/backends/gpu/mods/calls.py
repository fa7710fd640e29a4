"""Small calls with a bias, functions, dropout or a block mask: some chosen by hand, more at random."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.masks.mask_mod import with_mask_mod
from splash_attn.masks.pattern import Band, Blocks, Lengths, Pattern
from splash_attn.pair_functions.tracing import Coordinates
from splash_attn.scoring.dropout import Dropout
from splash_attn.scoring.score_mod import score_function
from splash_attn.support.rounding import tile_count
from tests import helpers
from tests.backends.gpu.cases import CAUSAL, Case, band, documents, sizes

LOWEST = float(np.finfo(np.float32).min)


@dataclasses.dataclass
class Call(Case):
    """`bias`, `score_mod` and `mask_mod` are each made from the call's `Coordinates`."""

    bias: Callable | None = None
    score_mod: Callable | None = None
    mask_mod: Callable | None = None
    block_shape: tuple[int, int] | None = None
    blocks_by_head: bool = True
    dropout_rate: float = 0.0
    max_logits: bool = False
    learned: bool = True

    def inputs(self):
        inputs = super().inputs()
        pattern = inputs.pattern
        where = Coordinates(*inputs.q.shape[:3], pattern.kv_len)

        @jax.jit
        def program():
            bias, score_mod, mask_mod = (
                make and make(where) for make in (self.bias, self.score_mod, self.mask_mod)
            )
            indices = where.indices()
            return (
                with_mask_mod(pattern, mask_mod, where) if mask_mod else pattern,
                score_function(bias, score_mod, where, jnp.float32),
                Dropout.of(self.dropout_rate, jax.random.key(1), *indices) if self.dropout_rate else None,
            )

        pattern, function, dropout = program()
        if self.block_shape:
            counts = map(tile_count, where[2:4], self.block_shape)
            shape = (where.batch, where.heads if self.blocks_by_head else 1, *counts)
            allowed = jnp.asarray(np.random.default_rng(0).random(shape) < 0.5)
            pattern = dataclasses.replace(pattern, blocks=Blocks(allowed, self.block_shape))
        scoring = dataclasses.replace(
            inputs.scoring, function=function, dropout=dropout, returns_max_logit=self.max_logits
        )
        floats = [
            n for n, term in enumerate(scoring.terms) if jnp.issubdtype(term.values.dtype, jnp.floating)
        ]
        return inputs._replace(pattern=pattern, scoring=scoring).marked(floats if self.learned else [])


def bias(axes, dtype=jnp.float32):
    """`axes` names those that it does not broadcast along, of "bhqk"."""

    def make(where):
        return helpers.normal(
            7, [size if name in axes else 1 for name, size in zip("bhqk", where, strict=False)], dtype
        )

    return make


def additive_mask(fill):
    """Left padding: the first rows see only `fill`, and the others see it at the first keys."""

    def make(where):
        is_padding = (np.arange(where.q_len) < 9)[:, None] | (np.arange(where.kv_len) < 140)
        return jnp.where(is_padding, np.float32(fill), bias("qk")(where))

    return make


def alibi(where):
    slopes = 2.0 ** -jnp.linspace(3, 8, where.batch * where.heads).reshape(where[:2])
    return lambda score, b, h, q, kv: score - slopes[b, h] * abs(kv - q)


def far_keys_first(where):
    """Steep enough to raise the row max at every tile, whichever way a kernel goes through the keys."""
    return lambda score, b, h, q, kv: score + 0.5 * abs(kv - q)


def buckets(where):
    table = helpers.normal(8, (where.heads, 40))

    def score_mod(score, b, h, q, kv):
        far = (3 * jnp.log1p(abs(kv - q).astype(jnp.float32))).astype(jnp.int32)
        return score + table[h, jnp.minimum(far, 19) + 20 * (kv > q)]

    return score_mod


def temperature(where):
    temperatures = jnp.linspace(0.3, 2, where.batch * where.heads).reshape(where[:2])
    return lambda score, b, h, q, kv: score / temperatures[b, h]


def decay(where):
    gates = jnp.cumsum(-abs(helpers.normal(9, (*where[:2], max(where[2:4])))) / 30, -1)
    return lambda score, b, h, q, kv: score + gates[b, h, q] - gates[b, h, kv]


def soft_cap(where):
    return lambda score, b, h, q, kv: 9 * jnp.tanh(score / 3)


def undefined_when_masked(where):
    """For causal calls. It and all its slopes are NaN at later keys, and at queries past the end."""
    gains = 1 + abs(helpers.normal(10, where.q_len))
    return lambda score, b, h, q, kv: (
        score * jnp.sqrt((q - kv + 1) / gains[q]) / 20 + jnp.log1p(jnp.exp(score))
    )


def every_operation(where):
    """Those of `OPERATIONS`, each on something that a kernel has to compute for itself."""
    rows, columns = (jnp.arange(length) % 11 - 5 for length in where[2:4])

    def score_mod(score, b, h, q, kv):
        product, square = rows[q] * columns[kv] - h, score * score + 1
        ints = (
            jax.lax.div(product, 4)
            + jax.lax.rem(q + kv, 3)
            + jnp.clip(-product, -1, 1)
            + (~product & 1 | 2 ^ b)
        )
        floats = jnp.log(square) - jnp.sqrt(square) + jax.lax.rsqrt(square) + jnp.tanh(jnp.exp(-abs(score)))
        chosen = ((product == 0) ^ (q < 2 * kv)) | ~(product != 3) & (q <= kv + b)
        return jnp.where(chosen, jnp.clip(score, -50, 50) / square, floats + jnp.log1p(square / 9)) + ints / 8

    return score_mod


def dilated(where):
    return lambda b, h, q, kv: (q - kv) % 3 == 0


def neighbourhood(where):
    return lambda b, h, q, kv: (abs(q // 20 - kv // 20) <= 2) & (abs(q % 20 - kv % 20) <= 3)


def window_and_global(where):
    return lambda b, h, q, kv: (abs(q - kv) < 40 + 9 * h) | (kv < 4 + b) | (q < 3)


def padded(q_len, kv_len):
    lengths = (jnp.array([[length - 7], [length // 2]], jnp.int32) for length in (q_len, kv_len))
    return lambda lengths=tuple(lengths): Pattern(q_len, kv_len, lengths=Lengths(*lengths))


TWO_ROWS = {"batch": 2, "q_heads": 4, "kv_heads": 2}
MANY_HEADS = {"batch": 4, "q_heads": 8, "kv_heads": 4}
"""For a gradient with one value a head: the worst of only a few errors is too noisy to compare."""
DECODE = {"batch": 2, "q_heads": 8, "kv_heads": 2, "sinks": True}
CALLS = {
    "shared-bias": Call(band(200, 330), TWO_ROWS, bias=bias("hqk", jnp.bfloat16)),
    "whole-bias": Call(band(197, band=CAUSAL), {**TWO_ROWS, "head_dim": 128}, bias=bias("bhqk")),
    "whole-16-bit-bias": Call(band(130, 200), TWO_ROWS, bias=bias("bhqk", jnp.bfloat16)),
    "one-bias": Call(band(130, 260), {**TWO_ROWS, "dtype": jnp.float16}, bias=bias("qk", jnp.float16)),
    "fixed-bias": Call(band(256), {"head_dim": 128}, bias=bias("hqk", jnp.bfloat16), learned=False),
    "key-bias": Call(band(150, 300), TWO_ROWS, bias=bias("bk"), max_logits=True),
    "query-bias": Call(band(150, 300), {**TWO_ROWS, "sinks": True}, bias=bias("hq"), soft_cap=3.0),
    "alibi": Call(band(300, band=CAUSAL), {**MANY_HEADS, "head_dim": 128}, score_mod=alibi),
    "buckets": Call(band(333, 270), TWO_ROWS, score_mod=buckets),
    "temperature": Call(band(200), MANY_HEADS, score_mod=temperature, max_logits=True),
    "decay": Call(lambda: documents(333), TWO_ROWS, score_mod=decay),
    "soft-cap": Call(band(260, band=CAUSAL), {"head_dim": 128}, score_mod=soft_cap),
    "undefined-when-masked": Call(band(197, band=CAUSAL), score_mod=undefined_when_masked),
    "every-operation": Call(band(130, 200), TWO_ROWS, score_mod=every_operation),
    "minus-infinity": Call(band(130, 300), bias=additive_mask(-np.inf), max_logits=True),
    "dropout": Call(band(200, 330), {**TWO_ROWS, "sinks": True}, dropout_rate=0.3),
    "capped-dropout": Call(band(260, band=CAUSAL), {"head_dim": 128}, soft_cap=3.0, dropout_rate=0.1),
    "max-logits": Call(band(384, 300, Band(high=-200)), {"sinks": True}, scale=-0.2, max_logits=True),
    "dilated": Call(band(300, band=CAUSAL), mask_mod=dilated),
    "neighbourhood": Call(band(400), mask_mod=neighbourhood),
    "window-and-global": Call(band(520), TWO_ROWS, mask_mod=window_and_global),
    "aligned-blocks": Call(band(600, band=CAUSAL), TWO_ROWS, block_shape=(128, 128)),
    "half-blocks": Call(band(400), TWO_ROWS, sizes((128, 128), (64, 128), (128, 128)), block_shape=(64, 64)),
    "small-blocks": Call(band(150, 300), TWO_ROWS, block_shape=(5, 3), blocks_by_head=False),
    "everything": Call(
        padded(150, 270),
        {**TWO_ROWS, "head_dim": 40, "sinks": True},
        soft_cap=4.0,
        bias=bias("hqk", jnp.bfloat16),
        score_mod=buckets,
        mask_mod=dilated,
        dropout_rate=0.2,
        max_logits=True,
    ),
    "wide-heads": Call(band(200), {"head_dim": 256}, bias=bias("qk"), score_mod=buckets, dropout_rate=0.1),
    "widest-heads": Call(band(140), {"head_dim": 320}, bias=bias("hk"), score_mod=buckets),
    "float32": Call(
        band(150, 200), {"dtype": jnp.float32}, bias=bias("hqk"), score_mod=buckets, dropout_rate=0.1
    ),
    "decode-bias": Call(band(1, 2100), DECODE, bias=bias("hk"), dropout_rate=0.2, max_logits=True),
    "decode-buckets": Call(
        band(3, 1100, Band(high=1097)), DECODE, score_mod=buckets, block_shape=(8, 48), blocks_by_head=False
    ),
    "decode-alibi": Call(band(2, 1500), DECODE, score_mod=alibi, mask_mod=dilated, learned=False),
    "few-gates": Call(band(2100, 400), {"q_heads": 2, "kv_heads": 1}, score_mod=decay),
    "far-keys-first": Call(padded(500, 600), {"batch": 2}, score_mod=far_keys_first, learned=False),
    "windowed-alibi": Call(
        band(900, band=Band(-500, 70)),
        {"head_dim": 128},
        sizes((192, 80), (64, 128), (128, 64)),
        score_mod=alibi,
        learned=False,
    ),
}
LARGE_CALLS = {
    "many-shared-biases": Call(
        band(520, band=CAUSAL), {"batch": 16, "q_heads": 8}, bias=bias("hqk"), score_mod=buckets
    ),
    "many-tables": Call(
        band(1100, band=CAUSAL), {**TWO_ROWS, "q_heads": 16}, bias=bias("hk"), score_mod=buckets
    ),
    "many-gates": Call(
        band(1100), {**TWO_ROWS, "q_heads": 16}, bias=bias("bqk"), score_mod=decay, dropout_rate=0.1
    ),
}
"""More items than multiprocessors, and many additions to each value of a term's gradient."""


def random_call(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    q_len, kv_len = pick(3, 64, 77, 200, 256, 300), pick(50, 128, 197, 256, 390)
    shape = {
        "batch": 2,
        "q_heads": 6,
        "kv_heads": pick(1, 3, 6),
        "head_dim": pick(32, 64, 72, 128, 192),
        "dtype": pick(jnp.bfloat16, jnp.bfloat16, jnp.float16),
        "sinks": pick(False, True),
    }
    axes = pick("k", "bk", "hq", "bhk", "qk", "bqk", "hqk", "bhqk")
    score_mod = pick(None, alibi, buckets, temperature, decay, soft_cap)
    return Call(
        pick(
            band(q_len, kv_len),
            band(q_len, kv_len, CAUSAL),
            band(q_len, kv_len, Band(-90, 20)),
            padded(q_len + 7, kv_len),
        ),
        shape,
        soft_cap=pick(None, None, 5.0),
        bias=pick(None, bias(axes, pick(jnp.float32, shape["dtype"]))),
        score_mod=score_mod,
        mask_mod=pick(None, None, dilated, neighbourhood, window_and_global),
        block_shape=pick(None, None, (64, 64), (128, 32), (1, 16)),
        dropout_rate=pick(0.0, 0.25),
        max_logits=pick(False, True),
        learned=score_mod not in (alibi, temperature) and pick(False, True, True),
    )
