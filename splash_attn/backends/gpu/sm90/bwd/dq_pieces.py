"""How the fused kernel cuts a step's dq into products that few registers can hold."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from splash_attn.backends.gpu.fragments import ROWS
from splash_attn.backends.gpu.plan import Plan
from splash_attn.backends.gpu.sm90.isa import wgmma
from splash_attn.backends.gpu.smem import PANEL, Matrix


class Piece(NamedTuple):
    """What one product makes of a tile of dq: a block of 64 rows, and up to 64 columns."""

    block: int
    left: int
    width: int

    @classmethod
    def all_of(cls, plan: Plan) -> list[Piece]:
        corners = itertools.product(range(plan.block_q // ROWS), range(0, plan.head_dim, PANEL))
        return [cls(block, left, min(PANEL, plan.head_dim - left)) for block, left in corners]

    def issue(self, ds: Matrix, k: Matrix) -> wgmma.Product:
        """`ds` is the scores' cotangents, with keys on rows."""
        return wgmma.multiply(ds.columns(self.block, ROWS).T, k.columns(self.left // PANEL, self.width))
