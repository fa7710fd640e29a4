"""Where trials run: in the model, offline for a described TPU, or on the attached device."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import glob
import importlib.metadata
import importlib.util
import os
import platform
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self

from splash_attn.core.backend import TPU_CHIPS
from tuner.offline import estimate
from tuner.offline.model import StepModel
from tuner.programs.builders import AttentionPrograms
from tuner.programs.jobs import Job, Outcome
from tuner.run import measure
from tuner.run.pool import Pool, Worker, WorkerError
from tuner.support.chips import chip_name
from tuner.support.errors import TunerError
from tuner.support.units import choice, parse_count, parse_seconds

TRIAL_TIMEOUT_S = 300
METHODS = ("measured", "estimated", "modelled")
_MOST_DEFAULT_JOBS = 8
_MOST_JOBS = 1024
_LONGEST_TIMEOUT_S = 7 * 24 * 3600
_INSTALL_LIBTPU = "On Linux x86-64: pip install 'splash-attn[tpu]'"
_PICK_A_CHIP = f"to tune offline, pass --chip with one of {', '.join(TPU_CHIPS)}."


class Runner:
    """Several searches may share one, from threads of their own."""

    method: str
    chip: str
    device_kind: str | None = None

    def __init__(self, jobs: int, environment: Mapping[str, str | None], timeout_s: float) -> None:
        self.jobs, self.timeout_s = jobs, timeout_s
        self.is_closed = False
        self._pool = Pool(jobs, environment, timeout_s)

    def submit(self, job: Job) -> concurrent.futures.Future[Outcome]:
        return self._pool.threads.submit(self.run, job)

    def run(self, job: Job) -> Outcome:
        parts = job.programs.by_mask() if isinstance(job.programs, AttentionPrograms) else [(job.programs, 1)]
        try:
            return Outcome.mixed([(self._run(dataclasses.replace(job, programs=x)), n) for x, n in parts])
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


class ModelledRunner(Runner):
    """Starts no worker, since nothing is compiled."""

    method = "modelled"

    def __init__(self, chip: str) -> None:
        super().__init__(1, {}, TRIAL_TIMEOUT_S)
        self.chip = chip

    def _run(self, job: Job) -> Outcome:
        assert isinstance(job.programs, AttentionPrograms)
        return StepModel(job.programs).outcome(job.sizes, job.kernel)


class OfflineRunner(Runner):
    method = "estimated"

    def __init__(self, chip: str, jobs: int, timeout_s: float = TRIAL_TIMEOUT_S) -> None:
        if not has_libtpu():
            raise TunerError(
                f"the estimated method needs libtpu. {_INSTALL_LIBTPU}. Or pass --method modelled."
            )
        super().__init__(jobs, {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}, timeout_s)
        self.chip = chip

    def _run(self, job: Job) -> Outcome:
        with self._pool.lease() as worker:
            return worker.call(estimate.run, job, self.chip)


class DeviceRunner(Runner):
    """Workers compile at the same time, each with a share of the memory, and take turns on the device."""

    method = "measured"

    def __init__(self, jobs: int, timeout_s: float = TRIAL_TIMEOUT_S) -> None:
        super().__init__(jobs, device_environment(jobs), timeout_s)
        self._device = threading.Lock()
        self._holders: dict[str, Worker] = {}
        try:
            self.device_kind = self._pool.call_on_each(measure.device_kind)[0]
            self.chip = chip_name(str(self.device_kind))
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


def open_runner(
    chip: str | None, jobs: int | str | None, trial_timeout: float | str, method: str | None = None
) -> Runner:
    """With no `method`: offline for a TPU's name, and otherwise the attached device."""
    name = None if chip is None else chip_name(chip)
    count = None if jobs is None else parse_count("jobs", jobs, most=_MOST_JOBS)
    timeout_s = min(parse_seconds("trial_timeout", trial_timeout), _LONGEST_TIMEOUT_S)
    method = _default_method(name) if method is None else choice("method", method, METHODS)
    if method == "measured":
        return _attached(name, count or 1, timeout_s)
    if name not in TPU_CHIPS:
        raise TunerError(
            f"the {method} method needs a TPU's name: pass --chip with one of {', '.join(TPU_CHIPS)}."
        )
    if method == "modelled":
        return ModelledRunner(name)
    return OfflineRunner(name, count or min(core_count(), _MOST_DEFAULT_JOBS), timeout_s)


def open_compiling_runner(
    purpose: str, chip: str | None, jobs: int | str | None, trial_timeout: float | str
) -> Runner:
    """For a `purpose` that the model does not serve unasked."""
    if chip is not None and chip_name(chip) in TPU_CHIPS and not has_libtpu():
        raise TunerError(f"{purpose} needs the TPU compiler. {_INSTALL_LIBTPU}.")
    return open_runner(chip, jobs, trial_timeout)


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1


def has_libtpu() -> bool:
    return importlib.util.find_spec("libtpu") is not None


def _default_method(chip: str | None) -> str:
    if chip not in TPU_CHIPS:
        return "measured"
    if has_libtpu():
        return "estimated"
    warnings.warn(
        f"libtpu is not installed, so times are modelled by arithmetic. The compiler does better. "
        f"{_INSTALL_LIBTPU}. Pass --method modelled to accept the model.",
        stacklevel=4,
    )
    return "modelled"


def _attached(chip: str | None, jobs: int, timeout_s: float) -> Runner:
    if chip is not None and chip not in TPU_CHIPS and not has_gpu():
        raise TunerError(f"an {chip} cannot be tuned offline; run this where one is attached.")
    if chip in TPU_CHIPS and not has_tpu():
        raise TunerError(f"no {chip} is attached to measure; leave --method out to tune offline.")
    runner = DeviceRunner(jobs, timeout_s)
    if chip not in (None, runner.chip):
        runner.__exit__()
        raise TunerError(f"the attached device is {runner.device_kind}, not a {chip}; leave --chip out.")
    return runner


def versions(*further: str) -> dict[str, str]:
    """Of Python, and of the packages that are installed among the usual ones and the `further`."""
    found = {"python": platform.python_version()}
    for name in ("splash-attn", "jax", "jaxlib", "libtpu", "tokamax", "optuna", *further):
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return found


def device_environment(jobs: int) -> dict[str, str | None]:
    """Looks for device files first, because libtpu searches the network for a TPU that is not there."""
    if has_tpu():
        if jobs > 1:
            raise TunerError("only one process can open a TPU; leave --jobs out.")
        return {"JAX_PLATFORMS": "tpu,cpu", **_one_tpu_chip()}
    if not has_gpu():
        raise TunerError(f"no TPU or GPU is attached; {_PICK_A_CHIP}")
    share = {"XLA_PYTHON_CLIENT_MEM_FRACTION": f"{0.8 / jobs:.3f}"} if jobs > 1 else {}
    return {"JAX_PLATFORMS": "cuda,cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": "false", **share}


def _one_tpu_chip() -> dict[str, str | None]:
    """Makes the worker a slice of its own. Otherwise it would wait for the other hosts of the real one."""
    visible = os.environ.get("TPU_VISIBLE_CHIPS") or os.environ.get("TPU_VISIBLE_DEVICES") or "0"
    bounds = (
        "TPU_PROCESS_BOUNDS",
        "TPU_CHIPS_PER_PROCESS_BOUNDS",
        "TPU_HOST_BOUNDS",
        "TPU_CHIPS_PER_HOST_BOUNDS",
    )
    of_other_hosts = [name for name in os.environ if name.startswith(("MEGASCALE_", "TPU_PROCESS_ADDRESSES"))]
    return {
        **dict.fromkeys(of_other_hosts),
        **dict.fromkeys(bounds, "1,1,1"),
        **dict.fromkeys(("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"), visible.split(",")[0].strip()),
        **dict.fromkeys(("TPU_WORKER_ID", "CLOUD_TPU_TASK_ID"), "0"),
        "TPU_WORKER_HOSTNAMES": "localhost",
    }


def has_tpu() -> bool:
    return bool(glob.glob("/dev/accel[0-9]*") or (glob.glob("/dev/vfio/[0-9]*") and not has_gpu()))


def has_gpu() -> bool:
    return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))
