"""Bias, functions, dropout and block masks, lowered for CUDA, compiled by ptxas and interpreted."""

import dataclasses

import jax
import pytest

from splash_attn.backends.gpu import sm90
from splash_attn.core.backend import Problem
from tests import helpers
from tests.backends.gpu import ptxas
from tests.backends.gpu.cases import band, both_passes
from tests.backends.gpu.mods.calls import CALLS, Call, bias, buckets, random_call
from tests.backends.gpu.test_interpreted import needs_interpreter


def both_forms(default):
    """Each call in both backward forms, with all but these marked slow."""
    pairs = [(name, fused) for name in CALLS for fused in (False, True)]
    return [pytest.param(*pair, marks=() if pair in default else pytest.mark.slow) for pair in pairs]


def program(call, fused):
    inputs = call.inputs()
    settings = call.settings(inputs, fused)
    return lambda *arrays: both_passes(*arrays, settings), (inputs, helpers.random_cotangents(inputs))


@pytest.mark.parametrize(
    ("name", "fused"),
    both_forms({("small-blocks", True), ("decode-buckets", False), ("whole-16-bit-bias", True)}),
)
def test_lowers(name, fused):
    step, arrays = program(CALLS[name], fused)
    text = jax.jit(step).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@mosaic_gpu") >= (2 if fused else 3)


@pytest.mark.ptxas
@pytest.mark.parametrize(("name", "fused"), both_forms({("everything", False)}))
def test_no_feature_serialises_the_products(name, fused, monkeypatch, capfd):
    call = CALLS[name]
    if fused and not call.settings(call.inputs(), fused).block_sizes.use_fused_bwd_kernel:
        pytest.skip("no fused kernel fits, and ptxas is not run twice on the split ones")
    _, report = ptxas.compile_for_h100(*program(call, fused), monkeypatch, capfd)
    assert ptxas.spilled_bytes(report), report
    assert "are serialized" not in report, "ptxas made each WGMMA wait for the one before"


@needs_interpreter
def test_accuracy():
    call = Call(band(40, 60), {"q_heads": 1}, bias=bias("qk"), dropout_rate=0.2, max_logits=True)
    call.check(fused=False, interpret=True)


@needs_interpreter
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_accuracy_of_features_drawn_at_random(seed):
    random_call(seed).check(fused=seed % 2 == 0, interpret=True)


def test_a_call_whose_tiles_cannot_fit_is_refused_with_the_cause():
    problem = Problem.of(Call(band(256), bias=bias("qk"), score_mod=buckets).inputs())
    assert sm90.unsupported(problem, "h100") is None
    function = dataclasses.replace(problem.score_function, terms=problem.score_function.terms * 16)
    assert "shared memory" in sm90.unsupported(dataclasses.replace(problem, score_function=function), "h100")
