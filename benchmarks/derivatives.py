"""Times forward mode and a Hessian-vector product on a GPU, by the device's own clock.

    python -m benchmarks.derivatives [--only dit-full hvp-4k]

A `jvp` has tangents for q, k and v, and is set against our forward pass. A Hessian-vector product is `jvp` of
`grad`, by all three, and is set against `jax.nn.dot_product_attention`'s default where that fits.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

import splash_attn
from benchmarks import gpu_jax_calls
from benchmarks.gpu_attention import milliseconds
from benchmarks.workloads import MODELS, WORKLOADS, Workload

TANGENTS = {name: (WORKLOADS | MODELS)[name] for name in ("dit-full", "llama-causal", "vit-197")}
PRODUCTS = {"hvp-4k": Workload(4, 4096, 16, 16, 128, 128), "hvp-64k": Workload(1, 65536, 4, 4, 128, 128)}
MOST_PAIRS = 2**31
"""JAX's default keeps several float32 arrays of this many."""

type Arrays = Sequence[jax.Array]


def forward(attention: Callable[..., Any], arrays: Arrays, tangents: Arrays) -> Any:
    return attention(*arrays)


def jvp(attention: Callable[..., Any], arrays: Arrays, tangents: Arrays) -> Any:
    return jax.jvp(attention, arrays, tangents)


def hessian_vector_product(attention: Callable[..., Any], arrays: Arrays, tangents: Arrays) -> Any:
    gradient = jax.grad(lambda *qkv: jnp.square(attention(*qkv).astype(jnp.float32)).sum(), (0, 1, 2))
    return jax.jvp(gradient, arrays, tangents)[1]


def draw(w: Workload) -> tuple[Arrays, Arrays]:
    """q, k and v, and their tangents."""
    drawn = jax.random.normal(jax.random.key(0), (6, w.seq, w.q_heads, w.head_dim), w.dtype)
    heads = (w.q_heads, w.kv_heads, w.kv_heads) * 2
    arrays = [jnp.tile(drawn[i, :, :count], (w.batch, 1, 1, 1)) for i, count in enumerate(heads)]
    return arrays[:3], arrays[3:]


def lowered(name: str) -> list[Any]:
    """The programs that draw the arguments, that is timed, and that it is set against, if any."""
    w, ours = (TANGENTS | PRODUCTS)[name], splash_attn.dot_product_attention
    timed: list[Any] = [(jvp, ours), (forward, ours)]
    if name in PRODUCTS:
        fits = w.batch * w.q_heads * w.seq**2 <= MOST_PAIRS
        timed = [(hessian_vector_product, x) for x in (ours, jax.nn.dot_product_attention)[: 1 + fits]]
    arguments = jax.jit(functools.partial(draw, w)).lower()
    programs = (functools.partial(run, functools.partial(x, is_causal=w.causal)) for run, x in timed)
    return [arguments, *(jax.jit(program).lower(*arguments.out_info) for program in programs)]


def row(name: str, arguments: Any, *programs: Any) -> str:
    given, clock = arguments(), gpu_jax_calls.kernel_milliseconds
    jax.block_until_ready([program(*given) for program in programs])
    ours, *other = (milliseconds(functools.partial(x, *given), gpu_jax_calls.wait, clock) for x in programs)
    memory = [f"{x.memory_analysis().temp_size_in_bytes / 2**20:,.0f} MiB" for x in programs]
    if name in TANGENTS:
        return f"{name}: jvp {ours:.3f} ms, forward {other[0]:.3f} ms, ratio {ours / other[0]:.2f}"
    theirs = f"{other[0]:.1f} ms in {memory[1]}, ratio {ours / other[0]:.2f}" if other else "does not fit"
    return f"{name}: ours {ours:.1f} ms in {memory[0]}, jax.nn {theirs}"


def main() -> None:
    names = [*TANGENTS, *PRODUCTS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="NAME")
    chosen = parser.parse_args().only
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}", flush=True)
    # XLA tunes its products on the card as it compiles, so nothing is timed until a group has compiled.
    for group in (TANGENTS, PRODUCTS):
        with ThreadPoolExecutor() as pool:
            compiling = {x: [pool.submit(each.compile) for each in lowered(x)] for x in group if x in chosen}
        for name, programs in compiling.items():
            print(row(name, *(program.result() for program in programs)), flush=True)


if __name__ == "__main__":
    main()
