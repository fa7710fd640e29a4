"""Waits for other threads without missing Ctrl-C or SIGTERM."""

from __future__ import annotations

import concurrent.futures

_SIGNAL_DELAY_S = 0.2


def finished[T](future: concurrent.futures.Future[T]) -> concurrent.futures.Future[T]:
    """`future`, once it is done. A signal that lands on another thread, or just before a wait, does not end
    that wait, and Python runs its handler only afterwards. So each wait is short."""
    while concurrent.futures.wait([future], timeout=_SIGNAL_DELAY_S).not_done:
        pass
    return future
