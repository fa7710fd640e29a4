"""A tuned file takes effect with no edit to the program, and says so when it cannot."""

import contextlib
import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from splash_attn import BlockSizes, ChunkedCausalMask, dot_product_attention, explain, use_tuned
from splash_attn.backends import tpu
from splash_attn.support.warn import warn_once

X = jax.ShapeDtypeStruct((1, 512, 2, 64), jnp.bfloat16)
SIGNATURE = {"batch": 1, "q_len": 512, "kv_len": 512, "q_heads": 2, "kv_heads": 2, "head_dim": 64}
SIGNATURE |= {"head_dim_v": 64, "dtype": "bfloat16", "mask": "causal"}
OLD_RESULT = Path(__file__).parents[1] / "tuner" / "search" / "stored" / "result-1.json"

pytestmark = pytest.mark.filterwarnings("error")


def attend(x, block_sizes=BlockSizes(512, 512), **options):  # noqa: B008
    return dot_product_attention(x, x, x, **{"is_causal": True} | options, block_sizes=block_sizes)


@pytest.fixture
def tuned(tmp_path):
    def write(block_q=128, chip="v6e", **changes):
        sizes = {"block_q": block_q, "block_kv": 128, "use_fused_bwd_kernel": True}
        calls = [{"signature": SIGNATURE | changes, "block_sizes": sizes}]
        (tmp_path / "tuned.json").write_text(json.dumps({"format_version": 1, "chip": chip, "calls": calls}))
        return tmp_path / "tuned.json"

    warn_once.cache_clear()
    return write


def test_the_file_wins_for_the_calls_that_it_matches(tuned):
    with use_tuned(tuned()):
        rows = explain(lambda x: attend(attend(x), is_causal=False), X, chip="v6e")
    assert [(row.source, row.block_sizes.block_q) for row in rows] == [("tuned", 128), ("argument", 512)]


def test_another_file_retraces_and_reaches_the_kernels(tuned, monkeypatch):
    def forward(inputs, settings, real=tpu.forward):
        ran.append(settings.block_sizes.block_q)
        return real(inputs, settings)

    ran, step = [], jax.jit(lambda x: attend(x, interpret=True, scale=0.3))
    monkeypatch.setattr(tpu, "forward", forward)
    for block_q in (128, 256, 128):
        with use_tuned(tuned(block_q)):
            step.lower(X)
    step.lower(X)
    assert ran == [128, 256, 512]


@pytest.mark.parametrize("by_variable", [False, True])
def test_the_defaults_can_replace_the_codes_sizes(by_variable, monkeypatch):
    (wanted,) = explain(lambda x: attend(x, None), X, chip="v6e")
    if by_variable:
        monkeypatch.setenv("SPLASH_ATTN_TUNED", "defaults")
        assert explain(attend, X, chip="v6e")[0] == wanted
    else:
        with use_tuned():
            assert explain(attend, X, chip="v6e")[0] == wanted


def test_the_variable_names_a_file(tuned, monkeypatch):
    monkeypatch.setenv("SPLASH_ATTN_TUNED", str(tuned(batch=4)))
    with pytest.warns(UserWarning, match=r"matches no call.*q\[4,512.*q\[1,512"):
        assert explain(attend, X, chip="v6e")[0].source == "argument"
    tuned()
    assert explain(attend, X, chip="v6e")[0].source == "tuned"
    monkeypatch.setenv("SPLASH_ATTN_TUNED", "absent.json")
    with pytest.raises(FileNotFoundError, match=r"SPLASH_ATTN_TUNED=absent\.json"):
        explain(attend, X)


@pytest.mark.parametrize("fused", [False, True])
def test_a_gpu_call_that_asks_for_the_split_backward_keeps_it(tuned, fused):
    for path in (tuned(chip="h100"), None):
        with use_tuned(path):
            (row,) = explain(
                lambda x: attend(x, BlockSizes(512, 512, use_fused_bwd_kernel=fused)), X, chip="h100"
            )
        assert row.source == ("tuned" if path else "default") and row.block_sizes.has_backward_blocks
        assert row.block_sizes.use_fused_bwd_kernel == fused or (fused and not path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"chip": "v5e"}, "tuned for v5e, so it is not used on v6e"), ({"q_len": 8}, "no call")],
)
def test_a_file_with_no_effect_warns(tuned, changes, message):
    with pytest.warns(UserWarning, match=message), use_tuned(tuned(**changes)):
        assert explain(attend, X, chip="v6e")[0].source == "argument"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *[("}]}", ""), ('"calls"', '"cells"'), ('"format_version": 1', '"format_version": 7'), ("v6e", "v9")],
        *[('"block_kv": 128', '"block_kv": 100'), ('"batch": 1', '"batch": "one"'), ('"q_len"', '"length"')],
    ],
)
def test_a_damaged_file_is_named(tuned, old, new):
    path = tuned()
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ValueError, match=r"tuned\.json"):
        use_tuned(path)


@pytest.mark.parametrize(
    ("described", "options"),
    [
        ({}, {"local_window_size": (99, 0)}),
        ({"window": None, "documents": [64]}, {"segment_ids": jnp.zeros((1, 2048), int)}),
        ({"window": None, "chunk": 512}, {"mask": ChunkedCausalMask((2048, 2048), 512)}),
    ],
)
def test_a_result_of_version_0_1_matches_its_call_and_no_other(described, options, tmp_path):
    result = json.loads(OLD_RESULT.read_text())
    result["workload"] |= described
    (tmp_path / "old.json").write_text(json.dumps(result))

    def program(q, kv):
        return [dot_product_attention(q, kv, kv, is_causal=True, **each) for each in (options, {})]

    q, kv = (jax.ShapeDtypeStruct((1, 2048, heads, 64), jnp.bfloat16) for heads in (32, 4))
    with use_tuned(tmp_path / "old.json"):
        own, other = explain(program, q, kv, chip="v6e")
    assert (own.source, other.source, own.block_sizes) == ("tuned", "default", BlockSizes.load(OLD_RESULT))


@pytest.mark.parametrize("by_variable", [False, True])
def test_a_match_for_the_models_init_does_not_hide_a_miss_for_its_step(tuned, by_variable, monkeypatch):
    def run():
        jax.eval_shape(functools.partial(attend, interpret=True), X)
        step = jax.grad(lambda x: attend(x, interpret=True).astype(jnp.float32).sum())
        jax.eval_shape(step, X.update(shape=(4, *X.shape[1:])))

    monkeypatch.setenv("SPLASH_ATTN_TUNED", str(tuned()) if by_variable else "")
    context = contextlib.nullcontext() if by_variable else use_tuned(tuned())
    with (
        pytest.warns(UserWarning, match=r"has no sizes for bfloat16 q\[4,.*trains"),
        context,
    ):
        run()


def test_a_file_for_only_some_of_a_steps_layers_is_no_cause_for_a_warning(tuned, monkeypatch):
    def loss(x):
        return attend(attend(x, interpret=True), is_causal=False, interpret=True).astype(jnp.float32).sum()

    monkeypatch.setenv("SPLASH_ATTN_TUNED", str(tuned()))
    assert [row.source for row in explain(jax.grad(loss), X)] == ["tuned", "argument"]


@pytest.mark.parametrize("scoring", [None, "float32 bias by head"])
def test_sizes_that_leave_no_room_for_a_bias_give_way_only_if_tuned_without_it(tuned, scoring):
    path = tuned(4096, q_len=4096, kv_len=4096, scoring=scoring)
    path.write_text(path.read_text().replace('"block_kv": 128', '"block_kv": 4096, "block_kv_compute": 128'))
    x, bias = X.update(shape=(1, 4096, 2, 64)), jax.ShapeDtypeStruct((1, 2, 4096, 4096), jnp.float32)
    refused = pytest.raises(ValueError, match=r"tuned\.json has sizes that this call cannot take")
    with use_tuned(path), refused if scoring else pytest.warns(UserWarning, match="no float32 bias.*--calls"):
        assert explain(lambda x, bias: attend(x, bias=bias), x, bias, chip="v6e")[0].source == "argument"


def test_a_result_for_jaxs_kernels_warns(tmp_path):
    (tmp_path / "jax.json").write_text(json.dumps(json.loads(OLD_RESULT.read_text()) | {"kernel": "jax"}))
    with pytest.warns(UserWarning, match=r"jax\.json was tuned for JAX's kernels"):
        use_tuned(tmp_path / "jax.json")


def test_a_block_may_end_before_its_calls_are_lowered(tuned):
    def step(x):
        with use_tuned(path):
            return attend(x)

    path = tuned(chip="v5p")
    assert explain(step, X, chip="v5p")[0].source == "tuned"
    path = tuned(chip="v5p", batch=3)
    with pytest.warns(UserWarning, match="matches no call"):
        explain(step, X, chip="v5p")
    with pytest.warns(UserWarning, match="matches no call"), use_tuned(tuned(batch=5)):
        jax.eval_shape(lambda x: attend(x, interpret=True), X)
