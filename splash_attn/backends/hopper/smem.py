"""Matrices in shared memory (SMEM), laid out as both TMA and WGMMA want them.

A matrix is cut into panels of 128 bytes a row, each swizzled and copied on its own. TMA fills whatever
lies past an array's end with zeros, so neither a length nor a head dim has to fill its last panel.
"""

from __future__ import annotations

import dataclasses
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

from splash_attn.backends.hopper.inline_asm import inline_asm
from splash_attn.support.rounding import tile_count

type Ref = Any

PANEL_BYTES = 128
SWIZZLE_ROWS = 8
"""The swizzle's pattern repeats after this many."""
_SWIZZLED = (plgpu.SwizzleTransform(PANEL_BYTES),)  # type: ignore[abstract]
PANELS = plgpu.RefType(_SWIZZLED)
_ROWS_PER_PASS = 16  # What a warpgroup covers with 16 bytes a thread.


def panel_width(dtype: Any) -> int:
    return PANEL_BYTES // jnp.dtype(dtype).itemsize


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrix:
    """`ref` is `[..., terms, panels, rows, panel width]`. The matrix is the sum of its terms."""

    ref: Ref
    width: int = dataclasses.field(metadata={"static": True})
    interpret: bool = dataclasses.field(metadata={"static": True})
    transposed: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def of(cls, shape: Sequence[int], dtype: Any, *, terms: int = 1, interpret: Any) -> Matrix:
        """The scratch type of an array of matrices, `[..., rows, width]`."""
        *leading, rows, width = shape
        panels = (*leading, terms, tile_count(width, panel_width(dtype)), rows, panel_width(dtype))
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
        """Each panel's term, first column and ref."""
        terms, panels, _, width = self.ref.shape
        for term, panel in itertools.product(range(terms), range(panels)):
            yield term, panel * width, self.ref.at[term, panel]

    def write(self, *terms: jax.Array) -> None:
        """From a warpgroup's registers. TMA and WGMMA see it after `plgpu.commit_smem`."""
        for term, left, panel in self.panels():
            piece = terms[term][:, left : left + panel.shape[1]].astype(panel.dtype)
            if missing := panel.shape[1] - piece.shape[1]:
                zeros = jnp.zeros((self.height, missing), panel.dtype)
                piece = lax.concatenate([piece, plgpu.layout_cast(zeros, plgpu.Layout.WGMMA)], 1)
            if self.interpret:
                panel[...] = piece
            else:
                _write_panel(panel, piece)

    def read(self) -> jax.Array:
        """A matrix of one term, into a warpgroup's registers."""
        panels = [panel[...] if self.interpret else _read_panel(panel) for _, _, panel in self.panels()]
        return (panels[0] if len(panels) == 1 else lax.concatenate(panels, 1))[:, : self.width]

    def assemble(self, panels: np.ndarray) -> np.ndarray:
        """`[terms, *shape]`, from what `ref` holds."""
        terms = panels.swapaxes(1, 2).reshape(*panels.shape[::2], -1)[..., : self.width]
        return terms.swapaxes(1, 2) if self.transposed else terms

    def keep_rows(self, count: jax.Array) -> None:
        """Zeroes the rest. Several warpgroups may do so at once, since they all write the same."""

        @pl.when(count < self.height)
        def _() -> None:
            if self.interpret:
                self.ref[...] = jnp.where(jnp.arange(self.height)[:, None] < count, self.ref[...], 0)
            else:
                _zero_rows(self.ref, count)
            plgpu.commit_smem()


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


@plgpu.inline_mgpu(arg_types=(PANELS, plgpu.Layout.WG_SPLAT(())))
def _zero_rows(_: Any, ref: ir.Value, count: Any) -> None:
    """The swizzle moves nothing between rows, so each thread takes any 16 bytes of one."""
    terms, panels, rows, _ = ir.MemRefType(ref.type).shape
    term_bytes, panel_bytes, *_ = byte_strides(ref)
    lines = [
        ".reg .pred past; .reg .b32 thread, to, kept;",
        "mov.u32 thread, %tid.x; and.b32 thread, thread, 127; mad.lo.u32 to, thread, 16, $0;",
        "shr.u32 thread, thread, 3; sub.s32 kept, $1, thread;",
    ]
    for row in range(0, rows, _ROWS_PER_PASS):
        lines.append(f"setp.le.s32 past, kept, {row};")
        for term, panel in itertools.product(range(terms), range(panels)):
            offset = term * term_bytes + panel * panel_bytes + row * PANEL_BYTES
            lines.append(f"@past st.shared.v4.b32 [to + {offset}], {{0, 0, 0, 0}};")
    operands = [address(ref), count.registers.item()]
    text = "{\n" + "\n".join(lines) + "\n}"
    inline_asm(text, "r,r", operands)
