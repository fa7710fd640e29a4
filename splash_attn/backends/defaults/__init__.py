"""Tuned block sizes for each chip, in tables that `splash-tune defaults` makes."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
from importlib import resources
from typing import Any

import jax.numpy as jnp

from splash_attn.core.backend import TPU_CHIPS, Problem
from splash_attn.core.block_sizes import BlockSizes
from splash_attn.support.rounding import tile_count

_KEY_BLOCKS = ("block_kv", "block_kv_dkv", "block_kv_dq")
_LONGEST_BLOCK = 16384
_LONG_ROW = 2048


def nearest(chip: str, problem: Problem) -> BlockSizes | None:
    """The sizes tuned for the most similar problem, or None if the chip's table is missing.

    They need not fit: `Backend.resolve_block_sizes` adjusts them.
    """
    if not (entries := _table(chip)):
        return None
    tuned_for, sizes = min(entries, key=lambda entry: _distance(chip, entry[0], problem))
    # A block that held every key was limited by the length, and grows with it.
    growth = tile_count(min(problem.kv_len, _LONGEST_BLOCK), tuned_for.kv_len)
    whole = [name for name in _KEY_BLOCKS if getattr(sizes, name) == tuned_for.kv_len]
    grown: dict[str, Any] = dict.fromkeys(whole, growth * tuned_for.kv_len)
    return dataclasses.replace(sizes, **grown)


@functools.cache
def _table(chip: str) -> tuple[tuple[Problem, BlockSizes], ...]:
    file = resources.files(__name__) / f"{chip}.json"
    if not file.is_file():
        return ()
    entries = json.loads(file.read_bytes())["entries"].values()
    return tuple(
        (Problem(**entry["problem"]), BlockSizes.from_dict(entry["block_sizes"])) for entry in entries
    )


def _distance(chip: str, a: Problem, b: Problem) -> float:
    return sum(abs(x - y) for x, y in zip(_coordinates(chip, a), _coordinates(chip, b), strict=True))


def _coordinates(chip: str, problem: Problem) -> tuple[float, ...]:
    """Weighted by how far each moves the best sizes: head dims set memory and layouts, and a narrow mask
    caps the useful tile, while long rows all behave alike."""
    keys = problem.keys_per_query
    if (function := problem.mask_function) is not None:
        # If unknown, it is taken to be sparse: small tiles cost a dense mask less than they save the rest.
        keys = min(keys, function.live_keys or min(problem.kv_len, _LONG_ROW) // 2)
    sees_every_key = keys >= problem.kv_len
    # With no edge to waste work on, a TPU wants its largest tiles however short the rows are.
    keys = _LONG_ROW if sees_every_key and chip in TPU_CHIPS else keys
    return (
        2.0 * math.log2(max(problem.head_dim, 64)),
        1.0 * math.log2(max(problem.head_dim_v, 64)),
        2.0 * math.log2(jnp.dtype(problem.dtype).itemsize),
        3.0 * math.log2(min(max(keys, 64), _LONG_ROW)),
        1.5 * sees_every_key,
        7.0 * problem.has_segments,
        1.0 * problem.has_stored_tiles,
        0.7 * math.log2(problem.group),
        0.4 * math.log2(problem.q_len),
    )
