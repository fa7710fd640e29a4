"""A worker's side of a trial on the attached device.

`prepare` may run in several workers at once. The rest use the device, and the caller runs one at a time.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tuner.offline.compiler import hbm_bytes
from tuner.programs import copies, hlo
from tuner.programs.builders import AttentionPrograms, Program
from tuner.programs.jobs import Job, Outcome
from tuner.run import accuracy
from tuner.support.chips import peak_macs_per_s
from tuner.support.errors import TunerError

_SAMPLES = 5
_REST_S = 0.04
"""Before each sample. A GPU that never rests lowers its clock, by an amount that varies."""
_SAMPLE_S = 0.01
"""Calls are queued back to back for this long, so that a sample is not mostly launch latency."""
_KEPT_EXECUTABLES = 32
_STRETCH = 100_003
_NO_CUDA_GRAPHS = {"xla_gpu_enable_command_buffer": ""}
"""A trace names a graph, and not the operations inside it."""


class _Prepared(NamedTuple):
    program: Program
    executable: Any
    options: dict[str, Any]
    useful_macs: int


_prepared: collections.OrderedDict[str, _Prepared] = collections.OrderedDict()


def device_kind() -> str:
    return jax.devices()[0].device_kind


def prepare(key: str, job: Job) -> None:
    """Compiles, unless this worker still holds the executable."""
    if key not in _prepared:
        program = job.build()
        lowered = jax.jit(program.function).lower(*program.args)
        traceable = _NO_CUDA_GRAPHS if job.find_copies and jax.default_backend() == "gpu" else {}
        executable, options = program.compile_with_fewest_options(
            lambda x: lowered.compile(x | traceable or None)
        )
        _prepared[key] = _Prepared(program, executable, options, program.useful_macs)
    _prepared.move_to_end(key)
    if len(_prepared) > _KEPT_EXECUTABLES:
        _prepared.popitem(last=False)
    for arg in jax.tree.leaves(_prepared[key].program.args):
        if isinstance(arg, jax.ShapeDtypeStruct):
            _repeater(arg)


def time_prepared(key: str, job: Job, chip: str) -> Outcome:
    program, executable, options, useful_macs = _prepared[key]
    call = functools.partial(executable, *random_inputs(program.args))
    ms = median_without_outliers(_samples_ms(call))
    if reason := impossible(ms, useful_macs, chip):
        return Outcome(failure=reason)
    outcome = Outcome(ms, hbm_bytes(executable), executable.memory_analysis().temp_size_in_bytes, options)
    if not job.find_copies:
        return outcome
    module, times = hlo.parse(executable.as_text()), _profile(call)
    kernel_ms = sum(times.get(name, 0) for name, each in module.entry.items() if each.is_kernel)
    return dataclasses.replace(outcome, kernel_ms=kernel_ms, copies=copies.find(module, times))


def check_prepared(key: str, job: Job) -> str | None:
    """How the step's results differ from the reference's, if they do."""
    if not isinstance(job.programs, AttentionPrograms):
        raise TunerError("only attention has a reference")
    program, executable, *_ = _prepared[key]
    if job.programs.attention.has_plain_reference:
        return accuracy.mismatch(job.programs, executable, random_inputs(program.args))
    if job.sizes == (defaults := job.programs.library.defaults()):
        return None
    trusted = jax.jit(job.programs.build(defaults).function)
    allowed = accuracy.tolerance(job.programs)
    return accuracy.disagreement(executable, trusted, random_inputs(program.args), allowed)


def random_inputs(args: Any) -> Any:
    """Repeats an odd stretch of normal values on the device, which is far quicker than sending them all."""
    generator = np.random.default_rng(0)

    def fill(path: Any, arg: Any) -> jax.Array:
        if not isinstance(arg, jax.ShapeDtypeStruct):
            return jax.device_put(arg)
        is_weight = "'w_" in jax.tree_util.keystr(path)
        spread = arg.shape[0] ** -0.5 if is_weight else 1
        return _repeater(arg)((spread * generator.standard_normal(_STRETCH)).astype(arg.dtype))

    return jax.block_until_ready(jax.tree.map_with_path(fill, args))


@functools.cache
def _repeater(result: jax.ShapeDtypeStruct) -> Any:
    stretch = jax.ShapeDtypeStruct((_STRETCH,), result.dtype)
    return jax.jit(lambda values: jnp.resize(values, result.shape)).lower(stretch).compile()


def median_without_outliers(samples: Sequence[float]) -> float:
    """Drops what lies more than three median deviations out."""
    values = np.array(samples)
    deviations = np.abs(values - np.median(values))
    return float(np.median(values[deviations <= 3 * np.median(deviations)]))


def impossible(ms: float, useful_macs: int, chip: str) -> str | None:
    floor_ms = useful_macs / peak_macs_per_s(chip) * 1e3
    if not ms > 0:
        return "the device gave no timing"
    return f"{ms:.3g} ms is impossible: the matrix work takes {floor_ms:.3g} ms" if ms < floor_ms else None


def _samples_ms(call: Callable[[], Any]) -> list[float]:
    def seconds_per_call(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            call()
        jax.block_until_ready(call())
        return (time.perf_counter() - start) / calls

    seconds_per_call(1)
    calls = math.ceil(_SAMPLE_S / seconds_per_call(1))
    samples = []
    for _ in range(_SAMPLES):
        time.sleep(_REST_S)
        jax.block_until_ready(call())  # Wakes the device.
        samples.append(seconds_per_call(calls) * 1e3)
    return samples


def _profile(call: Callable[[], Any], calls: int = 5) -> dict[str, float]:
    """The mean ms of each HLO instruction, from the device's own trace where it has one."""
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory):
            jax.block_until_ready([call() for _ in range(calls)])
        trace = jax.profiler.ProfileData.from_file(str(next(Path(directory).rglob("*.xplane.pb"))))
    planes = [plane for plane in trace.planes if re.match("/device:[GT]PU:0", plane.name)] or trace.planes
    times: dict[str, float] = collections.defaultdict(float)
    for event in (event for plane in planes for line in plane.lines for event in line.events):
        name = dict(event.stats).get("hlo_op") or event.name.partition(" = ")[0].lstrip("%")
        times[name] += event.duration_ns / 1e6 / calls
    return dict(times)
