import json
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.tuner.check import sabotage
from tests.tuner.check.sabotage import tiny
from tuner.check import cases, device, runner
from tuner.check.results import Result, Status
from tuner.cli import main
from tuner.run import pool, runners


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(*flags):
    status = main(["check", "--quiet", *flags])
    with open("splash-check.json") as data, open("splash-check.md") as report:
        return status, json.load(data), report.read()


def statuses(found):
    return {result["case"]: result["status"] for result in found["results"]}


def test_the_interpreted_check_passes(capsys):
    status, found, report = check("--interpret", "--jobs", "1", "--cases", "Causal,", "decode")
    assert (status, found["verdict"], found["chip"]) == (0, "passed", "v6e")
    assert [result["status"] for result in found["results"]] == ["passed"] * 5
    assert all(0 < result["error_share"] <= 1 for result in found["results"])
    assert [r["block_sizes"]["use_fused_bwd_kernel"] for r in found["results"][1:3]] == [True, False]
    assert capsys.readouterr().out == report and "5 passed" in report


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--chip", "v5p"], ["--chip", "h100", "--quick"]], ids=" ".join)
def test_every_case_passes_interpreted(flags):
    status, _, report = check("--interpret", "--timeout", "2h", "--case-timeout", "20m", *flags)
    assert status == 0, report


def test_the_gpu_interpreter_skips_several_devices():
    status, _, report = check("--interpret", "--chip", "h100", "--cases", "ring")
    assert status != 1 and "one device only" in report, report


def test_a_wrong_kernel_a_hang_a_crash_and_an_error_are_recorded_and_the_rest_go_on(monkeypatch):
    suite = [
        tiny("wrong", sabotage.lose_a_column, forward_only=False),
        tiny("hung", sabotage.hang),
        tiny("crashed", sabotage.crash),
        tiny("error", sabotage.fail),
        tiny("skipped", sabotage.look_up_by_score),
        tiny("passed"),
    ]
    call = pool.Worker.call

    def impatient_with_the_hang(worker, function, *args):
        worker._timeout_s = 1 if args[:1] == (suite[1].shrunk(),) else 120
        return call(worker, function, *args)

    monkeypatch.setattr(pool.Worker, "call", impatient_with_the_hang)
    monkeypatch.setattr(cases, "CASES", suite)
    status, found, report = check("--interpret", "--jobs", "1")
    assert status == 1 and report.startswith("## splash-tune check: failed")
    assert statuses(found) == {case.name: case.name for case in suite}
    wrong, _, crashed, _, skipped, _ = (result["reason"] for result in found["results"])
    assert "d query" in wrong and "output" not in wrong
    assert "Aborted" in crashed and "kernels cannot run this call" in skipped
    assert "`RuntimeError: see 'kernel.py' \\| <b>now</b>`" in report and "alice" not in json.dumps(found)


class PretendWorker:
    """Stands for a process on a chip, on which every case passes."""

    kind, devices, alive, log, is_closed = "TPU v5 lite", 4, 0, None, False

    def __init__(self, environment, timeout_s, is_strict):
        self.sees_one_chip, self.is_alive = "TPU_VISIBLE_CHIPS" in environment, False

    def call(self, function, *args):
        if not self.is_alive:
            assert not PretendWorker.alive or "TPU" not in self.kind, "a TPU takes one process at a time"
            self.is_alive, PretendWorker.alive = True, PretendWorker.alive + 1
        self.log.append(function.__name__)
        if function is device.describe:
            return self.kind, 1 if self.sees_one_chip else self.devices
        if function is device.run:
            assert not (args[0].needs_mesh and self.sees_one_chip)
            return self.result(*args[:2])
        return runner.Outcome(ms=2.0)

    def result(self, case, form):
        return Result(case.name, form.name, Status.PASSED, error_share=0.5, least_accurate="output")

    def close(self):
        PretendWorker.alive -= self.is_alive
        self.is_alive, self.is_closed = False, True


@pytest.fixture
def on_a_tpu(monkeypatch):
    monkeypatch.setattr(pool, "Worker", PretendWorker)
    monkeypatch.setattr(PretendWorker, "log", [])
    monkeypatch.setattr(runners, "has_tpu", lambda: True)
    monkeypatch.setattr(runners, "core_count", lambda: 24)
    yield PretendWorker
    assert PretendWorker.alive == 0


def test_a_tpu_gets_one_process_at_a_time_which_compiles_in_threads_and_then_a_mesh(on_a_tpu):
    status, found, report = check("--quick")
    assert (status, found["chip"], found["devices"]) == (0, "v5e", 4) and statuses(found)["ring"] == "passed"
    assert on_a_tpu.log[:3] == ["describe", "_start_threads", "_wait_for_a_thread"]
    assert [timing["library"] for timing in found["timings"]][:2] == ["splash-attn", "JAX splash"]
    assert f"| causal-8k | JAX splash | 2.000 | 1.00x | {found['timings'][1]['modelled_ms']:.2f} ± " in report


def test_one_gpu_skips_the_mesh_cases_and_says_why(on_a_tpu, monkeypatch):
    monkeypatch.setattr(runners, "has_tpu", lambda: False)
    monkeypatch.setattr(runners, "has_gpu", lambda: True)
    monkeypatch.setattr(PretendWorker, "kind", "NVIDIA H100 80GB HBM3")
    monkeypatch.setattr(PretendWorker, "devices", 1)
    status, found, report = check("--quick", "--jobs", "1")
    assert status == 0 and "| skipped | ring | `it needs several devices` |" in report
    assert [timing["library"] for timing in found["timings"]][:2] == ["splash-attn", "cuDNN"]
    assert check("--cases", "ring")[0] == 3


def test_what_there_was_no_time_for_has_not_passed(on_a_tpu):
    status, found, report = check("--quick", "--timeout", "0.000001")
    assert status == 3 and set(statuses(found).values()) == {"not run"} and "--timeout" in report


def test_an_interruption_keeps_what_was_found(on_a_tpu, monkeypatch):
    passing = PretendWorker.result

    def interrupted_at_the_second_case(worker, case, form):
        if case.name == "causal":
            return passing(worker, case, form)
        os.kill(os.getpid(), signal.SIGTERM)
        deadline = time.monotonic() + 20
        while worker.is_alive and time.monotonic() < deadline:
            time.sleep(0.01)
        assert not worker.is_alive
        raise pool.WorkerError("crashed (Terminated)")

    monkeypatch.setattr(PretendWorker, "result", interrupted_at_the_second_case)
    status, found, _ = check("--quick")
    assert status == 130 and statuses(found).pop("causal") == "passed"
    assert set(statuses(found).values()) == {"passed", "not run"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "no TPU or GPU is attached. --interpret"),
        ("--chip v6e", "add --interpret"),
        ("--interpret --chip t4", "'t4' is unknown"),
        ("--cases dropuot", "did you mean 'dropout'"),
        ("--cases ,", "names no case"),
        ("--repeats 0", "--repeats must be"),
        ("--out a.json --report ./a.json", "different files"),
        ("--out results/", "is a folder"),
    ],
)
def test_bad_flags_are_refused_at_once(flags, message, monkeypatch, capsys):
    monkeypatch.setattr(runners, "has_tpu", lambda: False)
    monkeypatch.setattr(runners, "has_gpu", lambda: False)
    assert main(["check", *flags.split()]) == 2
    assert message in capsys.readouterr().err and not os.listdir()


def test_it_needs_no_optuna(request):
    program = (
        "import sys; sys.modules['optuna'] = None; from tuner.cli import main; main(['check', '--list'])"
    )
    listed = subprocess.check_output([sys.executable, "-c", program], cwd=request.config.rootpath, text=True)
    assert listed.split() == [case.name for case in cases.CASES]
