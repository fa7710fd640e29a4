"""The float32 dq of the fused backward, to which every tile of keys adds atomically.

It lies in pieces of 64 rows by one panel, each in the order of the threads' registers, so that a warp's
addition covers one whole cache line.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from splash_attn.backends.gpu.fragments import ROWS, STRIP, WARP_ROWS
from splash_attn.backends.gpu.mods.terms import Place
from splash_attn.backends.gpu.mods.threads import WARP, Threads
from splash_attn.backends.gpu.sm80.config.plan import AmperePlan
from splash_attn.backends.gpu.sm80.isa import mma
from splash_attn.backends.gpu.smem import PANEL, Matrix, Ref
from splash_attn.backends.gpu.tile_scheduler import divide
from splash_attn.support.rounding import round_up, tile_count


def zeros(plan: AmperePlan, batch: int, q_len: int, heads: int) -> jax.Array:
    pieces = round_up(q_len, plan.block_q) // ROWS, tile_count(plan.head_dim, PANEL)
    return jnp.zeros((batch, heads, *pieces, ROWS * PANEL), jnp.float32)


def add(plan: AmperePlan, sums: Ref, place: Place, ds: Matrix, k: Matrix) -> None:
    """Adds `ds.T @ k` to the queries from `place` on. The warpgroups take its pieces in turn."""
    panels, threads = tile_count(plan.head_dim, PANEL), Threads(bool(plan.interpret))
    count = plan.block_q // ROWS * panels

    def add_piece(piece: Any) -> None:
        block, panel = divmod(piece, panels) if isinstance(piece, int) else divide(piece, panels)
        total: list[jax.Array] = []
        for keys in range(plan.row_blocks):
            total = mma.multiply([ds[keys].columns(block, ROWS).T], k[keys].columns(panel, PANEL), total)
        seat, ref = threads.seat(), sums.at[place.batch, place.head, divide(place.first, ROWS)[0] + block]
        first = seat.warp * (WARP_ROWS * PANEL) + seat.lane
        threads.add(ref.at[panel], first, list(threads.split(*total).values()))

    for first in range(0, count, plan.warpgroups):
        piece = first if plan.warpgroups == 1 else first + lax.axis_index("warpgroup")
        pl.when(first + plan.warpgroups <= count or piece < count)(functools.partial(add_piece, piece))


def as_rows(sums: jax.Array) -> jax.Array:
    """`[batch, seq, heads, dim]`, with padding."""
    batch, heads, blocks, panels, _ = sums.shape
    # A piece's axes are the warp; a register's strip, half and column; and a lane's row and pair.
    sums = sums.reshape(batch, heads, blocks, panels, ROWS // WARP_ROWS, -1, 2, 2, STRIP, WARP // STRIP)
    return sums.transpose(0, 2, 4, 6, 8, 1, 3, 5, 9, 7).reshape(batch, blocks * ROWS, heads, panels * PANEL)
