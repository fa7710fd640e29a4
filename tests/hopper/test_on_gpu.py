"""The kernels on a Hopper GPU."""

import jax
import numpy as np
import pytest

from tests import helpers
from tests.hopper.cases import CASES, LARGE_CASES, both_passes

pytestmark = pytest.mark.gpu
FORMS = pytest.mark.parametrize("fused", [False, True], ids=["split", "fused"])


@FORMS
@pytest.mark.parametrize("name", CASES | LARGE_CASES)
def test_accuracy(name, fused):
    (CASES | LARGE_CASES)[name].check(fused)


@FORMS
def test_a_thousand_repeats_neither_hang_nor_drift(fused):
    case = LARGE_CASES["many-documents"]
    inputs = case.inputs()
    arguments = inputs, helpers.random_cotangents(inputs)
    settings = case.settings(inputs, fused)
    run = jax.jit(lambda *arguments: jax.tree.leaves(both_passes(*arguments, settings)))
    first = run(*arguments)

    @jax.jit
    def widen(gaps, results):
        return [
            jax.numpy.maximum(gap, jax.numpy.where(new == old, 0, abs(new - old)).max().astype(np.float32))
            for gap, new, old in zip(gaps, results, first, strict=True)
        ]

    gaps = [np.float32(0)] * len(first)
    for _ in range(1000):
        gaps = widen(gaps, run(*arguments))
    out, logsumexp, dq, dk, dv = map(float, gaps)
    assert out == logsumexp == dk == dv == 0
    # The fused kernel adds into dq in any order, which can move a rounding by one place.
    assert dq <= (2**-7 * float(abs(first[2]).max()) if fused else 0)
