"""What layouts cost in copies across head dims, lengths and chips, and the chart in docs/layouts.md.

    python -m benchmarks.relayout                        # the recorded cases; it resumes
    python -m benchmarks.relayout --cases v6e:8192:rope --layouts HHH SSS

A layout is three letters for q, k and v: H is HEAD_DIM_MINOR and S is SEQ_MINOR. The tiles are small, which
compiles quickly and leaves the copies as they are; `splash-tune relayout` gives times at tuned sizes.
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.reporting import write_json
from splash_attn import BlockSizes, QKVLayout
from tuner.programs.builders import AttentionPrograms
from tuner.programs.jobs import Job
from tuner.run.runners import TRIAL_TIMEOUT_S, Runner, open_runner, versions
from tuner.workload.description import Workload

RESULTS = Path(__file__).parent / "results" / "relayout.json"
CHART = Path(__file__).parents[1] / "docs" / "figures" / "layouts.png"
CASES = ("v5e:384:rope", "v5e:1664:rope", "v6e:1664:rope", "v6e:640:projection")
HEAD_DIMS = (64, 128, 192, 256)
LAYOUTS = ["".join(letters) for letters in itertools.product("HS", repeat=3)]
SIZES = BlockSizes(1024, 1024, 128, 1024, 1024, 128, use_fused_bwd_kernel=True)
SIZES = dataclasses.replace(
    SIZES, block_q_compute=128, block_q_dkv_compute=128, heads_per_step=1, heads_per_step_bwd=1
)


def measure(runner: Runner, case: str, head_dim: int, letters: str) -> dict[str, Any]:
    _, seq, producer = case.split(":")
    attention = Workload(batch=2, seq=int(seq), q_heads=2, kv_heads=2, head_dim=head_dim).per_chip()
    q, k, v = (QKVLayout.SEQ_MINOR if letter == "S" else QKVLayout.HEAD_DIM_MINOR for letter in letters)
    sizes = dataclasses.replace(SIZES, q_layout=q, k_layout=k, v_layout=v)
    outcome = runner.run(
        Job(AttentionPrograms(attention, runner.chip, producer=producer), sizes, find_copies=True)
    )
    if outcome.failure:
        raise SystemExit(f"{case}, head dim {head_dim}, {letters}: {outcome.failure}")
    copies = [copy for copy in outcome.copies if not copy["fused"] and _is_activation(copy, int(seq))]
    return {
        "activation_copies": [copy["tensor"] for copy in copies],
        "copied_per_q": sum(copy["bytes"] for copy in copies) / (2 * attention.shapes()[0].size),
        "kernel_ms": round(outcome.kernel_ms, 4),
        "ms": round(outcome.ms, 4),
    }


def _is_activation(copy: dict[str, Any], seq: int) -> bool:
    """Copies of the weights and of RoPE's tables do not grow with the batch."""
    axes = json.loads("[" + copy["to_layout"].partition("[")[2])
    return seq in axes and copy["tensor"] not in ("sin", "cos")


def draw(results: dict[str, Any], cases: list[str], layouts: list[str]) -> None:
    figure = Figure(figsize=(3.4 * len(cases), 5.2), layout="constrained")
    rows = figure.subplots(2, len(cases), sharex=True, sharey="row", squeeze=False)
    for case, copied, timed in zip(cases, *rows, strict=True):
        width = 0.8 / len(layouts)
        for index, letters in enumerate(layouts):
            places = [at - 0.4 + width * (index + 0.5) for at in range(len(HEAD_DIMS))]
            found = [results[f"{case}:{dim}:{letters}"] for dim in HEAD_DIMS]
            best = [min(results[f"{case}:{dim}:{each}"]["ms"] for each in layouts) for dim in HEAD_DIMS]
            excess = [100 * (row["ms"] / ms - 1) for row, ms in zip(found, best, strict=True)]
            copied.bar_label(
                copied.bar(places, [x["copied_per_q"] for x in found], width, label=letters),
                fmt="%.2g",
                size=7,
            )
            timed.bar_label(timed.bar(places, excess, width), fmt="%.0f", size=7)
        copied.margins(y=0.1)
        timed.margins(y=0.1)
        copied.set_title("{}, {} tokens, {}".format(*case.split(":")), size=10)
        timed.set_xticks(range(len(HEAD_DIMS)), map(str, HEAD_DIMS))
        timed.set_xlabel("head dim")
    rows[0, 0].set_ylabel("activations copied\n(q's size = 1)")
    rows[1, 0].set_ylabel("estimated time\nover the best (%)")
    figure.legend(*rows[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=8, frameon=False)
    CHART.parent.mkdir(exist_ok=True)
    figure.savefig(CHART, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="+", default=CASES, metavar="CHIP:SEQ:PRODUCER")
    parser.add_argument("--layouts", nargs="+", default=LAYOUTS, metavar="QKV", help="such as SSH, or all")
    parser.add_argument("--afresh", action="store_true", help="compile everything again")
    options = parser.parse_args()
    layouts = LAYOUTS if options.layouts == ["all"] else options.layouts
    results = json.loads(RESULTS.read_text())["results"] if RESULTS.exists() and not options.afresh else {}
    for case in options.cases:
        with open_runner(case.split(":")[0], 1, TRIAL_TIMEOUT_S) as runner:
            for head_dim, letters in itertools.product(HEAD_DIMS, layouts):
                if (key := f"{case}:{head_dim}:{letters}") not in results:
                    results[key] = measure(runner, case, head_dim, letters)
                    write_json(RESULTS, {"versions": versions(), "results": results})
                print(key, *results[key].values(), flush=True)
    draw(results, options.cases, layouts)


if __name__ == "__main__":
    main()
