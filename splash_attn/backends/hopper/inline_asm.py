"""Inline PTX that has effects, for use inside `plgpu.inline_mgpu`."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

# Side effects alone would let LLVM duplicate a barrier, a shuffle or an `.aligned` instruction into branches
# that a warp's threads take apart. JAX 0.11 has no way to say so.
_CONVERGENT: dict[str, Any] = (
    {"convergent": True} if "convergent" in inspect.signature(llvm.inline_asm).parameters else {}
)


def inline_asm(text: str, constraints: str, operands: Sequence[ir.Value], result: Any = None) -> Any:
    """`result` is the MLIR type of what it returns, if anything."""
    kind = ir.Type.parse("!llvm.void") if result is None else result
    return llvm.inline_asm(kind, operands, text, constraints, has_side_effects=True, **_CONVERGENT)
