"""The same calls through JAX's splash package and `jax.nn`, and through ours."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import splash_attention as jax_splash

import splash_attn
from tests import helpers
from tests.api.support import qkv

SHAPE = (256, 256)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def assert_agree(ours, theirs, *arrays, gradients=True):
    """In float32, where only the order of the sums differs."""

    def results(function, *arrays):
        if not gradients:
            return function(*arrays)
        out, pull_back = jax.vjp(function, *arrays)
        return out, pull_back(helpers.normal(9, out.shape))

    with jax.default_matmul_precision("highest"):
        found, expected = (helpers.quick_jit(functools.partial(results, f), *arrays) for f in (ours, theirs))
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-5, strict=True), found, expected
    )


def grouped_heads_with_everything(lib, q, k, v, sinks):
    masks = lib.splash_attention_mask
    window = masks.LocalMask(SHAPE, (30, 9), 0)
    heads = [
        masks.CausalMask(SHAPE),
        window,
        masks.ChunkedCausalMask(SHAPE, 100),
        window | masks.LocalMask(SHAPE, (5, 5), -90),
    ]
    kernel = lib.make_splash_mha(
        lib.MultiHeadMask([masks.NumpyMask(head[:, :]) if lib is jax_splash else head for head in heads]),
        head_shards=1,
        q_seq_shards=1,
        attn_logits_soft_cap=2.0,
        mask_value=-1e30,
        block_sizes=lib.BlockSizes(128, 256, 128, 128, 256, 128, use_fused_bwd_kernel=True),
        interpret=True,
    )
    ids = jnp.arange(256) // 90
    return kernel(q[0], k[0], v[0], segment_ids=lib.SegmentIds(q=ids, kv=ids), sinks=sinks)


def batched_multi_query(lib, q, k, v, _):
    kernel = lib.make_splash_mqa_single_device(lib.MultiHeadMask([lib.CausalMask(SHAPE)] * 4), interpret=True)
    return jax.vmap(kernel)(q, k[:, 0], v[:, 0])


def numpy_mask(lib, q, k, v, _):
    mask = np.stack([lib.make_random_mask(SHAPE, 0.5, seed) for seed in range(4)])
    sizes = lib.BlockSizes(*[128] * 8, k_layout=lib.QKVLayout.SEQ_MINOR)
    kernel = lib.make_splash_mha_single_device(mask, block_sizes=sizes, interpret=True)
    return kernel(q[0], k[0], v[0])


def their_objects_in_our_kernel(lib, q, k, v, _):
    mask, ids = (
        jax_splash.MultiHeadMask([jax_splash.LocalMask(SHAPE, (70, 3), 0)] * 4),
        jnp.arange(256) // 200,
    )
    kernel = lib.make_splash_mha_single_device(
        mask, block_sizes=jax_splash.BlockSizes.get_default(), interpret=True
    )
    return kernel(q[0], k[0], v[0], jax_splash.SegmentIds(ids, ids))


def reference_maker(lib, q, k, v, sinks):
    attend = lib.make_masked_mha_reference(
        lib.MultiHeadMask([lib.CausalMask(SHAPE)] * 4), backward_impl="custom"
    )
    return attend(q[0], k[0], v[0], None, sinks, attn_logits_soft_cap=3.0)


def residuals(lib, q, k, v, sinks):
    mask = lib.MultiHeadMask([lib.CausalMask(SHAPE)] * 4)
    kernel = lib.make_splash_mha_single_device(mask, save_residuals=True, interpret=True)
    one_head = (mask[0, :, :], q[0, 0], k[0, 0], v[0, 0], None, sinks[0])
    return (
        kernel(q[0], k[0], v[0], sinks=sinks),
        lib.make_masked_mqa_reference(mask)(q[0], k[0, 0], v[0, 0], save_residuals=True),
        lib.splash_attention_kernel.attention_reference(*one_head, save_residuals=True),
    )


@pytest.mark.parametrize(
    "program",
    [
        grouped_heads_with_everything,
        slow(batched_multi_query),
        slow(numpy_mask),
        slow(their_objects_in_our_kernel),
        reference_maker,
        slow(residuals),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning:jax.experimental.pallas.ops")
def test_splash_program(program):
    arrays = [x.swapaxes(1, 2) for x in qkv(256, batch=2, heads=4, kv_heads=2, dim=32, dtype=jnp.float32)]
    ours, theirs = (functools.partial(program, lib) for lib in (splash_attn, jax_splash))
    assert_agree(ours, theirs, *arrays, helpers.normal(3, (4,)), gradients=program is not residuals)


@pytest.mark.slow
def test_jax_array_as_the_mask():
    """JAX's kernel for such a mask can be neither made nor passed under `jit`, only closed over."""
    mask = jnp.asarray(random_mask(2, *SHAPE))
    kernels = (lib.make_splash_mha_single_device(mask, interpret=True) for lib in (splash_attn, jax_splash))
    assert_agree(*kernels, *(x[0].swapaxes(0, 1) for x in qkv(256, dim=32, dtype=jnp.float32)))


def random_mask(*shape):
    mask = np.random.default_rng(0).random(shape) < 0.7
    mask[..., 0] = True
    return mask


@pytest.mark.parametrize(
    "arguments",
    [
        {"is_causal": True, "scale": 0.3, "mask": random_mask(2, 4, 40, 50)},
        {
            "local_window_size": 20,
            "query_seq_lengths": np.int32([40, 9]),
            "key_value_seq_lengths": np.int32([33, 50]),
        },
        slow({}),
        slow({"local_window_size": (7, 2), "implementation": "xla"}),
        slow({"mask": random_mask(4, 40, 50)}),
        slow({"mask": random_mask(2, 4, 1, 50), "query_seq_lengths": np.int32([0, 17])}),
        slow({"mask": random_mask(50), "key_value_seq_lengths": np.int32([1, 99])}),
    ],
    ids=lambda arguments: "-".join(arguments) or "plain",
)
def test_dot_product_arguments(arguments):
    ours, theirs = (
        functools.partial(lib.dot_product_attention, **arguments) for lib in (splash_attn, jax.nn)
    )
    assert_agree(ours, theirs, *qkv(40, 50, batch=2, heads=4, kv_heads=2, dim=8, dtype=jnp.float32))


def test_bias_and_traced_scale_without_a_batch_axis():
    def program(lib, q, k, v, bias, scale):
        return lib.dot_product_attention(q[0], k[0], v[0], bias, scale=scale)

    arrays = (*qkv(40, 50, dim=8, dtype=jnp.float32), helpers.normal(3, (2, 40, 50)), jnp.float32(0.7))
    assert_agree(functools.partial(program, splash_attn), functools.partial(program, jax.nn), *arrays)


def test_residual():
    ours, theirs = (
        functools.partial(lib.dot_product_attention, return_residual=True) for lib in (splash_attn, jax.nn)
    )
    assert_agree(ours, theirs, *qkv(40, 50, dim=8, dtype=jnp.float32), gradients=False)
