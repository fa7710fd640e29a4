"""Turns what a user passes as a mask into a `Pattern`, in the cheapest form that says the same."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from splash_attn.masks.base import LogicalAnd, LogicalOr, Mask, MultiHeadMask, NumpyMask
from splash_attn.masks.foreign import View, adopt, are_equal
from splash_attn.masks.frozen import FrozenMask, Runs
from splash_attn.masks.pattern import Band, KeyIntervals, Pattern, SegmentIds
from splash_attn.support.axes import Array

# Segment ids that match nothing. Each lies outside the other side's range, so their tiles are skipped.
HIDDEN_KEY, HIDDEN_QUERY = np.iinfo(np.int32).min, np.iinfo(np.int32).max


def to_pattern(mask: Mask | np.ndarray) -> Pattern:
    """For a `[q_len, kv_len]` or `[heads, q_len, kv_len]` mask on the host: ours, another's or an array."""
    if isinstance(mask, np.ndarray):
        heads = _without_repeats(mask.reshape(-1, *mask.shape[-2:]), axes=1)
        return pattern_of_heads([NumpyMask(head)._freeze() for head in heads])
    return pattern_of_heads(_freeze_each(_heads(adopt(mask))))


def pattern_of_heads(heads: Sequence[FrozenMask]) -> Pattern:
    q_len, kv_len = heads[0].shape
    if any(head is not heads[0] and head != heads[0] for head in heads):
        return Pattern(q_len, kv_len, fixed=tuple(heads))
    if isinstance(heads[0], Runs) and (band := heads[0].as_band()) is not None:
        return Pattern(q_len, kv_len, band)
    return Pattern(q_len, kv_len, fixed=(heads[0],))


def with_band(pattern: Pattern, band: Band) -> Pattern:
    band = pattern.band.intersect(band).within(pattern.q_len, pattern.kv_len)
    return dataclasses.replace(pattern, band=band)


def with_intervals(pattern: Pattern, intervals: KeyIntervals, expected_keys: int | None = None) -> Pattern:
    """`intervals` broadcast to `[batch or 1, heads or 1, q_len]`."""
    if pattern.intervals is not None:
        intervals = intervals.intersect(pattern.intervals)
    shape = jnp.broadcast_shapes(*map(np.shape, intervals), (1, 1, pattern.q_len))
    bounds = (jnp.broadcast_to(jnp.asarray(bound, jnp.int32), shape) for bound in intervals)
    expected = min(filter(None, (expected_keys, pattern.expected_keys)), default=None)
    return dataclasses.replace(pattern, intervals=KeyIntervals(*bounds), expected_keys=expected)


def array_pattern(mask: Array, q_len: int, kv_len: int, segments: SegmentIds | None = None) -> Pattern:
    """For a boolean `[batch or 1, heads or 1, q_len or 1, kv_len or 1]` array, and any segment ids."""
    if mask.shape[2] == 1 or mask.shape[3] == 1:
        return Pattern(q_len, kv_len, segments=_hide(mask, q_len, kv_len, segments))
    if isinstance(mask, np.ndarray):
        mask = _without_repeats(mask, axes=2)
        if len(mask) == 1:
            return dataclasses.replace(to_pattern(mask[0]), segments=segments)
    return Pattern(q_len, kv_len, segments=segments, dense=jnp.asarray(mask))


def _without_repeats(mask: np.ndarray, axes: int) -> np.ndarray:
    """Undoes `np.broadcast_to` on the leading axes."""
    return mask[tuple(slice(None if stride else 1) for stride in mask.strides[:axes])]


def _hide(mask: Array, q_len: int, kv_len: int, segments: SegmentIds | None) -> SegmentIds:
    """Says in segment ids what a mask of keys alone, or of queries alone, says."""
    q, kv = segments or (jnp.zeros((1, 1, length), jnp.int32) for length in (q_len, kv_len))
    if mask.shape[2] == 1:
        return SegmentIds(q, jnp.where(mask[:, :, 0, :], kv, HIDDEN_KEY))
    return SegmentIds(jnp.where(mask[:, :, :, 0], q, HIDDEN_QUERY), kv)


def _heads(mask: Mask) -> Sequence[Mask]:
    if len(mask.shape) == 2:
        return [mask]
    if isinstance(mask, MultiHeadMask) and type(mask).__getitem__ is MultiHeadMask.__getitem__:
        return mask.masks
    if type(mask) is LogicalAnd or type(mask) is LogicalOr:
        return [type(mask)(*sides) for sides in zip(_heads(mask.left), _heads(mask.right), strict=True)]
    return [View(mask, (head,)) for head in range(mask.shape[0])]


def _freeze_each(heads: Sequence[Mask]) -> list[FrozenMask]:
    """Equal heads, which are the usual case, are worked out once."""
    distinct: list[tuple[Mask, FrozenMask]] = []

    def freeze(head: Mask) -> FrozenMask:
        for other, frozen in distinct:
            if are_equal(head, other):
                return frozen
        distinct.append((head, head._freeze()))
        return distinct[-1][1]

    return [freeze(head) for head in heads]
