"""Has a worker compile in several threads, ahead of the calls that need the programs."""

from __future__ import annotations

import concurrent.futures
import contextlib
import queue
from collections.abc import Callable, Sequence
from typing import Any

from tuner.run.pool import Worker, WorkerError

_ended: queue.SimpleQueue[concurrent.futures.Future[None]] = queue.SimpleQueue()
"""In a worker, the calls that have ended."""


def call_ahead(worker: Worker, function: Callable[..., None], calls: Sequence[tuple[Any, ...]]) -> None:
    """A failure is left for the real call to meet."""
    with contextlib.suppress(WorkerError):
        worker.call(_start_threads, function, calls)
        for _ in calls:  # Each wait has the whole timeout, so that a slow batch is not taken for a hang.
            worker.call(_wait_for_a_thread)


def _start_threads(function: Callable[..., None], calls: Sequence[tuple[Any, ...]]) -> None:
    threads = concurrent.futures.ThreadPoolExecutor(len(calls))
    for args in calls:
        threads.submit(function, *args).add_done_callback(_ended.put)
    threads.shutdown(wait=False)


def _wait_for_a_thread() -> None:
    _ended.get()
