"""How warpgroups hand tiles to one another, and to TMA."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.backends.gpu import ptx
from splash_attn.backends.gpu.operands import Corner
from splash_attn.backends.gpu.sm90.config.plan import HopperPlan
from splash_attn.backends.gpu.smem import PANEL, Matrix, Ref, part_of
from splash_attn.support.rounding import tile_count

type Source = Corner | list[Corner] | Ref | Callable[[Ref], None]
"""What TMA copies to a matrix, to each of its `pieces` or to a plain buffer. Or a function that writes it."""

FIRST_SLOT: Any = np.int32(0)
_FIRST_FREE_BARRIER = 8  # Mosaic takes barrier 0, and one more for each warpgroup.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Slots of shared memory that writers fill and readers empty, each side keeping its own place."""

    buffers: Sequence[Any]
    """Each is a `Matrix` or a ref, and leads with the slots."""
    full: Ref
    empty: Ref
    writers: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, buffers: Sequence[Any], *, readers: int, writers: int | None = None) -> Pipeline:
        """Its scratch types. Without `writers` TMA fills it, and each of its copies counts as one."""
        slots, writers = jax.tree.leaves(buffers)[0].shape[0], writers or copies_per_slot(buffers)
        full, empty = (plgpu.Barrier(num_arrivals=count, num_barriers=slots) for count in (writers, readers))
        return cls(buffers, full, empty, writers)

    @property
    def slots(self) -> int:
        return jax.tree.leaves(self.buffers)[0].shape[0]

    def after(self, slot: jax.Array) -> jax.Array:
        return lax.select(slot == self.slots - 1, FIRST_SLOT, slot + 1)

    def slot_for(self, slot: jax.Array) -> jax.Array:
        """In a pipeline that has as many slots as the one it feeds, or else one."""
        return FIRST_SLOT if self.slots == 1 else slot

    def open(self) -> None:
        """Every reader calls this first, so that writers need no special first lap."""
        for slot in range(self.slots):
            self.release(slot)

    def reserve(self, slot: jax.Array) -> None:
        plgpu.barrier_wait(self.empty.at[slot])

    def load(self, slot: jax.Array, *sources: Source) -> jax.Array:
        """Starts to fill each buffer as soon as `slot` is free, and returns the next slot."""
        self.reserve(slot)
        self.fill(slot, sources)
        return self.after(slot)

    def fill(self, slot: jax.Array, sources: Sequence[Source]) -> None:
        for source, buffer in zip(sources, self.at(slot), strict=True):
            if callable(source):
                source(buffer)
                self.publish(slot)
                continue
            for window, panel in copies(source, buffer):
                plgpu.copy_gmem_to_smem(window, panel, self.full.at[slot])

    def publish(self, slot: jax.Array) -> None:
        plgpu.barrier_arrive(self.full.at[slot])

    def skip(self, slot: jax.Array) -> None:
        """Hands `slot` to the readers with nothing in it, to keep in step with another pipeline."""
        self.reserve(slot)
        self.leave_empty(slot)

    def leave_empty(self, slot: jax.Array) -> None:
        """In place of `fill`."""
        for _ in range(self.writers):
            self.publish(slot)

    def wait(self, slot: jax.Array) -> list[Any]:
        plgpu.barrier_wait(self.full.at[slot])
        return self.at(slot)

    def at(self, slot: jax.Array) -> list[Any]:
        return [part_of(buffer, slot) for buffer in self.buffers]

    def release(self, slot: jax.Array | int) -> None:
        plgpu.barrier_arrive(self.empty.at[slot])

    def pass_over(self, slot: jax.Array) -> None:
        self.wait(slot)
        self.release(slot)


def copies(source: Source, buffer: Any) -> list[tuple[Ref, Ref]]:
    """The TMA copies that fill one slot's `buffer`."""
    if isinstance(source, list):
        return [
            copy for pair in zip(source, buffer.pieces(len(source)), strict=True) for copy in copies(*pair)
        ]
    if isinstance(source, Corner):
        return [(source.window(part, left, panel.shape), panel) for part, left, panel in buffer.panels()]
    return [(source, buffer)]


def copies_per_slot(buffers: Sequence[Any]) -> int:
    return sum(math.prod(x.ref.shape[1:-2]) if isinstance(x, Matrix) else 1 for x in buffers)


@dataclasses.dataclass(frozen=True)
class PingPong:
    """Warpgroups issue their matrix products in rotation, so that one's softmax hides behind another's."""

    warpgroup: jax.Array
    count: int

    @classmethod
    def start(cls, plan: HopperPlan, warpgroup: jax.Array) -> PingPong:
        turns = cls(warpgroup, plan.warpgroups if plan.ping_pongs else 1)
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


class Assistants(NamedTuple):
    warpgroup: Callable[[], None] | None = None
    spare_warps: Callable[[jax.Array], None] | None = None
    """Runs on warps 1 to 3 of the copying warpgroup, and is given that number."""


def specialise(
    plan: HopperPlan,
    copy: Callable[[], None],
    compute: Callable[[jax.Array], None],
    assist: Assistants = Assistants(),  # noqa: B008
) -> None:
    """Runs `compute` on the plan's warpgroups, `copy` on one warp of the next, and any `Assistants`.

    Registers move between warpgroups only if ptxas sees each role as one branch of a single choice.
    """
    warpgroup, spare = lax.axis_index("warpgroup"), assist.spare_warps

    def role(work: Callable[[], None], registers: int, action: Any) -> None:
        if plan.warpgroups + plan.has_assistant > 1:
            plgpu.set_max_registers(registers, action=action)
        work()
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def copy_on_one_warp() -> None:
        if spare is None:
            plgpu.warp_map(lambda warp: pl.when(warp == 0)(copy))
        else:
            plgpu.warp_map(lambda warp: lax.cond(warp != 0, lambda: spare(warp), copy))

    roles = [functools.partial(role, lambda: compute(warpgroup), plan.register_limit, "increase")]
    for work, registers in zip((copy_on_one_warp, assist.warpgroup), plan.helper_registers, strict=True):
        roles += [functools.partial(role, work, registers, "decrease")] if work else []
    # Mosaic lowers a first branch twice, to learn its types, so an empty one leads.
    lax.switch(lax.max(warpgroup - plan.warpgroups, -1) + 2, [lambda: None, *roles])


def store(staging: Matrix, *results: tuple[jax.Array, Corner], add: bool = False) -> None:
    """Writes or adds each value to global memory."""
    writer = Writer(staging, [value.shape[1] for value, _ in results], add)
    for value, corner in results:
        writer.write(value, corner)


class Writer:
    """Sends values of these `widths` to global memory, in batches of panels that take turns in `staging`."""

    def __init__(self, staging: Matrix, widths: Sequence[int], add: bool) -> None:
        self.staging, self.add, self.sent = staging, add, 0
        slots = staging.ref.shape[0]
        self.batch = min(tile_count(PANEL, staging.width), slots)
        self.turns = slots // self.batch
        self.ends_on_last_turn = (
            sum(tile_count(x, self.batch * staging.width) for x in widths) % self.turns == 0
        )

    def write(self, value: jax.Array, corner: Corner) -> None:
        if self.add and self.staging.interpret:  # It has no adding copy, and runs one block at a time.
            corner.window(0, 0, value.shape)[...] += value
            return
        lefts = range(0, value.shape[1], self.staging.width)
        for batch in itertools.batched(lefts, self.batch):
            in_step = self.sent or self.ends_on_last_turn
            plgpu.wait_smem_to_gmem(self.turns - 1 if in_step else 0, wait_read_only=True)
            slots = [
                self.staging[self.sent % self.turns * self.batch + number] for number in range(len(batch))
            ]
            for slot, left in zip(slots, batch, strict=True):
                slot.write(value[:, left : left + slot.width])
            plgpu.commit_smem()
            for slot, left in zip(slots, batch, strict=True):
                ((window, panel),) = copies(corner._replace(left=corner.left + left), slot)
                plgpu.copy_smem_to_gmem(
                    panel, window, reduction_op="add" if self.add else None, commit_group=left == batch[-1]
                )
            self.sent += 1
