"""Has the forward kernel read a cache where it lies, in place of keys and values that are laid out for it.

A step's keys are several pieces, each a page or a part of one. Every piece is an operand of its own, whose
block spec looks it up in a table in SMEM. Pallas then copies the next step's pieces during this one.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from splash_attn.backends.tpu.grid import Grid, Step
from splash_attn.backends.tpu.layouts import unpacked
from splash_attn.backends.tpu.tiling import LANES, SUBLANES, Tiling
from splash_attn.core.backend import Inputs, Paged
from splash_attn.core.block_sizes import BlockSizes, QKVLayout
from splash_attn.support.rounding import round_up, tile_count

LARGEST_PIECE = 256
"""In keys. A row reads less than this past its length."""
ROW_HEADER = 2
"""In the table, a row's pieces follow its first key and the end of its last."""
_WIDEST_SLOT = 8 << 10  # In bytes. Pieces that hold every head of a wider one would crowd a v4's VMEM.


class Order(enum.StrEnum):
    """A pool's axes: its pages, the slots of a page, the heads and the head dim."""

    SLOT_MAJOR = "pshd"
    HEADS_FIRST = "hpsd"
    HEAD_DIM_MINOR = "phsd"
    SEQ_MINOR = "phds"


@dataclasses.dataclass(frozen=True)
class Pool:
    """The keys or the values. A dense cache has one page for each batch row."""

    array: jax.Array
    order: Order
    dim: int
    interleaved: tuple[int, int] = (0, 1)

    @classmethod
    def of(cls, stored: jax.Array | Paged, layout: QKVLayout) -> Pool:
        """A dense cache is read in the user's own order of axes if a head can be loaded quickly from that."""
        if not isinstance(stored, Paged):
            if layout == QKVLayout.SEQ_MINOR:
                return cls(stored.swapaxes(2, 3), Order.SEQ_MINOR, stored.shape[3])
            by_slot = cls(stored.swapaxes(1, 2), Order.SLOT_MAJOR, stored.shape[3])
            is_quick = by_slot.is_strided and by_slot.bytes_per_key(1) <= _WIDEST_SLOT
            return by_slot if is_quick else cls(stored, Order.HEAD_DIM_MINOR, stored.shape[3])
        if not stored.heads_first and stored.pool.shape[2] == 1:
            return cls(stored.pool.squeeze(2)[None], Order.HEADS_FIRST, stored.shape[3])
        order = Order.HEADS_FIRST if stored.heads_first else Order.SLOT_MAJOR
        return cls(stored.pool, order, stored.shape[3], stored.interleaved)

    def size(self, axis: str) -> int:
        return self.array.shape[self.order.index(axis)]

    @property
    def is_strided(self) -> bool:
        """Whether a page is unpadded rows of one vreg's width, so that one strided load gathers a head."""
        rows, odd = divmod(self.size("h") * self.array.dtype.itemsize, 4)
        fills_tiles = self.size("h") > 1 and not odd and (rows in (1, 2, 4) or rows % SUBLANES == 0)
        return self.order == Order.SLOT_MAJOR and self.size("d") == LANES and fills_tiles

    def bytes_per_key(self, kv_heads: int) -> int:
        """In VMEM, for a step with this many heads. Where the heads lie together, it copies them all."""
        rows = SUBLANES * (4 if self.array.dtype.itemsize == 1 else 2)
        if self.order == Order.SLOT_MAJOR:
            kv_heads = self.size("h") if self.is_strided else round_up(self.size("h"), rows)
        width = round_up(self.size("d"), rows if self.order == Order.SEQ_MINOR else LANES)
        return kv_heads * width * self.array.dtype.itemsize

    def specs(self, grid: Grid, piece: int) -> list[pl.BlockSpec]:
        tiling, parts = grid.tiling, np.int32(tile_count(self.size("s"), piece))
        count, has_every_head = tiling.block_kv // piece, self.order == Order.SLOT_MAJOR
        sizes = {"p": None, "s": piece, "h": self.size("h") if has_every_head else tiling.kv_heads}

        def index(number: int, step: Step) -> tuple[Any, ...]:
            entry = step.word_of_row(ROW_HEADER + step.kv_block * count + number)
            page, part = (entry, 0) if parts == 1 else (lax.div(entry, parts), lax.rem(entry, parts))
            place = {"p": page, "s": part, "h": 0 if has_every_head else step.kv_heads}
            return tuple(place.get(axis, 0) for axis in self.order)

        shape = tuple(sizes.get(axis, self.size("d")) for axis in self.order)
        return [grid.spec(shape, functools.partial(index, number)) for number in range(count)]

    def load(self, pieces: Sequence[Any], head: int) -> jax.Array:
        """`[keys, dim]`, or `[dim, keys]` if that is how it lies. `head` is counted within the pieces.

        Eight bits may come back wider.
        """
        if self.order == Order.SEQ_MINOR:
            return jnp.concatenate([ref[head] for ref in pieces], axis=1)
        head = self.interleaved[0] + head * self.interleaved[1]
        heads, dtype = self.size("h"), self.array.dtype
        if self.order != Order.SLOT_MAJOR:
            is_aligned = pieces[0].shape[1] % (4 * SUBLANES) == 0
            rows = jnp.concatenate([ref[head] if is_aligned else unpacked(ref[head]) for ref in pieces])
        elif not self.is_strided and dtype.itemsize == 1:
            wide = jnp.concatenate([ref[...].astype(jnp.float32)[:, head : head + 1, :] for ref in pieces])
            rows = wide.reshape(len(wide), -1).astype(jnp.bfloat16)
        elif not self.is_strided:  # Mosaic regroups only 32-bit rows, and does it one row at a time.
            wide = jnp.concatenate([ref[:, head : head + 1, :].astype(jnp.float32) for ref in pieces])
            rows = wide.reshape(len(wide), -1).astype(dtype)
        elif dtype == jnp.float32:
            rows = jnp.concatenate([_rows_of(ref)[head::heads, :] for ref in pieces])
        else:  # A strided load takes 32-bit words, each of which holds two or four neighbouring heads.
            per_word = 4 // dtype.itemsize
            words = jnp.concatenate(
                [
                    _rows_of(ref).bitcast(jnp.uint32)[head // per_word :: heads // per_word, :]
                    for ref in pieces
                ]
            )
            rows = _part_of_words(words, head % per_word, dtype)
        return rows[:, : self.dim]


@dataclasses.dataclass(frozen=True)
class Cache:
    inputs: Inputs
    keys: Pool
    values: Pool

    @classmethod
    def of(cls, inputs: Inputs, sizes: BlockSizes) -> Cache:
        return cls(inputs, Pool.of(inputs.k, sizes.k_layout), Pool.of(inputs.v, sizes.v_layout))

    @property
    def pools(self) -> list[Pool]:
        """Those that are copied. Latent and interleaved values come with their keys."""
        v = self.inputs.v
        is_shared = isinstance(v, Paged) and (v.latent_dim or v.interleaved[1] > 1)
        return [self.keys] if is_shared else [self.keys, self.values]

    def piece(self, tiling: Tiling) -> int:
        return min(self.keys.size("s"), LARGEST_PIECE, tiling.block_kv)

    def operands(self, grid: Grid) -> tuple[list[list[jax.Array]], list[list[pl.BlockSpec]]]:
        """The pieces of each of `pools`, and their specs."""
        specs = [pool.specs(grid, self.piece(grid.tiling)) for pool in self.pools]
        return [[pool.array] * len(own) for pool, own in zip(self.pools, specs, strict=True)], specs

    def table(self, tiling: Tiling) -> jax.Array:
        """int32 `[batch, words]`: each row's `ROW_HEADER`, and then the numbers of its pieces in the pool.

        Pallas skips a copy when a buffer's next block is the one that it holds. So a piece past the row's end
        repeats the entry of the step before, and one ahead of the window repeats that of the step after.
        """
        stored, (batch, _, kv_len, _), piece = self.inputs.k, self.inputs.k.shape, self.piece(tiling)
        is_paged, lengths = isinstance(stored, Paged), self.inputs.pattern.lengths
        start = stored.start if is_paged and stored.start is not None else 0
        stop = kv_len if lengths is None or lengths.kv is None else jnp.minimum(lengths.kv, kv_len)
        pages = stored.table[:, 0] if is_paged else jnp.arange(batch, dtype=jnp.int32)[:, None]
        parts, per_step = tile_count(self.keys.size("s"), piece), tiling.block_kv // piece
        pages_in_pool = jnp.clip(pages, 0, self.keys.size("p") - 1)
        pieces = pages_in_pool[..., None] * parts + np.arange(parts, dtype=np.int32)
        pieces = jnp.pad(pieces.reshape(batch, -1), [(0, 0), (0, -pages.shape[1] * parts % per_step)])
        firsts = np.arange(pieces.shape[1], dtype=np.int32) * piece
        is_early, is_late = firsts + piece <= start, firsts >= stop
        needed = jnp.pad(jnp.where(is_early | is_late, 0, pieces), [(0, 0), (per_step, per_step)])
        pieces = jnp.where(
            is_late, needed[:, : len(firsts)], jnp.where(is_early, needed[:, 2 * per_step :], pieces)
        )
        return jnp.concatenate(
            [*(jnp.broadcast_to(jnp.int32(x), (batch, 1)) for x in (start, stop)), pieces], 1
        )


@dataclasses.dataclass(frozen=True)
class CachedTile:
    """A step's keys and values, which are one tile. Heads and keys are counted within the step."""

    cache: Cache
    tiling: Tiling
    step: Step
    refs: Sequence[Sequence[Any]]
    is_partial: bool

    def keys(self, head: int, part: range) -> jax.Array:
        """`[keys, dim]`. A score of NaN needs no care, since the mask replaces it."""
        loaded = self._load(self.cache.keys, self.refs[0], head, part)
        return unpacked(loaded).T if self.cache.keys.order == Order.SEQ_MINOR else loaded

    def values(self, head: int, part: range, scale: jax.Array | None) -> jax.Array:
        """`[dim, keys]`, times a `scale` of `[1, keys]`."""
        keys_axis = int(self.cache.values.order == Order.SEQ_MINOR)
        loaded = unpacked(self._load(self.cache.values, self.refs[-1], head, part))
        values = self._blanked(loaded, part, keys_axis)
        values = values if keys_axis else values.T
        return values if scale is None else values.astype(jnp.float32) * self._blanked(scale, part, 1)

    def _blanked(self, values: jax.Array, part: range, keys_axis: int) -> jax.Array:
        """With 0 for the keys that may be NaN, which a weight of 0 does not cancel."""
        if not self.is_partial:
            return values
        first = self.step.kv_block * self.tiling.block_kv + part.start
        start, stop = (self.step.word_of_row(number) - first for number in range(ROW_HEADER))
        key = lax.broadcasted_iota(np.int32, values.shape, keys_axis)
        return jnp.where((key >= start) & (key < stop), values.astype(jnp.float32), 0).astype(values.dtype)

    def _load(self, pool: Pool, refs: Sequence[Any], head: int, part: range) -> jax.Array:
        piece = self.cache.piece(self.tiling)
        held, kv_heads = self.tiling.kv_heads, self.tiling.problem.kv_heads
        load = functools.partial(pool.load, refs[part.start // piece : part.stop // piece])
        if pool.order != Order.SLOT_MAJOR or held == kv_heads:
            return load(head)
        # Mosaic must know which of the heads in a row of VMEM it is to load.
        return lax.switch(
            self.step.kv_heads, [functools.partial(load, n) for n in range(head, kv_heads, held)]
        )


def _part_of_words(words: jax.Array, part: int, dtype: Any) -> jax.Array:
    """Parts are counted from the low bits."""
    if dtype.itemsize == 1:
        return pltpu.bitcast((words >> 8 * part).astype(jnp.uint8), dtype)
    return pltpu.bitcast(words & jnp.uint32(0xFFFF0000) if part else words << 16, jnp.float32).astype(dtype)


def _rows_of(piece: Any) -> Any:
    return piece.reshape(piece.shape[0] * piece.shape[1], LANES)
