"""Compiles for a TPU that is not attached, and estimates the time.

`enter()` takes over the process: call it in a worker or a script, never in a program that runs on a TPU.
"""

from __future__ import annotations

import atexit
import dataclasses
import functools
import importlib.util
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

from tuner.offline.model.timing import chip_rates
from tuner.offline.replay import KernelTime, operands, replay
from tuner.programs import hlo
from tuner.support import jax_internals
from tuner.support.chips import TPUS
from tuner.support.errors import ReplayError, TunerError

# The pass's number comes before the kernel's name from libtpu 0.0.55, and after it in earlier ones.
_LISTING_FILE = re.compile(r"\d+-(?:\d+-)?(.*?)(?:-\d+)?-final_bundles\.txt")


@dataclasses.dataclass(frozen=True)
class Estimate:
    chip: str
    kernels: dict[str, KernelTime]
    """Pallas kernels and XLA's own, by HLO instruction."""
    pallas: tuple[str, ...]
    """The names of the Pallas kernels."""
    by_bandwidth: tuple[str, ...] = ()
    """Those of XLA's own that data steers, as it does a sort. They are timed by the bytes that they move."""

    @property
    def ms(self) -> float:
        """The replay alone, with nothing fitted."""
        return sum(kernel.ms for kernel in self.kernels.values())

    @property
    def grid_steps(self) -> int:
        return sum(self.kernels[name].grid_steps for name in self.pallas)

    @property
    def calibrated(self) -> dict[str, float]:
        """Each kernel's ms, with what hardware adds."""
        return {
            name: chip_rates()[self.chip].on_hardware(kernel.ms, kernel.grid_steps * (name in self.pallas))
            for name, kernel in self.kernels.items()
        }


@dataclasses.dataclass(frozen=True)
class Compiled:
    chip: str
    module: hlo.Module
    hbm_bytes: int
    """Arguments, outputs and temporaries."""
    temp_hbm_bytes: int
    listings: dict[str, str]
    jaxpr: Any
    args: list[Any]

    def estimate(self, useful_macs: int = 0) -> Estimate:
        """Raises `ReplayError` unless the Pallas kernels' matrix instructions cover `useful_macs`."""
        entry = self.module.entry
        pallas = [name for name, instruction in entry.items() if instruction.is_kernel]
        if missing := [name for name in pallas if name not in self.listings]:
            raise ReplayError(f"libtpu wrote no listing for {missing[0]}")
        calls = operands.pallas_calls(self.jaxpr, self.args)
        kernels, by_bandwidth = {}, []
        for name, listing in self.listings.items():
            arrays = self.module.operands(name)
            try:
                values = operands.match(name, arrays, calls) if name in pallas else {}
                kernels[name] = replay(listing, values, TPUS[self.chip])
            except ReplayError as error:
                if name in pallas:
                    raise ReplayError(f"{name}: {error}") from None
                by_bandwidth.append(name)
                kernels[name] = self.bandwidth_time(name)
        counted = sum(kernels[name].matrix_macs for name in pallas)
        if counted < useful_macs:
            raise ReplayError(f"the replay met only {counted / useful_macs:.0%} of the matrix work")
        return Estimate(self.chip, kernels, tuple(pallas), tuple(by_bandwidth))

    def bandwidth_time(self, name: str) -> KernelTime:
        """The time to pass an instruction's operands and results through HBM."""
        tpu, results = TPUS[self.chip], self.module.find(name).results
        moved = sum(array.nbytes for array in (*self.module.operands(name), *results))
        return KernelTime(moved / (tpu.hbm_bytes_per_s * tpu.cores) * 1e3, 0.0, moved, 0)


@functools.cache
def enter() -> Path:
    """Points this process's JAX at the CPU, and libtpu at described chips. Returns where listings go."""
    if importlib.util.find_spec("libtpu") is None:
        raise TunerError("compiling for a TPU needs libtpu, on Linux x86-64: pip install 'splash-attn[tpu]'")
    listings = Path(tempfile.mkdtemp(prefix="splash-tune-"))
    atexit.register(shutil.rmtree, listings, ignore_errors=True)
    dump = f"--xla_jf_dump_to={listings} --xla_jf_dump_llo_text=true"
    only_final = "--xla_jf_dump_llo_pass_label_regex=final_bundles"
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",  # Or libtpu asks a cloud metadata server.
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_WORKER_ID="0",
        TPU_LOG_DIR="disabled",
        TPU_ACCELERATOR_TYPE="v5litepod-4",
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",
        LIBTPU_INIT_ARGS=f"{dump} {only_final} {os.environ.get('LIBTPU_INIT_ARGS', '')}",
    )
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # A cached executable writes no listing.
    jax_internals.lower_for_installed_libtpu()
    return listings


@functools.cache
def mesh(chip: str) -> jax.sharding.Mesh:
    """One described device."""
    enter()
    both_cores = {"chip_config_name": "megacore"} if chip == "v4" else {}
    devices = topologies.get_topology_desc(TPUS[chip].topology, "tpu", **both_cores).devices
    return jax.sharding.Mesh(np.array(devices[:1]), ("device",))


def compile_for(
    chip: str, function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Compiled:
    """Give floats as `jax.ShapeDtypeStruct`s, and integers that steer a kernel by value."""
    directory, sharding = enter(), jax.NamedSharding(mesh(chip), jax.P())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tuple(args))
    with jax.sharding.use_abstract_mesh(mesh(chip).abstract_mesh):
        # A new function each time, since a compile that JAX remembers writes no listing.
        traced = jax.jit(functools.partial(function)).trace(*shapes)
        lowered = traced.lower()
    for stale in directory.iterdir():
        stale.unlink()
    executable = lowered.compile(dict(options) if options else None)
    return Compiled(
        chip=chip,
        module=hlo.parse(executable.as_text() or ""),
        hbm_bytes=hbm_bytes(executable),
        temp_hbm_bytes=executable.memory_analysis().temp_size_in_bytes,
        listings=_read_listings(directory),
        jaxpr=traced.jaxpr,
        args=jax.tree.leaves(args),
    )


def hbm_bytes(executable: Any) -> int:
    """The compiler's figure: arguments, outputs and temporaries."""
    memory = executable.memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes


def _read_listings(directory: Path) -> dict[str, str]:
    """Leaves out the program's frame, which only calls the kernels."""
    names = {path: _LISTING_FILE.fullmatch(path.name) for path in directory.iterdir()}
    return {
        name[1]: path.read_text()
        for path, name in sorted(names.items())
        if name and name[1] != "TLP" and not name[1].startswith("<")
    }
