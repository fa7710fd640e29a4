"""The search: the defaults, then layouts, then each kernel apart, then the whole step from the best parts."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import optuna

from splash_attn.core.backend import Kernel
from splash_attn.core.block_sizes import LAYOUT_FIELDS, BlockSizes, QKVLayout
from tuner.libraries.fields import Part, form, parts, step_kernels
from tuner.offline.model import StepModel, timing
from tuner.programs.builders import AttentionPrograms
from tuner.programs.jobs import Job, Outcome
from tuner.run.runners import Runner, versions
from tuner.search.proposals import forecast
from tuner.search.space import Space, space_of
from tuner.search.studies import (
    Goal,
    KernelStudy,
    StepStudy,
    Trial,
    fastest_steps,
    study_name,
    timing_revisions,
)
from tuner.support.chips import entry_for

_SHARES = {Kernel.FORWARD: 3.0, Kernel.FUSED: 3.0, Kernel.DKV: 2.5, Kernel.DQ: 1.5}
"""Of the trials. A form that starts behind gets a third as many."""
_LAYOUT_FLIPS = ("qkv", "qk", "v", "q", "k", "qv", "kv")
_ASSEMBLY_ATTEMPTS = 4


class Limits(NamedTuple):
    trials: int
    hbm_budget: float = math.inf
    timeout_s: float = math.inf
    seed: int = 0
    layouts: bool = True
    """Whether to search them."""
    both_forms: bool = True
    """Whether to also search the forms that the defaults do not have."""
    front: bool = True
    """Whether to also build the steps that cannot win, but show what more or less memory would give."""
    split_only: bool = False
    """Whether the backward pass must be the split one."""


class Search:
    def __init__(
        self,
        runner: Runner,
        programs: AttentionPrograms,
        storage: optuna.storages.BaseStorage,
        limits: Limits,
    ) -> None:
        self.runner, self.programs, self.limits = runner, programs, limits
        self.on_progress: Callable[[int], object] = lambda trials_done: None
        self.uses_cost_model = False
        self._storage, self._library = storage, programs.library
        starts = self._library.starts()
        self.defaults = next((x for x in starts if limits.split_only and form(x) == "split"), starts[0])
        self.model = StepModel(programs) if runner.method == "modelled" else None
        """Set when its word is final, because nothing will compile or run the result."""
        *self._outdated_revisions, self._revision = timing_revisions(
            runner.chip, runner.method, programs.library_name
        )
        self.step_study = StepStudy(storage, self._study_name("step"))
        self.studies: dict[Part, KernelStudy] = {}
        self._started = time.monotonic()

    def run(self) -> None:
        """Afterwards `step_study` holds every step that may win, the defaults among them."""
        starts = self._try_defaults()
        leader = min(starts, key=self._rank).sizes
        leader, spent = self._choose_layouts(leader)
        layouts = {name: getattr(leader, name) for name in LAYOUT_FIELDS}
        forms = [dataclasses.replace(start.sizes, **layouts) for start in starts]
        self._open_studies(forms, [start.outcome.hbm_bytes for start in starts])
        # A form that is faster but over the budget may fit with other sizes.
        fastest = min(starts, key=lambda start: start.outcome.ms or math.inf).sizes
        favoured = {*self._parts(leader), *self._parts(fastest)}
        shares = {part: _SHARES[part[0]] / (1 if part in favoured else 3) for part in self.studies}
        self._search_kernels(shares, spent)
        self._assemble(forms)

    def default_step(self) -> Trial:
        self._try_defaults()
        return self.steps([self.defaults])[0]

    def trials(self) -> list[Trial]:
        return [
            trial for study in self.studies.values() for trial in study.trials()
        ] + self.step_study.trials()

    def steps(self, wanted: Iterable[BlockSizes]) -> list[Trial]:
        """Compiles those that the study does not hold yet."""
        wanted = list(dict.fromkeys(wanted))
        known = {trial.sizes for trial in self.step_study.trials()}
        running = {sizes: self.runner.submit(self.job(sizes)) for sizes in wanted if sizes not in known}
        for sizes, future in running.items():  # Not as they finish, so that a search repeats exactly.
            self.step_study.add(sizes, future.result())
        trials = {trial.sizes: trial for trial in self.step_study.trials()}
        return [trials[sizes] for sizes in wanted]

    def may_win(self, sizes: BlockSizes) -> bool:
        if self.limits.split_only and sizes.use_fused_bwd_kernel:
            return False
        return sizes == self.defaults or all(self._is_safe(kernel, sizes) for kernel in self._kernels(sizes))

    def job(self, sizes: BlockSizes, kernel: Kernel | None = None) -> Job:
        return Job(self.programs, sizes, kernel, self.uses_cost_model)

    def _try_defaults(self) -> list[Trial]:
        """One step for each form. If the replay cannot read these, it is not used."""
        forms = {self._parts(self.defaults): self.defaults}
        for sizes in self._library.starts() if self.limits.both_forms and not self.limits.split_only else ():
            forms.setdefault(self._parts(sizes), sizes)
        trials = self._starts(forms.values())
        if unread := next((trial.outcome for trial in trials if trial.outcome.replay_failed), None):
            warnings.warn(
                f"{unread.failure}. A plain cost model ranks instead; its times are rough.", stacklevel=2
            )
            self.uses_cost_model = True
            self.step_study = StepStudy(self._storage, self._study_name("step"))
            return self._starts(forms.values())
        return trials

    def _starts(self, forms: Iterable[BlockSizes]) -> list[Trial]:
        starts = list(map(self._start_like, forms))
        return self.steps([*starts, self.defaults])[: len(starts)]

    def _start_like(self, sizes: BlockSizes) -> BlockSizes:
        """A study whose times are outdated hands on its fastest step of this form."""
        for revision in reversed(self._outdated_revisions):
            for earlier in fastest_steps(self._storage, study_name("step", revision, *self._identity())):
                still_runs = not any(self._library.why_invalid(x, earlier) for x in self._kernels(earlier))
                if still_runs and form(earlier) == form(sizes):
                    return earlier
        return self.step_study.start_like(sizes)

    def _open_studies(self, forms: Sequence[BlockSizes], step_hbm_bytes: Sequence[int]) -> None:
        goal = Goal(
            self.limits.hbm_budget, self.limits.seed, 3 * self.runner.timeout_s, self.model is not None
        )
        for base, hbm_bytes in zip(forms, step_hbm_bytes, strict=True):
            for part in self._parts(base):
                if part not in self.studies:
                    kernel = part[0]
                    space = self._space(kernel, base)
                    name = self._study_name(kernel, space)
                    own = goal if kernel == Kernel.FORWARD else goal._replace(step_hbm_bytes=hbm_bytes)
                    expected = forecast(self.programs, space, own.budget, own.step_hbm_bytes)
                    self.studies[part] = KernelStudy(self._storage, name, space, own, expected)

    def _space(self, kernel: Kernel, base: BlockSizes) -> Space:
        return space_of(self._library, kernel, base).where(lambda _, sizes: self._is_safe(kernel, sizes))

    def _is_safe(self, kernel: Kernel, sizes: BlockSizes) -> bool:
        return self.model is None or self.model.is_clear_of_vmem_limit(kernel, sizes)

    def _choose_layouts(self, start: BlockSizes) -> tuple[BlockSizes, int]:
        """On the whole step, since layouts act mostly through the copies around the kernels."""
        if not self.limits.layouts or not entry_for(self.runner.chip).has_layouts:
            return start, 0
        flips = _LAYOUT_FLIPS if self.model else _LAYOUT_FLIPS[: self.limits.trials // 10]
        flipped = [_flip(start, operands) for operands in flips]
        tried = self.steps([start])
        for batch in itertools.batched(flipped, self.runner.jobs):
            if self._time_used() < 0.25:
                tried += self.steps(batch)
                self.on_progress(len(tried) - 1)
        leader = min(tried, key=self._rank)
        if not self.model:
            return leader.sizes, len(tried) - 1
        # The compiler has shown that our default layouts need no copies. The peers' are just one choice.
        may_stay = not self.programs.is_peer and tried[0].fits(self.limits.hbm_budget)
        is_unsure = not self.model.is_surely_faster(leader.outcome, tried[0].outcome)
        return start if may_stay and is_unsure else leader.sizes, 0

    def _search_kernels(self, shares: dict[Part, float], spent_before: int) -> None:
        """Gives each free worker a trial of the kernel that is furthest behind its share."""
        running: dict[concurrent.futures.Future[Outcome], Callable[[Outcome | None], None]] = {}
        try:
            while True:
                if part := self._next_part(shares, spent_before, len(running)):
                    sizes, finish = self.studies[part].ask()
                    running[self.runner.submit(self.job(sizes, part[0]))] = finish
                elif running:
                    future = next(concurrent.futures.as_completed(running))
                    outcome = future.result()
                    running.pop(future)(outcome)
                else:
                    return
        finally:
            for finish in running.values():
                finish(None)

    def _next_part(self, shares: dict[Part, float], spent_before: int, running: int) -> Part | None:
        """None if no trial may start now."""
        if running >= self.runner.jobs:
            return None
        progress = {part: study.progress() for part, study in self.studies.items()}
        total = spent_before + sum(each.spent for each in progress.values())
        self.on_progress(total - running)
        unfinished = [part for part, each in progress.items() if not each.is_exhausted]
        # The model's trials compile nothing, so every study gets its start and the model's favourite.
        if self.model and (neglected := [part for part in unfinished if progress[part].spent < 2]):
            return neglected[0]
        # A trial learns nothing from those still running, so few run at once for one kernel.
        if total >= self.limits.trials or self._time_used() >= 1 or running >= 2 * len(unfinished):
            return None
        return min(unfinished, key=lambda part: (progress[part].spent + 1) / shares[part])

    def _assemble(self, starts: Sequence[BlockSizes]) -> None:
        """A kernel alone takes a little less memory than its step, so an overshoot tightens the limit."""
        budget = self.limits.hbm_budget
        limits = dict.fromkeys(starts, budget)
        extremes = [self._best_parts(start, limit)[0] for start in starts for limit in (math.inf, 0)]
        for _ in range(_ASSEMBLY_ATTEMPTS):
            picks = {start: self._best_parts(start, limit) for start, limit in limits.items()}
            wanted = [sizes for sizes, _ in picks.values()] + (extremes if self.limits.front else [])
            fitting = {trial.sizes for trial in self.steps(wanted) if trial.fits(budget)}
            limits = {start: largest - 1 for start, (sizes, largest) in picks.items() if sizes not in fitting}
        if limits:
            self.steps(extremes)

    def _best_parts(self, start: BlockSizes, limit: float) -> tuple[BlockSizes, int]:
        """Each kernel's fastest trial within `limit`, or else its smallest; and the most that any took."""
        sizes, largest = start, 0
        for part in self._parts(start):
            kernel, space = part[0], self.studies[part].space
            options = []
            for trial in self.studies[part].trials():
                merged = space.merged(trial.sizes, sizes)
                is_valid = self._library.why_invalid(kernel, merged) is None and self._is_safe(kernel, merged)
                if trial.outcome.failure is None and is_valid:
                    options.append((trial.outcome, merged))
            if options:
                least = min(outcome.hbm_bytes for outcome, _ in options)
                within = [option for option in options if option[0].hbm_bytes <= max(limit, least * 1.002)]
                outcome, sizes = min(within, key=lambda option: option[0].ms)
                largest = max(largest, outcome.hbm_bytes)
        return sizes, largest

    def _rank(self, trial: Trial) -> tuple[Any, ...]:
        """The fastest that fits, or else the smallest."""
        outcome = trial.outcome
        return outcome.failure is not None, max(outcome.hbm_bytes, self.limits.hbm_budget), outcome.ms

    def _kernels(self, sizes: BlockSizes) -> tuple[Kernel, ...]:
        return step_kernels(sizes.use_fused_bwd_kernel, self.programs.forward_only)

    def _parts(self, sizes: BlockSizes) -> tuple[Part, ...]:
        return parts(sizes, self.programs.forward_only)

    def _time_used(self) -> float:
        return (time.monotonic() - self._started) / self.limits.timeout_s

    def _study_name(self, stage: str, *more: object) -> str:
        return study_name(stage, self._revision, *self._identity(), *more)

    def _identity(self) -> tuple[object, ...]:
        timed = ("jax", "libtpu", *["tokamax"] * (self.programs.library_name == "tokamax"))
        libraries = {name: version for name, version in versions().items() if name in timed}
        how = (self.runner.method, self.runner.device_kind, self.uses_cost_model)
        if self.model is not None:
            return self.programs.fingerprint, how, timing.fits(), timing.chip_rates(), self.defaults
        return self.programs.fingerprint, libraries, how


def _flip(sizes: BlockSizes, operands: str) -> BlockSizes:
    other = {QKVLayout.HEAD_DIM_MINOR: QKVLayout.SEQ_MINOR, QKVLayout.SEQ_MINOR: QKVLayout.HEAD_DIM_MINOR}
    names = [f"{operand}_layout" for operand in operands]
    changes: dict[str, Any] = {name: other[getattr(sizes, name)] for name in names}
    return dataclasses.replace(sizes, **changes)
