"""Where trials run: offline for a described TPU, or on the attached device."""

from __future__ import annotations

import concurrent.futures
import glob
import importlib.metadata
import importlib.util
import os
import platform
import threading
from collections.abc import Callable
from typing import Any, Self

from splash_attn.core.backend import TPU_CHIPS
from tuner.offline import estimate
from tuner.programs.jobs import Job, Outcome
from tuner.run import measure
from tuner.run.pool import Pool, Worker, WorkerError
from tuner.support.chips import chip_name
from tuner.support.errors import TunerError
from tuner.support.units import parse_count, parse_seconds

TRIAL_TIMEOUT_S = 300
_MOST_DEFAULT_JOBS = 8
_PICK_A_CHIP = f"to tune offline, pass --chip with one of {', '.join(TPU_CHIPS)}."


class Bench:
    """Several searches may share one, from threads of their own."""

    method: str
    chip: str
    device_kind: str | None = None
    interpret = False

    def __init__(self, jobs: int, environment: dict[str, str], timeout_s: float) -> None:
        self.jobs, self.timeout_s = jobs, timeout_s
        self.is_closed = False
        self._pool = Pool(jobs, environment, timeout_s)
        self._threads = concurrent.futures.ThreadPoolExecutor(4 * jobs)

    def submit(self, job: Job) -> concurrent.futures.Future[Outcome]:
        return self._threads.submit(self.run, job)

    def run(self, job: Job) -> Outcome:
        try:
            return self._run(job)
        except WorkerError as error:
            if self.is_closed:
                raise
            return Outcome(failure=str(error))

    def _run(self, job: Job) -> Outcome:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.is_closed = True
        self._pool.close()
        self._threads.shutdown(cancel_futures=True)


class OfflineBench(Bench):
    method = "estimated"

    def __init__(self, chip: str, jobs: int, timeout_s: float = TRIAL_TIMEOUT_S) -> None:
        if importlib.util.find_spec("libtpu") is None:
            raise TunerError("--chip needs libtpu, which runs on Linux x86-64: pip install 'jax[tpu]'")
        super().__init__(jobs, {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}, timeout_s)
        self.chip = chip

    def _run(self, job: Job) -> Outcome:
        with self._pool.lease() as worker:
            return worker.call(estimate.run, job, self.chip)


class DeviceBench(Bench):
    """Workers compile at the same time, each with a share of the memory, and take turns on the device."""

    method = "measured"

    def __init__(self, jobs: int, timeout_s: float = TRIAL_TIMEOUT_S, interpret: str | None = None) -> None:
        """With `interpret`, the CPU stands in for the TPU of that name."""
        environment = {"JAX_PLATFORMS": "cpu"} if interpret else _device_environment(jobs)
        super().__init__(jobs, environment, timeout_s)
        self._device = threading.Lock()
        self._holders: dict[str, Worker] = {}
        self.interpret = bool(interpret)
        try:
            self.device_kind, *_ = self._threads.map(lambda _: self._open_device(), range(jobs))
            self.chip = chip_name(interpret or str(self.device_kind))
        except TunerError as error:
            self.__exit__()
            problem = (
                f"{self.device_kind} has no kernels" if self.device_kind else f"no device opened ({error})"
            )
            raise TunerError(f"{problem}; {_PICK_A_CHIP}") from None

    def check(self, job: Job) -> str | None:
        """Why the step's results cannot be trusted, or None."""
        try:
            return self._on_device(job, measure.check_prepared)
        except WorkerError as error:
            return str(error)

    def _open_device(self) -> str:
        with self._pool.lease() as worker:
            return worker.call(measure.device_kind)

    def _run(self, job: Job) -> Outcome:
        return self._on_device(job, measure.time_prepared, self.chip)

    def _on_device[T](self, job: Job, function: Callable[..., T], *args: Any) -> T:
        """A step that is run again goes to the worker that compiled it."""
        key = repr((getattr(job.programs, "fingerprint", id(job.programs)), job.kernel, job.sizes))
        with self._pool.lease(self._holders.get(key)) as worker:
            self._holders[key] = worker
            worker.call(measure.prepare, key, job)
            with self._device:
                return worker.call(function, key, job, *args)


def open_bench(chip: str | None, jobs: int | str | None, trial_timeout: float | str) -> Bench:
    """Offline for a TPU's name. Otherwise the attached device, which must be `chip` if that is given."""
    name = None if chip is None else chip_name(chip)
    count = None if jobs is None else parse_count("jobs", jobs)
    timeout_s = parse_seconds("trial_timeout", trial_timeout)
    if name in TPU_CHIPS:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
        return OfflineBench(name, count or min(cores, _MOST_DEFAULT_JOBS), timeout_s)
    if name is not None and not _has_gpu():
        raise TunerError(f"an {name} cannot be tuned offline; run this where one is attached.")
    return DeviceBench(count or 1, timeout_s)


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("splash-attn", "jax", "jaxlib", "libtpu", "optuna"):
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return found


def _device_environment(jobs: int) -> dict[str, str]:
    """Looks for device files first, because libtpu searches the network for a TPU that is not there."""
    if glob.glob("/dev/accel[0-9]*") or (glob.glob("/dev/vfio/[0-9]*") and not _has_gpu()):
        if jobs > 1:
            raise TunerError("only one process can open a TPU; leave --jobs out.")
        return {"JAX_PLATFORMS": "tpu,cpu"}
    if not _has_gpu():
        raise TunerError(f"no TPU or GPU is attached; {_PICK_A_CHIP}")
    share = {"XLA_PYTHON_CLIENT_MEM_FRACTION": f"{0.8 / jobs:.3f}"} if jobs > 1 else {}
    return {"JAX_PLATFORMS": "cuda,cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | share


def _has_gpu() -> bool:
    return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))
