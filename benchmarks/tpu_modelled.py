"""Ours beside its peers on TPUs, by the calibrated model: `python -m benchmarks.tpu_modelled`.

Ours runs on its default sizes, and each peer on the fastest that the tuner finds for it. It takes minutes.
"""

from __future__ import annotations

from typing import Any

import tuner
from benchmarks.model_data import LABELS, RESULTS, SUITE, tuner_workload
from benchmarks.reporting import PASSES, ROOT, draw_rates, markdown, write_json
from benchmarks.workloads import WORKLOADS
from tuner.offline.model import StepModel
from tuner.programs.builders import AttentionPrograms

CHIPS = ("v6e", "v5e", "v5p", "7x")
WITH_COPIES = "splash-attn, with copies"
PUBLISHED_TFLOPS = {
    (32, "FlyWheel"): (382, 630, 759, 794),
    (32, "tokamax"): (285, 392, 573, 663),
    (4, "FlyWheel"): (324, 653, 759, 794),
    (4, "tokamax"): (274, 487, 587, 663),
}
"""A causal forward pass of 32 heads of 256 on a 7x, by key heads and then `LENGTHS`. See data/README.md."""
LENGTHS = (1024, 4096, 16384, 65536)


def modelled_ms(
    workload: tuner.Workload, chip: str, library: str, which: str, producer: str = "none"
) -> float:
    forward_only = which == "forward"
    if library == "splash_attn":
        programs = AttentionPrograms(workload.per_chip(), chip, library, producer, forward_only)
        return round(StepModel(programs).outcome(programs.library.defaults()).ms, 4)
    options: dict[str, Any] = {"kernel": library, "forward_only": forward_only, "trials": 24}
    return round(tuner.tune(workload, chip=chip, method="modelled", **options).front[0].outcome.ms, 4)


def of_workload(name: str, chip: str, which: str) -> dict[str, float]:
    workload = tuner_workload(SUITE[name])
    times = {label: modelled_ms(workload, chip, library, which) for library, label in LABELS.items()}
    return times | {WITH_COPIES: modelled_ms(workload, chip, "splash_attn", which, "transpose")}


def times_table(found: dict[str, Any], which: str) -> str:
    def speed(times: dict[str, float], ours: str = "splash-attn") -> str:
        return f"{min(times['tokamax'], times['JAX']) / times[ours]:.2f}"

    labels = ("splash-attn", "tokamax", "JAX")
    rows = [[PASSES[which], *(f"{x}, v6e ms" for x in labels), "v6e, with copies", *CHIPS]]
    for name, by_chip in found[which].items():
        times = [f"{by_chip['v6e'][label]:.2f}" for label in labels]
        rows.append([name, *times, speed(by_chip["v6e"], WITH_COPIES), *map(speed, by_chip.values())])
    return markdown(rows)


def flywheel_table() -> str:
    rows = [["TFLOP/s", *(f"{length // 1024}k" for length in LENGTHS)]]
    for kv_heads in (32, 4):
        for label in ("FlyWheel", "tokamax"):
            rows.append(
                [f"32 on {kv_heads}: {label}, measured", *map(str, PUBLISHED_TFLOPS[kv_heads, label])]
            )
        for library in ("tokamax", "splash_attn"):
            shapes = [tuner.Workload(seq=x, q_heads=32, kv_heads=kv_heads, head_dim=256) for x in LENGTHS]
            rates = (32 * x.seq**2 * 512 / modelled_ms(x, "7x", library, "forward") / 1e9 for x in shapes)
            rows.append([f"32 on {kv_heads}: {LABELS[library]}, modelled", *(f"{x:.0f}" for x in rates)])
    return markdown(rows)


def main() -> None:
    found = {
        which: {name: {chip: of_workload(name, chip, which) for chip in CHIPS} for name in SUITE}
        for which in PASSES
    }
    write_json(RESULTS / "tpu-modelled.json", found)

    def rate(name: str, label: str, which: str) -> float:
        return WORKLOADS[name].flops(backward=which == "both") / found[which][name]["v6e"][label] / 1e9

    draw_rates(
        ROOT / "docs/figures/tpu-v6e.png", "v6e: modelled", list(WORKLOADS), list(LABELS.values()), rate
    )
    print(*(times_table(found, which) for which in PASSES), flywheel_table(), sep="\n\n")


if __name__ == "__main__":
    main()
