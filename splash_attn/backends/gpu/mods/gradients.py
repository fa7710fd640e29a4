"""Sums the logits' cotangents into the gradients of a function's terms.

Each warp first sums its own 16 rows, by shuffles, and then adds atomically to global memory.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from splash_attn.backends.gpu.fragments import ROWS, STRIP, WARP_ROWS
from splash_attn.backends.gpu.mods import exact_sums, pair_tiles
from splash_attn.backends.gpu.mods.features import Form
from splash_attn.backends.gpu.mods.runs import Run
from splash_attn.backends.gpu.mods.terms import Grid, Place, index_of
from splash_attn.backends.gpu.mods.threads import Offset, Seat, Threads
from splash_attn.backends.gpu.smem import Ref
from splash_attn.core.backend import Kernel
from splash_attn.core.chips import GPUS
from splash_attn.support.rounding import tile_count

type _Sums = tuple[jax.Array, list[jax.Array]]
"""Each thread's place in a window, and what it adds there and at every 32 places on."""


class Gradient(NamedTuple):
    """How one term's gradient is held while a kernel sums it."""

    grid: Grid
    form: Form
    dtype: str
    own_shape: tuple[int, ...]
    """The term's batch and head axes."""
    call_shape: tuple[int, ...]

    @property
    def is_stored(self) -> bool:
        """Whether each value is written once, in its final form."""
        return self.form == Form.PAIR and self.own_shape == self.call_shape

    @property
    def is_exact(self) -> bool:
        """Whether several warps add to each value of a vector, in a kernel whose results must repeat."""
        plan = self.grid.plan
        is_shared = self.form in (Form.COLUMN, Form.DIAGONAL) or (self.form != Form.PAIR and plan.splits > 1)
        return is_shared and (plan.kernel == Kernel.DQ or plan.adds_in_turn) and not plan.interpret

    @property
    def run(self) -> Run:
        batch, heads = self.call_shape
        return Run.of(self.grid.plan, batch, heads, tile_count(self.grid.q_len, self.grid.plan.block_q))

    @property
    def has_copies(self) -> bool:
        """Whether each axis that the term broadcasts along has an entry for each `Run`."""
        return self.form == Form.PAIR and self.grid.plan.kernel == Kernel.DQ

    def zeros(self) -> jax.Array:
        """The first axis has one entry, but for the interpreter, whose additions are not atomic."""
        warpgroups = self.grid.plan.warpgroups if self.grid.plan.interpret else 1
        if self.form == Form.PAIR:
            dtype = self.dtype if self.is_stored else jnp.float32
            axes = zip(self.own_shape, self.call_shape, self.run, strict=True)
            leading = (call // run if own == 1 and self.has_copies else own for own, call, run in axes)
            return jnp.zeros((warpgroups, *leading, *self.grid.padded), dtype)
        *_, length = self.grid.extent(self.form)
        if self.is_exact:
            return jnp.zeros(
                (warpgroups, *self.own_shape, exact_sums.BINS, exact_sums.WORDS * length), jnp.int32
            )
        return jnp.zeros((warpgroups, *self.call_shape, length), jnp.float32)

    def add(self, ref: Ref, tile: jax.Array, place: Place, left: Any, gain: float) -> None:
        """`tile` is `gain` times too large."""
        threads, (_, width) = self.grid.threads, tile.shape
        ref = ref.at[lax.axis_index("warpgroup") if threads.interpret else 0]
        indices: tuple[Any, ...] = index_of(ref, place)
        if self.has_copies:
            axes = zip(
                self.own_shape,
                indices,
                self.run.copy_of(place.batch, place.head, self.grid.plan),
                strict=True,
            )
            indices = tuple(copy if own == 1 else index for own, index, copy in axes)
        ref = ref.at[indices]
        if self.form == Form.PAIR:
            window = ref.at[pl.ds(place.first, ROWS), pl.ds(left, width)]
            if self.is_stored:
                pair_tiles.store(window, (tile * (1 / gain)).astype(ref.dtype))
            elif threads.interpret:
                window[...] += tile
            else:
                pair_tiles.add(
                    window, tile, threads.seat(), ref.shape[1], GPUS[self.grid.plan.chip].capability >= (9, 0)
                )
            return
        reduce = {Form.COLUMN: _column_sums, Form.DIAGONAL: _diagonal_sums}.get(self.form, _row_sums)
        index, sums = reduce(threads, threads.seat(), threads.split(tile))
        (exact_sums.add if self.is_exact else threads.add)(
            ref, index + self.grid.start(self.form, place, left), sums
        )

    def finish(self, sums: jax.Array, gain: float) -> jax.Array:
        """In the term's shape, but perhaps not yet summed over the batch and the heads."""
        sums = functools.reduce(operator.add, sums)
        if self.form == Form.PAIR:
            rows, columns = self.grid.lengths
            pairs = sums[..., :rows, :columns] if self.is_stored else sums[..., :rows, :columns] / gain
            return pairs.swapaxes(2, 3) if self.grid.plan.holds_keys else pairs
        before, length, _ = self.grid.extent(self.form)
        vector = (exact_sums.totals(sums) if self.is_exact else sums)[..., before : before + length] / gain
        return vector.sum(-1) if self.form == Form.SCALAR else self.grid.oriented(self.form, vector)


def _row_sums(threads: Threads, seat: Seat, values: dict[Offset, jax.Array]) -> _Sums:
    """Half of the lanes add 0, which leaves each row's order of addition fixed."""
    sums = _summed_by(lambda down, across: down, values)
    for bit in (1, 2):
        sums = _halved(threads, sums, seat.pair & bit, seat.lane ^ bit)
    return seat.tile_row + (seat.pair & 1) * STRIP, sums


def _column_sums(threads: Threads, seat: Seat, values: dict[Offset, jax.Array]) -> _Sums:
    sums = _summed_by(lambda down, across: across, values)
    for bit in (1, 2, 4):
        sums = _halved(threads, sums, seat.row & bit, seat._replace(row=seat.row ^ bit).lane)
    return (seat.row >> 1) * STRIP + seat.column + (seat.row & 1), sums


def _diagonal_sums(threads: Threads, seat: Seat, values: dict[Offset, jax.Array]) -> _Sums:
    sums = _summed_by(lambda down, across: across - down, values)
    # An odd column shares its diagonal with the even one in the row above: for row 0, row 7 a strip on.
    below = seat._replace(row=(seat.row + 1) & 7).lane
    odd = _delayed([threads.shuffle(value, below) for value in sums[1::2]], seat.row == 7)
    sums = [*map(operator.add, sums[0::2], odd), odd[-1]]
    # Four lanes now hold each eighth diagonal. Line their strips up, and add them.
    lag = (seat.row - seat.column) & 7
    sums = _delayed(sums, seat.row < seat.column)
    for bit in (1, 2):
        pair = seat.pair ^ bit
        sums = _halved(threads, sums, seat.pair & bit, Seat(seat.warp, (lag + 2 * pair) & 7, pair).lane)
    return ROWS - STRIP - seat.warp * WARP_ROWS + seat.pair * STRIP - lag, sums


def _summed_by(key: Callable[[int, int], int], values: dict[Offset, jax.Array]) -> list[jax.Array]:
    groups = defaultdict(list)
    for offset, value in values.items():
        groups[key(*offset)].append(value)
    return [functools.reduce(operator.add, groups[number]) for number in sorted(groups)]


def _halved(
    threads: Threads, sums: Sequence[jax.Array], bit: jax.Array, partner: jax.Array
) -> list[jax.Array]:
    """Two lanes add up their lists. The one whose `bit` is set gets the odd entries, the other the even."""
    is_odd = bit != 0
    return [
        jnp.where(is_odd, odd, even) + threads.shuffle(jnp.where(is_odd, even, odd), partner)
        for even, odd in itertools.zip_longest(sums[0::2], sums[1::2], fillvalue=0.0)
    ]


def _delayed(values: Sequence[jax.Array], lanes: jax.Array) -> list[jax.Array]:
    """One longer, with a 0 at the start in these lanes, and at the end in the others."""
    padded: list[Any] = [0.0, *values, 0.0]
    return [jnp.where(lanes, last, this) for last, this in itertools.pairwise(padded)]
