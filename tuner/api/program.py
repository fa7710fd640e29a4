"""Tunes every attention call of a program: traced here, or recorded where it ran."""

from __future__ import annotations

import dataclasses
import inspect
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from splash_attn.core.block_sizes import BlockSizes
from splash_attn.core.chips import platform_of
from splash_attn.core.options import Operands
from splash_attn.inspect import call as call_files
from splash_attn.inspect import census
from splash_attn.inspect.call import Call
from splash_attn.inspect.signature import Signature
from splash_attn.support.text import one_line
from tuner.api.result import ProgramResult
from tuner.api.tasks import Task, limits_of, run_tasks
from tuner.programs.builders import AttentionPrograms
from tuner.run.runners import TRIAL_TIMEOUT_S, open_runner
from tuner.support.chips import chip_name, entry_for
from tuner.support.errors import TunerError
from tuner.workload.recorded import attention_of, with_full_cache


def tune_program(
    function: Callable[..., Any], /, *args: Any, chip: str | None = None, **options: Any
) -> ProgramResult:
    """Tunes each distinct attention call in `function(*args)` once, as one chip runs it.

        tuner.tune_program(train_step, state, batch, chip="v6e", hbm_budget="2GiB").save("tuned.json")
        with splash_attn.use_tuned("tuned.json"):
            state = train_step(state, batch)

    Args:
      function: Anything that `jax.jit` can trace. It is not run. A call's backward pass is tuned if the
        function has one.
      *args: Arrays or `jax.ShapeDtypeStruct`s, in pytrees. Give values for those that make a mask, such as
        segment ids; otherwise the result says what was assumed, and states no gain.
      chip: As for `tune`.
      **options: Those of `tune_calls`.
    """
    if not callable(function):
        raise TunerError(
            f"function must be callable, not a {type(function).__name__}; for a Workload, use tune."
        )
    if unknown := sorted(options.keys() - inspect.signature(tune_calls).parameters.keys()):
        raise TunerError(
            f"tune_program takes no {unknown[0]}; if it is the function's, bind it with functools.partial."
        )
    platform = None if chip is None else platform_of(chip_name(chip))
    found = census.find_calls(function, args, {}, platform)
    return tune_calls([each.call for each in found], chip=chip, **options)


def tune_calls(
    calls: str | os.PathLike[str] | Sequence[Call],
    *,
    chip: str | None = None,
    method: str | None = None,
    hbm_budget: int | str | None = None,
    trials: int | str | None = None,
    timeout: float | str | None = None,
    trial_timeout: float | str = TRIAL_TIMEOUT_S,
    jobs: int | str | None = None,
    seed: int = 0,
    storage: str | os.PathLike[str] | None = None,
    progress: bool = False,
) -> ProgramResult:
    """Tunes the calls in a file that `SPLASH_ATTN_RECORD` wrote.

    The keywords are `tune`'s. `hbm_budget` holds for each call, while `trials` and `timeout` are for all.
    """
    # The code around a call decides what a layout costs, and it is not here. The defaults suit most.
    limits = limits_of(trials, hbm_budget, timeout, seed)._replace(layouts=False)
    listed = _load(calls) if isinstance(calls, str | os.PathLike) else calls
    if not listed:
        raise TunerError("the program makes no call to splash_attn, so there is nothing to tune.")
    with open_runner(chip, jobs, trial_timeout, method) as runner:
        alike: dict[Signature, list[Call]] = {}
        left_out = []
        for call in listed:
            if reason := _why_untunable(call, runner.chip):
                left_out.append(f"{one_line(call.signature)}: {one_line(reason, 300)}")
            else:
                alike.setdefault(call.signature, []).append(call)
        if not alike:
            raise TunerError(f"no call runs on the {runner.chip} kernels. The first is {left_out[0]}.")
        tasks = [_task(each, runner.chip) for each in alike.values()]
        return ProgramResult.ranked(run_tasks(runner, tasks, limits, storage, progress), left_out)


def _load(path: str | os.PathLike[str]) -> list[Call]:
    try:
        return call_files.load(path)
    except OSError as error:
        raise TunerError(
            f"{path} cannot be read ({error.strerror}); record it with SPLASH_ATTN_RECORD."
        ) from None
    except ValueError as error:
        raise TunerError(str(error)) from None


def _why_untunable(call: Call, chip: str) -> str | None:
    entry = entry_for(chip)
    if call.implementation not in (None, entry.name, platform_of(chip)):
        return f'it asks for implementation="{call.implementation}"'
    obstacle = entry.obstacle(Operands(call.inputs), chip)
    return obstacle and f"{entry.title} cannot run this call ({obstacle})"


def _task(alike: Sequence[Call], chip: str) -> Task:
    """One entry of a tuned file serves all these calls, whatever their masks hold and sizes they pass."""
    call, *others = sorted(alike, key=lambda call: -call.forward_passes)
    for other in others:
        call = call.joined(other)
    (commonest, weight), *rarer = call.split_by_mask()
    attention, assumptions = attention_of(commonest)
    mixture = ((attention, weight), *((attention_of(x)[0], share) for x, share in rarer)) if rarer else ()
    programs = AttentionPrograms(attention, chip, forward_only=not call.backward_passes, mixture=mixture)
    full = with_full_cache(call)
    asks_for_split = all(x.block_sizes and not x.block_sizes.use_fused_bwd_kernel for x in alike)
    return Task(
        programs,
        call.forward_passes,
        call.backward_passes,
        given=_as_run(programs, call.block_sizes),
        split_only=asks_for_split and not entry_for(chip).fused_backward_repeats,
        assumptions=tuple(assumptions),
        full_cache=dataclasses.replace(programs, attention=full, mixture=()) if full else None,
    )


def _as_run(programs: AttentionPrograms, sizes: BlockSizes | None) -> BlockSizes | None:
    with warnings.catch_warnings(action="ignore"):  # That a GPU replaces a TPU's sizes, the program has said.
        try:
            return sizes and programs.library.completed(sizes)
        except ValueError:
            return None
