"""What is settled about a context-parallel call before it runs."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax

from splash_attn.core.backend import Inputs
from splash_attn.dispatch.choice import Options
from splash_attn.masks.pattern import Pattern, SegmentIds
from splash_attn.sharding.balance import SequenceSplit
from splash_attn.sharding.placement import Axes, Placement


@dataclasses.dataclass(frozen=True)
class Plan:
    pattern: Pattern
    """The band and fixed masks of the whole sequence, in its original order."""
    axes: Axes
    """The mesh axes that split the sequence."""
    split: SequenceSplit
    placement: Placement
    options: Options


class Shard(NamedTuple):
    """One device's arrays, shaped as those of `Inputs`."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    segments: SegmentIds | None
    sinks: jax.Array | None

    def under(self, pattern: Pattern) -> Inputs:
        return Inputs(
            self.q, self.k, self.v, dataclasses.replace(pattern, segments=self.segments), self.sinks
        )
