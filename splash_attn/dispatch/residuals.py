"""What the forward pass keeps for the backward pass, and what a `jax.checkpoint` policy calls it."""

from __future__ import annotations

import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from splash_attn.core.backend import Outputs
from splash_attn.core.options import Options

RESIDUAL_CHECKPOINT_NAME = "splash_attn_residuals"
"""What a `jax.checkpoint` policy calls the output and logsumexp, unless the caller names them."""


def save(outputs: Outputs, options: Options) -> Outputs:
    """Names the residuals. Under `debug_infs`, it also stores an empty row's -inf as the largest float.

    This and `restore` use no infinite constant, since JAX would lift that out of a `scan`, to where
    `debug_infs` sees it.
    """
    if options.hides_infinities:
        rows, limits = outputs.logsumexp, jnp.finfo(outputs.logsumexp.dtype)
        outputs = outputs._replace(logsumexp=jnp.where(rows < limits.min, limits.max, rows))
    return checkpoint_name(outputs, options.residual_checkpoint_name or RESIDUAL_CHECKPOINT_NAME)


def restore(saved: Outputs, options: Options) -> Outputs:
    if not options.hides_infinities:
        return saved
    rows = saved.logsumexp
    return saved._replace(logsumexp=rows * jnp.where(rows == jnp.finfo(rows.dtype).max, -2, 1))  # Overflows.
