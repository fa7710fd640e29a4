"""Names, counts, sizes and durations as people type them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from fractions import Fraction

from splash_attn.support.text import one_line
from tuner.support.errors import TunerError

_QUANTITY = re.compile(r"([1-9]\d{0,2}(?:,\d{3})+|\d+(?:\.\d*)?|\.\d+)(?:e(\d{1,2}))? *([a-z]*)")
_MOST_DIGITS = 40
_COUNT_UNITS = {"": 1, "k": 1 << 10, "ki": 1 << 10, "m": 1 << 20, "mi": 1 << 20}
_SECOND_UNITS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_BYTE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024), ("", 1024))
}
_SYNONYMS = {
    **dict.fromkeys(("none", "dense", "bidirectional"), "full"),
    **dict.fromkeys(("local", "sliding", "sliding_window"), "window"),
    **dict.fromkeys(("documents", "docs", "packed_docs", "packed_documents"), "packed"),
    **{"chunk": "chunked", "bf16": "bfloat16", "fp16": "float16", "f16": "float16", "half": "float16"},
    **{"fp32": "float32", "f32": "float32", "allgather": "all_gather", "proj": "projection"},
    **dict.fromkeys(("qk_norm", "qknorm", "qknorm_rope", "norm_rope"), "qk_norm_rope"),
    **dict.fromkeys(("modeled", "model"), "modelled"),
    **dict.fromkeys(("estimate", "compiled", "replay"), "estimated"),
    "measure": "measured",
    "centered": "centred",
}


def choice(name: str, value: object, allowed: Sequence[str]) -> str:
    """Forgives case, hyphens and common other names."""
    text = str(value).strip().lower().replace("-", "_").replace("+", "_")
    if (found := _SYNONYMS.get(text, text) if text not in allowed else text) not in allowed:
        raise TunerError(f"{name} must be one of {', '.join(allowed)}, not {_quoted(value)}.")
    return found


def parse_count(name: str, value: object, least: int = 1, most: float = math.inf) -> int:
    """`8192`, `8k` or `1M`, where k is 1,024 as it is in lengths."""
    number = _parse(value, _COUNT_UNITS)
    if number is None or number < least or number.denominator != 1:
        raise TunerError(f"{name} must be a positive whole number such as 8 or 8k, not {_quoted(value)}.")
    if number > most:
        raise TunerError(f"{name} of {value} is past the tuner's limit; give at most {most:,}.")
    return int(number)


def parse_counts(name: str, values: object) -> tuple[int, ...]:
    """A list of counts, one count, or text with commas or spaces between them."""
    if not isinstance(values, str):
        return tuple(parse_count(name, x) for x in (values if isinstance(values, Iterable) else [values]))
    if thousands := re.search(r",0\d+", values):
        raise TunerError(
            f"commas separate {name}, so {thousands[0]!r} cannot be thousands; write 1024, not 1,024."
        )
    return parse_counts(name, split_words([values]))


def split_words(texts: Iterable[str]) -> list[str]:
    return " ".join(texts).replace(",", " ").split()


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


def _quoted(value: object) -> str:
    return one_line(repr(value), 60)


def _parse(value: object, units: dict[str, int]) -> Fraction | None:
    found = _QUANTITY.fullmatch(str(value).strip().lower().replace("_", ""))
    if found is None or found[3] not in units or len(found[1]) > _MOST_DIGITS:
        return None
    return Fraction(found[1].replace(",", "")) * 10 ** int(found[2] or 0) * units[found[3]]


def with_error(ms: float, likely_error: float | None) -> str:
    """A measurement has none."""
    return f"{ms:.4g}" if likely_error is None else f"{ms:.4g} ± {likely_error:.0%}"
