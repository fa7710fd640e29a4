"""The interface of tokamax 0.0.18's attention, and of the fork of its splash kernels that MaxText carries."""

from splash_attn.compat.tokamax import ring_attention_kernel, splash_attention_kernel, splash_attention_mask
from splash_attn.compat.tokamax.dot_product import dot_product_attention

__all__ = [
    "dot_product_attention",
    "ring_attention_kernel",
    "splash_attention_kernel",
    "splash_attention_mask",
]
