"""Results as text for a terminal."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence

from splash_attn.core.block_sizes import LAYOUT_FIELDS
from splash_attn.support.text import one_line, table
from tuner.api.layouts import LayoutCost
from tuner.api.result import ProgramResult, Result, unchecked_note
from tuner.libraries.fields import form
from tuner.offline.model import timing
from tuner.search.studies import Trial
from tuner.support.units import format_bytes
from tuner.workload.description import Workload

STEP_COLUMNS = ("form", "ms", "HBM", "")

_USE = "To use the sizes, run with SPLASH_ATTN_TUNED set to the file that --out writes."
_UNSEEN = (
    "Not seen: transposes that a matmul or a kernel does as it loads, copies under 64 KiB or inside loops, "
    "and moves between HBM and VMEM. The first kind still counts in the total."
)


def describe(workload: Workload) -> str:
    values = workload.to_dict()
    implied = {"kv_seq": values["seq"], "head_dim_v": values["head_dim"], "dtype": "bfloat16"}
    implied |= dict.fromkeys(("batch_shards", "head_shards", "seq_shards"), 1)
    if workload.seq_shards == 1:
        implied["seq_strategy"] = workload.seq_strategy
    shown = {name: value for name, value in values.items() if value not in (None, implied.get(name))}
    return ", ".join(f"{name} {value}" for name, value in shown.items())


def headline(result: Result, assumptions: Sequence[str] = ()) -> str:
    passes = "forward" if result.forward_only else "forward and backward"
    how = f"estimated by the {result.estimator}" if result.estimator else result.method
    around = "" if result.producer == "none" else f" with {result.producer}"
    memory, error = format_bytes(result.hbm_bytes), result.likely_error and f" ± {result.likely_error:.0%}"
    line = f"{result.chip}, {passes}{around}: {result.ms:.4g} ms{error or ''} ({how}) and {memory} of HBM"
    if assumptions:
        return f"{line}, if {' and '.join(assumptions)}."
    if result.default.outcome.failure:
        return f"{line}; the defaults failed."
    return f"{line}; {result.default.outcome.ms / result.ms:.2f} times the defaults' speed."


def caveats(result: Result) -> list[str]:
    if result.method != "modelled":
        return []
    error = timing.fits()[result.kernel].error
    return [
        f"Nothing was compiled. The model gives at most {format_bytes(result.vmem_bytes or 0)} of VMEM, and "
        f"keeps the defaults unless it expects a gain above {error:.0%}."
    ]


def step_rows(result: Result) -> list[tuple[str, ...]]:
    """The front of time against memory, and the defaults. Each row above the winner says why it lost."""
    for_maxtext = result.maxtext_step()
    shown = [trial for trial in result.steps if trial in (*result.front, result.default, for_maxtext)]
    shown.sort(key=lambda trial: (trial.outcome.ms, trial.sizes != result.block_sizes))

    def remarks(trial: Trial) -> str:
        over = result.hbm_budget is not None and not trial.fits(result.hbm_budget)
        marks = {
            "best" if trial == shown[0] else "chosen": trial.sizes == result.block_sizes,
            "defaults": trial == result.default,
            "for MaxText": trial == for_maxtext,
            "over budget": over,
            "not surely faster": trial.outcome.ms < result.ms and not over,
        }
        return ", ".join(name for name, applies in marks.items() if applies)

    return [
        (result.form(x), result.with_error(x.outcome.ms), format_bytes(x.outcome.hbm_bytes), remarks(x))
        for x in shown
    ]


def settings(result: Result) -> list[str]:
    """What to paste."""
    sizes, flags = result.block_sizes, _flags(result.compiler_flags)
    if result.kernel == "splash_attn":
        return [repr(sizes)]
    if result.kernel == "jax":
        # JAX refuses dq sizes beside a fused backward, while MaxText wants a number for each.
        own = (
            dataclasses.replace(sizes, block_q_dq=None, block_kv_dq=None)
            if sizes.use_fused_bwd_kernel
            else sizes
        )
        line = " ".join(f"sa_{name}={value}" for name, value in sizes.to_dict().items())
        return [repr(own), "", "For MaxText:", line, "", *flags]
    if (step := result.maxtext_step()) is None:
        return [repr(sizes), "", *flags, "", "Nothing that MaxText can ask for fits the budget."]
    line = " ".join(f"{name}={value}" for name, value in (result.maxtext_settings() or {}).items())
    if step.sizes == sizes:
        return [repr(sizes), "", "For MaxText:", line, "", *flags]
    loss = step.outcome.ms / result.ms
    heading = f"For MaxText, which has no setting for {form(sizes)} ({loss:.2f} times as long):"
    return [repr(sizes), *flags, "", heading, line, *_flags(step.outcome.compiler_flags)]


def _flags(flags: Sequence[str]) -> list[str]:
    if not flags:
        return ["They need no compiler flag."]
    return ["These sizes need:", f'export LIBTPU_INIT_ARGS="$LIBTPU_INIT_ARGS {" ".join(flags)}"']


def subject(result: Result) -> str:
    return str(result.signature) if result.workload is None else describe(result.workload)


def of_search(result: Result | ProgramResult) -> str:
    if isinstance(result, ProgramResult):
        return "\n".join(
            [str(result), *caveats(max(_results(result), key=lambda x: x.vmem_bytes or 0)), _USE]
        )
    if result.model is None:
        return _of_one_call(result)
    each_kind = [_of_one_call(each) for each in _results(result.model)]
    advice = [_USE] if result.kernel == "splash_attn" else []
    return "\n\n".join([*each_kind, f"The whole model:\n{result.model}", *advice])


def _results(program: ProgramResult) -> list[Result]:
    return [call.result for call in program.calls]


def _of_one_call(result: Result) -> str:
    reasons = collections.Counter(one_line(trial.outcome.failure, 100) for trial in result.failures)
    failures = [f"  {count} x {reason}" for reason, count in reasons.most_common(5)]
    tally = f"{len(result.trials)} trials, of which {len(result.failures)} failed{':' if failures else '.'}"
    front = table([STEP_COLUMNS, *step_rows(result)])
    verdict = [tally, *failures, headline(result), *unchecked_note([result]), *caveats(result)]
    return "\n\n".join(map("\n".join, ([subject(result)], front, verdict, settings(result))))


def of_layouts(costs: Sequence[LayoutCost]) -> str:
    """`costs` holds the fastest first."""
    lines = []
    rows: list[Sequence[str]] = [
        ("q", "k", "v", "copies", "copied", "copy ms", "fused", "kernel ms", "total ms", "temporary HBM")
    ]
    for cost in costs:
        layouts = [getattr(cost.block_sizes, name).name for name in LAYOUT_FIELDS]
        count = sum(not copy.fused for copy in cost.copies)
        copied = (str(count), format_bytes(cost.copy_bytes), f"{cost.copy_ms:.3f}")
        times = (f"{cost.kernel_ms:.3f}", f"{cost.ms:.3f}")
        fused, temporary = format_bytes(cost.fused_transpose_bytes), format_bytes(cost.temp_hbm_bytes)
        rows.append((*layouts, *copied, fused, *times, temporary))
        details = [
            (
                *(copy.tensor, f"{copy.from_layout} -> {copy.to_layout}", format_bytes(copy.bytes)),
                f"fused into an operation of {copy.ms:.3f} ms" if copy.fused else f"{copy.ms:.3f} ms",
            )
            for copy in cost.copies
        ]
        if details:
            lines += ["q {}, k {}, v {}".format(*layouts), *(f"  {line}" for line in table(details)), ""]
    how = f"estimated by the {costs[0].estimator}" if costs[0].estimator else "measured"
    how += f", and likely within {costs[0].likely_error:.0%}" if costs[0].likely_error else ""
    return "\n".join(
        [*lines, *table(rows), "", f"Times are {how}. {_UNSEEN}", "", "Best:", repr(costs[0].block_sizes)]
    )
