"""How well `--method modelled` predicts hardware and the compiler. It needs neither, and takes seconds.

python -m benchmarks.model_accuracy                  # the shipped constants, on the rows that they never saw
python -m benchmarks.model_accuracy --timings FILE   # on more timings of tokamax, in the columns of ours
python -m benchmarks.model_accuracy --fit            # fits them again on the other rows, and writes them
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import json
import math
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from benchmarks import model_data, model_fit, model_rivals
from benchmarks.model_data import LABELS, Row
from benchmarks.model_fit import Constants, Predictor
from benchmarks.reporting import markdown, write_json
from splash_attn.core.backend import TPU_CHIPS
from tuner.offline.model import evidence, surroundings, timing
from tuner.support.errors import TunerError

RESULTS = model_data.RESULTS / "model_accuracy.json"
_CLOSE = 0.05


def refit(rows: Sequence[Row]) -> None:
    constants = model_fit.fit([row for row in rows if not row.is_held_out])

    def likely_error(some: Sequence[Row]) -> float:
        held_out = [row for row in some if row.is_held_out]
        errors = np.abs(Predictor(held_out).ms(constants) / [row.ms for row in held_out] - 1)
        return round(float(np.quantile(errors, 0.9)), 3)

    def place(row: Row) -> tuple[str, str]:
        return row.programs.library_name, row.programs.chip if row.is_measured else evidence.REPLAY

    found: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for (library, where), some in _grouped(rows, place).items():
        calls = [dataclasses.replace(x.programs, forward_only=x.kernels == ("forward",)) for x in some]
        found[library][where] = {"error": likely_error(some), **evidence.coverage(calls)}
    timed = {chip: x["error"] for chip, x in found["tokamax"].items() if chip in TPU_CHIPS}
    # A chip that nobody has timed may be as far from its stand-in as the timed ones are from each other.
    spread = np.ptp([constants.chips[chip].slowdown for chip in timed])
    for replay in (each[evidence.REPLAY] for each in found.values()):
        errors = (
            math.hypot(replay["error"], max(timed.values()), spread * (x not in timed)) for x in TPU_CHIPS
        )
        replay["errors"] = {chip: round(error, 3) for chip, error in zip(TPU_CHIPS, errors, strict=True)}
    libraries = {
        name: timing.Fit(constants.libraries[name], likely_error(own), found[name])._asdict()
        for name, own in _grouped(rows, lambda row: row.programs.library_name).items()
    }
    chips = {chip: rates._asdict() for chip, rates in constants.chips.items()}
    write_json(Path(str(timing.FITS_FILE)), {"chips": chips, "libraries": libraries})
    timing.fits.cache_clear()
    timing.chip_rates.cache_clear()


def agreement(rows: Sequence[Row]) -> dict[str, Any]:
    """A pick is the model's fastest among the rows of one call, and counts where a call has several."""
    predicted, actual = _modelled_ms(rows), np.array([row.ms for row in rows])
    errors = np.abs(predicted / actual - 1)
    calls = _grouped(range(len(rows)), lambda number: (rows[number].programs, rows[number].only)).values()
    picks = [actual[x][predicted[x].argmin()] / actual[x].min() - 1 for x in calls if len(x) > 1]
    return {
        "rows": len(rows),
        "rank_correlation": round(float(stats.spearmanr(predicted, actual).statistic), 3),
        "median_error": round(float(np.median(errors)), 3),
        "nine_in_ten": round(float(np.quantile(errors, 0.9)), 3),
        "worst_error": round(float(errors.max()), 3),
        "worst_pick": round(float(max(picks)), 3) if picks else None,
    }


def winners(rows: Sequence[Row], every_field: bool) -> dict[str, Any]:
    """How far a chip's winners are, by the model, from its picks. A shape counts if all its passes do."""

    def gap(row: Row) -> float:
        rivals = model_rivals.with_other_blocks(row, every_field)
        rivals = model_rivals.with_other_layouts(rivals[_modelled_ms(rivals).argmin()])
        return abs(_modelled_ms([row])[0] / _modelled_ms(rivals).min() - 1)

    shapes = _grouped(rows, lambda row: (row.programs.attention.fingerprint, row.source)).values()
    gaps = [list(map(gap, shape)) for shape in shapes]
    return {
        "shapes": len(gaps),
        "shapes_within_5_percent": sum(bool(max(each) <= _CLOSE) for each in gaps),
        "median_gap": round(float(np.median(np.concatenate(gaps))), 3),
        "worst_gap": round(float(max(map(max, gaps))), 3),
    }


def hbm_excess(rows: Sequence[Row]) -> dict[str, Any]:
    excess = []
    for row in rows:
        held = surroundings.argument_and_result_bytes(row.model.call)
        excess.append(
            (held + row.model.temp_bytes(row.sizes, row.kernels)) / (held + (row.temp_hbm_bytes or 0)) - 1
        )
    return {"rows": len(excess), "least": round(min(excess), 4), "most": round(max(excess), 4)}


def summarise(rows: Sequence[Row]) -> dict[str, Any]:
    def label(row: Row) -> str:
        passes = "backward" if row.only == "fused" else "forward" if row.only else "all"
        where = f"{row.programs.chip}, {passes}" if row.is_measured else row.source
        return f"{LABELS[row.programs.library_name]}, {where}"

    def each(function: Callable[[list[Row]], Any], some: Sequence[Row], key: Callable[[Row], str]) -> Any:
        return {name: function(group) for name, group in sorted(_grouped(some, key).items())}

    held_out = [row for row in rows if row.is_held_out]
    won = [row for row in held_out if row.is_measured and row.only]
    compiled = [row for row in rows if row.temp_hbm_bytes is not None]
    return {
        "hardware": each(agreement, [row for row in held_out if row.is_measured], label),
        "replay": each(agreement, [row for row in held_out if not row.is_measured], label),
        "winners, in the fields that the chip searched": each(
            lambda some: winners(some, every_field=False), won, lambda row: row.programs.chip
        ),
        "winners, in every field": each(
            lambda some: winners(some, every_field=True), won, lambda row: row.programs.chip
        ),
        "hbm": each(hbm_excess, compiled, lambda row: row.programs.library_name),
    }


def _modelled_ms(rows: Sequence[Row]) -> np.ndarray:
    return Predictor(rows).ms(Constants.shipped())


def _grouped[T, K: Hashable](items: Sequence[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _table(title: str, groups: dict[str, dict[str, Any]]) -> str:
    def cell(name: str, value: Any) -> str:
        is_share = isinstance(value, float) and name != "rank_correlation"
        return "" if value is None else f"{value:.1%}" if is_share else json.dumps(value)

    heading = [title, *(name.replace("_", " ") for name in next(iter(groups.values())))]
    return markdown([heading, *([name, *(cell(*pair) for pair in x.items())] for name, x in groups.items())])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--fit", action="store_true", help="fit the constants again, and write them")
    add("--timings", type=Path, metavar="FILE", help="check the model on every row of this CSV instead")
    options = parser.parse_args()
    if options.timings:
        try:
            rows = list(model_data.tokamax_rows(options.timings, hold_out_all=True))
        except (KeyError, OSError, TunerError, ValueError) as error:
            parser.error(f"{options.timings} must be like {model_data.TOKAMAX_TIMINGS.name} ({error!r})")
    else:
        rows = model_data.rows()
    if options.fit:
        refit(rows)
    summary = summarise(rows)
    if not options.timings:
        write_json(RESULTS, summary)
    print(*(_table(title, groups) for title, groups in summary.items() if groups), sep="\n\n")


if __name__ == "__main__":
    main()
