"""Trials in Optuna's storage, where they outlive a run and can be shared between machines."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import math
import os
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import optuna
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import FrozenTrial, TrialState

from splash_attn.core.block_sizes import BlockSizes
from tuner.libraries.fields import form, sizes_from_dict
from tuner.programs.jobs import Outcome
from tuner.search import proposals
from tuner.search.space import Space

FIRST_TIMINGS = "3172a053a27becc05d726050383e3f77087b5782098cfe7daefb3273189a224d"
RETIMINGS: dict[str, set[Any]] = {
    "matrix waits": {("v5e", "measured"), *((chip, "estimated") for chip in ("v4", "v5e", "v5p", "7x"))},
    "unpadded Hopper kernels": {("h100", "measured")},
    "megacore shares blocks": {
        (chip, method) for chip in ("v4", "v5p") for method in ("estimated", "measured")
    },
    "the output's remainder": {"splash_attn"},
    "each chip's own rates": {(chip, "estimated") for chip in ("v4", "v5e", "v5p", "7x")},
    "dq in turns": {("h100", "measured")},
    "folded statistics": {("h100", "measured")},
}
"""Each change to a kernel or the replay that outdates stored times, oldest first, and whose they are: those
of a chip and a method, or all of a library's."""


class Trial(NamedTuple):
    stage: str
    """A kernel's name, or "step" for the forward and backward passes together."""
    sizes: BlockSizes
    outcome: Outcome

    def fits(self, budget: float) -> bool:
        return self.outcome.failure is None and self.outcome.hbm_bytes <= budget


def timing_revisions(chip: str, method: str, library: str) -> list[str]:
    """Oldest first."""
    own = {(chip, method), library}
    return [FIRST_TIMINGS, *(name for name, outdated in RETIMINGS.items() if own & outdated)]


def study_name(stage: str, revision: str, *identity: object) -> str:
    """Trials are reused only where the workload, the libraries and the timing revision are all the same."""
    digest = hashlib.sha256(repr((revision, identity)).encode()).hexdigest()
    return f"splash-tune/{stage}/{digest[:16]}"


def fastest_steps(storage: optuna.storages.BaseStorage, name: str) -> list[BlockSizes]:
    """A step study's configurations, the fastest first. Empty if there is no such study."""
    try:
        trials = _finished(
            "step", optuna.load_study(storage=storage, study_name=name).get_trials(deepcopy=False)
        )
    except KeyError:
        return []
    return [x.sizes for x in sorted(trials, key=lambda trial: trial.outcome.ms) if x.fits(math.inf)]


class StepStudy:
    """Whole steps, which the search names outright."""

    def __init__(self, storage: optuna.storages.BaseStorage, name: str) -> None:
        self._study = optuna.create_study(storage=storage, study_name=name, load_if_exists=True)
        self._added: set[BlockSizes] = set()

    def trials(self) -> list[Trial]:
        """The latest word on each configuration.

        An earlier run's failures are left out, and so tried again: their cause may have passed.
        """
        latest = {trial.sizes: trial for trial in _finished("step", self._study.get_trials(deepcopy=False))}
        return [trial for trial in latest.values() if not trial.outcome.failure or trial.sizes in self._added]

    def start_like(self, sizes: BlockSizes) -> BlockSizes:
        """Where the first run began with this form, or `sizes` in the first run.

        The kernels' studies grow from there, so they resume even after the defaults have changed.
        """
        recorded = (trial.sizes for trial in _finished("step", self._study.get_trials(deepcopy=False)))
        return next((x for x in recorded if form(x) == form(sizes)), sizes)

    def add(self, sizes: BlockSizes, outcome: Outcome) -> None:
        self._added.add(sizes)
        _finish(self._study, self._study.ask(), sizes, outcome)


class KernelStudy(optuna.samplers.BaseSampler):
    """One kernel's study, and its sampler: every choice is among the candidates that are left."""

    def __init__(
        self, storage: optuna.storages.BaseStorage, name: str, space: Space, goal: Goal, forecast: np.ndarray
    ) -> None:
        self.space, self._goal = space, goal
        self._rows = {_key(values): row for row, values in enumerate(space.candidates)}
        columns = {name: [values[name] for values in space.candidates] for name in space.candidates[0]}
        self._distributions: dict[str, optuna.distributions.BaseDistribution] = {
            name: optuna.distributions.CategoricalDistribution(list(dict.fromkeys(column)))
            for name, column in columns.items()
        }
        points = np.array([_with_typical_for_none(column) for column in columns.values()]).T
        self._candidates = proposals.Candidates(points, forecast)
        self._study = optuna.create_study(storage=storage, study_name=name, sampler=self, load_if_exists=True)
        for trial in self._study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            if _is_abandoned(trial):
                with contextlib.suppress(UpdateFinishedTrialError):
                    self._study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)
        # An earlier run's timeouts and crashes are tried again, and use up no trial.
        self._forgiven = {
            trial.number
            for trial in self._study.get_trials(deepcopy=False)
            if "outcome" in trial.user_attrs and Outcome(**trial.user_attrs["outcome"]).may_not_recur
        }

    def trials(self) -> list[Trial]:
        return _finished(self.space.kernel.value, self._claimed())

    def progress(self) -> Progress:
        claimed = self._claimed()
        spent = sum(trial.user_attrs.get("budget") == str(self._goal.budget) for trial in claimed)
        return Progress(spent, len({self._row(trial) for trial in claimed} - {None}) == len(self._rows))

    def ask(self) -> tuple[BlockSizes, Callable[[Outcome | None], None]]:
        """Sizes to try, and the function that takes their outcome, or None if the trial was cut short."""
        trial = self._study.ask(self._distributions)
        owner = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "expires": time.time() + self._goal.lease_s,
        }
        trial.set_user_attr("owner", owner)
        trial.set_user_attr("budget", str(self._goal.budget))
        sizes = self.space.sizes(trial.params)
        return sizes, functools.partial(_finish, self._study, trial, sizes)

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, Any]:
        return self._distributions

    def sample_relative(self, study: optuna.Study, trial: FrozenTrial, search_space: Any) -> dict[str, Any]:
        claimed = {row: each for each in self._claimed() if (row := self._row(each)) is not None}
        records = {row: each.user_attrs.get("outcome") for row, each in claimed.items()}
        costs = self._costs({row: Outcome(**record) for row, record in records.items() if record})
        if len(claimed) == len(self._rows):  # Another machine has just taken the last one.
            return self.space.candidates[0]
        rng = np.random.default_rng([self._goal.seed, len(claimed)])
        propose = proposals.in_forecast_order if self._goal.forecast_is_exact else proposals.propose
        return self.space.candidates[propose(self._candidates, costs, set(claimed) - set(costs), rng)]

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: Any
    ) -> Any:
        return self.space.candidates[0][param_name]

    def _claimed(self) -> list[FrozenTrial]:
        trials = (
            each for each in self._study.get_trials(deepcopy=False) if each.number not in self._forgiven
        )
        return [each for each in trials if each.state == TrialState.RUNNING or "outcome" in each.user_attrs]

    def _row(self, trial: FrozenTrial) -> int | None:
        return self._rows.get(_key(trial.params))

    def _costs(self, outcomes: dict[int, Outcome]) -> dict[int, float]:
        """A kernel alone takes less memory than its step. The start shows by how much."""
        start = outcomes.get(0)
        rest = max(self._goal.step_hbm_bytes - start.hbm_bytes, 0) if start and not start.failure else 0
        return {
            row: math.inf
            if each.failure
            else proposals.cost(each.ms, each.hbm_bytes + rest, self._goal.budget)
            for row, each in outcomes.items()
        }


class Progress(NamedTuple):
    spent: int
    """Trials made or running under this budget. Those made under another inform the search for free."""
    is_exhausted: bool


class Goal(NamedTuple):
    budget: float
    seed: int
    lease_s: float
    """How long another machine waits for a trial before it takes it for lost."""
    forecast_is_exact: bool = False
    step_hbm_bytes: int = 0
    """Of the whole step with the study's first sizes, if known."""


def _finish(study: optuna.Study, trial: optuna.Trial, sizes: BlockSizes, outcome: Outcome | None) -> None:
    ms = outcome.ms if outcome and outcome.failure is None else None
    with contextlib.suppress(UpdateFinishedTrialError):  # Another machine gave it up, so it is tried again.
        if outcome:
            trial.set_user_attr("block_sizes", sizes.to_dict())
            trial.set_user_attr("outcome", dataclasses.asdict(outcome))
        study.tell(trial, ms, TrialState.FAIL if ms is None else TrialState.COMPLETE, skip_if_finished=True)


def _finished(stage: str, trials: Sequence[FrozenTrial]) -> list[Trial]:
    return [
        Trial(stage, sizes_from_dict(each.user_attrs["block_sizes"]), Outcome(**each.user_attrs["outcome"]))
        for each in trials
        if "outcome" in each.user_attrs
    ]


def _is_abandoned(trial: FrozenTrial) -> bool:
    if (owner := trial.user_attrs.get("owner")) is None:
        return trial.datetime_start is None or time.time() - trial.datetime_start.timestamp() > 60
    if owner["host"] == socket.gethostname():
        try:
            os.kill(owner["pid"], 0)
        except ProcessLookupError:
            return True
        except PermissionError:
            pass
    return time.time() > owner["expires"]


def _key(values: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(sorted(values.items()))


def _with_typical_for_none(column: list[Any]) -> list[float]:
    typical = float(np.median([value for value in column if value] or [1]))
    return [typical if value is None else value for value in column]
