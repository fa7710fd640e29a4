"""Inputs on which attention kernels have given wrong numbers. Each runs on every back end."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splash_attn
from splash_attn import BlockSizes, CausalMask, LocalMask, SegmentIds
from splash_attn.backends import tpu
from splash_attn.backends.gpu import sm90
from splash_attn.core.backend import Kernel, Problem
from splash_attn.masks import schedule
from splash_attn.masks.pattern import Pattern
from tests import helpers
from tests.api import support
from tests.api.support import assert_accurate, band, plain, qkv

pytestmark = pytest.mark.filterwarnings("ignore:.*block.?sizes.*:UserWarning")  # A GPU replaces TPU sizes.
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@support.computing_on_each_route
@pytest.mark.parametrize(
    "lengths", [(1, 1), slow((64, 64)), (197, 197), slow((1000, 1000)), (1, 777)], ids=str
)
def test_any_length(route, lengths):
    assert_accurate(route, qkv(*lengths))


@support.computing_on_each_route
def test_blocks_longer_than_the_sequence(route):
    attend = functools.partial(route, mask=CausalMask((256, 256)), block_sizes=BlockSizes(*[512] * 8))
    assert_accurate(attend, qkv(256), band(256, high=0))


@support.slowly_on_each_route
@pytest.mark.parametrize(("q_len", "block"), [(200, 200), (200, 40), (1, 1)])
def test_query_blocks_off_the_lanes(route, q_len, block):
    sizes = BlockSizes(block, 512, 512, block, 512, 64, block, 512)
    attend = functools.partial(route, mask=CausalMask((q_len, 512), 300), block_sizes=sizes)
    assert_accurate(attend, qkv(q_len, 512), band(q_len, 512, high=300))


@pytest.mark.parametrize("chip", ["v6e", "h100"])
@pytest.mark.parametrize(("q_len", "block"), [(200, 200), (600, 200), (24, 8), (1, 1)])
@pytest.mark.parametrize("is_fused", [False, True])
def test_every_back_end_settles_the_sizes_that_jax_takes(chip, q_len, block, is_fused):
    backend, problem = (
        sm90 if chip == "h100" else tpu,
        Problem(1, q_len, 1024, 8, 2, 128, 128, "bfloat16", 512),
    )
    sizes = backend.resolve_block_sizes(
        BlockSizes(block, 512, 256, block, 8, 8, block, 512, is_fused), None, problem, chip
    )
    kernels = [Kernel.FORWARD, *([Kernel.FUSED] if is_fused else [Kernel.DKV, Kernel.DQ])]
    assert [backend.why_invalid(kernel, sizes, problem, chip) for kernel in kernels] == [None] * len(kernels)
    assert sizes.block_q % 64 == sizes.block_kv_dkv % 64 == 0


@support.computing_on_each_route
def test_padded_keys_do_not_outscore_very_negative_logits(route):
    q, k, v = qkv(700, heads=1)
    assert_accurate(route, (q.at[..., 0].set(10), k.at[..., 0].set(-10), v))


@support.computing_on_each_route
@pytest.mark.parametrize("cause", ["masked row", "unmatched segment", slow("all false")])
def test_rows_that_see_no_key(route, cause):
    allowed = band(256, high=0)
    if cause == "unmatched segment":
        ids = SegmentIds((np.arange(256)[None] >= 200).astype(np.int32), np.zeros((1, 256), np.int32))
        attend = functools.partial(route, mask=CausalMask((256, 256)), segment_ids=ids)
        allowed[200:] = False
    else:
        allowed[5 if cause == "masked row" else ...] = False
        attend = functools.partial(route, mask=allowed)
    found = helpers.assert_matches(attend, functools.partial(plain, allowed=allowed), *qkv(256))
    (out, logsumexp), dq, blind = found["outputs"], found["gradients"][0], ~allowed.any(-1)
    assert not out[:, blind].any() and not dq[:, blind].any() and np.isneginf(logsumexp[:, blind]).all()


@support.on_each_backend
def test_nothing_past_the_lengths_reaches_a_valid_row(route):
    lowest, highest = -(2**31), 2**31 - 1
    q_lengths, kv_lengths = np.int32([[130, 200, 50, highest, lowest, 9], [200, 77, 0, highest, 9, lowest]])
    q_valid, kv_valid = (np.arange(200) < lengths[:, None] for lengths in (q_lengths, kv_lengths))

    def poisoned(q, k, v):
        poisons = ((q, q_valid, jnp.nan), (k, kv_valid, jnp.inf), (v, kv_valid, jnp.nan))
        arrays = (
            x + jnp.where(valid[..., None, None], 0, poison).astype(x.dtype) for x, valid, poison in poisons
        )
        return route(*arrays, query_seq_lengths=q_lengths, key_value_seq_lengths=kv_lengths)

    assert_accurate(poisoned, qkv(200, batch=6), q_valid[:, None, :, None] & kv_valid[:, None, None, :])


@support.computing_on_each_route
def test_a_window_of_three_and_zero_holds_four_keys(route):
    zeros, identity = (
        jnp.zeros((1, 256, 1, 64), jnp.bfloat16),
        jnp.eye(256, dtype=jnp.bfloat16)[None, :, None],
    )
    window = (
        {"mask": LocalMask((256, 256), (3, 0), 0)}
        if route.entry == "splash"
        else {"local_window_size": (3, 0)}
    )
    weights = np.asarray(route(zeros, zeros, identity, **window)[0][0, :, 0], np.float32)
    np.testing.assert_array_equal(weights[3:], band(256, low=-3, high=0)[3:] / 4)


@support.computing_on_each_route
@pytest.mark.parametrize("offset", [slow(0), slow(384), -64])
def test_causal_alignment_with_fewer_queries(route, offset):
    uses_flag = offset == 0 and route.entry == "dot_product"
    causal = {"is_causal": True} if uses_flag else {"mask": CausalMask((128, 512), offset)}
    assert_accurate(functools.partial(route, **causal), qkv(128, 512), band(128, 512, high=offset))


@support.on_each_backend
def test_padding_mask_is_never_broadcast(route):
    def attend(mask, *arrays):
        return route(*arrays, mask=mask)

    mask = (np.arange(150) < np.array([[150], [1], [70], [129]]))[:, None, None]
    assert_accurate(functools.partial(attend, jnp.asarray(mask)), qkv(150, batch=4), mask)

    length = 65536
    long = [jax.ShapeDtypeStruct((4, length, 1, 64), jnp.bfloat16)] * 3
    step = jax.grad(lambda *args: attend(*args)[0].astype(jnp.float32).sum(), (1, 2, 3))
    jaxpr = jax.make_jaxpr(step)(jax.ShapeDtypeStruct((4, 1, 1, length), bool), *long).jaxpr
    results = [result.aval for equation in support.equations(jaxpr) for result in equation.outvars]
    assert max(np.prod(getattr(result, "shape", ())) for result in results) < length**2 / 8


@support.on_each_backend
def test_float32_bias_with_bfloat16_inputs(route):
    arrays = (*qkv(150), helpers.normal(3, (1, 2, 150, 150)).at[:, :, :, 7].set(-jnp.inf))
    helpers.assert_matches(
        functools.partial(splash_attn.dot_product_attention, scale=1, **route.options),
        lambda q, k, v, bias: plain(q, k, v, bias=bias)[0],
        *arrays,
    )


@support.computing_on_each_route
@pytest.mark.parametrize(
    ("dim", "dim_v", "dtype"),
    [
        (40, 40, "float16"),
        slow(64, 64, "float16"),
        slow(64, 64, "float32"),
        slow(72, 72, "bfloat16"),
        slow(96, 96, "bfloat16"),
        slow(256, 256, "bfloat16"),
        slow(192, 128, "bfloat16"),
        (192, 128, "float32"),
    ],
)
def test_head_dims_and_dtypes(route, dim, dim_v, dtype):
    arrays, mask = qkv(160, kv_heads=1, dim=dim, dim_v=dim_v, dtype=dtype), CausalMask((160, 160))
    assert_accurate(functools.partial(route, mask=mask), arrays, mask[:, :])


def check_sinks(route, arrays):
    length, heads = arrays[0].shape[1:3]
    helpers.assert_matches(
        lambda q, k, v, sinks: route(q, k, v, CausalMask((length, length)), sinks=sinks)[0],
        lambda q, k, v, sinks: plain(q, k, v, band(length, high=0), sinks)[0],
        *arrays,
        helpers.normal(3, (heads,), jnp.bfloat16) + 3,
    )


@support.computing_on_each_route
def test_sink_gradient(route):
    check_sinks(route, qkv(384, heads=8, kv_heads=2))


@support.slowly_on_each_route
def test_sink_gradient_over_many_rows(route):
    check_sinks(route, qkv(2048, heads=8, dim=128))


@support.computing_on_each_route
def test_logsumexp_is_float32_accurate_and_has_its_true_gradient(route):
    arrays = qkv(200)
    found = helpers.assert_matches(
        lambda *arrays: route(*arrays, cap=5.0)[1], lambda *arrays: plain(*arrays, cap=5.0)[1], *arrays
    )
    assert np.abs(found["gradients"][0]).max() > 0.1 and not found["gradients"][2].any()
    wide = plain(*(x.astype(jnp.float32) for x in arrays), cap=5.0)[1]
    np.testing.assert_allclose(found["outputs"], wide, rtol=0, atol=1e-4)


@support.computing_on_each_route
def test_fused_dq_is_as_accurate_as_split_over_256_key_blocks(route):
    q, k, v = qkv(128, 256 * 128, heads=1)
    cotangent = helpers.normal(3, q.shape, q.dtype)

    @functools.partial(jax.jit, static_argnums=0)
    def dq(attend, q, k, v):
        return jax.vjp(lambda q: attend(q, k, v)[0], q)[1](cotangent.astype(q.dtype))[0].astype(jnp.float32)

    def error(is_fused):
        sizes = BlockSizes(*[128] * 8, use_fused_bwd_kernel=is_fused)
        return np.linalg.norm(dq(functools.partial(route, block_sizes=sizes), q, k, v) - wide)

    wide = dq(plain, *(x.astype(jnp.float32) for x in (q, k, v)))
    assert (
        error(is_fused=True) <= 1.05 * error(is_fused=False) <= 2 * np.linalg.norm(dq(plain, q, k, v) - wide)
    )


def documents(length, order):
    """int32 `[2, length]`: 16 documents of unequal lengths, cut differently in each row."""
    rng = np.random.default_rng(len(order))
    cuts = np.arange(1, 16) * (length // 16) + rng.integers(-length // 64, length // 64, (2, 15))
    numbers = (np.arange(length)[:, None] >= cuts[:, None, :]).sum(-1)
    labels = {
        "sorted": np.arange(16),
        "unsorted": rng.permutation(16),
        "reused ids": np.arange(16) % 3 * 1000,
    }
    return labels[order][numbers].astype(np.int32)


def check_documents(route, length):
    """The loss uses a sample of the rows, so that plain attention needs only those."""
    rows, arrays, traces = np.arange(5, length, length // 128, np.int32), qkv(length, batch=2, heads=1), []
    cotangent = helpers.normal(3, (2, len(rows), 1, 64), jnp.bfloat16)

    def results(attend, *arrays):
        out, pull_back = jax.vjp(attend, *arrays)
        return out, *pull_back(cotangent.astype(out.dtype))

    @jax.jit
    def ours(ids, *arrays):
        traces.append(ids)
        mask = CausalMask((length, length))
        return results(lambda *arrays: route(*arrays, mask, SegmentIds(ids, ids))[0][:, rows], *arrays)

    @jax.jit
    def expected(allowed, *arrays):
        return results(lambda q, k, v: plain(q[:, rows], k, v, allowed)[0], *arrays)

    for order in ("sorted", "unsorted", "reused ids"):
        ids = documents(length, order)
        allowed = support.same_segment(ids[:, rows], ids) & (np.arange(length) <= rows[:, None])
        with jax.enable_x64(True):
            exact = jax.device_get(expected(allowed, *(np.asarray(x).astype(np.float64) for x in arrays)))
        for compared in zip(ours(ids, *arrays), expected(allowed, *arrays), exact, strict=True):
            helpers.assert_meets_bar(*compared, name=order)
    assert len(traces) == 1


@support.computing_on_each_route
def test_traced_documents(route):
    check_documents(route, 1024)


@support.slowly_on_each_route
def test_traced_documents_at_length(route):
    check_documents(route, 16384)


@pytest.mark.parametrize("order", ["sorted", "unsorted"])
def test_work_falls_with_the_documents(order):
    @jax.jit
    def live_tiles(ids):
        pattern = Pattern(16384, 16384, segments=SegmentIds(ids, ids))
        return schedule.schedule_by_query(pattern, 128, 128).live_tiles

    assert np.max(live_tiles(documents(16384, order)[:, None])) < 128 * 128 / 12


@pytest.mark.parametrize("soft_cap", [None, 30.0])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_learned_scale_is_as_exact_as_a_fixed_one(dtype, soft_cap):
    q, k, v = jax.random.normal(jax.random.key(0), (3, 1, 256, 2, 64))
    q, k = (x / jnp.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    q, k, v = (x.astype(dtype) for x in (q, k, v))

    def attend(scale, wide=dtype):
        qkv = (x.astype(wide) for x in (q, k, v))
        return splash_attn.dot_product_attention(*qkv, scale=scale, logits_soft_cap=soft_cap).astype("f")

    exact = attend(100.0, jnp.float32)
    assert abs(jax.jit(attend)(100.0) - exact).max() <= 1.1 * abs(attend(100.0) - exact).max()
    slope = jax.jit(jax.grad(lambda scale, wide: (attend(scale, wide) ** 2).sum()), static_argnums=1)
    for scale in (0.0, 10.0):
        np.testing.assert_allclose(slope(scale, dtype), slope(scale, jnp.float32), rtol=0.03, atol=0.02)
