"""Warnings that every layer of a model would otherwise repeat."""

from __future__ import annotations

import functools
import warnings


def warn(message: str) -> None:
    warnings.warn(f"splash_attn: {message}", stacklevel=2)


warn_once = functools.lru_cache(maxsize=256)(warn)
