"""The parts of a partial tile's mask that do not depend on how a chip lays the tile out.

Bands and key intervals do: a TPU compares each key with one bound for each query, and a GPU compares strips.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp


def batch_and_head(table: Any, batch: Any, head: Any) -> tuple[Any, Any]:
    """Their indices in an array that leads with `[batch or 1, heads or 1]`."""
    return batch if table.shape[0] > 1 else 0, head if table.shape[1] > 1 else 0


def blocks_allow(words: int, shared_bits: Callable[[int], jax.Array]) -> jax.Array:
    """For `BlockBits`. `shared_bits(word)` is the queries' word and-ed with the keys' bits."""
    return jnp.not_equal(functools.reduce(operator.or_, map(shared_bits, range(words))), 0)


def masked(logits: jax.Array, tests: Sequence[jax.Array]) -> jax.Array:
    """-inf at each pair that fails one of the `tests`."""
    return jnp.where(functools.reduce(operator.and_, tests), logits, -jnp.inf) if tests else logits
