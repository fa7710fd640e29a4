"""A tile of scores as its 128 threads hold it, and the instructions that work on one thread's values.

In every strip of 8 columns, a thread has two neighbouring columns of two rows that are 8 apart. Here an
array of 128 values stands for one register of each thread. The interpreter gets the same results by indexing.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from splash_attn.backends.gpu.fragments import ROWS, STRIP, WARP_ROWS
from splash_attn.backends.gpu.ptx import READ_ONLY, inline_asm, scalars
from splash_attn.backends.gpu.smem import Ref

THREADS = 128
WARP = 32
PER_THREAD = plgpu.Layout.WG_STRIDED((THREADS,), vec_size=1)
_BY_REGISTER = (3, 1, 5, 0, 2, 4)
"""A tile's axes are the warp, half, row, strip, pair and column. This puts a register's three first."""

type Offset = tuple[int, int]
"""Rows and columns from a thread's first value."""


def offsets(width: int) -> list[Offset]:
    """Those of each thread's values, in the order of its registers."""
    corners = itertools.product(range(0, width, STRIP), (0, STRIP), (0, 1))
    return [(down, left + across) for left, down, across in corners]


class Seat(NamedTuple):
    """Where each thread's first value lies."""

    warp: Any
    row: Any
    """Among the warp's first 8."""
    pair: Any
    """Which of a strip's four pairs of columns."""

    @classmethod
    def of(cls, thread: Any) -> Seat:
        return cls(thread >> 5, (thread >> 2) & 7, thread & 3)

    @property
    def tile_row(self) -> Any:
        return self.warp * WARP_ROWS + self.row

    @property
    def column(self) -> Any:
        return self.pair * 2

    @property
    def lane(self) -> Any:
        return self.row * 4 + self.pair


@dataclasses.dataclass(frozen=True)
class Threads:
    interpret: bool

    def seat(self) -> Seat:
        if self.interpret:
            return Seat.of(jnp.arange(THREADS, dtype=jnp.int32))
        return Seat.of(plgpu.inline_mgpu(return_type=_register_type(jnp.int32))(_thread_number)())

    def split(self, tile: jax.Array) -> dict[Offset, jax.Array]:
        places, signed = offsets(tile.shape[1]), _signedness(tile.dtype)
        if self.interpret:
            registers = tile.reshape(4, 2, STRIP, -1, 4, 2).transpose(_BY_REGISTER).reshape(-1, THREADS)
            return dict(zip(places, registers, strict=True))
        types = [_register_type(tile.dtype)] * len(places)
        inline = plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA,), return_type=types)
        return dict(
            zip(places, inline(lambda _, x: [_register(y, signed) for y in scalars(x)])(tile), strict=True)
        )

    def join(self, value_at: Callable[[int, int], jax.Array], width: int) -> jax.Array:
        """The tile in which each thread holds `value_at(*offset)`."""
        values = [value_at(*offset) for offset in offsets(width)]
        dtype = values[0].dtype
        if self.interpret:
            registers = jnp.stack(values).reshape(-1, 2, 2, 4, STRIP, 4)
            return registers.transpose(np.argsort(_BY_REGISTER).tolist()).reshape(ROWS, width)
        inline = plgpu.inline_mgpu(
            arg_types=([PER_THREAD] * len(values),), return_type=tile_type(width, dtype)
        )
        return inline(lambda _, values: tile_of([scalars(x)[0] for x in values], dtype))(values)

    def shuffle(self, value: jax.Array, lane: jax.Array) -> jax.Array:
        """The float32 `value` of that lane of the same warp."""
        if self.interpret:
            return value[self.seat().warp * WARP + lane]

        @plgpu.inline_mgpu(arg_types=(PER_THREAD, PER_THREAD), return_type=_register_type(jnp.float32))
        def shuffle(_: Any, value: Any, lane: Any) -> Any:
            text, operands = (
                "shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;",
                [*scalars(value), *scalars(lane)],
            )
            return _register(inline_asm(text, "=f,f,r", operands, ir.F32Type.get()))

        return shuffle(value, lane)

    def gather(self, ref: Ref, index: jax.Array, steps: Sequence[int]) -> dict[int, jax.Array]:
        """`ref.ravel()[index + step]` for each step, from shared or global memory."""
        if self.interpret:
            return dict(
                zip(steps, ref[...].ravel()[jnp.stack([index + step for step in steps])], strict=True)
            )
        signed, types = _signedness(ref.dtype), [_register_type(ref.dtype)] * len(steps)

        @plgpu.inline_mgpu(arg_types=(READ_ONLY, PER_THREAD), return_type=types)
        def gather(_: Any, ref: ir.Value, index: Any) -> Any:
            element, first = ir.MemRefType(ref.type).element_type, pointer(ref, scalars(index)[0])
            places = (mgpu.utils.getelementptr(first, [step], element) for step in steps)
            return [_register(llvm.load(element, place), signed) for place in places]

        return dict(zip(steps, gather(ref, index), strict=True))

    def add(self, ref: Ref, index: jax.Array, values: Sequence[jax.Array]) -> None:
        """Atomically adds value `n` to `ref[index + 32 * n]`, which is float32 in global memory."""
        if self.interpret:
            ref[...] = ref[...].at[index + WARP * jnp.arange(len(values))[:, None]].add(jnp.stack(values))
            return

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), PER_THREAD, [PER_THREAD] * len(values)))
        def add(_: Any, ref: ir.Value, index: Any, values: Any) -> None:
            first = pointer(ref, scalars(index)[0])
            for number, value in enumerate(values):
                execute(f"red.global.add.f32 [$0 + {4 * WARP * number}], $1;", "l,f", first, *scalars(value))

        add(ref, index, list(values))


def tile_type(width: int, dtype: Any) -> Any:
    return plgpu.ShapeDtypeStruct((ROWS, width), jnp.dtype(dtype), plgpu.Layout.WGMMA)


# What follows builds MLIR, inside `plgpu.inline_mgpu`.


def tile_of(values: Sequence[ir.Value], dtype: Any) -> Any:
    pair_type = ir.VectorType.get((2,), values[0].type)
    registers = np.empty(len(values) // 2, object)
    for number, pair in enumerate(itertools.batched(values, 2)):
        registers[number] = vector.from_elements(pair_type, pair)
    registers = registers.reshape(mgpu.WGMMA_LAYOUT.registers_shape((ROWS, 2 * len(values))))
    return mgpu.FragmentedArray(
        _registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=_signedness(dtype)
    )


def pointer(ref: ir.Value, index: ir.Value) -> ir.Value:
    return mgpu.utils.getelementptr(mgpu.utils.memref_ptr(ref), [index], ir.MemRefType(ref.type).element_type)


def execute(text: str, constraints: str, *operands: ir.Value) -> None:
    inline_asm(text, constraints, operands)


def _thread_number(_: Any) -> Any:
    number = mgpu.thread_idx()
    return _register(arith.andi(number, mgpu.c(THREADS - 1, number.type)), signed=True)


def _register(value: ir.Value, signed: bool | None = None) -> Any:
    registers = np.empty(1, object)
    registers[0] = vector.broadcast(ir.VectorType.get((1,), value.type), value)
    return mgpu.FragmentedArray(_registers=registers, _layout=PER_THREAD.to_mgpu(), _is_signed=signed)


def _register_type(dtype: Any) -> Any:
    return plgpu.ShapeDtypeStruct((THREADS,), jnp.dtype(dtype), PER_THREAD)


def _signedness(dtype: Any) -> bool | None:
    return True if jnp.issubdtype(dtype, jnp.integer) else None
