"""Attention on a mesh: split by batch and heads, or along the sequence by a ring or an all-gather."""

import importlib
from typing import Any

__all__ = ["balance_sequence", "context_parallel_attention", "restore_sequence"]


def __getattr__(name: str) -> Any:
    """Version 0.1 exported these here too. They are found on use, since `api/` imports this package."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("splash_attn"), name)
