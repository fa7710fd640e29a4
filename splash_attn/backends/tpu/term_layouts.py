"""How each kind of term lies in HBM and VMEM, how a kernel reads it, and how its gradient is summed.

Mosaic has next to no gathers, so every read is an aligned slice, then a broadcast, transposition or roll.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from splash_attn.backends.tpu.layouts import down_the_keys, pad_to
from splash_attn.backends.tpu.tiling import LANES, SUBLANES, Tiling
from splash_attn.pair_functions.terms import TermKind, TermType


class Region(NamedTuple):
    """Some queries and keys, counted within a grid step's blocks. Both are whole multiples of the lanes."""

    q_block: jax.Array
    kv_block: jax.Array
    queries: pl.Slice
    keys: pl.Slice

    @property
    def shape(self) -> tuple[Any, Any]:
        return self.keys.size, self.queries.size


@dataclasses.dataclass(frozen=True)
class TermLayout(abc.ABC):
    """The operand is `[batch or 1, heads or 1, ...]`, and a step holds `[heads, *block_shape]` of it.

    Its gradient is summed in `sum_blocks` float32 blocks for each head, each of `sum_shape`.
    """

    tiling: Tiling
    type: TermType

    @staticmethod
    def of(tiling: Tiling, term: TermType) -> TermLayout:
        return _LAYOUTS[term.kind](tiling, term)

    @property
    def heads(self) -> int:
        """In a grid step."""
        return self.tiling.heads if self.type.varies_by_head else 1

    @property
    def dtype(self) -> np.dtype:
        """A TPU cannot load float16."""
        return jnp.dtype("float32" if self.type.dtype == "float16" else self.type.dtype)

    @property
    @abc.abstractmethod
    def block_shape(self) -> tuple[int, int]: ...

    @abc.abstractmethod
    def block_index(self, q_block: jax.Array, kv_block: jax.Array) -> tuple[Any, Any]: ...

    @abc.abstractmethod
    def stored(self, values: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def read(self, ref: Any, head: int, region: Region) -> jax.Array:
        """32-bit `[keys, queries]`."""

    @property
    def sum_shape(self) -> tuple[int, int]:
        """One partial sum a sublane, which XLA adds up."""
        return SUBLANES, self.block_shape[1]

    @property
    @abc.abstractmethod
    def sum_blocks(self) -> int: ...

    def sum_index(self, q_block: jax.Array, kv_block: jax.Array) -> jax.Array:
        return self.block_index(q_block, kv_block)[1]

    @abc.abstractmethod
    def add(self, ref: Any, head: int, region: Region, gradient: jax.Array) -> None:
        """The transpose of `read`, into a block of sums."""

    @abc.abstractmethod
    def gathered(self, sums: jax.Array) -> jax.Array:
        """The term's gradient, from `[batch, heads, sum_blocks, *sum_shape]`."""


class _ByQuery(TermLayout):
    @property
    def block_shape(self) -> tuple[int, int]:
        return 1, self.tiling.block_q

    def block_index(self, q_block: jax.Array, kv_block: jax.Array) -> tuple[Any, Any]:
        return 0, q_block

    def stored(self, values: jax.Array) -> jax.Array:
        return pad_to(values, self.tiling.padded_q_len, axis=2)[:, :, None]

    def read(self, ref: Any, head: int, region: Region) -> jax.Array:
        return jnp.broadcast_to(ref[head, :, region.queries], region.shape)

    @property
    def sum_blocks(self) -> int:
        return self.tiling.q_blocks

    def add(self, ref: Any, head: int, region: Region, gradient: jax.Array) -> None:
        ref[head, :, region.queries] += _sum_to_sublanes(gradient)

    def gathered(self, sums: jax.Array) -> jax.Array:
        return lax.collapse(sums.sum(3), 2)[..., : self.tiling.problem.q_len]


class _Scalar(_ByQuery):
    """Repeated for each query, which keeps float arithmetic off the scalar core."""

    def stored(self, values: jax.Array) -> jax.Array:
        return jnp.broadcast_to(values[..., None, None], (*values.shape, 1, self.tiling.padded_q_len))

    def gathered(self, sums: jax.Array) -> jax.Array:
        return super().gathered(sums).sum(2)


class _ByKey(TermLayout):
    @property
    def block_shape(self) -> tuple[int, int]:
        return 1, self.tiling.block_kv

    def block_index(self, q_block: jax.Array, kv_block: jax.Array) -> tuple[Any, Any]:
        return 0, kv_block

    def stored(self, values: jax.Array) -> jax.Array:
        return pad_to(values, self.tiling.padded_kv_len, axis=2)[:, :, None]

    def read(self, ref: Any, head: int, region: Region) -> jax.Array:
        return down_the_keys(ref[head, :, region.keys], region.shape[1])

    @property
    def sum_blocks(self) -> int:
        return self.tiling.kv_blocks

    def add(self, ref: Any, head: int, region: Region, gradient: jax.Array) -> None:
        ref[head, :, region.keys] += _sum_to_sublanes(functools.reduce(jnp.add, _cut(gradient, LANES, 1)).T)

    def gathered(self, sums: jax.Array) -> jax.Array:
        return lax.collapse(sums.sum(3), 2)[..., : self.tiling.problem.kv_len]


class _ByDistance(TermLayout):
    """The table runs along the lanes by `query - key`, and each sublane lags the one above by a lane.

    So a slice holds a tile's first eight keys, and rolling it by eight lanes gives the next eight. A step's
    distances span `block_q + block_kv`. The table is stored in overlapping windows of twice that, one of
    which holds them all.
    """

    @property
    def _span(self) -> int:
        return self.tiling.block_q + self.tiling.block_kv

    def _first_lane(self, q_block: Any, kv_block: Any) -> Any:
        return q_block * self.tiling.block_q + (self.tiling.kv_blocks - 1 - kv_block) * self.tiling.block_kv

    def _lanes(self, region: Region) -> pl.Slice:
        keys, queries = region.shape
        first = lax.rem(self._first_lane(region.q_block, region.kv_block), np.int32(self._span))
        first += region.queries.start + (self.tiling.block_kv - keys - region.keys.start)
        return pl.ds(pl.multiple_of(first, LANES), keys + queries)

    @property
    def block_shape(self) -> tuple[int, int]:
        return SUBLANES, 2 * self._span

    def block_index(self, q_block: jax.Array, kv_block: jax.Array) -> tuple[Any, Any]:
        return 0, lax.div(self._first_lane(q_block, kv_block), np.int32(self._span))

    def stored(self, values: jax.Array) -> jax.Array:
        tiling, length = self.tiling, (self.sum_blocks + 1) * self._span
        before = tiling.kv_blocks * tiling.block_kv - tiling.problem.kv_len + 1
        padded = jnp.pad(values[..., ::-1], [(0, 0), (0, 0), (before + SUBLANES, 0)])
        padded = pad_to(padded, length + SUBLANES, axis=2)
        lagging = jnp.stack([padded[..., SUBLANES - lag :][..., :length] for lag in range(SUBLANES)], axis=2)
        spans = lagging.reshape(*lagging.shape[:3], -1, self._span)
        return lax.collapse(jnp.concatenate([spans[..., :-1, :], spans[..., 1:, :]], axis=-1), 3)

    def read(self, ref: Any, head: int, region: Region) -> jax.Array:
        keys, queries = region.shape
        top = ref[head, :, self._lanes(region)]
        strip = jnp.concatenate([top, *(pltpu.roll(top, lag, 1) for lag in range(SUBLANES, LANES, SUBLANES))])
        return jnp.concatenate([strip[:, left : left + queries] for left in range(keys, 0, -LANES)])

    @property
    def sum_blocks(self) -> int:
        return self._first_lane(self.tiling.q_blocks - 1, 0) // self._span + 1

    def add(self, ref: Any, head: int, region: Region, gradient: jax.Array) -> None:
        width = sum(region.shape)
        diagonals: list[list[jax.Array]] = [[] for _ in range(width // LANES)]
        for first, slab in enumerate(reversed(_cut(gradient, LANES, 0)), start=1):
            for diagonal, square in enumerate(_cut(slab, LANES, 1), start=first):
                diagonals[diagonal].append(square)
        squares = [functools.reduce(jnp.add, diagonal) for diagonal in diagonals[1:]]
        total, *rest = _cut(jnp.concatenate([jnp.zeros_like(squares[0]), *squares], axis=1), SUBLANES, 0)
        for number, rows in enumerate(rest, start=1):
            total += pltpu.roll(rows, width - number * SUBLANES, 1)
        ref[head, :, self._lanes(region)] += total

    def gathered(self, sums: jax.Array) -> jax.Array:
        problem = self.tiling.problem
        table = jnp.zeros_like(sums, shape=(*sums.shape[:2], problem.q_len + problem.kv_len - 1))
        return jax.vjp(self.stored, table)[1](lax.collapse(sums.swapaxes(2, 3), 3))[0]


class _ByPair(TermLayout):
    """Left as the user has it, queries by keys, so that XLA need not copy it. The kernel transposes."""

    @property
    def block_shape(self) -> tuple[int, int]:
        return self.tiling.block_q, self.tiling.block_kv

    def block_index(self, q_block: jax.Array, kv_block: jax.Array) -> tuple[Any, Any]:
        return q_block, kv_block

    def stored(self, values: jax.Array) -> jax.Array:
        padded = pad_to(pad_to(values, self.tiling.padded_q_len, axis=2), self.tiling.padded_kv_len, axis=3)
        return padded.astype(self.dtype)

    def read(self, ref: Any, head: int, region: Region) -> jax.Array:
        wide = jnp.float32 if jnp.issubdtype(self.dtype, jnp.floating) else jnp.int32
        return ref[head, region.queries, region.keys].astype(wide).T

    @property
    def sum_shape(self) -> tuple[int, int]:
        return self.tiling.block_kv, self.tiling.block_q

    @property
    def sum_blocks(self) -> int:
        return self.tiling.q_blocks * self.tiling.kv_blocks

    def sum_index(self, q_block: jax.Array, kv_block: jax.Array) -> jax.Array:
        return q_block * self.tiling.kv_blocks + kv_block

    def add(self, ref: Any, head: int, region: Region, gradient: jax.Array) -> None:
        ref[head, region.keys, region.queries] += gradient

    def gathered(self, sums: jax.Array) -> jax.Array:
        tiling, leading = self.tiling, sums.shape[:2]
        by_query = sums.reshape(*leading, tiling.q_blocks, -1, tiling.block_q).swapaxes(3, 4)
        return lax.collapse(by_query, 2, 4)[..., : tiling.problem.q_len, : tiling.problem.kv_len]


_LAYOUTS: dict[TermKind, type[_ByQuery | _ByKey | _ByDistance | _ByPair]] = {
    TermKind.SCALAR: _Scalar,
    TermKind.QUERY: _ByQuery,
    TermKind.KEY: _ByKey,
    TermKind.DISTANCE: _ByDistance,
    TermKind.PAIR: _ByPair,
}


def _cut(values: jax.Array, size: int, axis: int) -> list[jax.Array]:
    starts = range(0, values.shape[axis], size)
    return [lax.slice_in_dim(values, start, start + size, axis=axis) for start in starts]


def _sum_to_sublanes(values: jax.Array) -> jax.Array:
    return values.reshape(-1, SUBLANES, values.shape[1]).sum(0)
