"""A kernel's grid of live blocks, and the block specs that follow it."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from splash_attn.backends import cost
from splash_attn.backends.tpu import vmem
from splash_attn.backends.tpu.layouts import ordered, stored
from splash_attn.backends.tpu.step_table import Entry, Halving, StepTable
from splash_attn.backends.tpu.tiling import Tiling
from splash_attn.core.backend import Kernel, Settings
from splash_attn.core.block_sizes import BlockSizes, QKVLayout
from splash_attn.core.chips import tpu_info
from splash_attn.masks.live_tiles import live_tiles, sparse_tiles
from splash_attn.masks.pattern import Pattern, TileKind
from splash_attn.masks.tiles import TileIndices, tile_kinds


class GridAxis(enum.IntEnum):
    BATCH = 0
    """Or the halves of a table that is halved."""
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
    word_of_row: Any = None
    """Reads this batch row's words of `Grid.row_words`, by their number."""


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
    is_sparse: bool
    """Whether the mask is too long for tables of every tile. The host's table then stands, whatever the
    traced parts of the mask say, and a block that those leave empty wastes only its copy."""
    sequential: frozenset[GridAxis]
    """The axes along which steps add to the same results, and which a megacore cannot share out."""
    row_words: jax.Array | None = None
    """int32 `[batch, words]`, which block specs may read."""

    @classmethod
    def build(
        cls,
        kernel: Kernel,
        tiling: Tiling,
        pattern: Pattern,
        chip: str,
        sequential: frozenset[GridAxis] = frozenset(),
    ) -> Grid:
        is_sparse = sparse_tiles(pattern, tiling.tile_q, tiling.tile_kv) is not None
        shape = (tiling.q_blocks, tiling.kv_blocks)
        possible = live_tiles(pattern, tiling.block_q, tiling.block_kv)
        live = None
        if jax.tree.leaves(pattern) and not is_sparse:
            live = jnp.any(tile_kinds(pattern, tiling.block_q, tiling.block_kv) != TileKind.EMPTY.value, 1)
        if not _rows_are_queries(kernel):
            repeats = tiling.steps_per_group
            shape = tiling.kv_blocks, repeats * tiling.q_blocks
            columns = [possible.rows + repeat * tiling.q_blocks for repeat in range(repeats)]
            possible = TileIndices(np.tile(possible.columns, repeats), np.concatenate(columns))
            live = None if live is None else jnp.tile(live.swapaxes(1, 2), (1, 1, repeats))
        table = StepTable.build(
            shape,
            possible,
            live,
            visit_every_column=kernel == Kernel.FUSED,
            halving=_halving(kernel, tiling, chip, sequential),
            batch=tiling.problem.batch,
        )
        pairs = cost.live_pairs(tiling.problem, pattern, tiling.tile_q, tiling.tile_kv)
        return cls(kernel, tiling, table, pairs, is_sparse, sequential)

    def blocks(self) -> TileIndices:
        """The query block and the key block of each `[entry, offset]`, where the grid `is_sparse`."""
        rows, columns = self.table.places()
        if _rows_are_queries(self.kernel):
            return TileIndices(rows, columns)
        return TileIndices(columns % self.tiling.q_blocks, rows)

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
        `aliased` results start as the last `aliased` operands. Where an operand is repeated, `counted` says
        what to count of them in the cost.
        """
        tables = [self.table.words, *([] if self.row_words is None else [self.row_words.ravel()])]

        def kernel(*refs: Any) -> None:
            step = self._locate(*map(pl.program_id, range(len(GridAxis))), *refs[: len(tables)])
            pl.when(step.entry.in_range)(lambda: body(step, *refs[len(tables) :]))

        problem, table, out_shape = self.tiling.problem, self.table, buffers["out_shape"]
        sizes = (
            2 if table.is_halved else 1 if table.lists_batch else problem.batch,
            _head_steps(self.kernel, self.tiling),
            table.count,
            table.run,
        )
        grid_spec = pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(tables),
            grid=tuple(sizes[axis] for axis in self._axes),
            in_specs=[buffers["in_specs"]],
            out_specs=[buffers["out_specs"]],
            scratch_shapes=[buffers["scratch"]],
        )
        semantics: Any = tuple("parallel" if x in self._parallel_axes else "arbitrary" for x in self._axes)
        limit = vmem.limit_bytes(self.kernel, self.tiling, settings.block_sizes, settings.chip)
        if not settings.interpret:
            operands, out_shape = _pinned_to_hbm(operands, out_shape, buffers, aliased)
        inputs, outputs = (len(jax.tree.leaves(x)) for x in ((tables, operands), out_shape))
        (results,) = pl.pallas_call(
            kernel,
            out_shape=[out_shape],
            grid_spec=grid_spec,
            input_output_aliases={inputs - back: outputs - back for back in range(1, aliased + 1)},
            compiler_params=pltpu.CompilerParams(dimension_semantics=semantics, vmem_limit_bytes=limit),
            cost_estimate=cost.estimate(
                self.kernel, problem, settings, self.live_pairs, (buffers.get("counted", operands), out_shape)
            ),
            interpret=settings.interpret,
            name=f"splash_attn_{self.kernel}",
        )(*tables, operands)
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

    def laid_out(self, q: Any, k: Any, v: Any, sizes: BlockSizes) -> tuple[list[Any], list[Any]]:
        """The three as a kernel reads them, and their specs. None stays None."""
        arrays, specs = [], []
        for array, length, spec, layout in (
            (q, self.tiling.padded_q_len, self.queries, sizes.q_layout),
            (k, self.tiling.padded_kv_len, self.keys, sizes.k_layout),
            (v, self.tiling.padded_kv_len, self.keys, sizes.v_layout),
        ):
            arrays.append(None if array is None else stored(array, length, layout))
            specs.append(None if array is None else spec(array.shape[3], layout))
        return arrays, specs

    def statistics(self) -> pl.BlockSpec:
        """`[heads, 1, block_q]`: one value for each query, along the lanes."""
        return self.queries(1, QKVLayout.SEQ_MINOR)

    def _locate(self, *indices_and_tables: Any) -> Step:
        indices = indices_and_tables[: len(GridAxis)]
        table, *row_words = indices_and_tables[len(GridAxis) :]
        batch, heads, number, offset = (indices[self._axes.index(axis)] for axis in GridAxis)
        entry = self.table.read(table, batch, number, offset)
        batch = entry.batch if self.table.lists_batch or self.table.is_halved else batch
        if _rows_are_queries(self.kernel):
            kv_heads = lax.div(heads, np.int32(self.tiling.steps_per_group))
            step = Step(batch, heads, kv_heads, entry.row, entry.column, entry)
            if (words := self.row_words) is None:
                return step
            return step._replace(word_of_row=lambda number: row_words[0][batch * words.shape[1] + number])
        q_heads, q_block = self._split_column(heads, entry.column)
        return Step(batch, q_heads, heads, q_block, entry.row, entry)

    def _split_column(self, kv_heads: jax.Array, column: jax.Array) -> tuple[jax.Array, jax.Array]:
        if self.tiling.steps_per_group == 1:
            return kv_heads, column
        q_blocks = np.int32(self.tiling.q_blocks)
        return kv_heads * self.tiling.steps_per_group + lax.div(column, q_blocks), lax.rem(column, q_blocks)


def _pinned_to_hbm(operands: Any, out_shape: Any, buffers: Any, aliased: int) -> tuple[Any, Any]:
    """For the arrays that a kernel copies by hand. A block spec says where the kernel looks for one, but XLA
    may still put it in a faster memory, and the copy then reads zeros."""

    def operand(array: Any, spec: pl.BlockSpec) -> Any:
        is_copied = spec.memory_space == pltpu.HBM
        return pltpu.with_memory_space_constraint(jnp.asarray(array), pltpu.HBM) if is_copied else array

    results, structure = jax.tree.flatten(out_shape)
    for number, spec in enumerate(jax.tree.leaves(buffers["out_specs"])[: len(results) - aliased]):
        if spec.memory_space == pltpu.HBM:  # An aliased result lies where its operand does.
            results[number] = pltpu.HBM(results[number].shape, results[number].dtype)
    return jax.tree.map(operand, operands, buffers["in_specs"]), jax.tree.unflatten(structure, results)


def _halving(kernel: Kernel, tiling: Tiling, chip: str, sequential: frozenset[GridAxis]) -> Halving:
    """Where the heads cannot be shared evenly between two cores, the table is."""
    shares_heads = GridAxis.HEADS not in sequential and _head_steps(kernel, tiling) % 2 == 0
    if tpu_info(chip).num_cores == 1 or shares_heads or GridAxis.BATCH in sequential:
        return Halving.NONE
    rows_share_results = kernel == Kernel.FUSED or GridAxis.ENTRY in sequential
    return Halving.BY_BATCH if rows_share_results else Halving.BY_BATCH_OR_ROW


def _head_steps(kernel: Kernel, tiling: Tiling) -> int:
    steps = tiling.problem.q_heads // tiling.heads
    return steps if _rows_are_queries(kernel) else steps // tiling.steps_per_group


def _rows_are_queries(kernel: Kernel) -> bool:
    return kernel in (Kernel.FORWARD, Kernel.DQ)
