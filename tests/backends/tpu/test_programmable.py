"""Biases, functions of pairs, dropout, block masks and max logits in the interpreted TPU kernels."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.experimental.pallas import tpu as pltpu

from splash_attn import BlockSizes
from splash_attn.masks.mask_mod import with_mask_mod
from splash_attn.masks.pattern import Band, Blocks, Pattern
from splash_attn.pair_functions.terms import TermKind
from splash_attn.pair_functions.tracing import Coordinates
from splash_attn.scoring.dropout import Dropout
from splash_attn.scoring.score_mod import score_function
from tests import helpers
from tests.backends.tpu.cases import random_pattern, run


def sizes(fused, *, block=256, tile=128, heads=2):
    return BlockSizes(
        *(block, block, tile, block, block, tile, block, block, fused),
        block_q_compute=tile,
        block_q_dkv_compute=tile,
        heads_per_step=heads,
        heads_per_step_bwd=heads,
    )


def coordinates(inputs):
    return Coordinates(*inputs.q.shape[:3], inputs.k.shape[2])


def scored(inputs, bias=None, score_mod=None, dropout=None, **scoring):
    """With every float term marked."""
    where = coordinates(inputs)
    if dropout:
        indices = where.indices()
        scoring["dropout"] = Dropout.of(dropout, jax.random.key(1), *indices)
    function = score_function(bias, score_mod, where, jnp.float32)
    inputs = inputs._replace(scoring=dataclasses.replace(inputs.scoring, function=function, **scoring))
    return inputs.marked([n for n, term in enumerate(inputs.scoring.terms) if term.values.dtype != jnp.int32])


def check(inputs, block_sizes, **options):
    helpers.assert_passes_accurate(inputs, *run(inputs, block_sizes, **options))


def score_mods(where):
    slopes, table = helpers.normal(1, where.heads) / 50, helpers.normal(2, (where.heads, 16))
    gates = jnp.cumsum(helpers.normal(3, (where.batch, max(where.q_len, where.kv_len))) / 9, axis=1)
    return {
        "alibi": lambda s, b, h, q, kv: s - slopes[h] * jnp.abs(kv - q),
        "buckets": lambda s, b, h, q, kv: s + table[h, (kv - q) // 3 % 16],
        "shared table": lambda s, b, h, q, kv: s * (1 + table[0, (kv - q) % 13] / 4),
        "temperature": lambda s, b, h, q, kv: s / (1 + slopes[h]),
        "decay": lambda s, b, h, q, kv: s + gates[b, q] - gates[b, kv],
        "cap": lambda s, b, h, q, kv: 3 * jnp.tanh(s / 3),
    }


MASK_MODS = {
    "global tokens": lambda b, h, q, kv: (jnp.abs(q - kv) < 70) | (kv < 5) | (q == 130),
    "dilated by head": lambda b, h, q, kv: (q - kv) % (h + 2) == 0,
    "neighbourhood": lambda b, h, q, kv: (abs(q // 20 - kv // 20) < 4 + b) & (abs(q % 20 - kv % 20) < 5),
}


def random_case(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    batch, (q_heads, kv_heads) = pick(1, 2), pick((4, 2), (2, 2), (3, 1))
    q_len, kv_len = pick(384, 300, 129, 2), pick(384, 300, 520)
    where = Coordinates(batch, q_heads, q_len, kv_len)
    band, parts = (
        Band(pick(None, -200), pick(None, 0, 130)),
        {pick("segments", "intervals", "dense", 0, 0, 0)},
    )
    pattern = random_pattern(parts, band, batch, q_heads, q_len, kv_len, seed)
    if mask_mod := pick(None, None, *MASK_MODS.values()):
        pattern = with_mask_mod(pattern, mask_mod, where)
    if shape := pick(None, None, None, (128, 128), (1, 64), (100, 3)):
        blocks = (pick(1, batch), pick(1, q_heads), -(-q_len // shape[0]), -(-kv_len // shape[1]))
        pattern = dataclasses.replace(pattern, blocks=Blocks(jnp.asarray(rng.random(blocks) < 0.6), shape))
    inputs = helpers.random_inputs(
        pattern,
        batch=batch,
        q_heads=q_heads,
        kv_heads=kv_heads,
        head_dim=pick(32, 64),
        dtype=pick(jnp.bfloat16, jnp.float32, jnp.float16),
        sinks=pick(False, True),
        seed=seed,
    )
    bias = helpers.normal(seed, [pick(1, n, n) for n in where[:4]], pick(jnp.float32, inputs.q.dtype))
    inputs = scored(
        inputs,
        pick(None, bias),
        pick(None, *score_mods(where).values()),
        pick(None, 0.3),
        soft_cap=pick(None, None, 4.0),
        returns_max_logit=pick(False, True),
    )
    return inputs, sizes(pick(True, False), block=256, tile=pick(128, 128, 256), heads=pick(1, 2, 4))


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=() if n == 3 else pytest.mark.slow) for n in range(7)]
)
def test_random_mixtures(seed):
    check(*random_case(seed))


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        pytest.param("alibi", {TermKind.SCALAR, TermKind.QUERY, TermKind.KEY}, marks=pytest.mark.slow),
        ("buckets", {TermKind.DISTANCE}),
        ("decay", {TermKind.QUERY, TermKind.KEY}),
    ],
)
def test_each_kind_of_term_and_its_gradient(name, kinds):
    """With unequal blocks, and tiles of several pieces."""
    inputs = helpers.random_inputs(Pattern(600, 700), q_heads=2, kv_heads=1, head_dim=16, dtype=jnp.float32)
    inputs = scored(inputs, score_mod=score_mods(coordinates(inputs))[name])
    assert {term.kind for term in inputs.scoring.terms} == kinds
    check(inputs, BlockSizes(384, 256, 256, 128, 384, 384, use_fused_bwd_kernel=True, block_q_compute=384))


# Half of the 16, in which any three axes broadcast in every combination.
BIAS_SHAPES = [x for x in itertools.product(*((1, n) for n in (2, 4, 200, 300))) if x.count(1) % 2]


@pytest.mark.parametrize(
    "shape",
    [pytest.param(x, marks=() if x == (1, 4, 200, 300) else pytest.mark.slow) for x in BIAS_SHAPES],
    ids=str,
)
def test_a_bias_in_each_broadcast_shape(shape):
    inputs = helpers.random_inputs(
        Pattern(200, 300, Band(high=0)), batch=2, q_heads=4, kv_heads=2, head_dim=16
    )
    check(scored(inputs, helpers.normal(0, shape, jnp.bfloat16)), sizes(shape[0] == 1, block=128))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_rows_that_an_additive_mask_covers(dtype):
    """A finite value leaves a row uniform weights, and -inf leaves it none."""
    bias = np.zeros((1, 1, 4, 200), np.float32)
    bias[0, 0, :3] = np.array([-1e9, np.finfo(np.float32).min, -np.inf])[:, None]
    inputs = scored(
        helpers.random_inputs(Pattern(4, 200), q_heads=1, head_dim=8, dtype=dtype), jnp.asarray(bias)
    )
    inputs = inputs._replace(q=jnp.zeros_like(inputs.q))
    outputs, cotangents, gradients = run(inputs, sizes(True), logsumexp=False)
    assert outputs.logsumexp[0, 0, 2] == -np.inf and not outputs.out[0, 0, 2].any()
    expected = np.asarray(cotangents.out, np.float32)[0, 0, [0, 1, 3]].sum(0) / 200
    found = np.asarray(gradients.v, np.float32)[0, 0]
    np.testing.assert_allclose(found, np.broadcast_to(expected, found.shape), 8 * float(jnp.finfo(dtype).eps))
    assert all(np.isfinite(np.asarray(x, np.float32)).all() for x in jax.tree.leaves(gradients))


@pytest.mark.parametrize("band", [Band(high=0), Band()], ids=["masked pairs", "padded queries"])
def test_nan_where_nothing_attends_reaches_nothing(band):
    scales = 1 + jnp.abs(helpers.normal(0, 200))

    def score_mod(s, b, h, q, kv):
        return s * jnp.sqrt(scales[kv] + (0 if band.is_open else q - kv)) / (9 * scales[q])

    inputs = helpers.random_inputs(Pattern(200, 128, band), q_heads=1, head_dim=16, dtype=jnp.float32)
    check(scored(inputs, score_mod=score_mod), sizes(True))


@pytest.mark.parametrize(
    ("fused", "bias_shape"), [(True, (1, 2)), pytest.param(False, (2, 1), marks=pytest.mark.slow)]
)
def test_no_race_and_no_stray_read_on_two_cores(fused, bias_shape):
    pattern = Pattern(130, 200, blocks=Blocks(jnp.asarray(helpers.normal(0, (1, 1, 3, 4)) < 1), (64, 64)))
    inputs = helpers.random_inputs(pattern, batch=2, head_dim=16)
    bias, table = helpers.normal(1, (*bias_shape, 130, 200)), score_mods(coordinates(inputs))["shared table"]
    inputs = scored(inputs, bias, table, 0.2 if fused else None, returns_max_logit=True)
    interpreter = pltpu.InterpretParams(
        detect_races=True, num_cores_or_threads=2, dma_execution_mode="on_wait"
    )
    check(inputs, sizes(fused, block=128 if fused else 256, heads=1), interpret=interpreter, chip="v4")
    assert not interpret_pallas_call.races.races_found
