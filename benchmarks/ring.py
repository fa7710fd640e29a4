"""Context parallelism over 1,048,576 tokens, compiled for v5p meshes with no chip attached.

Reports each chip's HBM, the bytes that it sends, how many transfers have a kernel to hide behind, and how
evenly the live tiles are shared. Nothing is timed.

    python -m benchmarks.ring
"""

from __future__ import annotations

import argparse
import json
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies
from jax.extend.core import jaxprs_in_params

import splash_attn
from splash_attn.masks.pattern import Band, Pattern
from splash_attn.masks.schedule import schedule_by_query
from splash_attn.sharding.balance import SequenceSplit
from splash_attn.sharding.blocks import shard_blocks
from tuner.offline import compiler
from tuner.offline.compiler import hbm_bytes

TOPOLOGIES = {4: "v5p:2x2x1", 8: "v5p:2x2x2", 16: "v5p:2x2x4"}
TOKENS, Q_HEADS, KV_HEADS, HEAD_DIM, TILE = 1 << 20, 32, 8, 128, 1024
VARIANTS: dict[str, dict[str, Any]] = {
    "ring": {"strategy": "ring", "balanced": True},
    "all_gather": {"strategy": "all_gather", "balanced": True},
    "ring, window 4096": {"strategy": "ring", "local_window_size": (4095, 0)},
}
RUNS = [
    ("ring", 4),
    ("ring", 8),
    ("ring", 16),
    ("all_gather", 16),
    ("ring, window 4096", 16),
]
SIZES = splash_attn.BlockSizes(
    TILE, 8192, 512, TILE, 8192, 512, use_fused_bwd_kernel=True, heads_per_step=1, heads_per_step_bwd=1
)
"""One head a step compiles quickly, and takes the same HBM."""
RESULTS = Path(__file__).parent / "results" / "ring.json"
GIB = 1 << 30


def trace_step(chips: int, tokens: int = TOKENS, **options: Any) -> Any:
    """One causal forward and backward pass."""
    devices = topologies.get_topology_desc(TOPOLOGIES[chips], "tpu").devices
    sharding = jax.NamedSharding(jax.make_mesh((chips,), ("seq",), devices=devices), jax.P(None, "seq"))
    q, kv = (
        jax.ShapeDtypeStruct((1, tokens, heads, HEAD_DIM), jnp.bfloat16, sharding=sharding)
        for heads in (Q_HEADS, KV_HEADS)
    )

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return splash_attn.context_parallel_attention(q, k, v, axis_name="seq", is_causal=True, **options)

    def step(q: jax.Array, k: jax.Array, v: jax.Array, d_out: jax.Array) -> Any:
        out, pull_back = jax.vjp(attend, q, k, v)
        return out, pull_back(d_out)

    return jax.jit(step).trace(q, kv, kv, q)


def bytes_sent(jaxpr: Any, chips: int) -> int:
    """By one chip, if a gather or a scatter goes round a ring too."""
    copies = {"ppermute": 1, "all_gather": chips - 1, "reduce_scatter": (chips - 1) / chips}
    total = 0.0
    for equation in jaxpr.eqns:
        if (name := equation.primitive.name) in copies:
            total += copies[name] * sum(x.aval.size * x.aval.dtype.itemsize for x in equation.invars)
        elif name != "pallas_call":
            inner = sum(bytes_sent(body, chips) for body in jaxprs_in_params(equation.params))
            total += inner * (equation.params["length"] if name == "scan" else 1)
    return round(total)


def overlapped_transfers(hlo: str) -> tuple[int, int]:
    """Of the scheduled program's neighbour transfers, those in flight during a kernel, and all of them."""
    lines = hlo.splitlines()
    starts = {
        m[1]: i
        for i, line in enumerate(lines)
        if (m := re.search(r"(%\S+) = .* collective-permute-start\(", line))
    }
    spans = [
        lines[starts[m[1]] : i]
        for i, line in enumerate(lines)
        if (m := re.search(r" collective-permute-done\((%[^)]+)\)", line))
    ]
    return sum(any("tpu_custom_call" in x or " conditional(" in x for x in span) for span in spans), len(
        spans
    )


def live_tiles(chips: int, balanced: bool, tokens: int = TOKENS) -> list[int]:
    """For each shard and one head, from the schedules of the blocks that the ring runs."""
    blocks = shard_blocks(Pattern(tokens, tokens, Band(high=0)), SequenceSplit(chips, balanced))
    schedules = [[schedule_by_query(b.pattern, TILE, TILE) for b in row if b is not None] for row in blocks]
    return [int(np.sum([schedule.live_tiles for schedule in row])) for row in schedules]


def measure(name: str, chips: int) -> dict[str, Any]:
    traced = trace_step(chips, block_sizes=SIZES, **VARIANTS[name])
    compiled = traced.lower().compile()
    overlapped, transfers = overlapped_transfers(compiled.as_text())
    row = {"hbm_bytes": hbm_bytes(compiled), "bytes_sent": bytes_sent(traced.jaxpr, chips)}
    hidden = f"{overlapped} of {transfers}" if transfers else ""
    print(
        f"{name:18} {chips:5} {row['hbm_bytes'] / GIB:9.2f} {row['bytes_sent'] / GIB:9.2f} {hidden:>11}",
        flush=True,
    )
    return {"variant": name, "chips": chips, **row, "transfers": transfers, "overlapped": overlapped}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--chips", type=int, nargs="+", choices=TOPOLOGIES, default=list(TOPOLOGIES))
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()
    compiler.enter()
    print(f"{'':18} chips   HBM GiB  sent GiB  overlapped")
    steps = [measure(name, chips) for name, chips in RUNS if chips in args.chips]
    balance = []
    for chips in args.chips:
        for balanced in (False, True):
            tiles = live_tiles(chips, balanced)
            balance.append({"chips": chips, "balanced": balanced, "fewest": min(tiles), "most": max(tiles)})
            spread = (max(tiles) - min(tiles)) / max(tiles)
            print(f"{chips:2} chips, {balanced=}: {min(tiles)} to {max(tiles)} live tiles ({spread:.1%})")
    shape = {"tokens": TOKENS, "q_heads": Q_HEADS, "kv_heads": KV_HEADS, "head_dim": HEAD_DIM, "tile": TILE}
    versions = {name: metadata.version(name) for name in ("jax", "libtpu")}
    results = {"shape": shape, "versions": versions, "steps": steps, "live_tiles": balance}
    args.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
