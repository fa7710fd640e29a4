"""`invariant=True`: a token has the same bits in every call."""

import jax
import numpy as np
import pytest

import splash_attn
from splash_attn.compat import tokamax
from splash_attn.core.options import JOINT_PRIMITIVE
from tests import helpers
from tests.api.generation import alibi_by_row, assert_same_bits_everywhere, skips_by_row
from tests.plain import plain_attention

SINKS = np.linspace(-1, 3, 6, dtype=np.float32)
MODELS = {
    "grouped": ((8, 2), 128, {}),
    "window-and-sinks": ((6, 2), 64, {"local_window_size": (150, 0), "sinks": SINKS}),
    "soft-cap": ((2, 2), 256, {"logits_soft_cap": 3.0}),
    "functions": ((4, 1), 64, {"score_mod": alibi_by_row, "mask_mod": skips_by_row}),
}


@pytest.mark.gpu
@pytest.mark.parametrize("steps", [slice(3), slice(3, None)], ids=["decoding", "prefill-and-dense"])
@pytest.mark.parametrize("implementation", ["hopper", "ampere"])
@pytest.mark.parametrize("name", MODELS)
def test_same_bits_on_a_gpu(name, implementation, steps):
    heads, dim, options = MODELS[name]
    assert_same_bits_everywhere(1100, heads, dim, options | {"implementation": implementation}, steps=steps)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", MODELS)
def test_same_bits_in_the_interpreted_tpu_kernels(name, dtype):
    heads, dim, options = MODELS[name]
    options = options | {"implementation": "tpu", "interpret": True}
    assert_same_bits_everywhere(700, heads, dim, options, dtype)


def test_same_bits_on_xla():
    assert_same_bits_everywhere(600, (4, 2), 32, {"implementation": "xla"}, "float32", steps=slice(2))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", MODELS)
def test_same_bits_on_xla_for_every_model(name, dtype):
    heads, dim, options = MODELS[name]
    assert_same_bits_everywhere(600, heads, dim, options | {"implementation": "xla"}, dtype)


def test_rows_that_share_their_keys_keep_their_bits():
    q, k = helpers.normal(0, (3, 5, 2, 32)), helpers.normal(1, (1, 300, 1, 32))
    attend = jax.jit(lambda q: splash_attn.dot_product_attention(q, k, k, invariant=True))
    np.testing.assert_array_equal(attend(q)[1:2], attend(q[1:2]))


def test_forward_mode_keeps_the_outputs_bits():
    q, k, v = (helpers.normal(n, (2, 600, heads, 32)) for n, heads in enumerate((4, 2, 2)))

    def attend(*arrays):
        return splash_attn.dot_product_attention(*arrays, is_causal=True, invariant=True)

    with_tangent = jax.jit(lambda *x: jax.jvp(attend, x, x))
    np.testing.assert_array_equal(with_tangent(q, k, v)[0], jax.jit(attend)(q, k, v))
    # In the kernels, the joint pass has tiles of its own, which give other bits.
    assert JOINT_PRIMITIVE not in str(jax.make_jaxpr(with_tangent)(q, k, v))


def test_gradients_are_right():
    arrays = [helpers.normal(n, (2, 70, heads, 32)) for n, heads in enumerate((4, 2, 2))]
    helpers.assert_matches(
        lambda *x: splash_attn.dot_product_attention(*x, is_causal=True, invariant=True),
        lambda *x: plain_attention(*x, np.tri(70, dtype=bool))[0],
        *arrays,
    )


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 1), reason="the GPU kernels need JAX 0.11.1")
def test_every_entry_point_takes_it():
    q, mask = helpers.normal(0, (2, 128, 2, 64), "bfloat16"), splash_attn.CausalMask((128, 128))
    heads_first = [q[0].swapaxes(0, 1)] * 3
    makers = {splash_attn.make_splash_mha_single_device: splash_attn.MultiHeadMask([mask])}
    makers[tokamax.splash_attention_kernel.make_splash_mha_single_device] = mask
    functions = (
        splash_attn.dot_product_attention,
        splash_attn.flax_attention_fn,
        tokamax.dot_product_attention,
    )

    def program():
        kernels = [make(own, invariant=True)(*heads_first) for make, own in makers.items()]
        return kernels, [function(q, q, q, invariant=True) for function in functions]

    rows = splash_attn.explain(program, chip="b200")  # Where cuDNN would come first.
    assert sum(row.count for row in rows) == 5
    assert {(row.backend, row.scoring) for row in rows} == {("ampere", "is invariant")}
