"""A process that runs the calls that it is sent: `python -m tuner.run.worker SOCKET_DESCRIPTOR`."""

from __future__ import annotations

import os
import pickle
import shutil
import sys
import tempfile
import threading
import time
from multiprocessing.connection import Connection


def serve(connection: Connection) -> None:
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    while True:
        try:
            request = connection.recv_bytes()
        except (EOFError, OSError):
            _exit()
        try:
            function, args = pickle.loads(request)
            connection.send((function(*args), None))
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0][:400]
            connection.send((None, f"{type(error).__name__}: {first_line}"))


def _exit_with_parent(parent: int) -> None:
    """A killed search must not leave a compile running."""
    while os.getppid() == parent:
        time.sleep(1)
    _exit()


def _exit() -> None:
    if tempfile.gettempdir() == os.environ.get("SPLASH_TUNE_SCRATCH"):
        shutil.rmtree(tempfile.gettempdir(), ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
