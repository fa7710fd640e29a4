"""What a search found."""

from __future__ import annotations

import collections
import dataclasses
import math
import os
from collections.abc import Callable, Iterable
from typing import Any, cast

from splash_attn.core.block_sizes import FORMAT_VERSION, BlockSizes
from splash_attn.inspect.signature import Signature
from splash_attn.support.text import table
from tuner.api import result_file
from tuner.libraries.fields import form
from tuner.libraries.tokamax_sizes import TokamaxSizes
from tuner.search.studies import Trial
from tuner.support.units import format_bytes, with_error
from tuner.workload.description import Workload


@dataclasses.dataclass(frozen=True)
class Result:
    """Times and memory are for one chip's forward and backward step, or its forward pass alone.

    Attributes:
      block_sizes: For tokamax, with the other fields of its `SplashConfig` that were tuned.
      likely_error: Unless measured, the share by which nine in ten times miss the chip's at most.
      unchecked: How the call differs from all those on which that error was found.
      hbm_bytes: Arguments, outputs and temporaries: the compiler's figure, unless modelled.
      vmem_bytes: When modelled, a bound on what the largest kernel needs.
      method: `"measured"`, `"estimated"` or `"modelled"`.
      estimator: `"replay"` or `"cost model"` when estimated.
      compiler_flags: What `LIBTPU_INIT_ARGS` must hold. This library's kernels need none.
      workload: None for a call that was found in a program.
      signature: The calls that `splash_attn.use_tuned` gives these sizes to.
      default: The step with the default sizes.
      given: The step with the sizes that the program passes, if it does.
      model: Every kind of layer, or of a ring's step, if there are several. The rest is for the first.
      trials: All of them, with the reason for each failure.
    """

    block_sizes: BlockSizes
    ms: float
    hbm_bytes: int
    method: str
    estimator: str | None
    compiler_flags: tuple[str, ...]
    chip: str
    workload: Workload | None
    kernel: str
    producer: str
    forward_only: bool
    hbm_budget: int | None
    versions: dict[str, str]
    default: Trial = dataclasses.field(repr=False)
    trials: tuple[Trial, ...] = dataclasses.field(repr=False)
    signature: Signature = dataclasses.field(repr=False)
    vmem_bytes: int | None = None
    likely_error: float | None = None
    unchecked: tuple[str, ...] = ()
    given: Trial | None = dataclasses.field(default=None, repr=False)
    model: ProgramResult | None = dataclasses.field(default=None, repr=False)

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
        return "forward" if self.forward_only and self.kernel != "tokamax" else form(step.sizes)

    def maxtext_step(self) -> Trial | None:
        """Of tokamax's steps that MaxText can ask for and that fit the budget: the winner, or the fastest."""
        steps = [
            trial
            for trial in self.steps
            if isinstance(trial.sizes, TokamaxSizes)
            and trial.sizes.maxtext_settings()
            and trial.fits(self.hbm_budget or math.inf)
        ]
        return min(steps, key=lambda trial: (trial.sizes != self.block_sizes, trial.outcome.ms), default=None)

    def maxtext_settings(self) -> dict[str, Any] | None:
        """Those of `maxtext_step`."""
        step, workload = self.maxtext_step(), self.workload
        is_local = bool(workload and workload.window and workload.mask != "centred")
        return step and cast(TokamaxSizes, step.sizes).maxtext_settings(is_local)

    def with_error(self, ms: float) -> str:
        return with_error(ms, self.likely_error)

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
            "likely_error",
        )
        sizes, own = self.block_sizes.to_dict(), {}
        if isinstance(self.block_sizes, TokamaxSizes):
            own = {"splash_config": self.block_sizes.keywords(), "maxtext": self.maxtext_settings()}
            sizes = {name: x for name, x in sizes.items() if name in BlockSizes.__dataclass_fields__}
        return {
            "format_version": FORMAT_VERSION,
            "workload": self.workload and self.workload.to_dict(),
            **{name: getattr(self, name) for name in plain},
            "ms": self.ms,
            "hbm_bytes": self.hbm_bytes,
            "vmem_bytes": self.vmem_bytes,
            "unchecked": list(self.unchecked),
            "block_sizes": sizes,
            **own,
            "compiler_flags": list(self.compiler_flags),
            "default": _summary(self.default),
            "front": [_summary(trial) for trial in self.front],
            "trials": len(self.trials),
            "failures": [{"stage": trial.stage, **_summary(trial)} for trial in self.failures],
            "signature": self.signature.to_dict(),
            "queries_are_last": self.workload is not None and self.workload.queries_are_last,
            "given": self.given and _summary(self.given),
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes, atomically, the JSON that `BlockSizes.load` and `splash_attn.use_tuned` read.

        Earlier results in the file are kept. A file that holds anything else is refused.
        """
        every_layer = {} if self.model is None else self.model.to_dict()
        result_file.save(path, every_layer | self.to_dict())


@dataclasses.dataclass(frozen=True)
class TunedCall:
    """One distinct call of a program.

    Attributes:
      share: Of the time that the program spends in the tuned calls.
      assumptions: What stood in for the traced masks whose values were not given.
    """

    result: Result
    share: float
    forward_passes: int
    backward_passes: int
    assumptions: tuple[str, ...]

    @property
    def block_sizes(self) -> BlockSizes:
        return self.result.block_sizes

    def to_dict(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("share", "forward_passes", "backward_passes")}
        return own | {"assumptions": list(self.assumptions)} | self.result.to_dict()


@dataclasses.dataclass(frozen=True)
class ProgramResult:
    """It prints as a table.

    Attributes:
      calls: The largest share first.
      left_out: Each call that the chip's kernels do not run, with the reason.
    """

    calls: tuple[TunedCall, ...]
    left_out: tuple[str, ...] = ()

    @classmethod
    def ranked(cls, calls: Iterable[TunedCall], left_out: Iterable[str]) -> ProgramResult:
        return cls(tuple(sorted(calls, key=lambda call: -call.share)), tuple(left_out))

    @property
    def chip(self) -> str:
        return self.calls[0].result.chip

    @property
    def method(self) -> str:
        return self.calls[0].result.method

    def gain_over(self, baseline: Callable[[Result], Trial]) -> float | None:
        """The speed of all the calls together over that of some other step of each.

        None if one failed, or if a mask was assumed: a gain on that would not be the program's.
        """
        steps = [baseline(call.result).outcome for call in self.calls]
        if any(step.failure for step in steps) or any(call.assumptions for call in self.calls):
            return None
        return sum(
            call.share * step.ms / call.result.ms for call, step in zip(self.calls, steps, strict=True)
        )

    def to_dict(self) -> dict[str, Any]:
        only = self.calls[0].result.to_dict() if len(self.calls) == 1 else {}  # For `BlockSizes.load`.
        header = {"format_version": FORMAT_VERSION, "chip": self.chip, "method": self.method}
        return (
            header
            | only
            | {"calls": [call.to_dict() for call in self.calls], "left_out": list(self.left_out)}
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the JSON that `splash_attn.use_tuned` reads, as `Result.save` does."""
        result_file.save(path, self.to_dict())

    def __str__(self) -> str:
        rows: list[tuple[str, ...]] = [
            ("", "share", "passes", "call", "ms", "over defaults", "over given", "HBM", "trials")
        ]
        notes = []
        for number, call in enumerate(self.calls):
            result = call.result
            gains = (
                f"{step.outcome.ms / result.ms:.2f}"
                if step and not (step.outcome.failure or call.assumptions)
                else "-"
                for step in (result.default, result.given)
            )
            passes, memory = f"{call.forward_passes}+{call.backward_passes}", format_bytes(result.hbm_bytes)
            described = (str(number), f"{call.share:.0%}", passes, str(result.signature))
            rows.append((*described, result.with_error(result.ms), *gains, memory, str(len(result.trials))))
            notes += [
                f"{number}  {result.block_sizes}",
                *(f"{number}  Assumed: {x}." for x in call.assumptions),
            ]
        notes += unchecked_note(call.result for call in self.calls)
        notes += [f"Left out: {reason}" for reason in self.left_out]
        return "\n".join([*table(rows), "", *notes, "", self._headline()])

    def _headline(self) -> str:
        if any(call.assumptions for call in self.calls):
            return (
                f"{self.chip}, {self.method}: the gain is unknown, since a mask was assumed. Give values "
                "for the arrays that make it, or record the program as it runs."
            )
        gains = {"the defaults'": self.gain_over(lambda result: result.default)}
        if any(call.result.given for call in self.calls):
            gains["its own sizes'"] = self.gain_over(lambda result: result.given or result.default)
        speeds = " and ".join(f"{gain:.2f} times {whose} speed" for whose, gain in gains.items() if gain)
        what = "the attention that was tuned" if self.left_out else "the program's attention"
        return f"{self.chip}, {self.method}: {what} runs at {speeds or 'these times'}."


def unchecked_note(results: Iterable[Result]) -> list[str]:
    found = dict.fromkeys(difference for result in results for difference in result.unchecked)
    return [f"Outside what the model was checked on: {'; '.join(found)}."] if found else []


def _summary(trial: Trial) -> dict[str, Any]:
    outcome = trial.outcome
    figures = (
        {"reason": outcome.failure} if outcome.failure else {"ms": outcome.ms, "hbm_bytes": outcome.hbm_bytes}
    )
    return {**figures, "block_sizes": trial.sizes.to_dict()}
