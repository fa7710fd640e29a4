"""Refits the costs by which Hopper's default forward sizes are ranked: `python -m benchmarks.hopper_costs`.

It times dense attention on the attached card, and prints values for `gpu/sm90/config/default_sizes.py`.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import splash_attn
from benchmarks import gpu_attention, gpu_jax_calls
from splash_attn.backends.gpu import sm90
from splash_attn.backends.gpu.fragments import ROWS
from splash_attn.backends.gpu.sm90.config import default_sizes
from splash_attn.backends.gpu.sm90.config.default_sizes import ForwardCosts
from splash_attn.core.backend import Kernel, Problem

KEYS, WAVES = 4096, 4


class Sample(NamedTuple):
    keeps_max: bool
    warpgroups: int
    head_dim: int
    block_kv: int

    @property
    def sizes(self) -> splash_attn.BlockSizes:
        return splash_attn.BlockSizes(self.warpgroups * ROWS, self.block_kv, heads_per_step=1)

    @property
    def problem(self) -> Problem:
        """Every SM gets the same number of items. Asking for the largest logit makes the kernel track it."""
        heads, dims = default_sizes.MULTIPROCESSORS, (self.head_dim, self.head_dim)
        shape = 1, WAVES * self.sizes.block_q, KEYS, heads, heads, *dims
        return Problem(*shape, "bfloat16", KEYS, returns_max_logit=not self.keeps_max)

    def shapes(self) -> list[tuple[int, ...]]:
        return [(1, n, self.problem.q_heads, self.head_dim) for n in (self.problem.q_len, KEYS, KEYS)]

    def compiled(self) -> Any:
        options: dict[str, Any] = {"block_sizes": self.sizes, "return_max_logits": not self.keeps_max}
        attention = functools.partial(splash_attn.dot_product_attention, implementation="hopper", **options)
        return (
            jax.jit(attention)
            .lower(*(jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in self.shapes()))
            .compile()
        )

    def keys_paid(self, step_keys: int) -> int:
        """For each 64 queries on one SM, with the starts of the steps and the items."""
        return (
            WAVES
            * self.warpgroups
            * (KEYS // self.block_kv * (self.block_kv + step_keys) + default_sizes.ITEM_KEYS)
        )


@functools.cache
def normal(shape: tuple[int, ...]) -> jax.Array:
    return jax.random.normal(jax.random.key(0), shape, jnp.bfloat16)


def nanoseconds(sample: Sample, program: Any) -> float:
    call = functools.partial(program, *map(normal, sample.shapes()))
    return 1e6 * gpu_attention.milliseconds(call, gpu_jax_calls.wait, gpu_jax_calls.kernel_milliseconds)


def fit(times: dict[Sample, float], step_keys: int) -> ForwardCosts:
    """A line in the head dims for each count of warpgroups, above the best rate that any sample reached."""
    per_key = {sample: time / sample.keys_paid(step_keys) for sample, time in times.items()}
    lines = {}
    for count in {sample.warpgroups for sample in times}:
        dims, costs = np.array([(2 * x.head_dim, y) for x, y in per_key.items() if x.warpgroups == count]).T
        rate, base = np.polyfit(dims, costs, 1)
        lines[count] = round(float(base), 1), round(float(rate), 4)
    return ForwardCosts(lines, round(min(y / (2 * x.head_dim) for x, y in per_key.items()), 4), step_keys)


def errors(times: dict[Sample, float], costs: ForwardCosts) -> np.ndarray:
    def predicted(x: Sample) -> float:
        return costs.per_key(x.warpgroups, 2 * x.head_dim) * x.keys_paid(costs.step_keys)

    return abs(np.array([predicted(sample) / time for sample, time in times.items()]) - 1)


def main() -> None:
    samples = itertools.starmap(
        Sample, itertools.product((False, True), range(1, 5), (32, 64, 128), (64, 128))
    )
    valid = {x for x in samples if sm90.why_invalid(Kernel.FORWARD, x.sizes, x.problem, "h100") is None}
    programs = {sample: sample.compiled() for sample in sorted(valid)}
    times = {sample: nanoseconds(sample, program) for sample, program in programs.items()}
    for name, keeps_max in ("TRACKING_MAX", False), ("KEEPING_MAX", True):
        own = {sample: time for sample, time in times.items() if sample.keeps_max == keeps_max}
        fits = [fit(own, step_keys) for step_keys in range(0, 48, 4)]
        best = fits[int(np.argmin([errors(own, costs).mean() for costs in fits]))]
        print(f"{name} = {best}")
        for label, costs in ("these", best), ("the present ones", getattr(default_sizes, name)):
            found = errors(own, costs)
            print(f"  {label} err by {found.mean():.1%}, and by {found.max():.1%} at worst")


if __name__ == "__main__":
    main()
