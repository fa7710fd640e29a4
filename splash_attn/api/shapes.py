"""The shape of a call's score matrix, and the arrays that broadcast to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.api import arguments, operands
from splash_attn.api.quantized import scales_of
from splash_attn.masks.pattern import FARTHEST
from splash_attn.pair_functions.tracing import Coordinates
from splash_attn.scoring.scales import Scales
from splash_attn.support import checks
from splash_attn.support.axes import Array

_LAYOUT = "[batch, seq, heads, dim]"
_LARGEST_OFFSET = FARTHEST // 2


class Scores(NamedTuple):
    batch: int
    heads: int
    q_len: int
    kv_len: int


def heads_first(query: Any, key: Any, value: Any) -> tuple[list[jax.Array], Scales | None, int]:
    """Each as `[batch, heads, seq, dim]`, their scales, and how many leading axes the query lacked."""
    named = dict(
        zip(("query", "key", "value"), operands.checked(query=query, key=key, value=value), strict=True)
    )
    for name, array in named.items():
        if array.ndim not in (3, 4):
            raise ValueError(
                f"{name} must be {_LAYOUT} or [seq, heads, dim], but its shape is {array.shape}."
            )
    operands.check_shapes(named, heads_axis=-2, layout=_LAYOUT)
    moved = jax.tree.map(lambda array: with_axes(array, 4).swapaxes(1, 2), [*named.values()])
    return [x.values for x in moved], scales_of(*(x.scale for x in moved)), 4 - named["query"].ndim


def with_axes[AnyArray: Array](array: AnyArray, count: int) -> AnyArray:
    return array[(None,) * (count - array.ndim)] if array.ndim < count else array  # type: ignore[return-value]


def check_broadcasts(
    name: str, shape: Sequence[int], full: Sequence[int], axes: str = "q_len, kv_len"
) -> None:
    if len(shape) > len(full) or any(
        size not in (1, whole) for size, whole in zip(shape[::-1], full[::-1], strict=False)
    ):
        raise ValueError(
            f"{name} has shape {tuple(shape)}, which does not broadcast to {tuple(full)}: "
            f"the [batch, q_heads, {axes}] of query and key."
        )


def per_row(name: str, value: Any, batch: int) -> int | Array:
    """An int, which is compiled in, or else integers `[batch or 1, 1, 1]` of any width."""
    if not checks.is_dynamic(value) and not isinstance(value, Sequence) and not getattr(value, "ndim", 0):
        return checks.integer(name, value)
    array = arguments.as_array(name, value)
    if array.shape not in ((), (1,), (batch,)) or not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(
            f"{name} must be an int, or int[{batch}] for the batch rows, not {arguments.describe(array)}."
        )
    return array.reshape(-1, 1, 1)


def coordinates(scores: Scores, query_offset: Any) -> Coordinates:
    offset = per_row("query_offset", query_offset, scores.batch)
    if not isinstance(offset, int):
        return Coordinates(*scores, jnp.asarray(offset.astype(np.int32)))
    if abs(offset) > _LARGEST_OFFSET:
        raise ValueError(f"query_offset must be within {_LARGEST_OFFSET:,} of 0, but it is {offset}.")
    return Coordinates(*scores, offset)


def nan_where_positions_overflow[Tree](outputs: Tree, scores: Scores, query_offset: Any) -> Tree:
    """A function's `q` is int32. An offset that takes it further is refused or, if traced, gives NaN."""
    offset = per_row("query_offset", query_offset, scores.batch)
    if isinstance(offset, int) or np.can_cast(offset.dtype, np.int32):
        return outputs
    fits = (offset <= 2**31 - scores.q_len - 1) & (offset == offset.astype(np.int32))
    if isinstance(fits, jax.core.Tracer):
        return jax.tree.map(lambda x: jnp.where(jnp.expand_dims(fits, range(3, x.ndim)), x, jnp.nan), outputs)
    if not np.all(np.asarray(fits)):
        raise ValueError("query_offset takes the q of score_mod or mask_mod past int32. Add the rest there.")
    return outputs
