"""A pass of one warp over the first `count` rows of a matrix in global memory, within 32 registers.

It is in PTX, as those of `dq_sums` are, because Pallas gives a single warp only scalars. Each lane moves
16 bytes at a time.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp

from splash_attn.backends.hopper import ptx
from splash_attn.backends.hopper.smem import Ref

LANES = 32
LANE = ".reg .pred more; .reg .b32 lane; mov.u32 lane, %laneid;"


def subtract_dots(totals: Ref, left: Ref, right: Ref, count: jax.Array) -> None:
    """`totals[row] -= left[row] @ right[row]`. Neighbouring lanes share a row, and two rows are in flight."""
    busy = left.shape[1] // 8
    sharing = 1 << (busy - 1).bit_length()
    rows, stride, kind = LANES // sharing, row_bytes(left), ptx_type(left)

    def load(n: int) -> str:
        return f"""setp.gt.and.s32 live{n}, remaining, {n * rows}, busy;
        @live{n} ld.global.nc.L1::no_allocate.v4.b32 {words("a", n)}, [from_left];
        @live{n} ld.global.nc.L1::no_allocate.v4.b32 {words("b", n)}, [from_right];
        add.s64 from_left, from_left, {rows * stride}; add.s64 from_right, from_right, {rows * stride};"""

    def reduce(n: int) -> str:
        products = "".join(
            f"""mov.b32 {{a_low, a_high}}, a{word}; mov.b32 {{b_low, b_high}}, b{word};
            cvt.f32.{kind} x, a_low; cvt.f32.{kind} y, b_low; fma.rn.f32 dot, x, y, dot;
            cvt.f32.{kind} x, a_high; cvt.f32.{kind} y, b_high; fma.rn.f32 dot, x, y, dot;"""
            for word in range(4 * n, 4 * n + 4)
        )
        sums = "".join(
            f"shfl.sync.bfly.b32 x, dot, {1 << bit}, 31, 0xffffffff; add.f32 dot, dot, x;"
            for bit in range(sharing.bit_length() - 1)
        )
        return f"""mov.f32 dot, 0.0; {products} selp.f32 dot, dot, 0.0, live{n}; {sums} neg.f32 dot, dot;
        and.pred live{n}, live{n}, leads; @live{n} red.global.add.f32 [to + {4 * n * rows}], dot;"""

    text = f"""{LANE} .reg .pred busy, leads, live<2>; .reg .b32 row, column, remaining, a<8>, b<8>;
        .reg .b16 a_low, a_high, b_low, b_high; .reg .f32 x, y, dot;
        .reg .b64 offset, from_left, from_right, to;
        div.u32 row, lane, {sharing}; rem.u32 column, lane, {sharing}; sub.s32 remaining, $3, row;
        setp.lt.u32 busy, column, {busy}; setp.eq.u32 leads, column, 0; mad.wide.u32 to, row, 4, $0;
        mul.wide.u32 offset, row, {stride}; mad.wide.u32 offset, column, 16, offset;
        add.s64 from_left, $1, offset; add.s64 from_right, $2, offset;
    NEXT:
        .pragma "nounroll";
        {load(0)} {load(1)} {reduce(0)} {reduce(1)}
        add.s64 to, to, {8 * rows}; sub.s32 remaining, remaining, {2 * rows};
        setp.gt.s32 more, remaining, 0; vote.sync.any.pred more, more, 0xffffffff; @more bra.uni NEXT;"""
    ptx.run(text, totals, left, right, count)


def ptx_type(rows: Ref) -> str:
    return {"bfloat16": "bf16", "float16": "f16"}[jnp.dtype(rows.dtype).name]


def row_bytes(rows: Ref) -> int:
    """From one row to the next, of one head of a 16-bit `[batch, seq, heads, dim]`."""
    *_, heads, dim = rows.ref.shape
    return 2 * heads * dim


def words(name: str, number: int) -> str:
    return "{" + ", ".join(f"{name}{4 * number + word}" for word in range(4)) + "}"
