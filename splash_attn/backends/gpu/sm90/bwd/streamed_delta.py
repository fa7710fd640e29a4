"""How the dq kernel finds `delta`, each row's output times its cotangent, with no shared memory of its own.

An item's first steps bring its rows of the output, in the slots of the values and of the keys.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.backends.gpu.fragments import PER_ROW, ROWS, diagonal
from splash_attn.backends.gpu.operands import Operand
from splash_attn.backends.gpu.query_rows import Queries
from splash_attn.backends.gpu.sm90.config.plan import HopperPlan
from splash_attn.backends.gpu.sm90.isa import wgmma
from splash_attn.backends.gpu.sm90.streamed_keys import Scratch
from splash_attn.backends.gpu.smem import Matrix
from splash_attn.backends.gpu.tile_scheduler import Item


class _Piece(NamedTuple):
    """As many rows of one of an item's blocks as a slot holds."""

    block: int
    top: int


def load_out(plan: HopperPlan, scratch: Scratch, item: Item, out: Operand, slot: jax.Array) -> jax.Array:
    """Returns the slot of the item's first keys."""
    for pieces in _steps(plan):
        for pipe, piece in itertools.zip_longest(scratch.streamed, pieces):
            if piece is None:
                pipe.skip(slot)
            else:
                corner = Queries.of(plan, item, piece.block).corner(out)
                pipe.load(slot, corner._replace(first=corner.first + piece.top))
        slot = scratch.keys.after(slot)
    return slot


def find_delta(
    plan: HopperPlan, scratch: Scratch, block: Any, d_out: Matrix, slot: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """For this warpgroup's `block` of rows. Also returns the slot of the item's first keys."""

    def add_own(own: int, arrived: list[tuple[_Piece, Matrix]], total: jax.Array) -> jax.Array:
        for piece, out in arrived:
            if piece.block == own:
                rows = out.rows(0, min(out.height, ROWS - piece.top)).columns(0, d_out.width)
                total += diagonal(wgmma.multiply(d_out, rows.T).wait(), piece.top)
        return total

    total = plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), PER_ROW)
    for pieces in _steps(plan):
        arrived = list(zip(pieces, [pipe.wait(slot)[0] for pipe in scratch.streamed], strict=False))
        branches = [functools.partial(add_own, own, arrived) for own in range(plan.row_blocks)]
        total = lax.switch(block, branches, total)
        for pipe in scratch.streamed:
            pipe.release(slot)
        slot = scratch.keys.after(slot)
    return total, slot


def _steps(plan: HopperPlan) -> list[tuple[_Piece, ...]]:
    pieces = itertools.product(range(plan.row_blocks), range(0, ROWS, plan.block_kv))
    fits_with_keys = plan.head_dim >= plan.head_dim_v
    return list(itertools.batched(itertools.starmap(_Piece, pieces), 1 + fits_with_keys))
