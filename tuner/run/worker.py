"""A process that runs the calls that it is sent: `python -m tuner.run.worker SOCKET_DESCRIPTOR`."""

from __future__ import annotations

import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import time
from multiprocessing.connection import Connection

_ORPHAN_GRACE_S = 2
"""In which an idle worker ends by itself."""


def serve(connection: Connection) -> None:
    """Returns at an empty request, so that the process ends as usual and JAX lets go of its device."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    while request := _next_request(connection):
        try:
            function, args = pickle.loads(request)
            connection.send((function(*args), None))
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0][:400]
            connection.send((None, f"{type(error).__name__}: {first_line}"))


def _next_request(connection: Connection) -> bytes:
    try:
        return connection.recv_bytes()
    except (EOFError, OSError):
        _remove_scratch()
        return b""


def _exit_with_parent(parent: int) -> None:
    """A killed search must not leave a compile running."""
    while os.getppid() == parent:
        time.sleep(1)
    time.sleep(_ORPHAN_GRACE_S)
    _remove_scratch()
    os._exit(0)


def _remove_scratch() -> None:
    if tempfile.gettempdir() == os.environ.get("SPLASH_TUNE_SCRATCH"):
        shutil.rmtree(tempfile.gettempdir(), ignore_errors=True)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
