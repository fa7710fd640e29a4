"""The interface of tokamax 0.0.18's splash attention, and of the fork of it that MaxText carries."""

from splash_attn.compat.tokamax import ring_attention_kernel, splash_attention_kernel, splash_attention_mask

__all__ = ["ring_attention_kernel", "splash_attention_kernel", "splash_attention_mask"]
