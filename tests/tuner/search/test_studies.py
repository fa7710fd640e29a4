"""Studies that several runs, or several machines, work on."""

import os
import subprocess
import sys

import numpy as np
import optuna
import pytest

from splash_attn.core.backend import Kernel
from tuner import Workload
from tuner.api.tasks import conclude
from tuner.programs.builders import AttentionPrograms
from tuner.programs.jobs import Outcome
from tuner.search.space import space_of
from tuner.search.stages import Limits, Search
from tuner.search.storage import IN_MEMORY, open_storage
from tuner.search.studies import Goal, KernelStudy

WORKLOAD = Workload(seq=1024, q_heads=2, head_dim=128)
PROGRAMS = AttentionPrograms(WORKLOAD.per_chip(), "v6e", "jax", forward_only=True)


@pytest.mark.parametrize(
    ("failure", "is_retried"),
    [
        ("hung: no answer in 5 s", True),
        ("crashed (Killed)", True),
        ("JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 2GiB", True),
        ("JaxRuntimeError: RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem", False),
        ("MosaicError: unsupported shape cast", False),
    ],
)
def test_failures_that_need_not_recur_are_tried_again_for_free(pretend, failure, is_retried):
    def search(runner):
        with runner:
            return conclude(Search(runner, PROGRAMS, storage, Limits(4, layouts=False)), WORKLOAD)

    storage = open_storage(IN_MEMORY)
    assert len(search(pretend(interfere=lambda job: job.kernel and Outcome(failure=failure))).failures) == 4
    result = search(again := pretend())
    assert sum(job.kernel is not None for job in again.ran) == 4 * is_retried
    assert len(result.failures) == 4 * (not is_retried)


def test_a_trial_that_another_machine_gave_up_is_tried_again():
    def study():
        goal = Goal(budget=np.inf, seed=0, lease_s=-1)
        return KernelStudy(storage, "shared", space, goal, np.zeros(len(space.candidates)))

    storage, space = (
        open_storage(IN_MEMORY),
        space_of(PROGRAMS.library, Kernel.FORWARD, PROGRAMS.library.defaults()),
    )
    sizes, finish = study().ask()
    other = study()
    assert other.progress().spent == 0
    finish(Outcome(2.0, 1))
    assert other.trials() == [] and other.ask()[0] == sizes


def test_processes_may_create_one_file_at_once(tmp_path):
    script = (
        "import sys, optuna.storages._rdb.storage, alembic.command\n"
        "from tuner.search.storage import open_storage\n"
        "print(flush=True)\n"
        "for path in sys.stdin:\n"
        "    storage = open_storage(path.strip())\n"
        "    optuna.create_study(storage=storage, study_name='a', load_if_exists=True).ask()\n"
        "    print(flush=True)"
    )
    options = {"env": os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, "text": True, "bufsize": 1}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-c", script], **pipes, **options) as first,
        subprocess.Popen([sys.executable, "-c", script], **pipes, **options) as second,
    ):
        for number in range(4):
            assert first.stdout.readline() and second.stdout.readline()
            for process in (first, second):
                print(tmp_path / f"{number}.db", file=process.stdin)
        first.communicate(), second.communicate()
    assert first.returncode == second.returncode == 0
    for number in range(4):
        assert (
            len(optuna.load_study(storage=open_storage(tmp_path / f"{number}.db"), study_name="a").trials)
            == 2
        )
