"""Finds the attention calls in a function, as each chip would run them, without running it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

from splash_attn.core.backend import Cotangents, Inputs
from splash_attn.core.options import HIGHER_PRIMITIVE, PASS_PRIMITIVE, Operands, Options, outline
from splash_attn.core.target import Target, needs_splitting
from splash_attn.inspect import known_values
from splash_attn.inspect.call import Call
from splash_attn.inspect.sites import MaskReader, Site, sites_in
from splash_attn.masks.pattern import Pattern

stand_in = jax.make_user_context()
"""A function to lower in place of each device's pass. It takes the whole pass's types, its options, and that
share. It is part of the key of every JAX cache, so that the user's own program never gets that lowering."""


class Found(NamedTuple):
    call: Call
    uses: int
    """Forward passes, less those that `jax.checkpoint` repeats."""
    options: Options
    expected: Target | None
    sharding: str
    cotangents: Cotangents | None
    """The types that a backward pass is given: with the logsumexp's, if any of them is."""
    tangent_passes: int
    """Those of the forward passes that give tangents too."""
    has_higher_terms: bool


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
        if "compiler_options" in str(error) and isinstance(function, functools.partial):
            return find_calls(
                function.func, (*function.args, *args), {**function.keywords, **kwargs}, platform
            )
        if "compiler_options" not in str(error) or not isinstance(function, jax.stages.Wrapped):
            raise
        # Such a `jit` must be the outermost. It traces Python numbers too, unless it has them as static.
        traced = function.trace(*args, **kwargs)
        types = [jax.ShapeDtypeStruct(kind.shape, kind.dtype) for kind in traced.jaxpr.in_avals]
        given = next(each for each in (given, leaves, types) if len(each) == len(types))
    sites, equations = list(sites_in(traced.jaxpr)), list(_equations(traced.jaxpr))
    has_mesh = any(map(_spans_devices, arrays.values())) or any(map(_states_sharding, equations))
    shards = _shards_when_lowered(traced, platform) if sites and has_mesh else {}

    masks = MaskReader(known_values.Program(traced.jaxpr, given))
    with_higher_terms = {x.params["outline"] for x in equations if x.primitive.name == HIGHER_PRIMITIVE}
    found: dict[object, Found] = {}
    mask_sites: dict[object, list[tuple[Site, Pattern]]] = {}
    for site in sites:
        options, whole = site.eqn.params["options"], site.types.inputs
        for own in shards.get(_key(site.types, options), [whole]):
            call = Call.of_pass(own, options, site.types.kind, masks.runs(site))
            mask_mod = own.pattern.function and own.pattern.function.program
            how = call.block_sizes, call.implementation, options.tuned, bool(options.interpret)
            key = call.signature, call.signature.is_packed, mask_mod, how
            uses = 0 if site.is_repeat else call.forward_passes
            if call.unknown_arrays and (uses or key not in found):
                mask_sites.setdefault(key, []).append((site, call.types.pattern))
            tangent_passes = 0 if site.types.tangents is None else call.forward_passes
            derivatives = site.types.cotangents, tangent_passes, outline(whole) in with_higher_terms
            new = Found(call, uses, options, site.eqn.params["expected"], _sharding(site, own), *derivatives)
            old = found.setdefault(key, new)
            if old is not new:
                most = max(old, new, key=lambda each: len(jax.tree.leaves(each.cotangents))).cotangents
                found[key] = old._replace(
                    call=old.call.joined(call),
                    uses=old.uses + uses,
                    cotangents=most,
                    tangent_passes=old.tangent_passes + tangent_passes,
                )
    for each, own_sites in mask_sites.items():
        found[each] = found[each]._replace(call=masks.with_masks(found[each].call, own_sites))
    return [each._replace(uses=max(each.uses, each.call.backward_passes)) for each in found.values()]


def _equations(jaxpr: Any) -> Iterator[Any]:
    """At every depth, but for the insides of a pass."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in () if eqn.primitive.name == PASS_PRIMITIVE else jaxprs_in_params(eqn.params):
            yield from _equations(inner)


def _spans_devices(value: Any) -> bool:
    sharding = getattr(value, "sharding", value)
    return isinstance(sharding, jax.NamedSharding) and sharding.mesh.size > 1


def _states_sharding(eqn: Any) -> bool:
    """Whether it may leave some mesh axes for the compiler to split over."""
    if eqn.primitive.name == PASS_PRIMITIVE:
        return any(needs_splitting(var.aval.sharding.mesh) for var in eqn.invars)
    stated = [x for name, x in eqn.params.items() if "sharding" in name or name == "devices"]
    return any(map(_spans_devices, jax.tree.leaves(stated)))


def _key(types: Operands, options: Options) -> object:
    leaves, tree = jax.tree.flatten(types)
    return tree, tuple((x.shape, x.dtype) for x in leaves), options


def _shards_when_lowered(traced: Any, platform: str | None) -> dict[object, list[Inputs]]:
    """An automatic mesh's split is settled only then. Zeros stand in for the kernels."""
    shards: dict[object, dict[object, Inputs]] = {}

    def zeros(types: Operands, options: Options, own: Operands) -> Any:
        kinds = jax.tree.map(jax.typeof, own)
        shards.setdefault(_key(types, options), {})[_key(kinds, options)] = kinds.inputs
        return jax.tree.map(lambda kind: jnp.zeros(kind.shape, kind.dtype), kinds.results_like())

    platform = platform or jax.default_backend()
    with stand_in(zeros):
        traced.lower(lowering_platforms=("cuda" if platform == "gpu" else platform,))
    return {key: list(each.values()) for key, each in shards.items()}


def _sharding(site: Site, own: Inputs) -> str:
    parts = [f"{axis}={size}" for axis, size in site.manual_axes.items()]
    for axis, name in enumerate(("batch", "heads")):
        if (ways := site.types.inputs.q.shape[axis] // own.q.shape[axis]) > 1:
            parts.append(f"{name}/{ways}")
    return " ".join(parts)
