"""What the package's JAX primitives share, and one that waits for lowering to learn the target."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from splash_attn.dispatch.choice import Options, Target
from splash_attn.support import jax_internals
from splash_attn.support.promotion import default_promotion

_PLATFORMS = {"tpu": "tpu", "cuda": "gpu", "rocm": "gpu", None: "cpu"}


def check_at_lowering(value: jax.Array, check: Callable[[Target], object]) -> jax.Array:
    """`value`, unchanged. `check` is hashable, and is called with the target once that is known."""
    return _check_p.bind(value, check=check)


def plain_type(aval: Any) -> Any:
    return aval.update(manual_axis_type=jax.sharding.ManualAxisType(), weak_type=False)


def output_types(q: Any, v: Any) -> list[Any]:
    out = q.update(shape=(*q.shape[:3], v.shape[3]), weak_type=False)
    rows = q.sharding.update(spec=jax.P(*q.sharding.spec[:3]))
    return [out, out.update(shape=q.shape[:3], dtype=jnp.promote_types(q.dtype, jnp.float32), sharding=rows)]


def lower_inline(ctx: mlir.LoweringRuleContext, function: Callable[..., Any], *values: Any) -> Any:
    with jax_internals.without_vma_checks(), default_promotion():
        return mlir.lower_fun(function)(ctx.replace(avals_in=[*map(plain_type, ctx.avals_in)]), *values)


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


def fold_vmap_into_batch(
    primitive: core.Primitive, bind: Callable[[Any, Options], Sequence[jax.Array]]
) -> None:
    """For a primitive over a flattened tuple that starts with `Inputs`."""

    def rule(leaves: Any, dims: Any, *, tree: Any, options: Options, **_: Any) -> tuple[list[Any], list[int]]:
        mapped, dim = next((leaf, dim) for leaf, dim in zip(leaves, dims, strict=True) if dim is not None)
        size, mesh_axis = mapped.shape[dim], jax.typeof(mapped).sharding.spec[dim]
        batch = leaves[0].shape[1 if dims[0] == 0 else 0]
        may_broadcast = range(3, tree.children()[0].num_leaves)

        def fold(position: int, leaf: jax.Array, dim: int | None) -> jax.Array:
            if dim is None and position in may_broadcast and leaf.shape[0] == 1:
                return leaf
            leaf = batching.bdim_at_front(leaf, dim, size, mesh_axis)
            return jnp.broadcast_to(leaf, (size, batch, *leaf.shape[2:])).reshape(
                size * batch, *leaf.shape[2:]
            )

        results = bind(tree.unflatten(map(fold, range(len(leaves)), leaves, dims)), options)
        return [result.reshape(size, batch, *result.shape[1:]) for result in results], [0] * len(results)

    batching.primitive_batchers[primitive] = rule


def _lowering_target(ctx: mlir.LoweringRuleContext, platform: str, expected: Target | None) -> Target:
    if expected is not None and expected.platform == platform and expected.device_kind is not None:
        return expected
    backend = ctx.module_context.backend
    found = None if backend is None else Target.of(backend.devices()[0])
    return found if found is not None and found.platform == platform else Target(platform)


def _lower_check(ctx: mlir.LoweringRuleContext, target: Target, value: Any, *, check: Any) -> list[Any]:
    check(target)
    return [value]


_check_p = core.Primitive("splash_check_target")
_check_p.def_abstract_eval(lambda aval, check: aval)
compile_when_eager(_check_p)
register_for_targets(_check_p, _lower_check)
ad.deflinear2(_check_p, lambda cotangent, _, check: [cotangent])
batching.defvectorized(_check_p)
