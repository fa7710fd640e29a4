"""Estimates time on a TPU by replaying the compiler's final instruction schedule.

One bundle issues each cycle, and only the scalar unit decides which bundles run. So the replay interprets
the scalar instructions, counts the bundles that it passes, and stalls where a matrix unit is still busy or a
DMA has not yet arrived.

It leaves out other stalls that the schedule does not show, launch cost, and the copies that XLA overlaps with
kernels. It raises `ReplayError` for whatever else it cannot follow.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tuner.offline.replay.blocks import basic_blocks
from tuner.offline.replay.core import Core
from tuner.offline.replay.listing import CORE_INDEX_ADDRESS, Instruction, parse
from tuner.support.chips import Tpu


class KernelTime(NamedTuple):
    ms: float
    issue_ms: float
    """`ms` less the waits for DMAs."""
    hbm_bytes: int
    """Read and written."""
    matrix_macs: int
    """The most multiply-adds that the matrix instructions which ran can have done."""
    grid_steps: int = 0
    """Turns of the outermost loop, on the busiest core."""


def replay(listing: str, operands: Mapping[int, bytes], tpu: Tpu) -> KernelTime:
    """Runs one kernel. `operands` holds the bytes of its integer operands, by position."""
    bundles = parse(listing)
    blocks = basic_blocks(bundles, tpu)
    is_split = _reads_core_index(step for bundle in bundles for step in bundle.instructions)
    cores_differ = _reads_core_index(step for block in blocks for _, step in block.steps)
    cores = [Core(tpu, operands, index) for index in range(tpu.cores if cores_differ else 1)]
    for core in cores:
        core.run(blocks)
    if is_split and not cores_differ:
        cores *= tpu.cores
    return KernelTime(
        ms=max(core.issued + core.stalled for core in cores) / tpu.clock_hz * 1e3,
        issue_ms=max(core.issued for core in cores) / tpu.clock_hz * 1e3,
        hbm_bytes=sum(core.hbm_bytes for core in cores),
        matrix_macs=sum(core.matmul_rows for core in cores) * tpu.matrix_width**2,
        grid_steps=max(core.grid_steps for core in cores),
    )


def _reads_core_index(steps: Iterable[Instruction]) -> bool:
    return any(step.op == "sld" and step.operands == ((CORE_INDEX_ADDRESS,),) for step in steps)
