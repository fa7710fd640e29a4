"""Reads the text of a compiled HLO module."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from tuner.support.errors import HloError

_ARRAY = re.compile(r"\b(pred|[a-z]+\d\w*)\[([\d,]*)\](?:\{([\d,]*)(?::(?:T\(([\d,]+)\))?[^}]*)?\})?")
# A kernel's metadata may hold line breaks, so a line starts a new item only where it looks like one.
_ITEM_START = re.compile(r"\n(?=ENTRY |%| +(?:ROOT )?%|\}(?:, execution_thread=.*)?$)", re.M)
_HEADER = re.compile(r"^(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([a-z][\w-]*)\((.*?)\)(?:, (.*)|$)", re.S)


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    minor_to_major: tuple[int, ...]
    tile: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Without the padding of its tiles."""
        bits = re.search(r"\d+", self.dtype)
        return self.size * (int(bits[0]) if bits else 8) // 8

    @property
    def physical_shape(self) -> tuple[int, ...]:
        """The axis lengths in the order that memory holds them, the contiguous one last."""
        return tuple(self.shape[axis] for axis in reversed(self.minor_to_major))


class Instruction(NamedTuple):
    name: str
    results: list[Array]
    opcode: str
    operands: list[str]
    attributes: str

    def attribute(self, key: str) -> str:
        found = re.search(rf'\b{key}=(?:"([^"]*)"|%([\w.-]+)|\{{([^}}]*)\}})', self.attributes)
        return "".join(filter(None, found.groups())) if found else ""

    @property
    def is_kernel(self) -> bool:
        """Whether it is a Pallas call."""
        return self.opcode == "custom-call" and bool(
            re.match("tpu_custom_call|mosaic_gpu", self.attribute("custom_call_target"))
        )


class Module(NamedTuple):
    entry: dict[str, Instruction]
    computations: dict[str, dict[str, Instruction]]

    def find(self, name: str) -> Instruction:
        """An instruction with no operands or results, if the module has none of that name."""
        found = (computation[name] for computation in self.computations.values() if name in computation)
        return next(found, Instruction(name, [], "", [], ""))

    def operands(self, name: str) -> list[Array]:
        return [array for operand in self.find(name).operands for array in self.find(operand).results]


def parse(text: str) -> Module:
    """Raises `HloError` rather than leave anything out, since a lost instruction would look like a saving."""
    entry: dict[str, Instruction] = {}
    computations: dict[str, dict[str, Instruction]] = {}
    current: dict[str, Instruction] = {}
    for item in _ITEM_START.split(text):
        if header := _HEADER.match(item):
            current = computations[header[2]] = entry if header[1] else {}
        elif found := _INSTRUCTION.match(item):
            name, results, opcode, operands, attributes = found.groups("")
            arrays = [Array(dtype, *map(_integers, rest)) for dtype, *rest in _ARRAY.findall(results)]
            current[name] = Instruction(name, arrays, opcode, re.findall(r"%([^\s,]+)", operands), attributes)
        elif item.strip() and not item.startswith(("HloModule", "}")):
            raise HloError(f"the line {item.strip().splitlines()[0][:120]!r} is not understood")
    if not entry:
        raise HloError("it has no entry computation")
    for instruction in entry.values():
        if lost := [name for name in instruction.operands if name not in entry]:
            raise HloError(f"{instruction.name} reads {lost[0]}, which was not found")
    return Module(entry, computations)


def _integers(text: str) -> tuple[int, ...]:
    return tuple(int(number) for number in text.split(",") if number)
