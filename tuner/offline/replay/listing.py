"""Reads libtpu's final instruction bundles, keeping what can steer a kernel or take time."""

from __future__ import annotations

import re
from typing import NamedTuple

from tuner.support.errors import ReplayError

type Term = str | int
"""A register's name or a constant."""

CORE_INDEX_ADDRESS = 1 << 19
"""Where a kernel that is split between cores reads which one it is: allocation 0."""

_COMMENT = re.compile(r"/\*.*?\*/", re.S)
_BUNDLE = re.compile(r"^ *(?:0x[0-9a-f]+|0) +(\w\w)? *:[ >]*\{(.*)\}(.*)$", re.M)
_SCALAR = re.compile(r"%(?:[sp]\d+_([sp]\d+)|\d+) = (vsyncadd|(?!v)\S+)([^;]*)")
_GUARD = re.compile(r"\((!?)%p\d+_(p\d+)[^)]*\),?")
_NOISE = re.compile(r"\[(?:thread|resolvable):\S+\]|(?<=\d) +\[#allocation\d+\] *$")
_TERM = re.compile(r"(!?)%[sp]\d+_([sp]\d+)|#allocation(\d+)(\w*)|\$?(-?0x[0-9a-f]+|-?\d+)")
_NO_EFFECT = ("shalt", "sphi", "sfence", "sdelay", "compiler", "setrng", "cld")
_COPIES = ("int_to_ptr", "smov", "pmov")
_ROWS_PER_MATMUL = {"lmr": 8, "f32": 8, "bf16": 16}
"""By the first of these that an instruction's name holds. `lmr` streams rows that were loaded before."""


class Instruction(NamedTuple):
    op: str
    target: str | None
    operands: tuple[tuple[Term, ...], ...]
    """Each is the sum of its terms."""
    guard: str | None = None
    guard_value: bool = True

    @property
    def reads(self) -> set[str]:
        registers = {term for operand in self.operands for term in operand if isinstance(term, str)}
        return registers | {self.guard} if self.guard else registers


class Matmul(NamedTuple):
    unit: str
    rows: int


class Bundle(NamedTuple):
    """What issues in one cycle."""

    instructions: list[Instruction]
    matmuls: list[Matmul]
    is_labelled: bool
    starts_regions: list[int]
    ends_region: bool
    text: str


def parse(listing: str) -> list[Bundle]:
    # Only a comment tells which half of a division is wanted.
    listing = re.sub(r"sdivrem(?=[^;}]*(?:kDiv|sdiv))", "sdiv", listing)
    bundles = [
        Bundle(
            instructions=[found for parts in _SCALAR.findall(body) if (found := _instruction(*parts))],
            matmuls=_matmuls(body) if "vmatmul" in body else [],
            is_labelled=bool(label),
            starts_regions=[int(number) for number in re.findall(r"@(\d+)", notes)] if notes else [],
            ends_region="@end" in notes,
            text=body,
        )
        for label, body, notes in _BUNDLE.findall(_COMMENT.sub(_region_marks, listing))
    ]
    if not bundles:
        raise ReplayError("the listing holds no bundles")
    return bundles


def _region_marks(comment: re.Match[str]) -> str:
    text = comment[0]
    if "region" not in text:
        return ""
    starts = "".join(f"@{number} " for number in re.findall(r"Start[^:]*?region (\d+)", text))
    return starts + ("@end" if "End region" in text else "")


def _matmuls(body: str) -> list[Matmul]:
    """Types narrower than bfloat16 pack 32 rows into a register."""
    names = [op.split(".") for op in re.findall(r"= (vmatmul\S*)", body)]
    return [
        Matmul(name[-1], next((rows for part, rows in _ROWS_PER_MATMUL.items() if part in name), 32))
        for name in names
    ]


def _instruction(target: str, op: str, rest: str) -> Instruction | None:
    if op.startswith(_NO_EFFECT):
        return None
    if op.startswith("inlined_call_operand"):
        index = re.search(r"index: (\d+)", rest)
        if index is None:
            raise ReplayError(f"an operand has no index: {rest.strip()}")
        by_value = "no" in op or "[]" in rest.split(",")[0]
        return Instruction("operand_value" if by_value else "operand_address", target, ((int(index[1]),),))
    guard = _GUARD.search(rest)
    rest = _NOISE.sub("", _GUARD.sub("", rest))
    if op.startswith("sst"):
        rest = ",".join(rest.rsplit("]", 1))
    operands = tuple(_operand(text) for text in rest.split(",") if text.strip())
    op, written, operands = _spills_as_registers(op, target or None, operands)
    if op.startswith(_COPIES) and operands == ((written,),):
        return None  # A new name for a register, not an instruction.
    if guard is None:
        return Instruction(op, written, operands)
    return Instruction(op, written, operands, guard[2], not guard[1])


def _operand(text: str) -> tuple[Term, ...]:
    registers: list[Term] = []
    constant = 0
    for negated, register, allocation, suffix, number in _TERM.findall(text):
        if negated:
            raise ReplayError(f"a negated operand is not modelled: {text.strip()}")
        if register:
            registers.append(register)
        elif suffix == "_spill" and "+" not in text:
            registers.append(f"spill{allocation}")
        else:
            constant += int(number, 0) if number else (int(allocation) + 1) * CORE_INDEX_ADDRESS
    return (*registers, constant) if constant or not registers else tuple(registers)


def _spills_as_registers(
    op: str, target: str | None, operands: tuple[tuple[Term, ...], ...]
) -> tuple[str, str | None, tuple[tuple[Term, ...], ...]]:
    """Nothing points at a spill slot, so as a register it can be pruned with the values that pass through."""
    if op in ("sld", "sst") and str(slot := operands[0][0]).startswith("spill"):
        return ("smov", target, operands) if op == "sld" else ("smov", str(slot), operands[1:])
    return op, target, operands
