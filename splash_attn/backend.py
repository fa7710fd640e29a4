"""The operands of `splash_attn.reference`, as version 0.1 had them. Back ends take those in `core/`."""

from __future__ import annotations

from typing import NamedTuple

import jax

from splash_attn.masks.pattern import Pattern


class Inputs(NamedTuple):
    """Arrays are `[batch, heads, seq, dim]`, and `sinks` is `[batch or 1, q_heads]`."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    pattern: Pattern
    sinks: jax.Array | None = None


class Outputs(NamedTuple):
    out: jax.Array
    logsumexp: jax.Array
