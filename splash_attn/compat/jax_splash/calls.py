"""The calling convention of JAX's splash package, which its kernels and its references share."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import numpy as np

from splash_attn.api import arguments
from splash_attn.core.backend import Inputs, Outputs
from splash_attn.masks.pattern import Pattern
from splash_attn.scoring.scoring import Scoring
from splash_attn.support import checks

DEFAULT_MASK_VALUE = -0.7 * float(np.finfo(np.float32).max)
_UNDERFLOW = -100.0  # exp of anything lower is below float32's normal range.

type SplashCustomReturnType = jax.Array | tuple[jax.Array, tuple[jax.Array]]


def splash_inputs(
    q: Any, k: Any, v: Any, segment_ids: Any, sinks: Any, scoring: Scoring, *, is_mqa: bool
) -> Inputs:
    """A batch of one, masked by the segment ids alone."""
    q, k, v = arguments.operands(q=q, k=k, v=v)
    kv_rank, kv_layout = (2, "[seq, dim]") if is_mqa else (3, "[heads, seq, dim]")
    if (q.ndim, k.ndim, v.ndim) != (3, kv_rank, kv_rank):
        raise ValueError(
            f"q must be [heads, seq, dim] and k and v {kv_layout}, but their shapes are {q.shape}, {k.shape} "
            f"and {v.shape}. Use jax.vmap for a batch."
        )
    layout = "[heads, seq, dim] and [seq, dim]" if is_mqa else kv_layout
    arguments.check_shapes({"q": q, "k": k, "v": v}, heads_axis=None if is_mqa else 0, layout=layout)
    if is_mqa:
        k, v = k[None], v[None]
    lengths = q.shape[1], k.shape[1]
    pattern = Pattern(*lengths, segments=arguments.segments(segment_ids, 1, *lengths))
    scoring = dataclasses.replace(scoring, sinks=arguments.sinks(sinks, q.shape[0], q.dtype))
    return Inputs(q[None], k[None], v[None], pattern, scoring)


def splash_result(outputs: Outputs, save_residuals: bool) -> SplashCustomReturnType:
    out = outputs.out.squeeze(0)
    return (out, (outputs.logsumexp.squeeze(0),)) if save_residuals else out


def check_mask_value(mask_value: float) -> None:
    """Masked pairs are dropped exactly, which is what any very negative `mask_value` asks for."""
    if mask_value != -np.inf and checks.finite_number("mask_value", mask_value) > _UNDERFLOW:
        raise ValueError(
            f"mask_value={mask_value} would give masked pairs some weight, and here they have none. "
            "Leave it out, or use dot_product_attention's bias."
        )
