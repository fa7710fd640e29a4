"""What each programmable feature costs on a Hopper GPU: `python -m benchmarks.gpu_programmable`.

Each call is set against this library's own call without the feature. `gpu_attention` has the peers.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import splash_attn
from benchmarks.gpu_attention import host_milliseconds, milliseconds
from benchmarks.gpu_jax_calls import kernel_milliseconds
from benchmarks.reporting import ROOT, markdown
from benchmarks.workloads import MODELS, WORKLOADS, Workload

RESULT_FILE = ROOT / "benchmarks/results/gpu-h100-programmable.json"
_SHAPES = WORKLOADS | MODELS | {"dense-32k": Workload(1, 32768, 16, 16, 128, 128, causal=False)}
_T5_BUCKETS, _T5_FARTHEST = 32, 128
_CLOCKS = {"device": kernel_milliseconds, "host": host_milliseconds}


class Feature(NamedTuple):
    """`arguments` makes the call's keywords from the workload and from `array`, which is traced."""

    workload: str
    arguments: Callable[[Workload, Any], dict[str, Any]]
    array: Callable[[Workload], Any] = lambda _: None
    is_learned: bool = False


def _built_in(w: Workload, segment_ids: Any) -> dict[str, Any]:
    return {
        "is_causal": w.causal,
        "local_window_size": w.window and (w.window - 1, 0),
        "segment_ids": segment_ids,
    }


def _as_mask_mod(w: Workload, ids: Any) -> dict[str, Any]:
    def mask_mod(b: Any, h: Any, q: Any, kv: Any) -> Any:
        allowed = (kv <= q) & (q - kv < w.window) if w.window else kv <= q
        return allowed if ids is None else allowed & (ids[b, q] == ids[b, kv])

    return {"mask_mod": mask_mod}


def _t5(_: Workload, table: Any) -> dict[str, Any]:
    def score_mod(score: Any, b: Any, h: Any, q: Any, kv: Any) -> Any:
        side, exact, distance = _T5_BUCKETS // 2, _T5_BUCKETS // 4, abs(kv - q)
        far = exact + (jnp.log(distance / exact) / np.log(_T5_FARTHEST / exact) * (side - exact)).astype(int)
        return (
            score
            + table[side * (kv > q) + jnp.where(distance < exact, distance, jnp.minimum(far, side - 1)), h]
        )

    return {"score_mod": score_mod}


def _scored(score_mod: Callable[..., Any]) -> Callable[[Workload, Any], dict[str, Any]]:
    return lambda w, array: {"is_causal": w.causal, "score_mod": functools.partial(score_mod, array)}


def _normal(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype)


def _top_blocks(side: int) -> Feature:
    """Each block of queries of each head sees its own random eighth of the blocks of keys."""

    def indices(w: Workload) -> np.ndarray:
        order = _normal(w.batch, w.q_heads, w.seq // side, w.seq // side).argsort(-1)
        return order[..., : w.seq // side // 8].astype(np.int32)

    return Feature(
        "dense-32k", lambda _, found: {"mask": splash_attn.BlockMask(found, (side, side))}, indices
    )


_ALIBI = _scored(lambda slopes, score, b, h, q, kv: score + slopes[h] * (kv - q))
FEATURES = {
    "ALiBi": Feature("alibi", _ALIBI, Workload.slopes),
    "ALiBi, learned slopes": Feature("alibi", _ALIBI, Workload.slopes, True),
    "Learned temperatures": Feature(
        "alibi", _scored(lambda t, score, b, h, q, kv: score * t[h]), lambda w: 1 + w.slopes(), True
    ),
    "Decay by learned gates": Feature(
        "alibi",
        _scored(lambda sums, score, b, h, q, kv: score + sums[b, h, q] - sums[b, h, kv]),
        lambda w: -abs(_normal(w.batch, w.q_heads, w.seq)).cumsum(-1) / 100,
        True,
    ),
    "T5's learned table": Feature("t5-bias", _t5, lambda w: _normal(_T5_BUCKETS, w.q_heads), True),
    "A learned bias array": Feature(
        "t5-bias",
        lambda _, bias: {"bias": bias},
        lambda w: _normal(1, w.q_heads, w.seq, w.seq, dtype=jnp.bfloat16),
        True,
    ),
    "Dropout": Feature(
        "bert-dropout",
        lambda w, key: {"dropout_rate": w.dropout, "dropout_rng": key},
        lambda _: np.zeros(2, np.uint32),
    ),
    "Max logits": Feature("alibi", lambda w, _: {"is_causal": w.causal, "return_max_logits": True}),
    "Causal as a mask_mod": Feature("llama-causal", _as_mask_mod),
    "A window as a mask_mod": Feature("gemma3-window", _as_mask_mod),
    "Documents as a mask_mod": Feature("packed-docs", _as_mask_mod, Workload.segment_ids),
    "An eighth of the 128-blocks": _top_blocks(128),
    "An eighth of the 64-blocks": _top_blocks(64),
}
_BASELINES = {
    feature.workload: Feature(feature.workload, _built_in, Workload.segment_ids)
    for feature in FEATURES.values()
}


def measure(name: str, gpu: Any, clock: str) -> float:
    """The milliseconds of both passes. It compiles first, and then takes the lock `gpu`."""
    feature = (FEATURES | _BASELINES)[name]
    w, array = _SHAPES[feature.workload], feature.array(_SHAPES[feature.workload])

    def both(d_out: jax.Array, qkv: Sequence[jax.Array], array: Any) -> Any:
        def attention(qkv: Sequence[jax.Array], array: Any = array) -> Any:
            found = splash_attn.dot_product_attention(
                *qkv, implementation="gpu", **feature.arguments(w, array)
            )
            return found if isinstance(found, tuple) else (found, None)

        out, pull_back, max_logits = jax.vjp(attention, qkv, *[array] * feature.is_learned, has_aux=True)
        return out, max_logits, pull_back(d_out)

    def draw() -> tuple[jax.Array, list[jax.Array]]:
        heads = enumerate((w.q_heads, w.q_heads, w.kv_heads, w.kv_heads))
        d_out, *qkv = (
            jax.random.normal(jax.random.key(n), (w.batch, w.seq, h, w.head_dim), w.dtype) for n, h in heads
        )
        return d_out, qkv

    step, drawn = jax.jit(both).lower(*jax.eval_shape(draw), array).compile(), jax.jit(draw).lower().compile()
    with gpu:
        call = functools.partial(step, *drawn(), jax.device_put(array))
        jax.block_until_ready(call())
        return milliseconds(call, jax.block_until_ready, _CLOCKS[clock])


def table(report: dict[str, Any]) -> str:
    lines = [["Feature", "Shape of", "With it", "Without", "Ratio"]]
    for name, entry in report["features"].items():
        own, plain = entry["ms"], report["baselines"][entry["workload"]]["ms"]
        lines.append([name, entry["workload"], f"{own:.3g}", f"{plain:.3g}", f"{own / plain:.3g}"])
    return markdown(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULT_FILE)
    parser.add_argument("--clock", choices=_CLOCKS, default="device", help="the device's needs CUPTI")
    arguments = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"  # A worker then holds no memory between turns.
    context, names = multiprocessing.get_context("spawn"), [*FEATURES, *_BASELINES]
    with context.Manager() as manager, ProcessPoolExecutor(mp_context=context) as workers:
        in_turn = functools.partial(measure, gpu=manager.Lock(), clock=arguments.clock)
        times = dict(zip(names, workers.map(in_turn, names), strict=True))
    shapes = {
        name: {key: x for key, x in dataclasses.asdict(_SHAPES[name]).items() if x} for name in _BASELINES
    }
    report = {
        "format_version": 1,
        "card": jax.devices()[0].device_kind,
        "clock": arguments.clock,
        "versions": {"jax": jax.__version__},
        "baselines": {name: {"shape": shape, "ms": times[name]} for name, shape in shapes.items()},
        "features": {name: {"workload": x.workload, "ms": times[name]} for name, x in FEATURES.items()},
    }
    arguments.out.write_text(json.dumps(report, indent=1) + "\n")
    print(table(report))


if __name__ == "__main__":
    main()
