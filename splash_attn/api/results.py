"""What the entry points return."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from splash_attn.api import arguments
from splash_attn.core.backend import Outputs
from splash_attn.support import checks
from splash_attn.support.dtypes import output_dtype, sum_dtype


def without_pairs(
    q: jax.Array, k: Any, v: Any, sinks: Any, q_lengths: Any, return_max_logits: Any
) -> Outputs:
    """For an empty batch or sequence. Any query that there is sees no key."""
    zeros = jnp.zeros_like(q[..., :1], output_dtype(q, k, v))  # Split over the mesh as q is.
    lowest = zeros[..., 0].astype(sum_dtype(q.dtype)) - jnp.inf
    logsumexp = lowest
    if (sinks := arguments.sinks(sinks, q.shape[1], q.dtype)) is not None:
        is_valid = q_lengths is None or jnp.arange(q.shape[2]) < jnp.asarray(q_lengths)[..., None, None]
        logsumexp = jnp.where(is_valid, sinks[..., None], lowest)
    max_logit = lowest if checks.flag("return_max_logits", return_max_logits) else None
    return Outputs(zeros + jnp.zeros(v.shape[3], zeros.dtype), logsumexp, max_logit=max_logit)


def results(outputs: Outputs, added_axes: int, return_residual: Any) -> Any:
    """Those that were asked for, laid out as the query was."""
    logsumexp = outputs.logsumexp if checks.flag("return_residual", return_residual) else None
    wanted = jax.tree.leaves((outputs.out, logsumexp, outputs.max_logit))
    arrays = tuple(array.swapaxes(1, 2).squeeze(range(added_axes)) for array in wanted)
    return arrays if len(arrays) > 1 else arrays[0]
