"""Runs a `Program` on a warpgroup's tile of scores."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from splash_attn.backends.gpu.fragments import ROWS
from splash_attn.backends.gpu.mods.threads import Threads, tile_of, tile_type
from splash_attn.backends.gpu.ptx import scalars
from splash_attn.pair_functions.program import OPERATIONS, ROUNDINGS, Program, Step

_SLICE = 16
_FULL_TANH = "full_tanh"
_LINEAR: dict[str, Callable[..., Any]] = {"add": operator.add, "sub": operator.sub, "neg": operator.neg}
_WITHOUT_CALLS = {"div": "div.full.f32", "sqrt": "sqrt.approx.f32", "rsqrt": "rsqrt.approx.f32"}
"""Good to two units in the last place. The rounded forms call a subroutine, which would serialise WGMMA."""


@dataclasses.dataclass(frozen=True)
class Ramp:
    """Integers that change by a constant from row to row and from column to column, as positions do.

    Sums of them cost one instruction a tile, and a thread computes each of its distinct values once.
    """

    threads: Threads
    width: int
    first: jax.Array
    """Each thread's first value."""
    per_row: int
    per_column: int

    def astype(self, dtype: Any) -> Any:
        return self if dtype == np.int32 else self.tile(dtype)

    def tile(self, dtype: Any = np.int32) -> jax.Array:
        """A `Program` asks for floats only where they hold these integers exactly."""
        first = self.first.astype(dtype)
        plus = functools.cache(lambda step: first + step if step else first)
        return self.threads.join(
            lambda down, across: plus(down * self.per_row + across * self.per_column), self.width
        )


def evaluator(
    program: Program, score: Any, read_term: Callable[[int], Any], threads: Threads, width: int
) -> Callable[[int], jax.Array]:
    """As `Program.evaluator`, but every result is a whole tile. A term is a tile or a `Ramp`."""

    def as_tile(value: Any) -> jax.Array:
        if isinstance(value, Ramp):
            return value.tile()
        if isinstance(value, np.bool_):
            return as_tile(np.int32(value)) != 0
        if isinstance(value, np.number):
            return plgpu.layout_cast(jnp.full((ROWS, width), value), plgpu.Layout.WGMMA)
        return value

    def apply(name: str, *values: Any) -> Any:
        if name in _LINEAR and all(isinstance(value, Ramp | np.int32) for value in values):
            parts = ((x.first, x.per_row, x.per_column) if isinstance(x, Ramp) else (x, 0, 0) for x in values)
            return Ramp(threads, width, *map(_LINEAR[name], *parts))
        if name == "div" and isinstance(values[1], np.float32) and 2**-100 < abs(values[1]) < 2**100:
            return as_tile(values[0]) * (1 / values[1])
        tiles = list(map(as_tile, values))
        if name == "log1p":
            return _log1p(tiles[0], functools.partial(apply, "div"))
        if name == _FULL_TANH:
            return _tanh(tiles[0], functools.partial(apply, "div"))
        if name in ROUNDINGS and not threads.interpret:
            return tiles[0].astype(jnp.float32).astype(ROUNDINGS[name]).astype(jnp.float32)
        if name in _WITHOUT_CALLS and not threads.interpret:
            return _instruction(_WITHOUT_CALLS[name], *tiles)
        return OPERATIONS[name](*tiles)

    operations = {name: functools.partial(apply, name) for name in (*OPERATIONS, _FULL_TANH)}
    value_of = _with_full_tanh(program).evaluator(score, read_term, operations)
    return lambda step: as_tile(value_of(step))


def in_slices(
    program: Program,
    scores: jax.Array,
    read_term: Callable[[int], Any],
    threads: Threads,
    steps: Sequence[int],
) -> list[jax.Array]:
    """The tiles of these steps, a few columns at a time, so that a long function's other steps stay small."""
    read_whole = functools.cache(read_term)

    def sliced(value: Any, left: int) -> Any:
        if isinstance(value, Ramp):
            return dataclasses.replace(value, width=_SLICE, first=value.first + left * value.per_column)
        return value[:, left : left + _SLICE]

    def evaluate(left: int) -> list[jax.Array]:
        value_of = evaluator(
            program, sliced(scores, left), lambda n: sliced(read_whole(n), left), threads, _SLICE
        )
        return lax.optimization_barrier(list(map(value_of, steps)))

    slices = map(evaluate, range(0, scores.shape[1], _SLICE))
    return [lax.concatenate(parts, 1) for parts in zip(*slices, strict=True)]


def _log1p(x: jax.Array, divide: Callable[[jax.Array, jax.Array], jax.Array]) -> jax.Array:
    """Near 0, adds back what rounding `1 + x` lost."""
    rounded = 1 + x
    return jnp.log(rounded) + jnp.where(abs(x) < 0.5, divide(x - (rounded - 1), rounded), 0.0)


def _with_full_tanh(program: Program) -> Program:
    """The hardware's `tanh` has 11 bits. A 16-bit call's scores have no more, but its terms have 24."""

    def needs_all_bits(step: Step) -> bool:
        return step.operation == "tanh" and all(
            x.operation != "score" for x in program.steps_behind(*step.arguments)
        )

    steps = (step._replace(operation=_FULL_TANH) if needs_all_bits(step) else step for step in program.steps)
    return dataclasses.replace(program, steps=tuple(steps))


def _tanh(x: jax.Array, divide: Callable[[Any, jax.Array], jax.Array]) -> jax.Array:
    square = x * x
    taylor = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return jnp.where(abs(x) < 0.3, taylor, 1 - divide(np.float32(2), jnp.exp(2 * x) + 1))


def _instruction(name: str, *tiles: jax.Array) -> jax.Array:
    text = f"{name} {', '.join(f'${number}' for number in range(len(tiles) + 1))};"

    def apply(_: Any, tiles: list[Any]) -> Any:
        arguments = zip(*map(scalars, tiles), strict=True)
        results = [llvm.inline_asm(ir.F32Type.get(), x, text, "=f" + ",f" * len(x)) for x in arguments]
        return tile_of(results, jnp.float32)

    result = tile_type(tiles[0].shape[1], jnp.float32)
    return plgpu.inline_mgpu(arg_types=([plgpu.Layout.WGMMA] * len(tiles),), return_type=result)(apply)(
        list(tiles)
    )
