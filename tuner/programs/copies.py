"""Finds the copies and transposes in a compiled program."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tuner.programs.hlo import Array, Instruction, Module

SMALLEST_BYTES = 64 << 10
"""Smaller copies, of tables and constants, cost less than a microsecond."""

_MOVES = ("copy", "transpose", "reshape")
_FREE = ("parameter", "bitcast", "tuple", "get-tuple-element", "constant")
_PASSES_THROUGH = ("bitcast", "get-tuple-element", "copy-start", "copy-done", "slice-start", "slice-done")


@dataclasses.dataclass(frozen=True)
class Copy:
    """A layout is the array's type with its axes in memory order, the contiguous one last.

    Attributes:
      tensor: The argument or `jax.named_scope` that the data comes from, or else the compiler's name for it.
        A producer's weights and their gradients may appear as `"weights"`.
      fused: Whether it is part of an operation that also computes. Then `ms` is that whole operation's.
      instruction: Its name in the compiled HLO.
    """

    tensor: str
    from_layout: str
    to_layout: str
    bytes: int
    ms: float
    fused: bool
    instruction: str


def find(module: Module, times: Mapping[str, float]) -> list[dict[str, Any]]:
    """As dicts of `Copy`'s fields. Moves between HBM and VMEM that keep the layout are not counted."""
    copies = []
    weights = {
        _argument_name(each): sorted(each.results[0].shape)
        for each in module.entry.values()
        if each.opcode == "parameter" and _argument_name(each).startswith("w_")
    }
    for outer in module.entry.values():
        inside = list(_fused_instructions(module, outer))
        computes = any(each.opcode not in (*_MOVES, *_FREE, "convert", "fusion") for each in inside)
        for move in (outer, *inside):
            if move.opcode not in _MOVES or move.results[0].nbytes < SMALLEST_BYTES:
                continue
            source, result = module.operands(move.name)[0], move.results[0]
            if (
                move is not outer
                and source.physical_shape == result.physical_shape
                and move.opcode != "transpose"
            ):
                continue
            tensor, ms = _tensor(module, outer), times.get(outer.name, 0.0)
            # A projection's weights and their gradient lie in the same scope as its result.
            if tensor not in weights and sorted(result.shape) in weights.values():
                tensor = "weights"
            copies.append(
                Copy(tensor, _layout(source), _layout(result), result.nbytes, ms, computes, outer.name)
            )
    return [dataclasses.asdict(copy) for copy in copies]


def _fused_instructions(module: Module, instruction: Instruction) -> Iterator[Instruction]:
    if instruction.opcode == "fusion":
        for inner in module.computations[instruction.attribute("calls")].values():
            yield inner
            yield from _fused_instructions(module, inner)


def _layout(array: Array) -> str:
    return f"{array.dtype}[{','.join(map(str, array.physical_shape))}]"


def _tensor(module: Module, copy: Instruction) -> str:
    """Looks back to where the data comes from, then on to where it goes."""
    for instruction in (*_chain(module, copy, backwards=True), *_chain(module, copy, backwards=False)):
        if instruction.opcode == "parameter":
            return _argument_name(instruction)
        path = instruction.attribute("op_name")
        if scope := re.search(r"[/(](q|k|v|out)[/)]", path):
            return f"d_{scope[1]}" if "transpose(" in path else scope[1]
    return copy.attribute("op_name").partition("/")[2] or copy.name


def _argument_name(parameter: Instruction) -> str:
    return (re.findall(r"\w+", parameter.attribute("op_name")) or [parameter.name])[-1]


def _chain(module: Module, start: Instruction, backwards: bool) -> Iterator[Instruction]:
    """`start`'s neighbours on one side, as far as the first that computes."""
    current: Instruction | None = start
    while current is start or (current and current.opcode in (*_PASSES_THROUGH, *_MOVES)):
        assert current is not None
        if backwards:
            current = module.entry[current.operands[0]] if current.operands else None
        else:
            current = next((each for each in module.entry.values() if current.name in each.operands), None)
        if current is not None:
            yield current
