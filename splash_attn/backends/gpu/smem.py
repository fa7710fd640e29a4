"""Matrices in shared memory (SMEM), laid out as both TMA and WGMMA want them.

A matrix is cut into panels of 128 bytes a row, each swizzled and copied on its own. TMA fills whatever
lies past an array's end with zeros, so neither a length nor a head dim has to fill its last panel.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from splash_attn.backends.gpu.fragments import ROWS, Parts
from splash_attn.backends.gpu.ptx import SCALAR, inline_asm
from splash_attn.support.rounding import tile_count

type Ref = Any

PANEL_BYTES = 128
PANEL = PANEL_BYTES // 2
"""Its columns, in 16 bits."""
CHUNK_BYTES = 16
"""What the swizzle moves as one."""
SWIZZLE_ROWS = 8
"""The swizzle's pattern repeats after this many."""
_SWIZZLED = (plgpu.SwizzleTransform(PANEL_BYTES),)  # type: ignore[abstract]
PANELS = plgpu.RefType(_SWIZZLED)


def panel_width(dtype: Any) -> int:
    return PANEL_BYTES // jnp.dtype(dtype).itemsize


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrix:
    """`ref` is `[..., parts, panels, rows, panel width]`. The matrix is the sum of its parts."""

    ref: Ref
    width: int = dataclasses.field(metadata={"static": True})
    interpret: bool = dataclasses.field(metadata={"static": True})
    transposed: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def of(cls, shape: Sequence[int], dtype: Any, *, parts: int = 1, interpret: Any) -> Matrix:
        """The scratch type of an array of matrices, `[..., rows, width]`."""
        *leading, rows, width = shape
        panels = (*leading, parts, tile_count(width, panel_width(dtype)), rows, panel_width(dtype))
        return cls(plgpu.SMEM(panels, jnp.dtype(dtype), transforms=_SWIZZLED), width, bool(interpret))

    def __getitem__(self, index: Any) -> Matrix:
        return dataclasses.replace(self, ref=self.ref.at[index])

    @property
    def T(self) -> Matrix:
        return dataclasses.replace(self, transposed=not self.transposed)

    @property
    def height(self) -> int:
        return self.ref.shape[-2]

    @property
    def shape(self) -> tuple[int, int]:
        return (self.width, self.height) if self.transposed else (self.height, self.width)

    def rows(self, first: Any, count: int) -> Matrix:
        return self[:, :, pl.ds(first, count)]

    def columns(self, first_panel: Any, width: int) -> Matrix:
        panels = pl.ds(first_panel, tile_count(width, self.ref.shape[-1]))
        return dataclasses.replace(self[:, panels], width=width)

    def panels(self) -> Iterator[tuple[int, int, Ref]]:
        """Each panel's part, first column and ref."""
        parts, panels, _, width = self.ref.shape
        for part, panel in itertools.product(range(parts), range(panels)):
            yield part, panel * width, self.ref.at[part, panel]

    def write(self, *parts: jax.Array) -> None:
        """From a warpgroup's registers. TMA and WGMMA see it after `plgpu.commit_smem`."""
        for part, left, panel in self.panels():
            piece = parts[part][:, left : left + panel.shape[1]].astype(panel.dtype)
            if missing := panel.shape[1] - piece.shape[1]:
                zeros = jnp.zeros((self.height, missing), panel.dtype)
                piece = lax.concatenate([piece, plgpu.layout_cast(zeros, plgpu.Layout.WGMMA)], 1)
            if self.interpret:
                panel[...] = piece
            else:
                _write_panel(panel, piece)

    def read(self) -> jax.Array:
        """A matrix of one part, into a warpgroup's registers."""
        panels = [panel[...] if self.interpret else _read_panel(panel) for _, _, panel in self.panels()]
        return (panels[0] if len(panels) == 1 else lax.concatenate(panels, 1))[:, : self.width]

    def assemble(self, panels: np.ndarray) -> np.ndarray:
        """`[parts, *shape]`, from what `ref` holds."""
        parts = panels.swapaxes(1, 2).reshape(*panels.shape[::2], -1)[..., : self.width]
        return parts.swapaxes(1, 2) if self.transposed else parts

    def pieces(self, count: int) -> list[Matrix]:
        """The matrices of an array, or equal runs of one matrix's rows."""
        if self.ref.ndim > 4:
            return [self[number] for number in range(count)]
        rows = self.height // count
        return [self] if count == 1 else [self.rows(first, rows) for first in range(0, self.height, rows)]

    def keep_rows(self, stop: jax.Array, start: jax.Array | None = None, *, by_warp: bool = False) -> None:
        """Zeroes the rest. Several warpgroups may do so at once, since they all write the same. So may
        several warps, for their own reads."""

        @pl.when(stop < self.height if start is None else (stop < self.height) | (start > 0))
        def _() -> None:
            first = jnp.int32(0) if start is None else start
            if self.interpret:
                rows = jnp.arange(self.height)[:, None]
                self.ref[...] = jnp.where((first <= rows) & (rows < stop), self.ref[...], 0)
            else:
                zero = functools.partial(_zero_other_rows, 32 if by_warp else 128)
                plgpu.inline_mgpu(arg_types=(PANELS, SCALAR, SCALAR))(zero)(self.ref, first, stop)
            if not by_warp:
                plgpu.commit_smem()


def product_on_host(
    left: Matrix | Parts, right: Matrix, pairs: Sequence[tuple[int, int]] = ((0, 0),)
) -> jax.Array:
    """For the interpreter, the sum over these pairs of parts.

    `jnp.dot` would move a warpgroup's waits onto XLA's few threads.
    """

    def product(lefts: Any, rights: Any) -> np.ndarray:
        lefts, rights = (np.asarray(parts).astype(np.float32) for parts in (lefts, rights))
        lefts, rights = left.assemble(lefts) if isinstance(left, Matrix) else lefts, right.assemble(rights)
        return functools.reduce(np.add, (lefts[i] @ rights[j] for i, j in pairs))

    result = jax.ShapeDtypeStruct((ROWS, right.shape[1]), jnp.float32)
    return jax.pure_callback(
        product, result, left.ref[...] if isinstance(left, Matrix) else left, right.ref[...]
    )


def part_of(buffer: Any, index: Any) -> Any:
    """Of a `Matrix` or a plain ref."""
    return buffer[index] if isinstance(buffer, Matrix) else buffer.at[index]


def address(ref: ir.Value) -> ir.Value:
    return llvm.ptrtoint(ir.IntegerType.get_signless(32), mgpu.utils.memref_ptr(ref))


def byte_strides(ref: ir.Value) -> list[int]:
    kind = ir.MemRefType(ref.type)
    return [stride * mgpu.bytewidth(kind.element_type) for stride in kind.get_strides_and_offset()[0]]


@plgpu.inline_mgpu(arg_types=(PANELS, plgpu.Layout.WGMMA))
def _write_panel(_: Any, panel: ir.Value, value: Any) -> None:
    value.store_tiled(_in_swizzled_tiles(panel), swizzle=PANEL_BYTES)


def _read_panel(panel: Ref) -> jax.Array:
    def read(_: Any, panel: ir.Value) -> Any:
        return mgpu.FragmentedArray.load_tiled(_in_swizzled_tiles(panel), swizzle=PANEL_BYTES)

    returned = plgpu.ShapeDtypeStruct(panel.shape, panel.dtype, plgpu.Layout.WGMMA)
    return plgpu.inline_mgpu(arg_types=(PANELS,), return_type=returned)(read)(panel)


def _in_swizzled_tiles(panel: ir.Value) -> ir.Value:
    rows, width = ir.MemRefType(panel.type).shape
    return mgpu.memref_reshape(panel, (rows // SWIZZLE_ROWS, 1, SWIZZLE_ROWS, width))


def _zero_other_rows(threads: int, _: Any, ref: ir.Value, start: Any, stop: Any) -> None:
    """The swizzle moves nothing between rows, so each thread takes any 16 bytes of one."""
    parts, panels, rows, _ = ir.MemRefType(ref.type).shape
    part_bytes, panel_bytes, *_ = byte_strides(ref)
    lines = [
        ".reg .pred past; .reg .b32 thread, to, start, stop;",
        f"mov.u32 thread, %tid.x; and.b32 thread, thread, {threads - 1}; mad.lo.u32 to, thread, 16, $0;",
        "shr.u32 thread, thread, 3; sub.s32 start, $1, thread; sub.s32 stop, $2, thread;",
    ]
    for row in range(0, rows, 16 * threads // PANEL_BYTES):
        lines.append(f"setp.le.s32 past, stop, {row}; setp.gt.or.s32 past, start, {row}, past;")
        for part, panel in itertools.product(range(parts), range(panels)):
            offset = part * part_bytes + panel * panel_bytes + row * PANEL_BYTES
            lines.append(f"@past st.shared.v4.b32 [to + {offset}], {{0, 0, 0, 0}};")
    lines += ["bar.warp.sync 0xffffffff;"] * (threads == 32)
    operands = [address(ref), start.registers.item(), stop.registers.item()]
    text = "{\n" + "\n".join(lines) + "\n}"
    inline_asm(text, "r,r,r", operands)
