"""The kernels that can be tuned: ours, and JAX's splash."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import jax

from splash_attn.core.backend import Gradients, Inputs, Kernel, Outputs
from splash_attn.core.block_sizes import BlockSizes
from tuner.workload.attention import Attention

_MODULES = {"splash_attn": "tuner.libraries.ours", "jax": "tuner.libraries.jax_splash"}
LIBRARIES = tuple(_MODULES)


class Library(Protocol):
    """One library's kernels, for one attention call on one chip. Arrays are `[batch, heads, seq, dim]`."""

    vmem_limit: int
    """The most that a kernel can be given on a TPU."""

    def defaults(self) -> BlockSizes:
        """What runs when the user chooses nothing."""

    def completed(self, sizes: BlockSizes) -> BlockSizes:
        """What runs when the user passes `sizes`. Raises ValueError if they cannot."""

    def start(self, fused: bool) -> BlockSizes | None:
        """Where the search of one form of the backward pass begins, or None if that form cannot run."""

    def search_space(self, kernel: Kernel) -> Mapping[str, Sequence[Any]]: ...

    def why_invalid(self, kernel: Kernel, sizes: BlockSizes) -> str | None:
        """Why the kernel cannot run with `sizes`, by arithmetic alone, or None."""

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
    return importlib.import_module(_MODULES[name]).Kernels(attention, chip, interpret)
