"""Makes tables of the TPU benchmark's results: `python -m benchmarks.tpu_report`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from benchmarks.reporting import PASSES, ROOT, markdown
from benchmarks.tpu_peers import OURS, OURS_SEQ_MAJOR, PEERS
from benchmarks.workloads import NEIGHBOURS, WORKLOADS, Workload
from tuner.support.chips import TPUS

type Trials = list[dict[str, Any]]


def result_file(chip: str, *, measured: bool = False) -> Path:
    return ROOT / f"benchmarks/results/tpu-{chip}{'-measured' * measured}.json"


def best_ms(trials: Trials, which: str) -> float | None:
    """An estimated step may join one setting's forward kernel to another's backward, in the same layouts."""
    ran = [trial for trial in trials if "ms" in trial.get(which, {})]
    if which == "forward" or not ran or "forward_kernel_ms" not in ran[0]["both"]:
        return min((trial[which]["ms"] for trial in ran), default=None)
    return min(
        one["both"]["ms"] - one["both"]["forward_kernel_ms"] + other["both"]["forward_kernel_ms"]
        for one in ran
        for other in ran
        if one["setting"].get("q_layout") == other["setting"].get("q_layout")
    )


def floor_ms(workload: Workload, chip: str, which: str) -> float:
    """The matrix units' time for the live pairs alone.

    A product that makes scores sums over the head dim, and costs the unit's whole width. One that consumes
    them streams the head dim past them, but cannot load them faster than it would stream 128 rows.
    """
    tpu = TPUS[chip]
    dims = (workload.head_dim, workload.head_dim_v)
    make_qk, make_v = (-(-dim // tpu.matrix_width) * tpu.matrix_width for dim in dims)
    use_qk, use_v = (max(dim, tpu.matrix_width // 2) for dim in dims)
    macs = make_qk + use_v + (which == "both") * (make_qk + make_v + 2 * use_qk + use_v)
    return workload.live_pairs * macs / (tpu.matrix_macs_per_cycle * tpu.clock_hz) * 1e3


def summary(trials: Trials) -> str:
    return ", ".join(f"{which} {_cell(best_ms(trials, which))} ms" for which in PASSES)


def tables(report: dict[str, Any]) -> str:
    made = [
        f"{title}, {report['chip']}, {report['method']} ms\n\n{_times(report, which)}"
        for which, title in PASSES.items()
    ]
    return "\n\n".join([*made, f"The fastest step's costs\n\n{_costs(report)}"])


def _times(report: dict[str, Any], which: str) -> str:
    rows = [["Workload", OURS, *PEERS, "Floor", "Over best peer", "`dot_product_attention`"]]
    for name, workload in (WORKLOADS | NEIGHBOURS).items():
        if entry := report["workloads"].get(name):
            ours, seq_major, *peers = (
                best_ms(entry.get(x, []), which) for x in (OURS, OURS_SEQ_MAJOR, *PEERS)
            )
            best = min(filter(None, peers), default=None)
            numbers = [
                ours,
                *peers,
                floor_ms(workload, report["chip"], which),
                best and ours and best / ours,
                seq_major,
            ]
            rows.append([name, *map(_cell, numbers)])
    return markdown(rows)


def _costs(report: dict[str, Any]) -> str:
    libraries = (OURS, *PEERS)
    rows = [
        ["Workload", *(f"{x}, temporary MiB" for x in libraries), *(f"{x}, compile CPU s" for x in libraries)]
    ]
    for name, entry in report["workloads"].items():
        steps = [[trial["both"] for trial in entry.get(x, []) if "ms" in trial["both"]] for x in libraries]
        fastest: Trials = [min(found, key=lambda step: step["ms"], default={}) for found in steps]
        memory = [str(step["temp_hbm_bytes"] >> 20) if step else "-" for step in fastest]
        rows.append([name, *memory, *(str(step.get("compile_cpu_s", "-")) for step in fastest)])
    return markdown(rows)


def _cell(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def main() -> None:
    reports = {chip: json.loads(result_file(chip).read_text()) for chip in TPUS if result_file(chip).exists()}
    print(*map(tables, reports.values()), sep="\n\n")


if __name__ == "__main__":
    main()
