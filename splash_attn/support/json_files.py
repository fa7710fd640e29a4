"""Reads and writes the files that carry calls and tuned sizes between programs."""

from __future__ import annotations

import json
import os
import uuid
from pathlib import Path
from typing import Any


def read(path: str | os.PathLike[str], version: int, remedy: str) -> dict[str, Any]:
    return parse(Path(path).expanduser().read_bytes(), path, version, remedy)


def parse(content: bytes, path: str | os.PathLike[str], version: int, remedy: str) -> dict[str, Any]:
    try:
        document = json.loads(content, parse_float=_number)
    except ValueError as error:
        raise ValueError(f"{path} is not JSON ({error}); {remedy}.") from None
    if not isinstance(document, dict) or "format_version" not in document:
        raise ValueError(f"{path} has no format_version; {remedy}.")
    if document["format_version"] != version:
        raise ValueError(
            f"{path} has format_version {document['format_version']!r}, and this splash-attn reads "
            f"{version}; upgrade splash-attn, or make the file again."
        )
    return document


def _number(text: str) -> float:
    """Some JSON writers have only floats, and save 1024 as 1024.0."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 1 << 31 else value


def write(path: str | os.PathLike[str], value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """A reader never meets half of the file."""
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
