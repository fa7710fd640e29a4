import inspect
import itertools
import types

import jax
import numpy as np
import pytest

import splash_attn
from tests.tuner.check.sabotage import tiny
from tuner.check import accuracy, cases, device
from tuner.check.case import Operands
from tuner.check.results import Status

TARGET = device.Target("v6e", interpret=True)


def test_the_cases_use_every_argument():
    used = set()
    for case in cases.CASES:
        used.update(case.options, *(feature(case.shrunk().shape) for feature in case.features))
    placing = {"implementation", "interpret", "block_sizes", "batch_axis_name", "head_axis_name"}
    arguments = set(inspect.signature(splash_attn.dot_product_attention).parameters)
    assert arguments - used == {"query", "key", "value", *placing}
    assert len({case.name for case in cases.CASES}) == len(cases.CASES)


def test_padding_is_nan():
    (case,) = cases.select(names=["nan-padding"])
    operands = Operands(case.shrunk())
    is_nan = np.isnan(operands.floats["value"].astype(np.float32))
    assert list((~is_nan).all((2, 3)).sum(1)) == list(operands.integers["key_value_seq_lengths"])


@pytest.mark.parametrize(
    ("actual", "share"),
    [
        ([1.25, -np.inf], 0.5),
        ([[1, -np.inf], [2, -np.inf]], 2),
        ([np.nan, -np.inf], np.inf),
        ([1, -1e30], np.inf),
        ([1], np.inf),
    ],
)
def test_the_error_is_a_share_of_the_allowed(actual, share):
    assert accuracy.Expected(np.array([1, -np.inf]), 0.5).error_share(np.array(actual)) == share


@pytest.mark.parametrize(("change", "reason"), [(1e-7, "differs between 5"), (1, "times the allowed error")])
def test_one_run_in_five_that_differs_is_wrong(change, reason, monkeypatch):
    case, right, runs = tiny("race"), np.ones(3), itertools.count()

    def executable(*_):
        return {"output": right + change * (next(runs) == 3)}

    executable.input_shardings = [jax.devices()[0]]
    compiled = executable, splash_attn.BlockSizes(128, 128)
    monkeypatch.setattr(device, "_compiled", lambda *_: compiled)
    monkeypatch.setattr(device, "_operands", lambda _: types.SimpleNamespace(arrays=()))
    monkeypatch.setattr(device, "_expected", lambda _: {"output": accuracy.Expected(right, 0.01)})
    result = device.run(case, *case.forms("v6e"), TARGET, repeats=5)
    assert result.status == Status.WRONG and reason in result.reason


@pytest.mark.parametrize("flaw", [np.nan, 2, -2])
def test_one_wrong_copy_shows(flaw):
    copies = np.zeros((5, 3), np.float32)
    copies[2, 1] = flaw
    assert accuracy.Expected(np.zeros(3), 1).error_share(np.asarray(device._extremes(copies))) > 1
