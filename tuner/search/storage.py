"""Opens the database that holds the studies."""

from __future__ import annotations

import os
import re
import threading
import time
import urllib.parse
from pathlib import Path

import optuna

from tuner.support import files
from tuner.support.errors import TunerError

IN_MEMORY = ":memory:"

_ATTEMPTS = 8
_RACE = re.compile(
    "already exists|unique constraint|duplicate|locked|no longer compatible|no such table", re.I
)
"""How databases complain when another process is creating the same tables."""
_creating = threading.Lock()
"""Alembic, which Optuna creates its tables with, keeps global state."""


def open_storage(location: str | os.PathLike[str] | None) -> optuna.storages.BaseStorage:
    """An Optuna URL, the path of an SQLite file, `IN_MEMORY`, or None for a file in the user's cache."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    if location == IN_MEMORY:
        return optuna.storages.InMemoryStorage()
    url = os.fspath(location or "")
    try:
        if "://" not in url and (path := file_of(location)):
            files.refuse_folder("storage", url or path)
            path.parent.mkdir(parents=True, exist_ok=True)
            url = f"sqlite:///{path}"
        return _connect(url)
    except TunerError:
        raise
    except Exception as error:  # Each database driver has errors of its own.
        shown = url.rpartition("@")[2]  # Never a password.
        reason = str(error.__cause__ or error).partition("\n")[0].replace(url, shown)
        raise TunerError(
            f"storage {shown} cannot be opened ({reason}); give a file or an Optuna URL."
        ) from None


def file_of(location: str | os.PathLike[str] | None) -> Path | None:
    """The SQLite file that `open_storage` would write, if any."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "splash-attn" / "studies.db"
    text = os.fspath(location or cache)
    if "://" in text:
        found = re.fullmatch(r"sqlite(?:\+\w+)?:///(?:file:)?([^?]+)(?:\?.*)?", text)
        text = urllib.parse.unquote(found[1]) if found else IN_MEMORY
    return None if text == IN_MEMORY else Path(text).expanduser().absolute()


def _connect(url: str, attempts: int = _ATTEMPTS) -> optuna.storages.BaseStorage:
    patience = {"connect_args": {"timeout": 60}} if url.startswith("sqlite") else {}
    try:
        with _creating:
            return optuna.storages.get_storage(optuna.storages.RDBStorage(url, engine_kwargs=patience))
    except Exception as error:
        if attempts == 1 or not _RACE.search(f"{error} {error.__cause__}"):
            raise
    time.sleep(0.1 * (_ATTEMPTS - attempts + 1))
    return _connect(url, attempts - 1)
