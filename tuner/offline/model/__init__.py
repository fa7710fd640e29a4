"""A TPU step's time, VMEM and HBM by arithmetic on its schedule, with neither a chip nor libtpu.

A module for each library counts what its kernels do, and `timing.py` prices the counts.
"""

from __future__ import annotations

from typing import Any

from splash_attn.core.backend import Kernel
from splash_attn.core.block_sizes import BlockSizes
from tuner.libraries.fields import step_kernels
from tuner.offline.model import jax_splash, ours, surroundings, timing, tokamax_splash
from tuner.offline.model.call import Call
from tuner.offline.model.timing import Work
from tuner.programs.builders import AttentionPrograms
from tuner.programs.jobs import Outcome

_COUNTERS: dict[str, Any] = {"splash_attn": ours, "jax": jax_splash, "tokamax": tokamax_splash}
_CLEAR_VMEM_SHARE = 0.9
"""Of the limit. Nothing compiles a modelled pick, so it must not rest on the last few MiB."""


class StepModel:
    """Of one call on one TPU. Every `BlockSizes` must be complete."""

    def __init__(self, programs: AttentionPrograms, keeps_remainder: bool = True) -> None:
        self._programs, self._counter = programs, _COUNTERS[programs.library_name]
        call = (programs.attention, programs.chip, programs.producer, programs.forward_only)
        self.call = Call(*call, keeps_remainder and not programs.forward_only)

    def is_surely_faster(self, outcome: Outcome, other: Outcome) -> bool:
        return outcome.ms * (1 + timing.fits()[self._programs.library_name].error) < other.ms

    def outcome(self, sizes: BlockSizes, kernel: Kernel | None = None) -> Outcome:
        """Of the whole step, unless a `kernel` is named. A kernel is charged its step's memory."""
        call, library = self.call, self._programs.library
        kernels = (kernel,) if kernel else step_kernels(sizes.use_fused_bwd_kernel, call.forward_only)
        kernel_ms = sum(self.kernel_ms(each, sizes) for each in kernels)
        rates = timing.chip_rates()[call.chip]
        around_ms = rates.dma * sum(self.ms_around(each, sizes) for each in kernels)
        producer_ms = 0 if kernel else rates.slowdown * surroundings.producer_ms(call)
        temp_bytes = self.temp_bytes(sizes, kernels)
        return Outcome(
            ms=kernel_ms + around_ms + producer_ms,
            hbm_bytes=surroundings.argument_and_result_bytes(call) + temp_bytes,
            temp_hbm_bytes=temp_bytes,
            compiler_options=dict(library.compiler_options(kernels, sizes)[-1]),
            kernel_ms=kernel_ms,
            vmem_bytes=max(library.vmem_bytes(each, sizes) for each in kernels),
        )

    def kernel_ms(self, kernel: Kernel, sizes: BlockSizes) -> float:
        chip, constants = self.call.chip, timing.fits()[self._programs.library_name].constants
        return timing.kernel_ms(self.work(kernel, sizes), chip, constants, timing.chip_rates()[chip])

    def work(self, kernel: Kernel, sizes: BlockSizes) -> Work:
        return self._counter.work(self.call, kernel, sizes)

    def ms_around(self, kernel: Kernel, sizes: BlockSizes) -> float:
        """What XLA moves for the kernel's sake, at the nominal bandwidth."""
        return self.call.transfer_ms(self._counter.bytes_moved_around(self.call, kernel, sizes))

    def temp_bytes(self, sizes: BlockSizes, kernels: tuple[Kernel, ...]) -> int:
        own = self._counter.temp_bytes(self.call, sizes, forward_only=kernels == (Kernel.FORWARD,))
        return own + surroundings.temp_bytes(self.call)

    def is_clear_of_vmem_limit(self, kernel: Kernel, sizes: BlockSizes) -> bool:
        library = self._programs.library
        return library.vmem_bytes(kernel, sizes) <= _CLEAR_VMEM_SHARE * library.vmem_limit(kernel, sizes)
