"""Passes of one warp over the first `count` rows of a matrix in global memory, within 32 registers.

They are in PTX because Pallas gives a single warp only scalars. Each lane moves 16 bytes at a time.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp

from splash_attn.backends.hopper import ptx
from splash_attn.backends.hopper.smem import Ref

_LANES = 32
_PTX_TYPES = {"bfloat16": "bf16", "float16": "f16"}
_LANE = ".reg .pred more; .reg .b32 lane; mov.u32 lane, %laneid;"


def zero(rows: Ref, count: jax.Array) -> None:
    """`rows` are float32 and contiguous."""
    text = f"""{_LANE} .reg .b32 left; .reg .b64 to;
        mul.lo.s32 left, $1, {rows.shape[1] // 4}; sub.s32 left, left, lane; mad.wide.u32 to, lane, 16, $0;
    NEXT:
        setp.gt.s32 more, left, 0; @more st.global.v4.b32 [to], {{0, 0, 0, 0}};
        add.s64 to, to, {16 * _LANES}; sub.s32 left, left, {_LANES};
        vote.sync.any.pred more, more, 0xffffffff; @more bra.uni NEXT;"""
    ptx.run(text, rows, count)


def subtract_dots(totals: Ref, left: Ref, right: Ref, count: jax.Array) -> None:
    """`totals[row] -= left[row] @ right[row]`. Neighbouring lanes share a row, and two rows are in flight."""
    busy = left.shape[1] // 8
    sharing = 1 << (busy - 1).bit_length()
    rows, stride, kind = _LANES // sharing, _row_bytes(left), _PTX_TYPES[jnp.dtype(left.dtype).name]

    def load(n: int) -> str:
        return f"""setp.gt.and.s32 live{n}, remaining, {n * rows}, busy;
        @live{n} ld.global.nc.L1::no_allocate.v4.b32 {_words("a", n)}, [from_left];
        @live{n} ld.global.nc.L1::no_allocate.v4.b32 {_words("b", n)}, [from_right];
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

    text = f"""{_LANE} .reg .pred busy, leads, live<2>; .reg .b32 row, column, remaining, a<8>, b<8>;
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


def cast(result: Ref, rows: Ref, factor: float, count: jax.Array) -> None:
    """`result = factor * rows`, from contiguous float32 to 16 bits, with four loads in flight."""
    dim, kind = rows.shape[1], _PTX_TYPES[jnp.dtype(result.dtype).name]

    def load(n: int) -> str:
        return f"""add.s32 place, piece, {n * _LANES}; setp.lt.s32 live{n}, place, end;
        @live{n} ld.global.cg.v4.f32 {_words("x", n)}, [from + {16 * n * _LANES}];"""

    def store(n: int) -> str:
        a, b, c, d = names = [f"x{4 * n + word}" for word in range(4)]
        return f"""{"".join(f"mul.f32 {name}, {name}, {ptx.float32(factor)};" for name in names)}
        cvt.rn.{kind}x2.f32 low, {b}, {a}; cvt.rn.{kind}x2.f32 high, {d}, {c};
        add.s32 place, piece, {n * _LANES}; mad.wide.u32 to, place, 8, $0;
        div.u32 place, place, {dim // 4}; mad.wide.u32 to, place, {_row_bytes(result) - 2 * dim}, to;
        @live{n} st.global.v2.b32 [to], {{low, high}};"""

    text = f"""{_LANE} .reg .pred live<4>; .reg .b32 piece, place, end, low, high; .reg .f32 x<16>;
        .reg .b64 from, to;
        mov.u32 piece, lane; mul.lo.s32 end, $2, {dim // 4}; mad.wide.u32 from, lane, 16, $1;
    NEXT:
        .pragma "nounroll";
        {" ".join([*map(load, range(4)), *map(store, range(4))])}
        add.s64 from, from, {64 * _LANES}; add.s32 piece, piece, {4 * _LANES};
        setp.lt.s32 more, piece, end; vote.sync.any.pred more, more, 0xffffffff; @more bra.uni NEXT;"""
    ptx.run(text, result, rows, count)


def _row_bytes(rows: Ref) -> int:
    """From one row to the next, of one head of a 16-bit `[batch, seq, heads, dim]`."""
    *_, heads, dim = rows.ref.shape
    return 2 * heads * dim


def _words(name: str, number: int) -> str:
    return "{" + ", ".join(f"{name}{4 * number + word}" for word in range(4)) + "}"
