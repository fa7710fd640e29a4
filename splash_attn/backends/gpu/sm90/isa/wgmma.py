"""Matrix products on the tensor cores, by WGMMA: the asynchronous instruction of a whole warpgroup.

Pallas's own `wgmma` takes only whole swizzled panels, so a head dim of 72 would cost 128. Here the
contraction goes in steps of 16 and the result in steps of 8, as in the hardware.

A float32 operand comes as bfloat16 parts that sum to it, and its product is the sum of the parts' products.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from splash_attn.backends.gpu import ptx
from splash_attn.backends.gpu.fragments import DEPTH, ROWS, WIDEST, Parts
from splash_attn.backends.gpu.ptx import scalars
from splash_attn.backends.gpu.smem import (
    PANEL_BYTES,
    PANELS,
    SWIZZLE_ROWS,
    Matrix,
    Ref,
    address,
    byte_strides,
    product_on_host,
)

# `Layout.WGMMA`, but not in pairs: LLVM would pack a pair into one 64-bit register, and ptxas answers any
# move of a register in flight by running every product synchronously.
_IN_FLIGHT = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 8), (16, 8), (8, 8), (2,), (1,))), warp_dims=(-8,), lane_dims=(-4, -3), vector_dim=-1
)
_DESCRIPTOR_UNIT = 16
_DESCRIPTOR_HIGH_WORD = 1 << 30 | SWIZZLE_ROWS * PANEL_BYTES // _DESCRIPTOR_UNIT
"""The swizzle, and the stride between groups of 8 rows."""
_OFFSETS_HIGH_WORD = 8 * 16 // _DESCRIPTOR_UNIT  # No swizzle, and rows of 16 bytes.


class ColumnOffsets(NamedTuple):
    """A float32 to add to each column of a product, by one more instruction with a left operand of ones."""

    ref: Ref
    """bfloat16 `[columns, 8]`, unswizzled. Each half of a row holds one value's three parts and a zero. The
    other half meets zeros, so it must be finite."""
    half: int


class Product(NamedTuple):
    """One that has been issued. Its operands must stay as they are until `wait` returns."""

    registers: jax.Array
    addend: jax.Array | None
    interpret: bool

    def wait(self, in_flight: int = 0) -> jax.Array:
        """The float32 result. The `in_flight` products issued last may still be running."""
        result = self.registers
        if not self.interpret:
            returned = plgpu.ShapeDtypeStruct(result.shape, result.dtype, plgpu.Layout.WGMMA)
            inline = plgpu.inline_mgpu(arg_types=(_IN_FLIGHT,), return_type=returned)
            result = inline(functools.partial(_wait, in_flight))(result).astype(jnp.float32)
        return result if self.addend is None else result + self.addend


def multiply(
    left: Matrix | Parts,
    right: Matrix,
    plus: jax.Array | ColumnOffsets | None = None,
    *,
    mirrored: bool = False,
    widest: int = WIDEST,
) -> Product:
    """Issues `left @ right + plus`, for 64 rows of `left`, in instructions of at most `widest` columns.

    A `mirrored` product has the very bits of the unmirrored `(right.T @ left.T).T`.
    """
    return sum_of_products([(left, right)], plus, mirrored=mirrored, widest=widest)


def sum_of_products(
    factors: Sequence[tuple[Matrix | Parts, Matrix]],
    plus: jax.Array | ColumnOffsets | None = None,
    *,
    mirrored: bool = False,
    widest: int = WIDEST,
    half: jax.Array | None = None,
) -> Product:
    """As `multiply`, for pairs of factors that are all alike in shape and place.

    With a `half` of 0 or 1, two matrices' rows are contracted only over that half of each panel.
    """
    left, right = factors[0]
    offsets, plus = (plus, None) if isinstance(plus, ColumnOffsets) else (None, plus)
    parts = right.ref.shape[0]
    # The tensor cores truncate as they add. So small products go first, and the long sums of float32 are
    # kept by ordinary, rounded additions.
    pairs = [(i, order - i) for order in reversed(range(parts)) for i in range(order + 1)]
    pairs = [pair[::-1] for pair in pairs] if mirrored else pairs
    if right.interpret:
        total = functools.reduce(jnp.add, (product_on_host(*each, pairs) for each in factors))
        return Product(total, plus, interpret=True)
    initial, addend = ([], plus) if plus is None or parts > 1 else ([plus], None)
    operands = [([x.ref] if isinstance(x, Matrix) else list(x), y.ref) for x, y in factors]
    left_types = [PANELS if isinstance(left, Matrix) else plgpu.Layout.WGMMA] * len(operands[0][0])
    depth, width = right.shape
    skips = [] if half is None else [half * (PANEL_BYTES // 2 // _DESCRIPTOR_UNIT)]
    shape = _Shape(
        depth,
        width,
        widest,
        pairs,
        isinstance(left, Matrix) and left.transposed,
        not right.transposed,
        *(ptx.TYPES[x.ref.dtype.name] for x in (left if isinstance(left, Matrix) else right, right)),
    )
    inline = plgpu.inline_mgpu(
        arg_types=(
            [(left_types, PANELS)] * len(factors),
            [plgpu.Layout.WGMMA] * len(initial),
            [ptx.SCALAR] * len(skips),
            [ptx.READ_ONLY] * bool(offsets),
        ),
        return_type=plgpu.ShapeDtypeStruct(
            (ROWS, width), jnp.dtype(jnp.int32 if shape.is_integer else jnp.float32), _IN_FLIGHT
        ),
    )
    issue = inline(functools.partial(_issue, shape, offsets and offsets.half))
    return Product(issue(operands, initial, skips, [offsets.ref] if offsets else []), addend, interpret=False)


class _Shape(NamedTuple):
    depth: int
    width: int
    widest: int
    pairs: Sequence[tuple[int, int]]
    left_contracts_rows: bool
    right_contracts_rows: bool
    left_type: str
    right_type: str

    @property
    def is_integer(self) -> bool:
        return self.right_type == "s8"

    @property
    def step(self) -> int:
        """What one instruction contracts."""
        return DEPTH if self.right_type in ("bf16", "f16") else 2 * DEPTH


def _issue(
    shape: _Shape,
    half: int | None,
    _: Any,
    factors: list[tuple[list[Any], ir.Value]],
    initial: list[Any],
    skips: list[Any],
    offsets: list[ir.Value],
) -> Any:
    asm = ptx.Assembly(
        shape.width // 2,
        scalars(initial[0].to_layout(_IN_FLIGHT.to_mgpu())) if initial else [],
        is_integer=shape.is_integer,
    )
    lines = [
        ".reg .b32 low; .reg .b64 left, right;",
        *(_ones(half) for _ in offsets),
        "wgmma.fence.sync.aligned;",
    ]
    for number, (lefts, right) in enumerate(factors):
        lines += _instructions(shape, asm, lefts, right, skips, continues=bool(initial or number))
    lines += [_add_offsets(shape.width, asm.operand(_descriptor_base(ref, []))) for ref in offsets]
    return _in_flight(asm.run([*lines, "wgmma.commit_group.sync.aligned;"]))


def _instructions(
    shape: _Shape, asm: ptx.Assembly, lefts: list[Any], right: ir.Value, skips: list[Any], *, continues: bool
) -> Iterator[str]:
    in_registers = isinstance(lefts[0], mgpu.FragmentedArray)
    right_base = asm.operand(_descriptor_base(right, skips))
    if in_registers:
        words = [[asm.operand(ptx.as_word(pair)) for pair in part.registers.flat] for part in lefts]
    else:
        left_base = asm.operand(_descriptor_base(lefts[0], skips))
    types = f"{'s32' if shape.is_integer else 'f32'}.{shape.left_type}.{shape.right_type}"
    depths = [x for x in range(0, shape.depth, shape.step) if not skips or x // shape.step % 4 < 2]
    for column, (i, j), depth in itertools.product(range(0, shape.width, shape.widest), shape.pairs, depths):
        yield _describe("right", right_base, right, (j, depth, column), shape.right_contracts_rows)
        if in_registers:
            left, transposes = ptx.vector_of(words[i][depth // 4 : depth // 4 + 4]), ""
        else:
            yield _describe("left", left_base, lefts[0], (i, depth, 0), shape.left_contracts_rows)
            left, transposes = "left", f"{shape.left_contracts_rows:d}, "
        width = min(shape.widest, shape.width - column)
        adds = bool(continues or depth or (i, j) != shape.pairs[0])
        results = ptx.vector_of(f"${number}" for number in range(column // 2, (column + width) // 2))
        options = ", 1, 1" * (not shape.is_integer)  # The operands' signs.
        options += f", {transposes}{shape.right_contracts_rows:d}" * (shape.step == DEPTH)
        yield (
            f"wgmma.mma_async.sync.aligned.m{ROWS}n{width}k{shape.step}.{types} {results}, "
            f"{left}, right, {adds:d}{options};"
        )


def _ones(half: int | None) -> str:
    """Of a left operand's first 8 columns, lanes 0 and 1 of every 4 hold the first half."""
    return f""".reg .pred adds; .reg .b32 ones, zeros; mov.u32 ones, %laneid; bfe.u32 ones, ones, 1, 1;
        setp.eq.u32 adds, ones, {half}; selp.b32 ones, 0x3f803f80, 0, adds; mov.b32 zeros, 0;"""


def _add_offsets(width: int, base: str) -> str:
    """The instruction contracts 16 values. Its second 8 are the first 8 again, and meet zeros."""
    results = ptx.vector_of(f"${number}" for number in range(width // 2))
    return f"""mov.b64 right, {{{base}, {_OFFSETS_HIGH_WORD}}};
        wgmma.mma_async.sync.aligned.m{ROWS}n{width}k{DEPTH}.f32.bf16.bf16 {results},
        {{ones, ones, zeros, zeros}}, right, 1, 1, 1, 0;"""


def _describe(name: str, base: str, ref: ir.Value, place: tuple[int, int, int], contracts_rows: bool) -> str:
    """PTX that sets a matrix descriptor. `place` is the part, the depth and the result's row or column."""
    part, row, column = place if contracts_rows else (place[0], place[2], place[1])
    part_bytes, panel_bytes, _, value_bytes = byte_strides(ref)
    panel, within = divmod(value_bytes * column, PANEL_BYTES)
    offset = part * part_bytes + panel * panel_bytes + row * PANEL_BYTES + within
    low = (offset + (panel_bytes << 16 if contracts_rows else 0)) // _DESCRIPTOR_UNIT
    return f"add.s32 low, {base}, {low}; mov.b64 {name}, {{low, {_DESCRIPTOR_HIGH_WORD}}};"


def _wait(in_flight: int, _: Any, registers: Any) -> Any:
    """The registers pass through the instruction, so that nothing reads them before it."""
    values = scalars(registers)
    waited = ptx.Assembly(len(values), values, is_integer=bool(registers.is_signed)).run(
        [f"wgmma.wait_group.sync.aligned {in_flight};"]
    )
    return _in_flight(waited).to_layout(mgpu.WGMMA_LAYOUT)


def _in_flight(values: list[ir.Value]) -> Any:
    layout, registers = _IN_FLIGHT.to_mgpu(), np.empty(len(values), object)
    for number, value in enumerate(values):
        registers[number] = vector.broadcast(ir.VectorType.get((1,), value.type), value)
    registers = registers.reshape(layout.registers_shape((ROWS, 2 * len(values))))
    is_signed = isinstance(values[0].type, ir.IntegerType) or None
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=is_signed)


def _descriptor_base(ref: ir.Value, skips: list[Any]) -> ir.Value:
    """An address in units of 16 bytes, of which a descriptor has 14 bits."""
    int32 = ir.IntegerType.get_signless(32)
    base = llvm.lshr(llvm.and_(address(ref), mgpu.c(2**18 - 1, int32)), mgpu.c(4, int32))
    return functools.reduce(llvm.or_, (x.registers.item() for x in skips), base)
