"""Runs a function of pairs on a tile in plain JAX, where it can be differentiated to any order."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from splash_attn.pair_functions.program import OPERATIONS, GeneralProgram, Program
from splash_attn.pair_functions.terms import PairFunction, TermKind
from splash_attn.support.modes import library_modes


def apply_to_tile(
    function: PairFunction, scores: Any, values: Sequence[jax.Array], allowed: Any = True
) -> Any:
    """`values` are the terms as `on_pairs` shapes them. A mask function takes None for `scores`.

    No derivative passes through a pair that is not `allowed`, even where the function is NaN.
    """
    program = function.program
    if isinstance(program, GeneralProgram):
        return _apply_general(program, [term.kind for term in function.terms], scores, values, allowed)
    if scores is None:
        return program.evaluator(None, values.__getitem__)(program.result)
    widened = [x.astype(scores.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in values]
    return _apply(program, scores, widened, jnp.asarray(allowed))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@library_modes()
def _apply(program: Program, scores: jax.Array, values: list[jax.Array], allowed: jax.Array) -> jax.Array:
    return jnp.zeros_like(scores) + program.evaluator(scores, values.__getitem__)(program.result)


@functools.partial(_apply.defjvp, symbolic_zeros=True)
@library_modes()
def _apply_jvp(program: Program, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """The program's own slopes follow any custom derivative rule that the user's function has."""
    (scores, values, allowed), (d_scores, d_values, _) = primals, tangents
    operations = {**OPERATIONS, "stop_gradient": jax.lax.stop_gradient}
    value_of = program.evaluator(scores, values.__getitem__, operations)
    logits = _apply(program, *primals)
    attends = allowed & (logits != -jnp.inf)
    parts = [
        jnp.where(attends, value_of(slope), 0) * tangent
        for slope, tangent in zip(
            (program.score_slope, *program.term_slopes), (d_scores, *d_values), strict=True
        )
        if slope is not None and not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
    ]
    return logits, functools.reduce(jnp.add, parts) if parts else jnp.zeros_like(logits)


def _apply_general(
    program: GeneralProgram,
    kinds: Sequence[TermKind],
    scores: jax.Array,
    values: Sequence[jax.Array],
    allowed: Any,
) -> jax.Array:
    def on_one_pair(allowed: jax.Array, *arguments: jax.Array) -> jax.Array:
        shielded = (x if x.ndim else jnp.where(allowed, x, jax.lax.stop_gradient(x)) for x in arguments)
        return program.on_scalars(*shielded).astype(scores.dtype)

    # A whole array has only the batch and head axes to map over, and an axis of size 1 is not mapped.
    arrays = [jnp.broadcast_to(allowed, scores.shape), scores, *values]
    ranks = [4, 4, *(2 if kind == TermKind.WHOLE else 4 for kind in kinds)]
    mapped: Any = on_one_pair
    for axis in reversed(range(4)):
        varies = [
            axis < rank and x.shape[axis] == scores.shape[axis] for x, rank in zip(arrays, ranks, strict=True)
        ]
        arrays = [
            x.squeeze(axis) if axis < rank and not is_mapped else x
            for x, rank, is_mapped in zip(arrays, ranks, varies, strict=True)
        ]
        mapped = jax.vmap(mapped, [0 if is_mapped else None for is_mapped in varies])
    return mapped(*arrays)
