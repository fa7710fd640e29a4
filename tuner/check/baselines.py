"""What is timed: our kernels and the platform's own, and the peers that are installed."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

import tuner
from splash_attn import BlockSizes
from splash_attn.core.chips import TPU_CHIPS
from tuner import libraries
from tuner.check.results import Timing
from tuner.offline.model import StepModel, evidence
from tuner.programs.builders import AttentionPrograms, FunctionPrograms, swap_heads
from tuner.programs.jobs import Job
from tuner.workload.description import Workload

OURS = "splash-attn"
TUNER_LIBRARIES = {OURS: "splash_attn", "JAX splash": "jax", "tokamax splash": "tokamax"}
"""The tuner's name for each library whose time it can estimate."""

WORKLOADS = {
    "causal-8k": Workload(batch=2, seq=8192, q_heads=32, kv_heads=8, head_dim=128),
    "unmasked-4k": Workload(batch=2, seq=4096, q_heads=24, head_dim=128, mask="full"),
    "causal-2k-dim-64": Workload(batch=16, seq=2048, q_heads=16, head_dim=64),
    "window-1k-of-8k": Workload(
        batch=2, seq=8192, q_heads=32, kv_heads=16, head_dim=128, mask="window", window=1024
    ),
    "causal-16k-dim-256, forward only": Workload(seq=16384, q_heads=32, kv_heads=4, head_dim=256),
}
"""The last is FlyWheel's own benchmark, and is timed only on a TPU."""


class Baseline(NamedTuple):
    job: Job
    timing: Timing
    """Still without its time."""


def baselines(workloads: Mapping[str, Workload], chip: str, interpret: bool = False) -> Iterator[Baseline]:
    is_tpu = chip in TPU_CHIPS
    tunable = {label: x for label, x in TUNER_LIBRARIES.items() if is_tpu and libraries.is_installed(x)}
    for name, workload in workloads.items():
        if (forward_only := name.endswith("forward only")) and not is_tpu:
            continue
        untimed = functools.partial(Timing, name, workload.to_dict(), forward_only=forward_only)
        ours = AttentionPrograms(workload.per_chip(), chip, forward_only=forward_only, interpret=interpret)
        sizes = ours.library.defaults()
        if not is_tpu:
            yield Baseline(Job(ours, sizes), untimed(OURS, sizes.to_dict()))
        for label, library in tunable.items():
            programs = dataclasses.replace(ours, library_name=library)
            own = _tuned(workload, chip, library, forward_only) if programs.is_peer else sizes
            estimate = StepModel(programs).outcome(own).ms
            error = evidence.trust(programs).likely_error
            yield Baseline(Job(programs, own), untimed(label, own.to_dict(), estimate, likely_error=error))

        heads_first = tuple(ours.attention.shapes()[:3])
        seq_first = tuple(map(swap_heads, heads_first))
        others: dict[str, Any] = {} if is_tpu else {"cuDNN": (_cudnn, seq_first)}
        if importlib.util.find_spec("tokamax") and "tokamax splash" not in tunable:
            others["tokamax"] = _tokamax, seq_first
        # FlyWheel has no backward pass for a window.
        if is_tpu and importlib.util.find_spec("flywheel_tpu") and not workload.window:
            others["FlyWheel"] = functools.partial(_flywheel, interpret=interpret), heads_first
        for label, (attend, shapes) in others.items():
            function = functools.partial(attend, _mask_keywords(workload))
            yield Baseline(Job(FunctionPrograms(function, shapes, forward_only), sizes), untimed(label))


@functools.cache
def _tuned(workload: Workload, chip: str, library: str, forward_only: bool) -> BlockSizes:
    """The model's pick. A peer's own default of 128 would flatter us."""
    options: dict[str, Any] = {"method": "modelled", "kernel": library, "forward_only": forward_only}
    return tuner.tune(workload, chip=chip, trials=24, **options).block_sizes


def _mask_keywords(workload: Workload) -> dict[str, Any]:
    window = (workload.window - 1, 0) if workload.window else None
    return {"is_causal": workload.mask != "full", "local_window_size": window}


def _cudnn(keywords: dict[str, Any], _: BlockSizes, *qkv: Any) -> jax.Array:
    return jax.nn.dot_product_attention(*qkv, implementation="cudnn", **keywords)


def _tokamax(keywords: dict[str, Any], _: BlockSizes, *qkv: Any) -> jax.Array:
    import tokamax

    return tokamax.dot_product_attention(*qkv, implementation="mosaic", **keywords)


def _flywheel(keywords: dict[str, Any], _: BlockSizes, *qkv: Any, interpret: bool) -> jax.Array:
    import flywheel_tpu

    return flywheel_tpu.flash_attn_func(*qkv, causal=keywords["is_causal"], interpret=interpret)
