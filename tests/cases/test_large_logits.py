"""Logits so large that float32 rounds `log(keys)` away: additive masks, and queries that have blown up."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splash_attn
from tests import helpers
from tests.api import support
from tests.api.support import qkv
from tests.sharding.meshes import make_mesh

HIDING = [
    -1e4,
    -1e9,
    -1e30,
    -0.7 * np.finfo(np.float32).max,
    np.finfo(np.float32).min,
    float(jnp.finfo(jnp.bfloat16).min),
]


def value_gradients(attend, dtype):
    """For each way of hiding a row, the gradient of that row's output for v."""
    zeros = jnp.zeros((len(HIDING), 4, 1, 8), dtype)
    hidden = jnp.float32(HIDING)[:, None, None, None] * (jnp.arange(4) == 1)[:, None] * jnp.ones(4)
    return helpers.quick_jit(
        jax.grad(lambda v, hidden: attend(zeros, zeros, v, hidden)[:, 1].sum()), zeros, hidden
    )


@support.on_each_backend
@pytest.mark.parametrize("written_as", ["bias", "score_mod"])
def test_a_row_hidden_by_an_additive_mask_is_uniform(route, written_as):
    def attend(q, k, v, hidden):
        how = (
            {"bias": hidden}
            if written_as == "bias"
            else {"score_mod": lambda s, b, h, q, kv: s + hidden[b, 0, q, 0]}
        )
        return splash_attn.dot_product_attention(q, k, v, **how, **route.options)

    np.testing.assert_allclose(value_gradients(attend, jnp.bfloat16).astype(np.float32), 0.25, rtol=1e-5)


@pytest.mark.parametrize("strategy", ["ring", pytest.param("all_gather", marks=pytest.mark.slow)])
def test_and_across_shards(strategy):
    def attend(q, k, v, hidden):
        return splash_attn.context_parallel_attention(
            q, k, v, bias=hidden, axis_name="seq", strategy=strategy
        )

    with jax.set_mesh(make_mesh(seq=2)):
        np.testing.assert_allclose(value_gradients(attend, jnp.float32), 0.25, rtol=1e-5)


@support.on_each_backend
def test_left_padding_and_a_sink_match_plain_attention(route):
    q, k, v = qkv(200)
    padding = np.where((np.arange(200) >= 70) & support.band(200, high=0), 0, -1e9).astype(np.float32)
    sinks = jnp.float32([-1e9, 1])

    def ours(q, k, v, sinks):
        return route(q, k, v, sinks=sinks, bias=padding)[0]

    def plain(q, k, v, sinks):
        # float64 would not round a hidden row's scores away, as float32 does.
        scores = jnp.where(padding.max(-1) < 0, 0, 1).astype(q.dtype)[:, None, None]
        return support.plain(q * scores, k, v, sinks=sinks, bias=padding)[0]

    helpers.assert_matches(
        lambda v, sinks: ours(q, k, v, sinks),
        lambda v, sinks: plain(q.astype(v.dtype), k.astype(v.dtype), v, sinks),
        v,
        sinks,
    )


@support.on_each_backend
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_huge_queries_give_no_nan(route, dtype):
    q, k, v = qkv(160, batch=5, dtype=dtype)
    q *= jnp.asarray([1e4, 1e6, 1e9, 1e12, 1e30], dtype)[:, None, None, None]

    def results(*arrays):
        attend = lambda *x: splash_attn.dot_product_attention(*x, is_causal=True, scale=0.3, **route.options)  # noqa: E731
        out, pull_back = jax.vjp(attend, *arrays)
        return out, pull_back(jnp.ones_like(out))

    assert all(np.isfinite(np.float32(x)).all() for x in jax.tree.leaves(helpers.quick_jit(results, q, k, v)))


@pytest.mark.parametrize("factor", [1e4, 1e6, 1e9])
def test_the_xla_path_keeps_float32_accuracy_at_any_size(factor):
    q, k, v = qkv(160, dtype=jnp.float32)
    route = support.Route("xla")
    helpers.assert_matches(
        lambda v: route(q * factor, k, v),
        lambda v: support.plain((q * factor).astype(v.dtype), k.astype(v.dtype), v),
        v,
    )


@support.on_each_backend
@pytest.mark.parametrize(
    ("dtype", "largest"), [(jnp.float32, 100), pytest.param(jnp.bfloat16, 1e4, marks=pytest.mark.slow)]
)
def test_the_bar_holds_at_the_largest_logits_that_it_is_promised_for(route, dtype, largest):
    q, k, v = qkv(160, dtype=dtype)
    q *= float(largest / np.abs(np.einsum("bqhd,bkhd->bhqk", np.float32(q), np.float32(k))).max())
    support.assert_accurate(route, (q, k, v))
