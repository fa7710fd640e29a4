"""The rates and instruction sets of each TPU, which only the replay and the model need."""

from __future__ import annotations

import dataclasses

from splash_attn.backends import registry
from splash_attn.core.chips import CHIPS, GPUS, find_chip, tpu_info
from tuner.support.errors import TunerError

MIB = 1 << 20


@dataclasses.dataclass(frozen=True)
class Tpu:
    """Rates are those of one core."""

    name: str
    topology: str
    clock_hz: float
    hbm_bytes_per_s: float
    matrix_width: int
    matrix_macs_per_cycle: int
    delay_slots: int
    """The most bundles that still issue after a taken branch."""
    default_vmem_limit: int
    """What a kernel gets unless it, or a compiler flag, asks for more."""
    granule_bytes: int = 32
    """The unit of a DMA's size."""
    folds_delay_slots: bool = False
    """Whether one empty bundle stands for all the delay slots that are left."""
    counts_matrix_waits: bool = True
    """False where they are so few that the constants fitted to that chip's timings stand for them."""

    @property
    def cores(self) -> int:
        """Those that JAX shows as one device, and that split a parallel grid axis between them."""
        return tpu_info(self.name).num_cores


TPUS = {
    tpu.name: tpu
    for tpu in (
        Tpu("v4", "v4:2x2x1", 1.05e9, 0.61e12, 128, 1 << 16, 1, 16 * MIB, granule_bytes=512),
        Tpu("v5e", "v5e:2x2", 1.50e9, 0.82e12, 128, 1 << 16, 4, 16 * MIB),
        Tpu("v5p", "v5p:2x2x1", 1.75e9, 1.23e12, 128, 1 << 16, 4, 16 * MIB),
        Tpu("v6e", "v6e:2x2", 1.75e9, 1.64e12, 256, 1 << 18, 4, 32 * MIB, counts_matrix_waits=False),
        Tpu("7x", "tpu7x:2x2x1", 2.20e9, 3.70e12, 256, 1 << 18, 6, 32 * MIB, folds_delay_slots=True),
    )
}


def chip_name(text: str) -> str:
    """One of `CHIPS`, from names such as `V6E`, `TPU v5 lite`, `v5litepod-16`, `trillium` or `H100`."""
    if (chip := find_chip(str(text))) is None:
        raise TunerError(f"chip {text!r} is unknown; choose from {', '.join(CHIPS)}.")
    return chip


def entry_for(chip: str) -> registry.Entry:
    """The kernels that are tuned and checked on a chip."""
    if (entry := registry.tunable_for(chip)) is None:
        raise TunerError(f"no kernels with block sizes run on the {chip}.")
    return entry


def peak_macs_per_s(chip: str) -> float:
    """No timing can beat this."""
    if chip not in TPUS:
        return GPUS[chip].most_macs_per_s
    tpu = TPUS[chip]
    return tpu.cores * tpu.matrix_macs_per_cycle * tpu.clock_hz
