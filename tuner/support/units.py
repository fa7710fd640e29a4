"""Counts, sizes and durations as people type them."""

from __future__ import annotations

import math
import re
from fractions import Fraction

from tuner.support.errors import TunerError

_QUANTITY = re.compile(r"([1-9]\d{0,2}(?:,\d{3})+|\d+(?:\.\d*)?|\.\d+)(?:e(\d{1,2}))? *([a-z]*)")
_COUNT_UNITS = {"": 1, "k": 1 << 10, "ki": 1 << 10, "m": 1 << 20, "mi": 1 << 20}
_SECOND_UNITS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_BYTE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024), ("", 1024))
}


def parse_count(name: str, value: object, least: int = 1) -> int:
    """`8192`, `8k` or `1M`, where k is 1,024 as it is in lengths."""
    number = _parse(value, _COUNT_UNITS)
    if number is None or number < least or number.denominator != 1:
        raise TunerError(f"{name} must be a positive whole number such as 8 or 8k, not {value!r}.")
    return int(number)


def parse_bytes(name: str, value: object) -> int:
    """`2GiB`, `1.5 GB` or `512M`. GB is 10^9 bytes; GiB and G are 2^30."""
    number = _parse(value, _BYTE_UNITS)
    if number is None or number < 1:
        raise TunerError(f"{name} must be a size such as 2GiB or 1.5GB, not {value!r}.")
    if number < 1024 and str(value).strip()[-1].isdigit():
        raise TunerError(f"{name} of {value} has no unit; did you mean {value}GiB?")
    return int(number)


def parse_seconds(name: str, value: object) -> float:
    number = _parse(value, _SECOND_UNITS)
    if not number:
        raise TunerError(f"{name} must be a duration such as 90, 10m or 1h, not {value!r}.")
    return float(number)


def format_bytes(count: float) -> str:
    """Rounded up, so that the text serves as a budget that `count` fits."""
    power = min(int(math.log2(max(count, 1)) // 10), 3)
    value = count / 1024**power
    decimals = 0 if value >= 100 or not power else 1 if value >= 10 else 2
    return f"{math.ceil(value * 10**decimals) / 10**decimals:g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def _parse(value: object, units: dict[str, int]) -> Fraction | None:
    found = _QUANTITY.fullmatch(str(value).strip().lower().replace("_", ""))
    if found is None or found[3] not in units:
        return None
    return Fraction(found[1].replace(",", "")) * 10 ** int(found[2] or 0) * units[found[3]]
