"""Finds the fastest `BlockSizes` within an HBM budget, on an attached device or offline for a TPU."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tuner.support.errors import NothingFits, TunerError

if TYPE_CHECKING:
    from tuner.api.layouts import LayoutCost, relayout
    from tuner.api.program import tune_calls, tune_program
    from tuner.api.result import ProgramResult, Result
    from tuner.api.tuning import tune
    from tuner.workload.description import Workload

__all__ = [
    "LayoutCost",
    "NothingFits",
    "ProgramResult",
    "Result",
    "TunerError",
    "Workload",
    "relayout",
    "tune",
    "tune_calls",
    "tune_program",
]

_HOMES = {
    "LayoutCost": "api.layouts",
    "relayout": "api.layouts",
    "ProgramResult": "api.result",
    "tune_calls": "api.program",
    "tune_program": "api.program",
    "Result": "api.result",
    "tune": "api.tuning",
    "Workload": "workload.description",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, because every worker imports this package and none needs Optuna."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
