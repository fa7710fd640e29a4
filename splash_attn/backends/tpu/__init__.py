"""The TPU back end, in Pallas Mosaic."""

from splash_attn.backends.tpu.passes import backward, forward, unsupported
from splash_attn.backends.tpu.sizing import resolve_block_sizes, search_space, why_invalid

__all__ = ["backward", "forward", "resolve_block_sizes", "search_space", "unsupported", "why_invalid"]
