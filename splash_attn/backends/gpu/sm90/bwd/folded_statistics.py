"""The row statistics, as one more step of the products that they are subtracted from.

The fused kernel runs at the speed of shared memory, and its threads would spend 8% of that on reading each
query's shift and `delta`. The tensor cores read them once for a whole warpgroup. So the copying warp turns
them into `wgmma.ColumnOffsets`, in place of a plain copy.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from splash_attn.backends.gpu import ptx
from splash_attn.backends.gpu.row_statistics import MINUS_DELTA, SHIFT
from splash_attn.backends.gpu.sm90.bwd.row_passes import LANE, LANES
from splash_attn.backends.gpu.smem import Ref, address

_LARGEST = 3e38
_OVERFLOWING = 0x7F7F7F7F
"""Two of the largest bfloat16. They stand for a `delta` that is not finite, which must not reach dv."""


def fetch(statistics: Ref, first: Any, count: int, factor: float) -> Callable[[Ref], None]:
    """For a warp. Starts to read `count` queries of one head's, and returns what writes them to a slot.

    A score times `factor` is its logit in base 2.
    """
    load = f"{LANE} .reg .b64 from; mad.wide.u32 from, lane, 4, $1; ld.relaxed.gpu.global.b32 $0, [from];"
    by_lane = [
        ptx.run(load, statistics.at[which, pl.ds(first + top, LANES)], returns=True)
        for top in range(0, count, LANES)
        for which in (SHIFT, MINUS_DELTA)
    ]
    return functools.partial(_write, by_lane, float(np.float32(factor)))


def _write(by_lane: list[Any], factor: float, slot: Ref) -> None:
    bound, inverse = min(_LARGEST * factor, _LARGEST), float(np.float32(-1 / factor))

    def split(first_word: int) -> str:
        """A bfloat16 is the top half of a float32, so each part is what the ones before leave of `x`."""
        return f"""and.b32 high, x, 0xffff0000; sub.f32 rest, x, high;
            prmt.b32 w{first_word}, x, rest, 0x7632; and.b32 high, rest, 0xffff0000; sub.f32 rest, rest, high;
            shr.b32 w{first_word + 1}, rest, 16;"""

    def write_query(number: int) -> str:
        # The shift is subtracted before the factor multiplies it. Two terms divide with one rounding.
        return f"""mov.b32 x, ${1 + 2 * number};
            min.NaN.f32 x, x, {ptx.float32(bound)}; max.NaN.f32 x, x, {ptx.float32(-bound)};
            mul.f32 rest, x, {ptx.float32(-1 / factor - inverse)};
            fma.rn.f32 x, x, {ptx.float32(inverse)}, rest; {split(0)}
            mov.b32 x, ${2 + 2 * number}; {split(2)}
            testp.finite.f32 finite, x; selp.b32 w2, w2, {_OVERFLOWING}, finite; selp.b32 w3, w3, 0, finite;
            st.shared.v4.b32 [to + {16 * LANES * number}], {ptx.words("w", 0)};"""

    text = f"""{{ {LANE} .reg .pred finite; .reg .b32 to, x, high, rest, w<4>; mad.lo.u32 to, lane, 16, $0;
        {" ".join(map(write_query, range(len(by_lane) // 2)))}
        fence.proxy.async.shared::cta; bar.warp.sync 0xffffffff; }}"""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), [ptx.SCALAR] * len(by_lane)))
    def assemble(_: Any, slot: ir.Value, values: list[Any]) -> None:
        ptx.inline_asm(text, "r" + ",r" * len(values), [address(slot), *(x.registers.item() for x in values)])

    assemble(slot, by_lane)
