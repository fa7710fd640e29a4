"""Prices what a kernel does.

The matrix units (MXU), the vector unit (VPU) and the DMAs overlap, but not perfectly, so their times combine
as a p-norm: between their sum and the longest of them. What cannot overlap is then added.

A library's constants are cycles for each thing that it counts. A chip's rates hold for every library, so
what a chip's timings of one kernel teach carries over to the others. `benchmarks.model_fit` fits both.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from importlib import resources
from typing import Any, NamedTuple

from splash_attn.core.backend import Kernel
from tuner.support.chips import TPUS

FITS_FILE = resources.files(__package__) / "fits.json"


class Work(NamedTuple):
    """One kernel's counts, over all cores. A dict's keys name the constants that price its values."""

    kernel: Kernel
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


class Rates(NamedTuple):
    """One chip's. The first two shape the compiler's schedule, and the rest are what hardware adds to it."""

    vpu: float = 1.0
    """The cycles of vector work, over a v6e's."""
    serial: float = 1.0
    """The same of serial work. Our kernels fill the MXU in another way, and have their own."""
    slowdown: float = 1.0
    """Of computing, over the schedule at the nominal clock."""
    dma: float = 1.0
    """The time to move bytes, over that at the nominal bandwidth."""
    step_us: float = 0.0
    launch_us: float = 0.0

    def as_replayed(self) -> Rates:
        return Rates(self.vpu, self.serial)

    def on_hardware(self, replayed_ms: float, grid_steps: float) -> float:
        return self.slowdown * replayed_ms + 1e-3 * self.step_us * grid_steps


class Fit(NamedTuple):
    """One library's."""

    constants: dict[str, float]
    error: float
    """That nine in ten held-out steps stay within. A smaller gain is not believed."""
    evidence: dict[str, Any]
    """By chip, or "replay": the likely error, and the calls that it was found on. See `evidence.py`."""


@functools.cache
def fits() -> dict[str, Fit]:
    return {name: Fit(**fit) for name, fit in json.loads(FITS_FILE.read_bytes())["libraries"].items()}


@functools.cache
def chip_rates() -> dict[str, Rates]:
    return {chip: Rates(**rates) for chip, rates in json.loads(FITS_FILE.read_bytes())["chips"].items()}


def kernel_ms(work: Work, chip: str, constants: Mapping[str, float], rates: Rates) -> float:
    """The counts may also be arrays, of many configurations."""
    tpu, side = TPUS[chip], "forward" if work.kernel == Kernel.FORWARD else "backward"

    def cycles(counts: dict[str, float]) -> float:
        return sum(constants.get(f"{side} {name}", 0) * count for name, count in counts.items())

    mxu = constants[f"mxu of {tpu.matrix_width}"] * work.mxu_macs / tpu.matrix_macs_per_cycle
    computing = _norm(mxu, rates.vpu * cycles(work.vpu), constants["unit overlap"])
    serial = constants.get(f"serial of {chip}", rates.serial) * cycles(work.serial)
    computing = rates.slowdown * (computing + serial)
    cycles_per_byte = rates.dma * tpu.clock_hz / tpu.hbm_bytes_per_s
    overlapped = _norm(computing, work.streamed_bytes * cycles_per_byte, constants[f"{side} dma overlap"])
    ms = (overlapped + work.awaited_bytes * cycles_per_byte) * work.core_share / tpu.clock_hz * 1e3
    return ms + 1e-3 * (rates.step_us * work.grid_steps + rates.launch_us)


def _norm(a: float, b: float, power: float) -> float:
    total = a + b + 1  # Keeps the powers from overflowing.
    return total * ((a / total) ** power + (b / total) ** power) ** (1 / power)
