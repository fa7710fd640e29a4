"""The calls that cuDNN takes. Forward and backward passes have the same limits, but for one cotangent."""

from __future__ import annotations

from splash_attn.core.backend import Problem
from splash_attn.core.block_sizes import BlockSizes
from splash_attn.core.options import Operands
from splash_attn.support import jax_internals

TILE = 128
"""The side of cuDNN's largest tiles."""
_OLDEST_VERSION = 91300  # Earlier ones lack Blackwell's wider heads, and some have wrong results.
_SHORTEST = 64  # Decoding is left to the kernels that split the keys and copy no cache.
_MOST_BLOCKS = 65535  # Along the axes of a launch that hold the batch and the heads.
_LATENT_DIMS, _LATENT_CHIPS = (192, 128), ("h100", "b200")


def unsupported(problem: Problem, chip: str) -> str | None:
    if (version := jax_internals.cudnn_version()) is not None and version < _OLDEST_VERSION:
        return f"they need cuDNN 9.13 or later, not {version // 10000}.{version // 100 % 100}"
    dim, dim_v = dims = problem.head_dim, problem.head_dim_v
    if (dim != dim_v or dim > 128 or dim % 8) and not (dims == _LATENT_DIMS and chip in _LATENT_CHIPS):
        return f"they take equal head dims that are multiples of 8, up to 128, not {dim} and {dim_v}"
    if (length := min(problem.q_len, problem.kv_len)) < _SHORTEST:
        return f"they take {_SHORTEST} or more queries and keys, not {length}"
    if (count := max(problem.batch, problem.q_heads)) > _MOST_BLOCKS:
        return f"they take up to {_MOST_BLOCKS} batch rows or heads, not {count}"
    if problem.batch * problem.q_heads * max(problem.q_len, problem.kv_len) * dim >= 2**31:
        return "they take arrays of under 2**31 elements"
    return None


def unsupported_operands(operands: Operands) -> str | None:
    """What a `Problem` does not tell."""
    pattern, scoring = operands.inputs.pattern, operands.inputs.scoring
    band = pattern.band
    if not band.is_open and (band.high != 0 or (band.low or 0) > 0):
        return "their only band is the causal one, with no offset and with or without a window"
    if band.low is not None and pattern.q_len > pattern.kv_len:
        return "they take no window with more queries than keys"
    if scoring.scale <= 0:
        return f"they take a positive scale, not {scoring.scale}"
    if operands.cotangents is not None and operands.cotangents.logsumexp is not None:
        return "their backward pass takes no cotangent of the logsumexp"
    return None


def resolve_block_sizes(
    requested: BlockSizes | None, tuned: BlockSizes | None, problem: Problem, chip: str
) -> BlockSizes:
    """cuDNN chooses its own. These only give `explain` a grid to draw."""
    return BlockSizes(TILE, TILE)
