"""Writes results, and refuses the places where one would be lost or would destroy something."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from splash_attn.support import json_files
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
    json_files.write_text(path, text)


def write_json(path: str | os.PathLike[str], value: Any) -> None:
    check_writable("the path", path)
    json_files.write(path, value)
