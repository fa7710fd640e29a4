"""What tuning gains on shapes that no table holds: over the defaults, and over the 512s that frameworks pass.

    python -m benchmarks.tuner_gain --jobs 14     # measured, on an attached H100
    python -m benchmarks.tuner_gain --chip v6e    # estimated with libtpu, and modelled without

On a device the three steps of each shape are timed again, in turn, so that the winner's luck does not count.
That waits for the last search, as the choice of a winner does: compiles would disturb the host's clock.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import statistics
import warnings
from pathlib import Path
from typing import Any

from benchmarks.reporting import markdown, write_json
from splash_attn import BlockSizes
from splash_attn.backends import defaults
from tuner import Workload
from tuner.api.tasks import decide, explore
from tuner.programs.builders import AttentionPrograms
from tuner.run.runners import TRIAL_TIMEOUT_S, Runner, open_runner, versions
from tuner.search.stages import Limits, Search
from tuner.search.storage import IN_MEMORY, open_storage

FRAMEWORK_SIZES = BlockSizes(512, 512, 512, 512, 512, 512, 512, 512)
"""MaxText's, which ask for the split backward pass. A GPU keeps that, and takes its own sizes for it."""
SHAPES = {
    "causal 2k, 9 on 3 heads of 64": Workload(batch=32, seq=2048, q_heads=9, kv_heads=3, head_dim=64),
    "causal 3k, heads of 80": Workload(batch=4, seq=3072, q_heads=32, head_dim=80),
    "causal 6k, 40 on 8 heads": Workload(seq=6144, q_heads=40, kv_heads=8, head_dim=128),
    "causal 1k, heads of 256": Workload(batch=16, seq=1024, q_heads=8, kv_heads=4, head_dim=256),
    "window 512, heads of 256": Workload(batch=4, seq=8192, q_heads=4, kv_heads=1, head_dim=256, window=512),
    "window 2k, 24 on 8 heads": Workload(seq=16384, q_heads=24, kv_heads=8, head_dim=128, window=2048),
    "window 256, heads of 96": Workload(batch=4, seq=4096, q_heads=24, head_dim=96, window=256),
    "centred window 128": Workload(batch=8, seq=8192, q_heads=12, head_dim=64, mask="centred", window=128),
    "chunks of 2k": Workload(seq=16384, q_heads=40, kv_heads=8, head_dim=128, chunk=2048),
    "short documents": Workload(
        batch=8, seq=4096, q_heads=16, kv_heads=4, head_dim=128, documents=(180, 60, 410)
    ),
    "long documents": Workload(
        batch=2, seq=12288, q_heads=14, kv_heads=2, head_dim=64, documents=(5000, 1100)
    ),
    "full 577, heads of 64": Workload(batch=64, seq=577, q_heads=16, head_dim=64, mask="full"),
    "cross, 256 on 4k": Workload(batch=16, seq=256, kv_seq=4096, q_heads=16, head_dim=128, mask="full"),
}
ROUNDS = 3


def explored(runner: Runner, workload: Workload, trials: int) -> Search:
    programs = AttentionPrograms(workload.per_chip(), runner.chip)
    assert programs.attention.problem not in dict(defaults._table(runner.chip)), "the shape is in the table"
    search = Search(runner, programs, open_storage(IN_MEMORY), Limits(trials, layouts=False, front=False))
    explore(search, programs.library.completed(FRAMEWORK_SIZES))
    return search


def gain(search: Search, workload: Workload) -> dict[str, Any]:
    result = decide(search, workload, search.programs.library.completed(FRAMEWORK_SIZES))
    assert result.given is not None
    steps = {"tuned": result.block_sizes, "defaults": search.defaults, "512s": result.given.sizes}
    distinct = list(dict.fromkeys(steps.values()))
    rounds = [
        [search.runner.run(search.job(x)).ms for x in distinct]
        for _ in range(ROUNDS if search.runner.method == "measured" else 1)
    ]
    ms = dict(zip(distinct, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    return {
        "ms": {name: round(ms[sizes], 4) for name, sizes in steps.items()},
        "block_sizes": result.block_sizes.to_dict(),
        "failures": sorted({str(trial.outcome.failure) for trial in result.failures}),
    }


def table(shapes: dict[str, dict[str, Any]]) -> str:
    gains = {
        name: [x["ms"][over] / x["ms"]["tuned"] for over in ("defaults", "512s")]
        for name, x in shapes.items()
    }
    columns = list(zip(*gains.values(), strict=True))
    gains |= {
        name: list(map(f, columns))
        for name, f in (("Median", statistics.median), ("Best", max), ("Worst", min))
    }  # type: ignore[arg-type]
    return markdown(
        [
            ["Shape", "Over the defaults", "Over 512s"],
            *([name, *(f"{x:.2f}" for x in row)] for name, row in gains.items()),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for flag in ("--chip", "--method", "--jobs"):
        parser.add_argument(flag)
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results", metavar="FOLDER")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*meant for a TPU")
    with (
        concurrent.futures.ThreadPoolExecutor(len(SHAPES)) as threads,
        open_runner(options.chip, options.jobs, TRIAL_TIMEOUT_S, options.method) as runner,
    ):
        record = {
            "versions": versions(),
            "device": runner.device_kind,
            "method": runner.method,
            "trials": options.trials,
        }
        running = {name: threads.submit(explored, runner, x, options.trials) for name, x in SHAPES.items()}
        concurrent.futures.wait(running.values())
        shapes = {}
        for name, future in running.items():
            if error := future.exception():
                print(f"{name} failed: {error}", flush=True)
                continue
            shapes[name] = gain(future.result(), SHAPES[name])
            write_json(options.results / f"tuner_gain_{runner.chip}.json", record | {"shapes": shapes})
    print(table(shapes))


if __name__ == "__main__":
    main()
