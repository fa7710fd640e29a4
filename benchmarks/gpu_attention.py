"""Checks and times this library and its peers on a Hopper GPU: `python -m benchmarks.gpu_attention`.

Worker processes compile side by side. Then one at a time has the GPU.
"""

from __future__ import annotations

import argparse
import atexit
import contextlib
import dataclasses
import functools
import importlib
import importlib.metadata
import json
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import gpu_report, gpu_samples
from benchmarks.gpu_report import FLASH_ATTENTION_4, OURS
from benchmarks.workloads import MODELS, WORKLOADS, Workload

RUNS, MOST_CALLS, RUN_MS, REST_MS, LOAD_MS = 3, 10, 12, 10, 1500
_FRAMEWORKS = ("benchmarks.gpu_jax_calls", "benchmarks.gpu_torch_calls")

NEIGHBOURS = {
    "causal-1k": Workload(32, 1024, 32, 8, 128, 128),
    "causal-128k": Workload(1, 131072, 2, 1, 128, 128),
    "full-577-d80": Workload(48, 577, 16, 16, 80, 80, causal=False),
    "window-256": Workload(8, 4096, 32, 8, 128, 128, window=256),
    "short-docs": Workload(4, 8192, 32, 8, 128, 128, documents=(700, 1348, 211, 813, 1999, 1121, 500, 1500)),
    "mqa-71": Workload(2, 2048, 71, 1, 64, 64),
    "short-128": Workload(256, 128, 12, 12, 64, 64, causal=False),
    "short-d160": Workload(64, 256, 8, 8, 160, 160, causal=False),
    "array-1k": Workload(16, 1024, 16, 16, 128, 128, as_array=True),
    "array-d64": Workload(8, 2048, 12, 12, 64, 64, as_array=True),
    "decode-1x4k": Workload(1, 1, 32, 8, 128, 128, causal=False, kv_seq=4096, forward_only=True),
    "decode-mha": Workload(32, 1, 16, 16, 64, 64, causal=False, kv_seq=2048, forward_only=True),
}
"""Other lengths, head counts and head dims."""
_CHANGES: list[tuple[str, dict[str, Any], list[str]]] = [
    ("under load", {"under_load": True}, ["llama-causal", "dit-full"]),
    ("spread 16", {"spread": 16, "forward_only": True}, ["llama-causal"]),
    ("mask built in the jit", {"builds_array": True}, ["flax-causal"]),
    ("repeatable", {"repeatable": True}, [*WORKLOADS, "wan-32760", "phi-96", "one-row-2k", "t5-bias"]),
]
CONDITIONS = {
    f"{name}, {condition}": dataclasses.replace((WORKLOADS | MODELS)[name], **changes)
    for condition, changes, names in _CHANGES
    for name in names
}
"""The same calls in harder conditions."""
PARTS = {"suite": WORKLOADS, "models": MODELS, "neighbours": NEIGHBOURS, "conditions": CONDITIONS}
EVERYTHING = WORKLOADS | MODELS | NEIGHBOURS | CONDITIONS


class Job(NamedTuple):
    workload: Workload
    libraries: Sequence[str] | None
    """None stands for all."""


def host_milliseconds(run: Callable[[], None]) -> float:
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) * 1000


def milliseconds(
    call: Callable[[], Any],
    wait: Callable[[Any], Any],
    clock: Callable[..., float],
    *,
    under_load: bool = False,
) -> float:
    def run(calls: int) -> None:
        for _ in range(calls):
            result = call()
        wait(result)

    def timed_run() -> float:
        time.sleep(REST_MS / 1000)  # Every run starts from the same clocks, whatever ran before.
        return clock(functools.partial(run, calls)) / calls

    once = host_milliseconds(functools.partial(run, 1))
    calls = max(int(LOAD_MS / once) if under_load else min(int(RUN_MS / once), MOST_CALLS), 1)
    found = statistics.median(timed_run() for _ in range(1 if under_load else RUNS))
    time.sleep(under_load * LOAD_MS / 2000)  # Or the next call would be timed at the lowered clocks.
    return found


class Worker:
    """Runs one framework's libraries, in a process of its own."""

    def __init__(self, module: str) -> None:
        self.framework, self.compiled = importlib.import_module(module), dict[tuple[str, str], Any]()
        self.found: dict[tuple[str, str], Any] = {}

    def compile(self, name: str, workload: Workload, libraries: Sequence[str] | None) -> None:
        samples = gpu_samples.draw(workload)
        for library in self.framework.LIBRARIES:
            if libraries is None or library in libraries:
                with self._entry(name, library):
                    self.compiled[name, library] = self.framework.Calls(library, workload, samples)
        if OURS in self.framework.LIBRARIES:
            self.found[name, "exact"] = gpu_samples.exact_results(workload, samples)

    def time(self) -> dict[tuple[str, str], Any]:
        atexit.register(os._exit, 0)  # Skips a slow teardown, for which the next worker would wait.
        self.framework.take_turn()
        # The host's clock goes first, since a profiler slows launches once it is attached.
        for where, clock in {"host": host_milliseconds, "device": self.framework.kernel_milliseconds}.items():
            for key, calls in self.compiled.items():
                with self._entry(*key) as entry:
                    passes = calls.on_device()
                    *_, results = (call() for call in passes.values())
                    if where == "host":
                        entry["results"] = calls.checked_parts(results)
                    self.framework.wait(results)
                    timer = functools.partial(milliseconds, wait=self.framework.wait, clock=clock)
                    if not calls.workload.under_load:
                        entry[f"{where}_ms"] = {which: timer(call) for which, call in passes.items()}
                    elif where == "device":
                        entry["device_ms"] = {"both": timer(passes["both"], under_load=True)}
                    del passes, results
        return self.found

    @contextlib.contextmanager
    def _entry(self, name: str, library: str) -> Iterator[dict[str, Any]]:
        try:
            yield self.found.setdefault((name, library), {})
        except Exception as error:  # A peer that cannot run a workload is a finding, and the rest go on.
            self.found[name, library] = {"failure": f"{type(error).__name__}: {error}".splitlines()[0][:200]}


_worker = functools.cache(Worker)


def _in_worker(module: str, method: str, *arguments: Any) -> Any:
    return getattr(_worker(module), method)(*arguments)


def measure(jobs: Mapping[str, Job]) -> dict[str, Any]:
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", TORCHINDUCTOR_COMPILE_THREADS="1")
    start, count = time.perf_counter(), min(max((os.cpu_count() or 1) * 9 // 16, 1), len(jobs))
    # FlexAttention takes the longest to compile, so its workloads go first.
    names = sorted(jobs, key=lambda name: not jobs[name].workload.is_for_flex_attention)
    waiting = {module: iter(names) for module in _FRAMEWORKS}
    context = multiprocessing.get_context("spawn")
    workers = [(module, ProcessPoolExecutor(1, context)) for module in _FRAMEWORKS for _ in range(count)]

    def call(worker: tuple[str, ProcessPoolExecutor], method: str, *arguments: Any) -> Any:
        return worker[1].submit(_in_worker, worker[0], method, *arguments).result()

    def compile_some(worker: tuple[str, ProcessPoolExecutor]) -> None:
        for name in waiting[worker[0]]:
            call(worker, "compile", name, *jobs[name])

    with ThreadPoolExecutor(len(workers)) as threads:
        list(threads.map(compile_some, workers))
    print(f"Compiled in {time.perf_counter() - start:.0f} s.", flush=True)
    found: dict[str, Any] = {name: {} for name in names}
    for worker in workers:
        for (name, library), entry in call(worker, "time").items():
            found[name][library] = entry
        worker[1].shutdown()  # JAX frees its memory only by ending, and all the workers' would fill the card.
    return {name: _checked(jobs[name].workload, found[name]) for name in jobs}


def _checked(workload: Workload, entries: dict[str, Any]) -> dict[str, Any]:
    exact = entries.pop("exact")
    for entry in entries.values():
        if "results" in entry:
            entry["errors"] = gpu_samples.errors(entry.pop("results"), exact)
            if not all(error < gpu_samples.most_error(workload) for error in entry["errors"].values()):
                entry["failure"] = f"inaccurate: {entry['errors']}"
    flops = {"forward": workload.flops(backward=False), "both": workload.flops(backward=True)}
    fields = {name: value for name, value in dataclasses.asdict(workload).items() if value}
    return {"workload": fields, "flops": flops, "libraries": entries}


def save(path: Path, parts: dict[str, Any]) -> None:
    import jax

    installed = {found.name.lower(): found.version for found in importlib.metadata.distributions()}
    names = ("jax", "torch", "triton", "tokamax", "flash-attn-4", "nvidia-cudnn-cu13", "nvidia-cudnn-cu12")
    versions = {name: installed[name] for name in names if name in installed}
    report = {"format_version": 2, "card": jax.devices()[0].device_kind, "versions": versions, **parts}
    path.write_text(json.dumps(report, indent=1) + "\n")


def exit_if_we_failed(found: dict[str, Any]) -> None:
    if any("failure" in entry["libraries"].get(OURS, ()) for entry in found.values()):
        raise SystemExit(f"{OURS} failed on a workload.")


def _libraries(name: str) -> list[str] | None:
    """The harder conditions are for the fastest peers, and only FlashAttention-4 is asked to repeat."""
    if name not in CONDITIONS:
        return None
    return [OURS, FLASH_ATTENTION_4, *["cuDNN (JAX)"] * (not CONDITIONS[name].repeatable)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=EVERYTHING, default=list(EVERYTHING))
    parser.add_argument("--libraries", nargs="+", help="as the report names them; default: all")
    parser.add_argument("--out", type=Path, default=gpu_report.RESULT_FILE)
    arguments = parser.parse_args()
    found = measure(
        {name: Job(EVERYTHING[name], arguments.libraries or _libraries(name)) for name in arguments.workloads}
    )
    report = {part: {name: found[name] for name in names if name in found} for part, names in PARTS.items()}
    save(arguments.out, report)
    print(gpu_report.details(report))
    exit_if_we_failed(found)


if __name__ == "__main__":
    main()
