"""Makes the tables of defaults that `splash_attn.backends.defaults` reads."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any, cast

import optuna

from splash_attn.core.backend import TPU_CHIPS, Kernel
from splash_attn.core.block_sizes import FORMAT_VERSION, BlockSizes
from splash_attn.support import json_files
from tuner.api.tasks import conclude, side_by_side
from tuner.libraries.ours import Kernels
from tuner.offline.model import StepModel
from tuner.programs.builders import AttentionPrograms
from tuner.run.pool import finished
from tuner.run.runners import Runner, versions
from tuner.search.space import Space
from tuner.search.stages import Limits, Search
from tuner.support import files
from tuner.support.errors import TunerError
from tuner.workload.description import Workload

SHIPPED = Path(str(resources.files("splash_attn.backends.defaults")))
FILE = files.json_kind("a table of defaults", lambda table: {"chip", "entries"} <= table.keys())

_REMEDY = "move it away, or give another --out"
_DOCUMENTS = (412, 1873, 96, 3310, 745, 228, 1502, 611, 4097, 333, 1290, 57, 880, 950)

WORKLOADS = {
    "llama-causal": Workload(batch=2, seq=8192, q_heads=32, kv_heads=8, head_dim=128),
    "dit-full": Workload(batch=4, seq=4096, q_heads=16, head_dim=128, mask="full"),
    "gpt2-d64": Workload(batch=16, seq=2048, q_heads=16, head_dim=64),
    "mla-192": Workload(seq=8192, q_heads=32, head_dim=192, head_dim_v=128),
    "gemma3-window": Workload(seq=32768, q_heads=32, kv_heads=16, head_dim=128, window=1024),
    "gemma2-softcap": Workload(
        batch=2, seq=8192, q_heads=16, kv_heads=8, head_dim=256, window=4096, soft_cap=50.0
    ),
    "oss-window": Workload(batch=4, seq=8192, q_heads=64, kv_heads=8, head_dim=64, window=128),
    "packed-docs": Workload(batch=2, seq=16384, q_heads=32, kv_heads=8, head_dim=128, documents=_DOCUMENTS),
}
TPU_WORKLOADS = {
    "causal-d256": Workload(batch=4, seq=4096, q_heads=16, kv_heads=8, head_dim=256),
    "short-window": Workload(seq=32768, q_heads=32, kv_heads=8, head_dim=128, window=384),
}
"""Between the suite's entries, where the nearest of those loses most."""
GPU_WORKLOADS = {
    "short-full": Workload(batch=64, seq=256, q_heads=16, head_dim=64, mask="full"),
    "short-causal": Workload(batch=64, seq=512, q_heads=16, head_dim=128),
    "short-grouped": Workload(batch=32, seq=512, q_heads=32, kv_heads=4, head_dim=128),
    "ungrouped-window": Workload(batch=8, seq=4096, q_heads=16, head_dim=64, window=128),
}
"""Short rows of keys. On a GPU, the suite's entries are up to a fifth slower on them."""


def workloads_for(chip: str) -> dict[str, Workload]:
    return WORKLOADS | (TPU_WORKLOADS if chip in TPU_CHIPS else GPU_WORKLOADS)


class _EntrySearch(Search):
    """Tries only sizes that the back end would leave as they are, were they the entry."""

    def best(self, workload: Workload, tuned: BlockSizes | None) -> tuple[BlockSizes, float]:
        """The fastest sizes and their ms, starting from `tuned` or else from the rule of thumb."""
        self.defaults = self._as_defaults(tuned)
        if self.runner.chip in TPU_CHIPS:
            # With no budget to hold and no noise, a whole step would only compile its kernels again.
            self._open_studies([self.defaults], [0])
            self._search_kernels(dict.fromkeys(self.studies, 1.0), 0)
            times = [
                [x.outcome.ms for x in study.trials() if x.fits(math.inf)] for study in self.studies.values()
            ]
            if self.model:
                return self._surely_faster(self.model)
            if all(times):
                return self._best_parts(self.defaults, math.inf)[0], sum(map(min, times))
        result = conclude(self, workload)
        return result.block_sizes, result.ms

    def _surely_faster(self, model: StepModel) -> tuple[BlockSizes, float]:
        """Each kernel keeps its sizes unless the model's favourite gains more than its error."""
        sizes = self.defaults
        for study in self.studies.values():
            best = min(study.trials(), key=lambda trial: trial.outcome.ms, default=None)
            if best and model.is_surely_faster(best.outcome, model.outcome(sizes, study.space.kernel)):
                sizes = study.space.merged(best.sizes, sizes)
        return sizes, model.outcome(sizes).kernel_ms

    def trials_made(self) -> int:
        """Those that compiled. As many as were asked for, if nothing is left to try."""
        if self.model:
            return 0
        if all(study.progress().is_exhausted for study in self.studies.values()):
            return self.limits.trials
        return sum(study.progress().spent for study in self.studies.values())

    def _as_defaults(self, tuned: BlockSizes | None) -> BlockSizes:
        return cast(Kernels, self._library).defaults_from(tuned)

    def _space(self, kernel: Kernel, base: BlockSizes) -> Space:
        space = super()._space(kernel, base)
        return space.where(lambda values, sizes: values.items() <= vars(self._as_defaults(sizes)).items())

    def _study_name(self, stage: str, *more: object) -> str:
        return super()._study_name(stage, "table", *more)


def make_table(
    runner: Runner, names: Sequence[str], limits: Limits, storage: optuna.storages.BaseStorage, path: Path
) -> None:
    """Saves each entry as it is found.

    Layouts stay as the back end chooses them: to suit the code around attention, and not the kernels alone.
    So does the form of a TPU's backward pass, where fusing always saves two matmuls.
    """
    entries = entries_in(path)
    limits = limits._replace(layouts=False, both_forms=runner.chip not in TPU_CHIPS, front=False)

    def make(name: str) -> None:
        workload = workloads_for(runner.chip)[name]
        programs = AttentionPrograms(workload.per_chip(), runner.chip)
        search = _EntrySearch(runner, programs, storage, limits)
        search.on_progress = functools.partial(show_progress, search)
        # Never from another workload's entry: a table half made may have nothing near.
        sizes, ms = search.best(workload, entries[name][0] if name in entries else None)
        entry = _entry(search, sizes, ms)

        def with_entry(old: bytes) -> str:
            """Another command may have added entries meanwhile."""
            table = json_files.parse(old, path, FORMAT_VERSION, _REMEDY)["entries"] if old.strip() else {}
            ordered = dict(sorted((table | {name: entry}).items()))
            return json_files.dumps(
                {"format_version": FORMAT_VERSION, "chip": runner.chip, "entries": ordered}
            )

        FILE.update(path, with_entry)
        print(f"{runner.chip} {name}: {ms:.3f} ms ({runner.method})", flush=True)

    with side_by_side(runner, len(names) * limits.trials, mininterval=5) as (threads, show_progress):
        futures = {name: threads.submit(make, name) for name in names}
        errors = {name: finished(future).exception() for name, future in futures.items()}
    if failed := [f"{name}: {error}" for name, error in errors.items() if error]:
        raise TunerError("; ".join(failed))


def unfinished(path: Path, names: Sequence[str], trials: int) -> list[str]:
    """The workloads whose entries are missing, or were made from fewer trials."""
    entries = entries_in(path)
    return [name for name in names if name not in entries or entries[name][1] < trials]


def entries_in(path: Path) -> dict[str, tuple[BlockSizes, int]]:
    """Each workload's sizes, and the trials that they were found in."""
    if not path.exists() or not path.stat().st_size:
        return {}
    try:
        table = json_files.read(path, FORMAT_VERSION, _REMEDY)
        with json_files.naming_damage(path, _REMEDY):
            entries = table["entries"].items()
            return {name: (BlockSizes.from_dict(x["block_sizes"]), int(x["trials"])) for name, x in entries}
    except ValueError as error:
        raise TunerError(str(error)) from None


def _entry(search: _EntrySearch, sizes: BlockSizes, ms: float) -> dict[str, Any]:
    problem = search.programs.attention.problem
    values = ((field, getattr(problem, field.name)) for field in dataclasses.fields(problem))
    return {
        "problem": {field.name: value for field, value in values if value != field.default},
        "block_sizes": {name: value for name, value in sizes.to_dict().items() if value is not None},
        "ms": round(ms, 4),
        "method": search.runner.method,
        "trials": search.trials_made(),
        "versions": {name: version for name, version in versions().items() if name in ("jax", "libtpu")},
    }
