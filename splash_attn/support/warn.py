"""Warnings that every layer of a model would otherwise repeat."""

from __future__ import annotations

import functools
import warnings


@functools.lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    warnings.warn(f"splash_attn: {message}", stacklevel=2)
