"""Worker processes, so that a hang or a crash costs one trial and the caller's JAX is never set up."""

from __future__ import annotations

import concurrent.futures
import contextlib
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from tuner.support.errors import TunerError

_UNSET = dict.fromkeys(("SPLASH_ATTN_TUNED", "SPLASH_ATTN_RECORD"))
"""A trial must run the sizes that it is given, and is no call of the user's program."""
_SIGNAL_DELAY_S = 0.2
_IDLE_GRACE_S = 30
_BUSY_GRACE_S = 2
"""A compile or a kernel that is under way does not notice a signal."""


class WorkerError(TunerError):
    """A call raised, hung or took its process down."""


class _Process(NamedTuple):
    handle: subprocess.Popen[bytes]
    connection: Connection
    scratch: Path


class Worker:
    """Starts at its first call, and again after one that it did not survive. A None unsets a variable.

    One that `is_strict` survives no error, since a device fault can spoil all that follows.
    """

    def __init__(
        self, environment: Mapping[str, str | None], timeout_s: float, is_strict: bool = False
    ) -> None:
        self._environment, self._timeout_s, self._is_strict = environment, timeout_s, is_strict
        self._process: _Process | None = None
        self.is_closed = self._is_busy = False
        self._lock = threading.Lock()

    def call[T](self, function: Callable[..., T], *args: Any) -> T:
        request = dumps((function, args))
        with self._lock:
            if self.is_closed:
                raise WorkerError("the search was stopped")
            handle, connection, scratch = self._process = self._process or self._start()
        self._is_busy = True
        try:
            connection.send_bytes(request)
            if not connection.poll(self._timeout_s):
                self._stop()
                raise WorkerError(f"hung: no answer in {self._timeout_s:g} s")
            result, failure = connection.recv()
        except (EOFError, OSError):
            reason = _crash_reason(handle, scratch / "log")
            self._stop()
            raise WorkerError(reason) from None
        self._is_busy = False
        if failure is not None:
            if self._is_strict:
                self._stop()
            raise WorkerError(failure)
        return result

    def close(self) -> None:
        self.is_closed = True
        self._stop()

    def _start(self) -> _Process:
        ours, theirs = multiprocessing.Pipe()
        # libtpu splits its flags at spaces, and one of them names a folder in here.
        parent = "/tmp" if " " in tempfile.gettempdir() else None
        scratch = Path(tempfile.mkdtemp(prefix="splash-tune-", dir=parent))
        paths = dict.fromkeys(("TMPDIR", "SPLASH_TUNE_SCRATCH"), str(scratch))
        paths["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        environment = {**os.environ, **_UNSET, **self._environment, **paths}
        with theirs, (scratch / "log").open("wb") as log:
            handle = subprocess.Popen(
                [sys.executable, "-P", "-m", "tuner.run.worker", str(theirs.fileno())],
                env={name: value for name, value in environment.items() if value is not None},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,  # Ctrl-C is for the search to handle.
            )
        return _Process(handle, ours, scratch)

    def _stop(self) -> None:
        """Asks before it kills, because a process that dies holding a TPU can leave it locked."""
        with self._lock:
            process, self._process = self._process, None
        if process is None:
            return
        if self._is_busy:
            process.handle.terminate()
        else:
            with contextlib.suppress(OSError):
                process.connection.send_bytes(b"")
        try:
            process.handle.wait(_BUSY_GRACE_S if self._is_busy else _IDLE_GRACE_S)
        except subprocess.TimeoutExpired:
            pass
        finally:
            process.handle.kill()
            process.handle.wait()
            shutil.rmtree(process.scratch, ignore_errors=True)


class Pool:
    def __init__(
        self, size: int, environment: Mapping[str, str | None], timeout_s: float, *, is_strict: bool = False
    ) -> None:
        self.workers = [Worker(environment, timeout_s, is_strict) for _ in range(size)]
        # One for each worker, so that trials start in turn. One that was overtaken could pass for abandoned.
        self.threads = concurrent.futures.ThreadPoolExecutor(size)
        self._idle = list(self.workers)
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def lease(self, only: Worker | None = None) -> Iterator[Worker]:
        """Unless `only` one will do, the most recently used, so that no more start than are needed."""
        with self._changed:
            worker = self._changed.wait_for(lambda: [x for x in self._idle if only in (None, x)])[-1]
            self._idle.remove(worker)
        try:
            yield worker
        finally:
            with self._changed:
                self._idle.append(worker)
                self._changed.notify_all()

    def deal[Item, T](self, work: Callable[[Worker, Item], T], items: Iterable[Item]) -> list[T]:
        """Each item goes to the next worker that is free."""

        def run(item: Item) -> T:
            with self.lease() as worker:
                return work(worker, item)

        return [finished(future).result() for future in [self.threads.submit(run, item) for item in items]]

    def call_on_each[T](self, function: Callable[[], T]) -> list[T]:
        return [
            finished(x).result() for x in [self.threads.submit(each.call, function) for each in self.workers]
        ]

    def close(self) -> None:
        with concurrent.futures.ThreadPoolExecutor(len(self.workers)) as closers:
            list(closers.map(Worker.close, self.workers))
        self.threads.shutdown(cancel_futures=True)


def finished[T](future: concurrent.futures.Future[T]) -> concurrent.futures.Future[T]:
    """`future`, once it is done. A signal that lands on another thread, or just before a wait, does not end
    that wait, and Python runs its handler only afterwards. So each wait is short."""
    while concurrent.futures.wait([future], timeout=_SIGNAL_DELAY_S).not_done:
        pass
    return future


def dumps(value: object) -> bytes:
    """cloudpickle, where it is installed, also carries lambdas and what a script or notebook defines."""
    try:
        import cloudpickle
    except ImportError:
        return pickle.dumps(value)
    return cloudpickle.dumps(value)


def _crash_reason(handle: subprocess.Popen[bytes], log: Path) -> str:
    with contextlib.suppress(subprocess.TimeoutExpired):
        handle.wait(5)
    code = handle.returncode
    how = signal.strsignal(-code) if code and code < 0 else f"exit status {code}"
    lines = []
    with contextlib.suppress(OSError):
        lines = log.read_text(errors="replace").strip().splitlines()
    fatal = [line for line in lines if line[:1] == "F" and line[1:5].isdigit()] or lines
    return f"crashed ({how})" + (f": {fatal[-1][:300]}" if fatal else "")
