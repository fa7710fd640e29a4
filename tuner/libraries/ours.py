"""This library's kernels, through `Backend`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from splash_attn.backends import defaults
from splash_attn.backends.tpu import vmem
from splash_attn.core.backend import TPU_CHIPS, Cotangents, Gradients, Inputs, Kernel, Outputs, Pass
from splash_attn.core.block_sizes import KERNEL_FIELDS, BlockSizes, with_other_backward
from splash_attn.core.options import Operands, Options
from splash_attn.dispatch import autodiff, passes
from tuner.libraries.fields import inner_tile
from tuner.support.chips import entry_for
from tuner.support.errors import TunerError
from tuner.workload.attention import Attention


class Kernels:
    def __init__(self, attention: Attention, chip: str, interpret: bool) -> None:
        self._attention, self._problem, self._chip = attention, attention.problem, chip
        entry = entry_for(chip)
        if obstacle := entry.obstacle(Operands(attention.inputs), chip):
            raise TunerError(f"the {chip} kernels cannot run this workload: {obstacle}.")
        self._backend, self._options = entry.backend, Options(implementation=entry.name, interpret=interpret)

    def defaults(self) -> BlockSizes:
        return self.completed(None)

    def completed(self, sizes: BlockSizes | None) -> BlockSizes:
        tuned = defaults.nearest(self._chip, self._problem)
        return self._backend.resolve_block_sizes(sizes, tuned, self._problem, self._chip)

    def defaults_from(self, tuned: BlockSizes | None) -> BlockSizes:
        """What the defaults would be if the chip's table held `tuned`, or nothing."""
        return self._backend.resolve_block_sizes(None, tuned, self._problem, self._chip)

    def starts(self) -> list[BlockSizes]:
        sizes = self.defaults()
        if self._problem.page_size:  # It has no backward pass.
            return [sizes]
        try:
            other = self.completed(with_other_backward(sizes))
        except ValueError:
            return [sizes]
        return [sizes] if other.use_fused_bwd_kernel == sizes.use_fused_bwd_kernel else [sizes, other]

    def search_space(self, kernel: Kernel, start: BlockSizes) -> Mapping[str, Sequence[Any]]:
        return self._backend.search_space(kernel, self._problem, self._chip)

    def why_invalid(self, kernel: Kernel, sizes: BlockSizes) -> str | None:
        return self._backend.why_invalid(kernel, sizes, self._problem, self._chip)

    def vmem_limit(self, kernel: Kernel, sizes: BlockSizes) -> int:
        return vmem.capacity_bytes(self._chip)

    def vmem_bytes(self, kernel: Kernel, sizes: BlockSizes) -> int:
        return vmem.needed_bytes(kernel, self._attention.tpu_tiling(kernel, sizes, self._chip, True), sizes)

    def unrolled_scores(self, kernel: Kernel, sizes: BlockSizes) -> int:
        """The TPU compiler unrolls an inner tile over all of a step's heads."""
        if self._problem.page_size:  # The back end bounds it.
            return 0
        heads = getattr(sizes, KERNEL_FIELDS[kernel].heads)
        return (heads or 1) * math.prod(inner_tile(kernel, sizes)) if self._chip in TPU_CHIPS else 0

    def compiler_options(self, kernels: Sequence[Kernel], sizes: BlockSizes) -> Sequence[Mapping[str, Any]]:
        return [{}]

    def attend(self, sizes: BlockSizes, inputs: Inputs) -> jax.Array:
        return autodiff.attend(inputs.marked(()), dataclasses.replace(self._options, block_sizes=sizes)).out

    def forward(self, sizes: BlockSizes, inputs: Inputs) -> Outputs:
        options = dataclasses.replace(self._options, block_sizes=sizes)
        return passes.forward(inputs.marked(()), options, Pass.TRAINING_FORWARD)

    def backward(self, sizes: BlockSizes, inputs: Inputs, outputs: Outputs, d_out: jax.Array) -> Gradients:
        options = dataclasses.replace(self._options, block_sizes=sizes)
        return passes.backward(inputs, outputs, Cotangents(d_out), options)
