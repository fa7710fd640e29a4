"""The float32 dq of `dq_any_order`, where pre- and postprocessing keeps it within the kernel.

It is `[batch, heads, seq, dim]`, but each 16 rows are in the order of a warp's registers. So a warp adds its
part of a product with 16-byte stores and one plain copy, and waits for no other warp. Each strip of 8 columns
has four lines of 128 bytes, one for each pair of columns. A line holds that pair of rows `r` and `r + 8` at
place `r ^ 2 * line`, which spreads a store over all the banks of shared memory.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from splash_attn.backends.gpu import ptx
from splash_attn.backends.gpu.fragments import STRIP, WARP_ROWS
from splash_attn.backends.gpu.ptx import inline_asm
from splash_attn.backends.gpu.sm90.bwd.row_passes import LANE, LANES, row_bytes
from splash_attn.backends.gpu.smem import PANELS, Matrix, Ref, address
from splash_attn.support.rounding import round_up

_STRIP_BYTES = 4 * WARP_ROWS * STRIP
_LINE_BYTES = 128
_WARP_STAGING_BYTES = 4096  # For a product of 64 columns. Four of them take two panels.


def type_of(q_shape: tuple[int, int, int, int]) -> jax.ShapeDtypeStruct:
    batch, q_len, heads, dim = q_shape
    return jax.ShapeDtypeStruct((batch, heads, round_up(q_len, WARP_ROWS), dim), jnp.float32)


def add(
    rows: Ref, count: jax.Array, left: int, product: jax.Array, staging: Matrix, number: jax.Array
) -> None:
    """Adds a warpgroup's `product` to the first `count` of `rows`, from column `left` on.

    Products take turns in `staging`, so `number` must count them, at least modulo 2.
    """
    strips, turns = product.shape[1] // STRIP, staging.ref.shape[0] // 2
    stores = (
        f"st.shared.v4.f32 [place + {strip * _STRIP_BYTES}], {ptx.words('$', strip + 1)};"
        for strip in range(strips)
    )
    text = f"""{{ {LANE} .reg .pred copies; .reg .b32 warp, staged, line, place; .reg .b64 to;
        mov.u32 warp, %tid.x; bfe.u32 warp, warp, 5, 2; rem.u32 staged, $3, {turns};
        mad.lo.u32 staged, staged, 4, warp; mad.lo.u32 staged, staged, {_WARP_STAGING_BYTES}, $2;
        and.b32 line, lane, 3; shr.u32 place, lane, 2; mul.lo.u32 line, line, 10; xor.b32 place, place, line;
        mad.lo.u32 place, place, 16, staged;
        cp.async.bulk.wait_group.read {turns - 1}; bar.warp.sync 0xffffffff;
        {" ".join(stores)}
        fence.proxy.async.shared::cta; bar.warp.sync 0xffffffff;
        mul.lo.u32 warp, warp, {WARP_ROWS}; mad.wide.u32 to, warp, {4 * rows.shape[1]}, $0;
        setp.eq.u32 copies, lane, 0; setp.lt.and.s32 copies, warp, $1, copies;
        @copies cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32
            [to + {left // STRIP * _STRIP_BYTES}], [staged], {strips * _STRIP_BYTES};
        cp.async.bulk.commit_group; }}"""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), ptx.SCALAR, PANELS, ptx.SCALAR, plgpu.Layout.WGMMA))
    def assemble(_: Any, rows: ir.Value, count: Any, staging: ir.Value, number: Any, product: Any) -> None:
        values = ptx.scalars(product)
        places = (
            mgpu.utils.memref_ptr(rows),
            count.registers.item(),
            address(staging),
            number.registers.item(),
        )
        constraints = "l,r,r,r" + ",f" * len(values)
        inline_asm(text, constraints, [*places, *values])

    assemble(rows, count, staging.ref, number, product)


def zero(rows: Ref, count: jax.Array) -> None:
    """For one warp, as `cast` is."""
    text = f"""{LANE} .reg .b32 left; .reg .b64 to;
        add.s32 left, $1, {WARP_ROWS - 1}; and.b32 left, left, {-WARP_ROWS};
        mul.lo.s32 left, left, {rows.shape[1] // 4}; mad.wide.u32 to, lane, 16, $0;
    NEXT:
        st.global.v4.b32 [to], {{0, 0, 0, 0}};
        add.s64 to, to, {16 * LANES}; sub.s32 left, left, {LANES};
        setp.gt.s32 more, left, 0; @more bra.uni NEXT;"""
    ptx.run(text, rows, count)


def cast(result: Ref, rows: Ref, factor: float, count: jax.Array) -> None:
    """`result = factor * rows`, in 16 bits and in plain order. A lane takes two rows of a strip at a time."""
    strips, kind, stride = rows.shape[1] // STRIP, ptx.TYPES[result.dtype.name], row_bytes(result)

    def load(line: int) -> str:
        return f"""xor.b64 to, from, {32 * line};
        @live ld.global.cg.v4.f32 {ptx.words("x", line)}, [to + {line * _LINE_BYTES}];"""

    def store(half: int) -> str:
        pairs = [(f"x{4 * line + 2 * half}", f"x{4 * line + 2 * half + 1}") for line in range(4)]
        rounded = (
            f"""mul.f32 {a}, {a}, {ptx.float32(factor)}; mul.f32 {b}, {b}, {ptx.float32(factor)};
            cvt.rn.{kind}x2.f32 y{number}, {b}, {a};"""
            for number, (a, b) in enumerate(pairs)
        )
        return f"""{"".join(rounded)} setp.gt.s32 live, remaining, {8 * half};
        @live st.global.v4.b32 [to + {8 * half * stride}], {ptx.words("y", 0)};"""

    # Only `piece` and the operands outlive a round, since the warp has 32 registers.
    text = f"""{LANE} .reg .pred live; .reg .b32 piece, strip, row, remaining, y<4>; .reg .f32 x<16>;
        .reg .b64 from, to; mov.u32 piece, lane;
        add.s32 row, $2, {WARP_ROWS - 1}; and.b32 row, row, {-WARP_ROWS};
        mul.lo.u32 row, row, {4 * rows.shape[1]}; elect.sync _|live, 0xffffffff;
        @live cp.async.bulk.prefetch.L2.global [$1], row;
    NEXT:
        .pragma "nounroll";
        shr.u32 strip, piece, 3; div.u32 y0, strip, {strips}; and.b32 y1, piece, 7;
        mad.lo.u32 row, y0, {WARP_ROWS}, y1; sub.s32 remaining, $2, row; setp.gt.s32 live, remaining, 0;
        vote.sync.any.pred more, live, 0xffffffff;
        mad.lo.u32 y1, strip, {_STRIP_BYTES // 16}, y1; mad.wide.u32 from, y1, 16, $1;
        {" ".join(map(load, range(4)))}
        rem.u32 strip, strip, {strips}; mad.wide.u32 to, strip, 16, $0; mad.wide.u32 to, row, {stride}, to;
        {store(0)} {store(1)}
        add.s32 piece, piece, {LANES}; @more bra.uni NEXT;"""
    ptx.run(text, result, rows, count)
