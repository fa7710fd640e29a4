"""Tuned block sizes for each chip, in tables that `splash-tune defaults` makes."""

from __future__ import annotations

import functools
import json
import math
from importlib import resources

import jax.numpy as jnp

from splash_attn.backend import Problem
from splash_attn.block_sizes import BlockSizes


def nearest(chip: str, problem: Problem) -> BlockSizes | None:
    """The sizes tuned for the most similar problem, or None if the chip has no table.

    They need not fit: `Backend.resolve_block_sizes` adjusts them.
    """
    entries = _table(chip)
    return min(entries, key=lambda entry: _distance(entry[0], problem))[1] if entries else None


@functools.cache
def _table(chip: str) -> tuple[tuple[Problem, BlockSizes], ...]:
    file = resources.files(__name__) / f"{chip}.json"
    if not file.is_file():
        return ()
    entries = json.loads(file.read_bytes())["entries"].values()
    return tuple(
        (Problem(**entry["problem"]), BlockSizes.from_dict(entry["block_sizes"])) for entry in entries
    )


def _distance(a: Problem, b: Problem) -> float:
    return sum(abs(x - y) for x, y in zip(_coordinates(a), _coordinates(b), strict=True))


def _coordinates(problem: Problem) -> tuple[float, ...]:
    """Weighted by how far each moves the best sizes: head dims set memory and layouts, and a narrow mask
    caps the useful tile, while long rows all behave alike."""
    return (
        4.0 * math.log2(max(problem.head_dim, 64)),
        1.0 * math.log2(max(problem.head_dim_v, 64)),
        2.0 * math.log2(jnp.dtype(problem.dtype).itemsize),
        1.5 * math.log2(min(max(problem.keys_per_query, 64), 4096)),
        1.5 * (problem.keys_per_query >= problem.kv_len),
        3.0 * problem.has_segments,
        1.0 * problem.has_stored_tiles,
        0.7 * math.log2(problem.group),
        0.4 * math.log2(problem.q_len),
    )
