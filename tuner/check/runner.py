"""Runs a check: the cases on one device, the timings, and then the cases on a mesh."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import sys
import time
from collections.abc import Iterator, Mapping, Sequence

import tqdm

import splash_attn
from splash_attn.core.chips import CHIPS, TPU_CHIPS, find_chip
from splash_attn.core.target import CHIP_VARIABLE
from tuner.check import device
from tuner.check.ahead import call_ahead
from tuner.check.baselines import Baseline, baselines
from tuner.check.case import Case, Form
from tuner.check.results import Findings, Result, Status, impersonal
from tuner.programs.jobs import Outcome
from tuner.run import measure, runners
from tuner.run.pool import Pool, Worker, WorkerError
from tuner.support.errors import TunerError
from tuner.workload.description import Workload

_MOST_DEFAULT_JOBS = 16
_INTERPRETER = {
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "8",  # With fewer, the GPU interpreter's threads can deadlock on a small host.
    "XLA_FLAGS": "--xla_backend_optimization_level=0",  # Optimising would take longer than running.
}
_TRY_THE_CPU = "--interpret runs the same checks on the CPU."


@dataclasses.dataclass(frozen=True)
class Settings:
    """
    Attributes:
      selection: As in `Findings`.
      interpreted_chip: The chip that the CPU stands in for. None checks the attached device.
      jobs: Worker processes. None is one on a TPU, which takes no more, and otherwise one for each core.
      timeout_s: Nothing starts after this long.
      case_timeout_s: After which a case counts as hung.
    """

    cases: Sequence[Case]
    workloads: Mapping[str, Workload] = dataclasses.field(default_factory=dict)
    selection: str = "chosen"
    interpreted_chip: str | None = None
    repeats: int = 20
    jobs: int | None = None
    timeout_s: float = 480
    case_timeout_s: float = 120
    progress: bool = False


def check(settings: Settings) -> Findings:
    """Once the device has opened, an interruption too returns what was found."""
    started, chip = time.monotonic(), settings.interpreted_chip
    jobs = settings.jobs or _default_jobs(settings)
    with contextlib.closing(
        Pool(jobs, _environment(chip, jobs), settings.case_timeout_s, is_strict=True)
    ) as pool:
        kind, devices = _open(pool)
        if (chip := chip or find_chip(kind)) is None:
            raise TunerError(f"{kind} has no kernels: they run on {', '.join(CHIPS)}. {_TRY_THE_CPU}")
        run = _Run(settings, device.Target(chip, bool(settings.interpreted_chip)), kind, devices, started)
        with run.until_interrupted():
            run.check_cases(pool, [case for case in run.cases if run.target.interpret or not case.needs_mesh])
            run.time_baselines(pool)
    on_a_mesh = [case for case in run.cases if case.needs_mesh]
    if on_a_mesh and not run.target.interpret and not run.findings.was_interrupted:
        with run.until_interrupted():
            run.check_on_a_mesh(on_a_mesh)
    return run.finished()


class _Run:
    def __init__(self, settings: Settings, target: device.Target, kind: str, devices: int, started: float):
        self._settings, self.target, self._started = settings, target, started
        self.cases = [case.shrunk() if target.interpret else case for case in settings.cases]
        self.findings = Findings(
            target.chip, kind, devices, target.interpret, settings.selection, settings.repeats, _versions()
        )
        self._baselines = list(baselines(settings.workloads, *target))
        self._results = {
            (case.name, form.name): Result(case.name, form.name, Status.NOT_RUN)
            for case in self.cases
            for form in case.forms(target.chip)
        }
        total = len(self._results) + len(self._baselines)
        self._bar = tqdm.tqdm(desc=f"Checking {target.chip}", total=total, disable=not settings.progress)

    def check_cases(self, pool: Pool, cases: Sequence[Case]) -> None:
        def check_batch(worker: Worker, batch: tuple[Case, ...]) -> None:
            if len(batch) > 1 and self._has_time:
                call_ahead(worker, device.prepare, [(case, self.target) for case in batch])
            for case in batch:
                for form in case.forms(self.target.chip):
                    self._check(worker, case, form)

        pool.deal(check_batch, itertools.batched(cases, self._threads(pool)))

    def check_on_a_mesh(self, cases: Sequence[Case]) -> None:
        """In one worker, since the collectives of several could wait for each other's devices."""
        is_tpu, reason = self.target.chip in TPU_CHIPS, "it needs several devices"
        if not self._has_time:
            return
        # The workers so far were shown one chip of a TPU host, so only a new one can count the devices.
        if is_tpu or self.findings.devices > 1:
            environment = {"JAX_PLATFORMS": "tpu,cpu"} if is_tpu else runners.device_environment(1)
            with contextlib.closing(
                Pool(1, environment, self._settings.case_timeout_s, is_strict=True)
            ) as pool:
                try:
                    _, self.findings.devices = pool.workers[0].call(device.describe)
                except WorkerError as error:
                    reason = f"the devices did not open together, as on one host of several: {error}"
                else:
                    if self.findings.devices > 1:
                        return self.check_cases(pool, cases)
        for case in cases:
            for form in case.forms(self.target.chip):
                self._record(Result(case.name, form.name, Status.SKIPPED, impersonal(reason)))

    def time_baselines(self, pool: Pool) -> None:
        """All compile first, so that each is then timed with the device and the host to itself."""
        holders: dict[int, Worker] = {}

        def compile_batch(worker: Worker, numbers: tuple[int, ...]) -> None:
            holders.update(dict.fromkeys(numbers, worker))
            calls = [(str(number), self._baselines[number].job) for number in numbers]
            if self._has_time:
                call_ahead(worker, measure.prepare, calls)

        pool.deal(compile_batch, itertools.batched(range(len(self._baselines)), self._threads(pool)))
        for number, baseline in enumerate(self._baselines):
            self._time(holders[number], str(number), baseline)

    @contextlib.contextmanager
    def until_interrupted(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.findings.was_interrupted = True

    def finished(self) -> Findings:
        self._bar.close()
        self.findings.results = list(self._results.values())
        self.findings.seconds = round(time.monotonic() - self._started, 1)
        return self.findings

    def _check(self, worker: Worker, case: Case, form: Form) -> None:
        if worker.is_closed or not self._has_time:
            return
        try:
            self._record(worker.call(device.run, case, form, self.target, self._settings.repeats))
        except WorkerError as error:
            if not worker.is_closed:
                ends = (status for status in (Status.HUNG, Status.CRASHED) if str(error).startswith(status))
                self._record(Result(case.name, form.name, next(ends, Status.ERROR), impersonal(str(error))))

    def _time(self, worker: Worker, key: str, baseline: Baseline) -> None:
        outcome = Outcome(failure="the check ran out of time")
        if self._has_time:
            try:
                worker.call(measure.prepare, key, baseline.job)
                outcome = worker.call(measure.time_prepared, key, baseline.job, self.target.chip)
            except WorkerError as error:
                outcome = Outcome(failure=impersonal(str(error)))
        ms = None if outcome.failure else outcome.ms
        self.findings.timings.append(dataclasses.replace(baseline.timing, ms=ms, failure=outcome.failure))
        self._bar.update()

    def _record(self, result: Result) -> None:
        self._results[result.case, result.form] = result
        if result.status.is_failure and self._settings.progress:
            self._bar.write(f"{result.case} ({result.form}): {result.reason}", file=sys.stderr)
        self._bar.set_postfix_str(result.case, refresh=False)
        self._bar.update()

    def _threads(self, pool: Pool) -> int:
        """With which each worker compiles. That is how a TPU's one process gets the host's other cores."""
        is_alone = len(pool.workers) == 1 and not self.target.interpret
        return min(runners.core_count(), device.MOST_CASES_AHEAD) if is_alone else 1

    @property
    def _has_time(self) -> bool:
        return time.monotonic() - self._started < self._settings.timeout_s


def _default_jobs(settings: Settings) -> int:
    if not settings.interpreted_chip and runners.has_tpu():
        return 1
    return min(runners.core_count(), _MOST_DEFAULT_JOBS, len(settings.cases))


def _environment(interpreted_chip: str | None, jobs: int) -> Mapping[str, str | None]:
    if interpreted_chip:
        return _INTERPRETER | {CHIP_VARIABLE: interpreted_chip}
    if not runners.has_tpu() and not runners.has_gpu():
        raise TunerError(f"no TPU or GPU is attached. {_TRY_THE_CPU}")
    return runners.device_environment(jobs)


def _open(pool: Pool) -> tuple[str, int]:
    try:
        return pool.call_on_each(device.describe)[0]
    except WorkerError as error:
        advice = "Stop any other program that holds it" + ", or pass --jobs 1" * (len(pool.workers) > 1)
        raise TunerError(f"the device did not open ({error}). {advice}.") from None


def _versions() -> dict[str, str]:
    found = runners.versions("nvidia-cudnn-cu13", "nvidia-cudnn-cu12") | {
        "splash-attn": splash_attn.__version__
    }
    return {name: version for name, version in found.items() if name != "optuna"}
