"""Inside a kernel: visits the live tiles of a block, and evaluates the mask on the partial ones."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from splash_attn.backends.tile.mask import blocks_allow
from splash_attn.backends.tpu.grid import Step
from splash_attn.backends.tpu.layouts import down_the_keys, tile_slice
from splash_attn.backends.tpu.mask_operands import (
    KIND_BITS,
    ROW_HEADER,
    MaskOperands,
    PreparedMask,
    StoredTileBuffers,
)
from splash_attn.backends.tpu.term_operands import TermReader, Tile
from splash_attn.backends.tpu.tile_math import Piece
from splash_attn.backends.tpu.tiling import Tiling
from splash_attn.masks.pattern import TileKind
from splash_attn.support.rounding import tile_count

type Visit = Callable[[jax.Array, jax.Array | None], None]
"""Takes a key tile's number in its block, and the allowed `[keys, queries]` (None for a full tile)."""


@dataclasses.dataclass(frozen=True)
class TileWalk:
    mask: PreparedMask
    tiling: Tiling
    step: Step
    refs: MaskOperands
    buffers: StoredTileBuffers | None

    def for_each_query_tile(self, body: Callable[[jax.Array], None]) -> None:
        per_block = self.tiling.q_tiles_per_block
        remaining = tile_count(self.mask.pattern.q_len, self.tiling.tile_q) - self.step.q_block * per_block
        pl.loop(0, jnp.minimum(remaining, per_block))(body)

    def live_range(self, row: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The first live key tile of query tile `row`, and the end of the last."""
        if self.refs.codes is not None:
            return self._word(row, 0), self._word(row, 1)
        band, tiling = self.mask.pattern.band, self.tiling
        first_key = self._first_key(0)
        start = 0 if band.low is None else self.first_query(row) + band.low - first_key
        stop = self.mask.pattern.kv_len - first_key
        if band.high is not None:
            stop = jnp.minimum(stop, self._last_query(row) + band.high + 1 - first_key)
        size = np.int32(tiling.tile_kv)
        return lax.div(jnp.maximum(start, 0), size), lax.div(
            jnp.clip(stop, 0, tiling.block_kv) + size - 1, size
        )

    def for_each_key_tile(self, row: jax.Array, visit: Visit) -> None:
        start, stop = self.live_range(row)
        self._fetch_stored_tile(row, start, stop)

        @pl.loop(start, stop)
        def _(column: jax.Array) -> None:
            self._fetch_stored_tile(row, column + 1, stop)
            is_full, is_partial = self._classify(row, column)
            if TileKind.FULL in self.mask.kinds:
                pl.when(is_full)(lambda: visit(column, None))
            if TileKind.PARTIAL in self.mask.kinds:
                pl.when(is_partial)(lambda: visit(column, self._allowed(row, column)))

    def _classify(self, row: jax.Array, column: jax.Array) -> tuple[Any, Any]:
        if self.refs.codes is not None:
            kind = self._word(row, ROW_HEADER + column) & ((1 << KIND_BITS) - 1)
            return kind == TileKind.FULL.value, kind == TileKind.PARTIAL.value
        if TileKind.FULL not in self.mask.kinds:
            return False, True
        pattern, tiling = self.mask.pattern, self.tiling
        if pattern.band.is_open and TileKind.PARTIAL not in self.mask.kinds:
            return True, False
        first_query, first_key = self.first_query(row), self._first_key(column)
        is_full = first_key + tiling.tile_kv <= pattern.kv_len
        if pattern.band.low is not None:
            is_full &= first_key - self._last_query(row) >= pattern.band.low
        if pattern.band.high is not None:
            is_full &= first_key + tiling.tile_kv - 1 - first_query <= pattern.band.high
        return is_full, ~is_full

    def _allowed(self, row: jax.Array, column: jax.Array) -> jax.Array:
        pattern, refs, tiling = self.mask.pattern, self.refs, self.tiling
        shape = (tiling.tile_kv, tiling.tile_q)
        queries, first_key = tile_slice(row, tiling.tile_q), self._first_key(column)

        # The band, the intervals and the end of the keys meet in one interval for each query.
        query = lax.broadcasted_iota(np.int32, (1, tiling.tile_q), 1) + self.first_query(row)
        starts = [] if pattern.band.low is None else [query + pattern.band.low]
        stops = [] if pattern.band.high is None else [query + (pattern.band.high + 1)]
        if refs.key_start is not None:
            starts.append(refs.key_start[:, queries])
            stops.append(refs.key_stop[:, queries])
        if pattern.kv_len % tiling.tile_kv:
            stops.append(jnp.full_like(query, pattern.kv_len))
        key = lax.broadcasted_iota(np.int32, shape, 0)
        tests = []
        if starts:
            tests.append(key >= functools.reduce(jnp.maximum, starts) - first_key)
        if stops:
            tests.append(key < functools.reduce(jnp.minimum, stops) - first_key)

        if refs.q_segments is not None:
            along_lanes = refs.kv_segments[:, tile_slice(column, tiling.tile_kv)]
            tests.append(down_the_keys(along_lanes, tiling.tile_q) == refs.q_segments[:, queries])
        if refs.key_bits is not None:
            tests.append(self._blocks_allow(row, column))
        if pattern.function is not None:
            tests.append(self._function_allows(row, column))
        if self.buffers is not None:
            self._stored_tile_copy(row, column).wait()
            tests.append(self.buffers.tiles[column & 1].astype(np.int32) != 0)
        return functools.reduce(operator.and_, tests)

    def _blocks_allow(self, row: jax.Array, column: jax.Array) -> jax.Array:
        refs, tiling, words = self.refs, self.tiling, self.refs.key_bits.shape[0]
        queries, keys = tile_slice(row, tiling.tile_q), tile_slice(column, tiling.tile_kv)
        tiles_per_span = tiling.kv_tiles_per_block * words // refs.query_words.shape[0]
        first_word = lax.div(jnp.int32(column), np.int32(tiles_per_span)) * words

        def shared_bits(word: int) -> jax.Array:
            key_bits = down_the_keys(refs.key_bits[word, :, keys], tiling.tile_q)
            return key_bits & refs.query_words[first_word + word, :, queries]

        return blocks_allow(words, shared_bits)

    def _function_allows(self, row: jax.Array, column: jax.Array) -> jax.Array:
        function, tiling = self.mask.pattern.function, self.tiling
        assert function is not None
        terms = TermReader(function.terms, self.refs.terms, Tile(tiling, self.step, row, column))
        read = functools.partial(terms, Piece(0, range(tiling.tile_q), range(tiling.tile_kv)))
        allowed = function.kernel_program.evaluator(None, read)(function.kernel_program.result)
        return jnp.broadcast_to(allowed, (tiling.tile_kv, tiling.tile_q))

    def _fetch_stored_tile(self, row: jax.Array, column: jax.Array, stop: jax.Array) -> None:
        """Starts the copy one tile ahead of its use."""
        if self.buffers is not None:
            column_in_range = jnp.minimum(column, self.tiling.kv_tiles_per_block - 1)
            _, is_partial = self._classify(row, column_in_range)
            pl.when((column < stop) & is_partial)(lambda: self._stored_tile_copy(row, column).start())

    def _stored_tile_copy(self, row: jax.Array, column: jax.Array) -> Any:
        assert self.buffers is not None
        source = self.refs.stored_tiles.at[self._word(row, ROW_HEADER + column) >> KIND_BITS]
        return pltpu.make_async_copy(
            source, self.buffers.tiles.at[column & 1], self.buffers.arrived.at[column & 1]
        )

    def _word(self, row: jax.Array, offset: jax.Array | int) -> jax.Array:
        return self.refs.codes[0, row * (ROW_HEADER + self.tiling.kv_tiles_per_block) + offset]

    def first_query(self, row: jax.Array) -> jax.Array:
        return self.step.q_block * self.tiling.block_q + row * self.tiling.tile_q

    def _last_query(self, row: jax.Array) -> jax.Array:
        """Padding does not count, or it would bring tiles to life that the schedule calls empty."""
        return jnp.minimum(self.first_query(row) + self.tiling.tile_q, self.mask.pattern.q_len) - 1

    def _first_key(self, column: jax.Array | int) -> jax.Array:
        return self.step.kv_block * self.tiling.block_kv + column * self.tiling.tile_kv
