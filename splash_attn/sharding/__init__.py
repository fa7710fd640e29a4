"""Attention over a sequence that is split across devices."""

from splash_attn.sharding.balance import balance_sequence, restore_sequence
from splash_attn.sharding.context_parallel import context_parallel_attention

__all__ = ["balance_sequence", "context_parallel_attention", "restore_sequence"]
