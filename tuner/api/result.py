"""What a search found."""

from __future__ import annotations

import collections
import dataclasses
import math
import os
from typing import Any

from splash_attn.core.block_sizes import FORMAT_VERSION, BlockSizes
from tuner.search.studies import Trial
from tuner.support import files
from tuner.workload.description import Workload


@dataclasses.dataclass(frozen=True)
class Result:
    """Times and memory are for one chip's forward and backward step, or its forward pass alone.

    Attributes:
      hbm_bytes: Arguments, outputs and temporaries: the compiler's figure, unless modelled.
      vmem_bytes: When modelled, a bound on what the largest kernel needs.
      method: `"measured"`, `"estimated"` or `"modelled"`.
      estimator: `"replay"` or `"cost model"` when estimated.
      compiler_flags: What `LIBTPU_INIT_ARGS` must hold. Only JAX's kernel ever needs any.
      default: The step with the default sizes.
      trials: All of them, with the reason for each failure.
    """

    block_sizes: BlockSizes
    ms: float
    hbm_bytes: int
    method: str
    estimator: str | None
    compiler_flags: tuple[str, ...]
    chip: str
    workload: Workload
    kernel: str
    producer: str
    forward_only: bool
    hbm_budget: int | None
    versions: dict[str, str]
    default: Trial = dataclasses.field(repr=False)
    trials: tuple[Trial, ...] = dataclasses.field(repr=False)
    vmem_bytes: int | None = None

    @property
    def front(self) -> list[Trial]:
        """The steps that no other of their form beats in both time and memory, the fastest first."""
        least: dict[str, float] = collections.defaultdict(lambda: math.inf)
        front = []
        for trial in sorted(self.steps, key=lambda trial: (trial.outcome.ms, trial.outcome.hbm_bytes)):
            if trial.outcome.hbm_bytes < 0.998 * least[self.form(trial)] or trial.sizes == self.block_sizes:
                least[self.form(trial)] = trial.outcome.hbm_bytes
                front.append(trial)
        return front

    @property
    def steps(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.stage == "step" and trial.outcome.failure is None]

    @property
    def failures(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.outcome.failure is not None]

    def form(self, step: Trial) -> str:
        return "none" if self.forward_only else "fused" if step.sizes.use_fused_bwd_kernel else "split"

    def to_dict(self) -> dict[str, Any]:
        plain = (
            "chip",
            "kernel",
            "producer",
            "forward_only",
            "hbm_budget",
            "versions",
            "method",
            "estimator",
        )
        return {
            "format_version": FORMAT_VERSION,
            "workload": self.workload.to_dict(),
            **{name: getattr(self, name) for name in plain},
            "ms": self.ms,
            "hbm_bytes": self.hbm_bytes,
            "vmem_bytes": self.vmem_bytes,
            "block_sizes": self.block_sizes.to_dict(),
            "compiler_flags": list(self.compiler_flags),
            "default": _summary(self.default),
            "front": [_summary(trial) for trial in self.front],
            "trials": len(self.trials),
            "failures": [{"stage": trial.stage, **_summary(trial)} for trial in self.failures],
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes, atomically, the JSON that `BlockSizes.load` reads."""
        files.write_json(path, self.to_dict())


def _summary(trial: Trial) -> dict[str, Any]:
    outcome = trial.outcome
    figures = (
        {"reason": outcome.failure} if outcome.failure else {"ms": outcome.ms, "hbm_bytes": outcome.hbm_bytes}
    )
    return {**figures, "block_sizes": trial.sizes.to_dict()}
