"""The TPU kernels, interpreted, against the accuracy bar."""

import dataclasses

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.experimental.pallas import tpu as pltpu

from splash_attn import BlockSizes, ChunkedCausalMask, NumpyMask, QKVLayout, SegmentIds
from splash_attn.backends import tpu
from splash_attn.backends.tpu import step_table
from splash_attn.core.backend import Problem, Settings
from splash_attn.masks import to_pattern
from splash_attn.masks.pattern import Band, KeyIntervals, Pattern
from tests import helpers

SCALE = 0.2
PARTS = ("intervals", "segments", "dense", "dense by head", "chunks", "fixed array")


def run(inputs, sizes, *, interpret=True, logsumexp=True):
    resolved = tpu.resolve_block_sizes(sizes, None, Problem.of(inputs), "v6e")
    settings = Settings(resolved, "v6e", interpret)
    cotangents = helpers.random_cotangents(inputs, logsumexp=logsumexp)

    @jax.jit
    def both(inputs, cotangents):
        outputs = tpu.forward(inputs, settings)
        return outputs, tpu.backward(inputs, outputs, cotangents, settings)

    outputs, gradients = both(inputs, cotangents)
    return outputs, cotangents, gradients


def check(inputs, sizes, *, scale=SCALE, soft_cap=None, **options):
    inputs = inputs._replace(scoring=dataclasses.replace(inputs.scoring, scale=scale, soft_cap=soft_cap))
    helpers.assert_passes_accurate(inputs, *run(inputs, sizes, **options))


def random_pattern(parts, band, batch, heads, q_len, kv_len, seed=0):
    rng, fields = np.random.default_rng(seed), {}
    if "intervals" in parts:
        start = np.sort(rng.integers(0, kv_len, (batch, 1, q_len), np.int32)) // 2
        stop = start + rng.integers(0, kv_len + 1, (batch, 1, 1), np.int32)
        fields["intervals"] = KeyIntervals(jnp.asarray(start), jnp.asarray(stop))
    if "segments" in parts:
        names = np.array([7, -2, 7, 40], np.int32)
        ids = (names[np.sort(rng.integers(0, 4, (batch, 1, length)))] for length in (q_len, kv_len))
        fields["segments"] = SegmentIds(*map(jnp.asarray, ids))
    if "dense" in parts or "dense by head" in parts:
        shape = (batch, heads if "dense by head" in parts else 1, q_len, kv_len)
        fields["dense"] = jnp.asarray(patchy(rng, shape))
    if "chunks" in parts:
        fields["fixed"] = to_pattern(ChunkedCausalMask((q_len, kv_len), 200)).fixed
    elif "fixed array" in parts:
        fields["fixed"] = to_pattern(NumpyMask(patchy(rng, (q_len, kv_len)))).fixed
    return Pattern(q_len, kv_len, band, **fields)


def patchy(rng, shape):
    """Tiles of 128 that are empty, random or full."""
    density = rng.choice([0, 0.5, 1], (*shape[:-2], -(-shape[-2] // 128), -(-shape[-1] // 128)))
    return rng.random(shape) < density.repeat(128, -2).repeat(128, -1)[..., : shape[-2], : shape[-1]]


@st.composite
def block_sizes(draw):
    def block_and_tile():
        tile = draw(st.sampled_from([128, 256]))
        return tile * draw(st.integers(1, 3)), tile

    (q, q_tile), (kv, kv_tile), (q_dkv, q_dkv_tile), (kv_dkv, kv_dkv_tile) = (
        block_and_tile() for _ in range(4)
    )
    return BlockSizes(
        *(q, kv, kv_tile, q_dkv, kv_dkv, kv_dkv_tile, block_and_tile()[0], block_and_tile()[0]),
        draw(st.booleans()),
        *(draw(st.sampled_from(QKVLayout)) for _ in "qkv"),
        block_q_compute=q_tile,
        block_q_dkv_compute=q_dkv_tile,
        heads_per_step=draw(st.integers(1, 4)),
        heads_per_step_bwd=draw(st.integers(1, 4)),
    )


@st.composite
def cases(draw):
    lengths = [520, 384, 197, 640, 64]
    batch = draw(st.integers(1, 2))
    q_len, kv_len = draw(st.sampled_from([*lengths, 1])), draw(st.sampled_from(lengths))
    q_heads, kv_heads = draw(st.sampled_from([(4, 2), (2, 2), (3, 1), (1, 1)]))
    band = Band(draw(st.sampled_from([None, -200, -3])), draw(st.sampled_from([0, None, 130, -64])))
    parts = draw(st.sets(st.sampled_from(PARTS), max_size=2))
    seed = draw(st.integers(0, 1000))
    head_dim, head_dim_v = draw(st.sampled_from([(64, 64), (128, 128), (40, 72), (192, 128), (20, 256)]))
    inputs = helpers.random_inputs(
        random_pattern(parts, band, batch, q_heads, q_len, kv_len, seed),
        batch=batch,
        q_heads=q_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        head_dim_v=head_dim_v,
        dtype=draw(st.sampled_from([jnp.bfloat16, jnp.float32, jnp.float16])),
        sinks=draw(st.booleans()),
        seed=seed,
    )
    options = {
        "scale": head_dim**-0.5 * draw(st.sampled_from([1, -1])),
        "soft_cap": draw(st.sampled_from([None, 3.0])),
        "logsumexp": draw(st.booleans()),
    }
    return inputs, draw(block_sizes()), options


@pytest.mark.parametrize("examples", [12, pytest.param(150, marks=pytest.mark.slow)])
def test_random_shapes_masks_and_sizes(examples):
    @hypothesis.seed(examples)
    @hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases())
    def holds(case):
        inputs, sizes, options = case
        check(inputs, sizes, **options)

    holds()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_a_single_key(dtype):
    """Plain attention is exact here, so the bar says nothing. dq should be 0, and is the difference of two
    float32 sums of the same terms: each is off by about one rounding of the terms' total size."""
    inputs = helpers.random_inputs(Pattern(200, 1), q_heads=1, head_dim=128, dtype=dtype)
    outputs, cotangents, gradients = run(inputs, None, logsumexp=False)
    k, v, d_out, dq = (np.asarray(x, np.float64) for x in (inputs.k, inputs.v, cotangents.out, gradients.q))
    np.testing.assert_array_equal(outputs.out, jnp.broadcast_to(inputs.v, outputs.out.shape))
    rounding = np.finfo(np.float32).eps * np.abs(d_out * v).sum(-1, keepdims=True)
    assert (np.abs(dq) <= 2 * rounding * np.abs(k) * SCALE).all()


@pytest.mark.parametrize("band", [Band(high=127), Band(low=128)])
def test_one_query_whose_keys_are_whole_tiles(band):
    """The kernel then has no mask code, so the query tile's padding must not widen its keys."""
    check(
        helpers.random_inputs(Pattern(1, 384, band), q_heads=1),
        BlockSizes(128, 384, 128, 128, 384, 128, 128, 384),
    )


def test_default_sizes_with_several_pieces_in_a_tile():
    check(helpers.random_inputs(Pattern(1024, 1024), q_heads=2, kv_heads=1), None)


@pytest.mark.parametrize("fused", [True, False])
def test_a_table_too_long_for_smem_lists_runs_of_blocks(monkeypatch, fused):
    monkeypatch.setattr(step_table, "MAX_ENTRIES", 20)
    pattern = random_pattern({"segments"}, Band(high=0), 2, 2, 640, 640)
    inputs = helpers.random_inputs(pattern, batch=2, q_heads=2, kv_heads=1)
    check(inputs, BlockSizes(*[128] * 8, fused, heads_per_step=1, heads_per_step_bwd=1))


@pytest.mark.parametrize(
    ("fused", "parts"), [(True, {"segments", "dense"}), (True, set()), (False, {"intervals"})]
)
def test_no_race_and_no_stray_read(fused, parts):
    interpreter = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2)
    pattern = random_pattern(parts, Band(-200, 0), 1, 2, 300, 300)
    inputs = helpers.random_inputs(pattern, q_heads=2)
    sizes = BlockSizes(
        *(256, 256, 128, 128, 256, 128, 128, 256, fused),
        block_q_compute=128,
        heads_per_step=1,
        heads_per_step_bwd=1,
    )
    check(inputs, sizes, interpret=interpreter)
    assert not interpret_pallas_call.races.races_found
