"""Each kind of call that goes to cuDNN, against float64: on a GPU, and on a stand-in with its quirks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splash_attn
from splash_attn.backends import cudnn, registry
from splash_attn.core.backend import Settings
from splash_attn.masks.pattern import Band, Lengths, Pattern
from splash_attn.support import jax_internals
from tests import helpers
from tests.api import support
from tests.plain import plain_attention
from tests.sharding.meshes import make_mesh

CUDNN = support.Route("cudnn_only")
ATTENTION = functools.partial(splash_attn.dot_product_attention, implementation="cudnn_only", scale=1)
BANDS = {"full": Band(), "causal": Band(high=0), "window": Band(-20, 0)}
LOWEST, HIGHEST = -(2**31), 2**31 - 1
Q_LENGTHS, KV_LENGTHS = np.int32([[130, 200, 50, HIGHEST, LOWEST, 9], [200, 77, 0, HIGHEST, 9, LOWEST]])


def stand_in(qkv, lengths, for_backward, *, scale, mask_type, window):
    """A NaN in the padding spreads, as does a row that sees no key, and results past the lengths are NaN."""
    q, k, v, *given = (x.astype(jnp.float32) for x in (*qkv, *for_backward))
    assert bool(lengths) == ("PADDING" in mask_type)
    ends = lengths or [np.int32([x.shape[1]]) for x in (q, k)]
    q_valid, kv_valid = (jnp.arange(x.shape[1]) < end[:, None] for x, end in zip((q, k), ends, strict=True))
    high = 0 if "CAUSAL" in mask_type else np.inf
    band = support.band(q.shape[1], k.shape[1], low=1 - (window or np.inf), high=high)
    allowed = band & kv_valid[:, None, None]
    logits = jnp.einsum("bqhd,bkhd->bhqk", q, k) * scale + jnp.where(allowed, 0, -jnp.inf)
    logsumexp = given[0] if given else jax.nn.logsumexp(logits, -1)
    weights = jnp.where(q_valid[:, None, :, None], jnp.exp(logits - logsumexp[..., None]), 0)

    def written(product, weights, array, valid):
        found = jnp.einsum(product, weights, array)
        return jnp.where(valid[..., None, None], found, jnp.nan).astype(qkv[0].dtype)

    if not given:
        return written("bhqk,bkhd->bqhd", weights, v, q_valid), jnp.where(
            q_valid[:, None], logsumexp, jnp.nan
        )
    _, out, d_out = given
    delta = jnp.einsum("bqhd,bqhd->bhq", out, d_out)[..., None]
    d_products = weights * (jnp.einsum("bqhd,bkhd->bhqk", d_out, v) - delta) * scale
    return (
        written("bhqk,bkhd->bqhd", d_products, k, q_valid),
        written("bhqk,bqhd->bkhd", d_products, q, kv_valid),
        written("bhqk,bqhd->bkhd", weights, d_out, kv_valid),
    )


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("band", "sinks"), [("full", False), ("causal", False), ("window", True)])
def test_empty_rows_and_nan_past_the_lengths(monkeypatch, is_real, band, sinks):
    if not is_real:
        monkeypatch.setattr(jax_internals, "cudnn_attention", stand_in)
    pattern = Pattern(200, 200, BANDS[band], lengths=Lengths(Q_LENGTHS[:, None], KV_LENGTHS[:, None]))
    inputs = helpers.random_inputs(pattern, batch=6, q_heads=1, sinks=sinks)
    cotangents = helpers.random_cotangents(inputs)

    def poisoned(array, lengths):
        return jnp.where((np.arange(200) < lengths[:, None])[:, None, :, None], array, jnp.nan)

    def both(inputs):
        q, k, v = map(poisoned, inputs[:3], (Q_LENGTHS, KV_LENGTHS, KV_LENGTHS))
        inputs, settings = inputs._replace(q=q, k=k, v=v), Settings(None, "b200")
        outputs, given = (
            cudnn.forward(inputs, settings),
            cotangents._replace(out=poisoned(cotangents.out, Q_LENGTHS)),
        )
        return outputs, cudnn.backward(inputs, outputs, given, settings)

    outputs, gradients = helpers.quick_jit(both, inputs)
    helpers.assert_passes_accurate(inputs, outputs, cotangents, gradients)


def assert_output_and_gradients(attend, arrays, allowed=True):
    helpers.assert_matches(attend, lambda *x: support.plain(*x, allowed)[0], *arrays)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("lengths", "shape", "causal", "window"),
    [
        ((512, 512), {}, False, None),
        ((1024, 1024), {"heads": 8, "kv_heads": 2, "dim": 128, "batch": 2}, True, None),
        ((1000, 1000), {"heads": 3, "kv_heads": 1, "dim": 72}, True, 130),
        ((256, 256), {"dim": 8}, True, 1),
        ((197, 197), {"dim": 40, "dtype": jnp.float16}, False, None),
        ((300, 77), {}, False, None),
        ((64, 512), {}, True, None),
        ((100, 700), {}, True, 50),
        ((512, 128), {}, True, None),
        ((384, 384), {"dim": 192, "dim_v": 128}, True, None),
    ],
    ids=str,
)
def test_shapes_and_bands(lengths, shape, causal, window):
    if shape.get("dim") == 192 and jax.devices()[0].compute_capability.split(".")[0] not in ("9", "10"):
        pytest.skip("needs an H100 or a B200")
    attend = functools.partial(ATTENTION, is_causal=causal, local_window_size=window and (window - 1, 0))
    allowed = support.band(*lengths, low=1 - (window or np.inf), high=0 if causal else np.inf)
    assert_output_and_gradients(attend, support.qkv(*lengths, **shape), allowed)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [704, 700])
def test_the_keys_past_a_ragged_end_do_not_outscore_very_negative_logits(length):
    q, k, v = support.qkv(length)
    assert_output_and_gradients(ATTENTION, (q.at[..., 0].set(12), k.at[..., 0].set(-12), v))


@pytest.mark.gpu
def test_large_logits():
    q, k, v = support.qkv(256)
    assert_output_and_gradients(ATTENTION, (q * 2000, k, v))


@pytest.mark.gpu
def test_key_lengths_alone_and_the_sinks_gradient():
    lengths = np.int32([256, 0, 100])
    allowed = (np.arange(256) < lengths[:, None])[:, None, None]
    helpers.assert_matches(
        lambda q, k, v, sinks: ATTENTION(q, k, v, sinks=sinks, key_value_seq_lengths=lengths),
        lambda q, k, v, sinks: plain_attention(q, k, v, allowed, sinks, scale=1.0)[0],
        *support.qkv(256, batch=3, heads=4, kv_heads=2),
        helpers.normal(3, (4,)) + 3,
    )


@pytest.mark.gpu
def test_the_logsumexp_is_float32_accurate():
    arrays = support.qkv(200)
    wide = support.plain(*(x.astype(jnp.float32) for x in arrays))[1]
    np.testing.assert_allclose(jax.jit(CUDNN)(*arrays)[1], wide, rtol=0, atol=1e-4)


@pytest.mark.gpu
def test_a_loss_on_the_logsumexp_takes_another_backward_pass(monkeypatch):
    monkeypatch.setattr(registry, "KERNELS", [entry for entry in registry.KERNELS if entry.is_external])
    attend = functools.partial(ATTENTION, implementation=None, return_residual=True)
    with pytest.warns(UserWarning, match="cotangent of the logsumexp"):
        support.assert_accurate(attend, support.qkv(136))


@pytest.mark.gpu
def test_under_scan_checkpoint_and_vmap():
    def layers(attend, q, k, v):
        layer = jax.checkpoint(jax.vmap(attend, (0, None, None)))
        return jax.lax.scan(lambda q, _: (layer(q, k, v) / 8, None), q, length=2)[0]

    q, k, v = support.qkv(128, batch=6)
    helpers.assert_matches(
        functools.partial(layers, functools.partial(ATTENTION, is_causal=True)),
        functools.partial(layers, lambda *x: support.plain(*x, support.band(128, high=0))[0]),
        q.reshape(3, 2, *q.shape[1:]),
        k[:2],
        v[:2],
    )


@pytest.mark.gpu
@pytest.mark.parametrize("is_manual", [False, True])
def test_on_a_mesh(is_manual):
    mesh = make_mesh(devices=jax.devices(), data=min(jax.device_count(), 2))
    attend = (
        jax.shard_map(ATTENTION, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
        if is_manual
        else ATTENTION
    )

    def split(*arrays):
        return attend(*jax.lax.with_sharding_constraint(arrays, jax.NamedSharding(mesh, jax.P("data"))))

    assert_output_and_gradients(split, jax.device_get(support.qkv(128, batch=2)))
