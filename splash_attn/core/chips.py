"""The one table of chips: those with tuned sizes, and which of them stands in for any other."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

# Not on first use: importing it adds a setting to the key of every `jit` cache, so a program that was being
# compiled at the time would be traced and compiled again at its second step.
from jax.experimental.pallas import tpu as pltpu


class Gpu(NamedTuple):
    """A family of NVIDIA cards that run the same kernels, as its best-known card has it."""

    capability: tuple[int, int]
    multiprocessors: int
    shared_kib: int
    """The shared memory that one block can have."""
    most_macs_per_s: float
    """In 16 bits. No card of the family does more."""


GPUS = {
    "a100": Gpu((8, 0), 108, 163, 0.17e15),
    "a10": Gpu((8, 6), 72, 99, 0.1e15),
    "l4": Gpu((8, 9), 58, 99, 0.25e15),
    "h100": Gpu((9, 0), 132, 227, 0.55e15),
    "b200": Gpu((10, 0), 148, 227, 1.4e15),
    "rtx5090": Gpu((12, 0), 170, 99, 0.3e15),
}
TPU_CHIPS = ("v4", "v5e", "v5p", "v6e", "7x")
CHIPS = (*TPU_CHIPS, *GPUS)

_NAMES = {
    "v4": r"v?4",
    "v5e": r"v?5(e|lite(pod)?)",
    "v5p": r"v?5p?",
    "v6e": r"v?6(e|lite(pod)?)?|trillium",
    "7x": r"v?7x?|ironwood",
    "a100": r"a(100|800|30)(?!0).*|ampere|sm80",
    "a10": r"a(10g?|16|2|40)|(rtx)?a\d{4}.*|rtx30\d0.*|sm8[67]",
    "l4": r"l(2|4|20|40s?)|rtx40\d0(?!ada).*|rtx\d{4}.*ada.*|ada|sm89",
    "h100": r"g?h\d{2,3}.*|hopper|sm90a?",
    "b200": r"g?b[123]00.*|blackwell|sm10[03]a?",
    "rtx5090": r"rtx50[5-9]0.*|rtxpro\d{4}.*|gb10|sm12[01]a?",
}


def find_chip(name: str) -> str | None:
    """One of `CHIPS`, from a device kind or a common name: `TPU v5 lite`, `v5litepod-16`, `H100`."""
    without_slice = re.sub(r"(?<=\w\w)[-:]\d{1,4}(x\d+)*$(?<!rtx-\d{4})", "", name.strip().lower())
    bare = re.sub(r"^((cloud)?tpu|(nvidia|grid)?(geforce)?)", "", re.sub(r"[\s_-]", "", without_slice))
    return next((chip for chip, pattern in _NAMES.items() if re.fullmatch(pattern, bare)), None)


def platform_of(chip: str) -> str:
    return "gpu" if chip in GPUS else "tpu"


def gpu_of(capability: str) -> str | None:
    """The family of a card with this compute capability, such as "8.9". None if there are no kernels for it.

    One that is not listed gets the least shared memory that any card has.
    """
    if not re.fullmatch(r"\d+\.\d+", capability):  # AMD's are names.
        return None
    major, minor = map(int, capability.split("."))
    older = [name for name, gpu in GPUS.items() if (major, 0) <= gpu.capability <= (major, minor)]
    if older:
        return older[-1]
    return None if major < 8 else "rtx5090"


def nearest_tpu(device_kind: str | None) -> str | None:
    """The chip whose sizes serve a TPU with none of its own. What fits v4's memories fits every later chip's.

    None for a v2 or v3: they have 16 KiB of SMEM for the kernels' tables, and Mosaic has no bfloat16 there.
    """
    generation = int(found[0]) if (found := re.search(r"\d+", device_kind or "")) else 4
    return "7x" if generation > 7 else "v4" if generation >= 4 else None


@functools.cache
def tpu_info(chip: str) -> Any:
    """JAX's `TpuInfo` for one device: `vmem_capacity_bytes` for each of its `num_cores`, and so on."""
    version = pltpu.ChipVersion(chip)
    return pltpu.get_tpu_info_for_chip(version, 2 if version.supports_megacore else 1)
