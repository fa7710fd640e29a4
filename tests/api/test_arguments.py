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
        ({"key": X[:, :, :0], "value": X[:, :, :0]}, "at least one head"),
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
        ({"segment_ids": ([0] * 12, [1] * 12)}, "two batch rows or a pair"),
        ({"query_offset": [0, 2**40], "mask_mod": lambda b, h, q, kv: kv < q}, "query_offset takes the q"),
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


@pytest.mark.parametrize("hidden", [(2, 1, 1, 12), (2, 1, 12, 1)], ids=["keys", "queries"])
def test_no_segment_id_is_reserved(hidden):
    mask, ends = np.random.default_rng(0).random(hidden) < 0.6, np.array([[-(2**31)], [2**31 - 1]])
    ids = np.concatenate([ends - np.sign(ends) * (np.arange(6) // 2), ends[::-1] + np.zeros(6, int)], axis=1)
    attend = functools.partial(support.Route("xla"), mask=mask, segment_ids=ids.astype(np.int32))
    plain = functools.partial(support.plain, allowed=mask & support.same_segment(ids, ids))
    helpers.assert_matches(attend, plain, *support.qkv(12, batch=2, dim=8), gradients=False)


WIDE_IDS = np.random.default_rng(0).integers(-2, 2, (2, 2, 12)) << 32 | np.arange(12) % 2


@pytest.mark.parametrize(
    ("q_ids", "kv_ids", "entry", "is_traced"),
    [
        (WIDE_IDS[0], None, "dot_product", True),
        (*WIDE_IDS, "splash", True),
        (*WIDE_IDS.astype(np.uint64), "dot_product", False),
        (WIDE_IDS[0], jnp.int32(WIDE_IDS[1, :1] % 3 - 1), "dot_product", False),
    ],
    ids=["one array", "pair", "NumPy", "mixed"],
)
def test_segment_ids_of_64_bits(q_ids, kv_ids, entry, is_traced):
    arrays, ids = (
        support.qkv(12, batch=2, dim=8, dtype=jnp.float32),
        q_ids if kv_ids is None else SegmentIds(q_ids, kv_ids),
    )

    def attend(traced):
        return support.Route("xla", entry)(*arrays, segment_ids=traced if is_traced else ids)[0]

    with jax.enable_x64(is_traced):
        found = helpers.quick_jit(attend, ids if is_traced else None)
    allowed = support.same_segment(q_ids, q_ids if kv_ids is None else kv_ids)
    np.testing.assert_allclose(found, helpers.quick_jit(support.plain, *arrays, allowed)[0], atol=1e-5)


def seen_keys(batch, **options):
    """bool `[batch, 12, 12]`, or NaN."""
    zeros, one_hot = jnp.zeros((batch, 12, 1, 12)), jnp.broadcast_to(jnp.eye(12)[:, None], (batch, 12, 1, 12))
    return jnp.sign(dot_product_attention(zeros, zeros, one_hot, **options)[:, :, 0])


@pytest.mark.parametrize("bits", [32, 64])
def test_traced_offsets_and_windows_of_any_size(bits):
    most = 2 ** (bits - 1) - 1
    rows = [
        (most, most - 3, most),
        (most // 2 + 9, most // 2 + 5, 0),
        (-most, most, most - 2),
        (-most, 0, 0),
        (2, most, most),
    ]

    with jax.enable_x64(bits == 64):
        found = helpers.quick_jit(
            lambda offset, *sides: seen_keys(len(rows), query_offset=offset, local_window_size=sides),
            *np.array(rows, f"int{bits}").T,
        )
    expected = [
        support.band(12, low=float(offset - left), high=float(offset + right)) for offset, left, right in rows
    ]
    np.testing.assert_array_equal(found, expected)


def test_a_function_sees_the_true_position_or_gives_nan():
    def attend(offset):
        return seen_keys(2, query_offset=offset, mask_mod=lambda b, h, q, kv: kv == q % 12)

    with jax.enable_x64(True):
        fits, too_far = np.asarray(helpers.quick_jit(attend, np.array([12 * 2**27, 12 * 2**32])))
    np.testing.assert_array_equal(fits, np.eye(12))
    assert np.isnan(too_far).all()


@pytest.mark.parametrize(("batch", "q_len", "kv_len"), [(0, 5, 5), (2, 0, 5), (2, 5, 0)])
def test_empty_axes_give_what_jax_gives(batch, q_len, kv_len):
    def results(attend, q, k):
        out, pull_back = jax.vjp(
            functools.partial(attend, mask=jnp.ones((q_len, kv_len), bool), is_causal=True), q, k, k
        )
        return out, pull_back(out), jax.vmap(attend)(q, k, k)

    arrays = jnp.ones((batch, q_len, 4, 8)), jnp.ones((batch, kv_len, 2, 8))
    ours, theirs = (
        helpers.quick_jit(functools.partial(results, f), *arrays)
        for f in (dot_product_attention, jax.nn.dot_product_attention)
    )
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), ours, theirs)


def test_with_no_keys_only_the_sink_is_left():
    options = {
        "sinks": np.arange(4.0),
        "query_seq_lengths": [12, 0],
        "return_residual": True,
        "return_max_logits": True,
    }
    _, logsumexp, max_logit = helpers.quick_jit(
        functools.partial(dot_product_attention, **options), X, X[:, :0], X[:, :0]
    )
    assert (
        (logsumexp[0] == np.arange(4)).all()
        and np.isneginf(logsumexp[1]).all()
        and np.isneginf(max_logit).all()
    )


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
