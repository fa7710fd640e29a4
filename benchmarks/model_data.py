"""Every TPU time and HBM figure in the repository, as rows that the model can be held against."""

from __future__ import annotations

import csv
import dataclasses
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import relayout, replay_accuracy, tuner_budget
from benchmarks.workloads import NEIGHBOURS, WORKLOADS
from splash_attn import BlockSizes, QKVLayout
from splash_attn.core.backend import Kernel
from splash_attn.core.block_sizes import LAYOUT_FIELDS
from tuner import Workload
from tuner.libraries.fields import step_kernels
from tuner.offline.model import StepModel, surroundings
from tuner.offline.model.call import Call
from tuner.programs.builders import AttentionPrograms

RESULTS = Path(__file__).parent / "results"
HELD_OUT_WORKLOADS = ("dit-full", "mla-192", "packed-docs", "window-512", "causal-3k", "causal-32k")
"""Held out whole, on every chip."""


@dataclasses.dataclass(frozen=True)
class Row:
    source: str
    programs: AttentionPrograms
    sizes: BlockSizes
    ms: float
    is_held_out: bool
    is_schedule: bool = False
    """Whether `ms` is the replay's alone, without what hardware adds."""
    kernels_only: bool = False
    hbm_bytes: int | None = None

    @property
    def model(self) -> StepModel:
        """Our kernels were replayed before they kept their output's remainder."""
        return StepModel(self.programs, keeps_remainder=False)

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return step_kernels(self.sizes.use_fused_bwd_kernel, self.programs.forward_only)


def rows() -> list[Row]:
    return [*_hardware(), *_sweep(), *_suite(), *_tables(), *_small_layers(), *_budget()]


@functools.cache
def _programs(workload: Workload, chip: str, library: str, forward_only: bool = False) -> AttentionPrograms:
    return AttentionPrograms(workload.per_chip(), chip, library, forward_only=forward_only)


def _read(name: str) -> Any:
    return json.loads((RESULTS / name).read_text())


def _hardware() -> Iterator[Row]:
    workload = Workload(batch=2, seq=2048, q_heads=32, head_dim=128)
    for number, row in enumerate(csv.DictReader(replay_accuracy.SWEEP.read_text().splitlines())):
        programs = _programs(workload, "v6e", "jax", row["pass"] == "fwd")
        # Neighbouring forward rows differ only in a layout, so rows are dealt in pairs.
        sizes, is_held_out = replay_accuracy.block_sizes(row), number // 2 % 2 == 1
        yield Row("JAX, measured on v6e", programs, sizes, float(row["ms"]), is_held_out)


def _sweep() -> Iterator[Row]:
    programs = _programs(
        Workload(batch=4, seq=4096, q_heads=32, kv_heads=8, head_dim=128), "v5e", "jax", True
    )
    (sweep,) = _read("tuner_search_offline.json")["sweeps"].values()
    for number, row in enumerate(sweep["forward"]):
        if row["ms"]:
            yield Row("JAX, v5e sweep", programs, BlockSizes(**row["values"]), row["ms"], number % 2 == 1)


def _suite() -> Iterator[Row]:
    for chip in ("v5e", "v6e", "7x"):
        for name, results in _read(f"tpu-{chip}.json")["workloads"].items():
            for label, library in (("splash-attn", "splash_attn"), ("JAX", "jax")):
                for trial in results.get(label, []):
                    for passes in ("both", "forward"):
                        if "ms" not in (found := trial.get(passes, {})):
                            continue
                        programs = _programs(_workload(name), chip, library, passes == "forward")
                        sizes = BlockSizes.from_dict(trial.get("block_sizes", trial["setting"]))
                        call = Call(programs.attention, chip, "none", programs.forward_only, False)
                        hbm_bytes = surroundings.argument_and_result_bytes(call) + found["temp_hbm_bytes"]
                        figures = (found["ms"], name in HELD_OUT_WORKLOADS)
                        yield Row(f"{label}, suite", programs, sizes, *figures, True, hbm_bytes=hbm_bytes)


def _workload(name: str) -> Workload:
    values = dataclasses.asdict((WORKLOADS | NEIGHBOURS)[name])
    wanted = (
        "batch",
        "seq",
        "q_heads",
        "kv_heads",
        "head_dim",
        "head_dim_v",
        "window",
        "soft_cap",
        "documents",
    )
    return Workload(mask="causal" if values["causal"] else "full", **{key: values[key] for key in wanted})


def _tables() -> Iterator[Row]:
    """Those of the chips that the suite's results leave out."""
    for row in csv.DictReader((RESULTS / "replay_megacore.csv").read_text().splitlines()):
        programs = _programs(_workload(row["workload"]), row["chip"], "splash_attn")
        values = {name: int(x) if x.isdigit() else x for name, x in list(row.items())[2:-1]}
        figures = (float(row["ms"]), row["workload"] in HELD_OUT_WORKLOADS)
        sizes = BlockSizes.from_dict(values | {"use_fused_bwd_kernel": True})
        yield Row("splash-attn, v4 and v5p tables", programs, sizes, *figures)


def _small_layers() -> Iterator[Row]:
    for key, found in _read("relayout.json")["results"].items():
        chip, seq, _, head_dim, letters = key.split(":")
        workload = Workload(batch=2, seq=int(seq), q_heads=2, head_dim=int(head_dim))
        programs = _programs(workload, chip, "splash_attn")
        layouts: dict[str, Any] = {
            name: QKVLayout.SEQ_MINOR if letter == "S" else QKVLayout.HEAD_DIM_MINOR
            for name, letter in zip(LAYOUT_FIELDS, letters, strict=True)
        }
        sizes = programs.library.completed(dataclasses.replace(relayout.SIZES, **layouts))
        figures = (found["kernel_ms"], head_dim in ("128", "192"))
        yield Row("splash-attn, small layers", programs, sizes, *figures, kernels_only=True)


def _budget() -> Iterator[Row]:
    programs = _programs(tuner_budget.WORKLOAD, "v5e", "splash_attn")
    for found in _read("tuner_budget_splash_attn.json")["rows"]:
        if sizes := BlockSizes.from_dict(found["block_sizes"]):
            yield Row(
                "splash-attn, fused and split",
                programs,
                sizes,
                found["ms"],
                True,
                hbm_bytes=found["hbm_bytes"],
            )
