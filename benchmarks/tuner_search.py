"""The search against an exhaustive sweep, and against random search with as many compiles.

    python -m benchmarks.tuner_search offline --sweep     # JAX's kernel for v5e: about 10 minutes
    python -m benchmarks.tuner_search h100 --sweep        # our kernels, on an attached H100
    python -m benchmarks.tuner_search offline             # from the recorded sweep, in seconds

Each configuration is timed once, and every search then reads those timings, so that noise favours no one.
A step's time is the sum of its kernels'. Both searches start from the rule of thumb, since the default
tables may already hold the answer.
"""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from splash_attn import BlockSizes
from splash_attn.core.backend import Kernel
from splash_attn.dispatch import defaults
from tuner.api.tables import WORKLOADS
from tuner.libraries.fields import step_kernels
from tuner.programs.builders import AttentionPrograms
from tuner.programs.jobs import Job, Outcome
from tuner.run.bench import TRIAL_TIMEOUT_S, Bench, open_bench, versions
from tuner.search import selection, surrogate
from tuner.search.space import Space, space_of
from tuner.search.stages import Limits, Search
from tuner.search.storage import IN_MEMORY, open_storage
from tuner.support import files
from tuner.workload.description import Workload

CASES = {
    "offline": AttentionPrograms(
        Workload(batch=4, seq=4096, q_heads=32, kv_heads=8, head_dim=128).per_chip(),
        "v5e",
        "jax",
        forward_only=True,
    ),
    "h100": AttentionPrograms(WORKLOADS["oss-window"].per_chip(), "h100"),
}
SEEDS = 20

type Sweep = dict[str, list[dict[str, Any]]]
"""For each kernel, each configuration's values and its ms, or None if it failed."""


def spaces(programs: AttentionPrograms) -> list[Space]:
    library, found = programs.library, {}
    for start in filter(None, (library.start(fused=True), library.start(fused=False))):
        for kernel in step_kernels(start.use_fused_bwd_kernel, programs.forward_only):
            found[kernel] = space_of(library, kernel, start)
    return list(found.values())


def run_sweep(programs: AttentionPrograms, jobs: str | None) -> Sweep:
    with open_bench(programs.chip, jobs, TRIAL_TIMEOUT_S) as bench:
        running = {
            space.kernel: [
                (x, bench.submit(Job(programs, space.sizes(x), space.kernel))) for x in space.candidates
            ]
            for space in spaces(programs)
        }
        return {
            kernel: [{"values": values, "ms": future.result().ms or None} for values, future in trials]
            for kernel, trials in running.items()
        }


class Recorded(Bench):
    """Answers from a sweep, and counts what it is asked."""

    method = "recorded"

    def __init__(self, chip: str, sweep: Sweep) -> None:
        super().__init__(1, {}, TRIAL_TIMEOUT_S)
        self.chip, self.sweep, self.compiles = chip, sweep, 0

    def _run(self, job: Job) -> Outcome:
        self.compiles += 1
        whole = step_kernels(job.sizes.use_fused_bwd_kernel, forward_only=len(self.sweep) == 1)
        ms = sum(self._ms(kernel, job.sizes) for kernel in ([job.kernel] if job.kernel else whole))
        return Outcome(ms) if math.isfinite(ms) else Outcome(failure="failed in the sweep")

    def _ms(self, kernel: Kernel, sizes: BlockSizes) -> float:
        rows = (row for row in self.sweep[kernel] if row["values"].items() <= vars(sizes).items())
        return next((row["ms"] for row in rows), None) or math.inf


def at_random(
    candidates: surrogate.Candidates, costs: dict[int, float], pending: set[int], rng: np.random.Generator
) -> int:
    untried = [row for row in range(len(candidates.points)) if row not in costs and row not in pending]
    return 0 if untried[0] == 0 else int(rng.choice(untried))


def searched(programs: AttentionPrograms, sweep: Sweep, trials: int, seed: int) -> tuple[float, int]:
    with Recorded(programs.chip, sweep) as bench:
        limits = Limits(trials, seed=seed, layouts=False, front=False)
        search = Search(bench, programs, open_storage(IN_MEMORY), limits)
        search.run()
        return selection.winner(search).outcome.ms, bench.compiles


def compare(programs: AttentionPrograms, sweep: Sweep) -> dict[str, Any]:
    fastest = {kernel: min(row["ms"] or math.inf for row in rows) for kernel, rows in sweep.items()}
    forms = [step_kernels(fused, programs.forward_only) for fused in (True, False)]
    best = min(sum(fastest.get(kernel, math.inf) for kernel in form) for form in forms)
    count = sum(map(len, sweep.values()))
    trials = count // 4 - 2 * len(set(forms))  # Each form's first and last steps are compiles too.
    summary: dict[str, Any] = {"sweep_compiles": count, "best_ms": best}
    summary["defaults_excess"] = round(searched(programs, sweep, 0, 0)[0] / best - 1, 4)
    for name, propose in (("search", surrogate.propose), ("random", at_random)):
        with mock.patch.object(surrogate, "propose", propose):
            ms, compiles = np.array([searched(programs, sweep, trials, seed) for seed in range(SEEDS)]).T
        excess = ms / best - 1
        summary[name] = {
            "most_compiles": int(compiles.max()),
            "mean_excess": round(float(excess.mean()), 4),
            "worst_excess": round(float(excess.max()), 4),
            "seeds_within_2_percent": f"{(excess <= 0.02).sum()} of {SEEDS}",
        }
    return summary


@mock.patch.object(defaults, "nearest", lambda chip, problem: None)
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--sweep", action="store_true", help="time every configuration again")
    parser.add_argument("--jobs")
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results", metavar="FOLDER")
    options = parser.parse_args()
    programs, path = CASES[options.case], options.results / f"tuner_search_{options.case}.json"
    if options.sweep:
        files.write_json(path, {"versions": versions(), "sweep": run_sweep(programs, options.jobs)})
    record = json.loads(path.read_text())
    record["summary"] = compare(programs, record["sweep"])
    files.write_json(path, record)
    print(json.dumps(record["summary"], indent=2))


if __name__ == "__main__":
    main()
