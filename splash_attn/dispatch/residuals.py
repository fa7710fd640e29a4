"""What the forward pass keeps for the backward pass, and what a `jax.checkpoint` policy calls it."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from splash_attn.core.backend import Outputs
from splash_attn.dispatch.options import Options

RESIDUAL_CHECKPOINT_NAME = "splash_attn_residuals"
"""What a `jax.checkpoint` policy calls the output and logsumexp, unless the caller names them."""


def save(outputs: Outputs, options: Options) -> Outputs:
    if options.hides_infinities:
        outputs = _with_logsumexp_replaced(outputs, -jnp.inf, jnp.finfo(outputs.logsumexp.dtype).max)
    return checkpoint_name(outputs, options.residual_checkpoint_name or RESIDUAL_CHECKPOINT_NAME)


def restore(saved: Outputs, options: Options) -> Outputs:
    if not options.hides_infinities:
        return saved
    return _with_logsumexp_replaced(saved, jnp.finfo(saved.logsumexp.dtype).max, -jnp.inf)


def _with_logsumexp_replaced(outputs: Outputs, old: Any, new: Any) -> Outputs:
    return outputs._replace(logsumexp=jnp.where(outputs.logsumexp == old, new, outputs.logsumexp))
