"""Which (query, key) pairs attend."""

from splash_attn.masks.arrays import (
    make_causal_mask,
    make_chunk_attention_mask,
    make_local_attention_mask,
    make_random_mask,
)
from splash_attn.masks.base import FullMask, LogicalAnd, LogicalOr, Mask, MultiHeadMask, NumpyMask
from splash_attn.masks.computable import (
    CausalMask,
    ChunkedCausalMask,
    ComputableMask,
    IntervalMask,
    LocalMask,
)
from splash_attn.masks.lowering import to_pattern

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
    "make_causal_mask",
    "make_chunk_attention_mask",
    "make_local_attention_mask",
    "make_random_mask",
    "to_pattern",
]
