"""Text for a terminal."""

from __future__ import annotations

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def one_line(value: object, most: int = 160) -> str:
    """For text that came from a file: control characters are spelled out, and a long middle is cut."""
    text = str(value)
    ends = text if len(text) <= 2 * most else text[:most] + text[-most:]
    text = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in ends)
    return text if len(text) <= most else f"{text[: most * 2 // 3]}...{text[-(most // 3) :]}"
