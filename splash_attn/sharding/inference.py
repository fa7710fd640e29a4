"""Infers how attention's batch and heads are split, from the shardings that a program states elsewhere."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from splash_attn.core.storage import Paged
from splash_attn.sharding.annotations import Annotation
from splash_attn.sharding.placement import MeshAxes


class Inferred(NamedTuple):
    batch: MeshAxes
    heads: MeshAxes
    doubt: str | None = None
    """Why this split may move or replicate data."""


class _Dimension(NamedTuple):
    size: int
    axes: MeshAxes


def infer_axes(q_shape: tuple[int, ...], k: Any, mesh: Any, annotations: Sequence[Annotation]) -> Inferred:
    """Follows an array shaped like the queries. Without one, the batch follows any array that has
    `[batch, seq]`, and the heads take every other axis that the program uses.

    A paged cache that is split by heads comes before all of these, since it costs the most to move.
    """
    seen = (_dimensions(found, mesh) for found in annotations)
    arrays = [array for array in seen if any(dimension.axes for dimension in array)]
    found = next(filter(None, (_as_queries(array, q_shape) for array in arrays)), None)
    if isinstance(k, Paged):
        pools = (x[-4:] for x in arrays if tuple(dimension.size for dimension in x[-4:]) == k.pool.shape)
        if heads := next((pool[k.heads_axis].axes for pool in pools), ()):
            return Inferred(
                tuple(axis for axis in (found.batch if found else ()) if axis not in heads), heads
            )
    if found:
        return found
    if not arrays:
        is_split = any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
        return Inferred((), (), "the program states no sharding before this call" if is_split else None)
    candidates = list(dict.fromkeys(axes for array in arrays for axes in _batch_axes(array, q_shape) if axes))
    batch = candidates[0] if candidates else ()
    sharded = [dimension for array in arrays for dimension in array if dimension.axes]
    heads = tuple(axis for axis in mesh.auto_axes if axis in _joined(sharded) and axis not in batch)
    if len(candidates) > 1:
        return Inferred(
            batch, heads, f"the program splits batches over both {candidates[0]} and {candidates[1]}"
        )
    of_heads = _joined([d for d in sharded if d.size in (q_shape[1], q_shape[1] * q_shape[3])])
    # With no batch in sight, a dimension as long as the heads may as well be the batch.
    if unknown := [
        axis for axis in heads if axis not in of_heads or (not batch and q_shape[0] == q_shape[1])
    ]:
        return Inferred(
            batch, heads, f"the program does not show what mesh axis {unknown[0]!r} splits in this call"
        )
    return Inferred(batch, heads)


def _dimensions(annotation: Annotation, mesh: Any) -> list[_Dimension]:
    """The array as it looks from here, where the manual axes have already split it."""
    if annotation.mesh != {str(axis): size for axis, size in mesh.shape.items()}:
        return []
    manual = {str(axis) for axis in mesh.manual_axes}
    automatic = {str(axis): axis for axis in mesh.auto_axes if mesh.shape[axis] > 1}
    return [
        _Dimension(
            size // math.prod(annotation.mesh[name] for name in names if name in manual),
            tuple(automatic[name] for name in names if name in automatic),
        )
        for size, names in zip(annotation.shape, annotation.axes, strict=True)
    ]


def _as_queries(array: list[_Dimension], q_shape: tuple[int, ...]) -> Inferred | None:
    """For `[..., *batch, seq, heads, dim]` or `[..., *batch, heads, seq, dim]`."""
    batch, heads, length, dim = q_shape
    if len(array) < 3 or array[-1].size != dim or (batch_axes := _ending_in_batch(array[:-3], batch)) is None:
        return None
    for seq, head in (array[-3:-1], array[-2:-4:-1]):
        if (seq.size, head.size) == (length, heads):
            # Exchanging a split sequence for split heads is cheaper than gathering it.
            moved = seq.axes + array[-1].axes
            doubt = f"mesh axis {moved[0]!r} splits the queries' sequence or head dim" if moved else None
            return Inferred(batch_axes, head.axes + moved, doubt)
    return None


def _batch_axes(array: list[_Dimension], q_shape: tuple[int, ...]) -> Iterator[MeshAxes | None]:
    """Each reading as `[..., *batch, seq, ...]`. Tokens often have one more position, for the labels."""
    for count, dimension in enumerate(array):
        if dimension.size in (q_shape[2], q_shape[2] + 1):
            yield _ending_in_batch(array[:count], q_shape[0])


def _ending_in_batch(dimensions: list[_Dimension], batch: int) -> MeshAxes | None:
    """Axes before the batch's, such as one of micro-batches that `scan` goes over, must be whole."""
    for first in range(len(dimensions) + 1):
        if math.prod(d.size for d in dimensions[first:]) == batch and not _joined(dimensions[:first]):
            return _joined(dimensions[first:])
    return None


def _joined(dimensions: Sequence[_Dimension]) -> MeshAxes:
    return tuple(axis for dimension in dimensions for axis in dimension.axes)
