"""Attention's derivatives and rematerialisation names, once for every back end.

The forward pass's tangent is a linear primitive whose transpose is the backward pass. Reverse mode
therefore runs the kernels, and whatever needs the tangent itself runs on the XLA path or is refused.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core
from jax.interpreters import ad, mlir

from splash_attn.backends import xla
from splash_attn.core.backend import Cotangents, Gradients, Inputs, Outputs, Problem
from splash_attn.dispatch import passes, primitives
from splash_attn.dispatch.choice import Operands, Options, Target, choose_kernels, expected_target, mesh_of
from splash_attn.sharding.explicit import split_over_explicit_axes
from splash_attn.support.promotion import default_promotion
from splash_attn.support.varying import vary_together

__all__ = ["RESIDUAL_CHECKPOINT_NAME", "Options", "attend", "name_residuals", "share", "sink_tangents"]

RESIDUAL_CHECKPOINT_NAME = "splash_attn_residuals"
"""What a `jax.checkpoint` policy calls the output and logsumexp, unless the caller names them."""


def attend(inputs: Inputs, options: Options, bias: jax.Array | None = None) -> Outputs:
    """`bias` is `[batch or 1, q_heads or 1, q_len or 1, kv_len or 1]`, and needs the XLA path."""
    return split_over_explicit_axes(functools.partial(_attend_shard, options), inputs, bias)


def name_residuals(outputs: Outputs, options: Options) -> Outputs:
    return checkpoint_name(outputs, _residual_name(options))


def share(logits: jax.Array, logsumexp: jax.Array) -> jax.Array:
    """The part of each row's softmax that `logits` take; 0 in a row that sees nothing."""
    return jnp.exp(logits - jnp.where(jnp.isneginf(logsumexp), 0, logsumexp))


def sink_tangents(sinks: jax.Array, outputs: Outputs, d_sinks: jax.Array) -> Outputs:
    """How the outputs move with the sinks. Its transpose sums the sinks' gradient in float32."""
    shift = share(sinks[..., None], outputs.logsumexp) * d_sinks[..., None]
    return Outputs((-shift[..., None] * outputs.out.astype(shift.dtype)).astype(outputs.out.dtype), shift)


def _residual_name(options: Options) -> str:
    return options.residual_checkpoint_name or RESIDUAL_CHECKPOINT_NAME


def _attend_shard(options: Options, inputs: Inputs, bias: jax.Array | None) -> Outputs:
    if bias is None:
        return passes.forward(inputs, options)
    if options.implementation != "xla":
        inputs = _checked(inputs, _NeedsXla(options, Problem.of(inputs), has_bias=True))
    return xla.attention(inputs, options.scale, options.soft_cap, bias, _residual_name(options))


@dataclasses.dataclass(frozen=True)
class _NeedsXla:
    """A check that the target's back end is the XLA path, as a bias or a higher derivative needs."""

    options: Options
    problem: Problem
    has_bias: bool = False

    def __call__(self, target: Target) -> None:
        if choose_kernels(self.options, target, self.problem, self.has_bias) is not None:
            raise NotImplementedError(
                "The attention kernels have only a first, reverse-mode derivative. For jvp, jacfwd or a "
                'gradient of a gradient, pass implementation="xla".'
            )


def _checked(inputs: Inputs, check: _NeedsXla) -> Inputs:
    if (expected := expected_target(check.options, mesh_of(inputs))) is None:
        return inputs._replace(q=primitives.check_at_lowering(inputs.q, check))
    check(expected)
    return inputs


class _Linearisation(NamedTuple):
    inputs: Inputs
    outputs: Outputs
    tangents: Gradients


def _bind_tangent(point: _Linearisation, options: Options) -> Sequence[jax.Array]:
    leaves, tree = jax.tree.flatten(vary_together(point))
    return _tangent_p.bind(*leaves, tree=tree, options=options)


@default_promotion()
def _pass_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, tree: Any, options: Options, **_: Any
) -> Any:
    operands, moved = tree.unflatten(primals), tree.unflatten(tangents).inputs
    if operands.is_backward:
        return _jvp_on_xla(_xla_backward, primals, tangents, tree=tree, options=options)
    inputs = operands.inputs
    outputs = name_residuals(passes.forward(inputs, options), options)
    if all(type(tangent) is ad.Zero for tangent in moved[:3]):
        d_out, d_logsumexp = map(jnp.zeros_like, outputs)
    else:
        point = _Linearisation(inputs, outputs, Gradients(*map(ad.instantiate_zeros, moved[:3])))
        d_out, d_logsumexp = _bind_tangent(point, options)
    if inputs.sinks is not None and type(moved.sinks) is not ad.Zero:
        shift = sink_tangents(inputs.sinks, outputs, moved.sinks)
        d_out, d_logsumexp = d_out + shift.out, d_logsumexp + shift.logsumexp
    return list(outputs), [d_out, d_logsumexp]


def _tangent_transpose(cotangents: Sequence[Any], *leaves: Any, tree: Any, options: Options) -> list[Any]:
    inputs, outputs, tangents = tree.unflatten(leaves)
    d_out, d_logsumexp = cotangents
    given = Cotangents(ad.instantiate_zeros(d_out), None if type(d_logsumexp) is ad.Zero else d_logsumexp)
    gradients = passes.backward(inputs, outputs, given, options)
    wanted = [g if ad.is_undefined_primal(t) else None for g, t in zip(gradients, tangents, strict=True)]
    return [None] * (len(leaves) - len(wanted)) + wanted


def _xla_backward(operands: Operands, options: Options) -> Sequence[jax.Array]:
    inputs, outputs, cotangents = operands
    assert outputs is not None and cotangents is not None
    inputs = _checked(inputs, _NeedsXla(options, Problem.of(inputs)))
    return list(xla.backward(inputs, outputs, cotangents, options.scale, options.soft_cap))


def _xla_tangent(point: _Linearisation, options: Options) -> Sequence[jax.Array]:
    inputs = _checked(point.inputs, _NeedsXla(options, Problem.of(point.inputs)))

    def attention(q: jax.Array, k: jax.Array, v: jax.Array) -> Outputs:
        return xla.attention(inputs._replace(q=q, k=k, v=v), options.scale, options.soft_cap)

    return list(jax.jvp(attention, inputs[:3], tuple(point.tangents))[1])


def _jvp_on_xla(
    function: Callable[[Any, Options], Any], primals: Any, tangents: Any, *, tree: Any, options: Options
) -> Any:
    moving = [position for position, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def of_moving(*values: jax.Array) -> Any:
        leaves = dict(enumerate(primals)) | dict(zip(moving, values, strict=True))
        return function(tree.unflatten(leaves.values()), options)

    return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


def _lower_tangent(ctx: mlir.LoweringRuleContext, *values: Any, tree: Any, options: Options) -> Any:
    return primitives.lower_inline(
        ctx, lambda *leaves: _xla_tangent(tree.unflatten(leaves), options), *values
    )


ad.primitive_jvps[passes.pass_p] = _pass_jvp

_tangent_p = core.Primitive("splash_attention_tangent")
_tangent_p.multiple_results = True
_tangent_p.def_abstract_eval(lambda q, k, v, *_, **__: primitives.output_types(q, v))
primitives.compile_when_eager(_tangent_p)
mlir.register_lowering(_tangent_p, _lower_tangent)
ad.primitive_transposes[_tangent_p] = _tangent_transpose
ad.primitive_jvps[_tangent_p] = functools.partial(_jvp_on_xla, _xla_tangent)
primitives.fold_vmap_into_batch(_tangent_p, _bind_tangent)
