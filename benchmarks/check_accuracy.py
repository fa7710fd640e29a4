"""Rows for the table of the replay's accuracy, from what `splash-tune check` measured on TPUs.

    python -m benchmarks.check_accuracy splash-check.json [more.json ...]
    python -m benchmarks.check_accuracy --method modelled splash-check.json   # needs no libtpu

Each timed step is estimated again, by this checkout, at the sizes that ran. Nothing is fitted to these rows.
"""

from __future__ import annotations

import argparse
import collections
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import splash_attn
from benchmarks import reporting
from benchmarks.replay_accuracy import agreement
from splash_attn.core.chips import TPU_CHIPS
from tuner.check.baselines import TUNER_LIBRARIES
from tuner.check.results import CHECK_FORMAT_VERSION
from tuner.libraries.fields import sizes_from_dict
from tuner.programs.builders import AttentionPrograms
from tuner.programs.jobs import Job
from tuner.run.runners import TRIAL_TIMEOUT_S, open_runner
from tuner.support.errors import TunerError
from tuner.workload.description import Workload

_HEADING = ("Rows", "Count", "Rank correlation", "Median error", "Worst error")


class Measurement(NamedTuple):
    chip: str
    label: str
    job: Job
    ms: float


def read(path: Path) -> list[Measurement]:
    try:
        found = json.loads(path.expanduser().read_bytes())
        if (version := found["check_format_version"]) != CHECK_FORMAT_VERSION:
            raise TunerError(
                f"{path} has format {version!r}, and this checkout reads {CHECK_FORMAT_VERSION}."
            )
        if found["interpreted"] or found["chip"] not in TPU_CHIPS:
            raise TunerError(f"{path} was not measured on a TPU, and only TPUs have estimates.")
        if (release := found["versions"]["splash-attn"]) != splash_attn.__version__:
            raise TunerError(f"{path} timed the kernels of splash-attn {release}; check out that release.")
        measurements = list(_measurements(found["chip"], found["timings"]))
    except (KeyError, TypeError, ValueError) as error:
        raise TunerError(f"{path} is not the JSON that `splash-tune check` writes ({error!r}).") from None
    if not measurements:
        raise TunerError(f"{path} holds no timing; run the check without --cases.")
    return measurements


def _measurements(chip: str, timings: Iterable[dict]) -> Iterator[Measurement]:
    for timing in timings:
        if timing["ms"] and timing["library"] in TUNER_LIBRARIES:
            attention = Workload(**timing["workload"]).per_chip()
            library, forward_only = TUNER_LIBRARIES[timing["library"]], timing.get("forward_only", False)
            programs = AttentionPrograms(attention, chip, library, forward_only=forward_only)
            job = Job(programs, sizes_from_dict(timing["block_sizes"]))
            yield Measurement(chip, f"{timing['library']} on {chip}", job, float(timing["ms"]))


def table(measurements: Sequence[Measurement], method: str) -> str:
    """A row for each library and chip."""
    pairs = collections.defaultdict(list)
    for chip in dict.fromkeys(each.chip for each in measurements):
        on_chip = [each for each in measurements if each.chip == chip]
        with open_runner(chip, None, TRIAL_TIMEOUT_S, method) as runner:
            for each, pending in [(each, runner.submit(each.job)) for each in on_chip]:
                if failure := pending.result().failure:
                    raise TunerError(f"{each.label} could not be estimated: {failure}")
                pairs[each.label].append((pending.result().ms, each.ms))
    return reporting.markdown([_HEADING, *(_row(f"{label}, {method}", x) for label, x in pairs.items())])


def _row(label: str, pairs: Sequence[tuple[float, float]]) -> Sequence[str]:
    estimated, measured = np.transpose(pairs)
    errors = np.abs(estimated / measured - 1)
    ranks = f"{agreement(estimated, measured)['rank_correlation']:.2f}" if len(pairs) > 2 else ""
    return label, str(len(pairs)), ranks, f"{np.median(errors):.1%}", f"{errors.max():.1%}"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--method", choices=("estimated", "modelled"), default="estimated")
    options = parser.parse_args(argv)
    try:
        print(table([each for path in options.files for each in read(path)], options.method))
    except (TunerError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
