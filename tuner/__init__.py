"""Finds the fastest `BlockSizes` within an HBM budget, on an attached device or offline for a TPU."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tuner.errors import NothingFits, TunerError

if TYPE_CHECKING:
    from tuner.layouts import LayoutCost, relayout
    from tuner.result import Result
    from tuner.tuning import tune
    from tuner.workload import Workload

__all__ = ["LayoutCost", "NothingFits", "Result", "TunerError", "Workload", "relayout", "tune"]

_HOMES = {
    "LayoutCost": "layouts",
    "relayout": "layouts",
    "Result": "result",
    "tune": "tuning",
    "Workload": "workload",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, because every worker imports this package and none needs Optuna."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
