"""Packs the live blocks into a table in SMEM, so that an empty block costs no grid step."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from splash_attn.masks.tiles import TileIndices, split_into_tiles
from splash_attn.support.axes import Array, array_module
from splash_attn.support.rounding import tile_count

MAX_ENTRIES = 1 << 16
"""Two words each: half of every chip's SMEM."""

_WORD_BITS = 31
_LEAST_COLUMN_BITS = 15
_FLAGS = 4


class Halving(enum.Enum):
    """How a table may be cut in two, so that each core of a megacore walks a half."""

    NONE = enum.auto()
    BY_BATCH = enum.auto()
    BY_BATCH_OR_ROW = enum.auto()
    """For a kernel whose rows share no result."""


class Entry(NamedTuple):
    """One grid step. A row's steps are consecutive; a column's are not."""

    number: jax.Array
    offset: jax.Array
    """Within the entry's run."""
    batch: jax.Array
    row: jax.Array
    column: jax.Array
    in_range: jax.Array | bool
    """False where a run overhangs the last column, and past the end of the shorter half."""
    opens_row: jax.Array
    closes_row: jax.Array
    opens_column: jax.Array
    closes_column: jax.Array
    closing_column: jax.Array
    """The next column to close. An output block indexed by it is written back once, when complete."""


@dataclasses.dataclass(frozen=True)
class StepTable:
    """An entry's first word holds its row and column, and its second the batch row, four flags and the
    closing column. A halved table ends with three more words: where its halves begin and end."""

    words: Array
    count: int | jax.Array
    """Entries in use, in the longer half."""
    columns: int
    run: int
    """Consecutive columns under one entry: 1 unless the table would overflow SMEM."""
    lists_batch: bool
    """Whether each batch row has entries of its own."""
    is_halved: bool

    @classmethod
    def build(
        cls,
        shape: tuple[int, int],
        possible: TileIndices,
        live: jax.Array | None,
        *,
        visit_every_column: bool,
        halving: Halving,
        batch: int,
    ) -> StepTable:
        """The host knows that only the `possible` blocks can be live. A traced mask also says which are, in
        `live`: bool `[batch or 1, *shape]`.

        Every row gets a step even when it is empty, since its output must still be written.
        """
        rows, columns = shape
        bits = _column_bits(columns)
        if rows >= min(1 << _WORD_BITS - bits, 1 << _LEAST_COLUMN_BITS) or bits + _FLAGS > _WORD_BITS:
            raise ValueError(
                f"block_sizes cuts this sequence into {rows} x {columns} blocks, which is more than a TPU "
                "kernel can list; use larger blocks."
            )
        run, listed, capacity = _fit(shape, possible, visit_every_column)
        flags: Array = np.ones((1, len(listed.rows)), bool)
        if live is not None:
            if run > 1 or len(live) > min(1 << _WORD_BITS - _FLAGS - bits, MAX_ENTRIES // capacity):
                live = live.any(0, keepdims=True)
            flags = split_into_tiles(live, run).any(-1)[:, listed.rows, listed.columns // run]
            for groups in listed[::-1] if visit_every_column else listed[:1]:
                flags |= _is_first_of_none(flags, groups)
        lists_batch, half = len(flags) > 1, None
        if halving == Halving.BY_BATCH_OR_ROW and rows > 1 and (lists_batch or batch == 1):
            half = listed.rows[None] % 2  # Alternating evens out a causal mask's rows.
        elif halving != Halving.NONE and lists_batch:
            half = np.arange(len(flags), dtype=np.int32)[:, None] % 2
        words, count = _compact(flags, _encode(flags, listed, run, columns), half, len(flags) * capacity)
        return cls(words, count, columns, run, lists_batch, is_halved=half is not None)

    def places(self) -> TileIndices:
        """`[entries, run]`, of a table that the host knows."""
        first_words, bits = self.words[: -3 if self.is_halved else None : 2, None], _column_bits(self.columns)
        columns = np.minimum(
            first_words % (1 << bits) + np.arange(self.run, dtype=np.int32), self.columns - 1
        )
        return TileIndices(np.broadcast_to(first_words >> bits, columns.shape), columns)

    def read(self, words: Any, half: jax.Array, step: jax.Array, offset: jax.Array) -> Entry:
        """Decodes step `offset` of entry `step`, from the table's ref."""
        in_range: jax.Array | bool = True
        if self.is_halved:
            # The shorter half stays on its last step's blocks, so nothing more is copied in or out.
            first, end = (words[len(self.words) - back + half] for back in (3, 2))
            in_range = first + step < end
            step, offset = jnp.minimum(first + step, end - 1), jnp.where(in_range, offset, self.run - 1)
        bits = _column_bits(self.columns)
        place, details, column_mask = words[2 * step], words[2 * step + 1], (1 << bits) - 1
        opens_row, closes_row, opens_column, closes_column = (
            details & (1 << bits + flag) != 0 for flag in range(_FLAGS)
        )
        column, closing_column = place & column_mask, details & column_mask
        if self.run > 1:
            in_columns = column + offset < self.columns
            in_range = in_range & in_columns if self.is_halved else in_columns
            column = jnp.minimum(column + offset, self.columns - 1)
            closing_column = jnp.where(closes_column, column, closing_column)
            opens_row &= offset == 0
            closes_row &= column == jnp.minimum((place & column_mask) + self.run, self.columns) - 1
        return Entry(
            number=step,
            offset=offset,
            batch=details >> bits + _FLAGS,
            row=place >> bits,
            column=column,
            in_range=in_range,
            opens_row=opens_row,
            closes_row=closes_row,
            opens_column=opens_column,
            closes_column=closes_column,
            closing_column=closing_column,
        )


def _column_bits(columns: int) -> int:
    return max(_LEAST_COLUMN_BITS, columns.bit_length())


def _fit(
    shape: tuple[int, int], possible: TileIndices, visit_every_column: bool
) -> tuple[int, TileIndices, int]:
    """The shortest run with which the table fits, the first block of each entry, and the room to leave."""
    rows, columns = shape
    row, index, run = possible.rows.astype(np.int64), possible.columns, 1
    while True:
        runs = tile_count(columns, run)
        numbers = np.sort(row * runs + index, kind="stable")
        numbers = numbers[np.diff(numbers, prepend=-1) > 0]
        row, index = np.divmod(numbers, runs)
        capacity = min(len(numbers) + rows + visit_every_column * runs, rows * runs)
        if capacity <= MAX_ENTRIES:
            break
        run, index = 2 * run, index // 2
    if visit_every_column:
        numbers = np.union1d(numbers, np.setdiff1d(np.arange(runs), index))
    row, index = np.divmod(np.union1d(numbers, np.setdiff1d(np.arange(rows), numbers // runs) * runs), runs)
    return run, TileIndices(row.astype(np.int32), (index * run).astype(np.int32)), capacity


def _least_in_group(values: Array, groups: np.ndarray) -> Array:
    """For each of `[batch, entries]`, the least value among the entries of its row, or of its column."""
    least = np.full((len(values), groups.max() + 1), np.iinfo(np.int32).max, np.int32)
    if not isinstance(values, np.ndarray):
        return jnp.asarray(least).at[:, groups].min(values)[:, groups]
    np.minimum.at(least[0], groups, values[0])
    return least[:, groups]


def _is_first_of_none(live: Array, groups: np.ndarray) -> Array:
    """The first entry of each group that has no live one."""
    position = np.arange(len(groups), dtype=np.int32)
    return _least_in_group(array_module(live).where(live, -1, position), groups) == position


def _encode(live: Array, listed: TileIndices, run: int, columns: int) -> tuple[Array, Array]:
    """The two words that each listed block would have as an entry."""
    xp, bits = array_module(live), _column_bits(columns)
    position = np.arange(live.shape[1], dtype=np.int32)
    flags = [
        _least_in_group(xp.where(live, order, live.shape[1]), groups) == order
        for groups in listed
        for order in (position, -position)
    ]
    batch = np.arange(len(live), dtype=np.int32)[:, None]
    details = _closing_columns(flags[-1], listed.columns, run, columns) | (batch << bits + _FLAGS)
    for flag, is_set in enumerate(flags):
        details |= is_set.astype(np.int32) << bits + flag
    return xp.broadcast_to(listed.rows << bits | listed.columns, live.shape), details


def _closing_columns(closes: Array, column: Array, run: int, columns: int) -> Array:
    """At each entry, the next column to close; after the last one, that one."""
    xp, count = array_module(closes), closes.shape[1]
    position, column = np.arange(count, dtype=np.int32), xp.asarray(column)
    marked = xp.where(closes, position, count)
    upcoming: Array
    if xp is np:
        upcoming = np.minimum.accumulate(marked[:, ::-1], axis=1)[:, ::-1]
    else:
        upcoming = lax.cummin(marked, axis=1, reverse=True)
    last = xp.where(closes, position, 0).max(1, keepdims=True)
    after_last = xp.minimum(column[last] + run, columns) - 1
    return xp.where(upcoming < count, column[xp.minimum(upcoming, last)], after_last).astype(np.int32)


def _compact(
    live: Array, words: tuple[Array, Array], half: np.ndarray | None, capacity: int
) -> tuple[Array, int | jax.Array]:
    """Puts the first half's live entries first, then the second's."""
    xp = array_module(live)
    rank = xp.where(live, 0 if half is None else half, 2).astype(np.int32).ravel()
    split, total = ((rank <= most).sum(dtype=np.int32) for most in (0, 1))
    table: Array
    if xp is np:
        table = np.stack(words, axis=-1).reshape(-1, 2)[np.argsort(rank, kind="stable")].ravel()
    else:
        _, *ordered = lax.sort([rank, *(jnp.ravel(word) for word in words)], is_stable=True)
        table = jnp.pad(jnp.stack(ordered, axis=1).ravel(), (0, 2 * (capacity - len(rank))))
    if half is not None:
        table = xp.concatenate([table, xp.asarray([0, split, total], np.int32)])
    count = xp.maximum(split, total - split)
    return table, int(count) if xp is np else count
