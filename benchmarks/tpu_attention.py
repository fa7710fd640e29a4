"""Ours against tokamax's and JAX's splash on a TPU: `python -m benchmarks.tpu_attention --chip v6e`.

With `--chip`, times are estimated by replaying the compiler's schedule. Without it, they are measured on
the attached TPU. Every result is saved as it arrives, and a later run under the same versions reuses the
peers' results.
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib.metadata
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import tpu_peers, tpu_report
from benchmarks.model_data import tuner_workload
from benchmarks.tpu_peers import OURS, OURS_SEQ_MAJOR, PEERS, Setting
from benchmarks.workloads import NEIGHBOURS, WORKLOADS, Workload
from tuner.offline import compiler
from tuner.programs.builders import AttentionPrograms
from tuner.run import measure
from tuner.support.chips import TPUS, chip_name

type Result = dict[str, Any]

_PEER_OPTIONS = {"xla_tpu_scoped_vmem_limit_kib": 60 * 1024}
"""The peers' large blocks need more VMEM than a kernel gets by default. Ours asks for its own."""


@dataclasses.dataclass(frozen=True)
class Contest:
    chip: str
    attached: bool
    library: str
    workload: Workload

    def run(self, setting: Setting, *, backward: bool) -> Result:
        started = time.process_time()
        try:
            attend = tpu_peers.build(self.library, self.workload, setting)
            function, args = self._program(attend, backward)
            options = _PEER_OPTIONS if self.library in PEERS else None
            if self.attached:
                return _measured(function, args, options)
            compiled = compiler.compile_for(self.chip, function, args, options)
            compile_s = time.process_time() - started
            estimate = compiled.estimate(useful_macs=int(self.workload.flops(backward=backward) / 2))
        except Exception as error:  # A setting that a peer refuses is a result too.
            return {"failure": f"{type(error).__name__}: {error}".splitlines()[0][:160]}
        forward = [name for name in estimate.pallas if "fwd" in name or "forward" in name]
        return {
            "ms": round(estimate.ms, 4),
            "forward_kernel_ms": round(sum(estimate.kernels[name].ms for name in forward), 4),
            "temp_hbm_bytes": compiled.temp_hbm_bytes,
            "compile_cpu_s": round(compile_s, 1),
        }

    def _program(self, attend: tpu_peers.Attend, backward: bool) -> tuple[Callable[..., Any], list[Any]]:
        w = self.workload

        def array(heads: int, dim: int) -> jax.ShapeDtypeStruct:
            middle = (w.seq, heads) if self.library == OURS_SEQ_MAJOR else (heads, w.seq)
            return jax.ShapeDtypeStruct((w.batch, *middle, dim), jnp.bfloat16)

        def step(q: Any, k: Any, v: Any, ids: Any, d_out: Any) -> Any:
            out, pull_back = jax.vjp(lambda *qkv: attend(*qkv, ids), q, k, v)
            return out, pull_back(d_out)

        q, k, v = array(w.q_heads, w.head_dim), array(w.kv_heads, w.head_dim), array(w.kv_heads, w.head_dim_v)
        args = [q, k, v, w.segment_ids()]
        return (step, [*args, array(w.q_heads, w.head_dim_v)]) if backward else (attend, args)


def _measured(function: Callable[..., Any], args: list[Any], options: dict[str, int] | None) -> Result:
    executable: Any = jax.jit(function).lower(*args).compile(options)
    inputs = jax.device_put(measure.random_inputs(args))

    def ms_per_call(calls: int = 10) -> float:
        start = time.perf_counter()
        jax.block_until_ready([executable(*inputs) for _ in range(calls)][-1])
        return (time.perf_counter() - start) / calls * 1e3

    ms_per_call()
    ms = measure.median_without_outliers([ms_per_call() for _ in range(7)])
    return {"ms": round(ms, 4), "temp_hbm_bytes": executable.memory_analysis().temp_size_in_bytes}


def search(contest: Contest, trials: list[Result], most: int, save: Callable[[], None]) -> None:
    """Adds to `trials` a step for each setting, then a forward pass for those that might have the best."""
    for setting in tpu_peers.settings(contest.library, contest.workload)[:most]:
        if all(trial["setting"] != setting for trial in trials):
            trials.append({"setting": setting, "both": contest.run(setting, backward=True)})
            if contest.library == OURS:  # The defaults change, and the model is fitted to these times.
                programs = AttentionPrograms(tuner_workload(contest.workload).per_chip(), contest.chip)
                trials[-1]["block_sizes"] = programs.library.defaults().to_dict()
            save()
    ran = [trial for trial in trials if "ms" in trial["both"]]
    if ran and not contest.attached:
        ran = [min(ran, key=lambda trial: trial["both"]["forward_kernel_ms"])]
    for trial in ran:
        if "forward" not in trial:
            trial["forward"] = contest.run(trial["setting"], backward=False)
            save()


def _load(path: Path, chip: str, attached: bool) -> Result:
    versions = {name: importlib.metadata.version(name) for name in ("jax", "libtpu", "tokamax")}
    header = {"chip": chip, "method": "measured" if attached else "estimated", "versions": versions}
    saved = json.loads(path.read_text()) if path.exists() else header | {"workloads": {}}
    if any(saved[key] != value for key, value in header.items()):
        raise SystemExit(f"{path} was made under {saved['versions']}; move it away, or give another --out.")
    return saved


def main() -> None:
    everything, libraries = WORKLOADS | NEIGHBOURS, (OURS, OURS_SEQ_MAJOR, *PEERS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--chip", choices=TPUS, help="estimate for this chip (default: time the attached TPU)"
    )
    parser.add_argument("--workloads", nargs="+", choices=everything, default=list(WORKLOADS))
    parser.add_argument("--libraries", nargs="+", choices=libraries, default=libraries)
    parser.add_argument("--settings", type=int, default=9, help="the most settings to try for each peer")
    parser.add_argument("--out", type=Path, help="default: a file in benchmarks/results")
    arguments = parser.parse_args()
    attached = arguments.chip is None
    if not attached:
        compiler.enter()
    elif jax.default_backend() != "tpu":
        parser.error("no TPU is attached; give --chip to estimate for one")
    chip = arguments.chip or chip_name(jax.devices()[0].device_kind)
    path = arguments.out or tpu_report.result_file(chip, measured=attached)

    for name in arguments.workloads:
        for library in arguments.libraries:
            known = _load(path, chip, attached)["workloads"].get(name, {})
            trials = known.get(library, []) if library in PEERS else []

            def save(name: str = name, library: str = library, trials: list[Result] = trials) -> None:
                report = _load(path, chip, attached)
                report["workloads"].setdefault(name, {})[library] = trials
                path.write_text(json.dumps(report, indent=1) + "\n")

            search(Contest(chip, attached, library, everything[name]), trials, arguments.settings, save)
            print(f"{name}, {library}: {tpu_report.summary(trials)}", flush=True)
    print("", tpu_report.tables(_load(path, chip, attached)), sep="\n")


if __name__ == "__main__":
    main()
