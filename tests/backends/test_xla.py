"""The blockwise XLA path, against plain attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splash_attn
from splash_attn import masks
from splash_attn.core.backend import Inputs
from splash_attn.core.options import Options
from splash_attn.dispatch import autodiff, passes
from splash_attn.masks.pattern import Band, KeyIntervals, Pattern, SegmentIds
from tests import helpers
from tests.api import support

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def every_part(q_len, kv_len):
    rng = np.random.default_rng(0)
    fixed = masks.to_pattern(rng.random((4, q_len, kv_len)) < 0.8).fixed
    start = rng.integers(0, 40, (2, 1, q_len), dtype=np.int32)
    ids = (jnp.asarray(np.sort(rng.integers(0, 2, (2, 1, n), dtype=np.int32))) for n in (q_len, kv_len))
    dense = jnp.asarray(rng.random((2, 1, q_len, kv_len)) < 0.9)
    return Pattern(
        q_len, kv_len, Band(-200, 30), fixed, KeyIntervals(start, start + 250), SegmentIds(*ids), dense
    )


def attend(inputs):
    return autodiff.attend(inputs, Options(implementation="xla"))


@pytest.mark.parametrize("dtype", [jnp.float32, slow(jnp.bfloat16)])
def test_every_part_of_a_pattern_at_once(dtype):
    shape = {"batch": 2, "q_heads": 4, "kv_heads": 2, "head_dim": 24, "head_dim_v": 8, "dtype": dtype}
    inputs = helpers.random_inputs(every_part(270, 300), **shape, sinks=True, soft_cap=3.0)
    cotangents = helpers.random_cotangents(inputs, logsumexp=True)

    def both(inputs):
        outputs = attend(inputs)
        return outputs, passes.backward(inputs, outputs, cotangents, Options(implementation="xla"))

    outputs, gradients = helpers.quick_jit(both, inputs)
    helpers.assert_passes_accurate(inputs, outputs, cotangents, gradients)


def test_memory_is_linear_in_both_passes():
    def temporary_bytes(length):
        def loss(q, k, v):
            return attend(Inputs(q, k, v, Pattern(length, length))).out.sum()

        array = jax.ShapeDtypeStruct((1, 1, length, 16), jnp.float32)
        step = jax.jit(jax.value_and_grad(loss, (0, 1, 2))).lower(array, array, array).compile()
        return step.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(2**18) < 8 * temporary_bytes(2**15) < 2**29


def test_empty_tiles_are_never_read():
    """A NaN in a value would survive a weight of 0, so finite results prove that the tile was skipped."""
    ids = jnp.arange(256, dtype=jnp.int32)[None, None] // 128
    pattern = Pattern(256, 256, segments=SegmentIds(jnp.zeros_like(ids), ids))
    inputs = helpers.random_inputs(pattern, head_dim=8, dtype=jnp.float32)
    inputs = inputs._replace(v=inputs.v.at[:, :, 128:].set(jnp.nan))
    value, dq = helpers.quick_jit(
        jax.value_and_grad(lambda q: attend(inputs._replace(q=q)).out.sum()), inputs.q
    )
    assert np.isfinite(value) and np.isfinite(dq).all()


def test_named_residuals_spare_the_second_forward_pass():
    def products(policy):
        def loss(bias):
            return (splash_attn.dot_product_attention(*support.qkv(8), bias, implementation="xla") ** 2).sum()

        step = jax.value_and_grad(jax.checkpoint(loss, policy=policy))
        equations = support.equations(jax.make_jaxpr(step)(jnp.zeros((1, 1, 8, 8))).jaxpr)
        return sum(equation.primitive.name == "dot_general" for equation in equations)

    policy = jax.checkpoint_policies.save_only_these_names(splash_attn.RESIDUAL_CHECKPOINT_NAME)
    assert products(policy) == products(None) - 2
