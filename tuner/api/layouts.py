"""What each of the eight q, k and v layouts costs inside a program."""

from __future__ import annotations

import dataclasses
import itertools
import pickle
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tqdm

from splash_attn.core.block_sizes import FORMAT_VERSION, LAYOUT_FIELDS, BlockSizes, QKVLayout
from tuner.libraries import LIBRARIES, require_installed
from tuner.offline.model import evidence
from tuner.programs.builders import AttentionPrograms, FunctionPrograms, Programs
from tuner.programs.copies import Copy
from tuner.programs.jobs import Job, Outcome
from tuner.run.pool import dumps, finished
from tuner.run.runners import TRIAL_TIMEOUT_S, Runner, open_compiling_runner
from tuner.support import files
from tuner.support.chips import entry_for
from tuner.support.errors import TunerError
from tuner.support.units import choice
from tuner.workload.description import Workload
from tuner.workload.producers import PRODUCERS

FILE = files.json_kind("a result of relayout", lambda costs: {"q_layout", "copy_bytes"} <= costs[0].keys())

_PLAIN_SIZES = BlockSizes(512, 512, 512, 512, 512, 512, 512, 512, use_fused_bwd_kernel=True)


@dataclasses.dataclass(frozen=True)
class LayoutCost:
    """One combination of layouts.

    Attributes:
      ms: The whole program: the kernels, the copies and everything around them.
      kernel_ms: The attention kernels' share.
      estimator: `"replay"` or `"cost model"` when `method` is `"estimated"`.
      likely_error: Of estimated times, as a share.
    """

    block_sizes: BlockSizes
    ms: float
    kernel_ms: float
    temp_hbm_bytes: int
    copies: tuple[Copy, ...]
    method: str
    estimator: str | None
    likely_error: float | None = None

    @property
    def copy_bytes(self) -> int:
        """Of the copies that are operations of their own."""
        return sum(copy.bytes for copy in self.copies if not copy.fused)

    @property
    def copy_ms(self) -> float:
        return sum({copy.instruction: copy.ms for copy in self.copies if not copy.fused}.values())

    @property
    def fused_transpose_bytes(self) -> int:
        return sum(copy.bytes for copy in self.copies if copy.fused)

    def to_dict(self) -> dict[str, Any]:
        sizes = self.block_sizes.to_dict()
        figures = ("copy_bytes", "copy_ms", "fused_transpose_bytes", "kernel_ms", "ms", "temp_hbm_bytes")
        return {
            "format_version": FORMAT_VERSION,
            **{name: sizes[name] for name in LAYOUT_FIELDS},
            **{name: getattr(self, name) for name in (*figures, "method", "estimator", "likely_error")},
            "copies": [dataclasses.asdict(copy) for copy in self.copies],
            "block_sizes": sizes,
        }


def relayout(
    program: Workload | Callable[..., Any],
    *args: Any,
    chip: str | None = None,
    block_sizes: BlockSizes | None = None,
    forward_only: bool = False,
    kernel: str = "splash_attn",
    producer: str = "none",
    jobs: int | str | None = None,
    trial_timeout: float | str = TRIAL_TIMEOUT_S,
    progress: bool = False,
) -> list[LayoutCost]:
    """Compiles the forward and backward passes under each combination of layouts. The fastest comes first.

    Args:
      program: A `Workload`, which `producer` surrounds, or any `function(block_sizes, *args)`. A lambda, or
        a function that a script or notebook defines, needs cloudpickle to reach the worker processes.
      *args: The function's arrays, in pytrees. Floats may be `jax.ShapeDtypeStruct`s, and are all
        differentiated. Integers that steer a kernel, such as segment ids, need their values.
      block_sizes: The sizes whose layouts are varied. None is the defaults for a workload, and 512
        throughout for a function.

    The other arguments are `tune`'s.
    """
    kernel, producer = choice("kernel", kernel, LIBRARIES), choice("producer", producer, PRODUCERS)
    with open_compiling_runner("finding copies with relayout", chip, jobs, trial_timeout) as runner:
        if isinstance(program, Workload):
            require_installed(kernel)
            attention = AttentionPrograms(
                program.per_chip(kernel), runner.chip, kernel, producer, forward_only
            )
            return compare(runner, attention, block_sizes or attention.library.defaults(), progress)
        if (kernel, producer) != (LIBRARIES[0], PRODUCERS[0]):
            raise TunerError("kernel and producer apply to a Workload; a function brings its own.")
        function = FunctionPrograms(_sendable(program), jax.tree.map(_described, args), forward_only)
        blank = [x for x in jax.tree.leaves(function.args) if isinstance(x, jax.ShapeDtypeStruct)]
        if runner.method == "measured" and not all(jnp.issubdtype(x.dtype, jnp.floating) for x in blank):
            raise TunerError("args need values for their integers and booleans, which may shape a mask.")
        return compare(runner, function, block_sizes or _PLAIN_SIZES, progress)


def compare(
    runner: Runner, programs: Programs, sizes: BlockSizes, progress: bool = False
) -> list[LayoutCost]:
    combinations: list[dict[str, Any]] = [
        dict(zip(LAYOUT_FIELDS, layouts, strict=True)) for layouts in itertools.product(QKVLayout, repeat=3)
    ]
    variants = [dataclasses.replace(sizes, **layouts) for layouts in combinations]

    def run_all(use_cost_model: bool) -> list[Outcome]:
        futures = [
            runner.submit(Job(programs, each, None, use_cost_model, find_copies=True)) for each in variants
        ]
        return [
            finished(future).result()
            for future in tqdm.tqdm(futures, runner.chip, unit="layout", disable=not progress)
        ]

    outcomes, estimator = run_all(False), "replay" if runner.method == "estimated" else None
    if unread := next((outcome for outcome in outcomes if outcome.replay_failed), None):
        warnings.warn(
            f"{unread.failure}. A plain cost model gives the times instead; they are rough.", stacklevel=3
        )
        outcomes, estimator = run_all(True), "cost model"
    if all(outcome.failure for outcome in outcomes):
        raise TunerError(f"every layout failed. The first: {outcomes[0].failure}")
    if not entry_for(runner.chip).has_layouts:
        warnings.warn("the GPU kernels ignore layouts, so these times differ only by noise.", stacklevel=3)
    if not any(outcome.kernel_ms for outcome in outcomes):
        warnings.warn("no attention kernel was found, so kernel_ms is 0 and not a measurement.", stacklevel=3)
    library = programs.library_name if isinstance(programs, AttentionPrograms) else LIBRARIES[0]
    costs, error = [], evidence.wider_error(library, runner.chip) if estimator else None
    for variant, outcome in zip(variants, outcomes, strict=True):
        if outcome.failure:
            warnings.warn(f"{variant} is left out: {outcome.failure}", stacklevel=3)
            continue
        copies = tuple(Copy(**copy) for copy in outcome.copies)
        figures = (outcome.ms, outcome.kernel_ms, outcome.temp_hbm_bytes)
        costs.append(LayoutCost(variant, *figures, copies, runner.method, estimator, error))
    return sorted(costs, key=lambda cost: cost.ms)


def _sendable(function: Any) -> Callable[..., Any]:
    if not callable(function):
        raise TunerError(f"program must be a Workload or a function, not {type(function).__name__}.")
    try:
        sent = dumps(function)
    except (pickle.PicklingError, AttributeError, TypeError):
        sent = None
    if sent is None or (b"__main__" in sent and b"cloudpickle" not in sent):
        raise TunerError(
            "the function cannot be sent to a worker process; define it at the top of a module that can be "
            "imported, or pip install cloudpickle."
        )
    return function


def _described(leaf: Any) -> Any:
    """A float's values never matter, and may be too large to send."""
    array = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
    if isinstance(array, jax.ShapeDtypeStruct) or jnp.issubdtype(array.dtype, jnp.floating):
        return jax.ShapeDtypeStruct(array.shape, jax.dtypes.canonicalize_dtype(array.dtype))
    return np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype))
