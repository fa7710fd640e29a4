"""The tables and the chart that the TPU and GPU reports share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from splash_attn.support import json_files

ROOT = Path(__file__).parent.parent
PASSES = {"both": "Forward and backward", "forward": "Forward"}
_COLOURS = ("#c2410c", "#1e3a8a", "#3b82f6", "#64748b", "#cbd5e1")


def write_json(path: Path, value: object) -> None:
    json_files.update(path, lambda _: json_files.dumps(value))


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the heading. Every column but the first holds numbers."""
    rule = ["---", *["--:"] * (len(rows[0]) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], rule, *rows[1:]])


def draw_rates(
    path: Path,
    where: str,
    workloads: Sequence[str],
    libraries: Sequence[str],
    teraflops: Callable[[str, str, str], float | None],
) -> None:
    """One bar chart for each of `PASSES`, of `teraflops(workload, library, pass)`."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 6), layout="constrained")
    step = 0.85 / len(libraries)
    for axes, (which, title) in zip(figure.subplots(2, sharex=True), PASSES.items(), strict=True):
        for number, library in enumerate(libraries):
            rates = [teraflops(workload, library, which) or 0 for workload in workloads]
            places = [place + (number - (len(libraries) - 1) / 2) * step for place in range(len(workloads))]
            axes.bar(places, rates, 0.94 * step, label=library, color=_COLOURS[number])
        axes.set(title=f"{title}, {where}", ylabel="Useful TFLOP/s")
        axes.set_xticks(range(len(workloads)), list(workloads), fontsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(libraries), frameon=False
    )
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=110)
