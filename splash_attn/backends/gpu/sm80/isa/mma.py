"""Matrix products on the tensor cores, by `mma.sync`, whose operands `ldmatrix` brings to a warp's registers.

Each of a warpgroup's four warps reads all of the right operand, and that traffic is what limits a product.
So one call serves several blocks of rows, with one read.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from splash_attn.backends.gpu import ptx
from splash_attn.backends.gpu.fragments import DEPTH, STRIP, WARP_ROWS
from splash_attn.backends.gpu.mods.threads import tile_of, tile_type
from splash_attn.backends.gpu.ptx import scalars
from splash_attn.backends.gpu.smem import (
    PANEL,
    PANEL_BYTES,
    PANELS,
    Matrix,
    address,
    byte_strides,
    product_on_host,
)

_SQUARE = 16
"""The side of what one `ldmatrix` reads, as four squares of 8."""
_RIGHT_WORDS = ("b0", "b1", "b2", "b3")

# Each lane names one row of one square of 8, by its row and its chunk of 16 bytes.
_DOWN_FIRST = "and.b32 row, lane, 15; shr.u32 chunk, lane, 4;"
_ACROSS_FIRST = """bfe.u32 row, lane, 4, 1; and.b32 chunk, lane, 7; mad.lo.u32 row, row, 8, chunk;
    bfe.u32 chunk, lane, 3, 1;"""
_OWN_ROWS = f"mad.lo.u32 row, warp, {WARP_ROWS}, row;"
_OWN_COLUMNS = f"mad.lo.u32 chunk, warp, {WARP_ROWS // STRIP}, chunk;"


def multiply(
    lefts: Sequence[Matrix | jax.Array], right: Matrix, plus: Sequence[jax.Array] = ()
) -> list[jax.Array]:
    """`left @ right + plus` in float32, for each of several blocks of 64 rows."""
    if right.interpret:
        products = [product_on_host(x if isinstance(x, Matrix) else (x,), right) for x in lefts]
        return list(map(jnp.add, products, plus)) if plus else products
    operands = [left.ref if isinstance(left, Matrix) else left.astype(right.ref.dtype) for left in lefts]
    left_type = PANELS if isinstance(lefts[0], Matrix) else plgpu.Layout.WGMMA
    inline = plgpu.inline_mgpu(
        arg_types=([left_type] * len(lefts), PANELS, [plgpu.Layout.WGMMA] * len(plus)),
        return_type=[tile_type(right.shape[1], jnp.float32)] * len(lefts),
    )
    shape = _Shape(*right.shape, isinstance(lefts[0], Matrix) and lefts[0].transposed, not right.transposed)
    return inline(functools.partial(_assemble, shape))(operands, right.ref, list(plus))


class _Shape(NamedTuple):
    depth: int
    width: int
    left_contracts_rows: bool
    right_contracts_rows: bool


def _assemble(shape: _Shape, _: Any, lefts: list[Any], right: ir.Value, plus: list[Any]) -> list[Any]:
    count, dtype = shape.width // 2, ir.MemRefType(right.type).element_type
    asm = ptx.Assembly(count * len(lefts), [value for tile in plus for value in scalars(tile)])
    lines = [
        ".reg .b32 thread, lane, warp, row, chunk, at, b<4>, a<16>, right, left<4>;",
        "mov.u32 thread, %tid.x; and.b32 lane, thread, 31; bfe.u32 warp, thread, 5, 2;",
        _DOWN_FIRST if shape.right_contracts_rows else _ACROSS_FIRST,
        _lane_address("right", asm.operand(address(right))),
    ]
    if in_smem := isinstance(lefts[0], ir.Value):
        lines += [_ACROSS_FIRST, _OWN_COLUMNS] if shape.left_contracts_rows else [_DOWN_FIRST, _OWN_ROWS]
        lines += [_lane_address(f"left{n}", asm.operand(address(left))) for n, left in enumerate(lefts)]
    for depth in range(0, shape.depth, DEPTH):
        if in_smem:
            words = [[f"a{4 * n + word}" for word in range(4)] for n in range(len(lefts))]
            lines += [
                _load(words[n], f"left{n}", left, depth, 0, shape.left_contracts_rows)
                for n, left in enumerate(lefts)
            ]
        else:
            pairs = (left.registers.flat[depth // 4 : depth // 4 + 4] for left in lefts)
            words = [[asm.operand(ptx.as_word(pair)) for pair in four] for four in pairs]
        for column in range(0, shape.width, _SQUARE):
            lines.append(_load(_RIGHT_WORDS, "right", right, depth, column, shape.right_contracts_rows))
            strips = range(min(_SQUARE, shape.width - column) // STRIP)
            for block, strip in itertools.product(range(len(lefts)), strips):
                first = block * count + column // 2 + 4 * strip
                sums = ptx.vector_of(f"${first + n}" for n in range(4))
                addend = sums if plus or depth else ptx.vector_of([ptx.float32(0)] * 4)
                lines.append(
                    f"mma.sync.aligned.m16n8k16.row.col.f32.{dtype}.{dtype}.f32 {sums}, "
                    f"{ptx.vector_of(words[block])}, {{b{2 * strip}, b{2 * strip + 1}}}, {addend};"
                )
    return [tile_of(values, jnp.float32) for values in itertools.batched(asm.run(lines), count)]


def _lane_address(name: str, base: str) -> str:
    return f"""and.b32 at, row, 7; xor.b32 at, at, chunk;
        mad.lo.u32 {name}, row, {PANEL_BYTES}, {base}; mad.lo.u32 {name}, at, 16, {name};"""


def _load(words: Sequence[str], start: str, ref: ir.Value, depth: int, side: int, transposes: bool) -> str:
    """A square's place in a panel shares no bits with the lane's own, so the swizzle combines them by XOR."""
    row, column = (depth, side) if transposes else (side, depth)
    panel, within = divmod(column, PANEL)
    offset = panel * byte_strides(ref)[1] + row * PANEL_BYTES
    instruction = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposes}.shared.b16"
    return f"xor.b32 at, {start}, {2 * within}; {instruction} {ptx.vector_of(words)}, [at + {offset}];"
