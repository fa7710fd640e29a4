"""`flax_attention_fn` inside Flax's own modules, against their default attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splash_attn
from tests import helpers

linen, nnx = pytest.importorskip("flax.linen"), pytest.importorskip("flax.nnx")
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


def nnx_layer(**options):
    def initialise(key, shape, dtype):
        return helpers.normal(shape, shape, dtype) / 4

    return nnx.MultiHeadAttention(4, 16, num_kv_heads=2, kernel_init=initialise, rngs=nnx.Rngs(0), **options)


def test_nnx_training_and_decoding():
    x = helpers.normal(0, (2, 5, 16))

    def results(options, x):
        layer = nnx_layer(**options)
        gradients = nnx.grad(lambda layer: jnp.sin(layer(x, is_causal=True, decode=False)).mean())(layer)
        layer.init_cache(x.shape)
        return gradients, [layer(x[:, step : step + 1], decode=True) for step in range(2)]

    jax.tree.map(assert_close, *(helpers.quick_jit(functools.partial(results, o), x) for o in (OURS, {})))


def test_what_it_cannot_do_is_refused():
    x = jax.ShapeDtypeStruct((2, 5, 16), jnp.float32)

    def call(**arguments):
        return jax.eval_shape(lambda x: nnx_layer(dropout_rate=0.1, **OURS)(x, decode=False, **arguments), x)

    assert call(deterministic=True).shape == x.shape
    with pytest.raises(NotImplementedError, match=r"dropout_rate=0\.1"):
        call(deterministic=False)
    with pytest.raises(NotImplementedError, match="sow_weights"):
        call(deterministic=True, sow_weights=True)
