"""Plain attention, as the demo of version 0.1 called it. `backends/reference.py` computes it."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from splash_attn.api.shapes import with_axes
from splash_attn.backend import Inputs, Outputs
from splash_attn.backends import reference
from splash_attn.backends.reference import dense_mask
from splash_attn.core import inputs as contract
from splash_attn.pair_functions.tracing import Coordinates
from splash_attn.scoring.score_mod import score_function
from splash_attn.scoring.scoring import Scoring
from splash_attn.support.dtypes import sum_dtype

__all__ = ["attention", "dense_mask"]


def attention(
    inputs: Inputs, scale: float, soft_cap: float | None = None, bias: jax.Array | None = None
) -> Outputs:
    q, k, v, pattern, sinks = inputs
    where = Coordinates(q.shape[0], q.shape[1], pattern.q_len, pattern.kv_len)
    bias = None if bias is None else with_axes(jnp.asarray(bias), 4)
    scoring = Scoring(scale, soft_cap, score_function(bias, None, where, sum_dtype(q.dtype)), sinks)
    return Outputs(*reference.attention(contract.Inputs(q, k, v, pattern, scoring))[:2])
