"""Checks on plain Python arguments, with errors that name the argument."""

from __future__ import annotations

import math
import operator
from typing import Any

import jax
import numpy as np


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    _require_static(name, value)
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, but it is {value!r}.") from None
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but it is {number}.")
    return number


def finite_number(name: str, value: Any) -> float:
    _require_static(name, value)
    if isinstance(value, str) or np.ndim(value) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be one number, but it is {value!r}.")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, but it is {value}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    _require_static(name, value)
    if np.ndim(value) or value not in (True, False, None):
        raise TypeError(f"{name} must be True or False, but it is {value!r}.")
    return bool(value)


def is_dynamic(value: Any) -> bool:
    """Whether `value` should be an operand: a tracer, or a JAX array in an eager call, where compiling it in
    would mean compiling again for each new value."""
    is_array = isinstance(value, jax.Array)
    return isinstance(value, jax.core.Tracer) or (is_array and not isinstance(value + 0, jax.core.Tracer))


def _require_static(name: str, value: Any) -> None:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} cannot be traced. Pass a Python value, or list it in jit's static_argnames.")
