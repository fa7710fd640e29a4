"""What a worker is asked, and what it answers."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from splash_attn.core.backend import Kernel
from splash_attn.core.block_sizes import BlockSizes
from tuner.programs.builders import Program, Programs

_TRANSIENT_CAUSES = re.compile(
    "^hung|^crashed|^the device gave no|ms is impossible|^(Memory|OS|Timeout)Error|Errno|RESOURCE_EXHAUSTED"
    "|UNAVAILABLE|DEADLINE_EXCEEDED|[Oo]ut of memory|OUT_OF_MEMORY|Unable to initialize backend"
)


@dataclasses.dataclass(frozen=True)
class Job:
    programs: Programs
    sizes: BlockSizes
    kernel: Kernel | None = None
    """None for the whole step."""
    use_cost_model: bool = False
    find_copies: bool = False

    def build(self) -> Program:
        return self.programs.build(self.sizes, self.kernel)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """Holds only what JSON can, because a study stores it."""

    ms: float = 0.0
    hbm_bytes: int = 0
    temp_hbm_bytes: int = 0
    compiler_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    failure: str | None = None
    replay_failed: bool = False
    kernel_ms: float = 0.0
    """The Pallas kernels' share of `ms`. This and `copies` are filled if the job asks to find copies."""
    copies: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    vmem_bytes: int = 0
    """A bound for the largest kernel. Only the model gives it."""

    @classmethod
    def mixed(cls, parts: Sequence[tuple[Outcome, float]]) -> Outcome:
        """Of one step on several masks, each with its share: the mean time, and the most memory."""
        worst = max((outcome for outcome, _ in parts), key=lambda x: (x.failure is not None, x.hbm_bytes))
        if worst.failure is not None:
            return worst
        return dataclasses.replace(worst, ms=sum(outcome.ms * share for outcome, share in parts))

    @property
    def compiler_flags(self) -> tuple[str, ...]:
        return tuple(f"--{name}={value}" for name, value in self.compiler_options.items())

    @property
    def may_not_recur(self) -> bool:
        """Whether the failure came from the machine or its limits, and not from the sizes."""
        return bool(
            self.failure and _TRANSIENT_CAUSES.search(self.failure) and "vmem" not in self.failure.lower()
        )
