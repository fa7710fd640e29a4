"""The types in the entry points' signatures."""

from collections.abc import Callable

import jax
from jax.typing import ArrayLike

from splash_attn.api.quantized import Quantized
from splash_attn.masks.base import Mask
from splash_attn.masks.block_mask import BlockMask
from splash_attn.masks.pattern import KeyIntervals, SegmentIds

type Operand = ArrayLike | Quantized
type AnyMask = ArrayLike | Mask | KeyIntervals | BlockMask | SegmentIds
type Window = ArrayLike | tuple[ArrayLike | None, ArrayLike | None]
type ScoreMod = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array], ArrayLike]
type MaskMod = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], ArrayLike]
type AxisName = str | tuple[str, ...]
