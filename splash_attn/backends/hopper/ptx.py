"""PTX instructions that Pallas has no name for. They bear on speed alone, so the interpreter skips them."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from splash_attn.backends.hopper.softmax import PER_ROW

_SCALAR = plgpu.Layout.WG_SPLAT(())
_INTEGER = plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), _SCALAR)

_TAKE_TICKET = """{
.reg .pred first; .reg .b32 lane, ticket;
mov.u32 lane, %laneid; setp.eq.u32 first, lane, 0; mov.u32 ticket, 0;
@first atom.relaxed.gpu.add.u32 ticket, [$1], 1;
shfl.sync.idx.b32 $0, ticket, 0, 31, 0xffffffff;
}"""


def take_ticket(counter: Any) -> jax.Array:
    """Adds one to a counter in global memory, once for the whole warp, and returns what it held."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),), return_type=_INTEGER)
    def take(_: Any, ref: Any) -> Any:
        int32 = ir.IntegerType.get_signless(32)
        ticket = llvm.inline_asm(
            int32, [mgpu.utils.memref_ptr(ref)], _TAKE_TICKET, "=r,l", has_side_effects=True
        )
        return mgpu.FragmentedArray.splat(ticket, (), is_signed=True)

    return take(counter)


def pair_barrier(action: str, number: jax.Array) -> None:
    """Does `"arrive"` or `"sync"` on a hardware barrier that two warpgroups share."""

    @plgpu.inline_mgpu(arg_types=(_SCALAR,))
    def barrier(_: Any, number: Any) -> None:
        void = ir.Type.parse("!llvm.void")
        llvm.inline_asm(void, [number.registers.item()], f"bar.{action} $0, 256;", "r", has_side_effects=True)

    barrier(number)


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
