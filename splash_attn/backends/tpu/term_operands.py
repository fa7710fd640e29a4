"""Passes a function's terms to a kernel, and reads them there a piece of a tile at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl

from splash_attn.backends.tpu.grid import Grid, Step
from splash_attn.backends.tpu.layouts import tile_slice
from splash_attn.backends.tpu.term_layouts import Region, TermLayout
from splash_attn.backends.tpu.tile_math import Piece
from splash_attn.backends.tpu.tiling import Tiling
from splash_attn.masks.tiles import unfolded
from splash_attn.pair_functions.terms import Term, TermKind


def term_operands(terms: Sequence[Term], grid: Grid) -> tuple[list[jax.Array], list[pl.BlockSpec]]:
    layouts = [TermLayout.of(grid.tiling, term.type) for term in terms]
    arrays = [layout.stored(unfolded(term.values)) for layout, term in zip(layouts, terms, strict=True)]
    return arrays, [_spec(layout, grid) for layout in layouts]


def _spec(layout: TermLayout, grid: Grid) -> pl.BlockSpec:
    def index(step: Step) -> tuple[Any, ...]:
        batch = step.batch if layout.type.varies_by_batch else 0
        heads = step.q_heads if layout.type.varies_by_head else 0
        return batch, heads, *layout.block_index(step.q_block, step.kv_block)

    return grid.spec((None, layout.heads, *layout.block_shape), index)


@dataclasses.dataclass(frozen=True)
class Tile:
    """Query tile `row` and key tile `column` of a grid step's blocks."""

    tiling: Tiling
    step: Step
    row: jax.Array
    column: jax.Array

    def region(self, piece: Piece) -> Region:
        queries = tile_slice(self.row, self.tiling.tile_q, piece.queries)
        keys = tile_slice(self.column, self.tiling.tile_kv, piece.keys)
        return Region(self.step.q_block, self.step.kv_block, queries, keys)


class TermReader:
    """One tile's terms. Pieces that see the same values of a term share one read of it."""

    def __init__(self, terms: Sequence[Term], refs: Sequence[Any], tile: Tile) -> None:
        self._layouts = [TermLayout.of(tile.tiling, term.type) for term in terms]
        self._refs, self._tile = refs, tile
        self._read: dict[tuple[int, Piece], jax.Array] = {}

    def __call__(self, piece: Piece, number: int) -> jax.Array:
        """Term `number`, as `[keys, queries]`."""
        layout = self._layouts[number]
        if not layout.type.varies_by_head:
            piece = piece._replace(head=0)
        if layout.type.kind == TermKind.KEY:
            piece = piece._replace(queries=range(len(piece.queries)))
        if (number, piece) not in self._read:
            self._read[number, piece] = layout.read(self._refs[number], piece.head, self._tile.region(piece))
        return self._read[number, piece]
