"""Turns what a user passes as a mask into a `Pattern`, in the cheapest form that says the same."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from splash_attn.masks.base import ComparedByParts, LogicalAnd, LogicalOr, Mask, MultiHeadMask, NumpyMask
from splash_attn.masks.computable import IntervalMask
from splash_attn.masks.foreign import View, adopt
from splash_attn.masks.frozen import Runs
from splash_attn.masks.pattern import Band, FixedMask, KeyIntervals, Pattern, SegmentIds
from splash_attn.masks.segments import hidden_by
from splash_attn.support.axes import Array


def to_pattern(mask: Mask | np.ndarray) -> Pattern:
    """For a `[q_len, kv_len]` or `[heads, q_len, kv_len]` mask on the host: ours, another's or an array."""
    if isinstance(mask, np.ndarray):
        heads = _without_repeats(mask.reshape(-1, *mask.shape[-2:]), axes=1)
        return pattern_of_heads([NumpyMask(head)._freeze() for head in heads])
    return pattern_of_heads(_freeze_each(_heads(adopt(mask))))


def pattern_of_heads(heads: Sequence[FixedMask]) -> Pattern:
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
        return Pattern(q_len, kv_len, segments=hidden_by(mask, q_len, kv_len, segments))
    if isinstance(mask, np.ndarray):
        mask = _without_repeats(mask, axes=2)
        if len(mask) == 1:
            return dataclasses.replace(to_pattern(mask[0]), segments=segments)
    return Pattern(q_len, kv_len, segments=segments, dense=jnp.asarray(mask))


def _without_repeats(mask: np.ndarray, axes: int) -> np.ndarray:
    """Undoes `np.broadcast_to` on the leading axes."""
    return mask[tuple(slice(None if stride else 1) for stride in mask.strides[:axes])]


def _heads(mask: Mask) -> Sequence[Mask]:
    if len(mask.shape) == 2:
        return [mask]
    if type(mask) is MultiHeadMask:
        return mask.masks
    if type(mask) is LogicalAnd or type(mask) is LogicalOr:
        return [type(mask)(*sides) for sides in zip(_heads(mask.left), _heads(mask.right), strict=True)]
    return [View(mask, (head,)) for head in range(mask.shape[0])]


def _freeze_each(heads: Sequence[Mask]) -> list[FixedMask]:
    """Equal heads, which are the usual case, are worked out once."""
    distinct: list[tuple[Mask, FixedMask]] = []

    def freeze(head: Mask) -> FixedMask:
        for other, frozen in distinct:
            if _have_same_pairs(head, other):
                return frozen
        distinct.append((head, head._freeze()))
        return distinct[-1][1]

    return [freeze(head) for head in heads]


def _have_same_pairs(first: Mask, second: Mask) -> bool:
    """As far as is known without reading them. A user's `__eq__` may ignore part of what it computes."""
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, LogicalAnd | LogicalOr):
        sides = map(_have_same_pairs, first._parts(), second._parts())  # type: ignore[attr-defined]
        return first._is_as_built() and all(sides)
    return (
        type(first).__eq__ in (ComparedByParts.__eq__, IntervalMask.__eq__, View.__eq__) and first == second
    )
