"""tokamax's interface against plain attention. `make test-maxtext` also holds it against tokamax itself."""

import dataclasses
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import splash_attn
from splash_attn.compat import tokamax
from splash_attn.compat.tokamax import ring_attention_kernel as ring
from splash_attn.compat.tokamax import splash_attention_kernel as splash
from splash_attn.compat.tokamax import splash_attention_mask as masks
from tests.helpers import assert_matches, normal, quick_jit

pytestmark = pytest.mark.filterwarnings("ignore:splash_attn.*names no chip")

LENGTH, HEADS = 128, 4
SHAPE = (LENGTH, LENGTH)
CAUSAL = masks.CausalMask(SHAPE)
IDS = np.arange(LENGTH, dtype=np.int32) // 50
SAME_DOCUMENT = IDS[:, None] == IDS
SPARSE = masks.make_random_mask(SHAPE, 0.7, seed=0) | np.eye(LENGTH, dtype=bool)
BY_QUERY = jax.P(None, "seq")


def config(**fields):
    return splash.SplashConfig(None, None, **fields)


def operands():
    return normal(0, (HEADS, LENGTH, 16)) / 4, normal(1, (2, LENGTH, 16)), normal(2, (2, LENGTH, 8))


def plain(pairs, q, k, v, sinks=None, *, scale=1.0, cap=None):
    """Returns what a kernel does with `save_residuals`."""
    k, v = (jnp.repeat(x, HEADS // len(x), axis=0) for x in (k, v))
    logits = scale * jnp.einsum("hqd,hkd->hqk", q, k)
    logits = jnp.where(pairs, cap * jnp.tanh(logits / cap) if cap else logits, -jnp.inf)
    if sinks is not None:
        logits = jnp.concatenate([logits, jnp.broadcast_to(sinks[:, None, None], (*q.shape[:2], 1))], axis=-1)
    stats = {"logsumexp": jax.nn.logsumexp(logits, -1), "max_logits": logits.max(-1)}
    return jax.nn.softmax(logits)[..., : k.shape[1]] @ v, jax.lax.stop_gradient(stats)


def sequence_mesh(shards):
    return jax.sharding.Mesh(jax.devices()[:shards], ("seq",))


def over_queries(kernel, spec, mesh, **options):
    def attend(kernel, q, k, v):
        return kernel(q, k, v, **options)

    specs = (spec, BY_QUERY, jax.P(), jax.P())
    return functools.partial(jax.shard_map(attend, mesh=mesh, in_specs=specs, out_specs=BY_QUERY), kernel)


def test_the_interpreted_kernels_with_segments_sinks_a_cap_and_statistics():
    sizes = dataclasses.replace(splash.SplashConfig.get_default(), interpret=True, attn_logits_soft_cap=2.0)
    kernel = splash.make_splash_mha_single_device(CAUSAL, config=sizes)
    assert_matches(
        lambda q, k, v, sinks: kernel(q, k, v, splash.SegmentIds(IDS, IDS), sinks, save_residuals=True),
        functools.partial(plain, CAUSAL[:, :] & SAME_DOCUMENT, cap=2.0),
        *(*operands(), normal(3, HEADS)),
    )


def test_a_traced_mask_for_each_batch_row_with_one_kv_head():
    q, k, v = operands()
    pairs = np.stack([SPARSE, SPARSE.T])
    assert_matches(
        lambda q, k, v: jax.vmap(lambda mask: splash.make_dynamic_splash_mqa(mask)(q, k, v))(pairs),
        lambda q, k, v: jax.vmap(lambda mask: plain(mask, q, k[None], v[None])[0])(pairs),
        *(q, k[0], v[0]),
    )


def test_queries_scaled_for_base_2():
    prescaled = config(q_prescaled_log2e=True, attn_logits_soft_cap=2.0)
    kernel = splash.make_splash_mha_single_device(SPARSE, config=prescaled, save_residuals=True)
    assert_matches(kernel, functools.partial(plain, SPARSE, scale=math.log(2), cap=2.0), *operands())


def test_an_estimate_of_the_max_logit_changes_nothing_even_when_it_is_far_off():
    kernel = splash.make_splash_mha_single_device(CAUSAL, save_residuals=True)
    attend = functools.partial(kernel, max_logit_value=jnp.full(HEADS, 500.0))
    assert_matches(attend, functools.partial(plain, CAUSAL[:, :]), *operands(), gradients=False)


def test_a_query_that_sees_no_key_has_mask_value_as_its_statistics():
    kernel = splash.make_splash_mha_single_device(masks.CausalMask(SHAPE, -1), mask_value=-1e30)
    out, stats = quick_jit(functools.partial(kernel, save_residuals=True), *operands())
    assert not out[:, 0].any() and all((x[:, 0] == np.float32(-1e30)).all() for x in stats.values())


@pytest.mark.parametrize("dynamic", [False, True])
def test_queries_split_over_a_mesh(dynamic):
    mesh = sequence_mesh(2)
    if dynamic:
        kernel, spec = splash.make_dynamic_splash_mha(jnp.asarray(SPARSE), mesh=mesh, mask_spec=jax.P("seq"))
    else:
        kernel = splash.make_splash_mha(SPARSE, q_seq_shards=2)
        spec = kernel.manual_sharding_spec(jax.NamedSharding(mesh, jax.P("seq")))
    assert_matches(over_queries(kernel, spec, mesh), lambda *qkv: plain(SPARSE, *qkv)[0], *operands())


def test_dropout_draws_as_dot_product_attention_does_however_the_queries_are_split():
    key, (q, k, v) = jax.random.key(7), operands()
    kernel = splash.make_splash_mha(CAUSAL, config=config(dropout_rate=0.25), q_seq_shards=2)
    # As MaxText does, with one spec for the whole kernel.
    split = quick_jit(over_queries(kernel, jax.P("seq"), sequence_mesh(2), prng_key=key), q, k, v)
    whole = quick_jit(functools.partial(kernel, prng_key=key), q, k, v)
    options = {"scale": 1.0, "is_causal": True, "dropout_rate": 0.25, "dropout_rng": key}
    attend = functools.partial(splash_attn.dot_product_attention, **options)
    expected = quick_jit(attend, *(x.swapaxes(0, 1) for x in (q, k, v))).swapaxes(0, 1)
    np.testing.assert_allclose([split, whole], [expected, expected], atol=1e-5)
    assert np.abs(expected - plain(CAUSAL[:, :], q, k, v)[0]).max() > 0.1


def in_a_ring(mask, shards, indexer_mask=None, **options):
    kernel = ring.make_ring_attention(
        mask, is_mqa=False, ring_axis="seq", q_seq_shards=shards, kv_seq_shards=shards, **options
    )

    def attend(kernel, q, k, v, ids, indexer_mask):
        return kernel(q, k, v, ring.SegmentIds(ids, ids), None, indexer_mask)

    specs = (kernel.manual_sharding_spec(), *[BY_QUERY] * 3, jax.P("seq"), jax.P("seq"))
    mapped = jax.shard_map(attend, mesh=sequence_mesh(shards), in_specs=specs, out_specs=BY_QUERY)
    return lambda q, k, v: mapped(kernel, q, k, v, IDS, indexer_mask)


def reordered(mask, order):
    mask.q_sequence = mask.kv_sequence = order
    return mask


def zigzag(length, shards):
    return splash_attn.balance_sequence(np.arange(length), shards, axis=0)


@pytest.mark.parametrize(
    "mask",
    [
        masks.NumpyMask(SPARSE),
        reordered(masks.CausalMask(SHAPE), zigzag(LENGTH, 2)),
        pytest.param(reordered(masks.CausalMask(SHAPE), np.arange(LENGTH)[::-1]), marks=pytest.mark.slow),
    ],
    ids=["array", "zigzag", "reversed"],
)
def test_ring(mask):
    expected = functools.partial(plain, mask[:, :] & SAME_DOCUMENT)
    assert_matches(in_a_ring(mask, 2, save_residuals=True), expected, *operands())


def test_ring_with_maxtexts_additive_indexer_mask():
    mask = reordered(masks.CausalMask(SHAPE), zigzag(LENGTH, 2))
    attend = in_a_ring(mask, 2, np.where(SPARSE, 0, splash.DEFAULT_MASK_VALUE))
    assert_matches(attend, lambda *qkv: plain(mask[:, :] & SPARSE & SAME_DOCUMENT, *qkv)[0], *operands())


def test_a_zigzag_ring_never_visits_pairs(monkeypatch):
    monkeypatch.setattr(masks.Mask, "_freeze", lambda _: pytest.fail("read pair by pair"))
    mask = reordered(masks.CausalMask((2**18, 2**18)), zigzag(2**18, 8))
    ring.make_ring_attention(mask, is_mqa=False, ring_axis="seq", q_seq_shards=8, kv_seq_shards=8)


@pytest.mark.parametrize("is_ring", [False, True])
def test_the_cost_estimates_and_the_checkpoint_name_reach_the_program(is_ring):
    costs = {
        f"{name}_cost_estimate": pl.CostEstimate(flops=flops, transcendentals=0, bytes_accessed=0)
        for name, flops in (("fwd", 1234567), ("bwd", 7654321))
    }
    options = {"config": config(residual_checkpoint_name="context", **costs)}
    attend = (
        in_a_ring(CAUSAL, 2, **options)
        if is_ring
        else splash.make_splash_mha_single_device(CAUSAL, **options)
    )
    traced = jax.jit(jax.grad(lambda *qkv: attend(*qkv).sum())).trace(*operands())
    assert "name=context" in str(traced.jaxpr)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert set(re.findall(r"flops\\22: *(\d+)", text)) == {"1234567", "7654321"}


# These stand in for tokamax's own classes, which are told by their names.
@dataclasses.dataclass(frozen=True)
class SplashConfig:
    block_q: int
    block_kv: int
    attn_logits_soft_cap: float | None = None
    a_later_option: bool = False


@dataclasses.dataclass(frozen=True)
class SegmentIds:
    q: np.ndarray
    kv: np.ndarray


def test_tokamaxs_objects_serve_the_other_entry_points():
    x = operands()[0].swapaxes(0, 1)
    attend = functools.partial(splash_attn.dot_product_attention, x, x, x)
    theirs = attend(segment_ids=SegmentIds(IDS, IDS), block_sizes=SplashConfig(128, 128))
    np.testing.assert_allclose(theirs, attend(segment_ids=IDS), atol=1e-6)
    with pytest.raises(ValueError, match=r"attn_logits_soft_cap=2\.0"):
        attend(block_sizes=SplashConfig(128, 128, attn_logits_soft_cap=2.0))


def call(mask=CAUSAL, config=None, **options):
    return splash.make_splash_mha_single_device(mask, config=config)(*operands(), **options)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: call(config=SplashConfig(128, 128, a_later_option=True)), "a_later_option=True"),
        (lambda: call(config={"block_q": 128}), "config must be"),
        (lambda: call(config=splash.SplashConfig(None, 128)), "block_q"),
        (lambda: call(config=config(fwd_cost_estimate=5)), "fwd_cost_estimate"),
        (lambda: config(dropout_rate=1.0), "dropout_rate"),
        (lambda: config(q_prescaled_log2e=True, use_base2_exp=False), "use_base2_exp"),
        (lambda: call(config=config(dropout_rate=0.1)), "prng_key"),
        (lambda: call(masks.MultiHeadMask([CAUSAL])), r"\[q_len, kv_len\]"),
        (lambda: call(np.zeros(SHAPE)), "bool"),
        (lambda: call(masks.CausalMask((64, 64))), r"\(64, 64\)"),
        (lambda: call(max_logit_value=np.zeros(3)), "max_logit_value"),
        (lambda: call(mask_value=-1.0), "mask_value"),
        (lambda: splash.make_splash_mha(CAUSAL, q_seq_shards=3), "q_seq_shards"),
        (lambda: splash.make_dynamic_splash_mha(SPARSE, mask_spec=jax.P("seq")), "mesh"),
        (lambda: ring.make_ring_attention(CAUSAL, is_mqa=False, ring_axis="seq")(*operands()), "ring_axis"),
        (lambda: in_a_ring(masks.CausalMask((64, 64)), 2)(*operands()), r"\(64, 64\)"),
        (lambda: in_a_ring(CAUSAL, 2, config=config(dropout_rate=0.1))(*operands()), "dropout_rate=0.1"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()


def test_dot_product_attention_with_a_pair_bias_and_several_batch_axes():
    arrays = [normal(seed, shape) for seed, shape in enumerate([*[(2, 3, 12, 2, 8)] * 3, (2, 1, 2, 12, 12)])]
    mask, lengths = normal(4, (2, 3, 1, 1, 12)) > -1, np.array([12, 7, 9])

    def expected(q, k, v, bias):
        logits = 2 * jnp.tanh((jnp.einsum("...qhd,...khd->...hqk", q, k) * 8**-0.5 + bias) / 2)
        weights = jax.nn.softmax(logits, where=mask & (np.arange(12) < lengths[:, None, None, None]))
        return jnp.einsum("...hqk,...khd->...qhd", weights, v)

    options = {
        "mask": mask,
        "key_value_seq_lengths": lengths,
        "logits_soft_cap": 2.0,
        "implementation": "triton",
    }
    assert_matches(functools.partial(tokamax.dot_product_attention, **options), expected, *arrays)


@pytest.mark.parametrize(
    ("name", "backend"), [("triton", "tpu"), (("mosaic", "xla"), "tpu"), ("xla_chunked", "xla")]
)
def test_its_kernels_names_stand_for_ours(name, backend):
    attend, x = (
        functools.partial(tokamax.dot_product_attention, implementation=name),
        jnp.ones((2, 3, 8, 2, 8)),
    )
    assert [(row.backend, row.batch) for row in splash_attn.explain(attend, x, x, x, chip="v6e")] == [
        (backend, 6)
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"implementation": "flash"}, "implementation must be"),
        ({"bias": np.ones((3, 1, 8, 8))}, "bias has batch axes"),
    ],
)
def test_dot_product_mistakes_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        tokamax.dot_product_attention(*[np.ones((2, 8, 2, 8), np.float32)] * 3, **arguments)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("batch", [(4,), (2, 3)])
@pytest.mark.filterwarnings("error")
def test_q_sharding_splits_the_call(kind, batch):
    mesh, x = jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2), normal(0, (*batch, 12, 2, 8))
    sharding = jax.NamedSharding(mesh, jax.P("data", *[None] * len(batch), "model"))
    expected = quick_jit(tokamax.dot_product_attention, x, x, x)
    with jax.set_mesh(mesh):
        x = np.asarray(x)
        found = quick_jit(functools.partial(tokamax.dot_product_attention, q_sharding=sharding), x, x, x)
    assert found.sharding.is_equivalent_to(sharding, found.ndim)
    np.testing.assert_allclose(found, expected, atol=1e-5)
