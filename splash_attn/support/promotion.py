"""Keeps a user's strict promotion settings, which are meant for their own code, out of the library's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def default_promotion() -> Iterator[None]:
    """Also a decorator. Derivative rules need their own, because JAX traces them after the call returns."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
