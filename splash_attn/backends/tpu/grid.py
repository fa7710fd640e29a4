"""A kernel's grid of live blocks, and the block specs that follow it."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from splash_attn.backends import cost
from splash_attn.backends.tpu import vmem
from splash_attn.backends.tpu.layouts import ordered
from splash_attn.backends.tpu.step_table import Entry, StepTable
from splash_attn.backends.tpu.tiling import Tiling
from splash_attn.core.backend import Kernel, Settings
from splash_attn.core.block_sizes import QKVLayout
from splash_attn.masks.pattern import Pattern, TileKind
from splash_attn.masks.tiles import tile_kinds
from splash_attn.support.axes import Array, array_module


class GridAxis(enum.IntEnum):
    BATCH = 0
    HEADS = 1
    ENTRY = 2
    """Of the table."""
    OFFSET = 3
    """Within an entry's run."""


class Step(NamedTuple):
    """Where a grid step is. Heads and positions are counted in blocks."""

    batch: jax.Array
    q_heads: jax.Array
    kv_heads: jax.Array
    q_block: jax.Array
    kv_block: jax.Array
    entry: Entry


@dataclasses.dataclass(frozen=True)
class Grid:
    """The forward and dq kernels finish one query block at a time, so those are the table's rows.

    The others finish one key block at a time, and their columns are the query blocks of each head that
    shares the keys.
    """

    kernel: Kernel
    tiling: Tiling
    table: StepTable
    live_pairs: int
    sequential: frozenset[GridAxis] = frozenset()
    """Batch or heads, if a megacore's two cores may not share them out. They never share the table."""

    @classmethod
    def build(
        cls, kernel: Kernel, tiling: Tiling, pattern: Pattern, sequential: frozenset[GridAxis] = frozenset()
    ) -> Grid:
        def live_blocks(pattern: Pattern) -> Array:
            live = (tile_kinds(pattern, tiling.block_q, tiling.block_kv) != TileKind.EMPTY.value).any(1)
            if _rows_are_queries(kernel):
                return live
            return array_module(live).tile(live.swapaxes(1, 2), (1, 1, tiling.steps_per_group))

        possible = np.asarray(live_blocks(pattern.host_part))
        live = live_blocks(pattern) if jax.tree.leaves(pattern) else possible
        table = StepTable.build(live, possible[0], visit_every_column=kernel == Kernel.FUSED)
        pairs = cost.live_pairs(tiling.problem, pattern, tiling.tile_q, tiling.tile_kv)
        return cls(kernel, tiling, table, pairs, sequential)

    @property
    def _parallel_axes(self) -> list[GridAxis]:
        return [axis for axis in (GridAxis.BATCH, GridAxis.HEADS) if axis not in self.sequential]

    @property
    def _axes(self) -> list[GridAxis]:
        """Outermost first. Pallas wants the parallel ones before the rest."""
        return sorted(GridAxis, key=lambda axis: axis not in self._parallel_axes)

    def call(
        self, body: Callable[..., None], operands: Any, settings: Settings, aliased: int = 0, **buffers: Any
    ) -> Any:
        """Runs `body(step, operands, results, scratch)`, each a pytree of refs, on every live block.

        `buffers` holds `in_specs`, `out_specs`, `out_shape` and `scratch`, as pytrees too. The last
        `aliased` results start as the last `aliased` operands.
        """

        def kernel(table: Any, *refs: Any) -> None:
            step = self._locate(*map(pl.program_id, range(len(GridAxis))), table)
            pl.when(step.entry.in_range)(lambda: body(step, *refs))

        problem, table, out_shape = self.tiling.problem, self.table, buffers["out_shape"]
        sizes = (
            1 if table.lists_batch else problem.batch,
            _head_steps(self.kernel, self.tiling),
            table.count,
            table.run,
        )
        grid_spec = pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=tuple(sizes[axis] for axis in self._axes),
            in_specs=[buffers["in_specs"]],
            out_specs=[buffers["out_specs"]],
            scratch_shapes=[buffers["scratch"]],
        )
        semantics: Any = tuple("parallel" if x in self._parallel_axes else "arbitrary" for x in self._axes)
        limit = vmem.limit_bytes(self.kernel, self.tiling, settings.block_sizes, settings.chip)
        inputs, outputs = (len(jax.tree.leaves(x)) for x in ((table.words, operands), out_shape))
        (results,) = pl.pallas_call(
            kernel,
            out_shape=[out_shape],
            grid_spec=grid_spec,
            input_output_aliases={inputs - back: outputs - back for back in range(1, aliased + 1)},
            compiler_params=pltpu.CompilerParams(dimension_semantics=semantics, vmem_limit_bytes=limit),
            cost_estimate=cost.estimate(
                self.kernel, problem, settings, self.live_pairs, (operands, out_shape)
            ),
            interpret=settings.interpret,
            name=f"splash_attn_{self.kernel}",
        )(table.words, operands)
        return results

    def spec(
        self, shape: tuple[int | None, ...], index: Callable[[Step], Any], **options: Any
    ) -> pl.BlockSpec:
        return pl.BlockSpec(shape, lambda *ids: index(self._locate(*ids)), **options)

    def queries(self, dim: int, layout: QKVLayout, *, when_closed: bool = False) -> pl.BlockSpec:
        """`[heads, block_q, dim]` in `layout`. `when_closed` suits an output summed over key blocks."""

        def index(step: Step) -> tuple[Any, ...]:
            heads, block = step.q_heads, step.q_block
            if when_closed:
                heads, block = self._split_column(step.kv_heads, step.entry.closing_column)
            return step.batch, heads, *ordered(block, 0, layout)

        return self.spec((None, self.tiling.heads, *ordered(self.tiling.block_q, dim, layout)), index)

    def keys(self, dim: int, layout: QKVLayout) -> pl.BlockSpec:
        """`[kv_heads, block_kv, dim]` in `layout`."""
        return self.spec(
            (None, self.tiling.kv_heads, *ordered(self.tiling.block_kv, dim, layout)),
            lambda step: (step.batch, step.kv_heads, *ordered(step.kv_block, 0, layout)),
        )

    def statistics(self) -> pl.BlockSpec:
        """`[heads, 1, block_q]`: one value for each query, along the lanes."""
        return self.queries(1, QKVLayout.SEQ_MINOR)

    def _locate(self, *indices_and_table: Any) -> Step:
        *indices, table = indices_and_table
        batch, heads, step, offset = (indices[self._axes.index(axis)] for axis in GridAxis)
        entry = self.table.read(table, step, offset)
        batch = entry.batch if self.table.lists_batch else batch
        if _rows_are_queries(self.kernel):
            kv_heads = lax.div(heads, np.int32(self.tiling.steps_per_group))
            return Step(batch, heads, kv_heads, entry.row, entry.column, entry)
        q_heads, q_block = self._split_column(heads, entry.column)
        return Step(batch, q_heads, heads, q_block, entry.row, entry)

    def _split_column(self, kv_heads: jax.Array, column: jax.Array) -> tuple[jax.Array, jax.Array]:
        if self.tiling.steps_per_group == 1:
            return kv_heads, column
        q_blocks = np.int32(self.tiling.q_blocks)
        return kv_heads * self.tiling.steps_per_group + lax.div(column, q_blocks), lax.rem(column, q_blocks)


def _head_steps(kernel: Kernel, tiling: Tiling) -> int:
    steps = tiling.problem.q_heads // tiling.heads
    return steps if _rows_are_queries(kernel) else steps // tiling.steps_per_group


def _rows_are_queries(kernel: Kernel) -> bool:
    return kernel in (Kernel.FORWARD, Kernel.DQ)
