"""The TPU back end, in Pallas Mosaic."""

from splash_attn.backends.tpu.passes import backward, forward, unsupported
from splash_attn.backends.tpu.sizing import misfit, resolve_block_sizes, search_space

__all__ = ["backward", "forward", "misfit", "resolve_block_sizes", "search_space", "unsupported"]
