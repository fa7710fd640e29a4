"""The fused backward kernel: the dk and dv kernel, which also sums dq from the same weights.

A query block that meets several key blocks carries its float32 sum between them through HBM. When one
block holds all the keys, that buffer does not exist.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from splash_attn.backends.tpu import layouts
from splash_attn.backends.tpu.backward_dkv import KeyPair, dkv_buffers, restored_dkv, summing_dkv
from splash_attn.backends.tpu.backward_dq import clear_dq, dq_shape, dq_sum, write_dq
from splash_attn.backends.tpu.backward_tile import BackwardPass, BackwardStep, Sums
from splash_attn.backends.tpu.layouts import tile_slice
from splash_attn.core.backend import Gradients, Kernel


class _Results(NamedTuple):
    dq: Any
    dkv: KeyPair
    carried_dq: Any


class _Scratch(NamedTuple):
    dq: Any
    dkv: KeyPair
    copied: Any


def backward_fused(backward: BackwardPass) -> Gradients:
    grid, settings = backward.grid(Kernel.FUSED), backward.settings
    tiling, problem, layout = grid.tiling, grid.tiling.problem, settings.block_sizes.q_layout
    dkv, total = dkv_buffers(grid, settings), dq_sum(tiling)
    carried = carried_spec = copied = None
    if tiling.kv_blocks > 1:
        blocks = (problem.batch, problem.q_heads // tiling.heads, tiling.q_blocks)
        carried = jax.ShapeDtypeStruct((*blocks, *total.shape), jnp.float32)
        carried_spec, copied = pl.BlockSpec(memory_space=pltpu.HBM), pltpu.SemaphoreType.DMA(())
    results, terms = backward.call(
        grid,
        _kernel,
        out_shape=_Results(dq_shape(tiling, settings), dkv["out_shape"], carried),
        out_specs=_Results(
            grid.queries(problem.head_dim, layout, when_closed=True), dkv["out_specs"], carried_spec
        ),
        scratch=_Scratch(total, dkv["scratch"], copied),
    )
    return Gradients(
        layouts.restored(results.dq, problem.q_len, layout), *restored_dkv(results.dkv, grid, settings), terms
    )


def _kernel(step: BackwardStep, results: _Results, scratch: _Scratch) -> None:
    place, entry = step.walk.step, step.walk.step.entry

    def carry(*, load: bool) -> None:
        if results.carried_dq is not None:
            in_hbm = results.carried_dq.at[place.batch, place.q_heads, place.q_block]
            source, target = (in_hbm, scratch.dq) if load else (scratch.dq, in_hbm)
            copy = pltpu.make_async_copy(source, target, scratch.copied)
            copy.start()
            copy.wait()

    def query_tile(row: jax.Array) -> None:
        queries = tile_slice(row, step.walk.tiling.tile_q)
        pl.when(entry.opens_column)(lambda: clear_dq(scratch.dq, queries))
        step.add_query_tile(row, Sums(scratch.dq, *scratch.dkv))
        pl.when(entry.closes_column)(lambda: write_dq(results.dq, scratch.dq, queries, step))

    with summing_dkv(step, results.dkv, scratch.dkv):
        pl.when(~entry.opens_column)(lambda: carry(load=True))
        step.walk.for_each_query_tile(query_tile)
        pl.when(~entry.closes_column)(lambda: carry(load=False))
