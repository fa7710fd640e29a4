"""Matrix products on the tensor cores, by WGMMA: the asynchronous instruction of a whole warpgroup.

Pallas's own `wgmma` takes only whole swizzled panels, so a head dim of 72 would cost 128. Here the
contraction goes in steps of 16 and the result in steps of 8, as in the hardware.

A float32 operand comes as bfloat16 terms that sum to it, and its product is the sum of the terms' products.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from splash_attn.backends.hopper.inline_asm import inline_asm
from splash_attn.backends.hopper.smem import PANEL_BYTES, PANELS, SWIZZLE_ROWS, Matrix, address, byte_strides

ROWS = 64
"""Of one instruction's result."""
DEPTH = 16
"""What one instruction contracts."""
WIDEST = 256
"""The columns of one instruction's result, and about all that a warpgroup's registers can hold."""

type Terms = tuple[jax.Array, ...]

# `Layout.WGMMA`, but not in pairs: LLVM would pack a pair into one 64-bit register, and ptxas answers any
# move of a register in flight by running every product synchronously.
_IN_FLIGHT = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 8), (16, 8), (8, 8), (2,), (1,))), warp_dims=(-8,), lane_dims=(-4, -3), vector_dim=-1
)
_DESCRIPTOR_UNIT = 16
_DESCRIPTOR_HIGH_WORD = (
    1 << 30 | SWIZZLE_ROWS * PANEL_BYTES // _DESCRIPTOR_UNIT
)  # The swizzle, and its stride.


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
            result = inline(functools.partial(_wait, in_flight))(result)
        return result if self.addend is None else result + self.addend


def zeros(width: int) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((ROWS, width), jnp.float32), plgpu.Layout.WGMMA)


def split(value: jax.Array, dtype: Any, terms: int) -> Terms:
    """Each term is what the earlier ones leave over, rounded."""
    found = [value.astype(dtype)]
    for _ in range(terms - 1):
        value -= found[-1].astype(value.dtype)
        found.append(value.astype(dtype))
    return tuple(found)


def multiply(
    left: Matrix | Terms,
    right: Matrix,
    plus: jax.Array | None = None,
    *,
    mirrored: bool = False,
    widest: int = WIDEST,
) -> Product:
    """Issues `left @ right + plus`, for 64 rows of `left`, in instructions of at most `widest` columns.

    A `mirrored` product has the very bits of the unmirrored `(right.T @ left.T).T`.
    """
    terms = right.ref.shape[0]
    # The tensor cores truncate as they add. So small products go first, and the long sums of float32 are
    # kept by ordinary, rounded additions.
    pairs = [(i, order - i) for order in reversed(range(terms)) for i in range(order + 1)]
    pairs = [pair[::-1] for pair in pairs] if mirrored else pairs
    if right.interpret:
        return Product(_on_host(left, right, pairs), plus, interpret=True)
    initial, addend = ([], plus) if plus is None or terms > 1 else ([plus], None)
    lefts = [left.ref] if isinstance(left, Matrix) else list(left)
    left_types = [PANELS if isinstance(left, Matrix) else plgpu.Layout.WGMMA] * len(lefts)
    depth, width = right.shape
    shape = _Shape(
        depth, width, widest, pairs, isinstance(left, Matrix) and left.transposed, not right.transposed
    )
    inline = plgpu.inline_mgpu(
        arg_types=(left_types, PANELS, [plgpu.Layout.WGMMA] * len(initial)),
        return_type=plgpu.ShapeDtypeStruct((ROWS, width), jnp.dtype(jnp.float32), _IN_FLIGHT),
    )
    return Product(
        inline(functools.partial(_issue, shape))(lefts, right.ref, initial), addend, interpret=False
    )


def _on_host(left: Matrix | Terms, right: Matrix, pairs: Sequence[tuple[int, int]]) -> jax.Array:
    """For the interpreter. `jnp.dot` would move a warpgroup's waits onto XLA's few threads."""

    def product(lefts: Any, rights: Any) -> np.ndarray:
        lefts, rights = (np.asarray(terms).astype(np.float32) for terms in (lefts, rights))
        lefts, rights = left.assemble(lefts) if isinstance(left, Matrix) else lefts, right.assemble(rights)
        return functools.reduce(np.add, (lefts[i] @ rights[j] for i, j in pairs))

    result = jax.ShapeDtypeStruct((ROWS, right.shape[1]), jnp.float32)
    return jax.pure_callback(
        product, result, left.ref[...] if isinstance(left, Matrix) else left, right.ref[...]
    )


class _Shape(NamedTuple):
    depth: int
    width: int
    widest: int
    pairs: Sequence[tuple[int, int]]
    left_contracts_rows: bool
    right_contracts_rows: bool


def _issue(shape: _Shape, _: Any, lefts: list[Any], right: ir.Value, initial: list[Any]) -> Any:
    count = shape.width // 2
    inputs = _scalars(initial[0].to_layout(_IN_FLIGHT.to_mgpu())) if initial else []
    constraints = ["=f"] * count + [str(number) for number in range(len(inputs))]

    def operand(value: ir.Value) -> str:
        inputs.append(value)
        constraints.append("r")
        return f"${len(constraints) - 1}"

    in_registers = isinstance(lefts[0], mgpu.FragmentedArray)
    right_base = operand(_descriptor_base(right))
    if in_registers:
        words = [[operand(_as_word(pair)) for pair in term.registers.flat] for term in lefts]
    else:
        left_base = operand(_descriptor_base(lefts[0]))
    dtype = ir.MemRefType(right.type).element_type
    lines = [".reg .b32 low; .reg .b64 left, right;", "wgmma.fence.sync.aligned;"]
    for column, (i, j), depth in itertools.product(
        range(0, shape.width, shape.widest), shape.pairs, range(0, shape.depth, DEPTH)
    ):
        lines.append(_describe("right", right_base, right, (j, depth, column), shape.right_contracts_rows))
        if in_registers:
            left, transposes = "{" + ", ".join(words[i][depth // 4 : depth // 4 + 4]) + "}", ""
        else:
            lines.append(_describe("left", left_base, lefts[0], (i, depth, 0), shape.left_contracts_rows))
            left, transposes = "left", f"{shape.left_contracts_rows:d}, "
        width, adds = (
            min(shape.widest, shape.width - column),
            bool(initial or depth or (i, j) != shape.pairs[0]),
        )
        results = ", ".join(f"${number}" for number in range(column // 2, (column + width) // 2))
        lines.append(
            f"wgmma.mma_async.sync.aligned.m{ROWS}n{width}k{DEPTH}.f32.{dtype}.{dtype} {{{results}}}, "
            f"{left}, right, {adds:d}, 1, 1, {transposes}{shape.right_contracts_rows:d};"
        )
    lines.append("wgmma.commit_group.sync.aligned;")
    return _assemble("{\n" + "\n".join(lines) + "\n}", inputs, constraints, shape.width)


def _describe(name: str, base: str, ref: ir.Value, place: tuple[int, int, int], contracts_rows: bool) -> str:
    """PTX that sets a matrix descriptor. `place` is the term, the depth and the result's row or column."""
    term, row, column = place if contracts_rows else (place[0], place[2], place[1])
    term_bytes, panel_bytes, *_ = byte_strides(ref)
    panel, within = divmod(2 * column, PANEL_BYTES)
    offset = term * term_bytes + panel * panel_bytes + row * PANEL_BYTES + within
    low = (offset + (panel_bytes << 16 if contracts_rows else 0)) // _DESCRIPTOR_UNIT
    return f"add.s32 low, {base}, {low}; mov.b64 {name}, {{low, {_DESCRIPTOR_HIGH_WORD}}};"


def _wait(in_flight: int, _: Any, registers: Any) -> Any:
    """The registers pass through the instruction, so that nothing reads them before it."""
    inputs = _scalars(registers)
    constraints = ["=f"] * len(inputs) + [str(number) for number in range(len(inputs))]
    waited = _assemble(f"wgmma.wait_group.sync.aligned {in_flight};", inputs, constraints, registers.shape[1])
    return waited.to_layout(mgpu.WGMMA_LAYOUT)


def _assemble(text: str, inputs: list[ir.Value], constraints: list[str], width: int) -> Any:
    float32, layout, count = ir.F32Type.get(), _IN_FLIGHT.to_mgpu(), width // 2
    kind = llvm.StructType.get_literal([float32] * count)
    outputs = inline_asm(text, ",".join(constraints), inputs, kind)
    registers = np.empty(count, object)
    for number in range(count):
        scalar = llvm.extractvalue(float32, outputs, [number])
        registers[number] = vector.broadcast(ir.VectorType.get((1,), float32), scalar)
    registers = registers.reshape(layout.registers_shape((ROWS, width)))
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)


def _scalars(array: Any) -> list[ir.Value]:
    return [vector.extract(register, [], [0]) for register in array.registers.flat]


def _as_word(pair: ir.Value) -> ir.Value:
    return llvm.bitcast(ir.IntegerType.get_signless(32), pair)


def _descriptor_base(ref: ir.Value) -> ir.Value:
    """An address in units of 16 bytes, of which a descriptor has 14 bits."""
    int32 = ir.IntegerType.get_signless(32)
    return llvm.lshr(llvm.and_(address(ref), mgpu.c(2**18 - 1, int32)), mgpu.c(4, int32))
