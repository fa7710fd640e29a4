"""The one table of chips: those with tuned sizes, and which of them stands in for any other."""

from __future__ import annotations

import functools
import re
from typing import Any

# Not on first use: importing it adds a setting to the key of every `jit` cache, so a program that was being
# compiled at the time would be traced and compiled again at its second step.
from jax.experimental.pallas import tpu as pltpu

TPU_CHIPS = ("v4", "v5e", "v5p", "v6e", "7x")
CHIPS = (*TPU_CHIPS, "h100")
H100_MULTIPROCESSORS = 132

_NAMES = {
    "v4": r"v?4",
    "v5e": r"v?5(e|lite(pod)?)",
    "v5p": r"v?5p?",
    "v6e": r"v?6(e|lite(pod)?)?|trillium",
    "7x": r"v?7x?|ironwood",
    "h100": r"(nvidia)?(g?h\d{2,3}.*|hopper)",
}


def find_chip(name: str) -> str | None:
    """One of `CHIPS`, from a device kind or a common name: `TPU v5 lite`, `v5litepod-16`, `H100`."""
    without_slice = re.sub(r"(?<=\w)[-:]\d+(x\d+)*$", "", name.strip().lower())
    bare = re.sub(r"^(cloud)?tpu", "", re.sub(r"[\s_-]", "", without_slice))
    return next((chip for chip, pattern in _NAMES.items() if re.fullmatch(pattern, bare)), None)


def nearest_tpu(device_kind: str | None) -> str:
    """The chip whose sizes serve a TPU with none of its own. What fits v4's memories fits every chip's."""
    generation = re.search(r"\d+", device_kind or "")
    return "7x" if generation and int(generation[0]) > 7 else "v4"


@functools.cache
def tpu_info(chip: str) -> Any:
    """JAX's `TpuInfo` for one device: `vmem_capacity_bytes` for each of its `num_cores`, and so on."""
    version = pltpu.ChipVersion(chip)
    return pltpu.get_tpu_info_for_chip(version, 2 if version.supports_megacore else 1)
