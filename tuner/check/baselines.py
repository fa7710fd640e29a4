"""What is timed: our kernels and the platform's own, each a forward and a backward pass."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

from splash_attn import BlockSizes
from splash_attn.core.block_sizes import LAYOUT_FIELDS
from splash_attn.core.chips import TPU_CHIPS
from tuner.check.results import Timing
from tuner.libraries.fields import step_kernels
from tuner.offline.model import StepModel
from tuner.programs.builders import AttentionPrograms, FunctionPrograms
from tuner.programs.jobs import Job
from tuner.workload.description import Workload

OURS = "splash-attn"
TUNER_LIBRARIES = {OURS: "splash_attn", "JAX splash": "jax"}
"""The tuner's name for each library whose time it can estimate."""

WORKLOADS = {
    "causal-8k": Workload(batch=2, seq=8192, q_heads=32, kv_heads=8, head_dim=128),
    "unmasked-4k": Workload(batch=2, seq=4096, q_heads=24, head_dim=128, mask="full"),
    "causal-2k-dim-64": Workload(batch=16, seq=2048, q_heads=16, head_dim=64),
    "window-1k-of-8k": Workload(
        batch=2, seq=8192, q_heads=32, kv_heads=16, head_dim=128, mask="window", window=1024
    ),
}


class Baseline(NamedTuple):
    job: Job
    timing: Timing
    """Still without its time."""


def baselines(workloads: Mapping[str, Workload], chip: str, interpret: bool = False) -> Iterator[Baseline]:
    is_tpu = chip in TPU_CHIPS
    others = {} if is_tpu else {"cuDNN": _cudnn}
    if importlib.util.find_spec("tokamax"):
        others["tokamax"] = _tokamax
    for name, workload in workloads.items():
        untimed = functools.partial(Timing, name, workload.to_dict())
        ours = AttentionPrograms(workload.per_chip(), chip, interpret=interpret)
        sizes = ours.library.defaults()
        jobs = {OURS: (ours, sizes)}
        if is_tpu:
            theirs = dataclasses.replace(ours, library_name="jax")
            jobs["JAX splash"] = theirs, _best_for_jax(theirs, sizes)
        for library, (programs, own) in jobs.items():
            modelled_ms = StepModel(programs).outcome(own).ms if is_tpu else None
            yield Baseline(Job(programs, own), untimed(library, own.to_dict(), modelled_ms))
        shapes = tuple(
            jax.ShapeDtypeStruct((batch, length, heads, dim), workload.dtype)
            for batch, heads, length, dim in (x.shape for x in ours.attention.shapes()[:3])
        )
        for library, attend in others.items():
            function = FunctionPrograms(functools.partial(attend, _mask_keywords(workload)), shapes)
            yield Baseline(Job(function, sizes), untimed(library))


def _best_for_jax(programs: AttentionPrograms, ours: BlockSizes) -> BlockSizes:
    """The square blocks that the model ranks first, in our layouts. JAX's default of 128 would flatter us."""
    layouts = {name: getattr(ours, name) for name in LAYOUT_FIELDS}
    model, length = StepModel(programs), programs.attention.pattern.q_len
    candidates = [
        BlockSizes(*(size, size, min(size, 512)) * 2, size, size, use_fused_bwd_kernel=fused, **layouts)
        for size in (256, 512, 1024, 2048)
        for fused in (False, True)
        if length % size == 0
    ]

    def fits(sizes: BlockSizes) -> bool:
        kernels = step_kernels(sizes.use_fused_bwd_kernel, False)
        return all(model.is_clear_of_vmem_limit(kernel, sizes) for kernel in kernels)

    return min(filter(fits, candidates), key=lambda sizes: model.outcome(sizes).ms)


def _mask_keywords(workload: Workload) -> dict[str, Any]:
    window = (workload.window - 1, 0) if workload.window else None
    return {"is_causal": workload.mask != "full", "local_window_size": window}


def _cudnn(keywords: dict[str, Any], _: BlockSizes, *qkv: Any) -> jax.Array:
    return jax.nn.dot_product_attention(*qkv, implementation="cudnn", **keywords)


def _tokamax(keywords: dict[str, Any], _: BlockSizes, *qkv: Any) -> jax.Array:
    import tokamax

    return tokamax.dot_product_attention(*qkv, implementation="mosaic", **keywords)
