"""A TPU step's time, VMEM and HBM by arithmetic on its schedule, with neither a chip nor libtpu.

`ours.py` and `jax_splash.py` count what each library's kernels do, and `timing.py` prices the counts with
constants that `benchmarks.model_accuracy` fits.
"""

from __future__ import annotations

from splash_attn.core.backend import Kernel
from splash_attn.core.block_sizes import BlockSizes
from tuner.libraries.fields import step_kernels
from tuner.offline.model import jax_splash, ours, surroundings, timing
from tuner.offline.model.call import Call
from tuner.offline.model.timing import Work
from tuner.programs.builders import AttentionPrograms
from tuner.programs.jobs import Outcome

_COUNTERS = {"splash_attn": ours, "jax": jax_splash}
_CLEAR_VMEM_SHARE = 0.9
"""Of the limit. Nothing compiles a modelled pick, so it must not rest on the last few MiB."""


class StepModel:
    """Of one call on one TPU. Every `BlockSizes` must be complete."""

    def __init__(self, programs: AttentionPrograms, keeps_remainder: bool = True) -> None:
        self._programs, self._counter = programs, _COUNTERS[programs.library_name]
        call = (programs.attention, programs.chip, programs.producer, programs.forward_only)
        self._call = Call(*call, keeps_remainder and not programs.forward_only)
        self._fit = timing.fits()[programs.library_name]

    def is_surely_faster(self, outcome: Outcome, other: Outcome) -> bool:
        """Whether the gain exceeds the error that nine in ten held-out steps stay within."""
        return outcome.ms * (1 + self._fit.error) < other.ms

    def outcome(self, sizes: BlockSizes, kernel: Kernel | None = None) -> Outcome:
        """Of the whole step, unless a `kernel` is named. A kernel is charged its step's memory."""
        kernels = (kernel,) if kernel else step_kernels(sizes.use_fused_bwd_kernel, self._call.forward_only)
        kernel_ms = sum(self.kernel_ms(each, sizes) for each in kernels)
        temp_bytes = self._counter.temp_bytes(self._call, sizes, forward_only=kernels == (Kernel.FORWARD,))
        temp_bytes += surroundings.temp_bytes(self._call)
        library = self._programs.library
        return Outcome(
            ms=kernel_ms + timing.on_hardware(self.ms_around(kernels, sizes, is_step=kernel is None), 0),
            hbm_bytes=surroundings.argument_and_result_bytes(self._call) + temp_bytes,
            temp_hbm_bytes=temp_bytes,
            compiler_options=dict(library.compiler_options(kernels, sizes)[-1]),
            kernel_ms=kernel_ms,
            vmem_bytes=max(library.vmem_bytes(each, sizes) for each in kernels),
        )

    def kernel_ms(self, kernel: Kernel, sizes: BlockSizes) -> float:
        work = self.work(kernel, sizes)
        return timing.on_hardware(timing.schedule_ms(work, self._fit.constants), work.grid_steps)

    def work(self, kernel: Kernel, sizes: BlockSizes) -> Work:
        return self._counter.work(self._call, kernel, sizes)

    def ms_around(self, kernels: tuple[Kernel, ...], sizes: BlockSizes, is_step: bool = True) -> float:
        """What XLA does outside the kernels, as the replay would time it."""
        moved = sum(self._counter.bytes_moved_around(self._call, kernel, sizes) for kernel in kernels)
        return self._call.transfer_ms(moved) + (surroundings.producer_ms(self._call) if is_step else 0)

    def is_clear_of_vmem_limit(self, kernel: Kernel, sizes: BlockSizes) -> bool:
        library = self._programs.library
        return library.vmem_bytes(kernel, sizes) <= _CLEAR_VMEM_SHARE * library.vmem_limit
