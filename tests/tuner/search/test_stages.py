"""The search's logic, against a chip that is a formula."""

import concurrent.futures
import json
import math
import socket
import subprocess
import sys

import numpy as np
import optuna
import pytest
from jax.experimental.pallas.ops.tpu import splash_attention

from splash_attn import BlockSizes, QKVLayout
from splash_attn.backends import defaults
from splash_attn.core.backend import Kernel
from tuner import NothingFits, TunerError, Workload
from tuner.api import tables
from tuner.api.tasks import conclude
from tuner.programs.builders import AttentionPrograms
from tuner.programs.jobs import Outcome
from tuner.report import page, summary
from tuner.search import stages
from tuner.search.stages import Limits, Search
from tuner.search.storage import IN_MEMORY, open_storage

MIB = 1 << 20
WORKLOAD = Workload(seq=8192, q_heads=8, head_dim=128)


def run(runner, trials=48, storage=None, forward_only=False, **limits):
    programs = AttentionPrograms(WORKLOAD.per_chip(), "v6e", "jax", forward_only=forward_only)
    with runner:
        search = Search(runner, programs, storage or open_storage(IN_MEMORY), Limits(trials, **limits))
        return conclude(search, WORKLOAD)


def kernel_jobs(runner):
    return [(job.kernel, job.sizes) for job in runner.ran if job.kernel]


@pytest.mark.parametrize(("seed", "jobs"), [(0, 1), (1, 1), (2, 3)])
def test_finds_the_best_sizes_and_layouts(pretend, seed, jobs):
    runner = pretend(jobs)
    result = run(runner, seed=seed)
    layouts = (QKVLayout.SEQ_MINOR, QKVLayout.SEQ_MINOR, QKVLayout.HEAD_DIM_MINOR)
    assert result.block_sizes == BlockSizes(1024, 2048, 512, 1024, 2048, 512, 512, 512, True, *layouts)
    assert len(set(kernel_jobs(runner))) == len(kernel_jobs(runner)) == 48 - 4
    assert {result.form(trial) for trial in result.front} == {"fused", "split"}


def test_a_tightening_budget_moves_from_fused_to_split(pretend):
    budgets = [700 * MIB, 640 * MIB, 300 * MIB]
    results = [run(pretend(), hbm_budget=budget) for budget in budgets]
    assert [result.block_sizes.use_fused_bwd_kernel for result in results] == [True, True, False]
    assert results[1].block_sizes.block_kv_dkv == 4096  # 2048 fits as a kernel, and not as a step.
    assert all(result.hbm_bytes <= budget for result, budget in zip(results, budgets, strict=True))


def test_says_the_smallest_budget_when_nothing_fits(pretend):
    with pytest.raises(NothingFits, match="smallest that would is 150 MiB") as raised:
        run(pretend(), trials=8, hbm_budget=149 * MIB)
    assert run(pretend(), trials=8, hbm_budget=raised.value.smallest_hbm_bytes).hbm_bytes == 150 * MIB


def test_the_defaults_win_if_the_parts_mislead(pretend):
    def slow_unless_default(job):
        if job.kernel is None and job.sizes != job.programs.library.defaults():
            return Outcome(99.0, MIB)

    result = run(pretend(interfere=slow_unless_default), trials=12)
    assert (result.block_sizes, result.ms) == (result.default.sizes, result.default.outcome.ms)


def test_failures_are_recorded_and_never_win(pretend):
    def fail(job):
        return Outcome(failure="<script>alert(1)</script>") if job.sizes.block_q == 1024 else None

    result = run(pretend(interfere=fail), trials=20, forward_only=True)
    assert result.block_sizes.block_q != 1024 and result.ms < result.default.outcome.ms
    assert result.to_dict()["failures"][0]["reason"] == "<script>alert(1)</script>"
    html = page.render(result)
    assert "<script" not in html and "&lt;script&gt;" in html and html.count("<svg") == 2
    with pytest.raises(TunerError, match=r"every configuration failed.*on fire"):
        run(pretend(interfere=lambda job: Outcome(failure="on fire")), trials=4)


def test_an_unreadable_listing_is_announced_and_the_cost_model_ranks(pretend):
    def unreadable(job):
        return None if job.use_cost_model else Outcome(failure="the replay failed: odd", replay_failed=True)

    with pytest.warns(UserWarning, match="the replay failed: odd. A plain cost model ranks"):
        result = run(pretend(interfere=unreadable), trials=6)
    assert result.estimator == "cost model" and not result.failures
    assert "estimated by the cost model" in summary.of_search(result)


def test_with_no_model_the_sampler_searches_and_its_seed_repeats(pretend, monkeypatch):
    monkeypatch.setattr(stages, "forecast", lambda programs, space, *_: np.zeros(len(space.candidates)))
    runners = [pretend() for _ in range(3)]
    for runner, seed in zip(runners, (5, 5, 7), strict=True):
        result = run(runner, trials=12, seed=seed, forward_only=True, layouts=False)
        assert result.ms < result.default.outcome.ms
    assert kernel_jobs(runners[0]) == kernel_jobs(runners[1]) != kernel_jobs(runners[2])


def test_the_model_leads_until_its_order_stops_gaining(pretend, monkeypatch):
    def backwards(programs, space, *_):
        times = np.array([pretend.ms(space.kernel, sizes) for sizes in space.configurations])
        forecast = -times.argsort().argsort()
        slowest.extend(space.configurations[row] for row in forecast.argsort()[:6])
        return forecast

    slowest, runner = [], pretend()
    monkeypatch.setattr(stages, "forecast", backwards)
    result = run(runner, trials=20, forward_only=True, layouts=False)
    assert [sizes for _, sizes in kernel_jobs(runner)[1:7]] == slowest
    assert result.ms < result.default.outcome.ms


def test_a_timeout_still_gives_a_result(pretend):
    runner = pretend()
    assert run(runner, timeout_s=1e-9).ms < math.inf and not kernel_jobs(runner)


def test_resumes_after_an_interrupt_and_after_a_kill(pretend, tmp_path):
    def interrupt(job):
        if len(first.ran) == 6:
            raise KeyboardInterrupt

    first, second, third = pretend(interfere=interrupt), pretend(), pretend()
    with pytest.raises(KeyboardInterrupt):
        run(first, trials=7, storage=open_storage(tmp_path / "studies.db"))
    storage = open_storage(f"sqlite:///{tmp_path / 'studies.db'}")
    name = next(name for name in optuna.get_all_study_names(storage) if "/forward/" in name)
    dead = subprocess.Popen([sys.executable, "-S", "-c", ""])
    dead.wait()
    owner = {"host": socket.gethostname(), "pid": dead.pid, "expires": 1e12}
    killed = optuna.load_study(study_name=name, storage=storage).ask()
    killed.set_user_attr("owner", owner)
    killed.set_user_attr("budget", "inf")

    result = run(second, trials=7, storage=storage)
    assert len(kernel_jobs(second)) == 4 and not set(kernel_jobs(first)[:-1]) & set(kernel_jobs(second))
    assert run(third, trials=7, storage=storage).to_dict() == result.to_dict() and not third.ran


def test_two_searches_share_the_trials_of_one_storage(pretend):
    runners, storage = [pretend(), pretend()], open_storage(IN_MEMORY)
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda runner: run(runner, trials=30, storage=storage, layouts=False), runners))
    assert 30 <= sum(len(kernel_jobs(runner)) for runner in runners) <= 31


def test_what_jax_users_paste(pretend):
    flagged = Outcome(1.0, MIB, compiler_options={"xla_tpu_scoped_vmem_limit_kib": 65536})
    result = run(pretend(interfere=lambda job: flagged if job.sizes.use_fused_bwd_kernel else None), trials=1)
    line, *rest = summary.settings(result)
    assert eval(line, vars(splash_attention)).use_fused_bwd_kernel
    assert (
        "sa_block_q_dq=512 sa_block_kv_dq=512 sa_use_fused_bwd_kernel=True sa_q_layout=HEAD_DIM_MINOR"
        in rest[2]
    )
    assert "--xla_tpu_scoped_vmem_limit_kib=65536" in rest[-1]


def test_tables_resume_and_serve_their_neighbours(pretend, tmp_path, monkeypatch):
    path, names = tmp_path / "v6e.json", ["gpt2-d64", "oss-window"]
    with pretend() as runner:
        tables.make_table(runner, names, Limits(4), open_storage(IN_MEMORY), path)
    assert len(runner.ran) == 8 and {job.kernel for job in runner.ran} == {Kernel.FORWARD, Kernel.FUSED}
    assert tables.unfinished(path, [*names, "dit-full"], 4) == ["dit-full"]
    assert tables.unfinished(path, names, 5) == names

    monkeypatch.setattr(defaults.resources, "files", lambda package: tmp_path)
    monkeypatch.setattr(defaults, "_table", defaults._table.__wrapped__)
    problem = Workload(seq=4096, q_heads=16, kv_heads=2, head_dim=64, window=160).per_chip().problem
    entry = json.loads(path.read_text())["entries"]["oss-window"]
    assert defaults.nearest("v6e", problem) == BlockSizes.from_dict(entry["block_sizes"])
    assert defaults.nearest("v4", problem) is None


def test_a_table_cut_short_by_the_timeout_is_unfinished(pretend, tmp_path):
    path = tmp_path / "v6e.json"
    with pretend() as runner:
        tables.make_table(runner, ["dit-full"], Limits(4, timeout_s=1e-9), open_storage(IN_MEMORY), path)
    assert tables.unfinished(path, ["dit-full"], 0) == [] != tables.unfinished(path, ["dit-full"], 1)
