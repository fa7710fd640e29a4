"""Makes the tables of defaults that `splash_attn.defaults` reads."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import functools
import json
import threading
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import optuna
import tqdm

from splash_attn.backend import TPU_CHIPS
from splash_attn.block_sizes import FORMAT_VERSION
from tuner import files
from tuner.bench import Bench
from tuner.errors import TunerError
from tuner.programs import AttentionPrograms
from tuner.result import Result
from tuner.search import Limits, Search
from tuner.tuning import conclude
from tuner.workload import Workload

SHIPPED = Path(str(resources.files("splash_attn.defaults")))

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


def make_table(
    bench: Bench, names: Sequence[str], limits: Limits, storage: optuna.storages.BaseStorage, path: Path
) -> None:
    """Saves each entry as it is found.

    Layouts stay as the back end chooses them: to suit the code around attention, and not the kernels alone.
    So does the form of a TPU's backward pass, where fusing always saves two matmuls.
    """
    entries = _entries(path)
    limits = limits._replace(layouts=False, both_forms=bench.chip not in TPU_CHIPS, front=False)
    saving = threading.Lock()

    done: dict[str, int] = {}
    bar = tqdm.tqdm(total=len(names) * limits.trials, desc=bench.chip, unit="trial", mininterval=5)

    def show_progress(name: str, trials: int) -> None:
        with saving:
            done[name] = trials
            bar.update(sum(done.values()) - bar.n)

    def make(name: str) -> None:
        programs = AttentionPrograms(WORKLOADS[name].per_chip(), bench.chip)
        search = Search(bench, programs, storage, limits)
        search.on_progress = functools.partial(show_progress, name)
        result = conclude(search, WORKLOADS[name])
        with saving:
            entries[name] = _entry(result, programs, limits.trials)
            ordered = {name: entries[name] for name in sorted(entries)}
            files.write_json(path, {"format_version": FORMAT_VERSION, "chip": bench.chip, "entries": ordered})
            speed_up = result.default.outcome.ms / result.ms
            print(
                f"{bench.chip} {name}: {result.ms:.3f} ms, {speed_up:.2f} times the defaults' speed",
                flush=True,
            )

    threads = concurrent.futures.ThreadPoolExecutor(bench.jobs)
    try:
        errors = {name: future.exception() for name, future in [(x, threads.submit(make, x)) for x in names]}
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        bar.close()
    if failed := [f"{name}: {error}" for name, error in errors.items() if error]:
        raise TunerError("; ".join(failed))


def unfinished(path: Path, names: Sequence[str], trials: int) -> list[str]:
    """The workloads whose entries are missing, or were made from fewer trials."""
    return [name for name in names if _entries(path).get(name, {}).get("trials", -1) < trials]


def _entries(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())["entries"] if path.exists() else {}


def _entry(result: Result, programs: AttentionPrograms, trials: int) -> dict[str, Any]:
    return {
        "problem": dataclasses.asdict(programs.attention.problem),
        "block_sizes": result.block_sizes.to_dict(),
        "ms": round(result.ms, 4),
        "method": result.method,
        "trials": trials,
        "versions": {name: result.versions[name] for name in ("jax", "libtpu") if name in result.versions},
    }
