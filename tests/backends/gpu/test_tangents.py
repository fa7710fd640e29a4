"""The output and its tangent from one sweep, on both architectures."""

import jax
import jax.numpy as jnp
import pytest

from splash_attn.backends import reference
from splash_attn.core.backend import Gradients, Problem
from tests import helpers
from tests.backends.gpu import ptxas
from tests.backends.gpu.cases import (
    CASES,
    CAUSAL,
    LARGE_CASES,
    Form,
    band,
    kernels_of,
    padded,
    with_nan_padding,
)
from tests.backends.gpu.mods.calls import CALLS, Call, bias
from tests.backends.gpu.test_interpreted import needs_interpreter

SMALL = Call(
    padded(band(70, 90, CAUSAL), q=[66], kv=[50]),
    {"q_heads": 1, "sinks": True},
    soft_cap=4.0,
    bias=bias("qk"),
    dropout_rate=0.2,
)
NAMED = CASES | LARGE_CASES | CALLS | {"small": SMALL}
ON_THE_CARD = [
    *(
        (name, "qkv")
        for name in ("causal-ragged", "rising-max", "documents", "traced-mask", "latent", "padded")
    ),
    *((name, "qkv") for name in ("wide-capped", "float32", "many-items", "odd-head-dim", "no-keys-at-first")),
    *((name, "qkv") for name in ("shared-bias", "buckets", "undefined-when-masked", "everything")),
    *(("full", moving) for moving in ("q", "k", "v")),
    ("decay", ""),
    ("few-keys", "qkv"),
]


def program(name, moving, chip, interpret=False):
    """The pass, its arguments, and the same with no NaN. A call's float terms always move."""
    inputs, kernels = NAMED[name].inputs(), kernels_of(chip)
    settings = NAMED[name].settings(inputs, Form(chip, False), interpret)
    if reason := kernels.unsupported_tangent(Problem.of(inputs), chip):
        assert chip != "h100", reason
        pytest.skip(reason)
    leaves, tree = jax.tree.flatten(inputs.differentiated)
    tangents = tree.unflatten(helpers.normal([7, n], x.shape, x.dtype) for n, x in enumerate(leaves))
    poisoned = with_nan_padding(inputs.with_differentiated(tangents), ())[0].differentiated
    still = [name for name in "qkv" if name not in moving]
    arguments = with_nan_padding(inputs, ())[0], poisoned._replace(**dict.fromkeys(still))
    clean = inputs, tangents._replace(**{name: jnp.zeros_like(getattr(tangents, name)) for name in still})
    return lambda *x: kernels.forward_and_tangent(*x, settings), arguments, clean


def check(name, moving, chip, interpret=False):
    run, arguments, (inputs, tangents) = program(name, moving, chip, interpret)
    outputs, moved = jax.jit(run)(*arguments)

    def plain(*arrays: Gradients):
        found = jax.jvp(
            lambda x: reference.attention(inputs.with_differentiated(x))[:2], arrays[:1], arrays[1:]
        )
        return found[0], (found[1][0], jnp.where(jnp.isinf(found[0][1]), 0, found[1][1]))

    found = tuple(outputs[:2]), tuple(moved)
    helpers.assert_matches(lambda *_: found, plain, inputs.differentiated, tangents, gradients=False)


@pytest.mark.gpu
@pytest.mark.parametrize("chip", ["h100", "a100"])
@pytest.mark.parametrize(("name", "moving"), ON_THE_CARD)
def test_accuracy(name, moving, chip):
    check(name, moving, chip)


@needs_interpreter
@pytest.mark.parametrize(
    ("moving", "chip"),
    [("qkv", "l4"), *(pytest.param(x, "h100", marks=pytest.mark.slow) for x in ("qkv", ""))],
)
def test_accuracy_interpreted(moving, chip):
    check("small", moving, chip, interpret=True)


@pytest.mark.ptxas
@pytest.mark.parametrize(
    ("name", "chip"),
    [
        ("many-items", "h100"),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in [("many-items", "l4"), ("wide-capped", "h100")]),
    ],
)
def test_compiles_with_few_spills(name, chip, monkeypatch, capfd):
    run, arguments, _ = program(name, "qkv", chip)
    _, report = ptxas.compile_for(chip, run, arguments, monkeypatch, capfd)
    ((_, spilled),) = ptxas.spilled_bytes(report)
    assert spilled <= (0 if (name, chip) == ("many-items", "h100") else 48) and "are serialized" not in report
