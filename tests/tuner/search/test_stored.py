"""What earlier releases stored still opens. `stored/` holds their files, made against `PretendRunner`."""

import contextlib
import json
import sqlite3
from pathlib import Path

import optuna
import pytest

from benchmarks import relayout
from splash_attn import BlockSizes
from splash_attn.inspect import call
from tuner import Workload
from tuner.api.tasks import conclude
from tuner.programs.builders import AttentionPrograms
from tuner.run.runners import OfflineRunner, versions
from tuner.search import stages, studies
from tuner.search.storage import open_storage
from tuner.workload.recorded import attention_of

STORED = Path(__file__).parent / "stored"
WORKLOAD = Workload(seq=2048, q_heads=32, kv_heads=4, head_dim=64, window=100)
RESULT = json.loads((STORED / "result-1.json").read_text())


@pytest.fixture
def storage(tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "versions", lambda: {"jax": "0.12.1", "libtpu": "0.0.53.3"})
    with contextlib.closing(sqlite3.connect(tmp_path / "studies.db")) as database:
        database.executescript((STORED / "studies-1.sql").read_text())
    return open_storage(tmp_path / "studies.db")


def resume(runner, storage, trials):
    programs = AttentionPrograms(WORKLOAD.per_chip(), "v6e")
    with runner:
        return conclude(
            stages.Search(runner, programs, storage, stages.Limits(trials, front=False)), WORKLOAD
        )


def test_a_result_file_loads_and_its_keys_are_still_written(pretend, storage):
    assert BlockSizes.load(STORED / "result-1.json").to_dict() == RESULT["block_sizes"]
    assert resume(pretend(), storage, 6).to_dict().keys() >= RESULT.keys()


def test_a_study_resumes_though_the_defaults_have_changed(pretend, storage, monkeypatch):
    monkeypatch.delitem(studies.RETIMINGS, "the output's remainder")
    names, runner = optuna.get_all_study_names(storage), pretend()
    result = resume(runner, storage, 6)
    assert result.default.sizes.to_dict() != RESULT["default"]["block_sizes"]
    assert [(job.kernel, job.sizes) for job in runner.ran] == [(None, result.default.sizes)]
    assert len(result.trials) == RESULT["trials"] + 1 and result.ms <= RESULT["ms"]

    resume(more := pretend(), storage, 9)
    assert sum(job.kernel is not None for job in more.ran) == 3
    assert optuna.get_all_study_names(storage) == names


def test_outdated_times_are_kept_and_their_winner_starts_the_new_study(pretend, storage):
    def counts():
        return {study.study_name: study.n_trials for study in optuna.get_all_study_summaries(storage)}

    before = counts()
    result = resume(runner := pretend(), storage, 6)
    assert runner.ran[0].sizes.to_dict() == RESULT["block_sizes"] and result.ms <= RESULT["ms"]
    assert sum(job.kernel is not None for job in runner.ran) == 6
    assert before.items() < counts().items()

    resume(again := pretend(), storage, 6)
    assert not again.ran


@pytest.mark.parametrize(
    ("arguments", "fingerprint"),
    [
        ({"window": 100}, "43bbd4f03bcb9ec7"),
        ({"chunk": 512}, "c02c2ab3ff6d8b6a"),
        ({"documents": [100, 300], "soft_cap": 30.0}, "ada14a555bf8a521"),
        ({"mask": "full", "kv_seq": 77}, "a00e556e8d9a141d"),
    ],
)
def test_each_kind_of_workload_finds_the_studies_of_version_0_1(arguments, fingerprint):
    assert Workload(seq=2048, q_heads=4, head_dim=64, **arguments).per_chip().fingerprint[:16] == fingerprint


def test_recorded_calls_find_the_studies_of_version_0_2():
    found = [attention_of(each)[0].fingerprint[:12] for each in call.load(STORED / "calls-1.json")]
    assert found == ["210accd933c0", "3538df2b04c5", "e954e024e52e", "6dc0e5ef11a3"]


def test_only_the_kernels_whose_times_changed_begin_new_studies():
    assert studies.timing_revisions("v6e", "estimated", "jax") == [studies.FIRST_TIMINGS]
    assert studies.timing_revisions("v6e", "estimated", "splash_attn")[:-1] == [studies.FIRST_TIMINGS]


@pytest.mark.libtpu
@pytest.mark.parametrize("key", ["v5e:384:rope:64:SSS", "v6e:640:projection:128:HHH"])
def test_stored_times_are_still_what_the_kernels_take(key):
    recorded = json.loads(relayout.RESULTS.read_text())
    if any(versions()[name] != recorded["versions"][name] for name in ("jax", "libtpu")):
        pytest.skip("studies are not shared between versions of JAX or libtpu")
    case, head_dim, layouts = key.rsplit(":", 2)
    with OfflineRunner(case.partition(":")[0], jobs=1) as runner:
        now = relayout.measure(runner, case, int(head_dim), layouts)
    assert now["kernel_ms"] == pytest.approx(recorded["results"][key]["kernel_ms"], rel=0.01), (
        "Stored trials are outdated: add the change to RETIMINGS, and run `benchmarks.relayout --afresh`."
    )
