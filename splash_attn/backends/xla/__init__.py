"""Blockwise attention in plain JAX: any platform, any order of derivative, memory linear in length."""

from splash_attn.backends.xla.passes import backward, forward, tangent, unsupported
from splash_attn.backends.xla.tile_sizes import resolve_block_sizes, tile_sizes

__all__ = ["backward", "forward", "resolve_block_sizes", "tangent", "tile_sizes", "unsupported"]
