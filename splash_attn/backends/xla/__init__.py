"""Blockwise attention in plain JAX: any platform, any order of derivative, memory linear in length."""

from splash_attn.backends.xla.passes import backward, forward, resolve_block_sizes, tangent, unsupported

__all__ = ["backward", "forward", "resolve_block_sizes", "tangent", "unsupported"]
