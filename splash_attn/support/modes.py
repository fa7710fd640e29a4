"""Keeps JAX's strict and debugging modes, which are meant for a user's own code, out of the library's."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator

import jax

_user_watches_infinities = contextvars.ContextVar("user_watches_infinities", default=False)


@contextlib.contextmanager
def library_modes() -> Iterator[None]:
    """Also a decorator. Derivative rules need their own, because JAX traces them after the call returns."""
    token = _user_watches_infinities.set(user_watches_infinities())
    try:
        with (
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            jax.debug_nans(False),
            jax.debug_infs(False),
        ):
            yield
    finally:
        _user_watches_infinities.reset(token)


def user_watches_infinities() -> bool:
    return _user_watches_infinities.get() or jax.debug_infs.value


def entry_point[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Masking makes infinities on purpose, so only the results are held to `debug_nans` and `debug_infs`."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with library_modes():
            result = function(*args, **kwargs)
        return _attention_result(result) if jax.debug_nans.value or jax.debug_infs.value else result

    return call


@jax.jit
def _attention_result[Tree](arrays: Tree) -> Tree:
    """One more operation, whose outputs JAX checks."""
    return jax.tree.map(jax.numpy.copy, arrays)
