"""The kernels' values, on the CPU. The interpreter compiles each warpgroup apart, so a case takes a while."""

import jax
import pytest

from tests.hopper.cases import CASES

pytestmark = pytest.mark.skipif(
    jax.__version_info__ < (0, 12, 1), reason="needs JAX 0.12.1's GPU interpreter"
)


@pytest.mark.parametrize(("name", "fused"), [("causal-ragged", False), ("documents", True)])
def test_accuracy(name, fused):
    CASES[name].check(fused, interpret=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["decode", "mask-for-each-head", "wide-capped"])
def test_accuracy_on_rarer_paths(name):
    CASES[name].check(fused=False, interpret=True)
