"""How warpgroups hand tiles to one another, and to the copy engine."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.backends.hopper import ptx
from splash_attn.backends.hopper.plan import ROWS, Plan

type Ref = Any

FIRST_SLOT: Any = np.int32(0)
_ASSISTANT_REGISTERS = 64
_FIRST_FREE_BARRIER = 8  # Mosaic takes barrier 0, and one more for each warpgroup.


class Ring(NamedTuple):
    """Slots of shared memory that writers fill and readers empty, each side keeping its own place."""

    buffers: Sequence[Ref]
    full: Ref
    empty: Ref

    @classmethod
    def of(cls, buffers: Sequence[Any], *, writers: int, readers: int) -> Ring:
        """The ring's scratch types. Each copy into a slot counts as a writer."""
        slots = buffers[0].shape[0]
        full, empty = (plgpu.Barrier(num_arrivals=count, num_barriers=slots) for count in (writers, readers))
        return cls(buffers, full, empty)

    @property
    def slots(self) -> int:
        return self.buffers[0].shape[0]

    def after(self, slot: jax.Array) -> jax.Array:
        return lax.select(slot == self.slots - 1, FIRST_SLOT, slot + 1)

    def open(self) -> None:
        """Every reader calls this first, so that writers need no special first lap."""
        for slot in range(self.slots):
            self.release(slot)

    def reserve(self, slot: jax.Array) -> None:
        plgpu.barrier_wait(self.empty.at[slot])

    def load(self, slot: jax.Array, *sources: Ref) -> jax.Array:
        """Starts one copy into each buffer as soon as `slot` is free, and returns the next slot."""
        self.reserve(slot)
        for source, buffer in zip(sources, self.buffers, strict=True):
            plgpu.copy_gmem_to_smem(source, buffer.at[slot], self.full.at[slot])
        return self.after(slot)

    def publish(self, slot: jax.Array) -> None:
        plgpu.barrier_arrive(self.full.at[slot])

    def wait(self, slot: jax.Array) -> list[Ref]:
        plgpu.barrier_wait(self.full.at[slot])
        return self.at(slot)

    def at(self, slot: jax.Array) -> list[Ref]:
        return [buffer.at[slot] for buffer in self.buffers]

    def afresh(self, slot: jax.Array) -> list[Ref]:
        """As `at`, inside a loop: otherwise each address in the tiles is hoisted into a register."""
        return self.at(lax.optimization_barrier(slot))

    def release(self, slot: jax.Array | int) -> None:
        plgpu.barrier_arrive(self.empty.at[slot])


@dataclasses.dataclass(frozen=True)
class Turns:
    """Warpgroups issue their matrix products in rotation, so that one's softmax hides behind another's."""

    warpgroup: jax.Array
    count: int

    @classmethod
    def start(cls, plan: Plan, warpgroup: jax.Array) -> Turns:
        # With one stage, the warpgroup whose turn it is would wait for a slot that the next must free.
        turns = cls(warpgroup, 1 if plan.interpret or plan.stages == 1 else plan.warpgroups)
        if turns.count > 1:
            pl.when(warpgroup == turns.count - 1)(turns.give)
        return turns

    def take(self) -> None:
        if self.count > 1:
            ptx.pair_barrier("sync", _FIRST_FREE_BARRIER + self.warpgroup)

    def give(self) -> None:
        if self.count > 1:
            following = lax.select(self.warpgroup == self.count - 1, np.int32(0), self.warpgroup + 1)
            ptx.pair_barrier("arrive", _FIRST_FREE_BARRIER + following)


def specialise(
    plan: Plan,
    copy: Callable[[], None],
    compute: Callable[[jax.Array], None],
    assist: Callable[[], None] | None = None,
) -> None:
    """Runs `compute` on the plan's warpgroups, `copy` on one warp of the next, and `assist` on one more.

    Registers move between warpgroups only if the assembler sees each role as one branch of a single choice.
    """
    warpgroup = lax.axis_index("warpgroup")

    def role(work: Callable[[], None], registers: int, action: Any) -> None:
        if plan.warpgroups > 1:
            plgpu.set_max_registers(registers, action=action)
        work()
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def copy_on_one_warp() -> None:
        plgpu.warp_map(lambda warp: pl.when(warp == 0)(copy))

    def lend_registers() -> None:
        copier = functools.partial(role, copy_on_one_warp, 24 if plan.warpgroups == 2 else 32, "decrease")
        if assist is None:
            return copier()
        return lax.cond(
            warpgroup == plan.warpgroups, copier, lambda: role(assist, _ASSISTANT_REGISTERS, "decrease")
        )

    computer = functools.partial(role, lambda: compute(warpgroup), plan.register_limit, "increase")
    lax.cond(warpgroup < plan.warpgroups, computer, lend_registers)


def accumulator(columns: int) -> Any:
    return plgpu.ACC((ROWS, columns), jnp.float32)


def overwrite(plan: Plan, total: Ref, value: jax.Array) -> None:
    """The interpreter knows only plain stores to an accumulator, and the compiler only its own kind."""
    if plan.interpret:
        jax.ref.set(total, ..., value)
    else:
        total[...] = value


def store(plan: Plan, staging: Ref, *results: tuple[jax.Array, Ref], add: bool = False) -> None:
    """Sends each `(value, destination)` to global memory, a few columns at a time through `staging`."""
    slots, _, width = staging.shape
    pieces = [(value, to, left) for value, to in results for left in range(0, value.shape[1], width)]
    for number, (value, destination, left) in enumerate(pieces):
        out_of_step = number == 0 and len(pieces) % slots
        piece = value[:, left : left + width], destination.at[:, pl.ds(left, width)]
        send(plan, staging.at[number % slots], piece, in_flight=0 if out_of_step else slots - 1, add=add)


def send(plan: Plan, slot: Ref, result: tuple[jax.Array, Ref], *, in_flight: int, add: bool) -> None:
    """Copies or adds through `slot`, which none of the last `in_flight` copies may have used."""
    value, destination = result
    if add and plan.interpret:  # The interpreter has no adding copy, and runs one block at a time.
        destination[...] += value
        return
    plgpu.wait_smem_to_gmem(in_flight, wait_read_only=True)
    slot[...] = value.astype(slot.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(slot, destination, reduction_op="add" if add else None)
