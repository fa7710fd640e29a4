"""The split backward's dk and dv kernel: each key block sums over its live query blocks and GQA group."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from splash_attn.backends.tpu import layouts
from splash_attn.backends.tpu.backward_tile import BackwardPass, BackwardStep, Sums
from splash_attn.backends.tpu.grid import Grid
from splash_attn.backends.tpu.layouts import Block, tile_slice
from splash_attn.core.backend import Kernel, Settings


class KeyPair(NamedTuple):
    """Something of dk's and the same of dv's."""

    dk: Any
    dv: Any


def backward_dkv(backward: BackwardPass) -> tuple[jax.Array, jax.Array, tuple[jax.Array, ...]]:
    """dk, dv and the marked terms' gradients."""
    grid = backward.grid(Kernel.DKV)
    stored, terms = backward.call(grid, _kernel, **dkv_buffers(grid, backward.settings))
    return *restored_dkv(stored, grid, backward.settings), terms


def dkv_buffers(grid: Grid, settings: Settings) -> dict[str, KeyPair]:
    tiling, problem = grid.tiling, grid.tiling.problem
    sizes = settings.block_sizes
    forms = [(problem.head_dim, sizes.k_layout), (problem.head_dim_v, sizes.v_layout)]
    shapes = [
        (problem.batch, problem.kv_heads, *layouts.ordered(tiling.padded_kv_len, *form)) for form in forms
    ]
    return {
        "out_shape": KeyPair(*(jax.ShapeDtypeStruct(shape, problem.dtype) for shape in shapes)),
        "out_specs": KeyPair(*(grid.keys(*form) for form in forms)),
        "scratch": KeyPair(
            *(pltpu.VMEM((tiling.kv_heads, dim, tiling.block_kv), jnp.float32) for dim, _ in forms)
        ),
    }


def restored_dkv(stored: KeyPair, grid: Grid, settings: Settings) -> KeyPair:
    kv_len, sizes = grid.tiling.problem.kv_len, settings.block_sizes
    return KeyPair(
        layouts.restored(stored.dk, kv_len, sizes.k_layout),
        layouts.restored(stored.dv, kv_len, sizes.v_layout),
    )


@contextlib.contextmanager
def summing_dkv(step: BackwardStep, results: KeyPair, totals: KeyPair) -> Iterator[None]:
    """Clears the totals before a key block's first step, and writes them out after its last."""
    tiling, entry, sizes = step.walk.tiling, step.walk.step.entry, step.settings.block_sizes

    def clear(column: jax.Array) -> None:
        for total in totals:
            zeros = jnp.zeros((*total.shape[:2], tiling.tile_kv), jnp.float32)
            total[:, :, tile_slice(column, tiling.tile_kv)] = zeros

    def write(column: jax.Array) -> None:
        keys = tile_slice(column, tiling.tile_kv)
        for head in range(tiling.kv_heads):
            Block(results.dk, sizes.k_layout).write(head, keys, totals.dk[head, :, keys] * step.scoring.scale)
            Block(results.dv, sizes.v_layout).write(head, keys, totals.dv[head, :, keys])

    pl.when(entry.opens_row)(lambda: pl.loop(0, tiling.kv_tiles_per_block)(clear))
    yield
    pl.when(entry.closes_row)(lambda: pl.loop(0, tiling.kv_tiles_per_block)(write))


def _kernel(step: BackwardStep, results: KeyPair, totals: KeyPair) -> None:
    with summing_dkv(step, results, totals):
        step.walk.for_each_query_tile(lambda row: step.add_query_tile(row, Sums(None, *totals)))
