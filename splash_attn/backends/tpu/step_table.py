"""Packs the live blocks into a table in SMEM, so that an empty block costs no grid step."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from splash_attn.masks.tiles import split_into_tiles, tile_count
from splash_attn.support.axes import Array, array_module

MAX_ENTRIES = 1 << 16
"""Two words each: half of every chip's SMEM."""

_INDEX_BITS = 15
_INDEX_MASK = (1 << _INDEX_BITS) - 1
_MAX_BATCH = 1 << 12


class _Flag(enum.IntEnum):
    """Bit positions in an entry's second word."""

    OPENS_ROW = _INDEX_BITS
    CLOSES_ROW = enum.auto()
    OPENS_COLUMN = enum.auto()
    CLOSES_COLUMN = enum.auto()
    BATCH = enum.auto()


class Entry(NamedTuple):
    """One grid step. A row's steps are consecutive; a column's are not."""

    batch: jax.Array
    row: jax.Array
    column: jax.Array
    in_range: jax.Array | bool
    """False where a run overhangs the last column."""
    opens_row: jax.Array
    closes_row: jax.Array
    opens_column: jax.Array
    closes_column: jax.Array
    closing_column: jax.Array
    """The next column to close. An output block indexed by it is written back once, when complete."""


@dataclasses.dataclass(frozen=True)
class StepTable:
    words: Array
    """int32 `[2 * entries]`."""
    count: int | jax.Array
    """Entries in use."""
    columns: int
    run: int
    """Consecutive columns under one entry: 1 unless the table would overflow SMEM."""
    lists_batch: bool
    """Whether each batch row has entries of its own."""

    @classmethod
    def build(cls, live: Array, possible: np.ndarray, *, visit_every_column: bool) -> StepTable:
        """`live` is bool `[batch or 1, rows, columns]`, and `possible[rows, columns]` bounds it on the host.

        Every row gets a step even when it is empty, since its output must still be written.
        """
        _, rows, columns = live.shape
        if max(rows, columns) > _INDEX_MASK:
            raise ValueError(
                f"block_sizes cuts this sequence into {max(rows, columns)} blocks, and a TPU kernel lists at "
                f"most {_INDEX_MASK}; use larger blocks."
            )

        def capacity(run: int) -> int:
            runs = split_into_tiles(possible, run).any(-1)
            return min(int(runs.sum()) + rows + visit_every_column * runs.shape[1], runs.size)

        if len(live) > _MAX_BATCH or len(live) * capacity(1) > MAX_ENTRIES:
            live = live.any(0, keepdims=True)
        run = 1
        while capacity(run) > MAX_ENTRIES:
            run *= 2
        live = _fill_gaps(split_into_tiles(live, run).any(-1), visit_every_column)
        words, count = _compact(live, _encode(live, run, columns), len(live) * capacity(run))
        return cls(words, count, columns, run, lists_batch=len(live) > 1)

    def read(self, words: Any, step: jax.Array, offset: jax.Array) -> Entry:
        """Decodes step `offset` of entry `step`, from the table's ref."""
        place, details = words[2 * step], words[2 * step + 1]
        opens_row, closes_row, opens_column, closes_column = (
            details & (1 << flag) != 0 for flag in list(_Flag)[:4]
        )
        column, closing_column = place & _INDEX_MASK, details & _INDEX_MASK
        in_range: jax.Array | bool = True
        if self.run > 1:
            in_range = column + offset < self.columns
            column = jnp.minimum(column + offset, self.columns - 1)
            closing_column = jnp.where(closes_column, column, closing_column)
            opens_row &= offset == 0
            closes_row &= column == jnp.minimum((place & _INDEX_MASK) + self.run, self.columns) - 1
        return Entry(
            batch=details >> _Flag.BATCH.value,
            row=place >> _INDEX_BITS,
            column=column,
            in_range=in_range,
            opens_row=opens_row,
            closes_row=closes_row,
            opens_column=opens_column,
            closes_column=closes_column,
            closing_column=closing_column,
        )


def _fill_gaps(live: Array, visit_every_column: bool) -> Array:
    _, rows, columns = live.shape
    if visit_every_column:
        live = live | (~live.any(1, keepdims=True) & (np.arange(rows) == 0)[:, None])
    return live | (~live.any(2, keepdims=True) & (np.arange(columns) == 0))


def _encode(live: Array, run: int, columns: int) -> tuple[Array, Array]:
    """The two words that each position would have as an entry."""
    xp = array_module(live)
    batch, row, index = (axis.astype(np.int32) for axis in np.indices(live.shape, sparse=True))
    column = index * run

    def ends(positions: np.ndarray, axis: int) -> tuple[Array, Array]:
        first = xp.where(live, positions, _INDEX_MASK).min(axis, keepdims=True)
        return first == positions, xp.where(live, positions, -1).max(axis, keepdims=True) == positions

    flags = (*ends(column, 2), *ends(row, 1))
    details = _closing_columns(flags[-1], run, columns) | (batch << _Flag.BATCH.value)
    for flag, is_set in zip(_Flag, flags, strict=False):
        details |= is_set.astype(np.int32) << flag.value
    return xp.broadcast_to(row << _INDEX_BITS | column, live.shape), details


def _closing_columns(closes: Array, run: int, columns: int) -> Array:
    """At each position, the next column to close; after the last one, that one."""
    xp = array_module(closes)
    runs = tile_count(columns, run)
    flat = closes.reshape(len(closes), -1)
    position = np.arange(flat.shape[1], dtype=np.int32)
    marked = xp.where(flat, position, flat.shape[1])
    upcoming: Array
    if xp is np:
        upcoming = np.minimum.accumulate(marked[:, ::-1], axis=1)[:, ::-1]
    else:
        upcoming = lax.cummin(marked, axis=1, reverse=True)
    last = xp.where(flat, position, 0).max(1, keepdims=True)
    after_last = xp.minimum((last % runs + 1) * run, columns) - 1
    chosen = xp.where(upcoming < flat.shape[1], upcoming % runs * run, after_last)
    return chosen.reshape(closes.shape).astype(np.int32)


def _compact(live: Array, words: tuple[Array, Array], capacity: int) -> tuple[Array, int | jax.Array]:
    if isinstance(live, np.ndarray):
        return np.stack([word[live] for word in words], axis=1).ravel(), int(live.sum())
    _, *ordered = lax.sort([jnp.ravel(x).astype(np.int32) for x in (~live, *words)], is_stable=True)
    return jnp.stack(ordered, axis=1)[:capacity].ravel(), live.sum(dtype=np.int32)
