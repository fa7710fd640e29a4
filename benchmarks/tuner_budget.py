"""A tightening HBM budget moves the choice from the fused backward to the split one.

    python -m benchmarks.tuner_budget [--kernel jax] [--trials 8]

Each budget is one byte less than the previous winner took, until nothing fits.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from typing import Any

import tuner
from benchmarks.reporting import write_json
from tuner.run.runners import versions
from tuner.support.units import format_bytes

RESULTS = Path(__file__).parent / "results"
WORKLOAD = tuner.Workload(seq=32768, q_heads=2, head_dim=128)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--chip", default="v5e")
    parser.add_argument("--kernel", default="splash_attn")
    parser.add_argument("--trials", default="8")
    parser.add_argument("--jobs")
    options = vars(parser.parse_args())
    rows: list[dict[str, Any]] = []
    budget = None
    with tempfile.TemporaryDirectory() as folder:
        while True:
            try:
                result = tuner.tune(
                    WORKLOAD, hbm_budget=budget, storage=Path(folder) / "studies.db", **options
                )
            except tuner.NothingFits as error:
                print(error)
                break
            form = "fused" if result.block_sizes.use_fused_bwd_kernel else "split"
            figures = {"budget": budget, "backward": form, "ms": result.ms, "hbm_bytes": result.hbm_bytes}
            rows.append(figures | {"block_sizes": result.block_sizes.to_dict()})
            print(
                f"budget {budget}: {form}, {result.ms:.3f} ms, {format_bytes(result.hbm_bytes)}", flush=True
            )
            budget = result.hbm_bytes - 1
    record = {"versions": versions(), "options": options, "workload": WORKLOAD.to_dict(), "rows": rows}
    write_json(RESULTS / f"tuner_budget_{options['kernel']}.json", record)


if __name__ == "__main__":
    main()
