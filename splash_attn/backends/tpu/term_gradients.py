"""Sums the gradients of the marked terms, in the fused or the dkv kernel.

The grid's order suits dk and dv, so the steps that add to one block of a term's gradient are not
consecutive, and Pallas cannot pipeline it. The sums stay in HBM, where they start at zero. Each step
fetches its block, adds to it and puts it back.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from splash_attn.backends.tpu.grid import GridAxis, Step
from splash_attn.backends.tpu.term_layouts import TermLayout
from splash_attn.backends.tpu.term_operands import Tile
from splash_attn.backends.tpu.tile_math import Piece
from splash_attn.backends.tpu.tiling import Tiling
from splash_attn.pair_functions.terms import Term, TermKind


class SumBuffer(NamedTuple):
    block: Any
    copied: Any


@dataclasses.dataclass(frozen=True)
class TermSums:
    layouts: Mapping[int, TermLayout]
    """Of the marked terms, by their numbers."""

    @classmethod
    def of(cls, terms: Sequence[Term], tiling: Tiling) -> TermSums:
        return cls(
            {n: TermLayout.of(tiling, term.type) for n, term in enumerate(terms) if term.needs_gradient}
        )

    @property
    def sequential_axes(self) -> frozenset[GridAxis]:
        """Those along which steps add to the same sums, and which two cores therefore cannot share."""
        return frozenset(axis for x in self.layouts.values() for axis in (GridAxis.ENTRY, *_shared_axes(x)))

    def zeros(self) -> list[jax.Array]:
        """`[batch or 1, head steps or 1, blocks, heads in a step, ...]` for each."""

        def shape(layout: TermLayout) -> tuple[int, ...]:
            problem = layout.tiling.problem
            leading = _unless_shared(layout, problem.batch, problem.q_heads // layout.tiling.heads, 1)
            return *leading, layout.sum_blocks, layout.heads, *layout.sum_shape

        return [jnp.zeros(shape(layout), jnp.float32) for layout in self.layouts.values()]

    def specs(self) -> list[pl.BlockSpec]:
        return [pl.BlockSpec(memory_space=pltpu.HBM) for _ in self.layouts]

    def scratch(self) -> dict[int, SumBuffer]:
        return {
            n: SumBuffer(pltpu.VMEM((x.heads, *x.sum_shape), jnp.float32), pltpu.SemaphoreType.DMA(()))
            for n, x in self.layouts.items()
        }

    @contextlib.contextmanager
    def in_vmem(self, step: Step, sums: Sequence[Any], buffers: Mapping[int, SumBuffer]) -> Iterator[None]:
        def move(*, load: bool) -> None:
            copies = []
            for (number, layout), whole in zip(self.layouts.items(), sums, strict=True):
                leading = _unless_shared(layout, step.batch, step.q_heads, 0)
                in_hbm = whole.at[(*leading, layout.sum_index(step.q_block, step.kv_block))]
                block, copied = buffers[number]
                copies.append(pltpu.make_async_copy(*((in_hbm, block) if load else (block, in_hbm)), copied))
                copies[-1].start()
            for copy in copies:
                copy.wait()

        move(load=True)
        yield
        move(load=False)

    def add(self, number: int, buffer: SumBuffer, tile: Tile, piece: Piece, gradient: jax.Array) -> None:
        layout = self.layouts[number]
        head = piece.head if layout.type.varies_by_head else 0
        layout.add(buffer.block, head, tile.region(piece), gradient)

    def gradients(self, sums: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        """In the shapes of the terms."""

        def gradient(layout: TermLayout, total: jax.Array) -> jax.Array:
            varies = layout.type.varies_by_batch, layout.type.varies_by_head
            by_head = lax.collapse(total.swapaxes(2, 3), 1, 3)
            return layout.gathered(by_head.sum([axis for axis in (0, 1) if not varies[axis]], keepdims=True))

        return tuple(map(gradient, self.layouts.values(), sums))


def _shared_axes(layout: TermLayout) -> set[GridAxis]:
    """A bias's gradient is never larger than the bias. The other kinds are small, and are summed apart."""
    varies = {GridAxis.BATCH: layout.type.varies_by_batch, GridAxis.HEADS: layout.type.varies_by_head}
    return {axis for axis in varies if layout.type.kind == TermKind.PAIR and not varies[axis]}


def _unless_shared(layout: TermLayout, batch: Any, heads: Any, shared: int) -> tuple[Any, Any]:
    axes = _shared_axes(layout)
    return shared if GridAxis.BATCH in axes else batch, shared if GridAxis.HEADS in axes else heads
