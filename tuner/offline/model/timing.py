"""Prices what a kernel does.

The matrix units (MXU), the vector unit (VPU) and the DMAs overlap, but not perfectly, so their times combine
as a p-norm: between their sum and the longest of them. What cannot overlap is then added.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from importlib import resources
from typing import NamedTuple

from splash_attn.core.backend import Kernel
from tuner.support.chips import TPUS

# What hardware adds to the schedule, as `benchmarks.replay_accuracy` fits it to published v6e timings.
SLOWDOWN = 1.079
MS_PER_GRID_STEP = 1.62e-4

FITS_FILE = resources.files(__package__) / "fits.json"


class Work(NamedTuple):
    """One kernel's counts, over all cores. A dict's keys name the constants that price its values."""

    kernel: Kernel
    chip: str
    mxu_macs: float
    """With the padding to the unit's width."""
    vpu: dict[str, float]
    """Vector work that runs beside the matrix products."""
    serial: dict[str, float]
    """Work during which the matrix units fill, drain or wait."""
    streamed_bytes: float
    """Moved while the kernel computes."""
    awaited_bytes: float
    """Moved while it waits."""
    steps: float
    core_share: float
    """The busiest core's."""

    @property
    def grid_steps(self) -> float:
        return self.steps * self.core_share


class Fit(NamedTuple):
    constants: dict[str, float]
    error: float


@functools.cache
def fits() -> dict[str, Fit]:
    """By library."""
    return {name: Fit(**fit) for name, fit in json.loads(FITS_FILE.read_bytes()).items()}


def schedule_ms(work: Work, constants: Mapping[str, float]) -> float:
    """What the replay would give."""
    tpu = TPUS[work.chip]
    side = "forward" if work.kernel == Kernel.FORWARD else "backward"

    def cycles(counts: dict[str, float]) -> float:
        return sum(constants[f"{side} {name}"] * count for name, count in counts.items())

    mxu = constants[f"mxu of {tpu.matrix_width}"] * work.mxu_macs / tpu.matrix_macs_per_cycle
    vpu = constants.get(f"vpu of {work.chip}", 1) * cycles(work.vpu)
    serial = constants.get(f"serial of {work.chip}", 1) * cycles(work.serial)
    computing = _norm(mxu, vpu, constants["unit overlap"]) + serial
    cycles_per_byte = tpu.clock_hz / tpu.hbm_bytes_per_s
    overlapped = _norm(computing, work.streamed_bytes * cycles_per_byte, constants["dma overlap"])
    return (overlapped + work.awaited_bytes * cycles_per_byte) * work.core_share / tpu.clock_hz * 1e3


def on_hardware(schedule_ms: float, grid_steps: float) -> float:
    return SLOWDOWN * schedule_ms + MS_PER_GRID_STEP * grid_steps


def _norm(a: float, b: float, power: float) -> float:
    longest = max(a, b)
    return longest and longest * ((a / longest) ** power + (b / longest) ** power) ** (1 / power)
