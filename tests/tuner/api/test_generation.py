"""`explain`, recording and the tuner, on calls that read a cache in place."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splash_attn
import tuner
from splash_attn import dot_product_attention, explain, paged_attention, use_tuned
from splash_attn.core.backend import Kernel
from splash_attn.inspect import call, census
from tuner.programs.builders import AttentionPrograms
from tuner.run.measure import random_inputs
from tuner.search.proposals import forecast
from tuner.search.space import space_of
from tuner.support.chips import TPUS
from tuner.workload.recorded import attention_of

MODELLED = {"chip": "v6e", "method": "modelled"}
LENGTHS = np.full(16, 4096, np.int32)


def bfloat16(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def paged(q, pages, table, lengths):
    return paged_attention(q, pages, pages, table, lengths)


def dense(q, cache, lengths):
    return dot_product_attention(q, cache, cache, key_value_seq_lengths=lengths)


PAGED = paged, bfloat16(16, 1, 32, 128), bfloat16(1024, 64, 8, 128), np.zeros((16, 64), np.int32), LENGTHS
DENSE = dense, bfloat16(16, 1, 32, 128), bfloat16(16, 4096, 8, 128), LENGTHS


@pytest.mark.parametrize(("chip", "backend"), [("v6e", "tpu"), ("h100", "gpu"), ("l4", "ampere")])
def test_explain_names_the_pages(chip, backend):
    (row,) = explain(*PAGED, chip=chip)
    assert (row.backend, row.mask, row.kv_len, row.live_share) == (backend, "lengths, pages of 64", 4096, 1)


@pytest.mark.parametrize("program", [PAGED, DENSE], ids=["paged", "dense"])
def test_decoding_is_modelled_near_the_memory_rate_and_copies_no_cache(program):
    (tuned,) = tuner.tune_program(*program, trials=6, **MODELLED).calls
    cache_bytes = 2 * 16 * 4096 * 8 * 128 * 2
    assert 1 < tuned.result.ms / (1e3 * cache_bytes / TPUS["v6e"].hbm_bytes_per_s) < 2.5
    assert cache_bytes < tuned.result.hbm_bytes < 1.2 * cache_bytes


def test_a_recorded_paged_call_is_tuned_and_its_sizes_serve_only_pages(tmp_path):
    call.save(tmp_path / "calls.json", [x.call for x in census.find_calls(paged, PAGED[1:], {}, "tpu")])
    tuner.tune_calls(tmp_path / "calls.json", trials=6, **MODELLED).save(tmp_path / "tuned.json")
    with use_tuned(tmp_path / "tuned.json"):
        assert [explain(*x, chip="v6e")[0].source for x in (PAGED, DENSE)] == ["tuned", "default"]


def test_a_paged_trial_runs():
    arguments = (
        bfloat16(2, 1, 2, 128),
        bfloat16(4, 128, 1, 128),
        np.zeros((2, 2), np.int32),
        LENGTHS[:2] // 20,
    )
    (found,) = census.find_calls(paged, arguments, {}, "tpu")
    programs = AttentionPrograms(attention_of(found.call)[0], "v6e", forward_only=True, interpret=True)
    function, args, *_ = programs.build(splash_attn.BlockSizes(128, 256))
    _, arrays = args = random_inputs(args)
    out = jax.jit(function)(*args)
    q, k, v = arrays["q"].swapaxes(1, 2), arrays["k"], arrays["v"]
    wanted = paged_attention(q, k.pool, v.pool, k.table[:, 0], arguments[3])
    assert sorted(k.table.ravel()) == [0, 1, 2, 3]
    np.testing.assert_allclose(np.float32(out.swapaxes(1, 2)), np.float32(wanted), atol=0.01)


@pytest.mark.parametrize("chip", ["h100", "l4"])
def test_a_card_has_sizes_to_search_and_their_trials_trace(chip, monkeypatch):
    monkeypatch.setenv("SPLASH_ATTN_CHIP", chip)
    (found,) = census.find_calls(paged, PAGED[1:], {}, "gpu")
    programs = AttentionPrograms(attention_of(found.call)[0], chip, forward_only=True)
    space = space_of(programs.library, Kernel.FORWARD, programs.library.defaults())
    assert len(space.candidates) > 4 and np.isfinite(forecast(programs, space, np.inf)).all()
    for kernel in (Kernel.FORWARD, None):
        function, args, *_ = programs.build(space.configurations[-1], kernel)
        assert jax.eval_shape(function, *args).shape == (16, 1, 32, 128)
