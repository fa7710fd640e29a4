"""Moves tiles between global memory and a block. All of its threads take part, 16 bytes each at a time.

An interpreted block is one warpgroup, which copies at once and so has nothing to wait for.
"""

from __future__ import annotations

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from splash_attn.backends.gpu import ptx
from splash_attn.backends.gpu.fragments import STRIP, WARP_ROWS
from splash_attn.backends.gpu.mods.threads import THREADS
from splash_attn.backends.gpu.operands import Corner
from splash_attn.backends.gpu.plan import Plan
from splash_attn.backends.gpu.ptx import scalars
from splash_attn.backends.gpu.smem import CHUNK_BYTES, PANEL_BYTES, PANELS, Matrix, Ref, address, byte_strides

_CHUNKS = PANEL_BYTES // CHUNK_BYTES


def load(plan: Plan, tile: Matrix, corner: Corner, length: Any = None, start: Any = None) -> None:
    """Starts to fill `tile`. The operand's rows before `start`, or past `length` or its end, become zeros."""
    _, end, _, dim = corner.operand.shape
    rows, columns = (end if length is None else jnp.minimum(length, end)) - corner.first, dim - corner.left
    skipped = 0 if start is None else start - corner.first
    _, panels, height, panel_width = tile.ref.shape
    if plan.interpret:
        numbers = jnp.arange(height)[:, None]
        at = (corner.first + numbers, corner.left + jnp.arange(panels * panel_width))
        values = corner.head_ref[...].at[at].get(mode="fill", fill_value=0)
        values = jnp.where((skipped <= numbers) & (numbers < rows), values, 0)
        tile.ref[...] = values.reshape(1, height, panels, panel_width).swapaxes(1, 2)
        return
    rows_a_pass, per_chunk = THREADS * plan.warpgroups // _CHUNKS, panel_width // _CHUNKS

    @plgpu.inline_mgpu(arg_types=(PANELS, ptx.READ_ONLY, [ptx.SCALAR] * 3))
    def copy(_: Any, tile: ir.Value, source: ir.Value, bounds: list[Any]) -> None:
        row_bytes, panel_bytes = byte_strides(source)[0], byte_strides(tile)[1]
        lines = [
            f""".reg .pred wide, live, own; .reg .b32 thread, row, chunk, to, bytes, rows, columns, skip;
            .reg .b64 from; mov.u32 thread, %tid.x; shr.u32 row, thread, 3; and.b32 chunk, thread, 7;
            mad.wide.u32 from, row, {row_bytes}, $1; mad.wide.u32 from, chunk, {CHUNK_BYTES}, from;
            sub.s32 rows, $2, row; sub.s32 skip, $4, row; mad.lo.s32 columns, chunk, {-per_chunk}, $3;
            and.b32 to, row, 7; xor.b32 to, to, chunk; mad.lo.u32 to, to, {CHUNK_BYTES}, $0;
            mad.lo.u32 to, row, {PANEL_BYTES}, to;"""
        ]
        for panel, top in itertools.product(range(panels), range(0, height, rows_a_pass)):
            lines.append(
                f"""setp.gt.s32 wide, columns, {panel * panel_width}; setp.gt.and.s32 live, rows, {top}, wide;
                {f"setp.le.and.s32 live, skip, {top}, live;" * (start is not None)}
                selp.u32 bytes, {CHUNK_BYTES}, 0, live; setp.lt.u32 own, row, {height - top};
                {"@own" * (top + rows_a_pass > height)} cp.async.cg.shared.global.L2::128B
                    [to + {panel * panel_bytes + top * PANEL_BYTES}],
                    [from + {panel * PANEL_BYTES + top * row_bytes}], {CHUNK_BYTES}, bytes;"""
            )
        operands = [address(tile), mgpu.utils.memref_ptr(source), *(x.registers.item() for x in bounds)]
        ptx.inline_asm("{\n" + "\n".join(lines) + "\n}", "r,l,r,r,r", operands)

    copy(tile.ref, corner.window(0, 0, (height, panel_width)), [*map(jnp.int32, (rows, columns, skipped))])


def load_vectors(plan: Plan, vectors: Ref, source: Ref) -> None:
    """Starts to copy a few float32 rows, which take at most one chunk from each thread of a warpgroup."""
    if plan.interpret:
        vectors[...] = source[...]
        return
    count, chunks = vectors.shape[0], vectors.shape[1] * 4 // CHUNK_BYTES

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), ptx.READ_ONLY))
    def copy(_: Any, vectors: ir.Value, source: ir.Value) -> None:
        text = f"""{{ .reg .pred own; .reg .b32 thread, row, chunk, to; .reg .b64 from;
            mov.u32 thread, %tid.x; setp.lt.u32 own, thread, {count * chunks};
            div.u32 row, thread, {chunks}; rem.u32 chunk, thread, {chunks};
            mad.wide.u32 from, row, {byte_strides(source)[0]}, $1;
            mad.wide.u32 from, chunk, {CHUNK_BYTES}, from; mad.lo.u32 to, thread, {CHUNK_BYTES}, $0;
            @own cp.async.cg.shared.global [to], [from], {CHUNK_BYTES}; }}"""
        ptx.inline_asm(text, "r,l", [address(vectors), mgpu.utils.memref_ptr(source)])

    copy(vectors, source)


def commit(plan: Plan) -> None:
    """Closes a group of the loads since the last, which may be none."""
    if not plan.interpret:
        ptx.run("cp.async.commit_group;")


def wait(plan: Plan, in_flight: int) -> None:
    """Until all but the last groups have arrived, and every thread of the block has come this far."""
    if not plan.interpret:
        ptx.run(f"cp.async.wait_group {in_flight};")
    sync(plan)


def sync(plan: Plan) -> None:
    """A barrier for the block, which its warpgroups may reach by different paths."""
    if not plan.interpret:
        ptx.run(f"barrier.sync 0, {THREADS * plan.warpgroups};")


def store(plan: Plan, value: jax.Array, corner: Corner) -> None:
    """Writes a warpgroup's tile from its registers, but for what lies past the operand's ends."""
    whole, (height, width) = corner.head_ref, value.shape
    value = value.astype(whole.dtype)
    if plan.interpret:
        whole[...] = whole[...].at[corner.first + jnp.arange(height)].set(value, mode="drop")
        return
    is_narrow = value.dtype.itemsize == 2

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), [ptx.SCALAR] * 2, plgpu.Layout.WGMMA))
    def write(_: Any, window: ir.Value, room: list[Any], tile: Any) -> None:
        row_bytes = byte_strides(window)[0]
        words = list(map(ptx.as_word, tile.registers.flat if is_narrow else scalars(tile)))
        lines = [
            f""".reg .pred odd, live<2>, keeps; .reg .b32 thread, row, pair, x, y, columns; .reg .b64 to;
            mov.u32 thread, %tid.x; bfe.u32 x, thread, 5, 2; bfe.u32 row, thread, 2, 3;
            and.b32 pair, thread, 3; mad.lo.u32 row, x, {WARP_ROWS}, row;
            mad.wide.u32 to, row, {row_bytes}, $0; setp.lt.s32 live0, row, $1;
            add.s32 row, row, 8; setp.lt.s32 live1, row, $1;"""
        ]
        lines += _narrow_stores(width, row_bytes) if is_narrow else _wide_stores(width, row_bytes)
        operands = [mgpu.utils.memref_ptr(window), *(x.registers.item() for x in room), *words]
        ptx.inline_asm("{\n" + "\n".join(lines) + "\n}", "l,r,r" + ",r" * len(words), operands)

    room = [
        jnp.int32(end - first) for end, first in zip(whole.shape, (corner.first, corner.left), strict=True)
    ]
    write(corner.window(0, 0, value.shape), room, value)


def _wide_stores(width: int, row_bytes: int) -> list[str]:
    lines = ["mad.wide.u32 to, pair, 8, to;"]
    for number, (strip, half) in enumerate(itertools.product(range(width // STRIP), range(2))):
        offset, pair = 8 * half * row_bytes + 4 * STRIP * strip, f"{{${3 + 2 * number}, ${4 + 2 * number}}}"
        lines.append(
            f"""setp.gt.and.s32 keeps, $2, {STRIP * strip}, live{half};
            @keeps st.global.v2.b32 [to + {offset}], {pair};"""
        )
    return lines


def _narrow_stores(width: int, row_bytes: int) -> list[str]:
    """Neighbouring lanes trade halves of two strips, so that four of them write a sector of 32 bytes."""
    lines = [
        f"""and.b32 x, pair, 1; setp.eq.u32 odd, x, 1; mad.wide.u32 to, x, 16, to;
        mad.lo.s32 columns, x, {-STRIP}, $2; shr.u32 x, pair, 1; mad.wide.u32 to, x, 8, to;"""
    ]
    strips = width // STRIP
    for strip, half in itertools.product(range(0, strips, 2), range(2)):
        left, right = (f"${3 + 2 * min(each, strips - 1) + half}" for each in (strip, strip + 1))
        lines.append(
            f"""selp.b32 x, {left}, {right}, odd; shfl.sync.bfly.b32 y, x, 1, 31, 0xffffffff;
            selp.b32 x, y, {left}, odd; selp.b32 y, {right}, y, odd;
            setp.gt.and.s32 keeps, columns, {STRIP * strip}, live{half};
            @keeps st.global.v2.b32 [to + {8 * half * row_bytes + 2 * STRIP * strip}], {{x, y}};"""
        )
    return lines
