"""The worker processes of a check, and how work is dealt to them."""

from __future__ import annotations

import concurrent.futures
import contextlib
import queue
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from tuner.run.pool import Worker, WorkerError, finished

_ended: queue.SimpleQueue[concurrent.futures.Future[None]] = queue.SimpleQueue()
"""In a worker, the calls of `Lane.call_ahead` that have ended."""


class Lane:
    """One worker at a time. Any failure retires it, since a device fault can spoil all that follows."""

    def __init__(self, environment: Mapping[str, str | None], timeout_s: float) -> None:
        self._settings = environment, timeout_s
        self._worker = Worker(*self._settings)
        self._lock = threading.Lock()
        self.is_closed = False

    def call[T](self, function: Callable[..., T], *args: Any) -> T:
        try:
            return self._worker.call(function, *args)
        except WorkerError:
            self._worker.close()  # Waits for the process, which must let go of a TPU before the next starts.
            with self._lock:
                if not self.is_closed:
                    self._worker = Worker(*self._settings)
            raise

    def call_ahead(self, function: Callable[..., None], calls: Sequence[tuple[Any, ...]]) -> None:
        """Fills the worker's caches from several threads. A failure is left for the real call to meet."""
        with contextlib.suppress(WorkerError):
            self.call(_start_threads, function, calls)
            for _ in calls:  # Each wait has the whole timeout, so that a slow batch is not taken for a hang.
                self.call(_wait_for_a_thread)

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
        self._worker.close()


class Workers:
    def __init__(self, size: int, environment: Mapping[str, str | None], timeout_s: float) -> None:
        self.lanes = [Lane(environment, timeout_s) for _ in range(size)]
        self._threads = concurrent.futures.ThreadPoolExecutor(size)

    def deal[T](self, work: Callable[[Lane, T], None], items: Iterable[T]) -> None:
        """Each item goes to the next lane that is free."""
        waiting: queue.SimpleQueue[T] = queue.SimpleQueue()
        for item in items:
            waiting.put(item)

        def drain(lane: Lane) -> None:
            with contextlib.suppress(queue.Empty):
                while not lane.is_closed:
                    work(lane, waiting.get_nowait())

        self.on_each(drain)

    def on_each[T](self, work: Callable[[Lane], T]) -> list[T]:
        futures = [self._threads.submit(work, lane) for lane in self.lanes]
        return [finished(future).result() for future in futures]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with concurrent.futures.ThreadPoolExecutor(len(self.lanes)) as closers:
            list(closers.map(Lane.close, self.lanes))
        self._threads.shutdown()


def _start_threads(function: Callable[..., None], calls: Sequence[tuple[Any, ...]]) -> None:
    threads = concurrent.futures.ThreadPoolExecutor(len(calls))
    for args in calls:
        threads.submit(function, *args).add_done_callback(_ended.put)
    threads.shutdown(wait=False)


def _wait_for_a_thread() -> None:
    _ended.get()
