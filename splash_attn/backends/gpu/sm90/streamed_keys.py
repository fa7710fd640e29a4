"""The pipelines of the forward and dq kernels, in which keys and values stream past resident queries."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax

from splash_attn.backends.gpu.mods.scorer import Scorer
from splash_attn.backends.gpu.operands import Corner, Operand
from splash_attn.backends.gpu.query_rows import Queries
from splash_attn.backends.gpu.sm90 import streamed_terms
from splash_attn.backends.gpu.sm90.config.plan import HopperPlan
from splash_attn.backends.gpu.sm90.isa.pipeline import Pipeline, copies_per_slot
from splash_attn.backends.gpu.sm90.persistent import Queue, make_queue
from splash_attn.backends.gpu.smem import Matrix
from splash_attn.backends.gpu.tile_scheduler import Item


class Scratch(NamedTuple):
    queue: Queue
    keys: Pipeline
    values: Any
    """A `Pipeline`, or None for latent values."""
    staging: Matrix
    terms: Pipeline | None

    @classmethod
    def of(cls, plan: HopperPlan) -> Scratch:
        buffers = plan.buffers()
        keys, *values = (
            Pipeline.of(tiles, readers=plan.warpgroups, writers=copies_per_slot(tiles) * plan.pages_per_tile)
            for tiles in buffers["streamed"]
        )
        terms = streamed_terms.pipeline_of(plan)
        return cls(make_queue(plan), keys, next(iter(values), None), buffers["staging"], terms)

    @property
    def streamed(self) -> list[Pipeline]:
        """The pipelines that move on by one slot at each step. The first always has room for the output."""
        return list(filter(None, (self.values, self.keys, self.terms)))

    def open(self) -> None:
        for pipe in self.streamed:
            pipe.open()


def resident_corners(plan: HopperPlan, item: Item, operand: Operand) -> list[Corner]:
    return [Queries.of(plan, item, block).corner(operand) for block in range(plan.row_blocks)]


def load_terms(scorer: Scorer, scratch: Scratch, item: Item, slot: jax.Array, column: jax.Array) -> None:
    if scratch.terms is not None:
        places = [Queries.of(scorer.plan, item, block).place for block in range(scorer.plan.row_blocks)]
        streamed_terms.load(scratch.terms, scorer, slot, places, column)
