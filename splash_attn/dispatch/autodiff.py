"""Attention's derivatives, once for every back end.

The forward pass's tangent is a linear primitive whose transpose is the backward pass. Reverse mode
therefore runs the kernels, and whatever needs the tangent itself runs on the XLA path.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, mlir

from splash_attn.backends import xla
from splash_attn.backends.tile import softmax
from splash_attn.core.backend import (
    Cotangents,
    Gradients,
    Inputs,
    KeyStorage,
    Outputs,
    Pass,
    Problem,
    Settings,
)
from splash_attn.core.options import Operands, Options
from splash_attn.core.target import expected_target, mesh_of, needs_splitting
from splash_attn.dispatch import passes, primitives, residuals
from splash_attn.dispatch.batching import fold_vmap_into_batch
from splash_attn.support.modes import library_modes
from splash_attn.support.varying import vary_together


def attend(inputs: Inputs, options: Options) -> Outputs:
    """The forward pass, with the derivatives that this module gives it."""
    return passes.forward(inputs, options)


class _Linearisation(NamedTuple):
    inputs: Inputs
    saved: Outputs
    tangents: Gradients


def _bind_tangent(point: _Linearisation, options: Options) -> Sequence[jax.Array]:
    leaves, tree = primitives.flatten(vary_together(point))
    return _tangent_p.bind(*leaves, tree=tree, options=options)


def _is_zero(tangent: Any) -> bool:
    return type(tangent) is ad.Zero


@library_modes()
def _pass_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, tree: Any, options: Options, **_: Any
) -> Any:
    operands = tree.unflatten(primals)
    if operands.inputs.key_storage == KeyStorage.PAGED:
        raise NotImplementedError(
            "Attention over a paged cache has no derivative. Train with dot_product_attention, or put "
            "jax.lax.stop_gradient on this call's arguments."
        )
    if operands.kind == Pass.BACKWARD:
        return _jvp_on_xla(_xla_backward, primals, tangents, tree=tree, options=options)
    # `ad.Zero` is itself a pytree in some releases, so None stands for it here.
    inputs, moved = operands.inputs, tree.unflatten(None if _is_zero(x) else x for x in tangents).inputs
    saved = residuals.save(passes.forward(inputs, options, Pass.TRAINING_FORWARD), options)
    outputs = residuals.restore(saved, options)
    if operands.kind == Pass.FORWARD:
        outputs = outputs._replace(out_remainder=None)

    moving = [number for number, term in enumerate(moved.scoring.terms) if term.values is not None]
    inputs, given = inputs.marked(moving), moved.marked(moving).differentiated
    if jax.tree.leaves(given):
        filled = jax.tree.map(_or_zeros, inputs.differentiated, given)
        point = _Linearisation(inputs, saved._replace(max_logit=None), filled)
        found = Cotangents(*_bind_tangent(point, options))
    else:
        found = Cotangents(*map(jnp.zeros_like, outputs[:2]))
    if (shift := softmax.row_tangents(inputs.scoring, saved, moved.scoring)) is not None:
        found = jax.tree.map(jnp.add, found, shift)
    constants = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in jax.tree.leaves(outputs[2:])]
    return jax.tree.leaves(outputs), [*found, *constants]


def _or_zeros(primal: jax.Array, tangent: jax.Array | None) -> jax.Array:
    return ad.instantiate_zeros(ad.Zero(jax.typeof(primal).to_tangent_aval())) if tangent is None else tangent


@library_modes()
def _tangent_transpose(cotangents: Sequence[Any], *leaves: Any, tree: Any, options: Options) -> list[Any]:
    inputs, saved, _ = tree.unflatten(leaves)
    d_out, d_logsumexp = cotangents
    given = Cotangents(ad.instantiate_zeros(d_out), None if _is_zero(d_logsumexp) else d_logsumexp)
    gradients = jax.tree.leaves(passes.backward(inputs, saved, given, options))
    tangents = leaves[-len(gradients) :]
    wanted = [g if ad.is_undefined_primal(t) else None for g, t in zip(gradients, tangents, strict=True)]
    return [None] * (len(leaves) - len(wanted)) + wanted


def _tangent_types(*avals: Any, tree: Any, **_: Any) -> list[Any]:
    return list(Operands(tree.unflatten(avals).inputs).results_like()[:2])


def _xla_settings(inputs: Inputs, is_differentiated: bool) -> Settings:
    """On a mesh, the compiler splits the batch and the heads, so a step must not cut them."""
    mesh = mesh_of(inputs)
    target = expected_target(Options(implementation="xla"), mesh)
    assert target is not None
    sizes = xla.tile_sizes(Problem.of(inputs), target.platform, takes_every_head=needs_splitting(mesh))
    return Settings(sizes, target.platform, is_differentiated=is_differentiated)


def _xla_backward(operands: Operands, options: Options, is_differentiated: bool) -> Sequence[jax.Array]:
    assert operands.outputs is not None and operands.cotangents is not None
    inputs, settings = operands.inputs, _xla_settings(operands.inputs, is_differentiated)
    outputs = residuals.restore(operands.outputs, options)
    return jax.tree.leaves(xla.backward(inputs, outputs, operands.cotangents, settings))


def _xla_tangent(point: _Linearisation, options: Options, is_differentiated: bool) -> Sequence[Any]:
    inputs, settings = point.inputs, _xla_settings(point.inputs, is_differentiated)
    return list(xla.tangent(inputs, residuals.restore(point.saved, options), point.tangents, settings))


@library_modes()
def _jvp_on_xla(
    function: Callable[..., Any], primals: Any, tangents: Any, *, tree: Any, options: Options
) -> Any:
    moving = [position for position, tangent in enumerate(tangents) if not _is_zero(tangent)]

    def of_moving(*values: jax.Array) -> Any:
        leaves = dict(enumerate(primals)) | dict(zip(moving, values, strict=True))
        return function(tree.unflatten(leaves.values()), options, is_differentiated=True)

    return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


def _lower_tangent(ctx: mlir.LoweringRuleContext, *values: Any, tree: Any, options: Options) -> Any:
    return primitives.lower_inline(
        ctx, lambda *leaves: _xla_tangent(tree.unflatten(leaves), options, is_differentiated=False), *values
    )


ad.primitive_jvps[passes.pass_p] = _pass_jvp

_tangent_p = core.Primitive("splash_attention_tangent")
_tangent_p.multiple_results = True
_tangent_p.def_abstract_eval(_tangent_types)
primitives.compile_when_eager(_tangent_p)
mlir.register_lowering(_tangent_p, _lower_tangent)
ad.primitive_transposes[_tangent_p] = _tangent_transpose
ad.primitive_jvps[_tangent_p] = functools.partial(_jvp_on_xla, _xla_tangent)
fold_vmap_into_batch(_tangent_p, _bind_tangent)
