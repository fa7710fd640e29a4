"""Forward mode and higher derivatives: their values, and which passes they run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import splash_attn
from tests import helpers
from tests.api import support
from tests.plain import plain_attention
from tests.sharding.meshes import slow

gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)
Q_LEN, KV_LEN, HEADS = 150, 200, 4


def tangent_of(attend, moving=None):
    """Of a function of some arrays and then their tangents. Only those numbered in `moving` have one."""

    def run(arrays, tangents):
        numbers = range(len(arrays)) if moving is None else moving

        def of_moving(*own):
            return attend(*(dict(enumerate(arrays)) | dict(zip(numbers, own, strict=True))).values())

        return jax.jvp(of_moving, *([each[n] for n in numbers] for each in (arrays, tangents)))

    return run


def along(arrays):
    return tuple(helpers.normal([7, i], x.shape, x.dtype) for i, x in enumerate(arrays))


def assert_tangents_accurate(ours, plain, arrays, moving=None):
    both = (tangent_of(attend, moving) for attend in (ours, plain))
    helpers.assert_matches(*both, arrays, along(arrays), gradients=False)


def slanted(slopes, table):
    return lambda score, b, h, q, kv: score * (1 + slopes[h] / 4) + table[kv - q + Q_LEN]


IDS = np.int32([np.arange(KV_LEN) // 70, np.arange(KV_LEN) // 130])
RANDOM = np.random.default_rng(0).random((HEADS, Q_LEN, KV_LEN)) < 0.5
DROPOUT = {"dropout_rate": 0.25, "dropout_rng": jax.random.key(1)}


def dropout_gains():
    zeros = (jnp.zeros((2, length, HEADS, 8)) for length in (Q_LEN, KV_LEN))
    identity = jnp.broadcast_to(jnp.eye(KV_LEN)[:, None], (2, KV_LEN, HEADS, KV_LEN))
    attend = functools.partial(splash_attn.dot_product_attention, implementation="xla", **DROPOUT)
    return np.asarray(helpers.quick_jit(attend, *zeros, identity).swapaxes(1, 2) > 0) / 0.75


def case(name):
    """Further arrays, and what they make of our arguments and of plain attention's."""
    window = support.band(Q_LEN, KV_LEN, low=-40, high=-3)
    segments = support.same_segment(IDS[:, :Q_LEN], IDS)
    gains = dropout_gains() if name == "dropout" else None
    return {
        "full": ((), lambda: ({}, {})),
        "window": (
            (),
            lambda: ({"mask": splash_attn.LocalMask(window.shape, (37, 0), -3)}, {"allowed": window}),
        ),
        "segments and stored tiles": (
            (),
            lambda: (
                {"mask": RANDOM, "segment_ids": splash_attn.SegmentIds(IDS[:, :Q_LEN], IDS)},
                {"allowed": RANDOM & segments},
            ),
        ),
        "soft cap and sinks": (
            [(HEADS,)],
            lambda sinks: ({"logits_soft_cap": 2.0, "sinks": sinks}, {"cap": 2.0, "sinks": sinks}),
        ),
        "dropout": ((), lambda: (DROPOUT, {"gains": gains})),
        "bias": (
            [(1, HEADS, Q_LEN, KV_LEN)],
            lambda bias: (
                {"bias": bias, "is_causal": True},
                {"bias": bias, "allowed": support.band(Q_LEN, KV_LEN, high=0)},
            ),
        ),
        "score_mod": ([(HEADS,), (Q_LEN + KV_LEN,)], lambda *x: ({"score_mod": slanted(*x)},) * 2),
    }[name]


CASES = ["full", "window", "segments and stored tiles", "soft cap and sinks", "dropout", "bias", "score_mod"]
KERNELS = [slow("tpu"), gpu("hopper"), gpu("ampere")]


def check_case(backend, name, moving=None, dtype=jnp.bfloat16):
    shapes, arguments = case(name)

    def ours(q, k, v, *others):
        how = support.Route(backend).options | arguments(*others)[0]
        return splash_attn.dot_product_attention(q, k, v, return_residual=True, **how)

    def plain(q, k, v, *others):
        return plain_attention(q, k, v, **arguments(*others)[1])[:2]

    q, k, v = support.qkv(Q_LEN, KV_LEN, batch=2, heads=HEADS, kv_heads=2, dtype=dtype)
    others = (helpers.normal([3, i], shape) for i, shape in enumerate(shapes))
    assert_tangents_accurate(ours, plain, (q * 8, k, v, *others), moving)


@pytest.mark.parametrize("backend", ["xla", "tpu"])
@pytest.mark.parametrize("name", [x if x in ("soft cap and sinks", "score_mod") else slow(x) for x in CASES])
def test_tangents_on_a_cpu(backend, name):
    check_case(backend, name)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.float32])
def test_tangents_of_other_dtypes_in_the_tpu_kernels(dtype):
    check_case("tpu", "bias", dtype=dtype)


@pytest.mark.parametrize("backend", KERNELS[1:])
@pytest.mark.parametrize("name", CASES)
def test_tangents_in_the_kernels(backend, name):
    check_case(backend, name)


@pytest.mark.parametrize("backend", [slow("xla"), *KERNELS])
@pytest.mark.parametrize("moving", [[0], [1], [2], [3]], ids=["q", "k", "v", "bias"])
def test_one_tangent_alone(backend, moving):
    check_case(backend, "bias", moving)


@pytest.mark.parametrize("backend", ["xla", *KERNELS])
def test_nan_past_the_lengths_reaches_no_tangent(backend):
    q_lengths, kv_lengths = np.int32([100, 0]), np.int32([130, 200])
    arrays = support.qkv(Q_LEN, KV_LEN, batch=2)

    def run(fill, arrays, tangents):
        def filled(array, lengths):
            return jnp.where((np.arange(array.shape[1]) < lengths[:, None])[..., None, None], array, fill)

        lengths = {"query_seq_lengths": q_lengths, "key_value_seq_lengths": kv_lengths}
        attend = functools.partial(support.Route(backend), sinks=jnp.ones(2), **lengths)
        given = (tuple(map(filled, each, (q_lengths, kv_lengths, kv_lengths))) for each in (arrays, tangents))
        return jax.jvp(attend, *given)[1]

    clean, poisoned = (jax.jit(run)(jnp.bfloat16(fill), arrays, along(arrays)) for fill in (0, np.nan))
    assert all(np.isfinite(np.float32(x)).all() and np.any(x) for x in clean)
    jax.tree.map(np.testing.assert_array_equal, poisoned, clean)


@pytest.mark.parametrize(
    "how", [slow({}), slow(support.Route("tpu").options), gpu({}, id="default on a gpu")]
)
def test_check_grads_of_order_two(how):
    """Small, and with a step that suits float32, or the finite differences would be the ones to err."""
    attend = jax.jit(functools.partial(splash_attn.dot_product_attention, is_causal=True, **how))
    check_grads(attend, support.qkv(8, heads=1, dim=16, dtype=jnp.float32), 2, ["fwd", "rev"], eps=3e-3)


def square(arrays):
    return sum(jnp.square(x.astype(jnp.float32)).sum() for x in jax.tree.leaves(arrays))


def jvp(function):
    return lambda *x: jax.jvp(function, x, tuple(map(jnp.cos, x)))


def grad(function):
    return lambda *x: jax.grad(lambda x: square(function(*x)))(x)


def linearized(function):
    return lambda *x: jax.linearize(function, *x)[1](*map(jnp.cos, x))


def transposed_jvp(function):
    def run(*x):
        return jax.linear_transpose(lambda *t: jax.jvp(function, x, t)[1], *x)(jnp.cos(x[0]))

    return run


def jacfwd(function):
    return lambda q, k, v: jax.jacfwd(lambda gains: function(q * gains[0], k + gains[1] * v, v))(
        jnp.ones(2, q.dtype)
    )


def gauss_newton(function):
    def run(*x):
        _, push = jax.linearize(function, *x)
        return jax.linear_transpose(push, *x)(push(*map(jnp.cos, x)))

    return run


def mean_flow(function):
    def error(*x):
        out, tangent = jvp(function)(*x)
        return out - jax.lax.stop_gradient(tangent)

    return grad(error)


def in_custom_jvp(function):
    wrapped = jax.custom_jvp(lambda *x: function(*x))
    wrapped.defjvp(functools.partial(jax.jvp, function))
    return wrapped


def scanned(function):
    return lambda q, k, v: jax.lax.scan(lambda q, _: (function(q, k, v), None), q, length=2)[0]


def vmapped(function):
    return lambda q, k, v: jax.vmap(function, (0, None, 1))(jnp.stack([q, -q]), k, jnp.stack([v, k], 1)).sum(
        0
    )


SAVE = jax.checkpoint_policies.save_only_these_names(splash_attn.RESIDUAL_CHECKPOINT_NAME)
saving = functools.partial(jax.checkpoint, policy=SAVE)

# The transforms, from the outermost. Then the passes: forward, tangent, backward, and any higher terms.
PROGRAMS = [
    ([jvp], (0, 1, 0, False)),
    ([jvp, scanned, jax.checkpoint, vmapped], (0, 2, 0, False)),
    ([vmapped, lambda f: lambda *x: jvp(f)(*x)[1]], (0, 1, 0, False)),
    ([grad, in_custom_jvp], (1, 0, 1, False)),
    ([grad, vmapped, in_custom_jvp, scanned], (2, 0, 2, False)),
    ([grad, scanned, jax.checkpoint, in_custom_jvp], (4, 0, 2, False)),
    ([grad, in_custom_jvp, scanned, saving], (2, 0, 2, False)),
    ([transposed_jvp], (1, 0, 1, False)),
    ([linearized], (1, 1, 0, False)),
    ([jacfwd], (1, 1, 0, False)),
    ([gauss_newton], (1, 1, 1, False)),
    ([mean_flow], (0, 1, 1, False)),
    ([mean_flow, jax.jit, scanned], (0, 2, 2, False)),
    ([mean_flow, scanned, jax.checkpoint], (2, 2, 2, False)),
    ([mean_flow, scanned, saving, vmapped], (0, 2, 2, False)),
    ([jvp, grad], (0, 1, 1, True)),
    ([grad, grad], (1, 0, 2, True)),
    ([grad, jvp], (0, 1, 2, True)),
    ([jvp, jvp], (0, 3, 0, True)),
    ([grad, linearized, vmapped], (1, 1, 1, True)),
    ([grad, jvp, grad], None),
]


def composed(transforms, function):
    return functools.reduce(lambda inner, transform: transform(inner), reversed(transforms), function)


def name_of(value):
    return " of ".join(getattr(x, "__name__", "saving") for x in value) if isinstance(value, list) else ""


@pytest.mark.parametrize(("transforms", "passes"), [x for x in PROGRAMS if x[1]], ids=name_of)
def test_which_passes_run(transforms, passes):
    program = composed(transforms, lambda *x: splash_attn.dot_product_attention(*x, is_causal=True))
    rows = splash_attn.explain(program, *support.qkv(16, dim=8), chip="cpu")
    each = [
        (x.forward_passes - x.tangent_passes, x.tangent_passes, x.backward_passes, x.has_higher_terms)
        for x in rows
    ]
    assert tuple(np.sum(each, axis=0)) == passes


@pytest.mark.parametrize(
    "transforms", [x if x in ([mean_flow], [jacfwd]) else slow(x) for x, _ in PROGRAMS], ids=name_of
)
def test_programs_match_plain_attention(transforms):
    def ours(q, k, v):
        return splash_attn.dot_product_attention(q, k, v, is_causal=True, sinks=k[0, 0, :, 0])

    def plain(q, k, v):
        return plain_attention(q, k, v, support.band(16, high=0), k[0, 0, :, 0])[0]

    arrays = support.qkv(16, dim=8, dtype=jnp.float32)
    found, wanted = (helpers.quick_jit(composed(transforms, x), *arrays) for x in (ours, plain))
    for array, reference in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
        np.testing.assert_allclose(array, reference, atol=1e-5 * np.abs(reference).max())


def test_explain_says_where_each_derivative_runs():
    attend = functools.partial(splash_attn.dot_product_attention, implementation="cudnn_only")
    rows = splash_attn.explain(jvp(grad(attend)), *support.qkv(128), chip="a100")
    assert (rows[0].backend, rows[0].tangent_backend) == ("cuDNN", "xla")
    assert "Tangents in 1 of 1 forward passes, on XLA, because" in str(rows)
    assert "no tangent pass" in str(rows) and "higher derivative's own terms run on XLA" in str(rows)
