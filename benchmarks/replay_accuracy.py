"""How well the replay predicts published v6e timings of JAX's splash.

    python -m benchmarks.replay_accuracy             # about 10 minutes; resumes from its results file
    python -m benchmarks.replay_accuracy --afresh

The two calibration constants are fitted on half of the rows, and the figures are for the other half.
"""

from __future__ import annotations

import argparse
import csv
import dataclasses
import importlib.metadata
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

from splash_attn import BlockSizes
from tuner import libraries
from tuner.libraries.peer import VMEM_OPTION
from tuner.offline import compiler
from tuner.workload.description import Workload

SWEEP = Path(__file__).parent / "data" / "v6e_sweep.csv"
RESULTS = Path(__file__).parent / "results" / "replay_accuracy.json"
QUICK_FORWARD = {"block_q": 512, "block_kv": 512, "block_kv_compute": 512}
QUICK_BACKWARD = {"block_q_dkv": 512, "block_kv_dkv": 512, "block_kv_dkv_compute": 512}


def block_sizes(row: dict[str, str]) -> BlockSizes:
    values: dict[str, Any] = {name: int(x) for name, x in row.items() if name.startswith("block_") and x}
    layouts = {name: x for name, x in row.items() if name.endswith("_layout")}
    return BlockSizes.from_dict(values | layouts | {"use_fused_bwd_kernel": row["fused_bwd"] == "True"})


class Estimates:
    """Uncalibrated ms and grid steps, each compiled once and kept in the results file."""

    def __init__(self, known: dict[str, list[float]]) -> None:
        self.known = known
        self.attention = Workload(batch=2, seq=2048, q_heads=32, head_dim=128).per_chip()
        self.library = libraries.load("jax", self.attention, "v6e")

    def of_row(self, row: dict[str, str]) -> np.ndarray:
        sizes = block_sizes(row)
        if row["pass"] == "fwd":
            return self._estimate("fwd", sizes)
        # The passes are separate kernels, so 3 forward and 18 backward settings take 21 compiles, not 54.
        quick = BlockSizes.from_dict(QUICK_FORWARD | QUICK_BACKWARD | {"use_fused_bwd_kernel": True})
        forward = {name: getattr(sizes, name) for name in QUICK_FORWARD}
        with_forward, with_backward = dataclasses.replace(quick, **forward), sizes.to_dict() | QUICK_FORWARD
        parts = (with_forward, BlockSizes.from_dict(with_backward))
        return sum(self._estimate("fwd+bwd", part) for part in parts) - self._estimate("fwd+bwd", quick)

    def _estimate(self, passes: str, sizes: BlockSizes) -> np.ndarray:
        def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            return self.library.attend(sizes, self.attention.inputs._replace(q=q, k=k, v=v))

        def run(q: jax.Array, k: jax.Array, v: jax.Array, d_out: jax.Array) -> Any:
            if passes == "fwd":
                return attend(q, k, v)
            out, pullback = jax.vjp(attend, q, k, v)
            return out, pullback(d_out)

        if (key := f"{passes} {sizes}") not in self.known:
            compiled = compiler.compile_for("v6e", run, self.attention.shapes(), {VMEM_OPTION: 64 * 1024})
            estimate = compiled.estimate(self.attention.live_pairs() * 256)
            self.known[key] = [round(estimate.ms, 5), estimate.grid_steps]
            print(f"{estimate.ms:.4f} ms  {estimate.grid_steps} steps  {key}", flush=True)
            save({"estimates": self.known})
        return np.array(self.known[key])


def agreement(estimated: np.ndarray, measured: np.ndarray) -> dict[str, float]:
    ranks = [values.argsort().argsort() for values in (estimated, measured)]
    errors = np.abs(estimated / measured - 1)
    return {
        "rows": len(measured),
        "rank_correlation": round(float(np.corrcoef(ranks[0], ranks[1])[0, 1]), 3),
        "median_error": round(float(np.median(errors)), 3),
        "worst_error": round(float(errors.max()), 3),
    }


def save(results: dict[str, Any]) -> None:
    versions = {name: importlib.metadata.version(name) for name in ("jax", "libtpu")}
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps({"versions": versions} | results, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--afresh", action="store_true", help="compile everything again")
    resumes = RESULTS.exists() and not parser.parse_args().afresh
    compiler.enter()
    estimates = Estimates(json.loads(RESULTS.read_text())["estimates"] if resumes else {})
    rows = list(csv.DictReader(SWEEP.read_text().splitlines()))
    estimated = np.array([estimates.of_row(row) for row in rows])
    measured = np.array([float(row["ms"]) for row in rows])
    is_forward = np.array([row["pass"] == "fwd" for row in rows])
    # Neighbouring forward rows differ only in a layout, so rows are dealt in pairs.
    held_out = np.arange(len(rows)) // 2 % 2 == 1
    relative = (estimated / measured[:, None])[~held_out]
    constants = np.linalg.lstsq(relative, np.ones(len(relative)))[0]
    calibrated = estimated @ constants
    groups = {"held out": held_out, "held out, fwd": held_out & is_forward}
    groups["held out, fwd+bwd"] = held_out & ~is_forward
    summary = {name: agreement(calibrated[kept], measured[kept]) for name, kept in groups.items()}
    summary["all rows, uncalibrated"] = agreement(estimated[:, 0], measured)
    fitted = dict(zip(("SLOWDOWN", "MS_PER_GRID_STEP"), constants.tolist(), strict=True))
    save({"calibration": fitted, "summary": summary, "estimates": estimates.known})
    print(fitted)
    for name, figures in summary.items():
        print(f"{name:24}", *(f"{key} {value}" for key, value in figures.items()), sep="  ")


if __name__ == "__main__":
    main()
