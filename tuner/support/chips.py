"""What the tuner knows of each TPU, and the names that people give chips."""

from __future__ import annotations

import dataclasses
import re

from splash_attn.core.backend import CHIPS
from tuner.support.errors import TunerError

MIB = 1 << 20


@dataclasses.dataclass(frozen=True)
class Tpu:
    """Rates are those of one core."""

    topology: str
    clock_hz: float
    hbm_bytes_per_s: float
    matrix_width: int
    matrix_macs_per_cycle: int
    delay_slots: int
    """The most bundles that still issue after a taken branch."""
    vmem_bytes: int
    default_vmem_limit: int
    """What a kernel gets unless it, or a compiler flag, asks for more."""
    cores: int = 1
    """Cores that JAX shows as one device, and that split a parallel grid axis between them."""
    granule_bytes: int = 32
    """The unit of a DMA's size."""
    folds_delay_slots: bool = False
    """Whether one empty bundle stands for all the delay slots that are left."""
    counts_matrix_waits: bool = True
    """False where they are so few that the constants fitted to that chip's timings stand for them."""


TPUS = {
    "v4": Tpu("v4:2x2x1", 1.05e9, 0.61e12, 128, 1 << 16, 1, 16 * MIB, 16 * MIB, cores=2, granule_bytes=512),
    "v5e": Tpu("v5e:2x2", 1.50e9, 0.82e12, 128, 1 << 16, 4, 128 * MIB, 16 * MIB),
    "v5p": Tpu("v5p:2x2x1", 1.75e9, 1.23e12, 128, 1 << 16, 4, 64 * MIB, 16 * MIB, cores=2),
    "v6e": Tpu("v6e:2x2", 1.75e9, 1.64e12, 256, 1 << 18, 4, 128 * MIB, 32 * MIB, counts_matrix_waits=False),
    "7x": Tpu("tpu7x:2x2x1", 2.20e9, 3.70e12, 256, 1 << 18, 6, 64 * MIB, 32 * MIB, folds_delay_slots=True),
}

_NAMES = {
    "v4": r"v?4",
    "v5e": r"v?5(e|lite(pod)?)",
    "v5p": r"v?5p?",
    "v6e": r"v?6(e|lite(pod)?)?|trillium",
    "7x": r"v?7x?|ironwood",
    "h100": r"(nvidia)?(g?h[128]00.*|hopper)",
}


def chip_name(text: str) -> str:
    """One of `CHIPS`, from names such as `V6E`, `TPU v5 lite`, `v5litepod-16`, `trillium` or `H100`."""
    without_slice = re.sub(r"(?<=\w)[-:]\d+(x\d+)*$", "", text.strip().lower())
    bare = re.sub(r"^(cloud)?tpu", "", re.sub(r"[\s_-]", "", without_slice))
    for chip, pattern in _NAMES.items():
        if re.fullmatch(pattern, bare):
            return chip
    raise TunerError(f"chip {text!r} is unknown; choose from {', '.join(CHIPS)}.")


def peak_macs_per_s(chip: str) -> float:
    """No timing can beat this."""
    if chip not in TPUS:
        return 0.55e15
    tpu = TPUS[chip]
    return tpu.cores * tpu.matrix_macs_per_cycle * tpu.clock_hz
