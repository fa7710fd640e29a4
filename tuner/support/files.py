"""Writes files so that a reader never meets half of one."""

from __future__ import annotations

import json
import os
import uuid
from pathlib import Path
from typing import Any

from tuner.support.errors import TunerError

_SQLITE_HEADER = b"SQLite format 3\0"


def check_writable(name: str, path: str | os.PathLike[str]) -> None:
    """For before a long search, so that its result is not lost to a mistyped path."""
    target = Path(path).expanduser()
    refuse_folder(name, path)
    if target.is_file() and os.access(target, os.R_OK):
        with target.open("rb") as file:
            if file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER:
                raise TunerError(
                    f"{name} {path} is a database, perhaps of studies; give another file's name."
                )
    nearest = next(each for each in (target, *target.absolute().parents) if each.exists())
    if not os.access(nearest, os.W_OK) or (nearest != target and not nearest.is_dir()):
        raise TunerError(f"{name} {path} cannot be written; choose another place.")


def refuse_folder(name: str, path: str | os.PathLike[str]) -> None:
    """A trailing slash means a folder, whether or not it exists yet."""
    if os.path.basename(path) in ("", ".", "..") or Path(path).expanduser().is_dir():
        raise TunerError(f"{name} {os.fspath(path)!r} is a folder; give a file's name.")


def are_same(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> bool:
    a, b = (Path(path).expanduser().resolve() for path in (first, second))
    return a == b or (a.exists() and b.exists() and a.samefile(b))


def write_text(path: str | os.PathLike[str], text: str) -> None:
    check_writable("the path", path)
    target = Path(path).expanduser()
    if target.exists() and not target.is_file():  # A pipe or a device, which must not be replaced.
        target.write_text(text, encoding="utf-8")
        return
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: str | os.PathLike[str], value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")
