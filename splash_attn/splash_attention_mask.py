"""The masks, under the module name that JAX's splash package gives them."""

from splash_attn.masks.arrays import (
    make_causal_mask,
    make_chunk_attention_mask,
    make_local_attention_mask,
    make_random_mask,
)
from splash_attn.masks.base import (
    FullMask,
    LogicalAnd,
    LogicalOr,
    Mask,
    MultiHeadMask,
    NumpyMask,
    _fill_slice,
)
from splash_attn.masks.computable import (
    CausalMask,
    ChunkedCausalMask,
    ComputableMask,
    IntervalMask,
    LocalMask,
    _ComputableMask,
)

__all__ = [
    "CausalMask",
    "ChunkedCausalMask",
    "ComputableMask",
    "FullMask",
    "IntervalMask",
    "LocalMask",
    "LogicalAnd",
    "LogicalOr",
    "Mask",
    "MultiHeadMask",
    "NumpyMask",
    "_ComputableMask",
    "_fill_slice",
    "make_causal_mask",
    "make_chunk_attention_mask",
    "make_local_attention_mask",
    "make_random_mask",
]
