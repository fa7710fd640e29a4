"""Bias, functions, dropout and block masks, lowered for CUDA, compiled by ptxas and interpreted."""

import dataclasses

import jax
import pytest

from splash_attn.backends.gpu import sm90
from splash_attn.core.backend import Problem
from tests import helpers
from tests.backends.gpu import ptxas
from tests.backends.gpu.cases import (
    AMPERE,
    AMPERE_FUSED,
    AMPERE_SPLIT,
    FUSED,
    HOPPER,
    SPLIT,
    band,
    both_passes,
    sizes,
)
from tests.backends.gpu.mods.calls import CALLS, Call, bias, buckets, far_keys_first, random_call
from tests.backends.gpu.test_interpreted import needs_interpreter


def program(call, form):
    inputs = call.inputs()
    settings = call.settings(inputs, form)
    if settings.block_sizes.use_fused_bwd_kernel != form.fused:
        pytest.skip("no fused kernel fits, and the split ones are compiled once")
    return lambda *arrays: both_passes(*arrays, settings), (inputs, helpers.random_cotangents(inputs))


@pytest.mark.parametrize(
    ("name", "form"),
    [("small-blocks", FUSED), ("decode-buckets", SPLIT), ("whole-16-bit-bias", FUSED)],
    ids=str,
)
def test_lowers(name, form):
    step, arrays = program(CALLS[name], form)
    text = jax.jit(step).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@mosaic_gpu") >= (2 if form.fused else 3)


MOST_SPILLED = {
    "everything": 68,
    "whole-bias": 80,
    "buckets": 12,
    "windowed-alibi": 12,
    "alibi": 28,
    "soft-cap": 88,
    "undefined-when-masked": 28,
    "every-operation": 180,
    "dropout": 92,
    "window-and-global": 44,
    "wide-heads": 156,
}
"""Bytes a thread, in the call's worst kernel, under the ptxas of constraints.txt. The rest spill none."""
QUICK = ("everything", SPLIT), ("everything", AMPERE_FUSED)
SLOW = [(name, (HOPPER + AMPERE)[n % 4]) for n, name in enumerate(CALLS) if name != "everything"]


@pytest.mark.ptxas
@pytest.mark.parametrize(
    ("name", "form"), [*QUICK, *(pytest.param(*x, marks=pytest.mark.slow) for x in SLOW)], ids=str
)
def test_no_feature_serialises_the_products_or_gains_spills(name, form, monkeypatch, capfd):
    _, report = ptxas.compile_for(form.chip, *program(CALLS[name], form), monkeypatch, capfd)
    assert max(size for _, size in ptxas.spilled_bytes(report)) <= MOST_SPILLED.get(name, 0)
    assert "are serialized" not in report, "ptxas made each WGMMA wait for the one before"


@needs_interpreter
def test_accuracy():
    call = Call(band(40, 60), {"q_heads": 1}, bias=bias("qk"), dropout_rate=0.2, max_logits=True)
    call.check(SPLIT, interpret=True)


@needs_interpreter
def test_a_function_that_raises_the_row_max_as_the_keys_descend():
    call = Call(
        band(70, 330),
        {"q_heads": 1},
        sizes((128, 64), (64, 128), (128, 64)),
        score_mod=far_keys_first,
        learned=False,
    )
    inputs = call.inputs()
    forward = jax.jit(sm90.forward, static_argnums=1)
    helpers.assert_passes_accurate(inputs, forward(inputs, call.settings(inputs, SPLIT, interpret=True)))


@needs_interpreter
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_accuracy_of_features_drawn_at_random(seed):
    random_call(seed).check((FUSED, AMPERE_SPLIT)[seed], interpret=True)


def test_a_call_whose_tiles_cannot_fit_is_refused_with_the_cause():
    problem = Problem.of(Call(band(256), bias=bias("qk"), score_mod=buckets).inputs())
    assert sm90.unsupported(problem, "h100") is None
    function = dataclasses.replace(problem.score_function, terms=problem.score_function.terms * 16)
    assert "shared memory" in sm90.unsupported(dataclasses.replace(problem, score_function=function), "h100")
