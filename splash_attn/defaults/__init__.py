"""Tuned block sizes for each chip, in tables that `splash-tune defaults` makes."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
from importlib import resources
from typing import Any

import jax.numpy as jnp

from splash_attn.backend import TPU_CHIPS, Problem
from splash_attn.block_sizes import BlockSizes

_KEY_BLOCKS = ("block_kv", "block_kv_dkv", "block_kv_dq")
_LONGEST_BLOCK = 16384
# Past these distances, a back end's rule of thumb is the better guess.
_FURTHEST_ON_A_TPU = 3.0
_FURTHEST_ON_A_GPU = 6.0


def nearest(chip: str, problem: Problem) -> BlockSizes | None:
    """The sizes tuned for the most similar problem, or None if the chip's table has none that can serve.

    They need not fit: `Backend.resolve_block_sizes` adjusts them.
    """
    entries = [(other, sizes) for other, sizes in _table(chip) if _can_serve(chip, other, problem)]
    if not entries:
        return None
    tuned_for, sizes = min(entries, key=lambda entry: _distance(entry[0], problem))
    # A block that held every key was limited by the length, and grows with it.
    growth = max(min(problem.kv_len, _LONGEST_BLOCK) // tuned_for.kv_len, 1)
    whole = [name for name in _KEY_BLOCKS if getattr(sizes, name) == tuned_for.kv_len]
    grown: dict[str, Any] = dict.fromkeys(whole, growth * tuned_for.kv_len)
    return dataclasses.replace(sizes, **grown)


def _can_serve(chip: str, tuned_for: Problem, problem: Problem) -> bool:
    """On a TPU, whether a head dim fills the lanes decides the layouts."""
    if chip not in TPU_CHIPS:
        return _distance(tuned_for, problem) <= _FURTHEST_ON_A_GPU
    lanes = {(each.head_dim % 128 == 0, each.head_dim_v % 128 == 0) for each in (tuned_for, problem)}
    return len(lanes) == 1 and _distance(tuned_for, problem) <= _FURTHEST_ON_A_TPU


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
        2.0 * math.log2(max(problem.head_dim, 64)),
        1.0 * math.log2(max(problem.head_dim_v, 64)),
        2.0 * math.log2(jnp.dtype(problem.dtype).itemsize),
        3.0 * math.log2(min(max(problem.keys_per_query, 64), 2048)),
        1.5 * (problem.keys_per_query >= problem.kv_len),
        7.0 * problem.has_segments,
        1.0 * problem.has_stored_tiles,
        0.7 * math.log2(problem.group),
        0.4 * math.log2(problem.q_len),
    )
