"""Atomic sums of float32 values that do not depend on the order in which those arrive.

Each sum is 16 integers of 64 bits, one for every 16 exponents. A value goes whole into its own exponent's
integer, so nothing is rounded until they are read. There is room for 2^23 additions of the largest values.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from splash_attn.backends.gpu.mods.threads import PER_THREAD, WARP, execute, pointer
from splash_attn.backends.gpu.ptx import scalars
from splash_attn.backends.gpu.smem import Ref, byte_strides

BINS = 16
WORDS = 2
"""The int32s of each integer, low word first."""
_UNIT_EXPONENT = -150  # A float32 is its 24-bit significand times 2 ** (its exponent's field + this).

_ADD = """{{
.reg .pred normal, negative; .reg .b32 field, bin, digits, shift; .reg .b64 whole, to;
bfe.u32 field, $1, 23, 8; setp.ne.u32 normal, field, 0; setp.lt.s32 negative, $1, 0;
and.b32 digits, $1, 0x7fffff; or.b32 digits, digits, 0x800000; @negative neg.s32 digits, digits;
and.b32 shift, field, 15; shl.b32 shift, 1, shift; mul.wide.s32 whole, digits, shift;
shr.u32 bin, field, 4; mad.wide.u32 to, bin, {bin_bytes}, $0;
@normal red.global.add.u64 [to + {offset}], whole;
}}"""


def add(ref: Ref, index: jax.Array, values: Sequence[jax.Array]) -> None:
    """As `Threads.add`, for int32 `[BINS, WORDS * length]`."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), PER_THREAD, [PER_THREAD] * len(values)))
    def add(_: Any, ref: ir.Value, index: Any, values: Any) -> None:
        first = pointer(ref, scalars(index)[0])
        for number, value in enumerate(values):
            text = _ADD.format(bin_bytes=byte_strides(ref)[0], offset=4 * WORDS * WARP * number)
            execute(text, "l,r", first, *scalars(value))

    add(ref, index * WORDS, [jax.lax.bitcast_convert_type(value, jnp.int32) for value in values])


def totals(sums: jax.Array) -> jax.Array:
    """float32 `[..., length]`. A NaN that was added comes out as an infinity."""
    low, high = sums[..., 0::WORDS], sums[..., 1::WORDS]
    integers = (high + (low < 0).astype(jnp.int32)).astype(jnp.float32) * 2.0**32 + low.astype(jnp.float32)
    exponents = _UNIT_EXPONENT + np.arange(BINS, dtype=np.int32)[:, None] * (256 // BINS)
    return (integers * np.ldexp(np.float32(1), exponents)).sum(-2)
