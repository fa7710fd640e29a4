"""What the package's JAX primitives share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from splash_attn.core.target import PLATFORMS, lowering_target
from splash_attn.support import jax_internals
from splash_attn.support.modes import library_modes

CACHED_CALLS = 64
"""How many distinct calls keep their traces and eager executables. A fixed mask is part of each one."""


class _Structure:
    """A treedef that JAX's own caches do not keep alive, since they hold what is callable weakly."""

    def __init__(self, treedef: Any) -> None:
        self.unflatten = treedef.unflatten

    def __call__(self, leaves: Any) -> Any:
        return self.unflatten(leaves)

    def __repr__(self) -> str:
        return repr(self.unflatten.__self__)


_structure = functools.lru_cache(CACHED_CALLS)(_Structure)


def flatten(operands: Any) -> tuple[list[Any], Any]:
    """A primitive's arguments, and its `tree` parameter, which holds the fixed masks."""
    leaves, treedef = jax.tree.flatten(operands)
    return leaves, _structure(treedef)


def vmapped_mesh_axis(leaves: Sequence[Any], dims: Sequence[int | None]) -> Any:
    """For a batching rule: the explicit mesh axis that splits `vmap`'s own axis, or None."""
    leaf, dim = next((leaf, dim) for leaf, dim in zip(leaves, dims, strict=True) if dim is not None)
    return jax.typeof(leaf).sharding.spec[dim]


def plain_type(aval: Any) -> Any:
    return aval.update(manual_axis_type=jax.sharding.ManualAxisType(), weak_type=False)


def lower_inline(ctx: mlir.LoweringRuleContext, function: Callable[..., Any], *values: Any) -> Any:
    plain = ctx.replace(avals_in=[*map(plain_type, ctx.avals_in)])
    with jax_internals.vma_checks(False), library_modes():
        try:
            results = mlir.lower_fun(function)(plain, *values)
        except KeyError as error:
            if not any(isinstance(key, core.Effect) for key in error.args):
                raise
            raise ValueError(
                "interpret: this interpreter calls back to the host, so the call cannot be split as it is "
                "lowered. Put it inside a shard_map over every mesh axis."
            ) from None
    ctx.set_tokens_out(plain.tokens_out)  # Pallas's detailed interpreters make ordered callbacks.
    return results


def register_for_targets(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    """Registers `rule(ctx, target, *values, **params)` for every platform."""

    def lower(platform: str, ctx: mlir.LoweringRuleContext, *values: Any, **params: Any) -> Any:
        return rule(ctx, lowering_target(ctx, platform, params.get("expected")), *values, **params)

    for name, platform in [*PLATFORMS.items(), (None, "cpu")]:
        mlir.register_lowering(primitive, functools.partial(lower, platform), platform=name)


def compile_when_eager(primitive: core.Primitive) -> None:
    """Gives `primitive` an implementation that compiles once for each set of parameters and types."""

    @functools.lru_cache(CACHED_CALLS)  # JAX drops what it has cached for a function when that goes.
    def compiled(params: tuple[tuple[str, Any], ...]) -> Callable[..., Any]:
        def splash_attention(*values: jax.Array) -> Any:
            return primitive.bind(*values, **dict(params))

        return jax.jit(splash_attention)

    def run(*values: jax.Array, **params: Any) -> Any:
        # On finding a NaN, `debug_nans` would run the function again without `jit`, and so come back here.
        with jax.disable_jit(False), library_modes():
            return compiled(tuple(params.items()))(*values)

    primitive.def_impl(run)
