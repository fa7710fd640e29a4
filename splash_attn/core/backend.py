"""What a back end receives, and what it must provide."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from splash_attn.core.block_sizes import BlockSizes
from splash_attn.masks.pattern import Pattern


class Inputs(NamedTuple):
    """Arrays are `[batch, heads, seq, dim]`. A back end that transposes them undoes the entry point's
    own transposition, and the compiler drops the pair."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    pattern: Pattern
    sinks: jax.Array | None = None
    """float32 `[batch or 1, q_heads]`: one more logit in each row, neither scaled nor capped."""


class Outputs(NamedTuple):
    out: jax.Array
    logsumexp: jax.Array
    """float32 `[batch, q_heads, q_len]`, natural log, the sink included."""


class Cotangents(NamedTuple):
    out: jax.Array
    logsumexp: jax.Array | None = None
    """None when the loss does not use it."""


class Gradients(NamedTuple):
    q: jax.Array
    k: jax.Array
    v: jax.Array


@dataclasses.dataclass(frozen=True)
class Settings:
    scale: float
    soft_cap: float | None
    block_sizes: BlockSizes
    """As `Backend.resolve_block_sizes` returned them."""
    chip: str
    """One of `CHIPS`."""
    interpret: Any = False
    """False, True, or the parameters of a Pallas interpreter."""


TPU_CHIPS = ("v4", "v5e", "v5p", "v6e", "7x")
CHIPS = (*TPU_CHIPS, "h100")


class Kernel(enum.StrEnum):
    """Each has its own `BlockSizes` fields, so each is tuned apart."""

    FORWARD = "forward"
    FUSED = "fused"
    DKV = "dkv"
    DQ = "dq"


@dataclasses.dataclass(frozen=True)
class Problem:
    """Everything about a call that bears on its block sizes."""

    batch: int
    q_len: int
    kv_len: int
    q_heads: int
    kv_heads: int
    head_dim: int
    head_dim_v: int
    dtype: str
    keys_per_query: int
    """The mean, as far as it is known before the call runs."""
    has_segments: bool = False
    has_intervals: bool = False
    has_stored_tiles: bool = False
    mask_varies_by_head: bool = False

    @property
    def group(self) -> int:
        return self.q_heads // self.kv_heads

    @classmethod
    def of(cls, inputs: Inputs) -> Problem:
        """Reads only shapes, so the arrays may be `jax.ShapeDtypeStruct`s."""
        batch, q_heads, q_len, head_dim = inputs.q.shape
        _, kv_heads, kv_len, head_dim_v = inputs.v.shape
        pattern = inputs.pattern
        seen = pattern.band.key_intervals(np.arange(q_len, dtype=np.int32), kv_len)
        fixed = pattern.host_part.key_intervals()
        if fixed is not None:
            seen = seen.intersect(fixed)
        return cls(
            batch=batch,
            q_len=q_len,
            kv_len=kv_len,
            q_heads=q_heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            head_dim_v=head_dim_v,
            dtype=np.dtype(inputs.q.dtype).name,
            keys_per_query=max(1, round(float(np.maximum(seen.stop - seen.start, 0).mean()))),
            has_segments=pattern.segments is not None,
            has_intervals=fixed is not None or pattern.intervals is not None,
            has_stored_tiles=pattern.needs_stored_tiles,
            mask_varies_by_head=pattern.varies_by_head,
        )


class Backend(Protocol):
    """The functions that `splash_attn.backends.tpu` and `splash_attn.backends.hopper` each export."""

    def unsupported(self, problem: Problem) -> str | None:
        """Why the kernels cannot run this problem, or None."""

    def resolve_block_sizes(
        self, requested: BlockSizes | None, tuned: BlockSizes | None, problem: Problem, chip: str
    ) -> BlockSizes:
        """Complete sizes, clamped to the lengths.

        What the user `requested` is kept or refused with a ValueError. The rest comes from the nearest
        `tuned` entry (or a rule of thumb, without one), adjusted to fit.
        """

    def search_space(self, kernel: Kernel, problem: Problem, chip: str) -> Mapping[str, Sequence[Any]]:
        """The values worth trying for each of this kernel's own `BlockSizes` fields."""

    def misfit(self, kernel: Kernel, sizes: BlockSizes, problem: Problem, chip: str) -> str | None:
        """Why this kernel cannot run with `sizes`, by arithmetic alone, or None."""

    def forward(self, inputs: Inputs, settings: Settings) -> Outputs: ...

    def backward(
        self, inputs: Inputs, outputs: Outputs, cotangents: Cotangents, settings: Settings
    ) -> Gradients:
        """`outputs` may come from more keys than `inputs` holds, as in a ring. The caller derives the
        sinks' gradient."""
