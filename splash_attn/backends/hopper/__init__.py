"""Pallas Mosaic GPU kernels for Hopper: the `Backend` functions."""

from splash_attn.backends.hopper.passes import backward, forward
from splash_attn.backends.hopper.sizes import resolve_block_sizes, search_space, unsupported, why_invalid

__all__ = ["backward", "forward", "resolve_block_sizes", "search_space", "unsupported", "why_invalid"]
