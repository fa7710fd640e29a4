"""The softmax's arithmetic on whole rows, outside any kernel: merging parts of it, and the sinks' share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from splash_attn.core.inputs import Cotangents, Outputs
from splash_attn.scoring.scoring import Scoring


def finite(row_max: jax.Array) -> jax.Array:
    """What to subtract from a row's logits: a row that sees no key has a row max of -inf."""
    return jnp.where(row_max == -jnp.inf, 0, row_max)


def logsumexp_and_remainder(row_max: jax.Array, total: jax.Array) -> tuple[jax.Array, jax.Array]:
    """From each row's sum of `exp(logit - row_max)`."""
    is_empty = (row_max == -jnp.inf) | (total == 0)
    total = jnp.where(is_empty, 1, total)
    # A Newton step, since the `log` of a v4 or a v5e errs by thousands of ULPs.
    rough = jnp.log(total)
    log_total = rough + jax.lax.stop_gradient(total * jnp.exp(-rough) - 1)
    # The barrier keeps the compiler from simplifying the rounding error to 0.
    logsumexp = jax.lax.optimization_barrier(row_max + log_total)
    return jnp.where(is_empty, -jnp.inf, logsumexp), jnp.where(is_empty, 0, (row_max - logsumexp) + log_total)


def merge(parts: Outputs, scoring: Scoring | None = None, *, by_element: bool = False) -> Outputs:
    """Attention over the keys of all the parts, and over `scoring`'s sinks.

    The parts are stacked on a leading axis. `parts.out` may be a list instead, which saves copying it.
    With `by_element`, the output is elementwise in all the parts, so that XLA makes it in one launch.
    """
    sinks = None if scoring is None else scoring.sinks

    def over_parts(combine: Any, values: Any) -> jax.Array:
        return functools.reduce(combine, values) if isinstance(values, list) else combine.reduce(values)

    def weigh(spread: Callable[[jax.Array], Any]) -> tuple[jax.Array, Any, jax.Array]:
        logits, remainders = jax.tree.map(spread, (parts.logsumexp, parts.remainder))
        sink = [] if sinks is None else [spread(sinks[None, ..., None])[0]]
        row_max = functools.reduce(jnp.maximum, sink, over_parts(jnp.maximum, logits))
        below = jax.tree.map(lambda x: x - finite(row_max), logits)
        weights = jax.tree.map(
            jnp.exp, below if remainders is None else jax.tree.map(jnp.add, below, remainders)
        )
        return (
            row_max,
            weights,
            sum((jnp.exp(x - finite(row_max)) for x in sink), over_parts(jnp.add, weights)),
        )

    def like_out(rows: jax.Array) -> Any:
        rows = jnp.broadcast_to(rows[..., None], (*rows.shape, parts.out[0].shape[-1] if by_element else 1))
        return list(rows) if isinstance(outs, list) else rows

    outs = list(parts.out) if by_element else parts.out
    _, weights, total = weigh(like_out)
    total = jnp.where(total == 0, 1, total)
    out = over_parts(jnp.add, jax.tree.map(lambda weight, part: weight / total * part, weights, outs))
    row_max, _, total = weigh(lambda rows: rows)
    logsumexp, remainder = logsumexp_and_remainder(row_max, total)
    max_logit = None if parts.max_logit is None else parts.max_logit.max(0)
    return Outputs(out, logsumexp, None if parts.remainder is None else remainder, max_logit)


def with_sinks(outputs: Outputs, scoring: Scoring) -> Outputs:
    """For outputs that were computed without them."""
    return outputs if scoring.sinks is None else merge(jax.tree.map(lambda x: x[None], outputs), scoring)


def row_tangents(scoring: Scoring, outputs: Outputs, moved: Scoring) -> Cotangents | None:
    """How the outputs move with those of `scoring`'s arrays that need no kernel for it.

    `moved` holds the tangents, and None for those that are zero.
    """
    if scoring.sinks is None or moved.sinks is None:
        return None
    # The transpose sums the sinks' gradient in float32, and ignores a padded row's cotangents.
    is_live = ~(outputs.logsumexp < jnp.finfo(outputs.logsumexp.dtype).min)  # Without a constant -inf.
    excess = scoring.sinks[..., None] - jnp.where(is_live, outputs.logsumexp, 0)
    share = jnp.exp(jnp.where(is_live, excess - (0 if outputs.remainder is None else outputs.remainder), 0))
    shift = jnp.where(is_live, share * moved.sinks[..., None], 0)
    return Cotangents((-shift[..., None] * outputs.out.astype(shift.dtype)).astype(outputs.out.dtype), shift)
