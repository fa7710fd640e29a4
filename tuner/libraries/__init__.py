"""The kernels that can be tuned: ours, JAX's splash and tokamax's."""

from __future__ import annotations

import functools
import importlib.metadata
import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import jax

from splash_attn.core.backend import Gradients, Inputs, Kernel, Outputs
from splash_attn.core.block_sizes import BlockSizes
from tuner.support.errors import TunerError
from tuner.workload.attention import Attention

_MODULES = {"splash_attn": "ours", "jax": "jax_splash", "tokamax": "tokamax_splash"}
LIBRARIES = tuple(_MODULES)


class Library(Protocol):
    """One library's kernels, for one attention call on one chip. Arrays are `[batch, heads, seq, dim]`."""

    def defaults(self) -> BlockSizes:
        """What runs when the user chooses nothing."""

    def completed(self, sizes: BlockSizes) -> BlockSizes:
        """What runs when the user passes `sizes`. Raises ValueError if they cannot."""

    def starts(self) -> list[BlockSizes]:
        """Where the search of each form that can run begins, the defaults first. See `fields.form`."""

    def search_space(self, kernel: Kernel, start: BlockSizes) -> Mapping[str, Sequence[Any]]:
        """The values to try for each of the kernel's fields, in the form that `start` has."""

    def why_invalid(self, kernel: Kernel, sizes: BlockSizes) -> str | None:
        """Why the kernel cannot run with `sizes`, by arithmetic alone, or None."""

    def vmem_limit(self, kernel: Kernel, sizes: BlockSizes) -> int:
        """The most that the kernel can be given on a TPU."""

    def vmem_bytes(self, kernel: Kernel, sizes: BlockSizes) -> int:
        """An upper bound on what the kernel needs on a TPU."""

    def unrolled_scores(self, kernel: Kernel, sizes: BlockSizes) -> int:
        """How many the kernel's code spells out, where that sets the compile time. Otherwise 0."""

    def compiler_options(self, kernels: Sequence[Kernel], sizes: BlockSizes) -> Sequence[Mapping[str, Any]]:
        """The options to try in turn, the fewest first."""

    def attend(self, sizes: BlockSizes, inputs: Inputs) -> jax.Array:
        """Differentiable."""

    def forward(self, sizes: BlockSizes, inputs: Inputs) -> Outputs:
        """As it runs when a backward pass follows."""

    def backward(
        self, sizes: BlockSizes, inputs: Inputs, outputs: Outputs, d_out: jax.Array
    ) -> Gradients: ...


@functools.lru_cache(maxsize=64)
def load(name: str, attention: Attention, chip: str, interpret: bool = False) -> Library:
    return importlib.import_module(f"{__name__}.{_MODULES[name]}").Kernels(attention, chip, interpret)


def is_installed(name: str) -> bool:
    """Whether the library's kernels can be compiled. Older versions of tokamax lack some tuned fields."""
    try:
        version = importlib.metadata.version(name) if name == "tokamax" else None
    except importlib.metadata.PackageNotFoundError:
        return False
    return version is None or [*map(int, re.findall(r"\d+", version))] >= [0, 0, 18]


def require_installed(name: str) -> None:
    if not is_installed(name):
        raise TunerError(
            "compiling tokamax's kernel needs it: pip install 'tokamax>=0.0.18'. "
            "A search with --method modelled does not."
        )
