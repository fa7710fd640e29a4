"""Opens the database that holds the studies."""

from __future__ import annotations

import functools
import os
import re
import sqlite3
import threading
import time
import urllib.parse
from pathlib import Path
from typing import Any

import optuna

from splash_attn.support import json_files
from tuner.support import files
from tuner.support.errors import TunerError

IN_MEMORY = ":memory:"

_URL = re.compile(r"[\w+]+://")
_ATTEMPTS = 8
_PATIENCE_S = 60
_RACE = re.compile(
    "already exists|unique constraint|duplicate|locked|no longer compatible|no such table", re.I
)
"""How databases complain when another process is creating the same tables."""
_creating = threading.Lock()
"""Alembic, which Optuna creates its tables with, keeps global state."""


def open_storage(location: str | os.PathLike[str] | None) -> optuna.storages.BaseStorage:
    """An Optuna URL, the path of an SQLite file, `IN_MEMORY`, or None for a file in the user's cache."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    if (url := os.fspath(location or "")) == IN_MEMORY:
        return optuna.storages.InMemoryStorage()
    try:
        if _URL.match(url) or not (path := file_of(location)):
            return _connect(
                url, {"connect_args": {"timeout": _PATIENCE_S}} if url.startswith("sqlite") else {}
            )
        files.refuse_folder("storage", url or path)
        path.parent.mkdir(parents=True, exist_ok=True)
        # The path stays out of the URL, where `?`, `%` and braces have meanings that differ between versions.
        opener = functools.partial(sqlite3.connect, path, timeout=_PATIENCE_S, check_same_thread=False)
        return _connect("sqlite:///unused", {"creator": opener})
    except TunerError:
        raise
    except Exception as error:  # Each database driver has errors of its own.
        shown = url.rpartition("@")[2] if _URL.match(url) else url  # Never a password.
        reason = str(error.__cause__ or error).partition("\n")[0].replace(url, shown)
        raise TunerError(
            f"storage {shown} cannot be opened ({reason}); give a file or an Optuna URL."
        ) from None


def file_of(location: str | os.PathLike[str] | None) -> Path | None:
    """The SQLite file that `open_storage` would write, if any."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "splash-attn" / "studies.db"
    text = os.fspath(location or cache)
    if _URL.match(text):
        found = re.fullmatch(r"sqlite(?:\+\w+)?:///(?:file:)?([^?]+)(?:\?.*)?", text)
        text = urllib.parse.unquote(found[1]) if found else IN_MEMORY
    return None if text == IN_MEMORY else json_files.expanded(text).absolute()


def _connect(url: str, engine: dict[str, Any], attempts: int = _ATTEMPTS) -> optuna.storages.BaseStorage:
    try:
        with _creating:
            return optuna.storages.get_storage(optuna.storages.RDBStorage(url, engine_kwargs=engine))
    except Exception as error:
        if attempts == 1 or not _RACE.search(f"{error} {error.__cause__}"):
            raise
    time.sleep(0.1 * (_ATTEMPTS - attempts + 1))
    return _connect(url, engine, attempts - 1)
