"""Makes the docs' tables and chart from the GPU benchmark's result: `python -m benchmarks.gpu_report`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from benchmarks.gpu_peers import OURS

ROOT = Path(__file__).parent.parent
RESULT_FILE = ROOT / "benchmarks/results/gpu-h100.json"
CHART_FILE = ROOT / "docs/figures/gpu-h100.png"
PASSES = {"both": "Forward and backward", "forward": "Forward"}


def teraflops(entry: dict[str, Any], library: str, which: str) -> float | None:
    found = entry["libraries"][library]
    return None if "failure" in found else entry["flops"][which] / found[f"{which}_ms"] / 1e9


def table(entries: dict[str, Any], which: str) -> str:
    """Milliseconds and TFLOP/s for each library, and our speed over the best peer's."""
    libraries = _libraries(entries)
    lines = [["Workload", *libraries, "Over best peer"], ["---", *["--:"] * (len(libraries) + 1)]]
    for name, entry in entries.items():
        ours, *peers = rates = [teraflops(entry, library, which) for library in libraries]
        cells = [f"{entry['flops'][which] / rate / 1e9:.2f} ({rate:.0f})" if rate else "-" for rate in rates]
        best = max(filter(None, peers), default=None)
        lines.append([name, *cells, f"{ours / best:.2f}" if ours and best else "-"])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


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
    from matplotlib.figure import Figure

    entries, libraries = report["suite"], _libraries(report["suite"])
    figure = Figure(figsize=(10, 6), layout="constrained")
    colours = ("#c2410c", "#1e3a8a", "#3b82f6", "#64748b", "#cbd5e1")
    for axes, (which, title) in zip(figure.subplots(2, sharex=True), PASSES.items(), strict=True):
        for number, library in enumerate(libraries):
            rates = [teraflops(entry, library, which) or 0 for entry in entries.values()]
            places = [place + (number - 2) * 0.17 for place in range(len(entries))]
            axes.bar(places, rates, 0.16, label=library, color=colours[number])
        axes.set(title=f"{title}, {report['card']}", ylabel="Useful TFLOP/s")
        axes.set_xticks(range(len(entries)), list(entries), fontsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(libraries), frameon=False
    )
    CHART_FILE.parent.mkdir(exist_ok=True)
    figure.savefig(CHART_FILE, dpi=110)


def _libraries(entries: dict[str, Any]) -> list[str]:
    names = {library for entry in entries.values() for library in entry["libraries"]}
    return [OURS, *sorted(names - {OURS}, key=str.lower)]


def main() -> None:
    report = json.loads(RESULT_FILE.read_text())
    print(details(report["suite"]), details(report["neighbours"]), sep="\n\n")
    draw(report)


if __name__ == "__main__":
    main()
