"""`splash-tune check`. It needs no Optuna, so it stands apart from the commands that search."""

from __future__ import annotations

import argparse
import itertools
import sys

from splash_attn.support import json_files
from tuner.check import cases, report, results, runner
from tuner.check.baselines import WORKLOADS
from tuner.support import files
from tuner.support.chips import chip_name
from tuner.support.errors import TunerError
from tuner.support.units import parse_count, parse_seconds, split_words

_EXIT_STATUSES = {"passed": 0, "failed": 1, "incomplete": 3}
_INTERRUPTED = 130
_MOST_JOBS, _MOST_REPEATS = 64, 100
"""Each worker has its share of the device's memory, and holds every repeat's results in it."""
_LONGEST_CASE_S = 24 * 3600


def run(options: argparse.Namespace) -> int:
    """Returns the exit status."""
    flag = vars(options).get
    if flag("list"):
        print(*(case.name for case in cases.select(flag("quick", False))), sep="\n")
        return 0
    settings = _settings(options)
    json_path, report_path = flag("out", "splash-check.json"), flag("report", "splash-check.md")
    results.FILE.check("--out", json_path)
    report.FILE.check("--report", report_path)
    files.refuse_same({"out": json_path, "report": report_path})

    findings = runner.check(settings)
    text = report.markdown(findings)
    try:
        results.FILE.write(json_path, json_files.dumps(findings.to_dict()))
        report.FILE.write(report_path, text)
    finally:
        print(text, end="")
    if settings.progress:
        print(f"\nWritten to {report_path} and {json_path}.", file=sys.stderr)
    return _INTERRUPTED if findings.was_interrupted else _EXIT_STATUSES[findings.verdict]


def _settings(options: argparse.Namespace) -> runner.Settings:
    flag = vars(options).get
    quick, interpret = flag("quick", False), flag("interpret", False)
    if "chip" in options and not interpret:
        raise TunerError("the check runs on the attached device; leave --chip out, or add --interpret.")
    names = [name.lower().replace("_", "-") for name in split_words(flag("cases", []))]
    if "cases" in options and not names:
        raise TunerError("--cases names no case; --list shows them all.")
    timed = 0 if interpret or names else 1 if quick else len(WORKLOADS)
    return runner.Settings(
        cases.select(quick, names),
        dict(itertools.islice(WORKLOADS.items(), timed)),
        selection="chosen" if names else "quick" if quick else "full",
        interpreted_chip=chip_name(flag("chip", "v6e")) if interpret else None,
        repeats=parse_count("--repeats", flag("repeats", 2 if interpret else 20), most=_MOST_REPEATS),
        jobs=parse_count("--jobs", options.jobs, most=_MOST_JOBS) if "jobs" in options else None,
        timeout_s=parse_seconds("--timeout", flag("timeout", runner.Settings.timeout_s)),
        case_timeout_s=min(
            parse_seconds("--case-timeout", flag("case_timeout", runner.Settings.case_timeout_s)),
            _LONGEST_CASE_S,
        ),
        progress=not flag("quiet", False),
    )
