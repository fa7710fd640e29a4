"""A worker's side of an offline trial."""

from __future__ import annotations

from tuner.offline import compiler
from tuner.offline.model import StepModel
from tuner.programs import copies
from tuner.programs.builders import AttentionPrograms, Program
from tuner.programs.jobs import Job, Outcome
from tuner.support.errors import ReplayError


def run(job: Job, chip: str) -> Outcome:
    compiler.enter()
    program = job.build()
    compiled, options = program.compile_with_fewest_options(
        lambda options: compiler.compile_for(chip, program.function, program.args, options)
    )
    try:
        replay = None if job.use_cost_model else compiled.estimate(program.useful_macs)
        times = _modelled(compiled, program, job) if replay is None else replay.calibrated
    except ReplayError as error:
        return Outcome(failure=f"the replay failed: {error}", replay_failed=True)
    return Outcome(
        ms=sum(times.values()),
        hbm_bytes=compiled.hbm_bytes,
        temp_hbm_bytes=compiled.temp_hbm_bytes,
        compiler_options=options,
        kernel_ms=sum(ms for name, ms in times.items() if compiled.module.find(name).is_kernel),
        copies=copies.find(compiled.module, times) if job.find_copies else [],
    )


def _modelled(compiled: compiler.Compiled, program: Program, job: Job) -> dict[str, float]:
    """XLA's own operations cost their bytes, and the Pallas kernels share the cost model's total."""
    entry = compiled.module.entry
    works = ("fusion", "copy", "transpose", "reshape", "reduce", "broadcast", "convolution", "pad", "convert")
    times = {name: compiled.bandwidth_time(name).ms for name, each in entry.items() if each.opcode in works}
    kernels = [name for name, each in entry.items() if each.is_kernel]
    if not isinstance(job.programs, AttentionPrograms):
        return times | {name: compiled.bandwidth_time(name).ms for name in kernels}
    model, sizes = StepModel(job.programs), job.programs.library.completed(job.sizes)
    total = sum(model.kernel_ms(kernel, sizes) for kernel in program.kernels)
    return times | {name: total / len(kernels) for name in kernels}
