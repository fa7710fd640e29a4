"""Cuts a listing into basic blocks, and drops the instructions that cannot affect its time."""

from __future__ import annotations

import dataclasses
import itertools
from typing import NamedTuple

from tuner.offline.replay.listing import Bundle, Instruction
from tuner.support.chips import Tpu
from tuner.support.errors import ReplayError

TAKEN = "taken"
"""The register that holds a branch's outcome while its delay slots issue."""

_SIDE_EFFECTS = ("dma", "sst", "sdiv", "spop.drf")
_MOST_TIMED_ROWS = 16
"""Types narrower than bfloat16 stream as much faster as they pack more rows."""


@dataclasses.dataclass
class Block:
    steps: list[tuple[int, Instruction]]
    """Each instruction after its cycle within the block, in an order that is safe to run one by one."""
    cycles: int
    matmul_rows: int
    jump: int | None = None
    """The block that follows when `TAKEN` is set."""
    jump_cycles: int = 0


class _Branch(NamedTuple):
    target: int
    idle_cycles: int


def basic_blocks(bundles: list[Bundle], tpu: Tpu) -> list[Block]:
    branches = _branches(bundles, tpu)
    starts = sorted({0, len(bundles), *branches, *(branch.target for branch in branches.values())})
    blocks = []
    for start, stop in itertools.pairwise(starts):
        members = bundles[start:stop]
        cycles = _issue_cycles(members, tpu)
        steps = [(at, step) for at, each in zip(cycles, members, strict=True) for step in _in_sequence(each)]
        block = Block(steps, cycles[-1] + 1, sum(matmul.rows for each in members for matmul in each.matmuls))
        if branch := branches.get(stop):
            block.jump, block.jump_cycles = starts.index(branch.target), branch.idle_cycles
        blocks.append(block)
    _prune(blocks)
    return blocks


def _issue_cycles(bundles: list[Bundle], tpu: Tpu) -> list[int]:
    """The listing drops the cycles in which a core only waits for a matrix unit. This puts them back."""
    if not tpu.counts_matrix_waits:
        return list(range(len(bundles)))
    rows_per_cycle = tpu.matrix_width // 128
    free_at: dict[str, int] = {}
    cycles, cycle = [], -1
    for bundle in bundles:
        cycle = max([cycle + 1, *(free_at.get(matmul.unit, 0) for matmul in bundle.matmuls)])
        for unit, rows in bundle.matmuls:
            free_at[unit] = cycle + min(rows, _MOST_TIMED_ROWS) // rows_per_cycle
        cycles.append(cycle)
    return cycles


def _branches(bundles: list[Bundle], tpu: Tpu) -> dict[int, _Branch]:
    """Each branch, keyed by the bundle that follows its delay slots."""
    regions = {region: at for at, bundle in enumerate(bundles) for region in bundle.starts_regions}
    found = {
        at: step for at, bundle in enumerate(bundles) for step in bundle.instructions if _is_branch(step)
    }
    borders = {len(bundles), *found, *(at for at, bundle in enumerate(bundles) if bundle.is_labelled)}
    branches = {}
    for at, step in found.items():
        if (region := step.operands[-1][0]) not in regions:
            raise ReplayError(f"a branch leads to region {region}, which the listing does not mark")
        last = at + 1 + tpu.delay_slots
        end = next((after for after in range(at + 1, last) if after in borders), last)
        issued = _folded_slots(bundles[at + 1 : end], step) if tpu.folds_delay_slots else end - at - 1
        branches[at + 1 + issued] = _Branch(regions[int(region)], end - at - 1 - issued)
    return branches


def _folded_slots(window: list[Bundle], branch: Instruction) -> int:
    """The slots end at the last empty bundle, unless a later one still belongs to the branch."""
    for count in range(len(window), 0, -1):
        bundle = window[count - 1]
        if not bundle.text.strip():
            return count
        if bundle.ends_region or f"_{branch.guard})" in bundle.text or f"_{branch.guard}," in bundle.text:
            break
    return len(window)


def _is_branch(step: Instruction) -> bool:
    return step.op.startswith("sbr")


def _in_sequence(bundle: Bundle) -> list[Instruction]:
    """A bundle reads all its inputs before it writes, so a register that it needs for both is saved first."""
    steps = [_as_assignment(step) if _is_branch(step) else step for step in bundle.instructions]
    saved: dict[str, str] = {}
    for position, step in enumerate(steps):
        if step.target and any(step.target in later.reads for later in steps[position + 1 :]):
            saved[step.target] = f"old_{step.target}"
    if not saved:
        return steps
    saves = [Instruction("smov", copy, ((register,),)) for register, copy in saved.items()]
    return saves + [_renamed(step, saved) for step in steps]


def _as_assignment(branch: Instruction) -> Instruction:
    if branch.guard is None:
        return Instruction("smov", TAKEN, ((1,),))
    return Instruction("pmov" if branch.guard_value else "pneg", TAKEN, ((branch.guard,),))


def _renamed(step: Instruction, names: dict[str, str]) -> Instruction:
    operands = tuple(
        tuple(names.get(term, term) if isinstance(term, str) else term for term in operand)
        for operand in step.operands
    )
    return step._replace(operands=operands, guard=step.guard and names.get(step.guard, step.guard))


def _prune(blocks: list[Block]) -> None:
    """Most scalar work computes vector addresses and bounds checks. Backward liveness finds the rest."""
    for block in blocks:
        block.steps = [(cycle, _without_unused_addresses(step)) for cycle, step in block.steps]
    live_in: list[set[str]] = [set() for _ in range(len(blocks) + 1)]
    while True:
        kept, changed = {}, False
        for index, block in reversed(list(enumerate(blocks))):
            live = set(live_in[index + 1])
            if block.jump is not None:
                live |= live_in[block.jump] | {TAKEN}
            kept[index] = _needed_steps(block, live)
            changed |= live != live_in[index]
            live_in[index] = live
        if not changed:
            break
    for index, block in enumerate(blocks):
        block.steps = kept[index]


def _needed_steps(block: Block, live: set[str]) -> list[tuple[int, Instruction]]:
    """Also turns `live` from the registers needed after the block into those needed before it."""
    kept = []
    for cycle, step in reversed(block.steps):
        if step.target is None or step.target in live or step.op.startswith(_SIDE_EFFECTS):
            if step.target and not step.guard:
                live.discard(step.target)
            live |= step.reads
            kept.append((cycle, step))
    return kept[::-1]


def _without_unused_addresses(step: Instruction) -> Instruction:
    """Where a DMA reads and writes matters only if it fills scalar memory."""
    if not step.op.startswith("dma") or step.op == "dma.done.wait":
        return step
    if len(step.operands) < 4:
        raise ReplayError(f"{step.op} has too few operands")
    source, size, destination, flag = step.operands[:4]
    if step.op.endswith("to_smem"):
        return step._replace(operands=(source, size, destination, flag))
    return step._replace(operands=((0,), size, (0,), flag))
