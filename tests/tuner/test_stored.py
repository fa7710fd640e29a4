"""What earlier releases stored still opens. `stored/` holds their files, made against `PretendBench`."""

import contextlib
import hashlib
import json
import sqlite3
from pathlib import Path

import optuna
import pytest

from splash_attn import BlockSizes
from tuner import Workload, search, studies
from tuner.programs import AttentionPrograms
from tuner.tuning import conclude

STORED = Path(__file__).parent / "stored"
ROOT = STORED.parents[2]
WORKLOAD = Workload(seq=2048, q_heads=32, kv_heads=4, head_dim=64, window=100)
RESULT = json.loads((STORED / "result-1.json").read_text())


@pytest.fixture
def storage(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "versions", lambda: {"jax": "0.12.1", "libtpu": "0.0.53.3"})
    with contextlib.closing(sqlite3.connect(tmp_path / "studies.db")) as database:
        database.executescript((STORED / "studies-1.sql").read_text())
    return studies.open_storage(tmp_path / "studies.db")


def resume(bench, storage, trials):
    programs = AttentionPrograms(WORKLOAD.per_chip(), "v6e")
    with bench:
        return conclude(search.Search(bench, programs, storage, search.Limits(trials, front=False)), WORKLOAD)


def test_a_result_file_loads_and_its_keys_are_still_written(pretend, storage):
    assert BlockSizes.load(STORED / "result-1.json").to_dict() == RESULT["block_sizes"]
    assert resume(pretend(), storage, 6).to_dict().keys() >= RESULT.keys()


def test_a_study_resumes_though_the_defaults_have_changed(pretend, storage):
    names, bench = optuna.get_all_study_names(storage), pretend()
    result = resume(bench, storage, 6)
    assert result.default.sizes.to_dict() != RESULT["default"]["block_sizes"]
    assert [(job.kernel, job.sizes) for job in bench.ran] == [(None, result.default.sizes)]
    assert len(result.trials) == RESULT["trials"] + 1 and result.ms <= RESULT["ms"]

    resume(more := pretend(), storage, 9)
    assert sum(job.kernel is not None for job in more.ran) == 3
    assert optuna.get_all_study_names(storage) == names


def test_outdated_times_are_kept_and_their_winner_starts_the_new_study(pretend, storage, monkeypatch):
    def counts():
        return {study.study_name: study.n_trials for study in optuna.get_all_study_summaries(storage)}

    before = counts()
    monkeypatch.setitem(studies.RETIMINGS, "another", {("v6e", "estimated")})
    result = resume(bench := pretend(), storage, 6)
    assert bench.ran[0].sizes.to_dict() == RESULT["block_sizes"] and result.ms <= RESULT["ms"]
    assert sum(job.kernel is not None for job in bench.ran) == 6
    assert before.items() < counts().items()

    resume(again := pretend(), storage, 6)
    assert not again.ran


def test_a_change_to_what_is_timed_has_been_weighed():
    sources = [
        "splash_attn/backends/tpu/*.py",
        "splash_attn/backends/hopper/*.py",
        "tuner/replay/*.py",
        "tuner/offline.py",
    ]
    paths = sorted(path for pattern in sources for path in ROOT.glob(pattern))
    digest = hashlib.sha256("".join(path.read_text() for path in paths).encode()).hexdigest()[:16]
    assert digest == "882688168d2c894d", (
        "If this change moves the time or HBM of any BlockSizes, add it to tuner.studies.RETIMINGS, and "
        f"leave it out in this file's `storage`. Either way, put {digest} here."
    )
