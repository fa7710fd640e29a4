"""The kernels' values, on the CPU. The interpreter compiles each warpgroup apart, so a case takes a while."""

import jax
import pytest

from splash_attn.backends.gpu import sm90
from tests import helpers
from tests.backends.gpu.cases import AMPERE_FUSED, AMPERE_SPLIT, CASES, FUSED, SPLIT

CAN_INTERPRET = jax.__version_info__ >= (0, 12, 1)
needs_interpreter = pytest.mark.skipif(not CAN_INTERPRET, reason="needs JAX 0.12.1's GPU interpreter")


@pytest.mark.skipif(CAN_INTERPRET, reason="this JAX can interpret them")
def test_an_older_jax_is_told_to_upgrade():
    with pytest.raises(ValueError, match=r"interpret=True needs JAX 0\.12\.1"):
        CASES["one-token"].check(SPLIT, interpret=True)


@needs_interpreter
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("causal-ragged", SPLIT),
        ("padded-documents", FUSED),
        pytest.param("latent", FUSED, marks=pytest.mark.slow),
        pytest.param("traced-mask", FUSED, marks=pytest.mark.slow),
        ("padded-documents", AMPERE_SPLIT),
        ("causal-ragged", AMPERE_FUSED),
    ],
    ids=str,
)
def test_accuracy(name, form):
    CASES[name].check(form, interpret=True)


@needs_interpreter
def test_a_row_max_that_rises_at_every_tile():
    case = CASES["rising-max"]
    inputs = case.inputs()
    forward = jax.jit(sm90.forward, static_argnums=1)
    helpers.assert_passes_accurate(inputs, forward(inputs, case.settings(inputs, SPLIT, interpret=True)))


@needs_interpreter
@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "decode",
        "mask-for-each-head",
        "wide-capped",
        "padded",
        "uneven-wide",
        "float32",
        "band-corners",
        "output-in-pieces",
        "traced-mask-half-words",
    ],
)
def test_accuracy_on_rarer_paths(name):
    CASES[name].check(SPLIT, interpret=True)
