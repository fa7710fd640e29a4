"""Where version 0.1 defined these, and so where its pickles look for them."""

from splash_attn.core.block_sizes import BlockSizes, QKVLayout

__all__ = ["BlockSizes", "QKVLayout"]
