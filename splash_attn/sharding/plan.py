"""What is settled about a context-parallel call before it runs."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from splash_attn.core.options import Options
from splash_attn.masks.pattern import Pattern
from splash_attn.sharding.balance import SequenceSplit
from splash_attn.sharding.placement import MeshAxes, Placement


@dataclasses.dataclass(frozen=True)
class Plan:
    pattern: Pattern
    """The band and fixed masks of the whole sequence, in its original order."""
    axes: MeshAxes
    """The mesh axes that split the sequence."""
    split: SequenceSplit
    placement: Placement
    options: Options

    @property
    def query_chunk(self) -> int:
        return self.split.chunk_length(self.pattern.q_len)

    @property
    def key_chunk(self) -> int:
        return self.split.chunk_length(self.pattern.kv_len)

    def chunks(self, behind: jax.Array | int = 0) -> jax.Array:
        """The numbers of the chunks on this device, or on the one `behind` places before it."""
        shard = (jax.lax.axis_index(self.axes) - behind) % self.split.shards
        return jnp.asarray(self.split.chunks, jnp.int32)[shard]
