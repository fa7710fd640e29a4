"""Moves a tile of a bias, or of its gradient, between memory and the registers that hold scores."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from splash_attn.backends.gpu.fragments import STRIP
from splash_attn.backends.gpu.mods.threads import (
    PER_THREAD,
    WARP_ROWS,
    Seat,
    execute,
    offsets,
    pointer,
    tile_of,
    tile_type,
)
from splash_attn.backends.gpu.ptx import inline_asm, scalars
from splash_attn.backends.gpu.smem import (
    CHUNK_BYTES,
    PANEL_BYTES,
    PANELS,
    SWIZZLE_ROWS,
    Matrix,
    Ref,
    address,
    byte_strides,
)


def read(matrix: Matrix, seat: Seat) -> jax.Array:
    """The 64 rows of a matrix in shared memory, which may be transposed."""
    if matrix.interpret:
        return matrix.assemble(matrix.ref[...])[0]
    dtype, (_, width) = jnp.dtype(matrix.ref.dtype), matrix.shape
    if dtype.itemsize == 2:  # In `ldmatrix`, each lane names one row of one of four 8 x 8 squares.
        row, column = seat.warp * WARP_ROWS + (seat.lane & 8), (seat.lane >> 4) * STRIP
        row, column = (column, row) if matrix.transposed else (row, column)
        row += seat.lane & 7
    else:
        row, column = (seat.column, seat.tile_row) if matrix.transposed else (seat.tile_row, seat.column)
    panel, within = _swizzled(row, column * dtype.itemsize)
    first = panel * (matrix.height * PANEL_BYTES) + row * PANEL_BYTES + within
    inline = plgpu.inline_mgpu(arg_types=(PANELS, PER_THREAD), return_type=tile_type(width, dtype))
    return inline(functools.partial(_read, dtype, width, matrix.transposed))(matrix.ref, first)


def store(ref: Ref, tile: jax.Array) -> None:
    """To a window of an array in global memory."""
    if hasattr(plgpu, "store"):  # From JAX 0.12, a plain store must fill whole sectors, which 16 bits do not.
        plgpu.store(ref, tile, optimized=False)
    else:
        ref[...] = tile


def add(ref: Ref, tile: jax.Array, seat: Seat, row_length: int, in_pairs: bool) -> None:
    """Atomically, to a window of a float32 array in global memory."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), PER_THREAD, plgpu.Layout.WGMMA))
    def add(_: Any, ref: ir.Value, index: Any, values: Any) -> None:
        first, pairs = pointer(ref, scalars(index)[0]), itertools.batched(scalars(values), 2)
        for (down, across), pair in zip(offsets(tile.shape[1])[::2], pairs, strict=True):
            offset = 4 * (down * row_length + across)
            together = f"red.global.add.v2.f32 [$0 + {offset}], {{$1, $2}};"
            apart = f"red.global.add.f32 [$0 + {offset}], $1; red.global.add.f32 [$0 + {offset + 4}], $2;"
            execute(together if in_pairs else apart, "l,f,f", first, *pair)

    add(ref, seat.tile_row * row_length + seat.column, tile)


def _swizzled(row: Any, byte: Any) -> tuple[Any, Any]:
    """The panel that holds this byte of a row, and its place in that panel's row."""
    return byte >> 7, (byte & (PANEL_BYTES - 1)) ^ ((row & (SWIZZLE_ROWS - 1)) * CHUNK_BYTES)


def _read(dtype: Any, width: int, transposed: bool, _: Any, ref: ir.Value, first: Any) -> Any:
    int32, element = ir.IntegerType.get_signless(32), ir.MemRefType(ref.type).element_type
    start, (_, panel_bytes, *_) = arith.addi(address(ref), scalars(first)[0]), byte_strides(ref)

    def load(instruction: str, count: int, down: int, across: int) -> list[ir.Value]:
        # An offset shares no bits with the thread's own place, so the two swizzles combine by XOR.
        row, column = (across, down) if transposed else (down, across)
        panel, within = _swizzled(row, column * dtype.itemsize)
        flipped = arith.xori(start, mgpu.c(within + row % SWIZZLE_ROWS * PANEL_BYTES, int32))
        offset = panel * panel_bytes + (row - row % SWIZZLE_ROWS) * PANEL_BYTES
        text = f"{instruction} {{{', '.join(f'${n}' for n in range(count))}}}, [${count} + {offset}];"
        kind = llvm.StructType.get_literal([int32] * count) if count > 1 else int32
        found = inline_asm(text, "=r," * count + "r", [flipped], kind)
        words = [llvm.extractvalue(int32, found, [n]) for n in range(count)] if count > 1 else [found]
        if dtype.itemsize == 4:
            return [llvm.bitcast(element, word) for word in words]
        pairs = [llvm.bitcast(ir.VectorType.get((2,), element), word) for word in words]
        return [vector.extract(pair, [], [n]) for pair in pairs for n in range(2)]

    if dtype.itemsize == 2:
        instruction, count = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16", 4
    else:
        instruction, count = ("ld.shared.b32", 1) if transposed else ("ld.shared.v2.b32", 2)
    places = offsets(width)[:: count * 4 // dtype.itemsize]
    return tile_of([value for place in places for value in load(instruction, count, *place)], dtype)
