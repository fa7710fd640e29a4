"""Tangents that are known to be zero, so that no pass computes with them.

Our derivative rules write None for one. JAX has `ad.Zero` in a primitive's rule, and `SymbolicZero` in a
`custom_jvp`. An array whose tangent is not None is said to *move*.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from splash_attn.core.backend import Cotangents, Outputs

type Leaves = Sequence[Any]
"""One for each array of `Inputs`. Among tangents, None is a symbolic zero."""


def jvp_where_moving(function: Callable[[Leaves], Any], primals: Leaves, tangents: Leaves) -> Any:
    """`jax.jvp`, for tangents of which some are None."""
    moving = [position for position, tangent in enumerate(tangents) if tangent is not None]

    def of_moving(*values: jax.Array) -> Any:
        moved = dict(zip(moving, values, strict=True))
        return function([moved.get(position, primal) for position, primal in enumerate(primals)])

    return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


def higher_terms(function: Callable[[Leaves], Any], primals: Leaves, tangents: Leaves) -> Any:
    """The tangent alone, for the terms of a higher derivative that are no pass.

    Under `jax.checkpoint`, reverse mode computes none of it ahead of the backward pass. So where its
    gradient is stopped, all of it is dead code.
    """

    def tangent(primals: Leaves, tangents: Leaves) -> Any:
        return jvp_where_moving(function, primals, tangents)[1]

    return jax.checkpoint(tangent, prevent_cse=False)(primals, tangents)


def without_zeros(tangents: Sequence[Any]) -> Leaves:
    """`ad.Zero` is itself a pytree in some releases, so None stands for it."""
    return [None if isinstance(x, ad.Zero | SymbolicZero) else x for x in tangents]


def with_zeros(outputs: Outputs, tangents: Sequence[Any]) -> list[Any]:
    """A tangent for each array of `outputs`, from those of the output and the logsumexp. The rest have 0."""
    return [*tangents, *zeros_for(outputs[2:])]


def for_custom_jvp(outputs: Outputs, tangents: Cotangents) -> tuple[Outputs, Outputs]:
    """The outputs and their tangents, as a `custom_jvp` rule with `symbolic_zeros` must return them."""
    zeros = jax.tree.map(lambda array: SymbolicZero(jax.typeof(array).to_tangent_aval()), outputs[2:])
    return outputs, Outputs._make((*tangents, *zeros))


def zeros_for(arrays: Any) -> list[Any]:
    return [ad.Zero(jax.typeof(array).to_tangent_aval()) for array in jax.tree.leaves(arrays)]
