"""Keys and values of batch 1, and unmapped ones, under many rows of queries."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splash_attn
from splash_attn import LocalMask, MultiHeadMask, SegmentIds
from tests import helpers
from tests.api import support
from tests.plain import plain_attention

BATCH, HEADS, Q_LEN, KV_LEN = 3, 4, 5, 140
Q_LENGTHS, KV_LENGTHS, OFFSETS = np.int32([[5, 2, 0], [130, 70, 9], [135, 60, 3]])
WINDOWS = MultiHeadMask([LocalMask((Q_LEN, KV_LEN), (20 * head, 9), 60) for head in range(HEADS)])
IDS = SegmentIds(np.arange(BATCH * Q_LEN).reshape(BATCH, Q_LEN) % 2, np.arange(KV_LEN)[None] // 3 % 2)
ROW, KEY, BY_ROW = np.arange(Q_LEN)[:, None], np.arange(KV_LEN), np.s_[:, None, None, None]
CASES = {
    "causal": ({"is_causal": True, "query_offset": 135}, KEY <= ROW + 135),
    "by row and head": (
        {"mask": WINDOWS, "segment_ids": IDS, "query_offset": OFFSETS, "is_causal": True},
        WINDOWS[:, :, :] & support.same_segment(*IDS) & (ROW + OFFSETS[BY_ROW] >= KEY),
    ),
    "lengths": (
        {"query_seq_lengths": Q_LENGTHS, "key_value_seq_lengths": KV_LENGTHS},
        (Q_LENGTHS[BY_ROW] > ROW) & (KV_LENGTHS[BY_ROW] > KEY),
    ),
}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def operands():
    q, k, v = support.qkv(Q_LEN, KV_LEN, batch=BATCH, heads=HEADS, kv_heads=2)
    return q, k[:1], v[:1]


@pytest.mark.parametrize("backend", ["xla", slow("tpu"), pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", [slow("causal"), "by row and head", "lengths"])
def test_results_are_those_of_repeated_keys(backend, case):
    options, allowed = CASES[case]
    is_valid = (options.get("query_seq_lengths", np.full(1, Q_LEN))[:, None, None] > ROW)[..., None]

    def ours(q, k, v, bias, sinks):
        if case == "lengths":
            q, k, v = jnp.where(is_valid, q, jnp.nan), k.at[:, 130:].set(jnp.nan), v.at[:, 130:].set(jnp.nan)
        return support.Route(backend)(q, k, v, bias=bias, sinks=sinks, **options)

    def plain(q, k, v, bias, sinks):
        k, v = (jnp.repeat(x, BATCH, 0) for x in (k, v))
        out, logsumexp = plain_attention(q, k, v, allowed, sinks, scale=1.0, bias=bias)[:2]
        return out, jnp.where(is_valid[..., 0], logsumexp, -jnp.inf)

    bias, sinks = helpers.normal(3, (HEADS, Q_LEN, KV_LEN)), helpers.normal(4, (HEADS,))
    helpers.assert_matches(ours, plain, *operands(), bias, sinks)


@pytest.mark.parametrize("operand", [1, 2])
def test_a_nan_reaches_only_the_rows_whose_length_takes_it_in(operand):
    @jax.jit
    def step(q, k, v):
        attend = functools.partial(splash_attn.dot_product_attention, key_value_seq_lengths=KV_LENGTHS)
        out, pull_back = jax.vjp(attend, q, k, v)
        return out, pull_back(jnp.ones_like(out))[0]

    arrays = list(operands())
    clean = step(*arrays)
    arrays[operand] = arrays[operand].at[0, 100, 0, 3].set(jnp.nan)  # Only the first row is that long.
    for found, wanted in zip(step(*arrays), clean, strict=True):
        assert np.isnan(found[0, :, :2]).any(-1).all()
        np.testing.assert_array_equal(found[0, :, 2:], wanted[0, :, 2:])
        np.testing.assert_array_equal(found[1:], wanted[1:])


def calls(attend, *arrays):
    step = jax.grad(lambda *arrays: attend(*arrays).astype(jnp.float32).sum(), (0, 1, 2))
    return [(row.batch, row.q_heads, row.kv_heads) for row in splash_attn.explain(step, *arrays, chip="v6e")]


@pytest.mark.parametrize("case", CASES)
def test_the_kernels_get_one_copy(case):
    attend = functools.partial(splash_attn.dot_product_attention, **CASES[case][0])
    assert calls(attend, *operands()) == [(1, BATCH * HEADS, 2)]


def test_vmap_shares_the_keys_that_it_does_not_map():
    q, k, v = support.qkv(Q_LEN, KV_LEN, batch=2, heads=HEADS, kv_heads=2, dtype=jnp.float32)
    queries = jnp.stack([q, -q, 2 * q], axis=1)
    ours, theirs = (
        jax.vmap(f, (1, None, None))
        for f in (splash_attn.dot_product_attention, jax.nn.dot_product_attention)
    )
    assert calls(ours, queries, k, v) == [(2, 3 * HEADS, 2)]
    np.testing.assert_allclose(*(helpers.quick_jit(f, queries, k, v) for f in (ours, theirs)), atol=1e-5)


def test_a_bias_larger_than_the_keys_is_not_repeated_in_their_place():
    q, k, v = support.qkv(512, batch=BATCH, dim=8)
    attend = functools.partial(splash_attn.dot_product_attention, bias=jnp.zeros((2, 512, 512)))
    assert calls(attend, q, k[:1], v[:1]) == [(BATCH, 2, 2)]
