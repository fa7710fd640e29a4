"""Lowers both passes of a very long call, in a process of its own, and measures what that costs the host.

python -m benchmarks.long_lowering "chunked" 10000000 tpu
"""

from __future__ import annotations

import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import splash_attn
from splash_attn import ChunkedCausalMask, LocalMask

Q_HEADS, KV_HEADS, HEAD_DIM = 40, 8, 128  # Llama 4 Scout's.

TARGETS = {
    "tpu": ("TPU v6 lite", 1, "tpu"),
    "gpu": ("NVIDIA H100 80GB HBM3", 132, "cuda"),
    "xla": ("cpu", 1, "cpu"),
}
"""The device kind, its cores and the platform to lower for."""

MASKS: dict[str, Callable[[tuple[int, int], jax.Array], dict[str, Any]]] = {
    "chunked": lambda shape, ids: {"mask": ChunkedCausalMask(shape, 2048)},
    "two windows": lambda shape, ids: {
        "mask": LocalMask(shape, (1023, 0), 0) | LocalMask(shape, (511, 0), -shape[0] // 8)
    },
    "window & documents": lambda shape, ids: {"local_window_size": (1023, 0), "segment_ids": ids},
    "window & mask_mod": lambda shape, ids: {
        "local_window_size": (1023, 0),
        "mask_mod": lambda batch, head, q, kv: (kv - q > -128) | (ids[batch, kv] < 0),
    },
}


def measure(mask: str, length: int, target: str) -> dict[str, float]:
    """The CPU seconds and the peak resident MiB, which counts JAX's own."""
    command = [sys.executable, "-m", "benchmarks.long_lowering", mask, str(length), target]
    return json.loads(
        subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1]).stdout
    )


def lower(mask: str, length: int, target: str) -> None:
    def both_passes(q: jax.Array, k: jax.Array, v: jax.Array, ids: jax.Array) -> Any:
        options: dict[str, Any] = MASKS[mask]((length, length), ids) | {"implementation": target}
        out, pull_back = jax.vjp(lambda *qkv: splash_attn.dot_product_attention(*qkv, **options), q, k, v)
        return out, pull_back(out)

    kind, cores, platform = TARGETS[target]
    q, k = (jax.ShapeDtypeStruct((1, length, heads, HEAD_DIM), jnp.bfloat16) for heads in (Q_HEADS, KV_HEADS))
    device = jax.sharding.AbstractDevice(kind, cores, platform.replace("cuda", "gpu"))
    mesh = jax.sharding.AbstractMesh((1,), ("x",), (jax.sharding.AxisType.Auto,), abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(both_passes).trace(q, k, k, jax.ShapeDtypeStruct((1, length), jnp.int32))
        traced.lower(lowering_platforms=(platform,))


def _peak_mib() -> int:
    """From Linux's /proc, since `getrusage` would count the parent process's peak too."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) // 1024


if __name__ == "__main__":
    started = time.process_time()
    lower(sys.argv[1], int(sys.argv[2]), sys.argv[3])
    print(json.dumps({"seconds": round(time.process_time() - started, 1), "peak_mib": _peak_mib()}))
