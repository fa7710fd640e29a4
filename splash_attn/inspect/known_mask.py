"""Facts about a `Pattern` whose arrays are all NumPy's."""

from __future__ import annotations

import dataclasses
import functools
import math

import jax
import numpy as np

from splash_attn.backends.reference import dense_mask
from splash_attn.masks import tiles
from splash_attn.masks.pattern import KeyIntervals, Pattern
from splash_attn.support.modes import library_modes

_SAMPLED_PAIRS = 1 << 26
_MOST_SAMPLED_ROWS = 1024
_FEW_ROWS = 32


def folded(pattern: Pattern) -> Pattern:
    """The same pairs, with lengths and sorted documents as intervals, which are counted in linear time."""
    intervals, segments = dataclasses.replace(pattern, fixed=()).key_intervals(), pattern.segments
    if segments is not None and (documents := _documents(*map(np.asarray, segments))) is not None:
        intervals, segments = documents.intersect(intervals or documents), None
    return dataclasses.replace(pattern, intervals=intervals, lengths=None, segments=segments)


def is_intervals(pattern: Pattern) -> bool:
    """Whether `visible_keys` says all there is."""
    others = (pattern.segments, pattern.blocks, pattern.function)
    return not pattern.needs_stored_tiles and all(part is None for part in others)


def tile_kinds(pattern: Pattern, block_q: int, block_kv: int) -> np.ndarray:
    """Arrays that NumPy does not classify get one compiled program, in place of one for each operation."""
    needs_jax = any(part is not None for part in (pattern.segments, pattern.blocks, pattern.function))
    classify = functools.partial(tiles.tile_kinds, block_q=block_q, block_kv=block_kv)
    return np.asarray((jax.jit(classify) if needs_jax else classify)(pattern))


def live_share(pattern: Pattern) -> float:
    """Of all pairs. Exact where each query's keys are one interval, and else from a sample of the queries."""
    if is_intervals(pattern := folded(pattern)):
        start, stop = pattern.visible_keys()
        return float(np.maximum(stop - start, 0).mean()) / pattern.kv_len
    return float(_sampled_share(pattern, _MOST_SAMPLED_ROWS))


def rough_share(pattern: Pattern) -> jax.Array:
    """From so few queries that a running step can afford it. The arrays may be traced."""
    return _sampled_share(pattern, _FEW_ROWS)


@functools.partial(jax.jit, static_argnums=1)
@library_modes()
def _sampled_share(pattern: Pattern, most_rows: int) -> jax.Array:
    shapes = [(1, len(pattern.fixed) or 1), *(array.shape[:2] for array in jax.tree.leaves(pattern))]
    pairs_per_row = math.prod(np.broadcast_shapes(*shapes)) * pattern.kv_len
    count = min(max(_SAMPLED_PAIRS // pairs_per_row, 1), most_rows, pattern.q_len)
    # One row from each equal stretch. Even steps could fall in with the mask's own period.
    edges = np.arange(count + 1) * pattern.q_len // count
    rows = np.random.default_rng(0).integers(edges[:-1], edges[1:])
    return dense_mask(pattern, rows).mean(dtype=np.float32)


def _documents(queries: np.ndarray, keys: np.ndarray) -> KeyIntervals | None:
    """None unless each id's keys are consecutive."""
    leading = np.broadcast_shapes(queries.shape[:2], keys.shape[:2])
    if not (queries != queries[:1, :1]).any() and not (keys != keys[:1, :1]).any():
        leading, queries, keys = (1, 1), queries[:1, :1], keys[:1, :1]
    queries, keys = (np.broadcast_to(ids, (*leading, ids.shape[2])) for ids in (queries, keys))
    start, stop = np.zeros((2, *queries.shape), np.int32)
    for row in np.ndindex(leading):
        ids, first, count = np.unique(keys[row], return_index=True, return_counts=True)
        if len(ids) != 1 + np.count_nonzero(keys[row][1:] != keys[row][:-1]):
            return None
        found = np.minimum(ids.searchsorted(queries[row]), len(ids) - 1)
        start[row], stop[row] = first[found], first[found] + count[found] * (ids[found] == queries[row])
    return KeyIntervals(start, stop)
