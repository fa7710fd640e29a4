"""Where a traced program's attention passes stand, and what their masks hold there."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import heapq
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from splash_attn.calls import known_mask
from splash_attn.calls.call import Call
from splash_attn.calls.mask_samples import MaskSample, Tally
from splash_attn.dispatch import passes
from splash_attn.dispatch.formulas import Formula, Index, Unknown
from splash_attn.dispatch.known_values import Place, Program, Shard, equations, inner_jaxprs
from splash_attn.dispatch.options import Operands
from splash_attn.masks.pattern import Pattern

_MOST_TURNS = 128
"""More than a model has layers."""
_MOST_VISITS = 512
"""Turns, over all the sites of one call."""
_MOST_SHARDS = 8
_MOST_COMPUTED = 1 << 31
"""Elements, which take some seconds. Past this, the masks found so far stand for the rest."""


class _Level(NamedTuple):
    """An equation, and the one of its jaxprs that leads to the pass."""

    eqn: Any
    jaxpr: Any

    @property
    def turns(self) -> int:
        """A `while_loop`'s body counts once, and so does each branch of a `cond`."""
        return self.eqn.params["length"] if self.eqn.primitive.name == "scan" else 1


class Site(NamedTuple):
    """One pass in the program's text."""

    eqn: Any
    path: tuple[_Level, ...]

    @property
    def types(self) -> Operands:
        return self.eqn.params["tree"].unflatten(var.aval for var in self.eqn.invars)

    @property
    def runs(self) -> int:
        return math.prod(level.turns for level in self.path)

    @property
    def is_repeat(self) -> bool:
        """Whether `jax.checkpoint` makes it again, for the backward pass."""
        around = [self.eqn, *(level.eqn for level in self.path)]
        return any("rematted_computation" in str(eqn.source_info.name_stack) for eqn in around)

    @property
    def manual_axes(self) -> dict[Any, int]:
        maps = [level.eqn.params for level in self.path if level.eqn.primitive.name == "shard_map"]
        return {
            axis: size
            for params in maps
            for axis, size in params["mesh"].shape.items()
            if size > 1 and axis in next(x for name, x in params.items() if name.endswith("manual_axes"))
        }


def sites_in(jaxpr: Any, path: tuple[_Level, ...] = ()) -> Iterator[Site]:
    for eqn in equations(jaxpr):
        if eqn.primitive is passes.pass_p:
            yield Site(eqn, path)
            continue
        for level in (_Level(eqn, inner) for inner in inner_jaxprs(eqn)):
            yield from sites_in(level.jaxpr, (*path, level)) if level.turns else ()


type _OnShard = tuple[Formula | None, ...]
"""A mask's arrays on one chip, with None for those that are unknown."""


class MaskReader:
    """Works out the masks of one program's passes. Each site comes with its mask's types on one chip."""

    def __init__(self, program: Program) -> None:
        self._program, self._formulas = program, program.formulas

    def with_masks(self, call: Call, sites: Sequence[tuple[Site, Pattern]]) -> Call:
        """If any site's mask is not wholly known, the call has only what is known of that one."""
        weights: dict[tuple[Any, tuple[_OnShard, ...]], float] = collections.defaultdict(float)
        for site, own in sites:
            count = min(site.runs, _MOST_TURNS, max(_MOST_VISITS // len(sites), 1))
            for turn in np.random.default_rng(0).choice(site.runs, count, replace=False):
                shards = tuple(dict.fromkeys(self._on_shards(site, own, turn)))
                if partly_known := next((shard for shard in shards if None in shard), None):
                    return self._partly_known(call, own, partly_known)
                weights[jax.tree.structure(own), shards] += site.runs / count
        tally, limit = Tally(), self._formulas.computed_elements + _MOST_COMPUTED
        for (tree, shards), weight in heapq.nlargest(_MOST_TURNS, weights.items(), key=lambda item: item[1]):
            try:
                tally.add(self._busiest(tree, shards, weight))
            except (Unknown, RecursionError):
                return call
            if self._formulas.computed_elements > limit:
                break
        return dataclasses.replace(call, masks=tally.samples())

    def _busiest(self, tree: Any, shards: Sequence[Any], passes: float) -> MaskSample:
        """The other chips wait for that one."""
        arrays = self._formulas.evaluate([formula for shard in shards for formula in shard])
        patterns = map(tree.unflatten, itertools.batched(arrays, tree.num_leaves))
        samples = (
            MaskSample(pattern, float(known_mask.rough_share(pattern)), passes) for pattern in patterns
        )
        return max(samples, key=lambda sample: sample.rough_share)

    def _partly_known(self, call: Call, own: Pattern, formulas: _OnShard) -> Call:
        leaves, tree = jax.tree.flatten(own)
        for number, formula in enumerate(formulas):
            with contextlib.suppress(Unknown, RecursionError):
                leaves[number] = self._formulas.evaluate([formula])[0] if formula else leaves[number]
        return dataclasses.replace(call, types=call.types._replace(pattern=jax.tree.unflatten(tree, leaves)))

    def _on_shards(self, site: Site, own: Pattern, turn: int) -> Iterator[_OnShard]:
        variables = jax.tree.leaves(site.eqn.params["tree"].unflatten(site.eqn.invars).inputs.pattern)
        kinds = jax.tree.leaves(own)
        if len(variables) != len(kinds):  # Splitting made arrays of its own.
            yield (None,) * len(kinds)
            return
        whole = np.max([var.aval.shape[:2] for var in variables], axis=0)
        part = np.max([kind.shape[:2] for kind in kinds], axis=0)
        turns = np.unravel_index(turn, [level.turns for level in site.path]) if site.path else ()
        for shard in _some_shards(site.manual_axes | dict(enumerate((whole // part).tolist()))):
            scope = self._program.scope
            for level, own_turn in zip(site.path, turns, strict=True):
                scope = scope.inner(*level, int(own_turn), shard)
            formulas = map(scope.known, variables)
            yield tuple(x and self._own_part(x, kind, shard) for x, kind in zip(formulas, kinds, strict=True))

    def _own_part(self, whole: Formula, kind: Any, shard: Shard) -> Formula:
        """An automatic mesh splits the batch and the heads, which `shard` numbers 0 and 1."""
        is_split = [whole.shape[axis] > kind.shape[axis] for axis in (0, 1)]
        cuts = (shard[axis].cut(whole.shape[axis]) if is_split[axis] else slice(None) for axis in (0, 1))
        return self._formulas.of(Index(tuple(cuts)), (whole,), kind.shape) if any(is_split) else whole


def _some_shards(sizes: Mapping[Any, int]) -> Iterator[Shard]:
    """The last comes first: a causal mask leaves it the most keys."""
    count = math.prod(sizes.values())
    for device in np.linspace(count - 1, 0, min(count, _MOST_SHARDS)).round().astype(int):
        numbers = np.unravel_index(device, tuple(sizes.values()))
        yield {axis: Place(int(n), size) for (axis, size), n in zip(sizes.items(), numbers, strict=True)}
