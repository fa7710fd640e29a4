"""Makes the docs' tables and chart from the GPU benchmark's result: `python -m benchmarks.gpu_report`."""

from __future__ import annotations

import itertools
import json
import statistics
from typing import Any

from benchmarks.reporting import PASSES, ROOT, draw_rates, markdown

OURS, AMPERE = "splash-attn", "splash-attn (ampere)"
FLASH_ATTENTION_2, FLASH_ATTENTION_4 = "FlashAttention-2", "FlashAttention-4"
RESULT_FILE = ROOT / "benchmarks/results/gpu-h100.json"
CHART_FILE = ROOT / "docs/figures/gpu-h100.png"
_SHORT = {
    FLASH_ATTENTION_4: "FA4",
    FLASH_ATTENTION_2: "FA2",
    "cuDNN (PyTorch)": "cuDNN",
    "cuDNN (JAX)": "cuDNN",
    "FlexAttention": "Flex",
}
_CHARTED = (OURS, FLASH_ATTENTION_4, "cuDNN (PyTorch)", "cuDNN (JAX)", "tokamax")


def times(entry: dict[str, Any], which: str, clock: str = "device") -> dict[str, float]:
    """The milliseconds of each library that ran this pass, and was right."""
    right = {library: found for library, found in entry["libraries"].items() if "failure" not in found}
    return {
        library: ms for library, found in right.items() if (ms := found.get(f"{clock}_ms", {}).get(which))
    }


def lead(entry: dict[str, Any], which: str, clock: str = "device") -> tuple[str, float] | None:
    """The fastest peer, and our speed over its."""
    peers = {name: ms for name, ms in times(entry, which, clock).items() if name != AMPERE}
    if (ours := peers.pop(OURS, None)) is None or not peers:
        return None
    best = min(peers, key=peers.__getitem__)
    return best, peers[best] / ours


def table(entries: dict[str, Any]) -> str:
    """Then the range of the ratios by each clock."""
    lines = [["Workload", "Both passes", "Ratio", "Forward", "Ratio"]]
    for name, entry in entries.items():
        lines.append([name])
        for which in PASSES:
            ours, found = times(entry, which).get(OURS), lead(entry, which)
            lines[-1].append(f"{ours:.3g}" if ours else "-")
            lines[-1].append(f"{found[1]:.2f} {_SHORT.get(found[0], found[0])}" if found else "-")
    ranges = []
    for which, clock in itertools.product(PASSES, ("device", "host")):
        if ratios := [found[1] for entry in entries.values() if (found := lead(entry, which, clock))]:
            mean = statistics.geometric_mean(ratios)
            ranges.append(f"{which}, {clock}: {min(ratios):.2f} to {max(ratios):.2f}, mean {mean:.2f}")
    return "\n".join([markdown(lines), "", *ranges])


def ampere_table(entries: dict[str, Any]) -> str:
    """Against FlashAttention-2, which uses the same instructions."""
    lines = [["Workload", "Both passes", "FA2", "Ratio", "Forward", "FA2", "Ratio"]]
    ratios: dict[str, list[float]] = {which: [] for which in PASSES}
    for name, entry in entries.items():
        cells = []
        for which in PASSES:
            ours, peer = map(times(entry, which).get, (AMPERE, FLASH_ATTENTION_2))
            ratios[which] += [peer / ours] if ours and peer else []
            cells += [f"{ms:.3g}" if ms else "-" for ms in (ours, peer)]
            cells.append(f"{peer / ours:.2f}" if ours and peer else "-")
        lines += [[name, *cells]] if set(cells) != {"-"} else []
    means = (f"{statistics.geometric_mean(found):.2f}" if found else "-" for found in ratios.values())
    return markdown([*lines, ["Geometric mean", *(cell for mean in means for cell in ("", "", mean))]])


def repeatable_table(entries: dict[str, Any]) -> str:
    """Both passes when the gradients must repeat. A cost is over the same library's default time."""
    lines = [["Workload", "Ours", "Cost", "FA4", "Cost", "Ratio"]]
    for name in [name for name in entries if f"{name}, repeatable" in entries]:
        default, fixed = (times(entries[each], "both") for each in (name, f"{name}, repeatable"))
        lines.append([name])
        for library in (OURS, FLASH_ATTENTION_4):
            ms, usual = fixed.get(library), default.get(library)
            lines[-1] += [f"{ms:.3g}", f"{ms / usual:.2f}"] if ms and usual else ["-", "-"]
        found = lead(entries[f"{name}, repeatable"], "both")
        lines[-1].append(f"{found[1]:.2f}" if found else "-")
    return markdown(lines)


def findings(entries: dict[str, Any]) -> str:
    """Why any library did not run where it should have, and each one's largest error."""
    notes, errors = [], dict[str, float]()
    for name, entry in entries.items():
        for library, found in entry["libraries"].items():
            if "failure" not in found and not entry["workload"].get("dropout"):
                errors[library] = max(errors.get(library, 0), *found["errors"].values())
            elif not found.get("failure", "Unsupported").startswith(("Unsupported", "ModuleNotFound")):
                notes.append(f"{name}, {library}: {found['failure']}")
    return "\n".join(
        [*notes, *(f"{library}: largest error {error:.4f}" for library, error in errors.items())]
    )


def details(report: dict[str, Any]) -> str:
    parts = [report.get(part, {}) for part in ("suite", "models", "neighbours", "conditions")]
    suite, models, neighbours, conditions = parts
    tables = [table(entries) for entries in parts if entries]
    everything = suite | models | neighbours | conditions
    return "\n\n".join(
        [findings(everything), *tables, repeatable_table(everything), ampere_table(suite | models)]
    )


def draw(report: dict[str, Any]) -> None:
    def teraflops(workload: str, library: str, which: str) -> float | None:
        entry = report["suite"][workload]
        milliseconds = times(entry, which).get(library)
        return milliseconds and entry["flops"][which] / milliseconds / 1e9

    draw_rates(CHART_FILE, report["card"], list(report["suite"]), _CHARTED, teraflops)


def main() -> None:
    report = json.loads(RESULT_FILE.read_text())
    print(details(report))
    draw(report)


if __name__ == "__main__":
    main()
