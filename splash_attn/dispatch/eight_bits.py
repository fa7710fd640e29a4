"""The derivatives of attention on 8-bit operands.

Only a forward pass reads 8 bits. The backward and tangent passes get 16-bit operands whose logits are those
of the forward pass, so that its logsumexp still makes their weights sum to 1. JAX differentiates the widening
in between, which gives values and scales their gradients.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from splash_attn.backends import padding
from splash_attn.core.backend import Inputs, Outputs, Paged, Pass
from splash_attn.dispatch import forward_mode, primitives, symbolic_zeros
from splash_attn.scoring.scales import Scales, Unrounded
from splash_attn.scoring.score_mod import with_factors
from splash_attn.scoring.scoring import Scoring
from splash_attn.support.modes import library_modes


def attend(passes: forward_mode.Passes, inputs: Inputs) -> Outputs:
    """The forward pass, differentiable whatever the operands' widths."""
    if isinstance(inputs.k, Paged) or not inputs.has_eight_bits:
        return _forward(passes, Pass.FORWARD, inputs)
    return _attend(passes, Pass.FORWARD, inputs)


def with_wide_gradients(inputs: Inputs) -> Inputs:
    """For float8 keys and values that several passes read: sums their gradients before rounding."""
    k, v = (
        x.astype(jnp.float32) if x.dtype in (jnp.float8_e4m3fn, jnp.float8_e5m2) else None
        for x in inputs[1:3]
    )
    if inputs.scoring.rounded_from or (k is None and v is None):
        return inputs
    return inputs.with_scoring(unrounded=Unrounded(k=k, v=v))


def _forward(passes: forward_mode.Passes, kind: Pass, inputs: Inputs) -> Outputs:
    return passes.forward(inputs.with_scoring(unrounded=None), kind)


_attend = jax.custom_jvp(_forward, nondiff_argnums=(0, 1))


@functools.partial(_attend.defjvp, symbolic_zeros=True)
@library_modes()
def _attend_jvp(passes: forward_mode.Passes, kind: Pass, primals: Any, tangents: Any) -> Any:
    leaves, tree = jax.tree.flatten(*primals)
    moved = symbolic_zeros.without_zeros(jax.tree.leaves(tangents))
    # Without the barrier, XLA may widen what q, k and v were before they were rounded to 8 bits.
    leaves[:3] = jax.lax.optimization_barrier(leaves[:3])
    inputs = jax.tree.unflatten(tree, leaves)
    outputs = _attend(passes, Pass.TRAINING_FORWARD, inputs)

    (q, k, v), d_operands = symbolic_zeros.jvp_where_moving(
        lambda leaves: _widened(jax.tree.unflatten(tree, leaves)), leaves, moved
    )
    wide = Inputs(q, k, v, inputs.pattern, _without_scales(passes, inputs))
    wide_leaves, wide_tree = primitives.flatten(wide)
    d_leaves = _tangents_of(wide, d_operands, jax.tree.unflatten(tree, moved))

    # The scales may have brought a score function, and with one a backward pass expects a remainder.
    lacks_remainder = wide.needs_remainder and outputs.remainder is None
    if lacks_remainder:
        outputs = outputs._replace(remainder=jnp.zeros_like(outputs.logsumexp))
    outputs, found = forward_mode.jvp(passes, wide_tree, kind, wide_leaves, d_leaves, outputs)
    return symbolic_zeros.for_custom_jvp(
        outputs._replace(remainder=None) if lacks_remainder else outputs, found
    )


def _widened(inputs: Inputs) -> list[jax.Array]:
    """q, k and v in the output's dtype, times their scales but for the `_mantissas`."""
    q, k, v = (
        x.astype(jnp.float32) if unrounded is None else _straight_through(x, unrounded)
        for x, unrounded in zip(inputs[:3], inputs.scoring.unrounded or Unrounded(), strict=True)
    )
    # A scale's gradient is a sum, which a NaN in the padding would spoil.
    blanked, arrays = padding.blank_inputs(inputs._replace(q=q, k=k, v=v)), []
    scales, largest = blanked.scoring.scales or Scales(), float(jnp.finfo(inputs.dtype).max)
    for array, scale, mantissa in zip(blanked[:3], scales, _mantissas(inputs), strict=True):
        if scale is not None:
            array *= (scale if mantissa is None else scale / mantissa)[..., None]
            # float16's largest numbers round up in 8 bits, to more than it holds.
            array = _straight_through(jnp.clip(array, -largest, largest), array)
        arrays.append(array.astype(inputs.dtype))
    return arrays


def _without_scales(passes: forward_mode.Passes, inputs: Inputs) -> Scoring:
    """The scoring that goes with `_widened`."""
    of_q, of_k, _ = _mantissas(inputs)
    factors = [] if of_q is None else [of_q[..., None]]
    factors += [] if of_k is None else [_along_keys(passes, of_k, inputs)]
    scoring = dataclasses.replace(inputs.scoring, scales=None, unrounded=None, rounded_from=None)
    return with_factors(scoring, factors) if factors else scoring


def _mantissas(inputs: Inputs) -> Scales:
    """What is left of q's and k's scales once their powers of two are taken out.

    A power of two multiplies q or k exactly. The mantissa would round them, so it multiplies the scores
    instead. The scales of `precision="fp8"` are powers of two, and so give None.
    """

    def of(scale: jax.Array | None, unrounded: jax.Array | None) -> jax.Array | None:
        if scale is None or (inputs.scoring.rounded_from and unrounded is not None):
            return None
        scale = jax.lax.stop_gradient(scale)
        return jnp.where(jnp.isfinite(scale) & (scale != 0), 2 * jnp.frexp(scale)[0], 1)

    scales, unrounded = inputs.scoring.scales or Scales(), inputs.scoring.unrounded or Unrounded()
    return Scales(of(scales.q, unrounded.q), of(scales.k, unrounded.k))


def _along_keys(passes: forward_mode.Passes, factor: jax.Array, inputs: Inputs) -> jax.Array:
    """From `[batch, kv_heads, keys]`, to broadcast against the pairs."""
    if factor.shape[2] == inputs.k.shape[2]:
        factor = passes.for_all_keys(factor)
    if factor.shape[1] > 1:
        factor = factor.repeat(inputs.q.shape[1] // factor.shape[1], axis=1)
    return factor[:, :, None]


@jax.custom_jvp
def _straight_through(rounded: jax.Array, unrounded: jax.Array) -> jax.Array:
    """float32, with the value of the first and the derivative of the second."""
    return rounded.astype(jnp.float32)


@_straight_through.defjvp
def _straight_through_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _straight_through(*primals), tangents[1].astype(jnp.float32)


def _tangents_of(wide: Inputs, d_operands: Sequence[jax.Array], moved: Inputs) -> list[Any]:
    """One for each array of `wide`. `moved` holds those of the 8-bit call.

    In both, None is a symbolic zero, for which the backward pass computes no gradient.
    """
    given, still = moved.scoring, jax.tree.map(lambda _: None, wide)
    sources = zip(moved[:3], given.scales or Scales(), given.unrounded or Unrounded(), strict=True)
    q, k, v = (x if jax.tree.leaves(own) else None for x, own in zip(d_operands, sources, strict=True))
    terms = given.terms + still.scoring.terms[len(given.terms) :]
    scoring = dataclasses.replace(still.scoring, sinks=given.sinks).with_terms(terms)
    structure: Any = jax.tree.structure(wide)
    return structure.flatten_up_to(still._replace(q=q, k=k, v=v, scoring=scoring))
