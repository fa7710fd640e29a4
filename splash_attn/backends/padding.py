"""Keeps what lies past `Pattern.lengths` out of a pass, for a back end that cannot do so as it reads.

A weight of 0 does not cancel a NaN, so these copy each operand with zeros in its padding.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from splash_attn.core.backend import Gradients, Inputs, Outputs, Paged
from splash_attn.masks.pattern import Lengths
from splash_attn.scoring.scales import Scales


def blank_inputs(inputs: Inputs) -> Inputs:
    """Pages are left for the back end to blank as it reads them."""
    q_lengths, kv_lengths = inputs.pattern.lengths or Lengths()
    k, v = (x if isinstance(x, Paged) else _fill_past(x, kv_lengths, 0) for x in (inputs.k, inputs.v))
    if inputs.scoring.scales is not None:
        by_operand = zip(inputs.scoring.scales, (q_lengths, kv_lengths, kv_lengths), strict=True)
        scales = (None if scale is None else _fill_past(scale, lengths, 0) for scale, lengths in by_operand)
        inputs = inputs.with_scoring(scales=Scales(*scales))
    return inputs._replace(q=_fill_past(inputs.q, q_lengths, 0), k=k, v=v)


def blank_tangents(inputs: Inputs, tangents: Gradients) -> Gradients:
    _, kv_lengths = inputs.pattern.lengths or Lengths()
    k, v = jax.tree.map(lambda array: _fill_past(array, kv_lengths, 0), (tangents.k, tangents.v))
    return tangents._replace(q=blank_rows(inputs, tangents.q), k=k, v=v)


def blank_outputs(inputs: Inputs, outputs: Outputs) -> Outputs:
    """A padded query already sees no key. This takes its sink away too."""
    q_lengths, _ = inputs.pattern.lengths or Lengths()
    return outputs._replace(logsumexp=_fill_past(outputs.logsumexp, q_lengths, -jnp.inf))


def blank_rows[Tree](inputs: Inputs, arrays: Tree) -> Tree:
    """For arrays with a row for each query."""
    q_lengths, _ = inputs.pattern.lengths or Lengths()
    return jax.tree.map(lambda array: _fill_past(array, q_lengths, 0), arrays)


def _fill_past(array: jax.Array, lengths: Any, padding: float) -> jax.Array:
    if lengths is None:
        return array
    is_valid = jnp.arange(array.shape[2], dtype=jnp.int32) < lengths[..., None]
    return jnp.where(jnp.expand_dims(is_valid, range(3, array.ndim)), array, padding)
