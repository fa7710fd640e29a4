"""The search against an exhaustive sweep, and against other searches with as many compiles.

    python -m benchmarks.tuner_search                           # from the recorded sweeps, with no device
    python -m benchmarks.tuner_search h100 --sweep --jobs 14    # times our kernels again, on an attached H100
    python -m benchmarks.tuner_search offline --sweep           # JAX's kernel for v5e: 10 minutes of libtpu

Each configuration is timed once, and every search then reads those timings, so that noise favours no one.
A step's time is the sum of its kernels'. All start from the rule of thumb, since the default tables may
already hold the answer.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import math
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks import model_data, model_fit
from benchmarks.reporting import markdown, write_json
from splash_attn import BlockSizes
from splash_attn.backends import defaults
from splash_attn.core.backend import Kernel
from tuner import Workload
from tuner.api.tables import WORKLOADS
from tuner.libraries.fields import form, step_kernels
from tuner.offline.model import timing
from tuner.programs.builders import AttentionPrograms
from tuner.programs.jobs import Job, Outcome
from tuner.run.runners import TRIAL_TIMEOUT_S, Runner, open_compiling_runner, versions
from tuner.search import proposals, selection
from tuner.search.space import Space, space_of
from tuner.search.stages import Limits, Search
from tuner.search.storage import IN_MEMORY, open_storage
from tuner.search.studies import Trial

RESULTS = Path(__file__).parent / "results"
CAUSAL_4K = Workload(batch=4, seq=4096, q_heads=32, kv_heads=8, head_dim=128)
ON_H100 = {
    "oss-window": WORKLOADS["oss-window"],
    "causal-80": Workload(batch=4, seq=3072, q_heads=32, kv_heads=16, head_dim=80),
    "packed-128": Workload(batch=4, seq=8192, q_heads=24, kv_heads=6, head_dim=128, documents=(700, 90, 330)),
}
SEEDS = 20

type Sweep = dict[str, list[dict[str, Any]]]
"""For each kernel, each configuration's values and its ms, or None if it failed. The start is first."""


def cases(target: str) -> dict[str, AttentionPrograms]:
    if target == "offline":
        return {
            "JAX's forward kernel, v5e": AttentionPrograms(
                CAUSAL_4K.per_chip(), "v5e", "jax", forward_only=True
            )
        }
    return {name: AttentionPrograms(workload.per_chip(), "h100") for name, workload in ON_H100.items()}


def spaces(programs: AttentionPrograms) -> list[Space]:
    library, found = programs.library, {}
    for start in sorted(library.starts(), key=form):
        for kernel in step_kernels(start.use_fused_bwd_kernel, programs.forward_only):
            found[kernel] = space_of(library, kernel, start)
    return list(found.values())


def run_sweeps(named: dict[str, AttentionPrograms], jobs: str | None, path: Path) -> None:
    """Saves each sweep as it ends, so that a run which is cut short keeps those before."""
    chip = next(iter(named.values())).chip
    with open_compiling_runner("a sweep", chip, jobs, TRIAL_TIMEOUT_S) as runner:
        running = {
            name: [
                (space.kernel, values, runner.submit(Job(programs, sizes, space.kernel)))
                for space in spaces(programs)
                for values, sizes in zip(space.candidates, space.configurations, strict=True)
            ]
            for name, programs in named.items()
        }
        sweeps: dict[str, Sweep] = {}
        for name, trials in running.items():
            for kernel, values, future in trials:
                ms = round(future.result().ms, 5) or None
                sweeps.setdefault(name, {}).setdefault(kernel, []).append({"values": values, "ms": ms})
            write_json(path, {"versions": versions(), "sweeps": sweeps})
            print(f"Swept {name}: {len(trials)} configurations.", flush=True)


def total_ms(times: dict[Kernel, float], sweep: Sweep) -> float:
    """Only Hopper's sweeps have a backward pass, and there a time for dkv includes the first dq's."""
    counted_twice = sweep[Kernel.DQ][0]["ms"] if {Kernel.DKV, Kernel.DQ} <= times.keys() else 0
    return sum(times.values()) - counted_twice


class Recorded(Runner):
    """Answers from a sweep, and counts what it is asked."""

    method = "recorded"

    def __init__(self, chip: str, sweep: Sweep) -> None:
        super().__init__(1, {}, TRIAL_TIMEOUT_S)
        self.chip, self.sweep, self.compiles = chip, sweep, 0

    def _run(self, job: Job) -> Outcome:
        self.compiles += 1
        whole = step_kernels(job.sizes.use_fused_bwd_kernel, forward_only=len(self.sweep) == 1)
        times = {kernel: self._ms(kernel, job.sizes) for kernel in ([job.kernel] if job.kernel else whole)}
        ms = total_ms(times, self.sweep)
        return Outcome(ms) if math.isfinite(ms) else Outcome(failure="failed in the sweep")

    def _ms(self, kernel: Kernel, sizes: BlockSizes) -> float:
        rows = (row for row in self.sweep[kernel] if row["values"].items() <= vars(sizes).items())
        return next((row["ms"] for row in rows), None) or math.inf


class Replayed(Search):
    """Takes its starts and candidates from the sweep, which may be older than the back end's own."""

    def __init__(self, runner: Recorded, programs: AttentionPrograms, limits: Limits) -> None:
        super().__init__(runner, programs, open_storage(IN_MEMORY), limits)
        self._sweep, forms = runner.sweep, (False,) if programs.forward_only else (True, False)
        self._forms = [self._first(fused) for fused in forms]
        self.defaults = self._forms[0]

    def _first(self, fused: bool) -> BlockSizes:
        firsts = (
            self._sweep[kernel][0]["values"] for kernel in step_kernels(fused, self.programs.forward_only)
        )
        own = functools.reduce(dict.__or__, firsts)
        return BlockSizes(**own, use_fused_bwd_kernel=fused)

    def _try_defaults(self) -> list[Trial]:
        return self.steps(self._forms)

    def _space(self, kernel: Kernel, base: BlockSizes) -> Space:
        space = Space(kernel, base, [row["values"] for row in self._sweep[kernel]], [])
        return dataclasses.replace(space, configurations=list(map(space.sizes, space.candidates)))


def with_no_model(candidates: proposals.Candidates, *rest: Any, propose: Any = proposals.propose) -> int:
    return propose(candidates._replace(forecast=np.zeros_like(candidates.forecast)), *rest)


def at_random(candidates: proposals.Candidates, costs: dict[int, float], pending: set[int], rng: Any) -> int:
    shuffled = candidates._replace(forecast=rng.random(len(candidates.forecast)))
    return proposals.in_forecast_order(shuffled, costs, pending, rng)


SEARCHES = {
    "ours": proposals.propose,
    "the model's order alone": proposals.in_forecast_order,
    "TPE alone": with_no_model,
    "random": at_random,
}


def searched(programs: AttentionPrograms, sweep: Sweep, trials: int, seed: int) -> tuple[float, int]:
    with Recorded(programs.chip, sweep) as runner:
        limits = Limits(trials, seed=seed, layouts=False, front=False)
        search = Replayed(runner, programs, limits)
        search.run()
        return selection.winner(search).outcome.ms, runner.compiles


def compare(programs: AttentionPrograms, sweep: Sweep) -> dict[str, Any]:
    fastest = {kernel: min(row["ms"] or math.inf for row in rows) for kernel, rows in sweep.items()}
    forms = [step_kernels(fused, programs.forward_only) for fused in (True, False)]
    best = min(total_ms({kernel: fastest.get(kernel, math.inf) for kernel in form}, sweep) for form in forms)
    count = sum(map(len, sweep.values()))
    trials = count // 4 - 2 * len(set(forms))  # Each form's first and last steps are compiles too.
    summary: dict[str, Any] = {"sweep_compiles": count, "best_ms": best}
    summary["start_excess"] = round(searched(programs, sweep, 0, 0)[0] / best - 1, 4)
    for name, propose in SEARCHES.items():
        with mock.patch.object(proposals, "propose", propose):
            ms, compiles = np.array([searched(programs, sweep, trials, seed) for seed in range(SEEDS)]).T
        excess = ms / best - 1
        summary[name] = {
            "most_compiles": int(compiles.max()),
            "mean_excess": round(float(excess.mean()), 4),
            "worst_excess": round(float(excess.max()), 4),
            "seeds_within_2_percent": int((excess <= 0.02).sum()),
        }
    return summary


def constants_without_the_sweep() -> model_fit.Constants:
    """The shipped model has seen half of the v5e sweep, which would flatter the searches that it guides."""
    return model_fit.fit(
        [row for row in model_data.rows() if not row.is_held_out and row.source != "v5e sweep"]
    )


def table(summaries: dict[str, dict[str, Any]]) -> str:
    rows = [["Sweep", "Compiles", "Start", *SEARCHES]]
    for name, summary in summaries.items():
        cells = (
            "{mean_excess:.1%}, {worst_excess:.1%}, {seeds_within_2_percent}".format(**summary[x])
            for x in SEARCHES
        )
        compiles = f"{summary['ours']['most_compiles']} of {summary['sweep_compiles']}"
        rows.append([name, compiles, f"{summary['start_excess']:.1%}", *cells])
    return markdown(rows)


@mock.patch.object(defaults, "nearest", lambda chip, problem: None)
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("target", nargs="?", choices=("offline", "h100"), help="default: both")
    parser.add_argument("--sweep", action="store_true", help="time every configuration again, and only that")
    parser.add_argument("--jobs")
    parser.add_argument("--results", type=Path, default=RESULTS, metavar="FOLDER")
    options = parser.parse_args()
    summaries: dict[str, Any] = {}
    for target in [options.target] if options.target else ["offline", "h100"]:
        named, path = cases(target), options.results / f"tuner_search_{target}.json"
        if options.sweep:
            run_sweeps(named, options.jobs, path)
            continue
        record = json.loads(path.read_text())
        libraries, chips = constants_without_the_sweep() if target == "offline" else ({}, {})
        fits = {name: timing.fits()[name]._replace(constants=x) for name, x in libraries.items()}
        with mock.patch.dict(timing.fits(), fits), mock.patch.dict(timing.chip_rates(), chips):
            record["summaries"] = {name: compare(named[name], x) for name, x in record["sweeps"].items()}
        write_json(path, record)
        summaries |= record["summaries"]
    print(table(summaries) if summaries else "Run again without --sweep to compare the searches.")


if __name__ == "__main__":
    main()
