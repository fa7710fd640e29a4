"""The search as one function."""

from __future__ import annotations

import math
import os

import optuna
import tqdm

from tuner.api.result import Result
from tuner.libraries import LIBRARIES
from tuner.programs.builders import AttentionPrograms
from tuner.run.bench import TRIAL_TIMEOUT_S, Bench, open_bench, versions
from tuner.search import selection
from tuner.search.stages import Limits, Search
from tuner.search.storage import IN_MEMORY, open_storage
from tuner.support.errors import TunerError
from tuner.support.units import choice, parse_bytes, parse_count, parse_seconds
from tuner.workload.description import Workload
from tuner.workload.producers import PRODUCERS

TRIALS = 40


def tune(
    workload: Workload,
    *,
    chip: str | None = None,
    method: str | None = None,
    hbm_budget: int | str | None = None,
    forward_only: bool = False,
    kernel: str = "splash_attn",
    producer: str = "none",
    trials: int | str = TRIALS,
    timeout: float | str | None = None,
    trial_timeout: float | str = TRIAL_TIMEOUT_S,
    jobs: int | str | None = None,
    seed: int = 0,
    storage: str | os.PathLike[str] | None = None,
    progress: bool = False,
) -> Result:
    """Finds the fastest `BlockSizes` whose step fits the budget, and never one slower than defaults that fit.

    Everything is compiled and run in worker processes, so this process's JAX is not set up or changed.

    Args:
      workload: The attention call.
      chip: A TPU to estimate for, offline. None measures on the attached device.
      method: `"measured"` on the attached device, `"estimated"` from libtpu's schedule, or `"modelled"` by
        arithmetic. None follows `chip`, and warns if it must model because libtpu is missing.
      hbm_budget: Bytes, or text such as `"2GiB"`, for one chip's arguments, outputs and temporaries.
      forward_only: Leaves out the backward pass.
      kernel: `"splash_attn"`, or `"jax"` for JAX's own splash kernel.
      producer: The code around the attention, which counts towards time and memory; one of `PRODUCERS`.
      trials: The compiles to search with, earlier runs' included. The defaults and finalists add a few.
      timeout: Seconds after which no new trial starts.
      trial_timeout: Seconds after which a trial counts as hung.
      jobs: Worker processes. Offline, one for each core up to 8; on a device, one.
      seed: With one job, the same seed gives the same search.
      storage: An Optuna storage URL, an SQLite file or `":memory:"`. None is a file in the user's cache.
      progress: Shows a bar on standard error.

    Raises:
      NothingFits: With the smallest budget that would do.
      TunerError: For a mistake in the arguments, or if every configuration fails.
    """
    if not isinstance(workload, Workload):
        raise TunerError(f"workload must be a tuner.Workload, not {type(workload).__name__}.")
    if not isinstance(seed, int) or seed < 0:
        raise TunerError(f"seed must be a whole number from 0 up, not {seed!r}.")
    limits = Limits(
        trials=parse_count("trials", trials),
        hbm_budget=math.inf if hbm_budget is None else parse_bytes("hbm_budget", hbm_budget),
        timeout_s=math.inf if timeout is None else parse_seconds("timeout", timeout),
        seed=seed,
    )
    kernel, producer = choice("kernel", kernel, LIBRARIES), choice("producer", producer, PRODUCERS)
    with open_bench(chip, jobs, trial_timeout, method) as bench:
        programs = AttentionPrograms(workload.per_chip(kernel), bench.chip, kernel, producer, forward_only)
        search = Search(bench, programs, storage_for(bench, storage), limits)
        with tqdm.tqdm(total=limits.trials, desc=bench.chip, unit="trial", disable=not progress) as bar:
            search.on_progress = lambda done: bar.update(min(done, limits.trials) - bar.n)
            return conclude(search, workload)


def storage_for(bench: Bench, location: str | os.PathLike[str] | None) -> optuna.storages.BaseStorage:
    """Modelled trials are quicker to make again than to store, so they stay out of the cache."""
    return open_storage(IN_MEMORY if location is None and bench.method == "modelled" else location)


def conclude(search: Search, workload: Workload) -> Result:
    """Runs the search to its end."""
    search.run()
    best, budget = selection.winner(search), search.limits.hbm_budget
    estimator = "cost model" if search.uses_cost_model else "replay"
    return Result(
        block_sizes=best.sizes,
        ms=best.outcome.ms,
        hbm_bytes=best.outcome.hbm_bytes,
        method=search.bench.method,
        estimator=estimator if search.bench.method == "estimated" else None,
        compiler_flags=tuple(f"--{name}={value}" for name, value in best.outcome.compiler_options.items()),
        chip=search.bench.chip,
        workload=workload,
        kernel=search.programs.library_name,
        producer=search.programs.producer,
        forward_only=search.programs.forward_only,
        hbm_budget=None if budget == math.inf else int(budget),
        versions=versions(),
        default=search.steps([search.defaults])[0],
        trials=tuple(
            trial for trial in search.trials() if trial.stage != "step" or search.may_win(trial.sizes)
        ),
        vmem_bytes=best.outcome.vmem_bytes or None,
    )
