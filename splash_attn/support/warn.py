"""Warnings that every layer of a model would otherwise repeat."""

from __future__ import annotations

import functools
import os
import warnings

import jax

_LIBRARIES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(jax.__file__) + os.sep)


def warn(message: str) -> None:
    """Points at the user's own line."""
    warnings.warn(f"splash_attn: {message}", stacklevel=2, skip_file_prefixes=_LIBRARIES)


warn_once = functools.lru_cache(maxsize=256)(warn)
