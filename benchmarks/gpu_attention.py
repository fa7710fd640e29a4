"""Checks and times this library and its peers on a Hopper GPU: `python -m benchmarks.gpu_attention`.

Each workload's libraries compile in processes of their own. Then one process at a time has the GPU.
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib.metadata
import json
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from benchmarks import gpu_report
from benchmarks.gpu_peers import OURS, JaxCalls, TorchCalls
from benchmarks.workloads import WORKLOADS, Workload

RUNS, CALLS = 5, 10
MOST_ERROR = 0.01
"""Relative, in the 2-norm. Rounding the result to bfloat16 alone gives 0.002."""
RESULTS = ("out", "dq", "dk", "dv")

NEIGHBOURS = {
    "causal-1k": Workload(32, 1024, 32, 8, 128, 128),
    "causal-32k": Workload(1, 32768, 8, 2, 128, 128),
    "causal-128k": Workload(1, 131072, 2, 1, 128, 128),
    "full-1k-d64": Workload(32, 1024, 16, 16, 64, 64, causal=False),
    "window-128k": Workload(1, 131072, 8, 4, 128, 128, window=4096),
    "window-256": Workload(8, 4096, 32, 8, 128, 128, window=256),
    "short-docs": Workload(4, 8192, 32, 8, 128, 128, documents=(700, 1348, 211, 813, 1999, 1121, 500, 1500)),
}
"""Shapes that no default was tuned on. They are timed against cuDNN alone."""


def sample(workload: Workload) -> list[np.ndarray]:
    """q, k, v and the output's cotangent for one batch row and one kv head, which the others repeat."""
    group, rng = workload.q_heads // workload.kv_heads, np.random.default_rng(0)
    shapes = zip((group, 1, 1, group), (workload.head_dim,) * 2 + (workload.head_dim_v,) * 2, strict=True)
    arrays = (rng.standard_normal((1, workload.seq, *shape), np.float32) for shape in shapes)
    return [array.astype(ml_dtypes.bfloat16).astype(np.float32) for array in arrays]


def exact_results(workload: Workload, samples: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Plain attention in float32, a few queries at a time."""
    import jax
    import jax.numpy as jnp

    ids, keys = workload.segment_ids(), jnp.arange(workload.seq)

    def attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        def one_query(query: tuple[jax.Array, jax.Array]) -> jax.Array:
            heads, position = query
            logits = jnp.dot(heads, k[0, :, 0].T, precision="highest") * workload.head_dim**-0.5
            if workload.soft_cap:
                logits = workload.soft_cap * jnp.tanh(logits / workload.soft_cap)
            allowed = ((keys <= position) | (not workload.causal)) & (
                position - keys < (workload.window or workload.seq)
            )
            if ids is not None:
                allowed &= ids[0] == jnp.asarray(ids[0])[position]
            return jnp.dot(jax.nn.softmax(logits, where=allowed), v[0, :, 0], precision="highest")

        return jax.lax.map(jax.checkpoint(one_query), (q[0], keys), batch_size=256)[None]

    def both(q: jax.Array, k: jax.Array, v: jax.Array, d_out: jax.Array) -> list[jax.Array]:
        out, pull_back = jax.vjp(attention, q, k, v)
        return [out, *pull_back(d_out)]

    return jax.device_get(jax.jit(both, compiler_options={"xla_gpu_autotune_level": 0})(*samples))


def milliseconds(call: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    wait(call())
    runs = []
    for _ in range(RUNS):
        time.sleep(0.05)  # Every run starts from the same clocks, whatever ran before.
        start = time.perf_counter()
        for _ in range(CALLS):
            result = call()
        wait(result)
        runs.append((time.perf_counter() - start) * 1000 / CALLS)
    return statistics.median(runs)


def serve(framework: Any, libraries: Sequence[str], workload: Workload, parent: Connection) -> None:
    """Compiles, says so, waits for its turn, and sends back each library's times and results."""
    samples, compiled, found = sample(workload), {}, dict[str, Any]()
    for library in libraries:
        try:
            compiled[library] = framework(library, workload, samples)
        except Exception as error:  # A peer that cannot run a workload is a finding, and the rest go on.
            found[library] = {"failure": f"{type(error).__name__}: {error}".splitlines()[0][:200]}
    if OURS in libraries:
        found["exact"] = exact_results(workload, samples)
    parent.send("compiled")
    parent.recv()
    for library, calls in compiled.items():
        forward, both = calls.on_device()
        found[library] = {
            "results": [np.asarray(array) for array in calls.last_sample(both())],
            "forward_ms": milliseconds(forward, calls.wait),
            "both_ms": milliseconds(both, calls.wait),
        }
        del forward, both
    parent.send(found)


def measure(workloads: dict[str, Workload], libraries: Sequence[str]) -> dict[str, Any]:
    start = time.perf_counter()
    context, workers = multiprocessing.get_context("spawn"), []
    for name, workload in workloads.items():
        for framework in (JaxCalls, TorchCalls):
            if own := [library for library in framework.LIBRARIES if library in libraries]:
                ours, theirs = context.Pipe()
                context.Process(target=serve, args=(framework, own, workload, theirs), daemon=True).start()
                theirs.close()
                workers.append((name, ours))
    for _, worker in workers:
        worker.recv()
    print(f"Compiled in {time.perf_counter() - start:.0f} s.", flush=True)
    found: dict[str, Any] = {name: {} for name in workloads}
    for name, worker in workers:
        worker.send("go")
        found[name] |= worker.recv()
    return {name: _checked(workloads[name], entries) for name, entries in found.items()}


def _checked(workload: Workload, entries: dict[str, Any]) -> dict[str, Any]:
    exact = entries.pop("exact")
    for entry in entries.values():
        if "results" in entry:
            pairs = zip(RESULTS, entry.pop("results"), exact, strict=True)
            entry["errors"] = {name: float(np.linalg.norm(x - y) / np.linalg.norm(y)) for name, x, y in pairs}
            if not all(error < MOST_ERROR for error in entry["errors"].values()):
                entry["failure"] = f"inaccurate: {entry['errors']}"
    flops = {"forward": workload.flops(backward=False), "both": workload.flops(backward=True)}
    return {"workload": dataclasses.asdict(workload), "flops": flops, "libraries": entries}


def _environment() -> dict[str, Any]:
    import jax

    installed = {found.name.lower(): found.version for found in importlib.metadata.distributions()}
    names = ("jax", "torch", "triton", "tokamax", "nvidia-cudnn-cu13", "nvidia-cudnn-cu12")
    return {
        "card": jax.devices()[0].device_kind,
        "versions": {name: installed[name] for name in names if name in installed},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS | NEIGHBOURS, default=WORKLOADS | NEIGHBOURS
    )
    parser.add_argument("--out", type=Path, default=gpu_report.RESULT_FILE)
    arguments = parser.parse_args()
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", TORCHINDUCTOR_COMPILE_THREADS="1")
    everyone = (*JaxCalls.LIBRARIES, *TorchCalls.LIBRARIES)
    report: dict[str, Any] = {"format_version": 1, "runs": RUNS, "calls": CALLS}
    for part, workloads, libraries in [
        ("suite", WORKLOADS, everyone),
        ("neighbours", NEIGHBOURS, [OURS, *(library for library in everyone if "cuDNN" in library)]),
    ]:
        report[part] = measure(
            {name: workloads[name] for name in arguments.workloads if name in workloads}, libraries
        )
        print(gpu_report.details(report[part]), flush=True)
        arguments.out.write_text(json.dumps(report | _environment(), indent=1) + "\n")
    if any(
        "failure" in entry["libraries"][OURS] for entry in (report["suite"] | report["neighbours"]).values()
    ):
        raise SystemExit(f"{OURS} failed on a workload.")


if __name__ == "__main__":
    main()
