"""Times the way from a mask to its block schedules, on the host, beside JAX's splash.

python -m benchmarks.schedule          # ours, in seconds
python -m benchmarks.schedule --jax    # JAX's too, which takes minutes
python -m benchmarks.schedule --long   # instead, the whole of lowering, at 1M and 10M tokens
"""

from __future__ import annotations

import argparse
import functools
import itertools
import json
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

import splash_attn
from benchmarks import long_lowering
from splash_attn.masks import schedule
from splash_attn.masks.lowering import to_pattern

BLOCK, HEADS = 512, 32
CASES = [
    ("causal", 2**13),
    ("causal", 2**15),
    ("causal", 2**17),
    ("causal", 2**20),
    ("causal & window", 2**20),
    ("chunked", 2**20),
    ("a window for each head", 2**14),
]
LONGEST_FOR_JAX = 2**17
LONG = (10**6, 10**7)


def build_mask(package: Any, name: str, length: int) -> Any:
    masks, shape = package.splash_attention_mask, (length, length)
    if name == "a window for each head":
        return masks.MultiHeadMask([masks.LocalMask(shape, (256 * head, 0), 0) for head in range(HEADS)])
    mask = masks.ChunkedCausalMask(shape, 8192) if name == "chunked" else masks.CausalMask(shape)
    if name == "causal & window":
        mask &= masks.LocalMask(shape, (4095, 4095), 0)
    return masks.MultiHeadMask([mask] * HEADS)


def ours(name: str, length: int) -> None:
    """Both orders of the tiles: the forward pass's and the backward's."""
    pattern = to_pattern(build_mask(splash_attn, name, length))
    schedule.schedule_by_query(pattern, BLOCK, BLOCK)
    schedule.schedule_by_key(pattern, BLOCK, BLOCK)


def theirs(name: str, length: int) -> None:
    """JAX builds the same two when it makes a kernel with a fused backward."""
    from jax.experimental.pallas.ops.tpu import splash_attention

    sizes = splash_attention.BlockSizes(BLOCK, BLOCK, BLOCK, BLOCK, BLOCK, BLOCK, use_fused_bwd_kernel=True)
    splash_attention.make_splash_mha_single_device(
        build_mask(splash_attention, name, length), block_sizes=sizes
    )


def cpu_seconds(work: Callable[[], None], repeats: int) -> float:
    def once() -> float:
        started = time.process_time()
        work()
        return time.process_time() - started

    return round(statistics.median(once() for _ in range(repeats)), 4)


def schedules(with_jax: bool) -> list[dict[str, Any]]:
    if with_jax:
        theirs("causal", BLOCK)  # Keeps its imports and JAX's start-up out of the first timing.

    print(f"{'mask':<24}{'tokens':>10}{'ours, s':>10}{'JAX, s':>10}")
    rows = []
    for name, length in CASES:
        seconds = cpu_seconds(functools.partial(ours, name, length), repeats=5)
        is_compared = with_jax and length <= LONGEST_FOR_JAX
        # Once only, because JAX caches its schedules.
        jax_seconds = cpu_seconds(functools.partial(theirs, name, length), repeats=1) if is_compared else None
        rows.append({"mask": name, "tokens": length, "seconds": seconds, "jax_seconds": jax_seconds})
        print(f"{name:<24}{length:>10}{seconds:>10.4f}{jax_seconds or '-':>10}", flush=True)
    return rows


def long_calls() -> list[dict[str, Any]]:
    print(f"{'mask':<24}{'tokens':>10}{'target':>10}{'CPU s':>10}{'peak MiB':>10}")
    rows = []
    for name, length, target in itertools.product(long_lowering.MASKS, LONG, long_lowering.TARGETS):
        found = long_lowering.measure(name, length, target)
        rows.append({"mask": name, "tokens": length, "target": target, **found})
        print(f"{name:<24}{length:>10}{target:>10}{found['seconds']:>10}{found['peak_mib']:>10}", flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jax", action="store_true", help=f"time JAX's too, up to {LONGEST_FOR_JAX} tokens")
    parser.add_argument(
        "--long", action="store_true", help="lower very long calls instead, which takes minutes"
    )
    parser.add_argument("--out", type=Path, help="write the results here as JSON")
    arguments = parser.parse_args()
    results: dict[str, Any] = {"jax": jax.__version__, "cpu": platform.machine(), "clock": "process CPU time"}
    if arguments.long:
        results |= {"rows": long_calls()}
    else:
        results |= {"block": BLOCK, "heads": HEADS, "rows": schedules(arguments.jax)}
    if arguments.out:
        arguments.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
