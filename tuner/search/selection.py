"""Picks the winner among a finished search's steps."""

from __future__ import annotations

import dataclasses
import math
import statistics

from splash_attn.core.block_sizes import BlockSizes
from tuner.programs.builders import AttentionPrograms
from tuner.programs.jobs import Job, Outcome
from tuner.run.runners import DeviceRunner
from tuner.search.stages import Search
from tuner.search.studies import Trial
from tuner.support.errors import NothingFits, TunerError
from tuner.support.units import format_bytes

_FINALISTS = 3
_CONTENDS_WITHIN = 1.1
_ROUNDS = 3
_NOISE = 1.015
"""How much faster than the defaults, or the program's own sizes, a measurement must be, to be believed."""


def winner(
    search: Search, given: BlockSizes | None = None, full_cache: AttentionPrograms | None = None
) -> Trial:
    """The fastest step that fits, if it surely beats the incumbents: the defaults and any `given` sizes.

    A modelled winner must beat them by more than the model's error. On a device, the finalists are timed
    again in turn, and the winner must match the reference.
    """
    ranked, incumbents = _ranked(search), (search.defaults, given)
    incumbent = next((trial for trial in ranked if trial.sizes in incumbents), None)
    if incumbent and full_cache:
        ranked = _no_slower(search, ranked, incumbent, full_cache)
    if search.model and incumbent and not search.model.is_surely_faster(ranked[0].outcome, incumbent.outcome):
        return incumbent
    if not isinstance(search.runner, DeviceRunner):
        return ranked[0]
    close = [
        trial for trial in ranked[:_FINALISTS] if trial.outcome.ms <= _CONTENDS_WITHIN * ranked[0].outcome.ms
    ]
    finalists = [trial for trial in ranked if trial in close or trial.sizes in incumbents]
    if len(finalists) > 1:
        finalists = _timed_in_turn(search, finalists)
    for trial in sorted(finalists, key=lambda x: x.outcome.ms / (_NOISE if x.sizes in incumbents else 1)):
        bare = dataclasses.replace(search.programs, producer="none")
        if (wrong := search.runner.check(Job(bare, trial.sizes))) is None:
            return trial
        search.step_study.add(trial.sizes, Outcome(failure=wrong))
    return winner(search, given, full_cache)


def _no_slower(
    search: Search, ranked: list[Trial], incumbent: Trial, programs: AttentionPrograms
) -> list[Trial]:
    """Without those that beat the incumbent, but lose to it on `programs`."""

    def ms(trial: Trial) -> float:
        outcome = search.runner.run(dataclasses.replace(search.job(trial.sizes), programs=programs))
        return math.inf if outcome.failure else outcome.ms

    place = ranked.index(incumbent)
    limit = ms(incumbent) if place else 0
    rest = [trial for trial in ranked[place + 1 :] if trial.sizes == search.defaults]
    return [*(trial for trial in ranked[:place] if ms(trial) <= limit), incumbent, *rest]


def _timed_in_turn(search: Search, finalists: list[Trial]) -> list[Trial]:
    """So that a drift in the device's clock or temperature falls on all alike."""
    rounds = [[search.runner.run(search.job(trial.sizes)) for trial in finalists] for _ in range(_ROUNDS)]
    timed = []
    for trial, outcomes in zip(finalists, zip(*rounds, strict=True), strict=True):
        outcome = next((outcome for outcome in outcomes if outcome.failure), None)
        outcome = outcome or dataclasses.replace(outcomes[0], ms=statistics.median(x.ms for x in outcomes))
        search.step_study.add(trial.sizes, outcome)
        timed.append(trial._replace(outcome=outcome))
    return [trial for trial in timed if trial.fits(search.limits.hbm_budget)]


def _ranked(search: Search) -> list[Trial]:
    """The steps that fit, the fastest first. The defaults win a tie."""
    steps = [trial for trial in search.step_study.trials() if search.may_win(trial.sizes)]
    budget = search.limits.hbm_budget
    if fitting := [trial for trial in steps if trial.fits(budget)]:
        return sorted(fitting, key=lambda trial: (trial.outcome.ms, trial.sizes != search.defaults))
    if working := [trial for trial in steps if trial.fits(math.inf)]:
        smallest = min(trial.outcome.hbm_bytes for trial in working)
        raise NothingFits(
            f"nothing fits an HBM budget of {format_bytes(budget)}; the smallest that would is "
            f"{format_bytes(smallest)} ({smallest} bytes).",
            smallest,
        )
    first = str(steps[0].outcome.failure)
    remedy = "; try a longer trial_timeout." if first.startswith("hung") else ""
    raise TunerError(f"every configuration failed. The first: {first}{remedy}")
