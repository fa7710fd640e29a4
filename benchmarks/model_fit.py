"""Fits the model's constants to the rows that are not held out. `model_accuracy --fit` runs it."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from benchmarks import model_rivals
from benchmarks.model_data import V6E_REPLAY, Row
from splash_attn.core.backend import TPU_CHIPS, Kernel
from tuner.offline.model import timing
from tuner.offline.model.timing import Rates, Work

_GUESSES = {
    **{"scores": 1.5, "masked scores": 0.3, "score operations": 0.3, "sums": 0.5, "row statistics": 4.0},
    **{"tiles": 200.0, "masks": 0.3, "query tiles": 1.0, "transposes": 0.5, "steps": 150.0, "blocks": 300.0},
    **{"query blocks": 0.5, "key blocks": 0.5, "keys from seq-minor": 1.0, "keys to seq-minor": 1.0},
    **{
        "spills past 128": 0.2,
        "spills past 256": 0.2,
        "dq waits": 1000.0,
        "narrow tiles": 0.5,
        "segment masks": 0.3,
        "results": 1.0,
        "residuals": 2.0,
    },
    **{"key transposes": 0.5, "usual scheduler": 0.05, "experimental scheduler": 100.0},
}
"""Cycles for each count. The fit is pulled towards them, so that what the rows do not settle stays sane."""
_SHARED_GUESSES = {"mxu of 128": 1.02, "mxu of 256": 1.02, "unit overlap": 4.0}
_SHARED_GUESSES |= {"forward dma overlap": 4.0, "backward dma overlap": 4.0}
_RATE_GUESSES = V6E_REPLAY._replace(dma=1.1, launch_us=2.0)
_PULL = 0.05
_TIME_NOISE, _RANK_NOISE = 0.05, 0.02
"""The shares by which the model misses a time, and the gap between two configurations of one call."""
_STAND_IN = "v5p"
"""For what hardware adds on v4 and v5e, which nobody has published timings of. It has the same MXUs."""


class Constants(NamedTuple):
    libraries: dict[str, dict[str, float]]
    chips: dict[str, Rates]

    @classmethod
    def shipped(cls) -> Constants:
        return cls({name: fit.constants for name, fit in timing.fits().items()}, timing.chip_rates())


class Predictor:
    """Counts each row's work once, and prices all the rows of a kernel and chip together."""

    def __init__(self, rows: Sequence[Row]) -> None:
        groups = collections.defaultdict(list)
        for number, row in enumerate(rows):
            for kernel in row.kernels:
                around = row.ms_around() if kernel == row.kernels[0] else 0
                key = row.programs.library_name, row.programs.chip, row.is_measured, kernel
                groups[key].append((number, row.model.work(kernel, row.sizes), around))
        self._count = len(rows)
        self.groups = {
            key: (np.array(numbers), _stacked(works), np.array(around))
            for key, (numbers, works, around) in ((key, zip(*x, strict=True)) for key, x in groups.items())
        }

    def ms(self, constants: Constants) -> np.ndarray:
        total = np.zeros(self._count)
        for (library, chip, is_measured, _), (numbers, work, around) in self.groups.items():
            rates = constants.chips[chip] if is_measured else constants.chips[chip].as_replayed()
            total[numbers] += (
                timing.kernel_ms(work, chip, constants.libraries[library], rates) + rates.dma * around
            )
        return total


def fit(rows: Sequence[Row]) -> Constants:
    """The constants under which the log times, and each chip's choice among its rivals, are likeliest."""
    predictor, actual, weights = Predictor(rows), np.array([row.ms for row in rows]), _weights(rows)
    rivals = [[row, *model_rivals.beaten(row)] for row in rows if row.is_measured and row.only]
    rival_predictor = Predictor([rival for each in rivals for rival in each])
    firsts = np.cumsum([0, *map(len, rivals)])[:-1]
    start = _guesses(predictor)
    origin = np.log(list(start.values()))

    def residuals(logs: np.ndarray) -> np.ndarray:
        constants = _constants(dict(zip(start, np.exp(logs).tolist(), strict=True)))
        predicted = predictor.ms(constants)
        scores = -np.log(rival_predictor.ms(constants)) / _RANK_NOISE
        surprise = np.logaddexp.reduceat(scores, firsts) - scores[firsts]
        errors = weights * np.log(predicted / actual)
        return np.concatenate([errors, _TIME_NOISE * np.sqrt(2 * surprise + 1), _PULL * (logs - origin)])

    # No unit beats its peak, and no overlap is worse than none.
    is_bounded = [name in (*_SHARED_GUESSES, "slowdown", "dma") for _, name in start]
    logs = optimize.least_squares(
        residuals, origin, bounds=(np.where(is_bounded, 0, -np.inf), np.inf), ftol=3e-4
    ).x
    return _constants({key: float(f"{value:.4g}") for key, value in zip(start, np.exp(logs), strict=True)})


def _weights(rows: Sequence[Row]) -> np.ndarray:
    """A source's grows with the square root of its rows. Each timing of a chip's winner counts in full."""
    counts = collections.Counter((row.programs.library_name, row.source) for row in rows)
    shares = [(20 / counts[row.programs.library_name, row.source]) ** 0.25 for row in rows]
    return np.where([row.is_measured and row.only is not None for row in rows], 1, shares)


def _guesses(predictor: Predictor) -> dict[tuple[str, str], float]:
    """By library or chip, and name."""
    start: dict[tuple[str, str], float] = {}
    for (library, chip, is_measured, kernel), (_, work, _) in predictor.groups.items():
        side = "forward" if kernel == Kernel.FORWARD else "backward"
        counted = [name for name, counts in (work.vpu | work.serial).items() if np.any(counts)]
        start |= {(library, f"{side} {name}"): _GUESSES[name] for name in counted}
        start |= {(library, name): value for name, value in _SHARED_GUESSES.items()}
        rates = ["dma", "launch_us"] if is_measured else []
        if chip != "v6e":  # Its units are the others' measure, and the replay has given the rest.
            rates += ["vpu", "slowdown", "step_us"] if is_measured else ["vpu"]
            start[(library, f"serial of {chip}") if library == "splash_attn" else (chip, "serial")] = 1.0
        start |= {(chip, name): getattr(_RATE_GUESSES, name) for name in rates}
    return dict(sorted(start.items()))


def _constants(values: Mapping[tuple[str, str], float]) -> Constants:
    owned: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for (owner, name), value in values.items():
        owned[owner][name] = value
    chips = {chip: V6E_REPLAY._replace(**owned[chip]) for chip in TPU_CHIPS}
    for chip in (chip for chip in TPU_CHIPS if "dma" not in owned[chip]):
        chips[chip] = chips[_STAND_IN]._replace(**owned[chip])
    return Constants({name: x for name, x in owned.items() if name not in TPU_CHIPS}, chips)


def _stacked(works: Sequence[Work]) -> Work:
    def stack(values: Sequence[Any]) -> Any:
        if isinstance(values[0], dict):
            return {name: np.array([each[name] for each in values]) for name in values[0]}
        return np.array(values)

    kernels, *columns = zip(*works, strict=True)
    return Work(kernels[0], *map(stack, columns))
