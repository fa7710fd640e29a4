"""The TPU back end, in Pallas Mosaic."""

from splash_attn.backends.tpu.passes import (
    backward,
    forward,
    forward_and_tangent,
    unsupported,
    unsupported_tangent,
)
from splash_attn.backends.tpu.sizing import resolve_block_sizes, search_space, why_invalid
