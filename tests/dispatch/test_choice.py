"""Which back end and chip a call gets, and how often its kernels are traced."""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import tpu as pltpu

import splash_attn
from splash_attn.backends import registry, tpu
from splash_attn.backends.gpu import sm90
from splash_attn.core.backend import Outputs
from splash_attn.support.warn import warn_once
from tests.sharding.meshes import kernels_in, make_mesh, operands, tpu_devices

ARRAYS = operands(128, dim=128, dtype=jnp.bfloat16)


@pytest.fixture
def traced(monkeypatch):
    """Records each trace of a back end's pass, and puts something cheap in place of its kernels."""
    calls = []

    def record(name, inputs, *rest):
        calls.append((name, rest[-1].chip))
        return inputs.differentiated if rest[:-1] else Outputs(inputs.q, inputs.q[..., 0].astype(jnp.float32))

    for package in (tpu, sm90):
        for name in ("forward", "backward"):
            monkeypatch.setattr(package, name, functools.partial(record, name))
    jax.clear_caches()
    warn_once.cache_clear()
    yield calls
    jax.clear_caches()


def step(**how):
    return jax.value_and_grad(lambda *x: splash_attn.dot_product_attention(*x, **how).sum(), (0, 1, 2))


def lower(function, platform, *arrays):
    return jax.jit(function).trace(*(arrays or ARRAYS)).lower(lowering_platforms=(platform,))


def on_device(kind, platform, cores=None):
    device = jax.sharding.AbstractDevice(kind, cores, platform)
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((1,), ("x",), abstract_device=device))


@pytest.mark.parametrize(("platform", "chips"), [("tpu", ["v4"] * 2), ("cuda", ["h100"] * 2), ("cpu", [])])
def test_only_the_platform_being_compiled_for_is_traced(traced, platform, chips):
    lower(step(), platform)
    assert [chip for _, chip in traced] == chips


@pytest.mark.parametrize(
    ("kind", "platform", "chip"),
    [
        ("TPU v5 lite", "tpu", "v5e"),
        ("TPU v5", "tpu", "v5p"),
        ("TPU v6 lite", "tpu", "v6e"),
        ("TPU7x", "tpu", "7x"),
        ("TPU7", "tpu", "7x"),
        ("TPU8i", "tpu", "7x"),
        ("NVIDIA H200", "gpu", "h100"),
    ],
)
def test_a_mesh_names_the_chip_at_trace_time(traced, kind, platform, chip):
    with on_device(kind, platform):
        jax.make_jaxpr(step())(*ARRAYS)
    assert traced == [("forward", chip), ("backward", chip)]


@pytest.mark.libtpu
def test_a_described_device_names_the_chip_at_lowering(traced):
    sharding = jax.sharding.make_single_device_sharding(tpu_devices("v5e:2x2")[0])
    jax.jit(step()).lower(*(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in ARRAYS))
    assert traced == [("forward", "v5e"), ("backward", "v5e")]


@pytest.mark.parametrize(("how", "forwards"), [({}, 1), ({"implementation": "tpu"}, 2)])
def test_each_pass_is_traced_once_under_vmap_remat_and_repetition(traced, how, forwards):
    """With a known target, `checkpoint` traces the plain forward pass before it learns of the gradient."""

    def model(q, k, v):
        for _ in range(3):
            q = jax.checkpoint(jax.vmap(functools.partial(splash_attn.dot_product_attention, **how)))(q, k, v)
        return q.sum()

    lower(jax.value_and_grad(model), "tpu")
    assert [name for name, _ in traced] == ["forward"] * forwards + ["backward"]


def test_eager_calls_do_not_trace_again(traced):
    for _ in range(3):
        step(interpret=True)(*ARRAYS)
    assert traced == [("forward", "v6e"), ("backward", "v6e")]


def test_the_jaxpr_shows_the_kernels_that_are_compiled():
    with on_device("TPU v6 lite", "tpu"):
        traced = jax.jit(jax.vmap(step())).trace(*ARRAYS)
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert len(kernels_in(traced.jaxpr)) == text.count("@tpu_custom_call") >= 2


def looks_up_the_score(score, batch, head, q, kv):
    return jnp.arange(4.0)[score.astype(jnp.int32)]


@pytest.mark.parametrize(
    ("kind", "how", "cause"),
    [
        ("Tesla T4", {}, "cannot run on the Tesla T4"),
        ("NVIDIA H100 80GB HBM3", {"score_mod": looks_up_the_score}, "score_mod"),
    ],
)
def test_falling_back_warns_once_and_a_named_back_end_refuses(traced, kind, how, cause):
    def shapes(length):
        return [jax.ShapeDtypeStruct((1, length, 1, 64), jnp.bfloat16)] * 3

    with on_device(kind, "gpu"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in (8, 16):
            jax.make_jaxpr(step(**how))(*shapes(length))
        with pytest.raises(ValueError, match=f'{cause}.*implementation="xla"'):
            jax.make_jaxpr(step(**how, implementation="gpu"))(*shapes(8))
    assert len(caught) == 1 and cause in str(caught[0].message)
    assert not traced


def test_messages_use_the_manuals_names_for_kernels_and_arguments():
    def reason(chip, dtype=jnp.bfloat16, **how):
        def attend(x):
            return splash_attn.dot_product_attention(x, x, x, **how)

        shape = jax.ShapeDtypeStruct((1, 256, 1, 64), dtype)
        return splash_attn.explain(attend, shape, chip=chip)[0].fallback_reason

    assert reason("h100", score_mod=looks_up_the_score).startswith("the Hopper kernels cannot")
    assert reason("a100", jnp.float32).startswith("the Ampere kernels cannot")
    assert "they lack bias, score_mod" in reason("b200", bias=jnp.zeros((256, 256)))
    with pytest.raises(ValueError, match=r"Hopper kernels cannot run on the a100\. Pass implementation=None"):
        reason("a100", implementation="hopper")


def test_an_early_tpu_takes_the_xla_path(traced):
    with on_device("TPU v3", "tpu"), pytest.warns(UserWarning, match="cannot run on the TPU v3"):
        jax.make_jaxpr(step())(*ARRAYS)
    assert not traced


def test_an_operand_that_the_kernels_do_not_declare_never_reaches_them(traced, monkeypatch):
    entries = [dataclasses.replace(x, features=x.features - {"scoring.soft_cap"}) for x in registry.KERNELS]
    monkeypatch.setattr(registry, "KERNELS", entries)
    with on_device("TPU v5", "tpu"), pytest.warns(UserWarning, match="lack logits_soft_cap"):
        jax.make_jaxpr(step(logits_soft_cap=3.0))(*ARRAYS)
    assert not traced


def test_the_xla_path_warns_when_lowered_for_an_accelerator_only(traced):
    attend = functools.partial(splash_attn.dot_product_attention, score_mod=looks_up_the_score)
    with warnings.catch_warnings(action="error"):
        lower(attend, "cpu")
    with pytest.warns(UserWarning, match="score_mod"):
        lower(attend, "tpu")


@pytest.mark.parametrize("how", [{}, {"implementation": "tpu"}])
def test_an_assumed_chip_is_said_and_can_be_named(traced, monkeypatch, how):
    with pytest.warns(UserWarning, match="names no chip.*v4.*SPLASH_ATTN_CHIP"):
        lower(step(**how), "tpu")
    with on_device("TPU8i", "tpu"), pytest.warns(UserWarning, match="no tuned sizes for a TPU8i"):
        lower(step(**how), "tpu")
    monkeypatch.setenv("SPLASH_ATTN_CHIP", "trillium")
    jax.clear_caches()
    warn_once.cache_clear()
    with warnings.catch_warnings(action="error"):
        lower(step(**how), "tpu")
    assert traced[-1] == ("backward", "v6e")


def test_a_hopper_card_gives_its_own_count_of_multiprocessors(traced, monkeypatch):
    seen, forward = [], sm90.forward
    monkeypatch.setattr(sm90, "forward", lambda *x: seen.append(x[1].multiprocessors) or forward(*x))
    with on_device("NVIDIA H100 PCIe", "gpu", cores=114):
        jax.make_jaxpr(step())(*ARRAYS)
    assert seen == [114]


def test_a_named_back_end_on_another_platform_says_how_to_run_it(traced):
    with pytest.raises(ValueError, match="interpret=True"):
        lower(step(implementation="tpu"), "cpu")


def test_blocks_too_large_for_the_chip_fail_before_lowering():
    arrays = [jax.ShapeDtypeStruct((1, 65536, 1, 256), jnp.float32)] * 3
    with on_device("TPU v5 lite", "tpu"), pytest.raises(ValueError, match="block_"):
        jax.eval_shape(step(block_sizes=splash_attn.BlockSizes(65536, 65536, 65536)), *arrays)


def test_block_sizes_follow_the_live_share():
    length = 8192
    arrays = [jax.ShapeDtypeStruct((1, length, 2, 128), jnp.bfloat16)] * 3

    def tile(attend):
        (row,) = splash_attn.explain(attend, *arrays, chip="v6e")
        return row.block_sizes.block_kv_compute

    def plain(mask):
        return tile(functools.partial(splash_attn.dot_product_attention, mask=mask))

    window = splash_attn.LocalMask((length, length), (127, 0), 0)
    two_runs = splash_attn.LocalMask((length, length), (63, 0), 0) | splash_attn.LocalMask(
        (length, length), (63, 0), -999
    )
    with jax.set_mesh(make_mesh(seq=4)):
        how = {"axis_name": "seq", "strategy": "all_gather", "mask": window}
        gathered = tile(functools.partial(splash_attn.context_parallel_attention, **how))
    assert gathered == plain(two_runs) == plain(window) < plain(None)


def test_an_interpreter_that_calls_back_to_the_host():
    attend = jax.jit(lambda q: splash_attn.dot_product_attention(q, q, q, interpret=pltpu.InterpretParams()))
    q = jnp.ones((2, 8, 1, 8))
    assert "callback" in attend.lower(q).as_text()
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))):
        split = jax.device_put(q, jax.P("data"))
        with pytest.raises(ValueError, match=r"interpret.*shard_map"):
            attend.lower(split)
