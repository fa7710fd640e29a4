"""The derivatives of one device's attention, once for every back end.

First derivatives, in either mode, are passes of the back end's. A higher derivative has terms that are no
pass. For those, JAX differentiates the XLA path's own operations.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from splash_attn.backends import xla
from splash_attn.core.backend import Cotangents, Gradients, Inputs, Outputs, Paged, Pass, Problem, Settings
from splash_attn.core.options import HIGHER_PRIMITIVE, Options, outline
from splash_attn.core.target import expected_target, mesh_of, needs_splitting
from splash_attn.dispatch import eight_bits, forward_mode, passes, primitives, residuals, symbolic_zeros
from splash_attn.support.modes import library_modes


def attend(inputs: Inputs, options: Options) -> Outputs:
    """The forward pass, with the derivatives that this module gives it."""
    return eight_bits.attend(_OneDevice(options), inputs)


@dataclasses.dataclass(frozen=True)
class _OneDevice:
    """`forward_mode.Passes`."""

    options: Options

    def forward(self, inputs: Inputs, kind: Pass) -> Outputs:
        return passes.forward(inputs, self.options, kind)

    def forward_and_tangent(
        self, inputs: Inputs, tangents: Gradients, kind: Pass, *, is_differentiated: bool = False
    ) -> tuple[Outputs, Cotangents]:
        if not is_differentiated:
            return passes.forward_and_tangent(inputs, tangents, self.options, kind)
        outputs, found = xla.forward_and_tangent(inputs, tangents, _xla_settings(inputs))
        return outputs, _marked(found, inputs)

    def backward(self, inputs: Inputs, saved: Outputs, cotangents: Cotangents) -> Gradients:
        return passes.backward(inputs, saved, cotangents, self.options)

    def for_all_keys(self, own: jax.Array) -> jax.Array:
        return own


@library_modes()
def _pass_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, tree: Any, options: Options, **others: Any
) -> Any:
    operands, tangents = tree.unflatten(primals), symbolic_zeros.without_zeros(tangents)
    if isinstance(operands.inputs.k, Paged):
        raise NotImplementedError(
            "Attention over a paged cache has no derivative. Train with dot_product_attention, or put "
            "jax.lax.stop_gradient on this call's arguments."
        )
    if operands.kind != Pass.BACKWARD:
        _, inputs = primitives.flatten(operands.inputs)
        outputs, found = forward_mode.jvp(_OneDevice(options), inputs, operands.kind, primals, tangents)
        return jax.tree.leaves(outputs), symbolic_zeros.with_zeros(outputs, found)

    def on_xla(leaves: Sequence[Any]) -> list[jax.Array]:
        inputs, saved, cotangents, *_ = tree.unflatten(leaves)
        gradients = xla.backward(inputs, residuals.restore(saved, options), cotangents, _xla_settings(inputs))
        return jax.tree.leaves(_marked(gradients, inputs))

    gradients = passes.backward(operands.inputs, operands.outputs, operands.cotangents, options)
    return jax.tree.leaves(gradients), symbolic_zeros.higher_terms(on_xla, primals, tangents)


def _xla_settings(inputs: Inputs) -> Settings:
    """On a mesh, the compiler splits the batch and the heads, so a step must not cut them."""
    mesh = mesh_of(inputs)
    target = expected_target(Options(implementation="xla"), mesh)
    assert target is not None
    sizes = xla.tile_sizes(Problem.of(inputs), target.platform, takes_every_head=needs_splitting(mesh))
    return Settings(sizes, target.platform, is_training=False, is_differentiated=True)


def _marked[Tree](arrays: Tree, inputs: Inputs) -> Tree:
    """The same arrays. Wherever they or their derivatives are used, `explain` can tell whose they are."""
    return jax.tree.map(lambda array: _higher_p.bind(array, outline=outline(inputs)), arrays)


ad.primitive_jvps[passes.pass_p] = _pass_jvp

_higher_p = core.Primitive(HIGHER_PRIMITIVE)
_higher_p.def_impl(lambda array, outline: array)
_higher_p.def_abstract_eval(lambda kind, outline: kind)
mlir.register_lowering(_higher_p, lambda ctx, value, outline: [value])
ad.deflinear2(_higher_p, lambda cotangent, _, outline: [_higher_p.bind(cotangent, outline=outline)])
batching.defvectorized(_higher_p)
