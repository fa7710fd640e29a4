"""The masks, under the module name that JAX's splash package gives them.

The `make_*` functions give boolean NumPy arrays. For long sequences use the classes, which store no pairs.
"""

import numpy as np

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


def make_causal_mask(shape: tuple[int, int], offset: int = 0) -> np.ndarray:
    return CausalMask(shape, offset)[:, :]


def make_local_attention_mask(
    shape: tuple[int, int], window_size: tuple[int | None, int | None], *, offset: int = 0
) -> np.ndarray:
    return LocalMask(shape, window_size, offset)[:, :]


def make_chunk_attention_mask(shape: tuple[int, int], chunk_size: int) -> np.ndarray:
    return ChunkedCausalMask(shape, chunk_size)[:, :]


def make_random_mask(shape: tuple[int, int], sparsity: float, seed: int) -> np.ndarray:
    """Drops each pair with probability `sparsity`. A seed gives the same mask as in JAX's package."""
    if not 0 <= sparsity <= 1:
        raise ValueError(f"sparsity must be from 0 to 1, but it is {sparsity}.")
    return np.random.RandomState(seed).binomial(1, 1 - sparsity, shape) == 1
