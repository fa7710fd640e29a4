"""Lays a pattern out as the operands that `TileWalk` reads."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from splash_attn.backends.tile.mask import batch_and_head
from splash_attn.backends.tpu.grid import Grid, Step
from splash_attn.backends.tpu.layouts import pad_to
from splash_attn.backends.tpu.term_operands import term_operands
from splash_attn.backends.tpu.tiling import Tiling
from splash_attn.masks import block_tiles, schedule
from splash_attn.masks.pattern import Pattern, TileKind
from splash_attn.masks.tiles import TileIndices, tile_kinds
from splash_attn.support.axes import Array, array_module

KIND_BITS = 2
"""A tile's code is its `TileKind`, with the index of its stored tile above these bits."""

ROW_HEADER = 2
"""Each query tile's codes follow the first and the end of its live key tiles."""


class MaskOperands(NamedTuple):
    """Arrays, their block specs or their refs. All are None for a plain band."""

    codes: Any = None
    key_start: Any = None
    key_stop: Any = None
    q_segments: Any = None
    kv_segments: Any = None
    stored_tiles: Any = None
    """int8 `[count, tile_kv, tile_q]`, left in HBM until a partial tile needs one."""
    query_words: Any = None
    key_bits: Any = None
    """This and `query_words` are a block mask's `BlockBits`, with a leading axis for the words."""
    terms: Any = None
    """Of the mask function."""


class StoredTileBuffers(NamedTuple):
    tiles: Any
    arrived: Any


@dataclasses.dataclass(frozen=True)
class PreparedMask:
    pattern: Pattern
    operands: MaskOperands
    specs: MaskOperands
    scratch: StoredTileBuffers | None
    kinds: frozenset[TileKind]
    """Those that may occur. The kernel holds no code for the others."""


def prepare_mask(pattern: Pattern, grid: Grid) -> PreparedMask:
    tiling = grid.tiling
    bits = block_tiles.block_bits(pattern, tiling.tile_q, tiling.tile_kv, tiling.kv_tiles_per_block)
    # A block mask whose blocks are whole tiles makes no tile partial.
    kinds = _possible_kinds(pattern if bits else dataclasses.replace(pattern, blocks=None), tiling)
    if pattern.is_band:
        return PreparedMask(pattern, MaskOperands(), MaskOperands(), None, kinds)

    at = _tiles_of_each_step(grid) if grid.is_sparse else None
    stored = schedule.stored_tiles(pattern, tiling.tile_q, tiling.tile_kv, at)
    codes = _tile_codes(pattern, stored, tiling, at)

    def codes_index(step: Step) -> tuple[Any, ...]:
        block = (step.entry.number, step.entry.offset) if grid.is_sparse else (step.q_block, step.kv_block)
        return *_own_row(codes, step), *block, 0, 0

    codes_spec = grid.spec((None, None, None, None, 1, codes.shape[-1]), codes_index, memory_space=pltpu.SMEM)
    parts: dict[str, tuple[Any, Any]] = {"codes": (codes, codes_spec)}
    if (intervals := pattern.key_intervals()) is not None:
        parts["key_start"], parts["key_stop"] = (_along_lanes(x, grid, of_keys=False) for x in intervals)
    if pattern.segments is not None:
        parts["q_segments"] = _along_lanes(pattern.segments.q, grid, of_keys=False)
        parts["kv_segments"] = _along_lanes(pattern.segments.kv, grid, of_keys=True)
    if bits is not None:
        parts["query_words"], parts["key_bits"] = _block_bits(bits, grid)
    if pattern.function is not None:
        parts["terms"] = term_operands(pattern.function.terms, grid)
    scratch = None
    if stored is not None:
        parts["stored_tiles"] = (
            stored.tiles.swapaxes(1, 2).astype(np.int8),
            pl.BlockSpec(memory_space=pltpu.HBM),
        )
        buffers = pltpu.VMEM((2, tiling.tile_kv, tiling.tile_q), np.int8)
        scratch = StoredTileBuffers(buffers, pltpu.SemaphoreType.DMA((2,)))
    operands, specs = (MaskOperands(**{name: part[i] for name, part in parts.items()}) for i in range(2))
    return PreparedMask(pattern, operands, specs, scratch, kinds)


def _possible_kinds(pattern: Pattern, tiling: Tiling) -> frozenset[TileKind]:
    counts = schedule.tile_counts(pattern.host_part, tiling.tile_q, tiling.tile_kv)
    traced = [TileKind.PARTIAL] if jax.tree.leaves(pattern) else []
    return frozenset([*(kind for kind, count in counts.items() if count), *traced])


def _tiles_of_each_step(grid: Grid) -> TileIndices:
    """`[entry, offset, query tile, key tile]`."""
    q_blocks, kv_blocks = (blocks[..., None, None] for blocks in grid.blocks())
    rows, columns = grid.tiling.q_tiles_per_block, grid.tiling.kv_tiles_per_block
    last_row = grid.tiling.padded_q_len // grid.tiling.tile_q - 1
    row, column = np.indices((rows, columns), np.int32, sparse=True)
    return TileIndices(np.minimum(q_blocks * rows + row, last_row), kv_blocks * columns + column)


def _tile_codes(
    pattern: Pattern, stored: schedule.StoredTiles | None, tiling: Tiling, at: TileIndices | None
) -> Array:
    """int32 `[batch or 1, heads or 1, q_blocks, kv_blocks, 1, words]`: a row of words for each query tile.

    With `at`, the table's entries and their offsets take the place of the blocks.
    """
    kinds = tile_kinds(pattern, tiling.tile_q, tiling.tile_kv, at).astype(np.int32)
    codes = kinds if stored is None else kinds + (stored.index << KIND_BITS)
    xp = array_module(codes)
    rows, columns = tiling.q_tiles_per_block, tiling.kv_tiles_per_block
    if at is None:
        codes = xp.pad(codes, [(0, 0), (0, 0), (0, -codes.shape[2] % rows), (0, -codes.shape[3] % columns)])
        codes = codes.reshape(*codes.shape[:2], tiling.q_blocks, rows, tiling.kv_blocks, columns).swapaxes(
            3, 4
        )
    live = codes % (1 << KIND_BITS) != TileKind.EMPTY.value
    column = np.arange(columns, dtype=np.int32)
    start = xp.where(live, column, columns).min(-1, keepdims=True)
    stop = xp.where(live, column + 1, 0).max(-1, keepdims=True)
    return xp.concatenate([start, stop, codes], axis=-1).reshape(*codes.shape[:4], 1, -1)


def _along_lanes(values: Array, grid: Grid, *, of_keys: bool) -> tuple[Array, pl.BlockSpec]:
    tiling = grid.tiling
    length = tiling.padded_kv_len if of_keys else tiling.padded_q_len
    padded = array_module(values).pad(values, [(0, 0), (0, 0), (0, length - values.shape[2])])
    spec = grid.spec(
        (None, None, 1, tiling.block_kv if of_keys else tiling.block_q),
        lambda step: (*_own_row(values, step), 0, step.kv_block if of_keys else step.q_block),
    )
    return padded[:, :, None], spec


def _block_bits(bits: block_tiles.BlockBits, grid: Grid) -> list[tuple[Array, pl.BlockSpec]]:
    tiling, words = grid.tiling, len(bits.key_bits)
    spans_per_block = tiling.block_kv // bits.span
    by_span = pad_to(bits.query_words, tiling.kv_blocks * spans_per_block, axis=2)
    query_words = by_span.reshape(*by_span.shape[:2], -1, 1, tiling.padded_q_len)
    words_spec = grid.spec(
        (None, None, spans_per_block * words, 1, tiling.block_q),
        lambda step: (*_own_row(by_span, step), step.kv_block, 0, step.q_block),
    )
    bits_spec = grid.spec((words, 1, tiling.block_kv), lambda step: (0, 0, step.kv_block))
    return [(query_words, words_spec), (bits.key_bits[:, None], bits_spec)]


def _own_row(table: Array, step: Step) -> tuple[Any, Any]:
    """A mask that differs by head runs one head a step, so the step's head block is its head."""
    return batch_and_head(table, step.batch, step.q_heads)
