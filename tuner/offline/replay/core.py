"""One TPU core, reduced to its scalar unit and its DMAs.

Each instruction is decoded once into a closure over the register file, because a kernel runs millions.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tuner.offline.replay.arithmetic import BINARY, COMPARISONS, DIVISIONS, SIGN, UNARY, UNKNOWN, WORD
from tuner.offline.replay.blocks import TAKEN, Block
from tuner.offline.replay.listing import CORE_INDEX_ADDRESS, Instruction, Term
from tuner.support.chips import Tpu
from tuner.support.errors import ReplayError

type Step = Callable[[], None]

DMA_LATENCY_S = 0.5e-6
_MOST_BLOCKS = 50_000_000
"""Visits to one block. A causal mask over a million tokens and 16 heads stays under this."""
_OPERAND_SPACING = 22
"""Operand `i` is given the address `(i + 1) << 22`, so that a DMA's source tells which one it reads."""


class Core:
    def __init__(self, tpu: Tpu, operands: Mapping[int, bytes], index: int = 0) -> None:
        self.tpu, self.operands = tpu, operands
        self.stalled = 0.0
        self.issued = 0
        self.hbm_bytes = 0
        self.matmul_rows = 0
        self.grid_steps = 0
        self._semaphores: collections.Counter[int] = collections.Counter()
        self._registers: list[Any] = []
        self._slots: dict[Term, int] = {}
        self._smem: dict[int, Any] = {CORE_INDEX_ADDRESS: index}
        self._quotients: collections.deque[Any] = collections.deque()
        self._arrivals: dict[int, float] = {}
        self._bus_free_at = 0.0

    def run(self, blocks: list[Block]) -> None:
        program = [
            ([self._decode(step, cycle) for cycle, step in block.steps], block.cycles, block.jump)
            for block in blocks
        ]
        registers, taken = self._registers, self._slot(TAKEN)
        visits, at = [0] * len(blocks), 0
        while at < len(program):
            steps, cycles, jump = program[at]
            for step in steps:
                step()
            visits[at] += 1
            self.issued += cycles
            if jump is not None and registers[taken]:
                self.issued += blocks[at].jump_cycles
                at = jump
                if visits[at] > _MOST_BLOCKS:
                    raise ReplayError("the replay does not end")
            else:
                at += 1
        self.matmul_rows = sum(count * block.matmul_rows for count, block in zip(visits, blocks, strict=True))
        loop_ends = [at for at, block in enumerate(blocks) if block.jump is not None and block.jump <= at]
        self.grid_steps = visits[loop_ends[-1]] if loop_ends else 1

    def _slot(self, term: Term) -> int:
        """Constants live in the register file too, so that a closure need not tell them apart."""
        if term not in self._slots:
            self._slots[term] = len(self._registers)
            self._registers.append(term & WORD if isinstance(term, int) else 0)
        return self._slots[term]

    def _decode(self, instruction: Instruction, cycle: int) -> Step:
        if instruction.op == "sst":
            return self._store(instruction)
        try:
            step = self._load(instruction) if instruction.op == "sld" else self._operate(instruction, cycle)
        except ValueError:
            raise ReplayError(f"{instruction.op} has operands of a form that is not modelled") from None
        if instruction.guard is None:
            return step
        registers, guard, wanted = self._registers, self._slot(instruction.guard), instruction.guard_value

        def guarded() -> None:
            if registers[guard] == wanted:
                step()

        return guarded

    def _address(self, terms: tuple[Term, ...]) -> tuple[int, int]:
        if len(terms) > 2:
            raise ReplayError("an address of more than two terms is not modelled")
        return self._slot(terms[0]), self._slot(terms[1] if len(terms) > 1 else 0)

    def _load(self, instruction: Instruction) -> Step:
        registers, read = self._registers, self._smem.get
        (base, offset), target = self._address(instruction.operands[0]), self._slot(instruction.target or "")

        def load() -> None:
            registers[target] = read(registers[base] + registers[offset] & WORD, 0)

        return load

    def _store(self, instruction: Instruction) -> Step:
        registers, smem = self._registers, self._smem
        (base, offset), value = self._address(instruction.operands[0]), self._slot(instruction.operands[1][0])
        guard, wanted = self._slot(instruction.guard or 1), instruction.guard_value

        def store() -> None:
            if registers[guard] is UNKNOWN:
                smem[registers[base] + registers[offset] & WORD] = UNKNOWN
            elif registers[guard] == wanted:
                smem[registers[base] + registers[offset] & WORD] = registers[value]

        return store

    def _operate(self, instruction: Instruction, cycle: int) -> Step:
        registers, op = self._registers, instruction.op
        slots = [self._slot(term) for (term,) in instruction.operands]
        effect: Callable[..., Any]
        if op == "dma.done.wait":
            effect, slots = functools.partial(self._wait, cycle), slots[:2]
        elif op == "vsyncadd":
            effect, slots = self._signal, slots[:2]
        elif op.startswith("dma"):
            effect = functools.partial(self._start, op, cycle)
        elif divide := DIVISIONS.get(op.split(".")[0]):
            effect = functools.partial(self._divide, divide)
        elif op.startswith("spop.drf"):
            effect, slots = self._quotient, []
        elif op.startswith("operand_"):
            effect = self._operand_value if op == "operand_value" else lambda i: i + 1 << _OPERAND_SPACING
        elif instruction.target is None:
            raise ReplayError(f"the instruction {op} is not modelled")
        else:
            return _arithmetic(op, registers, self._slot(instruction.target), slots)
        target = self._slot(instruction.target or "discarded")

        def apply() -> None:
            registers[target] = effect(*[registers[slot] for slot in slots])

        return apply

    def _divide(self, divide: Callable[[int, int], int], a: int, b: int) -> None:
        self._quotients.append(divide(a, b or 1))

    def _quotient(self) -> Any:
        return self._quotients.popleft() if self._quotients else UNKNOWN

    def _operand_value(self, index: int) -> Any:
        return int.from_bytes(self.operands[index][:4], "little") if index in self.operands else UNKNOWN

    def _start(self, op: str, cycle: int, source: int, granules: int, destination: int, flag: int) -> None:
        size = granules * self.tpu.granule_bytes
        self._signal(flag, granules)
        if op.endswith("to_smem"):
            self._fill_smem(source, size, destination)
        if "hbm" in op or op == "dma.general":
            self.hbm_bytes += size
            start = max(self._bus_free_at, self.issued + cycle + self.stalled)
            self._bus_free_at = start + size / self.tpu.hbm_bytes_per_s * self.tpu.clock_hz
            self._arrivals[flag] = self._bus_free_at + DMA_LATENCY_S * self.tpu.clock_hz

    def _signal(self, flag: int, amount: int) -> None:
        self._semaphores[flag] = self._semaphores[flag] + amount & WORD

    def _wait(self, cycle: int, flag: int, granules: int) -> None:
        if self._semaphores[flag] < granules:
            raise ReplayError("the replay waits for a DMA that it never started")
        self.stalled = max(self.stalled, self._arrivals.get(flag, 0) - self.issued - cycle)

    def _fill_smem(self, source: int, size: int, destination: int) -> None:
        # Some chips shift an address left by 4 before a DMA.
        spacing = _OPERAND_SPACING + 4 if source >> _OPERAND_SPACING + 4 else _OPERAND_SPACING
        number, offset = divmod(source, 1 << spacing)
        words = [UNKNOWN] * (size // 4)
        if number - 1 in self.operands:
            start = offset * self.tpu.granule_bytes
            data = self.operands[number - 1][start : start + size]
            words = np.frombuffer(data.ljust(size, b"\0"), np.uint32).tolist()
        self._smem.update(enumerate(words, destination))


def _arithmetic(op: str, registers: list[Any], target: int, slots: list[int]) -> Step:
    name, *modifiers = op.split(".")
    a, b, c = (*slots, 0, 0, 0)[:3]
    function: Any = BINARY.get(op) or BINARY.get(name) or UNARY.get(name)
    flip = SIGN if "s32" in modifiers else 0

    def copy() -> None:
        registers[target] = registers[a]

    def select() -> None:
        registers[target] = registers[b] if registers[a] else registers[c]

    def compare() -> None:
        registers[target] = function(registers[a] ^ flip, registers[b] ^ flip)

    def unary() -> None:
        registers[target] = function(registers[a])

    def binary() -> None:
        registers[target] = function(registers[a], registers[b]) & WORD

    def unknown() -> None:
        registers[target] = UNKNOWN

    if name in ("smov", "pmov", "int_to_ptr"):
        return copy
    if name == "scalar_select":
        return select
    if "f32" in modifiers:
        return unknown
    if name == "scmp" and (function := COMPARISONS.get(modifiers[0])):
        return compare
    return unknown if function is None else unary if name in UNARY else binary
