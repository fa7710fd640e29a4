"""The split backward's dq kernel: each query block sums over its live key blocks in VMEM."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from splash_attn.backends.tpu import layouts
from splash_attn.backends.tpu.backward_tile import BackwardPass, BackwardStep, Sums
from splash_attn.backends.tpu.layouts import Block, tile_slice
from splash_attn.backends.tpu.tiling import Tiling
from splash_attn.core.backend import Kernel, Settings


def backward_dq(backward: BackwardPass) -> jax.Array:
    grid, layout = backward.grid(Kernel.DQ), backward.settings.block_sizes.q_layout
    dq, _ = backward.call(
        grid,
        _kernel,
        out_shape=dq_shape(grid.tiling, backward.settings),
        out_specs=grid.queries(grid.tiling.problem.head_dim, layout),
        scratch=dq_sum(grid.tiling),
    )
    return layouts.restored(dq, grid.tiling.problem.q_len, layout)


def dq_shape(tiling: Tiling, settings: Settings) -> jax.ShapeDtypeStruct:
    problem = tiling.problem
    axes = layouts.ordered(tiling.padded_q_len, problem.head_dim, settings.block_sizes.q_layout)
    return jax.ShapeDtypeStruct((problem.batch, problem.q_heads, *axes), problem.dtype)


def dq_sum(tiling: Tiling) -> Any:
    return pltpu.VMEM((tiling.heads, tiling.problem.head_dim, tiling.block_q), jnp.float32)


def clear_dq(total: Any, queries: pl.Slice) -> None:
    total[:, :, queries] = jnp.zeros((*total.shape[:2], queries.size), jnp.float32)


def write_dq(dq: Any, total: Any, queries: pl.Slice, step: BackwardStep) -> None:
    block = Block(dq, step.settings.block_sizes.q_layout)
    for head in range(total.shape[0]):
        block.write(head, queries, total[head, :, queries] * step.scoring.scale)


def _kernel(step: BackwardStep, dq: Any, total: Any) -> None:
    entry = step.walk.step.entry

    @step.walk.for_each_query_tile
    def _(row: jax.Array) -> None:
        queries = tile_slice(row, step.walk.tiling.tile_q)
        pl.when(entry.opens_row)(lambda: clear_dq(total, queries))
        step.add_query_tile(row, Sums(dq=total))
        pl.when(entry.closes_row)(lambda: write_dq(dq, total, queries, step))
