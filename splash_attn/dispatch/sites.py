"""Where a traced program's attention passes stand, and what their masks hold there."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from splash_attn.calls import known_mask
from splash_attn.calls.mask_samples import MaskSample, grouped
from splash_attn.dispatch import passes
from splash_attn.dispatch.known_values import Arrays, Place, Scope, Shard, equations, inner_jaxprs
from splash_attn.dispatch.options import Operands
from splash_attn.masks.pattern import Pattern

_MOST_TURNS = 128
"""More than a model has layers."""
_MOST_SHARDS = 8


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


class MaskReader:
    """Works out the masks of one program's passes, on one chip."""

    def __init__(self, program: Scope) -> None:
        self._program = program
        self._rough_share = functools.lru_cache(2 * _MOST_SHARDS)(_rough_share)

    def partly_known(self, site: Site, own: Pattern) -> Pattern:
        """`own`, which is one chip's types, with those values that the site's first turn shows."""
        return next(self._on_shards(site, own, 0))

    def samples(self, site: Site, own: Pattern) -> tuple[MaskSample, ...]:
        """Each turn counts with its densest shard, since the others wait for that one."""
        turns = np.random.default_rng(0).choice(site.runs, min(site.runs, _MOST_TURNS), replace=False)
        found: tuple[MaskSample, ...] = ()
        for turn in sorted(turns.tolist()):
            patterns = itertools.takewhile(_is_known, self._on_shards(site, own, turn))
            if shards := [self._sample(pattern, site.runs / len(turns)) for pattern in patterns]:
                found = grouped((*found, max(shards, key=lambda sample: sample.rough_share)))
        return found

    def _sample(self, pattern: Pattern, passes: float) -> MaskSample:
        leaves, tree = jax.tree.flatten(pattern)
        return MaskSample(pattern, self._rough_share(tree, Arrays(leaves)), passes)

    def _on_shards(self, site: Site, own: Pattern, turn: int) -> Iterator[Pattern]:
        variables = jax.tree.leaves(site.eqn.params["tree"].unflatten(site.eqn.invars).inputs.pattern)
        kinds, tree = jax.tree.flatten(own)
        if len(variables) != len(kinds):  # Splitting made arrays of its own.
            yield own
            return
        whole = np.max([var.aval.shape[:2] for var in variables], axis=0)
        part = np.max([kind.shape[:2] for kind in kinds], axis=0)
        turns = np.unravel_index(turn, [level.turns for level in site.path]) if site.path else ()
        for shard in _some_shards(site.manual_axes | dict(enumerate((whole // part).tolist()))):
            scope = self._program
            for level, own_turn in zip(site.path, turns, strict=True):
                scope = scope.inner(*level, int(own_turn), shard)
            values = map(scope.known, variables)
            yield jax.tree.unflatten(tree, (_own_part(*x, shard) for x in zip(values, kinds, strict=True)))


def _some_shards(sizes: Mapping[Any, int]) -> Iterator[Shard]:
    """The last comes first: a causal mask leaves it the most keys."""
    count = math.prod(sizes.values())
    for device in np.linspace(count - 1, 0, min(count, _MOST_SHARDS)).round().astype(int):
        numbers = np.unravel_index(device, tuple(sizes.values()))
        yield {axis: Place(int(n), size) for (axis, size), n in zip(sizes.items(), numbers, strict=True)}


def _own_part(value: np.ndarray | None, kind: Any, shard: Shard) -> Any:
    """An automatic mesh splits the batch and the heads, which `shard` numbers 0 and 1."""
    if value is None:
        return kind
    is_split = [whole > part for whole, part in zip(value.shape[:2], kind.shape[:2], strict=True)]
    cuts = (shard[axis].cut(value.shape[axis]) if is_split[axis] else slice(None) for axis in (0, 1))
    return np.asarray(value[tuple(cuts)], kind.dtype)


def _is_known(pattern: Pattern) -> bool:
    return all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(pattern))


def _rough_share(tree: Any, leaves: Arrays) -> float:
    return float(known_mask.rough_share(tree.unflatten(leaves.values)))
