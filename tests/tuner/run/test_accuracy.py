"""The check that a winner must pass: the real kernels do, and results a little off do not."""

import dataclasses

import jax
import pytest

from tuner import Workload
from tuner.programs.builders import AttentionPrograms
from tuner.run import accuracy, measure

TOO_WRONG = {
    ("float32", "highest"): 1e-4,
    ("float32", "high"): 4e-4,
    ("float32", "default"): 0.018,
    ("float16", "highest"): 4e-3,
    ("bfloat16", "highest"): 0.015,
}
slow, gpu = pytest.mark.slow, pytest.mark.gpu


def compiled(dtype, precision, chip="v5e", interpret=True, forward_only=False, **shape):
    call = Workload(**{"seq": 128, "q_heads": 1, "head_dim": 128} | shape, dtype=dtype).per_chip()
    scoring = dataclasses.replace(call.inputs.scoring, precision=jax.lax.Precision(precision))
    call = dataclasses.replace(call, inputs=call.inputs._replace(scoring=scoring))
    programs = AttentionPrograms(call, chip, forward_only=forward_only, interpret=interpret)
    program = programs.build(programs.library.defaults())
    return programs, jax.jit(program.function), measure.random_inputs(program.args)


@pytest.mark.parametrize(
    ("dtype", "precision"), [pytest.param(*x, marks=[slow] if row else []) for row, x in enumerate(TOO_WRONG)]
)
def test_the_tolerance_follows_the_dtype_and_the_precision(dtype, precision):
    def spoiled(*args):
        out, gradients = step(*args)
        return out, gradients | {"v": gradients["v"].astype("float32") * (1 + TOO_WRONG[dtype, precision])}

    programs, step, args = compiled(dtype, precision)
    assert accuracy.mismatch(programs, step, args) is None
    assert accuracy.mismatch(programs, spoiled, args).startswith("dv differs")
    assert accuracy.disagreement(spoiled, step, args, accuracy.tolerance(programs))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "int8"])
@pytest.mark.parametrize("chip", ["v5e", pytest.param("h100", marks=gpu)])
def test_eight_bits_are_held_to_the_tolerance_of_bfloat16(dtype, chip):
    def spoiled(*args):
        return step(*args).astype("float32") * (1 + TOO_WRONG["bfloat16", "highest"])

    programs, step, args = compiled(dtype, "highest", chip, interpret=chip == "v5e", forward_only=True)
    assert accuracy.mismatch(programs, step, args) is None
    assert accuracy.mismatch(programs, spoiled, args).startswith("the output differs")


@slow
def test_gradients_that_are_truly_zero_pass():
    assert accuracy.mismatch(*compiled("float32", "highest", window=1)) is None


@gpu
@pytest.mark.parametrize(("dtype", "precision"), TOO_WRONG)
@pytest.mark.parametrize(
    "shape", [{"seq": 8192, "mask": "full"}, {"seq": 65536, "soft_cap": 50.0}, {"seq": 1024, "window": 2}]
)
def test_the_hopper_kernels_pass(dtype, precision, shape):
    assert accuracy.mismatch(*compiled(dtype, precision, "h100", interpret=False, **shape)) is None
