"""How well `--method modelled` predicts hardware and the compiler. Needs neither, and takes seconds.

python -m benchmarks.model_accuracy          # the shipped constants, on the rows that they never saw
python -m benchmarks.model_accuracy --fit    # fits them again on the other rows, and writes them
"""

from __future__ import annotations

import argparse
import collections
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import optimize, stats

from benchmarks import model_data
from benchmarks.model_data import Row
from benchmarks.reporting import markdown
from tuner.libraries import LIBRARIES
from tuner.offline.model import timing
from tuner.support import files

RESULTS = model_data.RESULTS / "model_accuracy.json"
GUESSES = {
    **{"scores": 1.5, "masked scores": 0.3, "score operations": 0.2, "sums": 0.5, "row statistics": 4.0},
    **{"tiles": 300.0, "masks": 0.3, "query tiles": 1.0, "transposes": 0.5, "steps": 150.0},
    **{
        "blocks": 300.0,
        "query blocks": 0.5,
        "key blocks": 0.5,
        "keys from seq-minor": 1.0,
        "keys to seq-minor": 1.0,
    },
    **{"spills": 0.2, "narrow tiles": 0.5},
}
"""Cycles for each count. The fit is pulled towards them, so that what the rows do not settle stays sane."""
PULL = 0.1


class Predictor:
    """Counts each row's work once."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows
        models = [row.model for row in rows]
        self.works = [
            [model.work(x, row.sizes) for x in row.kernels] for model, row in zip(models, rows, strict=True)
        ]
        self.around = [
            0 if row.kernels_only else model.ms_around(row.kernels, row.sizes)
            for model, row in zip(models, rows, strict=True)
        ]

    def ms(self, constants: Mapping[str, float]) -> np.ndarray:
        def predicted(row: Row, works: list[timing.Work], around: float) -> float:
            ms = around + sum(timing.schedule_ms(work, constants) for work in works)
            return ms if row.is_schedule else timing.on_hardware(ms, sum(work.grid_steps for work in works))

        return np.array(list(map(predicted, self.rows, self.works, self.around)))


def fit(rows: Sequence[Row]) -> dict[str, float]:
    """Least squares on log times. A source's weight grows with the square root of its rows."""
    predictor, counts = Predictor(rows), collections.Counter(row.source for row in rows)
    work = predictor.works[0][0]
    start = {f"{side} {x}": GUESSES[x] for side in ("forward", "backward") for x in work.vpu | work.serial}
    others = sorted({row.programs.chip for row in rows} - {"v6e"})
    start |= {f"{unit} of {chip}": 1.0 for unit in ("vpu", "serial") for chip in others}
    start |= {"mxu of 128": 1.02, "mxu of 256": 1.02, "unit overlap": 4.0, "dma overlap": 4.0}
    weights = np.array([(20 / counts[row.source]) ** 0.25 for row in rows])
    actual, origin = np.array([row.ms for row in rows]), np.log(list(start.values()))

    def residuals(logs: np.ndarray) -> np.ndarray:
        predicted = predictor.ms(dict(zip(start, np.exp(logs).tolist(), strict=True)))
        return np.concatenate([weights * np.log(predicted / actual), PULL * (logs - origin)])

    # No MXU beats its peak, and no overlap is worse than none.
    lowest = [0 if name.startswith("mxu") or name.endswith("overlap") else -np.inf for name in start]
    logs = optimize.least_squares(residuals, origin, bounds=(lowest, np.inf), ftol=1e-5).x
    return {name: float(f"{value:.4g}") for name, value in zip(start, np.exp(logs), strict=True)}


def refit(rows: Sequence[Row]) -> None:
    fits = {}
    for library in LIBRARIES:
        own = [row for row in rows if row.programs.library_name == library]
        constants, held_out = fit([x for x in own if not x.is_held_out]), [x for x in own if x.is_held_out]
        errors = np.abs(Predictor(held_out).ms(constants) / [row.ms for row in held_out] - 1)
        fits[library] = {"constants": constants, "error": round(float(np.quantile(errors, 0.9)), 3)}
    files.write_json(Path(str(timing.FITS_FILE)), fits)
    timing.fits.cache_clear()


def agreement(rows: Sequence[Row]) -> dict[str, Any]:
    """A pick is the model's fastest among the rows of one call, and counts where a call has several."""
    predicted = Predictor(rows).ms(timing.fits()[rows[0].programs.library_name].constants)
    actual = np.array([row.ms for row in rows])
    errors, calls = np.abs(predicted / actual - 1), collections.defaultdict(list)
    for number, row in enumerate(rows):
        calls[row.programs].append(number)
    picks = [actual[x][predicted[x].argmin()] / actual[x].min() - 1 for x in calls.values() if len(x) > 1]
    return {
        "rows": len(rows),
        "rank_correlation": round(float(stats.spearmanr(predicted, actual).statistic), 3),
        "median_error": round(float(np.median(errors)), 3),
        "worst_error": round(float(errors.max()), 3),
        "worst_pick": round(float(max(picks)), 3) if picks else None,
    }


def hbm_excess(rows: Sequence[Row]) -> dict[str, Any]:
    excess = [x.model.outcome(x.sizes).hbm_bytes / x.hbm_bytes - 1 for x in rows if x.hbm_bytes]
    return {"rows": len(excess), "least": round(min(excess), 4), "most": round(max(excess), 4)}


def summarise(rows: Sequence[Row]) -> dict[str, Any]:
    groups: dict[str, list[Row]] = collections.defaultdict(list)
    for row in rows:
        if row.is_held_out:
            groups[row.source].append(row)
            if "measured" in row.source:
                groups[f"{row.source}, {'forward' if row.programs.forward_only else 'both passes'}"].append(
                    row
                )
    return {
        "time": {name: agreement(groups[name]) for name in sorted(groups)},
        "hbm": {x: hbm_excess([row for row in rows if row.programs.library_name == x]) for x in LIBRARIES},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--fit", action="store_true", help="fit the constants again, and write them")
    rows = model_data.rows()
    if parser.parse_args().fit:
        refit(rows)
    summary = summarise(rows)
    files.write_json(RESULTS, summary)
    table = [["Held-out rows", "Count", "Rank correlation", "Median error", "Worst error", "Worst pick"]]
    for name, figures in summary["time"].items():
        count, correlation, *shares = figures.values()
        table.append(
            [name, str(count), f"{correlation:.2f}", *("" if x is None else f"{x:.1%}" for x in shares)]
        )
    print(markdown(table), "", "HBM over the compiler's:", json.dumps(summary["hbm"]), sep="\n")


if __name__ == "__main__":
    main()
