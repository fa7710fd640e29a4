"""Where a traced program's attention passes stand, and what their masks hold there."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import heapq
import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from splash_attn.core.options import PASS_PRIMITIVE, Operands
from splash_attn.inspect import known_mask
from splash_attn.inspect.call import Call
from splash_attn.inspect.formulas import Formula, Index, Unknown
from splash_attn.inspect.known_values import Place, Program, Scope, Shard
from splash_attn.inspect.mask_samples import MaskSample, Tally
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


class Site(NamedTuple):
    """One pass in the program's text."""

    eqn: Any
    path: tuple[_Level, ...]

    @property
    def types(self) -> Operands:
        return self.eqn.params["tree"].unflatten(var.aval for var in self.eqn.invars)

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
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == PASS_PRIMITIVE:
            yield Site(eqn, path)
        elif eqn.primitive.name != "scan" or eqn.params["length"]:
            for inner in jaxprs_in_params(eqn.params):
                yield from sites_in(inner, (*path, _Level(eqn, inner)))


type _OnShard = tuple[Formula | None, ...]
"""A mask's arrays on one chip, with None for those that are unknown."""
type _Turns = tuple[int | None, ...]
"""One for each level of a site's path."""


class MaskReader:
    """Works out the masks of one program's passes. Each site comes with its mask's types on one chip."""

    def __init__(self, program: Program) -> None:
        self._program, self._formulas = program, program.formulas

    def runs(self, site: Site) -> int:
        """A loop whose length is unknown counts once, and so does a branch whose condition is."""
        return sum(weight for _, weight in self._visits(site, _MOST_TURNS))

    def with_masks(self, call: Call, sites: Sequence[tuple[Site, Pattern]]) -> Call:
        """If any site's mask is not wholly known, the call has only what is known of that one."""
        weights: dict[tuple[Any, tuple[_OnShard, ...]], int] = collections.defaultdict(int)
        for site, own in sites:
            partly_known = None
            for turns, weight in self._visits(site, min(_MOST_TURNS, max(_MOST_VISITS // len(sites), 1))):
                shards = tuple(dict.fromkeys(self._on_shards(site, own, turns)))
                partly_known = next((shard for shard in shards if None in shard), partly_known)
                weights[jax.tree.structure(own), shards] += weight
            if partly_known:
                return self._partly_known(call, own, partly_known)
        # Shuffled, so that the masks that are kept are not those of a loop's first turns or of its last.
        shuffled = random.Random(0).sample(list(weights.items()), len(weights))
        tally, limit = Tally(), self._formulas.computed_elements + _MOST_COMPUTED
        for (tree, shards), weight in heapq.nlargest(_MOST_TURNS, shuffled, key=lambda item: item[1]):
            try:
                tally.add(self._busiest(tree, shards, weight))
            except (Unknown, RecursionError):
                return call
            if self._formulas.computed_elements > limit:
                break
        return dataclasses.replace(call, masks=tally.samples())

    def _visits(self, site: Site, most: int) -> list[tuple[_Turns, int]]:
        """A sample of the times that the busiest chip reaches the site, and how many each stands for."""
        can_differ = any(level.eqn.primitive.name in ("cond", "while") for level in site.path)
        by_shard = (
            list(_sample_turns(self._program.scope, site.path, shard, most, np.random.default_rng(0)))
            for shard in itertools.islice(_some_shards(site.manual_axes), None if can_differ else 1)
        )
        # What these arguments never reach, others may.
        return max(by_shard, key=lambda visits: sum(x for _, x in visits)) or [((None,) * len(site.path), 1)]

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

    def _on_shards(self, site: Site, own: Pattern, turns: _Turns) -> Iterator[_OnShard]:
        variables = jax.tree.leaves(site.eqn.params["tree"].unflatten(site.eqn.invars).inputs.pattern)
        kinds = jax.tree.leaves(own)
        if len(variables) != len(kinds):  # Splitting made arrays of its own.
            yield (None,) * len(kinds)
            return
        whole = np.max([var.aval.shape[:2] for var in variables], axis=0)
        part = np.max([kind.shape[:2] for kind in kinds], axis=0)
        for shard in _some_shards(site.manual_axes | dict(enumerate((whole // part).tolist()))):
            scope = self._program.scope
            for level, own_turn in zip(site.path, turns, strict=True):
                scope = scope.inner(*level, own_turn, shard)
            formulas = map(scope.known, variables)
            yield tuple(x and self._own_part(x, kind, shard) for x, kind in zip(formulas, kinds, strict=True))

    def _own_part(self, whole: Formula, kind: Any, shard: Shard) -> Formula:
        """An automatic mesh splits the batch and the heads, which `shard` numbers 0 and 1."""
        is_split = [whole.shape[axis] > kind.shape[axis] for axis in (0, 1)]
        cuts = (shard[axis].cut(whole.shape[axis]) if is_split[axis] else slice(None) for axis in (0, 1))
        return self._formulas.of(Index(tuple(cuts)), (whole,), kind.shape) if any(is_split) else whole


def _sample_turns(
    scope: Scope, path: Sequence[_Level], shard: Shard, most: int, rng: np.random.Generator
) -> Iterator[tuple[_Turns, int]]:
    """One turn from each equal stretch of a loop. Even steps could fall in with the layers' own period."""
    if not path:
        yield (), 1
        return
    turns = scope.turns(*path[0])
    count = 1 if turns is None else min(turns, most)
    for stretch in range(count):
        start, stop = ((turns or 1) * edge // count for edge in (stretch, stretch + 1))
        turn = None if turns is None else int(rng.integers(start, stop))
        inner = scope.inner(*path[0], turn, shard)
        for deeper, weight in _sample_turns(inner, path[1:], shard, most // count, rng):
            yield (turn, *deeper), weight * (stop - start)


def _some_shards(sizes: Mapping[Any, int]) -> Iterator[Shard]:
    """The last comes first: a causal mask leaves it the most keys."""
    count = math.prod(sizes.values())
    for device in np.linspace(count - 1, 0, min(count, _MOST_SHARDS)).round().astype(int):
        numbers = np.unravel_index(device, tuple(sizes.values()))
        yield {axis: Place(int(n), size) for (axis, size), n in zip(sizes.items(), numbers, strict=True)}
