"""A search as one HTML page that needs nothing else: no scripts, and plots as inline SVG."""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from html import escape
from importlib import resources
from typing import NamedTuple, cast

from tuner.api.result import ProgramResult, Result, unchecked_note
from tuner.report import summary
from tuner.search.studies import Trial
from tuner.support import files
from tuner.support.chips import MIB
from tuner.support.units import format_bytes

FILE = files.Kind("a report of splash-tune's", lambda content: b"<title>splash-tune: " in content[:256])

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7")
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 445, 28, 250


class _Point(NamedTuple):
    x: float
    trial: Trial


def render(found: Result | ProgramResult) -> str:
    program = found if isinstance(found, ProgramResult) else found.model
    calls = [(x.result, x.assumptions) for x in program.calls] if program else [(cast(Result, found), ())]
    return _template("page.html").substitute(
        chip=escape(found.chip),
        ranking=f'<pre class="wide">{escape(str(program))}</pre>' if program else "",
        calls="\n".join(_section(*call) for call in calls),
        versions=escape(", ".join(f"{name} {version}" for name, version in calls[0][0].versions.items())),
    )


def _template(name: str) -> string.Template:
    return string.Template((resources.files("tuner.report") / name).read_text(encoding="utf-8"))


def _section(result: Result, assumptions: Sequence[str]) -> str:
    texts = {
        "workload": summary.subject(result),
        "headline": " ".join(
            [summary.headline(result, assumptions), *unchecked_note([result]), *summary.caveats(result)]
        ),
        "settings": "\n".join(summary.settings(result)),
    }
    return _template("call.html").substitute(
        {name: escape(text) for name, text in texts.items()},
        front_plot=_front_plot(result),
        front_table=_table(summary.STEP_COLUMNS, summary.step_rows(result)),
        search_plots="\n".join(_search_plots(result)),
        trial_table=_table(
            ("stage", "ms", "HBM", "sizes"), [_trial_row(result, trial) for trial in result.trials]
        ),
    )


def _front_plot(result: Result) -> str:
    series: dict[str, list[_Point]] = {}
    for trial in result.steps:
        series.setdefault(result.form(trial), []).append(_Point(trial.outcome.hbm_bytes / MIB, trial))
    return _plot(series, "HBM (MiB)", None if result.hbm_budget is None else result.hbm_budget / MIB)


def _search_plots(result: Result) -> list[str]:
    stages: dict[str, list[_Point]] = {}
    for trial in result.trials:
        if trial.stage != "step" and trial.outcome.failure is None:
            points = stages.setdefault(trial.stage, [])
            points.append(_Point(len(points) + 1, trial))
    return [_plot({stage: points}, "trial") for stage, points in stages.items()]


def _plot(series: dict[str, list[_Point]], x_label: str, budget: float | None = None) -> str:
    """Each series' points, and a staircase of the best time so far along x."""
    points = [point for each in series.values() for point in each]
    x_ticks = _ticks(max(budget or 0, *(point.x for point in points)))
    y_ticks = _ticks(max(point.trial.outcome.ms for point in points))

    def left(x: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * x / x_ticks[-1]:.1f}"

    def top(ms: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * ms / y_ticks[-1]:.1f}"

    parts = [_text((_LEFT + _RIGHT) / 2, _BOTTOM + 36, x_label), _text(_LEFT - 8, _TOP - 14, "ms", "end")]
    parts += [_text(left(x), _BOTTOM + 18, f"{x:g}") for x in x_ticks]
    for ms in y_ticks:
        parts += [
            f'<path d="M{_LEFT} {top(ms)}H{_RIGHT}" stroke="#dde1e6"/>',
            _text(_LEFT - 8, top(ms), f"{ms:g}", "end"),
        ]
    if budget is not None:
        parts.append(f'<path d="M{left(budget)} {_TOP}V{_BOTTOM}" stroke="#59636e" stroke-dasharray="4"/>')
        parts.append(_text(float(left(budget)) - 4, _BOTTOM - 10, "budget", "end"))
    for index, (name, each) in enumerate(series.items()):
        stairs, best = "", math.inf
        parts += [f'<g fill="{_COLOURS[index]}">', _text(_LEFT + 10 + 98 * index, _TOP - 14, name, "start")]
        for x, trial in sorted(each, key=lambda point: point.x):
            best = min(best, trial.outcome.ms)
            stairs += f"H{left(x)}V{top(best)}" if stairs else f"M{left(x)} {top(best)}"
            hint = f"<title>{trial.outcome.ms:.4g} ms: {escape(repr(trial.sizes))}</title>"
            parts.append(f'<circle cx="{left(x)}" cy="{top(trial.outcome.ms)}" r="4">{hint}</circle>')
        parts.append(f'</g><path d="{stairs}" fill="none" stroke="{_COLOURS[index]}"/>')
    label = escape(f"Time against {x_label}: {', '.join(series)}")
    return f'<svg viewBox="0 0 470 295" role="img" aria-label="{label}">{"".join(parts)}</svg>'


def _ticks(largest: float) -> list[float]:
    """Round numbers from 0 to just past `largest`."""
    power = 10 ** math.floor(math.log10(largest / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if largest / (power * factor) <= 6)
    return [step * index for index in range(math.ceil(largest / step) + 1)]


def _text(x: object, y: object, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" dominant-baseline="middle">{escape(text)}</text>'


def _trial_row(result: Result, trial: Trial) -> tuple[str, ...]:
    if trial.outcome.failure:
        return trial.stage, "failed", "", f"{trial.sizes}: {trial.outcome.failure}"
    return (
        trial.stage,
        result.with_error(trial.outcome.ms).replace(" ", "\xa0"),
        format_bytes(trial.outcome.hbm_bytes).replace(" ", "\xa0"),
        repr(trial.sizes),
    )


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>\n"

    return f"<table>\n{row('th', columns)}{''.join(row('td', cells) for cells in rows)}</table>"
