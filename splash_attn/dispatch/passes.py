"""Every pass as one primitive, whose back end is settled when it is lowered.

Where tracing can already tell the target, the kernels are traced at once into the `call` parameter, so
that the jaxpr shows them and mistakes surface early. Lowering traces again only for another target.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from splash_attn.backends import registry
from splash_attn.backends.registry import Choice
from splash_attn.core.backend import Cotangents, Gradients, Inputs, Outputs, Pass
from splash_attn.core.options import PASS_PRIMITIVE, Operands, Options, Results
from splash_attn.core.target import Target, expected_target, mesh_of, needs_splitting, runs_here
from splash_attn.dispatch import one_device, primitives, residuals
from splash_attn.dispatch.batching import fold_vmap_into_batch
from splash_attn.dispatch.symbolic_batch import needs_known_batch, row_by_row
from splash_attn.inspect import census, recording, tuned
from splash_attn.support import jax_internals
from splash_attn.support.varying import vary_together


def forward(inputs: Inputs, options: Options, kind: Pass = Pass.FORWARD) -> Outputs:
    return _results(Operands(inputs, kind=kind), options)


def forward_and_tangent(
    inputs: Inputs, tangents: Gradients, options: Options, kind: Pass
) -> tuple[Outputs, Cotangents]:
    """As `Backend.forward_and_tangent`. JAX cannot differentiate it."""
    terms = tuple(x for x in inputs.with_differentiated(tangents).scoring.terms if x.needs_gradient)
    return _results(Operands(inputs, kind=kind, tangents=tangents._replace(terms=terms)), options)  # type: ignore[arg-type]


def backward(inputs: Inputs, outputs: Outputs, cotangents: Cotangents, options: Options) -> Gradients:
    """As `Backend.backward`. `outputs` may be as `residuals.save` left them."""
    return _results(Operands(inputs, outputs._replace(max_logit=None), cotangents, Pass.BACKWARD), options)


def _results(operands: Operands, options: Options) -> Any:
    structure = jax.tree.structure(jax.tree.map(jax.typeof, operands).results_like())
    return jax.tree.unflatten(structure, _bind(operands, options))


def _bind(operands: Operands, options: Options) -> Sequence[jax.Array]:
    if options.tuned is None and (in_force := tuned.current()) is not None:
        options = dataclasses.replace(options, tuned=in_force)
        in_force.usage.traces += 1
    leaves, tree = primitives.flatten(vary_together(operands))
    mesh = mesh_of(leaves)
    expected, call = expected_target(options, mesh), None
    # Transforms and splitting change the pass or its shapes, and reverse mode drops a tangent pass, so a
    # trace of these would be wasted. But only a trace tells the effects of Pallas's detailed interpreters.
    has_effects = options.interpret and (options.interpret is not True or options.platform == "gpu")
    if (
        expected is not None
        and (operands.tangents is None or has_effects)
        and not needs_splitting(mesh)
        and not any(map(jax_internals.is_transformed, leaves))
    ):
        chosen = registry.choose(options, expected, operands)
        call = _trace(tree, chosen, options, expected, leaves)
        if operands.tangents is None:
            chosen._replace(assumption=None).warn()  # Lowering may yet learn the chip.
        if chosen.assumption is None:
            tuned.note_use(chosen, options, operands)
    return pass_p.bind(*leaves, tree=tree, options=options, expected=expected, call=call)


@functools.lru_cache(primitives.CACHED_CALLS)
def _flat_pass(tree: Any, chosen: Choice, options: Options, target: Target) -> Any:
    def run_pass(*leaves: jax.Array) -> Results:
        operands = tree.unflatten(leaves)
        if operands.outputs is not None:
            # The -inf comes back only here, where `debug_infs` cannot see it even if JAX runs step by step.
            operands = operands._replace(outputs=residuals.restore(operands.outputs, options))
        run = functools.partial(one_device.run_pass, chosen, options, target)
        return row_by_row(run, operands) if needs_known_batch(chosen.entry, operands) else run(operands)

    return jax.jit(run_pass, inline=True)


def _choose_and_warn(options: Options, target: Target, operands: Operands) -> Choice:
    chosen = registry.choose(options, target, operands)
    chosen.warn(operands.needed_pass)
    tuned.note_use(chosen, options, operands)
    return chosen


def _run(ctx: Any, options: Options, target: Target, operands: Operands) -> Results:
    chosen = _choose_and_warn(options, target, operands)
    if (recorder := recording.current()) is not None:
        recorder.watch(operands, options, runs_here(ctx))
    leaves, tree = primitives.flatten(operands)
    return _flat_pass(tree, chosen, options, target)(*leaves)


def _trace(tree: Any, chosen: Choice, options: Options, expected: Target, leaves: Sequence[jax.Array]) -> Any:
    types = [primitives.plain_type(jax.typeof(leaf)) for leaf in leaves]
    try:
        with jax_internals.vma_checks(False):
            return _flat_pass(tree, chosen, options, expected).trace(*types).jaxpr
    except ValueError:
        if options.block_sizes is None or expected != Target("tpu"):
            raise
        return None  # The chip was a guess, and the real one may have room for these block sizes.


def _types(*avals: Any, tree: Any, call: Any, **_: Any) -> tuple[list[Any], Any]:
    results = jax.tree.leaves(tree.unflatten(avals).results_like())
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
    if options.interpret:
        target = expected
    elif options.platform not in (None, "xla", target.platform) and census.stand_in.value is None:
        # Faults that the right platform would not cure come first.
        one_device.settings_for(registry.choose(options, target, types), options, target, types)
        raise ValueError(
            f'implementation="{options.implementation}" cannot be compiled for a {target.platform.upper()}. '
            "Pass interpret=True to run its kernels here, or implementation=None to follow the platform."
        )
    run: Callable[[Operands], Any] = functools.partial(_run, ctx, options, target)
    if (observe := census.stand_in.value) is not None:
        run, call = functools.partial(observe, types, options), None
    split = options.partitioner and options.partitioner(ctx, run, types, mesh_of(types))
    if split is None and call is not None and target == expected and recording.current() is None:
        _choose_and_warn(options, target, types)
        return primitives.lower_inline(ctx, core.jaxpr_as_fun(call), *values)
    return primitives.lower_inline(
        ctx, lambda *leaves: jax.tree.leaves((split or run)(tree.unflatten(leaves))), *values
    )


pass_p = core.Primitive(PASS_PRIMITIVE)
pass_p.multiple_results = True
pass_p.def_effectful_abstract_eval(_types)
primitives.compile_when_eager(pass_p)
primitives.register_for_targets(pass_p, _lower)
fold_vmap_into_batch(pass_p, _bind)
