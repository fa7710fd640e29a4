"""The modelled method: its accuracy on rows that it never saw, and what a search does with it."""

import dataclasses
import json

import numpy as np
import pytest

import splash_attn
import tuner
from benchmarks import model_accuracy, model_data
from splash_attn.core.backend import TPU_CHIPS, Kernel
from tuner import Workload
from tuner.cli import main
from tuner.offline.model import StepModel, timing
from tuner.programs.builders import AttentionPrograms
from tuner.run import runners
from tuner.support.chips import peak_macs_per_s

SMALL = Workload(seq=512, q_heads=2, head_dim=128)
LONG = Workload(seq=32768, q_heads=2, head_dim=128)
FLAGS = ["--chip", "v6e", "--seq", "256", "--q-heads", "2", "--head-dim", "128"]


@pytest.fixture
def no_libtpu(monkeypatch):
    monkeypatch.setattr(runners, "has_libtpu", lambda: False)


def test_it_ranks_picks_and_bounds_memory_on_the_recorded_results():
    summary = model_accuracy.summarise(model_data.rows())
    for name, figures in summary["time"].items():
        assert figures["rank_correlation"] >= 0.9 and (figures["worst_pick"] or 0) <= 0.05, name
    for name, excess in summary["hbm"].items():
        assert excess["rows"] > 50 and excess["least"] >= 0 and excess["most"] <= 0.1, name


@pytest.mark.parametrize("chip", TPU_CHIPS)
@pytest.mark.parametrize("library", ["splash_attn", "jax"])
def test_no_step_beats_the_chip_or_holds_less_than_its_arrays(chip, library):
    stripes = splash_attn.NumpyMask(np.subtract(*np.indices((512, 512))) % 200 < 150)
    changes = [{}, {"window": 100}, {"chunk": 128}, {"documents": [100, 60]}, {"mask": stripes}]
    changes += [{"dtype": "float32"}, {"head_dim": 72}, {"mask": "full", "kv_seq": 128}, {"soft_cap": 30.0}]
    for change in changes:
        attention = dataclasses.replace(SMALL, **change).per_chip()
        for producer in ("none", "rope"):
            programs = AttentionPrograms(attention, chip, library, producer)
            sizes = programs.library.defaults()
            outcome = StepModel(programs).outcome(sizes)
            assert outcome.ms > programs.build(sizes).useful_macs / peak_macs_per_s(chip) * 1e3, change
            assert outcome.hbm_bytes >= 2 * sum(x.size * x.dtype.itemsize for x in attention.shapes())


def test_time_follows_the_live_tiles():
    def ms(**mask):
        programs = AttentionPrograms(dataclasses.replace(LONG, **mask).per_chip(), "v6e")
        return StepModel(programs).outcome(programs.library.defaults()).ms

    assert ms(mask="full") > 1.5 * ms() > 10 * max(ms(window=512), ms(documents=[700, 300]))


def test_without_libtpu_a_chip_is_modelled_and_the_user_is_told(no_libtpu, tmp_path, capsys):
    assert main([*FLAGS, "--out", str(tmp_path / "tuned.json"), "--report", str(tmp_path / "page.html")]) == 0
    printed, result = capsys.readouterr(), json.loads((tmp_path / "tuned.json").read_text())
    assert "libtpu is not installed" in printed.err and "splash-attn[tpu]" in printed.err
    assert "(modelled)" in printed.out and (result["method"], result["estimator"]) == ("modelled", None)
    assert 0 < result["vmem_bytes"] < 128 << 20
    assert main([*FLAGS, "--method", "modeled", "--quiet"]) == 0 and not capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["relayout", *FLAGS], "relayout needs the TPU compiler"),
        (["defaults", "--chip", "v6e", "--storage", ":memory:"], "defaults needs the TPU compiler"),
        ([*FLAGS, "--method", "estimated"], "needs libtpu"),
        ([*FLAGS[2:], "--method", "modelled"], "pass --chip"),
        ([*FLAGS, "--method", "guessed"], "one of measured, estimated, modelled"),
    ],
)
def test_what_cannot_be_modelled_says_what_it_needs(no_libtpu, flags, message, capsys):
    assert main(flags) == 2 and message in capsys.readouterr().err


def test_the_defaults_stay_unless_the_gain_exceeds_the_error(monkeypatch):
    def gain(error):
        fit = timing.fits()["jax"]._replace(error=error)
        monkeypatch.setitem(timing.fits(), "jax", fit)
        result = tuner.tune(LONG, chip="v6e", method="modelled", kernel="jax", trials=8)
        return result.default.outcome.ms / result.ms

    assert (found := gain(0.1)) > 1.3 and gain(found - 0.99) == 1


@pytest.mark.parametrize(("chip", "library"), [("v4", "splash_attn"), ("v5p", "jax")])
def test_a_budget_holds_and_the_pick_keeps_clear_of_the_vmem_limit(chip, library):
    options = {"chip": chip, "method": "modelled", "kernel": library, "trials": 12}
    with pytest.raises(tuner.NothingFits) as raised:
        tuner.tune(LONG, hbm_budget="1MiB", **options)
    result = tuner.tune(LONG, hbm_budget=raised.value.smallest_hbm_bytes, **options)
    assert result.hbm_bytes <= raised.value.smallest_hbm_bytes and result.block_sizes != result.default.sizes
    kernels = AttentionPrograms(LONG.per_chip(), chip, library).library
    assert (
        kernels.vmem_bytes(Kernel.FORWARD, result.block_sizes)
        <= result.vmem_bytes
        <= 0.9 * kernels.vmem_limit(Kernel.FORWARD, result.block_sizes)
    )


def test_with_one_kv_head_only_the_split_backward_uses_both_cores():
    programs = AttentionPrograms(Workload(seq=8192, q_heads=8, kv_heads=1, head_dim=128).per_chip(), "v5p")
    model, sizes = StepModel(programs), programs.library.defaults()
    assert [model.work(kernel, sizes).core_share for kernel in Kernel] == [0.5, 1, 0.5, 0.5]
