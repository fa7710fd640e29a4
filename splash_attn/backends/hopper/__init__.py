"""Pallas Mosaic GPU kernels for Hopper: the `Backend` functions."""

from splash_attn.backends.hopper.passes import backward, forward
from splash_attn.backends.hopper.sizes import misfit, resolve_block_sizes, search_space, unsupported

__all__ = ["backward", "forward", "misfit", "resolve_block_sizes", "search_space", "unsupported"]
