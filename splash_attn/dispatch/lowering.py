"""Primitives that wait for lowering to learn the target, so that only its back end is ever traced."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from splash_attn.backend import Gradients, Outputs, Problem
from splash_attn.dispatch import jax_internals
from splash_attn.dispatch.choice import Operands, Options, Target, choose_kernels, run_pass, settings_for

_PLATFORMS = {"tpu": "tpu", "cuda": "gpu", "rocm": "gpu", None: "cpu"}


def run_on_device(
    operands: Operands, options: Options, expected: Target | None, *, trace_now: bool = True
) -> Outputs | Gradients:
    """One pass on one device. The kernels of an `expected` target are traced at once, so that the jaxpr
    shows them and mistakes surface early; lowering traces again only if it meets another target."""
    leaves, tree = jax.tree.flatten(operands)
    call = None
    if trace_now and expected is not None:
        try:
            call = trace(_run_flat, (tree, options, expected), leaves)
        except ValueError:
            if expected.device_kind is not None:
                raise
            # The chip was a guess, and the real one may have room for these block sizes.
    results = _kernels_p.bind(*leaves, tree=tree, options=options, expected=expected, call=call)
    return pack_results(operands, results)


def check_at_lowering(value: jax.Array, check: Callable[[Target], object]) -> jax.Array:
    """`value`, unchanged. `check` is hashable, and is called with the target once that is known."""
    return _check_p.bind(value, check=check)


def trace(function: Any, static: tuple[Any, ...], leaves: Sequence[Any]) -> Any:
    """The jaxpr of a jitted `function(*static, *leaves)`, from JAX's cache where it can be."""
    with jax_internals.without_vma_checks():
        return function.trace(*static, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)).jaxpr


def lower_inline(ctx: mlir.LoweringRuleContext, function: Callable[..., Any], *values: Any) -> Any:
    plain = [aval.update(manual_axis_type=jax.sharding.ManualAxisType()) for aval in ctx.avals_in]
    with jax_internals.without_vma_checks():
        return mlir.lower_fun(function)(ctx.replace(avals_in=plain), *values)


def pack_results(operands: Operands, results: Sequence[Any]) -> Outputs | Gradients:
    return Gradients(*results) if operands.is_backward else Outputs(*results)


def output_types(q: Any, v: Any) -> list[Any]:
    rows = q.sharding.update(spec=jax.P(*q.sharding.spec[:3]))
    return [
        q.update(shape=(*q.shape[:3], v.shape[3]), weak_type=False),
        q.update(
            shape=q.shape[:3], dtype=jnp.promote_types(q.dtype, jnp.float32), sharding=rows, weak_type=False
        ),
    ]


def pass_types(*avals: Any, tree: Any, call: Any, **_: Any) -> tuple[list[Any], Any]:
    """The abstract evaluation of a primitive over flattened `Operands`."""
    q, k, v = avals[:3]
    results = [q, k, v] if tree.unflatten(avals).is_backward else output_types(q, v)
    return results, core.no_effects if call is None else call.effects


def register_for_targets(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    """Registers `rule(ctx, target, *values, **params)` for every platform."""

    def lower(platform: str, ctx: mlir.LoweringRuleContext, *values: Any, **params: Any) -> Any:
        return rule(ctx, _lowering_target(ctx, platform, params.get("expected")), *values, **params)

    for name, platform in _PLATFORMS.items():
        mlir.register_lowering(primitive, functools.partial(lower, platform), platform=name)


def compile_when_eager(primitive: core.Primitive) -> None:
    """Gives `primitive` an implementation that compiles once for each set of parameters and types."""

    @functools.partial(jax.jit, static_argnums=0)
    def splash_attention(params: tuple[tuple[str, Any], ...], *values: jax.Array) -> Any:
        return primitive.bind(*values, **dict(params))

    def run(*values: jax.Array, **params: Any) -> Any:
        with jax.disable_jit(False):
            return splash_attention(tuple(params.items()), *values)

    primitive.def_impl(run)


def _lowering_target(ctx: mlir.LoweringRuleContext, platform: str, expected: Target | None) -> Target:
    if expected is not None and expected.platform == platform and expected.device_kind is not None:
        return expected
    backend = ctx.module_context.backend
    devices = getattr(ctx.module_context.axis_context, "device_assignment", None)
    found = [Target.of(device) for device in (devices or (backend.devices() if backend else ()))[:1]]
    return found[0] if found and found[0].platform == platform else Target(platform)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _run_flat(tree: Any, options: Options, target: Target, *leaves: jax.Array) -> list[jax.Array]:
    return list(run_pass(tree.unflatten(leaves), options, target))


def _lower_kernels(
    ctx: mlir.LoweringRuleContext, target: Target, *values: Any, tree: Any, options: Options, **traced: Any
) -> Any:
    if not options.interpret and options.implementation not in (None, "xla", target.platform):
        _refuse_platform(options, target, Problem.of(tree.unflatten(ctx.avals_in).inputs))
    if traced["call"] is not None and (options.interpret or target == traced["expected"]):
        return lower_inline(ctx, core.jaxpr_as_fun(traced["call"]), *values)
    return lower_inline(ctx, functools.partial(_run_flat, tree, options, target), *values)


def _refuse_platform(options: Options, target: Target, problem: Problem) -> None:
    if (kernels := choose_kernels(options, target, problem)) is not None:
        settings_for(kernels, options, problem)  # Faults that the right platform would not cure come first.
    raise ValueError(
        f'implementation="{options.implementation}" cannot be compiled for a {target.platform.upper()}. '
        "Pass interpret=True to run its kernels here, or implementation=None to follow the platform."
    )


def _lower_check(ctx: mlir.LoweringRuleContext, target: Target, value: Any, *, check: Any) -> list[Any]:
    check(target)
    return [value]


_kernels_p = core.Primitive("splash_kernels")
_kernels_p.multiple_results = True
_kernels_p.def_effectful_abstract_eval(pass_types)
register_for_targets(_kernels_p, _lower_kernels)

_check_p = core.Primitive("splash_check_target")
_check_p.def_abstract_eval(lambda aval, check: aval)
compile_when_eager(_check_p)
register_for_targets(_check_p, _lower_check)
ad.deflinear2(_check_p, lambda cotangent, _, check: [cotangent])
batching.defvectorized(_check_p)
