"""The blockwise XLA path, against plain attention."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from splash_attn import masks
from splash_attn.backends import reference, xla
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


@pytest.mark.parametrize("dtype", [jnp.float32, slow(jnp.bfloat16)])
def test_every_part_of_a_pattern_at_once(dtype):
    shape = {"batch": 2, "q_heads": 4, "kv_heads": 2, "head_dim": 24, "head_dim_v": 8}
    inputs = helpers.random_inputs(every_part(270, 300), **shape, dtype=dtype, sinks=dtype == jnp.float32)
    helpers.assert_accurate(lambda inputs: xla.attention(inputs, 0.2, 3.0), inputs, 0.2, 3.0)


@pytest.mark.parametrize("shape", [(2, 1, 1, 140), slow((1, 1, 1, 1)), slow((1, 2, 150, 1))])
def test_bias_broadcasts(shape):
    inputs = helpers.random_inputs(Pattern(150, 140, Band(high=0)), batch=2, head_dim=8, dtype=jnp.float32)
    helpers.assert_matches(
        lambda bias: xla.attention(inputs, 0.3, None, bias),
        lambda bias: reference.attention(inputs._replace(q=inputs.q.astype(bias.dtype)), 0.3, None, bias),
        helpers.normal(1, shape),
    )


def test_backward_over_parts_of_the_keys_adds_up():
    inputs = helpers.random_inputs(
        Pattern(200, 200, Band(high=-20)), kv_heads=1, head_dim=16, dtype=jnp.float32
    )
    outputs, cotangents = xla.attention(inputs, 0.25), helpers.random_cotangents(inputs, logsumexp=True)

    def backward(first):
        pattern = dataclasses.replace(inputs.pattern, kv_len=100, band=Band(high=-20 - first))
        k, v = (x[:, :, first : first + 100] for x in inputs[1:3])
        return xla.backward(inputs._replace(k=k, v=v, pattern=pattern), outputs, cotangents, 0.25)

    (dq, *left), (more_dq, *right) = backward(0), backward(100)
    gradients = (dq + more_dq, *(jnp.concatenate(halves, 2) for halves in zip(left, right, strict=True)))
    helpers.assert_passes_accurate(inputs, 0.25, None, outputs, cotangents, gradients)


def test_memory_is_linear_in_both_passes():
    def temporary_bytes(length):
        def loss(q, k, v):
            return xla.attention(xla.Inputs(q, k, v, Pattern(length, length)), 1.0).out.sum()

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
        jax.value_and_grad(lambda q: xla.attention(inputs._replace(q=q), 1.0).out.sum()), inputs.q
    )
    assert np.isfinite(value) and np.isfinite(dq).all()


def test_named_residuals_spare_the_second_forward_pass():
    inputs = helpers.random_inputs(Pattern(8, 8), head_dim=8)

    def products(policy):
        def loss(bias):
            return (xla.attention(inputs, 1.0, None, bias, "kept").out ** 2).sum()

        step = jax.value_and_grad(jax.checkpoint(loss, policy=policy))
        equations = support.equations(jax.make_jaxpr(step)(jnp.zeros((1, 1, 8, 8))).jaxpr)
        return sum(equation.primitive.name == "dot_general" for equation in equations)

    assert products(jax.checkpoint_policies.save_only_these_names("kept")) == products(None) - 2
