"""Reads and writes the files that carry calls and tuned sizes between programs."""

from __future__ import annotations

import contextlib
import json
import os
import stat
import sys
import uuid
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from splash_attn.support.text import one_line

type FileName = str | os.PathLike[str]

_LONGEST_NAME = 4096
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError, MemoryError)


def expanded(path: FileName) -> Path:
    """A `~` that stands for nobody's home is part of the name."""
    return Path(os.path.expanduser(path))


def read(path: FileName, version: int, remedy: str) -> dict[str, Any]:
    return parse(expanded(path).read_bytes(), path, version, remedy)


def parse(content: bytes, path: FileName, version: int, remedy: str) -> dict[str, Any]:
    """A file of this library's, with the given `format_version`."""
    document = loads(content, path, remedy)
    if not isinstance(document, dict) or "format_version" not in document:
        raise ValueError(f"{path} has no format_version; {remedy}.")
    if document["format_version"] != version:
        raise ValueError(
            f"{path} has format_version {one_line(repr(document['format_version']), 40)}, and this "
            f"splash-attn reads {version}; upgrade splash-attn, or make the file again."
        )
    return document


def loads(content: bytes, path: FileName, remedy: str) -> Any:
    """Any JSON. Raises a `ValueError` that names the file."""
    try:
        return json.loads(content, parse_float=_number)
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else one_line(error)
        raise ValueError(f"{path} is not JSON ({reason}); {remedy}.") from None


@contextlib.contextmanager
def naming_damage(path: FileName, remedy: str) -> Iterator[None]:
    """Whatever a file's values make the block raise becomes one short `ValueError` that names the file."""
    try:
        yield
    except (*_DAMAGE, zlib.error) as error:
        reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(f"{path} is damaged ({one_line(reason)}); {remedy}.") from None


def check_name(value: Any) -> None:
    """For text from a file that reports will print."""
    if isinstance(value, str) and (len(value) > _LONGEST_NAME or not value.isprintable()):
        raise ValueError(f"'{one_line(value, 40)}' cannot be a name")


def _number(text: str) -> float:
    """Some JSON writers have only floats, and save 1024 as 1024.0."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 1 << 31 else value


def dumps(value: Any) -> str:
    return json.dumps(value, indent=2, allow_nan=False) + "\n"


def update(path: FileName, new_text: Callable[[bytes], str]) -> None:
    """Replaces a file with `new_text` of what it holds, which is empty if there is no file yet.

    Writers take turns, and a reader never meets half of the file. It keeps its owner and its mode, and a
    symbolic link keeps pointing to it.
    """
    target = expanded(path)
    if target.exists() and not target.is_file():  # A pipe or a device, which must not be replaced.
        target.write_text(new_text(b""), encoding="utf-8")
        return
    target = Path(os.path.realpath(target))
    target.parent.mkdir(parents=True, exist_ok=True)
    with _sole_writer(target):
        old, status = b"", None
        # Opened for writing, so that a read-only file is refused.
        with contextlib.suppress(FileNotFoundError), target.open("r+b") as file:
            old, status = file.read(), os.fstat(file.fileno())
        if (new := new_text(old).encode()) != old:
            write_like(target, new, status)


def write_like(target: Path, content: bytes, model: os.stat_result | None) -> None:
    """All at once, with the owner and the mode of `model`, as far as this user may give them."""
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.touch(0o666 if model is None else 0o600, exist_ok=False)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if model is not None:
            for owner in ((-1, model.st_gid), (model.st_uid, -1)) if sys.platform != "win32" else ():
                with contextlib.suppress(OSError):
                    os.chown(draft, *owner)
            with contextlib.suppress(OSError):  # A mounted bucket has no modes.
                draft.chmod(stat.S_IMODE(model.st_mode))
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _sole_writer(target: Path) -> Iterator[None]:
    """Locks a file beside `target`, since that one is about to be replaced."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    name = target.with_name(f".{zlib.crc32(os.fsencode(target.name)):08x}.lock")
    while True:
        with open(os.open(name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "rb") as lock:
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                is_current = os.path.samestat(os.fstat(lock.fileno()), name.stat())
            except FileNotFoundError:  # The writer that we waited for has removed it.
                continue
            if is_current:
                try:
                    yield
                finally:
                    name.unlink(missing_ok=True)
                return
