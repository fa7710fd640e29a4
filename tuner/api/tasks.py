"""Runs one search, or shares the trials between the searches of a program's calls."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tqdm

from splash_attn.core.block_sizes import BlockSizes
from splash_attn.inspect.signature import Signature
from tuner.api.result import Result, TunedCall
from tuner.offline.model import evidence
from tuner.programs.builders import AttentionPrograms
from tuner.run.pool import finished
from tuner.run.runners import Runner, versions
from tuner.search import selection
from tuner.search.stages import Limits, Search
from tuner.search.storage import IN_MEMORY, open_storage
from tuner.support.chips import TPUS
from tuner.support.errors import TunerError
from tuner.support.units import parse_bytes, parse_count, parse_seconds
from tuner.workload.description import Workload

TRIALS = 40
_FORWARD_SHARE = 0.3
"""Of a step's time. It only weighs the calls, where some forward passes have no backward pass."""


class Task(NamedTuple):
    programs: AttentionPrograms
    forward_passes: int = 1
    backward_passes: int = 1
    workload: Workload | None = None
    """If the user described the call."""
    given: BlockSizes | None = None
    """The complete sizes that the program passes."""
    split_only: bool = False
    assumptions: tuple[str, ...] = ()
    full_cache: AttentionPrograms | None = None
    """The same call later in decoding, on which the winner may not be slower."""

    @property
    def steps(self) -> float:
        """How many of the tuned step the program's passes amount to."""
        if self.programs.forward_only:
            return self.forward_passes
        return _FORWARD_SHARE * self.forward_passes + (1 - _FORWARD_SHARE) * self.backward_passes


def limits_of(
    trials: int | str | None, hbm_budget: int | str | None, timeout: float | str | None, seed: int
) -> Limits:
    """0 trials stands for the default, which depends on how many calls there are."""
    if not isinstance(seed, int) or seed < 0:
        raise TunerError(f"seed must be a whole number from 0 up, not {seed!r}.")
    return Limits(
        trials=0 if trials is None else parse_count("trials", trials),
        hbm_budget=math.inf if hbm_budget is None else parse_bytes("hbm_budget", hbm_budget),
        timeout_s=math.inf if timeout is None else parse_seconds("timeout", timeout),
        seed=seed,
    )


def run_tasks(
    runner: Runner,
    tasks: Sequence[Task],
    limits: Limits,
    storage: str | os.PathLike[str] | None,
    progress: bool,
) -> list[TunedCall]:
    """In the order of `tasks`. The defaults are timed first, and the trials then follow the time."""
    total = limits.trials or TRIALS * (len(tasks) + 1) // 2
    # Modelled trials are quicker to make again than to store, so they stay out of the cache.
    opened = open_storage(IN_MEMORY if storage is None and runner.method == "modelled" else storage)
    searches = [Search(runner, x.programs, opened, limits._replace(split_only=x.split_only)) for x in tasks]
    with side_by_side(runner, total, disable=not progress) as (threads, show_progress):
        weights = [1.0]
        if len(tasks) > 1:
            steps = [threads.submit(search.default_step) for search in searches]
            times = [finished(step).result().outcome.ms for step in steps]
            weights = [task.steps * ms for task, ms in zip(tasks, times, strict=True)]
        for search, trials in zip(searches, _apportion(total, weights), strict=True):
            search.limits = search.limits._replace(trials=trials)
            search.on_progress = functools.partial(show_progress, search)
        order = sorted(range(len(tasks)), key=lambda number: -weights[number])
        explored = {n: threads.submit(explore, searches[n], tasks[n].given) for n in order}
        _raise_worst(tasks, [finished(explored[number]).exception() for number in range(len(tasks))])
        # Last, and one at a time: compiles beside the finalists' timings would disturb the host's clock.
        decided = [
            finished(threads.submit(decide, search, task.workload, task.given, task.full_cache))
            for task, search in zip(tasks, searches, strict=True)
        ]
    _raise_worst(tasks, [future.exception() for future in decided])
    results = [future.result() for future in decided]
    whole_ms = sum(task.steps * result.ms for task, result in zip(tasks, results, strict=True))
    return [
        TunedCall(
            result,
            task.steps * result.ms / whole_ms,
            task.forward_passes,
            task.backward_passes,
            task.assumptions,
        )
        for task, result in zip(tasks, results, strict=True)
    ]


@contextlib.contextmanager
def side_by_side(
    runner: Runner, total: int, **bar_options: Any
) -> Iterator[tuple[concurrent.futures.Executor, Callable[[Search, int], None]]]:
    """Threads for several searches, and the function by which each shows its trials in their one bar."""
    bar = tqdm.tqdm(total=total, desc=runner.chip, unit="trial", **bar_options)
    done: dict[Search, int] = {}
    counting = threading.Lock()

    def show_progress(search: Search, trials: int) -> None:
        with counting:
            done[search] = trials
            bar.update(min(sum(done.values()), total) - bar.n)

    threads = concurrent.futures.ThreadPoolExecutor(runner.jobs)
    try:
        yield threads, show_progress
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        bar.close()


def conclude(search: Search, workload: Workload | None, given: BlockSizes | None = None) -> Result:
    explore(search, given)
    return decide(search, workload, given)


def explore(search: Search, given: BlockSizes | None) -> None:
    """Runs the search to its end. The `given` sizes compete too."""
    search.run()
    search.steps([] if given is None else [given])


def decide(
    search: Search,
    workload: Workload | None,
    given: BlockSizes | None,
    full_cache: AttentionPrograms | None = None,
) -> Result:
    """Picks the winner of an explored search."""
    signature = Signature.of(search.programs.attention.inputs)
    best, budget = selection.winner(search, given, full_cache), search.limits.hbm_budget
    estimator = "cost model" if search.uses_cost_model else "replay"
    is_offline = search.runner.method != "measured" and search.runner.chip in TPUS
    trust = evidence.trust(search.programs) if is_offline else None
    return Result(
        block_sizes=best.sizes,
        ms=best.outcome.ms,
        hbm_bytes=best.outcome.hbm_bytes,
        method=search.runner.method,
        estimator=estimator if search.runner.method == "estimated" else None,
        compiler_flags=best.outcome.compiler_flags,
        chip=search.runner.chip,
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
        # A description says nothing of sinks, dropout and the like, so its sizes serve with any.
        signature=signature if workload is None else dataclasses.replace(signature, scoring=None),
        given=None if given is None else search.steps([given])[0],
        vmem_bytes=best.outcome.vmem_bytes or None,
        likely_error=trust.likely_error if trust else None,
        unchecked=trust.unchecked if trust else (),
    )


def _apportion(total: int, weights: Sequence[float]) -> list[int]:
    """By weight, but for a quarter that is shared evenly: even a small call may be far from its best."""
    whole = sum(weights)
    quotas = [
        total * (0.25 / len(weights) + 0.75 * (x / whole if whole else 1 / len(weights))) for x in weights
    ]
    ends = [0, *(round(sum(quotas[: number + 1])) for number in range(len(quotas)))]
    return [end - start for start, end in itertools.pairwise(ends)]


def _raise_worst(tasks: Sequence[Task], errors: Sequence[BaseException | None]) -> None:
    """Of the calls that do not fit, the largest says which budget would do for all."""
    failed = [(task, error) for task, error in zip(tasks, errors, strict=True) if error]
    if not failed:
        return
    task, error = max(failed, key=lambda pair: getattr(pair[1], "smallest_hbm_bytes", math.inf))
    if len(tasks) > 1 and isinstance(error, TunerError):
        error.args = (f"for {Signature.of(task.programs.attention.inputs)}: {error}",)
    raise error
