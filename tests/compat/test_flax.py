"""`flax_attention_fn` inside Flax's own modules, against their default attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splash_attn
from tests import helpers

linen = pytest.importorskip("flax.linen")
OURS = {"attention_fn": splash_attn.flax_attention_fn}
assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5, strict=True)


def test_linen_with_a_float_mask_and_two_batch_axes():
    x = helpers.normal(0, (2, 3, 20, 16))
    mask = linen.make_causal_mask(x[:1, :, :, 0])

    def results(module, x):
        parameters = jax.eval_shape(module.init, jax.random.key(0), x)
        parameters = jax.tree.map(lambda p: helpers.normal(p.shape, p.shape) / 4, parameters)
        return jax.value_and_grad(lambda p: jnp.sin(module.apply(p, x, mask=mask)).mean())(parameters)

    modules = (linen.MultiHeadDotProductAttention(2, **options) for options in (OURS, {}))
    jax.tree.map(assert_close, *(helpers.quick_jit(functools.partial(results, m), x) for m in modules))


def test_it_takes_linens_flag_for_a_float32_softmax():
    x = helpers.normal(0, (1, 4, 1, 8))
    assert_close(
        splash_attn.flax_attention_fn(x, x, x, force_fp32_for_softmax=True),
        linen.dot_product_attention(x, x, x),
    )


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def nnx_layer(nnx, **options):
    def initialise(key, shape, dtype):
        return helpers.normal(shape, shape, dtype) / 4

    return nnx.MultiHeadAttention(4, 16, num_kv_heads=2, kernel_init=initialise, rngs=nnx.Rngs(0), **options)


def test_nnx_training_and_decoding(nnx):
    x = helpers.normal(0, (2, 5, 16))

    def results(options, x):
        layer = nnx_layer(nnx, **options)
        gradients = nnx.grad(lambda layer: jnp.sin(layer(x, is_causal=True, decode=False)).mean())(layer)
        layer.init_cache(x.shape)
        return gradients, [layer(x[:, step : step + 1], decode=True) for step in range(2)]

    jax.tree.map(assert_close, *(helpers.quick_jit(functools.partial(results, o), x) for o in (OURS, {})))


def alibi(score, batch, head, q, kv):
    return score + 0.5**head * (kv - q)


@pytest.mark.parametrize(
    "bound",
    [
        {"is_causal": True},
        {"is_causal": True, "local_window_size": (2, 0), "score_mod": alibi},
        {"mask_mod": lambda b, h, q, kv: (kv <= q) & ((q - kv) % 2 == 0), "query_offset": "cache"},
        pytest.param({"score_mod": alibi, "mask_mod": lambda b, h, q, kv: kv <= q}, marks=pytest.mark.slow),
    ],
    ids=["causal", "window and alibi", "mask_mod", "both functions"],
)
def test_linen_decoding_gives_the_full_pass(bound):
    x, attention_fn = helpers.normal(0, (2, 6, 16)), functools.partial(splash_attn.flax_attention_fn, **bound)
    whole, stepwise = (
        linen.MultiHeadDotProductAttention(2, attention_fn=attention_fn, decode=decode)
        for decode in (False, True)
    )

    def both(x):
        variables = stepwise.init(jax.random.key(0), x)

        def step(cache, token):
            out, changed = stepwise.apply(variables | cache, token[:, None], mutable=["cache"])
            return changed, out[:, 0]

        _, steps = jax.lax.scan(step, {"cache": variables["cache"]}, x.swapaxes(0, 1))
        return steps.swapaxes(0, 1), whole.apply({"params": variables["params"]}, x)

    assert_close(*helpers.quick_jit(both, x))


@pytest.mark.parametrize("api", ["linen", "nnx"])
def test_a_window_stays_in_place_when_the_mask_hides_the_newest_slots(api, request):
    x, slots = helpers.normal(0, (1, 6, 16)), np.arange(6)
    nnx = request.getfixturevalue("nnx") if api == "nnx" else None

    def decode(options, masks, x):
        if api == "nnx":
            layer = nnx_layer(nnx, **options)
            layer.init_cache(x.shape)
            layer.cached_key[...], layer.cached_value[...] = (helpers.normal(n, (1, 6, 2, 4)) for n in (1, 2))
            layer.cache_index[...] = 4
            return layer(x[:, :1], mask=masks, decode=True)
        layer = linen.MultiHeadDotProductAttention(2, decode=True, **options)
        cache = {name: helpers.normal(len(name), (1, 6, 2, 8)) for name in ("cached_key", "cached_value")}
        variables = layer.init(jax.random.key(0), x) | {"cache": cache | {"cache_index": jnp.int32(4)}}
        return layer.apply(variables, x[:, :1], mask=masks, mutable=["cache"])[0]

    windowed = {"attention_fn": functools.partial(splash_attn.flax_attention_fn, local_window_size=(2, 0))}
    mask = (slots != 4)[None, None, None]
    assert_close(
        helpers.quick_jit(functools.partial(decode, windowed), mask, x),
        helpers.quick_jit(functools.partial(decode, {}), mask & (slots >= 2), x),
    )


def test_a_position_is_never_compiled_into_a_jitted_attention_fn():
    attend = jax.jit(functools.partial(splash_attn.flax_attention_fn, local_window_size=(2, 0)))
    layer = linen.MultiHeadDotProductAttention(
        2, attention_fn=lambda q, k, v, mask: attend(q, k, v, mask=mask), decode=True
    )

    def step(x):
        return layer.apply(layer.init(jax.random.key(0), x), x[:, :1], mutable=["cache"])

    with pytest.raises(ValueError, match="local_window_size reads the position"):
        jax.eval_shape(step, jnp.ones((1, 6, 16)))


@pytest.mark.parametrize(
    ("bound", "message"),
    [
        ({"score_mod": alibi}, 'score_mod reads the position.*query_offset="cache"'),
        ({"is_causal": True, "query_seq_lengths": np.array([1])}, "query_seq_lengths"),
        ({"is_causal": True, "segment_ids": np.zeros((1, 6), int)}, "segment_ids"),
    ],
)
def test_an_option_that_a_cache_would_misplace_is_refused(bound, message):
    q, cache = jnp.zeros((1, 1, 2, 8)), jnp.zeros((1, 6, 2, 8))
    with pytest.raises(ValueError, match=message):
        splash_attn.flax_attention_fn(q, cache, cache, mask=jnp.ones((1, 1, 1, 6)), **bound)


@pytest.mark.parametrize("broadcast", [False, True])
def test_dropout_is_shared_by_rows_and_heads_only_when_broadcast(broadcast):
    zeros, one_hot = jnp.zeros((2, 32, 2, 32)), jnp.broadcast_to(jnp.eye(32)[:, None], (2, 32, 2, 32))
    options = {"dropout_rate": 0.25, "dropout_rng": jax.random.key(0), "broadcast_dropout": broadcast}
    weights = helpers.quick_jit(
        functools.partial(splash_attn.flax_attention_fn, **options), zeros, zeros, one_hot
    )
    assert_close(np.unique(weights), np.float32([0, 1 / 32 / 0.75]))
    assert (
        np.array_equal(weights[0], weights[1])
        == np.array_equal(weights[:, :, 0], weights[:, :, 1])
        == broadcast
    )


def test_packed_rows_as_the_modules_mask():
    x, ids = helpers.normal(0, (2, 2, 12, 16)), np.arange(12) // np.array([[[3], [5]], [[4], [12]]])

    def apply(options, mask, x):
        module = linen.MultiHeadDotProductAttention(2, **options)
        return module.init_with_output(jax.random.key(0), x, mask=mask)[0]

    ours = functools.partial(apply, OURS, splash_attn.SegmentIds(ids, ids))
    theirs = functools.partial(apply, {}, linen.make_attention_mask(ids, ids, jnp.equal))
    assert_close(helpers.quick_jit(ours, x), helpers.quick_jit(theirs, x))


def test_sowing_the_weights_is_refused(nnx):
    def call(x):
        return nnx_layer(nnx, dropout_rate=0.1, **OURS)(x, decode=False, deterministic=True, sow_weights=True)

    with pytest.raises(NotImplementedError, match="sow_weights"):
        jax.eval_shape(call, jax.ShapeDtypeStruct((2, 5, 16), jnp.float32))


def bound_layer(nnx, **bound):
    return nnx_layer(
        nnx, attention_fn=functools.partial(splash_attn.flax_attention_fn, **bound), decode=False
    )


@pytest.mark.parametrize("bound", [{"is_causal": True}, {"mask": splash_attn.CausalMask((8, 8))}])
def test_a_bound_option_holds_where_the_module_sets_none(nnx, bound):
    def both(x):
        return bound_layer(nnx, **bound)(x), nnx_layer(nnx, decode=False)(x, is_causal=True)

    assert_close(*helpers.quick_jit(both, helpers.normal(0, (1, 8, 16))))


@pytest.mark.parametrize("bound", [{"mask": splash_attn.CausalMask((8, 8))}, {"dropout_rate": 0.1}])
def test_a_bound_option_that_would_be_lost_is_refused(nnx, bound):
    with pytest.raises(ValueError, match=f"{next(iter(bound))} is bound to attention_fn"):
        jax.eval_shape(lambda x: bound_layer(nnx, **bound)(x, mask=x[..., :8] > 0), jnp.ones((1, 8, 16)))
