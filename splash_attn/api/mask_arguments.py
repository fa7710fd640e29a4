"""Turns the arguments that say which pairs attend into one `Pattern`."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.api import arguments, shapes
from splash_attn.api.shapes import Scores
from splash_attn.masks import lowering
from splash_attn.masks.base import is_mask
from splash_attn.masks.block_mask import BlockMask
from splash_attn.masks.computable import window_band
from splash_attn.masks.mask_mod import with_mask_mod
from splash_attn.masks.pattern import Blocks, KeyIntervals, Lengths, Pattern, SegmentIds, saturated
from splash_attn.pair_functions.tracing import Coordinates
from splash_attn.support import checks
from splash_attn.support.rounding import tile_count


def split_off_segments(
    mask: Any, segment_ids: Any, batch: int, q_len: int, kv_len: int, split_over: Any = ()
) -> tuple[Any, SegmentIds | None]:
    """Segment ids may come as either argument. Returns what is left of `mask`, and the ids."""
    if not arguments.is_segment_ids(mask):
        return mask, arguments.segments(segment_ids, batch, q_len, kv_len, split_over=split_over)
    if segment_ids is not None:
        raise ValueError(
            "mask is a SegmentIds, and segment_ids is given too. Combine them into one set of ids."
        )
    return None, arguments.segments(mask, batch, q_len, kv_len, "mask", split_over)


def pattern_of(
    where: Coordinates,
    *,
    mask: Any,
    segments: SegmentIds | None,
    is_causal: Any,
    window: Any,
    query_offset: Any,
    mask_mod: Any,
) -> Pattern:
    """`query_offset` is the caller's own, which may be wider than `where`'s."""
    pattern = _of_mask(mask, Scores(*where[:4]), segments)
    left, right = window_sides(window, where.batch)
    offset = shapes.per_row("query_offset", query_offset, where.batch)
    pattern = with_window(pattern, offset, left, right, is_causal=checks.flag("is_causal", is_causal))
    return pattern if mask_mod is None else with_mask_mod(pattern, mask_mod, where)


def with_lengths(pattern: Pattern, batch: int, query_seq_lengths: Any, key_value_seq_lengths: Any) -> Pattern:
    lengths = Lengths(
        _lengths("query_seq_lengths", query_seq_lengths, batch),
        _lengths("key_value_seq_lengths", key_value_seq_lengths, batch),
    )
    return dataclasses.replace(pattern, lengths=lengths) if jax.tree.leaves(lengths) else pattern


def _of_mask(mask: Any, scores: Scores, segments: SegmentIds | None) -> Pattern:
    pattern = Pattern(scores.q_len, scores.kv_len, segments=segments)
    if mask is None:
        return pattern
    if isinstance(mask, KeyIntervals):
        start, stop = (_indices(f"mask.{name}", x, scores[:3], "q_len") for name, x in mask._asdict().items())
        return lowering.with_intervals(pattern, KeyIntervals(*map(arguments.positions, (start, stop))))
    if isinstance(mask, BlockMask):
        return _with_blocks(pattern, mask, scores)
    if is_mask(mask):
        if tuple(mask.shape) not in (scores[2:], (1, *scores[2:]), scores[1:]):
            raise ValueError(
                f"mask has shape {tuple(mask.shape)}, but query and key need {scores[2:]}, "
                f"or {scores[1:]} for one mask a head."
            )
        return dataclasses.replace(lowering.to_pattern(mask), segments=segments)
    if callable(mask):
        raise TypeError("mask is a function. Pass it as mask_mod=.")
    mask = arguments.mask_array(mask)
    if mask.dtype != bool:
        raise TypeError(
            f"mask must be boolean and broadcast to {tuple(scores)}, but it is {mask.dtype} of shape "
            f"{mask.shape}. {arguments.NUMERIC_MASK_ADVICE}"
        )
    shapes.check_broadcasts("mask", mask.shape, scores)
    return lowering.array_pattern(shapes.with_axes(mask, 4), scores.q_len, scores.kv_len, segments)


def _indices(name: str, value: Any, full: Sequence[int], axes: str) -> Any:
    array = arguments.as_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, but it is {arguments.describe(array)}.")
    shapes.check_broadcasts(name, array.shape, full, axes)
    return shapes.with_axes(array, len(full))


def _with_blocks(pattern: Pattern, mask: BlockMask, scores: Scores) -> Pattern:
    q_blocks, kv_blocks = map(tile_count, scores[2:], mask.block_shape)
    given = arguments.as_array("mask.indices", mask.indices)
    indices = _indices(
        "mask.indices", given, (*scores[:2], q_blocks, (*given.shape[-1:], 1)[0]), "q_blocks, k"
    )
    if not isinstance(given, jax.core.Tracer):
        on_host = np.asarray(given)
        if (outside := on_host[(on_host < -1) | (on_host >= kv_blocks)]).size:
            raise ValueError(
                f"mask.indices holds {outside[0]}, but {scores.kv_len} keys make blocks 0 to {kv_blocks - 1} "
                f"of {mask.block_shape[1]}. Use -1 for no block."
            )
    # A traced index out of range matches no block, and is never used as an address.
    allowed = (arguments.positions(indices)[..., None] == jnp.arange(kv_blocks, dtype=jnp.int32)).any(-2)
    blocks = Blocks(jnp.broadcast_to(allowed, (*allowed.shape[:2], q_blocks, kv_blocks)), mask.block_shape)
    return dataclasses.replace(
        pattern, blocks=blocks, expected_keys=indices.shape[-1] * mask.block_shape[1] or None
    )


def window_sides(window: Any, batch: int) -> list[Any]:
    """Each is None, an int or an array."""
    sides = tuple(window) if isinstance(window, Sequence) or np.ndim(window) else (window, window)
    if len(sides) != 2:
        raise ValueError(f"local_window_size must be a pair (left, right), but it is {window!r}.")
    left, right = (None if x is None else shapes.per_row("local_window_size", x, batch) for x in sides)
    if isinstance(left, int) and isinstance(right, int) and left + right < 0:
        raise ValueError(f"local_window_size={left, right} holds no key. For an open side, pass None.")
    return [left, right]


def with_window(pattern: Pattern, offset: Any, left: Any, right: Any, *, is_causal: bool) -> Pattern:
    for sides in [(left, None), (None, right), (None, 0 if is_causal else None)]:
        pattern = _with_side(pattern, offset, *sides)
    return pattern


def _with_side(pattern: Pattern, offset: Any, left: Any, right: Any) -> Pattern:
    """For a window with at most one side: as a band if all is known now, and else as intervals."""
    if left is None and right is None:
        return pattern
    side, move = (right, operator.add) if left is None else (left, operator.sub)
    if isinstance(offset, int) and isinstance(side, int):
        return lowering.with_band(pattern, window_band((left, right), offset))
    first = saturated(*map(move, _as_float_and_int32(offset), _as_float_and_int32(side)))
    edge = first + jnp.arange(pattern.q_len, dtype=jnp.int32)
    bounds: Any = (0, edge + 1) if left is None else (edge, pattern.kv_len)
    return lowering.with_intervals(pattern, KeyIntervals(*bounds))


def _as_float_and_int32(integers: Any) -> tuple[Any, Any]:
    if isinstance(integers, int):
        return float(integers), np.uint32(integers % 2**32).astype(np.int32)
    return integers.astype(float), integers.astype(np.int32)


def _lengths(name: str, value: Any, batch: int) -> jax.Array | None:
    if value is None:
        return None
    lengths = arguments.as_array(name, value)
    fits = lengths.shape in ((batch,), (1,) if batch != 1 else ())
    if not fits or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ValueError(
            f"{name} must be int[{batch}], one for each batch row, not {arguments.describe(lengths)}."
        )
    return arguments.counts(lengths).reshape(-1, 1)
