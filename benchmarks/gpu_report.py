"""Makes the docs' tables and chart from the GPU benchmark's result: `python -m benchmarks.gpu_report`."""

from __future__ import annotations

import json
from typing import Any

from benchmarks.gpu_peers import OURS
from benchmarks.reporting import PASSES, ROOT, draw_rates, markdown

RESULT_FILE = ROOT / "benchmarks/results/gpu-h100.json"
CHART_FILE = ROOT / "docs/figures/gpu-h100.png"


def teraflops(entry: dict[str, Any], library: str, which: str) -> float | None:
    found = entry["libraries"][library]
    return None if "failure" in found else entry["flops"][which] / found[f"{which}_ms"] / 1e9


def table(entries: dict[str, Any], which: str) -> str:
    """Milliseconds and TFLOP/s for each library, and our speed over the best peer's."""
    libraries = _libraries(entries)
    lines = [["Workload", *libraries, "Over best peer"]]
    for name, entry in entries.items():
        ours, *peers = rates = [teraflops(entry, library, which) for library in libraries]
        cells = [f"{entry['flops'][which] / rate / 1e9:.2f} ({rate:.0f})" if rate else "-" for rate in rates]
        best = max(filter(None, peers), default=None)
        lines.append([name, *cells, f"{ours / best:.2f}" if ours and best else "-"])
    return markdown(lines)


def details(entries: dict[str, Any]) -> str:
    """Each library's largest error or why it did not run, then both tables."""
    notes = []
    for name, entry in entries.items():
        for library, found in entry["libraries"].items():
            notes.append(
                f"{name}, {library}: "
                + (found.get("failure") or f"error {max(found['errors'].values()):.4f}")
            )
    tables = [f"{title}, ms (TFLOP/s)\n\n{table(entries, which)}" for which, title in PASSES.items()]
    return "\n\n".join(["\n".join(notes), *tables]) if entries else ""


def draw(report: dict[str, Any]) -> None:
    entries = report["suite"]

    def rate(workload: str, library: str, which: str) -> float | None:
        return teraflops(entries[workload], library, which)

    draw_rates(CHART_FILE, report["card"], list(entries), _libraries(entries), rate)


def _libraries(entries: dict[str, Any]) -> list[str]:
    names = {library for entry in entries.values() for library in entry["libraries"]}
    return [OURS, *sorted(names - {OURS}, key=str.lower)]


def main() -> None:
    report = json.loads(RESULT_FILE.read_text())
    print(details(report["suite"]), details(report["neighbours"]), sep="\n\n")
    draw(report)


if __name__ == "__main__":
    main()
