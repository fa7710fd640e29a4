"""A check's findings as Markdown, short enough to paste into a bug report."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence

from tuner.check.baselines import OURS
from tuner.check.results import Findings, Result, Status, Timing
from tuner.support import files
from tuner.support.units import with_error

_TITLE = "## splash-tune check:"
FILE = files.Kind("a check's report", lambda content: content.startswith(_TITLE.encode()))


def markdown(findings: Findings) -> str:
    sections = [f"{_TITLE} {findings.verdict}", _summary(findings)]
    sections += _exceptions(findings.results)
    sections += _timings(findings.timings)
    return "\n\n".join(sections) + "\n"


def _summary(findings: Findings) -> str:
    counts = collections.Counter(result.status for result in findings.results)
    device = f"{findings.devices} x {findings.device_kind} ({findings.chip})"
    lines = [
        f"Device: {f'the CPU, interpreting the {findings.chip} kernels' if findings.interpreted else device}",
        f"Versions: {', '.join(f'{name} {version}' for name, version in findings.versions.items())}",
        f"Cases: {findings.selection}, each run {findings.repeats} times, in {findings.seconds:.0f} s",
        f"Results: {', '.join(f'{counts[status]} {status}' for status in Status if counts[status])}",
    ]
    if passed := [result for result in findings.results if result.status == Status.PASSED]:
        worst = max(passed, key=lambda result: result.error_share or 0)
        where = f"{worst.least_accurate} of {worst.case} ({worst.form})"
        lines.append(
            f"Largest error among those that passed: {worst.error_share:.0%} of the allowed, in {where}"
        )
    if counts[Status.NOT_RUN] or findings.was_interrupted:
        lines.append("Interrupted" if findings.was_interrupted else "Out of time: raise `--timeout`")
    return "\n".join(f"- {line}" for line in lines)


def _exceptions(results: Sequence[Result]) -> Iterator[str]:
    """Those that did not pass, the failures first, with one row for all that share a reason."""
    forms_run = collections.Counter(result.case for result in results)
    groups: dict[tuple[Status, str], dict[str, list[str]]] = {}
    for result in sorted(results, key=lambda result: list(Status).index(result.status)):
        if result.status != Status.PASSED:
            cases = groups.setdefault((result.status, result.reason), {})
            cases.setdefault(result.case, []).append(result.form)

    def name(case: str, forms: list[str]) -> str:
        return case if len(forms) == forms_run[case] else f"{case} ({'; '.join(forms)})"

    rows = [
        (status, ", ".join(itertools.starmap(name, cases.items())), _literal(reason))
        for (status, reason), cases in groups.items()
    ]
    if rows:
        yield _table(("Result", "Cases", "Reason"), rows)


def _timings(timings: Sequence[Timing]) -> Iterator[str]:
    ours = {timing.name: timing.ms for timing in timings if timing.library == OURS}
    has_estimates = any(timing.modelled_ms for timing in timings)

    def row(timing: Timing) -> Sequence[str]:
        ours_ms = ours[timing.name]
        speed_up = f"{timing.ms / ours_ms:.2f}x" if timing.ms and ours_ms and timing.library != OURS else ""
        measured = f"{timing.ms:.3f}" if timing.ms else _literal(timing.failure or "")
        estimate = with_error(timing.modelled_ms, timing.likely_error) if timing.modelled_ms else ""
        return timing.name, timing.library, measured, speed_up, *[estimate] * has_estimates

    if timings:
        heading = "Forward and backward", "Library", "Measured, ms", "Our speed-up"
        yield _table((*heading, *["Estimate, ms"] * has_estimates), map(row, timings))


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows))


def _literal(message: str) -> str:
    """A compiler's message may hold anything, and must stay text in one cell."""
    text = " ".join(message.split()).replace("`", "'").replace("|", "\\|")
    return f"`{text}`" if text else ""
