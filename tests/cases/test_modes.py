"""Where JAX's transformations meet its strict, 64-bit and debugging modes, and its export."""

import contextlib
import functools
import gc
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import splash_attn
from splash_attn import BlockMask, KeyIntervals
from splash_attn.dispatch.primitives import CACHED_CALLS
from splash_attn.masks.frozen import Bitmap
from tests import helpers
from tests.api import support
from tests.sharding.meshes import INTERPRETED, make_mesh, operands

LENGTH = 16


def strictly():
    stack = contextlib.ExitStack()
    stack.enter_context(jax.numpy_dtype_promotion("strict"))
    stack.enter_context(jax.numpy_rank_promotion("raise"))
    return stack


MODES = {
    "strict": strictly,
    "x64": functools.partial(jax.enable_x64, True),
    "debug_nans": functools.partial(jax.debug_nans, True),
    "debug_infs": functools.partial(jax.debug_infs, True),
}


def gradient(function):
    return lambda q, k, v: jax.grad(lambda q: jnp.sin(function(q, k, v)).sum())(q)


def scanned(function):
    return lambda q, k, v: jax.lax.scan(lambda q, _: (function(q, k, v), None), q, length=2)[0]


def mapped(function):
    return lambda q, k, v: jax.vmap(function, (0, None, None))(jnp.stack([q, -q]), k, v).sum(0)


def sharded(function):
    def call(*arrays):
        mesh = make_mesh(model=2)
        spec = jax.P(None, None, "model")
        return jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec)(*arrays)

    return call


TRANSFORMATIONS = {
    "jit": jax.jit,
    "grad": gradient,
    "vmap": mapped,
    "scan": scanned,
    "checkpoint": jax.checkpoint,
    "shard_map": sharded,
}


def attention(q, k, v, *, programmable, **how):
    """The first three queries see no key."""
    how |= {"mask": splash_attn.CausalMask((LENGTH, LENGTH), offset=-3)}
    if programmable:
        slopes = jnp.full(q.shape[2], 0.25, jnp.float32)
        how |= {
            "score_mod": lambda s, b, h, q, kv: s + slopes[h] * (kv - q).astype(jnp.float32),
            "mask_mod": lambda b, h, q, kv: (q + kv) % 3 != 0,
            "key_value_seq_lengths": np.array([12, LENGTH]),
            "dropout_rate": 0.25,
            "dropout_rng": jax.random.key(0),
        }
    return splash_attn.dot_product_attention(q, k, v, **how)


def check(order, modes, **how):
    """The modes change no result."""

    def run():
        function = functools.partial(attention, **how)
        for name in order:
            function = TRANSFORMATIONS[name](function)
        return np.float32(function(*map(jnp.asarray, operands(LENGTH, q_heads=2, dim=8, dtype=jnp.bfloat16))))

    with contextlib.ExitStack() as stack:
        for mode in modes:
            stack.enter_context(MODES[mode]())
        found = run()
    assert np.abs(found).max() > 0
    np.testing.assert_array_equal(found, run())


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 12))]
)
def test_transformations_cross_modes(seed):
    rng = np.random.default_rng(seed)
    order = rng.permutation(list(TRANSFORMATIONS))[: rng.integers(3, 7)].tolist()
    modes = rng.permutation(list(MODES))[: rng.integers(2, 5)].tolist()
    how = INTERPRETED if seed % 4 == 3 else {}
    # Outside `jit`, `shard_map` compiles each operation by itself.
    check([*order, "jit"] if order[-1] == "shard_map" else order, modes, programmable=seed % 2 == 0, **how)


@pytest.mark.parametrize("inner", ["jit", "checkpoint", "shard_map"])
def test_strict_promotion_in_a_gradient(inner):
    function = gradient(TRANSFORMATIONS[inner](functools.partial(attention, programmable=False)))
    with strictly():
        assert (
            jax.jit(function).lower(*operands(LENGTH, q_heads=2, dtype=jnp.bfloat16)).out_info.dtype
            == jnp.bfloat16
        )


@pytest.mark.parametrize("inner", ["jit", "checkpoint"])
def test_an_empty_row_raises_no_alarm_as_a_residual(inner):
    check([inner, "grad"], ["debug_nans", "debug_infs"], programmable=False)


@pytest.mark.parametrize(
    "wrap", [jax.jit, lambda function: function, lambda function: gradient(jax.jit(function))]
)
def test_debug_nans_reports_a_real_nan(wrap):
    q = jnp.full((1, 4, 1, 8), 1e30)
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        wrap(splash_attn.dot_product_attention)(q, q, q)


@pytest.mark.parametrize("in_shard_map", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("strategy", ["ring", pytest.param("all_gather", marks=pytest.mark.slow)])
def test_context_parallelism_under_vmap_over_a_mesh_axis(strategy, in_shard_map):
    arrays = [np.stack([x, -x]) for x in operands(LENGTH, batch=1, q_heads=2)]
    attend = functools.partial(
        splash_attn.context_parallel_attention, axis_name="seq", is_causal=True, strategy=strategy
    )
    if in_shard_map:
        attend = jax.shard_map(
            attend, in_specs=jax.P(None, "seq"), out_specs=jax.P(None, "seq"), check_vma=False
        )
    plain = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    with jax.set_mesh(make_mesh(stage=2, seq=4)), strictly():
        found = helpers.quick_jit(gradient(jax.vmap(attend, spmd_axis_name="stage")), *arrays)
    np.testing.assert_allclose(found, helpers.quick_jit(gradient(jax.vmap(plain)), *arrays), atol=1e-5)


def every_mask(q, rows):
    """`rows` is int32 `[batch]`."""
    ids = rows[:, None] + jnp.arange(q.shape[1]) // 100
    return {
        "causal": {"is_causal": True},
        "bias": {"bias": jnp.tile(q[0, :, 0], 2)},
        "lengths": {"key_value_seq_lengths": rows, "query_seq_lengths": rows},
        "segments": {"segment_ids": ids, "is_causal": True},
        "array": {"mask": ids[:, None, :, None] >= ids[:, None, None, :]},
        "intervals": {"mask": KeyIntervals(0, rows[:, None, None]), "query_offset": rows, "is_causal": True},
        "blocks": {"mask": BlockMask(rows[:, None, None, None], (128, 128))},
        "functions": {
            "mask_mod": lambda b, h, q, kv: (q + kv) % 3 != rows[b],
            "score_mod": lambda s, b, h, q, kv: s * rows[b],
            "dropout_rate": 0.1,
            "dropout_rng": jax.random.key(0),
        },
    }


@pytest.mark.filterwarnings("ignore:.*names no chip")
@pytest.mark.parametrize(
    ("platform", "name"),
    [
        pytest.param(
            platform,
            name,
            marks=()
            if (platform, name) in {("tpu", "lengths"), ("tpu", "causal"), ("cpu", "functions")}
            else pytest.mark.slow,
        )
        for platform, name in itertools.product(
            ("tpu", "cuda", "cpu"),
            ("causal", "bias", "lengths", "segments", "array", "intervals", "blocks", "functions"),
        )
    ],
)
def test_export_with_a_symbolic_batch(platform, name):
    def step(q, rows):
        attend = functools.partial(splash_attn.dot_product_attention, **every_mask(q, rows)[name])
        return gradient(attend)(q, q, q)

    (batch,) = export.symbolic_shape("batch")
    shapes = (
        jax.ShapeDtypeStruct((batch, 256, 2, 128), jnp.bfloat16),
        jax.ShapeDtypeStruct((batch,), jnp.int32),
    )
    allowed = [export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
    exported = export.export(jax.jit(step), platforms=[platform], disabled_checks=allowed)(*shapes)
    assert (
        "splash_" in exported.mlir_module() and "custom_call" in exported.mlir_module()
    ) or platform == "cpu"
    if platform == "cpu":
        arrays = support.qkv(256, batch=3, dim=128)[0], jnp.int32([1, 0, 2])
        np.testing.assert_allclose(
            *(np.float32(run(*arrays)) for run in (exported.call, jax.jit(step))), atol=0.02
        )


def test_a_symbolic_length_is_refused():
    q = jax.ShapeDtypeStruct(export.symbolic_shape("2, length, 2, 64"), jnp.bfloat16)
    with pytest.raises(ValueError, match=r"query.*symbolic"):
        export.export(jax.jit(splash_attn.dot_product_attention))(q, q, q)


@pytest.mark.slow
def test_eager_calls_keep_a_bounded_number_of_masks():
    q = jnp.ones((1, 8, 1, 8))
    for seed in range(CACHED_CALLS + 30):
        splash_attn.dot_product_attention(q, q, q, mask=np.random.default_rng(seed).random((8, 8)) < 0.5)
    gc.collect()
    assert sum(type(found) is Bitmap for found in gc.get_objects()) < CACHED_CALLS + 15


@pytest.mark.parametrize("mask", [np.zeros((4, 4), np.float32), np.ones((4, 4), np.int32)])
def test_the_advice_for_a_numeric_mask_suits_both_kinds(mask):
    q = jnp.ones((1, 4, 1, 8))
    for call in (
        lambda: splash_attn.dot_product_attention(q, q, q, mask=mask),
        lambda: splash_attn.make_splash_mha_single_device(mask[None]),
    ):
        with pytest.raises(TypeError, match=r"If 1 attends.*mask == 1.*additive.*mask == 0.*bias"):
            call()
