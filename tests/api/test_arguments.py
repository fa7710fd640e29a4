"""Arguments as people really pass them, and the errors for those that cannot work."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splash_attn
from splash_attn import CausalMask, MultiHeadMask, SegmentIds, dot_product_attention
from tests import helpers
from tests.api import support

X = np.zeros((2, 12, 4, 8), np.float32)
MASK = MultiHeadMask([CausalMask((12, 12))] * 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"query": X[0, 0]}, r"query must be \[batch, seq, heads, dim\]"),
        ({"query": X.astype(int)}, "query must be bfloat16"),
        ({"query": X[:, :0]}, "query has shape"),
        ({"query": X[:1]}, "same batch size"),
        ({"query": X[..., :4]}, "same head dim"),
        ({"key": None}, "key must be an array"),
        ({"value": X[:, :5]}, "key and value may differ only in their last axis"),
        ({"bias": MASK}, "Pass it as mask="),
        ({"bias": np.ones((12, 12), bool)}, "Pass booleans as `mask`"),
        ({"bias": np.ones((2, 12))}, r"bias has shape \(2, 12\)"),
        ({"mask": "causal"}, "mask must be a boolean array or a Mask"),
        ({"scale": np.ones(4)}, "scale must be one number"),
        ({"scale": np.nan}, "scale must be finite"),
        ({"is_causal": "no"}, "is_causal must be True or False"),
        ({"local_window_size": 2.5}, "local_window_size must be an integer"),
        ({"local_window_size": (1, 2, 3)}, "local_window_size must be a pair"),
        ({"query_seq_lengths": [3.0, 4.0]}, r"query_seq_lengths must be int\[2\]"),
        ({"key_value_seq_lengths": 3}, r"key_value_seq_lengths must be int\[2\]"),
        ({"segment_ids": np.zeros((2, 12))}, "segment_ids must hold integers"),
        ({"segment_ids": np.full((2, 12), 2**40)}, "segment_ids must fit in int32"),
        ({"segment_ids": SegmentIds(np.zeros(12, int), np.zeros(11, int))}, "segment_ids.kv must have shape"),
        ({"implementation": "triton"}, "implementation must be"),
        ({"block_sizes": 128}, "block_sizes must be"),
        ({"interpret": "false"}, "interpret must be True or False"),
    ],
)
def test_dot_product_mistakes_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(
            functools.partial(dot_product_attention, **{"query": X, "key": X, "value": X} | arguments)
        )


@pytest.mark.parametrize("name", ["is_causal", "logits_soft_cap"])
def test_static_arguments_say_so_when_traced(name):
    with pytest.raises(TypeError, match=f"{name} cannot be traced"):
        jax.eval_shape(lambda value: dot_product_attention(X, X, X, **{name: value}), 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mask": CausalMask((12, 12))}, r"MultiHeadMask\(\[mask\]\)"),
        ({"mask": [CausalMask((12, 12))]}, "MultiHeadMask"),
        ({"mask_value": 0.0}, "mask_value=0.0"),
        ({"q_seq_shards": 5}, "q_seq_shards=5 must divide"),
        ({"head_shards": 0}, "head_shards must be at least 1"),
        ({}, "Use jax.vmap for a batch"),
    ],
)
def test_splash_mistakes_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        splash_attn.make_splash_mha_single_device(**{"mask": MASK} | arguments)(X, X, X)


@pytest.mark.parametrize("hidden", [(2, 1, 1, 12), (1, 4, 12, 1)], ids=["keys", "queries"])
def test_broadcast_mask_beside_segment_ids(hidden):
    mask, ids = np.random.default_rng(0).random(hidden) < 0.6, np.arange(24).reshape(2, 12) // 5 - 2
    attend = functools.partial(support.Route("xla"), mask=mask, segment_ids=ids.tolist())
    plain = functools.partial(support.plain, allowed=mask & support.same_segment(ids, ids))
    helpers.assert_matches(attend, plain, *support.qkv(12, batch=2, heads=4, dim=8), gradients=False)


def test_float64_stays_float64():
    with jax.enable_x64(True):
        q, k, v, sinks = (np.random.default_rng(0).standard_normal(shape) for shape in (*[X.shape] * 3, 4))
        attend = functools.partial(
            support.Route("xla"), mask=MASK, sinks=sinks, segment_ids=np.zeros(12, np.int64)
        )
        plain = functools.partial(support.plain, allowed=MASK[:, :, :], sinks=sinks)
        for found, expected in zip(*(helpers.quick_jit(f, q, k, v) for f in (attend, plain)), strict=True):
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-12, strict=True)


@pytest.mark.parametrize("bias", [None, np.zeros(12, np.float32)], ids=["no bias", "bias"])
def test_strict_promotion_settings_are_the_users_own(bias):
    def loss(q):
        options = {"mask": np.ones(12, bool), "query_seq_lengths": [3, 4], "sinks": np.ones(4)}
        return dot_product_attention(q, q, q, bias, **options).sum()

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        lowered = jax.jit(jax.grad(loss)).lower(jax.ShapeDtypeStruct(X.shape, jnp.bfloat16))
    assert lowered.out_info.dtype == jnp.bfloat16
