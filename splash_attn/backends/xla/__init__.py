"""Blockwise attention in plain JAX: any platform, any order of derivative, memory linear in length."""

from splash_attn.backends.xla.passes import (
    backward,
    forward,
    forward_and_tangent,
    unsupported,
    unsupported_tangent,
)
from splash_attn.backends.xla.tile_sizes import resolve_block_sizes, tile_sizes
