"""Every TPU time and HBM figure in the repository, as rows that the model can be held against."""

from __future__ import annotations

import csv
import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from benchmarks import relayout, replay_accuracy, tuner_budget, workloads
from splash_attn import BlockSizes, CausalMask, QKVLayout
from splash_attn.core.backend import Kernel
from splash_attn.core.block_sizes import LAYOUT_FIELDS
from splash_attn.pair_functions.terms import Term, TermKind
from splash_attn.scoring.dropout import Dropout
from tuner import Workload
from tuner.libraries.fields import step_kernels
from tuner.libraries.tokamax_sizes import TokamaxSizes
from tuner.offline.model import StepModel, peer
from tuner.offline.model.timing import Rates
from tuner.programs.builders import AttentionPrograms

RESULTS = Path(__file__).parent / "results"
TOKAMAX_TIMINGS = Path(__file__).parent / "data" / "tokamax_timings.csv"
LABELS = {"splash_attn": "splash-attn", "jax": "JAX", "tokamax": "tokamax"}
SUITE = workloads.WORKLOADS | workloads.NEIGHBOURS
HELD_OUT_WORKLOADS = ("dit-full", "mla-192", "packed-docs", "window-512", "causal-3k", "causal-32k")
"""Held out whole, on every chip."""
V6E_REPLAY = Rates(slowdown=1.079, step_us=0.162)
"""From `benchmarks.replay_accuracy`. The searches in `results/` applied these to every chip's replay."""

_SHAPE = ("batch", "q_heads", "kv_heads", "q_len", "kv_len", "head_dim", "head_dim_v")
_TOKAMAX_FIELDS = {field.name for field in dataclasses.fields(TokamaxSizes)}


@dataclasses.dataclass(frozen=True)
class Row:
    source: str
    programs: AttentionPrograms
    sizes: BlockSizes
    ms: float
    is_held_out: bool
    is_measured: bool = False
    """Otherwise `ms` is the replay's, without what hardware adds."""
    only: Kernel | None = None
    """The one pass that was timed, if not the whole step."""
    kernels_only: bool = False
    temp_hbm_bytes: int | None = None

    @property
    def model(self) -> StepModel:
        """Our kernels were replayed before they kept their output's remainder."""
        return StepModel(self.programs, keeps_remainder=False)

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        whole = step_kernels(self.sizes.use_fused_bwd_kernel, self.programs.forward_only)
        return (self.only,) if self.only else whole

    def ms_around(self) -> float:
        """A backward pass alone also makes the copies that a step makes for its forward pass."""
        model = self.model
        copies = peer.operand_traffic(model.call, self.sizes) if self.only == Kernel.FUSED else 0
        around = sum(model.ms_around(x, self.sizes) for x in self.kernels) + model.call.transfer_ms(copies)
        return 0 if self.kernels_only else around


def rows() -> list[Row]:
    searched = [*_sweep(), *_megacore(), *_small_layers(), *_budget()]
    return [*tokamax_rows(TOKAMAX_TIMINGS), *_jax_on_v6e(), *_suite(), *map(_as_replayed, searched)]


def tokamax_rows(path: Path, hold_out_all: bool = False) -> Iterator[Row]:
    """Each is the winner of a search on the chip. Rows that give no block sizes are left out."""
    for row in csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()):
        if not (row["block_q"] or row["block_q_dkv"]):
            continue
        is_forward = row["pass"] == "fwd"
        extras = (pair.split("=") for pair in row["extra"].split(";") if pair)
        values = {name: _parsed(x) for name, x in (*row.items(), *extras) if x}
        if not is_forward:
            values |= {"qk_diag_grid_dkv": values.get("qk_diag_grid")}
            values |= {"block_q": values["block_q_dkv"], "block_kv": values["block_kv_dkv"]}
        # A third of the shapes, by a rule that was fixed before any of their times was read.
        digest = hashlib.sha256(",".join(row[name] for name in _SHAPE).encode()).digest()
        is_held_out = hold_out_all or digest[0] % 3 == 0
        figures = (_tokamax_programs(row), _tokamax_sizes(values), float(row["ms"]), is_held_out, True)
        yield Row(row["dataset"], *figures, Kernel.FORWARD if is_forward else Kernel.FUSED)


def _tokamax_programs(row: dict[str, str]) -> AttentionPrograms:
    shape: dict[str, Any] = {
        name.replace("q_len", "seq").replace("_len", "_seq"): row[name] for name in _SHAPE
    }
    seq = int(row["q_len"])
    mask = CausalMask((seq, int(row["kv_len"]))) if row["mask"] == "causal_topleft" else row["mask"]
    attention = Workload(**shape, dtype=row["dtype"], mask=mask).per_chip()
    if rate := float(row["dropout_rate"] or 0):
        seeds: Any = jax.ShapeDtypeStruct((1, 1, seq), "int32")
        dropout = Dropout(rate, Term(seeds, TermKind.QUERY), Term(seeds, TermKind.KEY))
        scoring = dataclasses.replace(attention.inputs.scoring, dropout=dropout)
        attention = dataclasses.replace(attention, inputs=attention.inputs._replace(scoring=scoring))
    producer = "transpose" if row["dataset"] == "tokamax_dpa_op" else "none"
    is_inference = row["pass"] == "fwd" and row["save_residuals"] != "True"
    return AttentionPrograms(attention, row["chip"], "tokamax", producer, forward_only=is_inference)


def _tokamax_sizes(values: dict[str, Any]) -> TokamaxSizes:
    return TokamaxSizes(**{name: value for name, value in values.items() if name in _TOKAMAX_FIELDS})


def _parsed(text: str) -> Any:
    return int(text) if text.isdigit() else {"True": True, "False": False, "None": None}.get(text, text)


def _jax_on_v6e() -> Iterator[Row]:
    workload = Workload(batch=2, seq=2048, q_heads=32, head_dim=128)
    for number, row in enumerate(csv.DictReader(replay_accuracy.SWEEP.read_text().splitlines())):
        programs = _programs(workload, "v6e", "jax", row["pass"] == "fwd")
        # Neighbouring forward rows differ only in a layout, so rows are dealt in pairs.
        sizes, is_held_out = replay_accuracy.block_sizes(row), number // 2 % 2 == 1
        yield Row("v6e sweep", programs, sizes, float(row["ms"]), is_held_out, is_measured=True)


def _suite() -> Iterator[Row]:
    for chip in ("v5e", "v6e", "7x"):
        for name, results in _read(f"tpu-{chip}.json")["workloads"].items():
            for library, label in LABELS.items():
                for trial in results.get(label, []):
                    yield from _of_trial(trial, name, chip, library)


def _of_trial(trial: dict[str, Any], name: str, chip: str, library: str) -> Iterator[Row]:
    values = trial.get("block_sizes", trial["setting"])
    sizes = _tokamax_sizes(values) if library == "tokamax" else BlockSizes.from_dict(values)
    for passes in ("both", "forward"):
        if "ms" in (found := trial.get(passes, {})):
            programs = _programs(tuner_workload(SUITE[name]), chip, library, passes == "forward")
            row = Row("suite", programs, sizes, found["ms"], name in HELD_OUT_WORKLOADS)
            yield dataclasses.replace(row, temp_hbm_bytes=found["temp_hbm_bytes"])
            if passes == "both" and library == "tokamax":  # Its settings change both passes at once.
                alone = {"only": Kernel.FORWARD, "kernels_only": True, "source": "suite, forward kernel"}
                yield dataclasses.replace(row, ms=found["forward_kernel_ms"], **alone)  # type: ignore[arg-type]


def tuner_workload(workload: workloads.Workload) -> Workload:
    values = dataclasses.asdict(workload)
    shared = values.keys() & {field.name for field in dataclasses.fields(Workload)}
    return Workload(mask="causal" if values["causal"] else "full", **{key: values[key] for key in shared})


def _sweep() -> Iterator[Row]:
    workload = Workload(batch=4, seq=4096, q_heads=32, kv_heads=8, head_dim=128)
    (sweep,) = _read("tuner_search_offline.json")["sweeps"].values()
    for number, row in enumerate(sweep["forward"]):
        if row["ms"]:
            programs, sizes = _programs(workload, "v5e", "jax", True), BlockSizes(**row["values"])
            yield Row("v5e sweep", programs, sizes, row["ms"], number % 2 == 1)


def _megacore() -> Iterator[Row]:
    for row in csv.DictReader((RESULTS / "replay_megacore.csv").read_text().splitlines()):
        chip, name, ms = (row.pop(key) for key in ("chip", "workload", "ms"))
        sizes = BlockSizes.from_dict({field: _parsed(text) for field, text in row.items()})
        programs = _programs(tuner_workload(SUITE[name]), chip, "splash_attn")
        yield Row("suite on v4 and v5p", programs, sizes, float(ms), name in HELD_OUT_WORKLOADS)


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
        yield Row("small layers", programs, sizes, *figures, kernels_only=True)


def _budget() -> Iterator[Row]:
    programs = _programs(tuner_budget.WORKLOAD, "v5e", "splash_attn")
    arguments_and_results = 2 * sum(x.size * x.dtype.itemsize for x in programs.attention.shapes())
    for found in _read("tuner_budget_splash_attn.json")["rows"]:
        sizes, temporary = (
            BlockSizes.from_dict(found["block_sizes"]),
            found["hbm_bytes"] - arguments_and_results,
        )
        yield Row("fused and split", programs, sizes, found["ms"], True, temp_hbm_bytes=temporary)


def _as_replayed(row: Row) -> Row:
    steps = sum(row.model.work(kernel, row.sizes).grid_steps for kernel in row.kernels)
    return dataclasses.replace(row, ms=(row.ms - V6E_REPLAY.on_hardware(0, steps)) / V6E_REPLAY.slowdown)


@functools.cache
def _programs(workload: Workload, chip: str, library: str, forward_only: bool = False) -> AttentionPrograms:
    return AttentionPrograms(workload.per_chip(), chip, library, forward_only=forward_only)


def _read(name: str) -> Any:
    return json.loads((RESULTS / name).read_text())
