"""Heads that attend to one or two keys, whose dq is the small difference of two large terms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splash_attn
from benchmarks import gradient_accuracy
from tests import helpers
from tests.api import support
from tests.sharding.meshes import make_mesh


def sharp_heads(length=384, heads=2, dim=64, dtype=jnp.bfloat16):
    """q, k, v and a cotangent. Each query all but ignores every key but its own, and values share a mean."""
    k, v, d_out = (helpers.normal(seed, (1, length, heads, dim)) for seed in range(3))
    k *= 8 / jnp.linalg.norm(k, axis=-1, keepdims=True)
    return [x.astype(dtype) for x in (k * 1.5 * (dim / 64) ** 0.5, k, v + 2, d_out)]


def errors(attention, arrays, **options):
    found = gradient_accuracy.in_jax(attention, **options)(*arrays)
    exact = gradient_accuracy.exact(*map(np.asarray, arrays))
    return np.linalg.norm(found - exact, axis=(1, 3)) / np.linalg.norm(exact, axis=(1, 3))


def assert_near_jax(attention, arrays, **options):
    ours, theirs = errors(attention, arrays, **options), errors(jax.nn.dot_product_attention, arrays)
    assert (ours < 7 * theirs).all(), (ours, theirs)


@support.on_each_backend
@pytest.mark.parametrize("dtype", [jnp.bfloat16, pytest.param(jnp.float16, marks=pytest.mark.slow)])
def test_dq(route, dtype):
    assert_near_jax(splash_attn.dot_product_attention, sharp_heads(dtype=dtype), **route.options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2048, 16, 128), {}),  # The fused kernel's spare warps find delta.
        ((1100, 56, 72), {}),
        ((600, 2, 192), {}),  # The dq kernel does.
        ((600, 1, 512), {}),
        ((4096, 1, 64), {}),  # The forward kernel splits its keys.
        ((600, 2, 64), {"score_mod": lambda score, *_: score * 1.0}),
    ],
)
def test_each_way_that_hopper_finds_delta(shape, options):
    assert_near_jax(splash_attn.dot_product_attention, sharp_heads(*shape), implementation="gpu", **options)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(256, 4, 64), (2048, 4, 128), (1100, 2, 256)])
def test_the_ampere_kernels(shape):
    assert_near_jax(splash_attn.dot_product_attention, sharp_heads(*shape), implementation="ampere")


@pytest.mark.parametrize("strategy", ["ring", pytest.param("all_gather", marks=pytest.mark.slow)])
def test_across_shards(strategy):
    arrays, options = jax.device_get(sharp_heads(256)), {"axis_name": "seq", "strategy": strategy}
    with jax.set_mesh(make_mesh(seq=2)):
        assert_near_jax(splash_attn.context_parallel_attention, arrays, **options)


@support.on_each_backend
def test_the_output_has_the_same_bits_when_differentiated(route):
    attention = functools.partial(splash_attn.dot_product_attention, is_causal=True, **route.options)
    arrays = sharp_heads(256)[:3]
    plain, differentiated = helpers.quick_jit(lambda *x: (attention(*x), jax.vjp(attention, *x)[0]), *arrays)
    np.testing.assert_array_equal(plain, differentiated)


@support.on_each_backend
def test_ordinary_heads_meet_the_bar_against_jax_nn(route):
    def results(attention, arrays, **options):
        out, pull_back = jax.vjp(functools.partial(attention, is_causal=True, **options), *arrays[:3])
        return out, *pull_back(arrays[3])

    def plain(q, k, v, is_causal):
        return support.plain(q / 8, k, v, support.band(256, high=0))[0]

    arrays = [helpers.normal(seed, (1, 256, 2, 64), jnp.bfloat16) for seed in range(4)]
    ours = helpers.quick_jit(lambda x: results(splash_attn.dot_product_attention, x, **route.options), arrays)
    theirs = helpers.quick_jit(lambda x: results(jax.nn.dot_product_attention, x), arrays)
    with jax.enable_x64(True):
        exact = helpers.quick_jit(lambda x: results(plain, x), [np.asarray(x, np.float64) for x in arrays])
    for name, *found in zip(("out", "dq", "dk", "dv"), ours, theirs, exact, strict=True):
        helpers.assert_meets_bar(*found, name)


@pytest.mark.slow
def test_the_first_layers_of_pretrained_gpt2():
    qkv = gradient_accuracy.activations()[:, :3]
    arrays = *qkv, helpers.normal(0, qkv.shape[1:], jnp.bfloat16)
    for options in ({"implementation": "xla"}, {"implementation": "tpu", "interpret": True}):
        assert_near_jax(splash_attn.dot_product_attention, arrays, **options)
