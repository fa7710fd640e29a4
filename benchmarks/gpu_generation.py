"""Checks and times calls on a paged cache on a Hopper GPU: `python -m benchmarks.gpu_generation`.

It also times what `invariant=True` costs, in training and in decoding.
"""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from benchmarks import gpu_attention, gpu_report
from benchmarks.gpu_attention import Job
from benchmarks.gpu_report import AMPERE, FLASH_ATTENTION_4, OURS
from benchmarks.reporting import PASSES, ROOT, markdown
from benchmarks.workloads import GENERATION, WORKLOADS

RESULT_FILE = ROOT / "benchmarks/results/gpu-h100-generation.json"
_LIBRARIES = {OURS: "Hopper", AMPERE: "Ampere", "cuDNN (JAX)": "cuDNN", FLASH_ATTENTION_4: "FA4"}
_TRAINING = Job(WORKLOADS["llama-causal"], [OURS, AMPERE])
_PLAIN = {"llama-causal": _TRAINING} | {name: Job(each, [*_LIBRARIES]) for name, each in GENERATION.items()}
JOBS = {
    f"{name}-invariant": Job(dataclasses.replace(_PLAIN[name].workload, invariant=True), [OURS, AMPERE])
    for name in ("llama-causal", "paged-128")
} | _PLAIN


def speed_table(found: dict[str, Any]) -> str:
    """In ms. Our rates count the pairs that attend, and each key and value in use once."""
    lines = [["Workload", *_LIBRARIES.values(), "Ratio", "TB/s", "TFLOP/s"]]
    for name in filter(found.__contains__, GENERATION):
        w, times = GENERATION[name], gpu_report.times(found[name], "forward")
        lead, ours = gpu_report.lead(found[name], "forward"), times.get(OURS)
        read = 2 * int(w.key_lengths().sum()) * w.kv_heads * (w.head_dim + w.head_dim_v * (not w.is_latent))
        rates = [ours and amount / ours / 1e9 for amount in (read, w.flops(backward=False))]
        numbers = (*map(times.get, _LIBRARIES), lead and lead[1], *rates)
        lines.append([name, *(f"{number:.3g}" if number else "-" for number in numbers)])
    return markdown(lines)


def invariance_table(found: dict[str, Any]) -> str:
    lines = [["Workload", "Default", "Invariant", "Cost"]]
    for name in (name for name in _PLAIN if {name, f"{name}-invariant"} <= found.keys()):
        for which, title in PASSES.items():
            plain, invariant = (gpu_report.times(found[x], which) for x in (name, f"{name}-invariant"))
            for library in filter(plain.__contains__, invariant):
                pair, cost = (plain[library], invariant[library]), invariant[library] / plain[library] - 1
                label = f"{name}, {title.lower()}, {_LIBRARIES[library]}"
                lines.append([label, *(f"{ms:.3g}" for ms in pair), f"{cost:+.0%}"])
    return markdown(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--out", type=Path, default=RESULT_FILE)
    arguments = parser.parse_args()
    found = gpu_attention.measure({name: JOBS[name] for name in arguments.workloads})
    print(gpu_report.findings(found), speed_table(found), invariance_table(found), sep="\n\n")
    gpu_attention.save(arguments.out, {"generation": found})
    gpu_attention.exit_if_we_failed(found)


if __name__ == "__main__":
    main()
