"""Finds the attention calls in a function, as each chip would run them, without running it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.calls.call import Call
from splash_attn.core.backend import Inputs
from splash_attn.dispatch import known_values, passes
from splash_attn.dispatch.known_values import Scope
from splash_attn.dispatch.options import Operands, Options
from splash_attn.dispatch.target import Target


class Found(NamedTuple):
    call: Call
    uses: int
    """Forward passes, less those that `jax.checkpoint` repeats."""
    options: Options
    expected: Target | None
    sharding: str


class _Site(NamedTuple):
    """One pass in the program's text."""

    eqn: Any
    scope: Scope
    runs: int
    is_repeat: bool
    manual_axes: Mapping[Any, int]

    @property
    def types(self) -> Operands:
        return self.eqn.params["tree"].unflatten(var.aval for var in self.eqn.invars)


def find_calls(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], platform: str | None
) -> list[Found]:
    """Each distinct one once, in the program's order. Arguments that are not arrays are static."""
    if not callable(function):
        raise TypeError(
            f"function must be callable, not a {type(function).__name__}. Pass it, then its arguments."
        )
    leaves, tree = jax.tree.flatten((tuple(args), dict(kwargs)))
    arrays = {
        i: x
        for i, x in enumerate(leaves)
        if hasattr(x, "shape") and hasattr(x, "dtype") and not isinstance(x, type)
    }

    def program(*traced: Any) -> list[Any]:
        replaced = dict(zip(arrays, traced, strict=True))
        positional, named = jax.tree.unflatten(tree, [replaced.get(i, leaf) for i, leaf in enumerate(leaves)])
        return [x for x in jax.tree.leaves(function(*positional, **named)) if isinstance(x, jax.Array)]

    given = list(arrays.values())
    try:
        traced = jax.jit(program).trace(*given)
    except ValueError as error:
        if "compiler_options" not in str(error) or not isinstance(function, jax.stages.Wrapped):
            raise
        # Such a `jit` must be the outermost. It traces Python numbers too, unless it has them as static.
        traced = function.trace(*args, **kwargs)
        types = [jax.ShapeDtypeStruct(kind.shape, kind.dtype) for kind in traced.jaxpr.in_avals]
        given = next(each for each in (given, leaves, types) if len(each) == len(types))
    scope = Scope(traced.jaxpr, [known_values.given(leaf) for leaf in given])
    sites = list(_sites(scope, 1, False, {}))
    has_mesh = any(_spans_devices(x) for x in arrays.values()) or _states_sharding(scope)
    shards = _shards_when_lowered(traced, platform) if sites and has_mesh else {}

    found: dict[object, Found] = {}
    for site in sites:
        options, whole = site.eqn.params["options"], site.types.inputs
        for own in shards.get(_key(site.types, options), [whole]):
            call = Call.of_pass(own, options, site.types.is_backward, site.runs)
            key = (
                call.signature,
                call.block_sizes,
                call.implementation,
                options.tuned,
                bool(options.interpret),
            )
            if key not in found or found[key].call.unknown_arrays:
                call = call.with_mask_values(_mask_values(site, own))
            count = 0 if site.is_repeat else call.forward_passes
            new = Found(call, count, options, site.eqn.params["expected"], _sharding(site, own))
            old = found.setdefault(key, new)
            if old is not new:
                found[key] = old._replace(call=old.call.joined(call), uses=old.uses + count)
    return [each._replace(uses=max(each.uses, each.call.backward_passes)) for each in found.values()]


def _sites(scope: Scope, runs: int, is_repeat: bool, manual_axes: Mapping[Any, int]) -> Iterator[_Site]:
    """A `while_loop`'s body counts once, and so does each branch of a `cond`."""
    for eqn in scope.jaxpr.eqns:
        repeats = is_repeat or "rematted_computation" in str(eqn.source_info.name_stack)
        if eqn.primitive is passes.pass_p:
            yield _Site(eqn, scope, runs, repeats, manual_axes)
            continue
        turns = eqn.params["length"] if eqn.primitive.name == "scan" else 1
        axes = dict(manual_axes)
        if eqn.primitive.name == "shard_map":
            axes |= _newly_manual(eqn)
        for inner in scope.inner_scopes(eqn) if turns else ():
            yield from _sites(inner, runs * turns, repeats, axes)


def _newly_manual(eqn: Any) -> dict[Any, int]:
    mesh = eqn.params["mesh"]
    manual = next(value for name, value in eqn.params.items() if name.endswith("manual_axes"))
    return {axis: size for axis, size in mesh.shape.items() if axis in manual and size > 1}


def _spans_devices(value: Any) -> bool:
    sharding = getattr(value, "sharding", value)
    return isinstance(sharding, jax.NamedSharding) and sharding.mesh.size > 1


def _states_sharding(scope: Scope) -> bool:
    """Whether some mesh axes may be left for the compiler to split over."""
    for eqn in scope.jaxpr.eqns:
        if eqn.primitive is passes.pass_p:
            if any(passes.needs_splitting(var.aval.sharding.mesh) for var in eqn.invars):
                return True
            continue
        stated = jax.tree.leaves(
            [x for name, x in eqn.params.items() if "sharding" in name or name == "devices"]
        )
        if any(map(_spans_devices, stated)) or any(map(_states_sharding, scope.inner_scopes(eqn))):
            return True
    return False


def _key(types: Operands, options: Options) -> object:
    leaves, tree = jax.tree.flatten(types)
    return tree, tuple((x.shape, x.dtype) for x in leaves), options


def _shards_when_lowered(traced: Any, platform: str | None) -> dict[object, list[Inputs]]:
    """An automatic mesh's split is settled only then. Zeros stand in for the kernels."""
    shards: dict[object, dict[object, Inputs]] = {}

    def stand_in(types: Operands, options: Options, own: Operands) -> Any:
        kinds = jax.tree.map(jax.typeof, own)
        shards.setdefault(_key(types, options), {})[_key(kinds, options)] = kinds.inputs
        return jax.tree.map(lambda kind: jnp.zeros(kind.shape, kind.dtype), kinds.results_like())

    platform = platform or jax.default_backend()
    with passes.stand_in(stand_in):
        traced.lower(lowering_platforms=("cuda" if platform == "gpu" else platform,))
    return {key: list(each.values()) for key, each in shards.items()}


def _mask_values(site: _Site, own: Inputs) -> list[np.ndarray | None]:
    variables = jax.tree.leaves(site.eqn.params["tree"].unflatten(site.eqn.invars).inputs.pattern)
    kinds = jax.tree.leaves(own.pattern)
    if len(variables) != len(kinds):  # Splitting made arrays of its own.
        return [None] * len(kinds)
    values = (site.scope.known(var) for var in variables)
    return [
        x if x is None else x[tuple(map(slice, kind.shape))] for x, kind in zip(values, kinds, strict=True)
    ]


def _sharding(site: _Site, own: Inputs) -> str:
    parts = [f"{axis}={size}" for axis, size in site.manual_axes.items()]
    for axis, name in enumerate(("batch", "heads")):
        if (ways := site.types.inputs.q.shape[axis] // own.q.shape[axis]) > 1:
            parts.append(f"{name}/{ways}")
    return " ".join(parts)
