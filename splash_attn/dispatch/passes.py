"""The forward and backward passes as one primitive, whose back end is settled when it is lowered.

Where tracing can already tell the target, the kernels are traced at once into the `call` parameter, so
that the jaxpr shows them and mistakes surface early. Lowering traces again only for another target.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from splash_attn.core.backend import Cotangents, Gradients, Inputs, Outputs, Problem
from splash_attn.dispatch import choice, primitives
from splash_attn.dispatch.choice import Operands, Options, Target
from splash_attn.sharding import automatic
from splash_attn.support import jax_internals
from splash_attn.support.varying import vary_together


def forward(inputs: Inputs, options: Options) -> Outputs:
    return Outputs(*_bind(Operands(inputs), options))


def backward(inputs: Inputs, outputs: Outputs, cotangents: Cotangents, options: Options) -> Gradients:
    """As `Backend.backward`."""
    return Gradients(*_bind(Operands(inputs, outputs, cotangents), options))


def _bind(operands: Operands, options: Options) -> Sequence[jax.Array]:
    leaves, tree = jax.tree.flatten(vary_together(operands))
    mesh = choice.mesh_of(leaves)
    expected = choice.expected_target(options, mesh)
    # Batching and splitting both change the shapes, so a trace of these would be wasted.
    is_final = not automatic.needs_splitting(mesh) and not any(map(jax_internals.is_vmapped, leaves))
    call = _trace(tree, options, expected, leaves) if expected is not None and is_final else None
    return pass_p.bind(*leaves, tree=tree, options=options, expected=expected, call=call)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _run_flat(tree: Any, options: Options, target: Target, *leaves: jax.Array) -> Outputs | Gradients:
    return choice.run_pass(tree.unflatten(leaves), options, target)


def _run(options: Options, target: Target, operands: Operands) -> Outputs | Gradients:
    leaves, tree = jax.tree.flatten(operands)
    return _run_flat(tree, options, target, *leaves)


def _trace(tree: Any, options: Options, expected: Target, leaves: Sequence[jax.Array]) -> Any:
    types = [primitives.plain_type(jax.typeof(leaf)) for leaf in leaves]
    try:
        with jax_internals.without_vma_checks():
            return _run_flat.trace(tree, options, expected, *types).jaxpr
    except ValueError:
        if options.block_sizes is None or expected != Target("tpu"):
            raise
        return None  # The chip was a guess, and the real one may have room for these block sizes.


def _types(*avals: Any, tree: Any, call: Any, **_: Any) -> tuple[list[Any], Any]:
    q, k, v = avals[:3]
    results = [q, k, v] if tree.unflatten(avals).is_backward else primitives.output_types(q, v)
    return results, core.no_effects if call is None else call.effects


def _lower(
    ctx: mlir.LoweringRuleContext,
    target: Target,
    *values: Any,
    tree: Any,
    options: Options,
    expected: Any,
    call: Any,
) -> Any:
    types = tree.unflatten(ctx.avals_in)
    if options.interpret or options.implementation == "xla":
        target = expected
    elif options.implementation not in (None, target.platform):
        choice.refuse_platform(options, target, Problem.of(types.inputs))
    run = functools.partial(_run, options, target)
    split = automatic.split_over_devices(ctx, run, types, choice.mesh_of(types))
    if split is None and call is not None and target == expected:
        return primitives.lower_inline(ctx, core.jaxpr_as_fun(call), *values)
    return primitives.lower_inline(ctx, lambda *leaves: list((split or run)(tree.unflatten(leaves))), *values)


pass_p = core.Primitive("splash_attention")
pass_p.multiple_results = True
pass_p.def_effectful_abstract_eval(_types)
primitives.compile_when_eager(pass_p)
primitives.register_for_targets(pass_p, _lower)
primitives.fold_vmap_into_batch(pass_p, _bind)
