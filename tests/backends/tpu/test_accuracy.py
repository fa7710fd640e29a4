"""The TPU kernels, interpreted, against the accuracy bar."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume
from hypothesis import strategies as st
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.experimental.pallas import tpu as pltpu

from splash_attn import BlockSizes
from splash_attn.backends.tpu import step_table
from splash_attn.masks.pattern import Band, Pattern
from tests import helpers
from tests.backends.tpu.cases import PARTS, block_sizes, for_seeded_examples, random_pattern, run

SCALE = 0.2


def check(inputs, sizes, *, scale=SCALE, soft_cap=None, **options):
    inputs = inputs._replace(scoring=dataclasses.replace(inputs.scoring, scale=scale, soft_cap=soft_cap))
    helpers.assert_passes_accurate(inputs, *run(inputs, sizes, **options))


@st.composite
def cases(draw):
    lengths = [520, 384, 197, 640, 64]
    batch = draw(st.integers(1, 2))
    q_len, kv_len = draw(st.sampled_from([*lengths, 1])), draw(st.sampled_from(lengths))
    q_heads, kv_heads = draw(st.sampled_from([(4, 2), (2, 2), (3, 1), (1, 1)]))
    band = Band(draw(st.sampled_from([None, -200, -3])), draw(st.sampled_from([0, None, 130, -64])))
    # A lone query with one key is outside the accuracy promise: see docs/limits.md.
    assume(q_len > 1 or band.high != 0)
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


@pytest.mark.parametrize("examples", [12, pytest.param(60, marks=pytest.mark.slow)])
def test_random_shapes_masks_and_sizes(examples):
    def holds(case):
        inputs, sizes, options = case
        check(inputs, sizes, **options)

    for_seeded_examples(examples, cases(), holds)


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


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_huge_logits_in_full_tiles(dtype):
    """Each row's weight is then all on one key, so out and dv are exact. dq and dk are rounding noise."""
    inputs = helpers.random_inputs(Pattern(128, 256), batch=4, q_heads=1, dtype=dtype, scale=0.13, sinks=True)
    inputs = inputs._replace(q=inputs.q * jnp.asarray([1e6, 1e9, 1e12, 1e30], dtype)[:, None, None, None])
    outputs, cotangents, gradients = run(inputs, None, logsumexp=False, jit=lambda f, *x: jax.jit(f)(*x))
    q, k, v, d_out = (np.asarray(x, np.float64) for x in (*inputs[:3], cotangents.out))
    weights = np.eye(256)[(q @ k.mT).argmax(-1)]
    np.testing.assert_array_equal(np.float64(outputs.out), weights @ v)
    np.testing.assert_allclose(np.float64(gradients.v), weights.mT @ d_out, jnp.finfo(dtype).eps.item(), 1e-6)
    assert np.isfinite(np.float64(gradients.q)).all() and np.isfinite(np.float64(gradients.k)).all()


def test_float32_does_not_rest_on_the_chips_log(monkeypatch):
    log = jnp.log
    monkeypatch.setattr(jnp, "log", lambda x: log(x) * (1 + 4030 * 2.0**-23))
    inputs = helpers.random_inputs(Pattern(128, 200), q_heads=1, dtype=jnp.float32)
    results = run(inputs, None)
    monkeypatch.undo()
    helpers.assert_passes_accurate(inputs, *results)


@pytest.mark.parametrize(
    ("batch", "fused", "most_entries"),
    [
        (3, True, 1000),
        pytest.param(1, False, 1000, marks=pytest.mark.slow),
        pytest.param(1, False, 8, marks=pytest.mark.slow),
    ],
)
def test_two_cores_walk_half_of_the_table_each(monkeypatch, batch, fused, most_entries):
    monkeypatch.setattr(step_table, "MAX_ENTRIES", most_entries)
    length = 200 if fused else 380
    inputs = helpers.random_inputs(
        random_pattern({"segments"}, Band(high=0), batch, 1, length, length),
        batch=batch,
        q_heads=1,
        head_dim=16,
    )
    interpreter = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2)
    check(inputs, BlockSizes(*[128] * 8, fused), interpret=interpreter, chip="v4")
    assert not interpret_pallas_call.races.races_found
