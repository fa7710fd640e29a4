"""Writes results, and refuses the places where one would be lost or would destroy something."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from splash_attn.support import json_files
from splash_attn.support.json_files import FileName
from tuner.support.errors import TunerError

_LARGEST_OUTPUT = 1 << 28
"""Bytes. A larger file is not read to see whether it is ours."""


class Kind(NamedTuple):
    """One kind of output. It is written only over an empty file, or over another of its kind."""

    name: str
    recognises: Callable[[bytes], bool]

    def check(self, flag: str, path: FileName) -> None:
        """For before a long search, so that its result is not lost to a mistyped path."""
        refuse_folder(flag, path)
        target = json_files.expanded(path)
        if target.is_file() or not target.exists():
            target = Path(os.path.realpath(target))
            folder = next(each for each in target.parents if each.exists())
            is_read_only = os.path.lexists(target) and not os.access(target, os.R_OK | os.W_OK)
            if is_read_only or not folder.is_dir() or not os.access(folder, os.W_OK):
                raise TunerError(f"{flag} {path} cannot be written; choose another place.")
        if target.is_file():
            is_small = target.stat().st_size <= _LARGEST_OUTPUT
            self._refuse_other(flag, path, target.read_bytes() if is_small else b"?")

    def update(self, path: FileName, new_text: Callable[[bytes], str]) -> None:
        """As `json_files.update`."""

        def checked(old: bytes) -> str:
            self._refuse_other("the path", path, old)  # Another writer may have come since the check.
            return new_text(old)

        self.check("the path", path)
        json_files.update(path, checked)

    def write(self, path: FileName, text: str) -> None:
        """An earlier one that differs is kept beside it: `report.html` as `report.1.html`."""

        def keep(old: bytes) -> str:
            if old.strip() and old != text.encode():
                target = json_files.expanded(path)
                names = (target.with_stem(f"{target.stem}.{number}") for number in itertools.count(1))
                spare = next(name for name in names if not os.path.lexists(name))
                json_files.write_like(spare, old, target.stat())
                print(f"The earlier {path} is kept as {spare}.", file=sys.stderr)
            return text

        self.update(path, keep)

    def _refuse_other(self, flag: str, path: FileName, content: bytes) -> None:
        if content.strip() and not self.recognises(content):
            raise TunerError(f"{flag} {path} exists, and is not {self.name}; give another name.")


def json_kind(name: str, recognises: Callable[[Any], bool]) -> Kind:
    """`recognises` takes the parsed file, and may raise on one of another form."""

    def parsed_and_recognised(content: bytes) -> bool:
        try:
            with json_files.naming_damage("", ""):
                return recognises(json_files.loads(content, "", ""))
        except ValueError:
            return False

    return Kind(name, parsed_and_recognised)


def refuse_folder(name: str, path: FileName) -> None:
    """A trailing slash means a folder, whether or not it exists yet."""
    if os.path.basename(path) in ("", ".", "..") or json_files.expanded(path).is_dir():
        raise TunerError(f"{name} {os.fspath(path)!r} is a folder; give a file's name.")


def refuse_same(named: dict[str, Any]) -> None:
    """For the files that one command writes, by their flags."""
    paths = {flag: Path(os.path.realpath(json_files.expanded(x))) for flag, x in named.items() if x}
    for (a, first), (b, second) in itertools.combinations(paths.items(), 2):
        if first == second or (first.exists() and second.exists() and first.samefile(second)):
            raise TunerError(f"--{a} and --{b} must name different files.")
