"""PTX instructions that Pallas has no name for. They bear on speed alone, so the interpreter skips them."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from splash_attn.backends.hopper.softmax import PER_ROW

_READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}  # From JAX 0.12.
_SCALAR = plgpu.Layout.WG_SPLAT(())
_INTEGER = plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), _SCALAR)


def run(text: str, *operands: Any, returns: bool = False) -> Any:
    """Runs PTX on int32 scalars, and on the addresses of refs in global memory.

    They are `$0` onwards, unless it `returns` an int32, which comes first. It may write only to the first.
    """
    is_scalar = [isinstance(operand, jax.Array) for operand in operands]
    ref_types = [plgpu.RefType(), *[plgpu.RefType(**_READ_ONLY)] * (len(operands) - 1)]
    arg_types = tuple(_SCALAR if scalar else kind for scalar, kind in zip(is_scalar, ref_types, strict=True))

    @plgpu.inline_mgpu(arg_types=arg_types, return_type=_INTEGER if returns else None)
    def assemble(_: Any, *arguments: Any) -> Any:
        pairs = zip(arguments, is_scalar, strict=True)
        values = [x.registers.item() if scalar else mgpu.utils.memref_ptr(x) for x, scalar in pairs]
        constraints = ",".join(["=r"] * returns + ["r" if scalar else "l" for scalar in is_scalar])
        kind = ir.IntegerType.get_signless(32) if returns else ir.Type.parse("!llvm.void")
        result = llvm.inline_asm(kind, values, f"{{\n{text}\n}}", constraints, has_side_effects=True)
        return mgpu.FragmentedArray.splat(result, (), is_signed=True) if returns else None

    return assemble(*operands)


def float32(value: float) -> str:
    return f"0f{np.float32(value).view(np.uint32):08X}"


def pair_barrier(action: str, number: jax.Array) -> None:
    """Does `"arrive"` or `"sync"` on a hardware barrier that two warpgroups share."""
    run(f"bar.{action} $0, 256;", number)


_ANY_BELOW_ONE = """{
.reg .pred below; .reg .f32 least;
min.f32 least, $1, $2; setp.lt.f32 below, least, 0f3F800000;
vote.sync.any.pred below, below, 0xffffffff; selp.u32 $0, 1, 0, below;
}"""


def any_below_one(per_row: jax.Array) -> jax.Array:
    """Whether any of the 16 rows of the calling warp is. Warps may differ, so nothing that depends
    on the answer may synchronise them."""

    @plgpu.inline_mgpu(arg_types=(PER_ROW,), return_type=_INTEGER)
    def vote(_: Any, rows: Any) -> Any:
        values = [vector.extract(register, [], [0]) for register in rows.registers.flat]
        answer = llvm.inline_asm(
            ir.IntegerType.get_signless(32), values, _ANY_BELOW_ONE, "=r,f,f", has_side_effects=True
        )
        return mgpu.FragmentedArray.splat(answer, (), is_signed=True)

    return vote(per_row) != 0
