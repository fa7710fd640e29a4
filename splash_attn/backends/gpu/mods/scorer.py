"""What happens to a tile between its products and its weights, and to its cotangents on the way back.

A plain call's scorer has no terms, and adds nothing to a kernel.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from splash_attn.backends.gpu.mods.arithmetic import evaluator, in_slices
from splash_attn.backends.gpu.mods.gradients import Gradient
from splash_attn.backends.gpu.mods.runs import Run
from splash_attn.backends.gpu.mods.terms import Grid, Place, Terms
from splash_attn.backends.gpu.plan import Plan
from splash_attn.backends.gpu.smem import Ref
from splash_attn.backends.gpu.softmax import times_slope, weights_of
from splash_attn.backends.tile.scoring import kept, unfused
from splash_attn.core.backend import Inputs
from splash_attn.pair_functions.program import Program
from splash_attn.pair_functions.terms import Term
from splash_attn.scoring.dropout import Dropout
from splash_attn.scoring.scoring import Scoring
from splash_attn.support.axes import STATIC

_NEVER_A_PRODUCT = ("add", "sub", "where", "max", "min")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scorer:
    """Arrays outside a kernel, and refs inside."""

    scoring: Scoring = dataclasses.field(metadata=STATIC)
    """Only its scale and soft cap."""
    dropout: Dropout | None = dataclasses.field(metadata=STATIC)
    """Without its seeds, which are the last two terms."""
    gradients: tuple[Gradient, ...] = dataclasses.field(metadata=STATIC)
    terms: Terms
    sums: Sequence[Ref] = ()
    """The results that hold `gradients`, once a kernel has them."""

    @classmethod
    def of(cls, inputs: Inputs, plan: Plan, tangents: Sequence[jax.Array] = ()) -> Scorer:
        """`tangents` are those of `Features.moved`."""
        scoring, dropout = inputs.scoring, inputs.scoring.dropout
        grid = Grid(plan, inputs.pattern.q_len, inputs.pattern.kv_len)
        moved = (Term(x, scoring.terms[n].kind) for n, x in zip(plan.features.moved, tangents, strict=True))
        terms, call = Terms.of((*scoring.terms, *moved, *scoring.seeds), grid), inputs.q.shape[:2]
        gradients = tuple(
            Gradient(
                grid, terms.form(n), plan.features.terms[n].dtype, scoring.terms[n].values.shape[:2], call
            )
            for n in plan.features.differentiated
        )
        dropout = dropout and dataclasses.replace(dropout, query_seeds=None, key_seeds=None)  # type: ignore[arg-type]
        return cls(Scoring(scoring.scale, scoring.soft_cap), dropout, gradients, terms)

    @property
    def plan(self) -> Plan:
        return self.terms.grid.plan

    @property
    def for_softmax(self) -> Scoring:
        """What is left to apply to `Tile.logits`."""
        return self.scoring if self.plan.features.program is None else Scoring()

    @property
    def slopes_weights(self) -> bool:
        """Whether `Tile.weights` applies a slope. If terms have gradients, `Tile.cotangents` does."""
        features = self.plan.features
        return not features.differentiated and (features.has_slope or not self.scoring.is_linear)

    @property
    def run(self) -> Run:
        return self.gradients[0].run if self.gradients else Run()

    def zeros(self) -> list[jax.Array]:
        return [gradient.zeros() for gradient in self.gradients]

    def finish(self, sums: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        return tuple(
            gradient.finish(x, self.plan.weight_gain)
            for gradient, x in zip(self.gradients, sums, strict=True)
        )

    def rows(self, place: Place) -> Rows:
        return Rows(self, place, [self.terms.fetch(n, place) for n in range(len(self.terms.terms))])


@dataclasses.dataclass(frozen=True)
class Rows:
    """A warpgroup's block of rows, with what it reads of the terms once for all its tiles."""

    scorer: Scorer
    place: Place
    sources: list[Any]

    def tile(self, copied: Mapping[int, Any], column: Callable[[], jax.Array]) -> Tile:
        """`copied` has those terms' windows that are in shared memory, and the rest are read in place.

        `column` may read the schedule, which a plain call is spared.
        """
        left = column() * self.scorer.plan.width if self.sources else None

        def window(number: int) -> Any:
            return copied[number] if number in copied else self.scorer.terms.window(number, self.place, left)

        sources = [window(number) if x is None else x for number, x in enumerate(self.sources)]
        return Tile(self.scorer, self.place, left, sources)


@dataclasses.dataclass(frozen=True)
class Tile:
    """Each method reads the terms anew, which is cheaper than keeping them in registers."""

    scorer: Scorer
    place: Place
    left: Any
    sources: list[Any]

    def logits(self, scores: jax.Array) -> jax.Array:
        """From `Scoring.scores`, in the units of `Scorer.for_softmax`."""
        if (program := self.scorer.plan.features.program) is None:
            return scores
        return _rounded(program, *self._evaluate(program, scores, [program.result]))

    def tangent(self, scores: jax.Array, d_products: jax.Array | None) -> jax.Array:
        """Of the natural logits. It may be NaN at a masked pair."""
        scoring, features = self.scorer.scoring, self.scorer.plan.features
        d_scores = [] if d_products is None else [times_slope(scoring, d_products * scoring.scale, scores)]
        if (program := features.program) is None:
            return d_scores[0]
        first = len(features.terms) - len(features.moved) - 2 * features.has_dropout
        moves = [*d_scores, *(self._read(first + n).astype(jnp.float32) for n in range(len(features.moved)))]
        steps: list[Any] = [
            *[program.score_slope] * len(d_scores),
            *(program.term_slopes[n] for n in features.moved),
        ]
        slopes = zip(moves, steps, self._evaluate(program, scores, steps), strict=True)
        return functools.reduce(lax.add, (x if program.is_constant(n, 1) else x * y for x, n, y in slopes))

    def kept(self, weights: Any) -> jax.Array:
        """Dropout, without its gain."""
        return kept(self.scorer.dropout, lambda number: self._read(number - 2), weights)

    def dropout_factors(self) -> jax.Array | None:
        """0 for a dropped pair, and the gain for a kept one."""
        dropout = self.scorer.dropout
        return None if dropout is None else self.kept(np.float32(dropout.gain))

    def weights(
        self, scores: jax.Array, mask: Callable[[jax.Array], jax.Array], shift: Sequence[jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        """A backward pass's weights, and what `cotangents` takes in their place."""
        scorer, features = self.scorer, self.scorer.plan.features
        if (program := features.program) is None:
            logits = mask(scores)
            weights = weights_of(scorer.scoring, logits, *shift)
            return weights, times_slope(scorer.scoring, weights, logits)
        # The slope comes before the mask's branch, or the steps that it shares would be kept across that.
        steps = [program.result, *[program.score_slope] * (scorer.slopes_weights and features.has_slope)]
        logits, *slope = self._evaluate(program, scores, steps)
        weights = weights_of(scorer.for_softmax, mask(_rounded(program, logits)), *shift)
        sloped = weights * _where_attended(slope[0], weights) if slope else weights
        return weights, times_slope(scorer.scoring, sloped, scores) if scorer.slopes_weights else weights

    def cotangents(self, scores: jax.Array, sloped: jax.Array, centred: jax.Array, group: Any) -> jax.Array:
        """Those of the scaled products. The first column `group` also adds to the terms' gradients.

        `centred` is the weights' cotangents, less their weighted mean.
        """
        scorer, features, d_logits = self.scorer, self.scorer.plan.features, centred * sloped
        if (program := features.program) is None or not scorer.gradients:
            return d_logits
        # The barrier has a long function computed again, not kept in registers since `weights`.
        again = lax.optimization_barrier(scores) if features.is_long else scores
        steps = [program.score_slope, *(program.term_slopes[number] for number in features.differentiated)]
        slopes = dict(zip(steps, self._evaluate(program, again, steps), strict=True))

        def times(slope: Any) -> jax.Array:
            if program.is_constant(slope, 1):
                return d_logits
            is_finite = program.steps[slope].operation == "to_float"
            return d_logits * (slopes[slope] if is_finite else _where_attended(slopes[slope], sloped))

        tiles = list(map(times, steps[1:]))

        @pl.when(group == 0)
        def _() -> None:
            for gradient, ref, tile in zip(scorer.gradients, scorer.sums, tiles, strict=True):
                gradient.add(ref, tile, self.place, self.left, scorer.plan.weight_gain)

        return times_slope(scorer.scoring, times(program.score_slope), scores)

    def _read(self, number: int) -> Any:
        return self.scorer.terms.read(number, self.sources[number], self.place, self.left)

    def _evaluate(self, program: Program, scores: jax.Array, steps: Sequence[Any]) -> list[jax.Array]:
        arguments = program, scores * self.scorer.scoring.unit, self._read, self.scorer.terms.grid.threads
        if self.scorer.plan.features.is_long:
            return in_slices(*arguments, steps)
        return list(map(evaluator(*arguments, scores.shape[1]), steps))


def _where_attended(slope: jax.Array, weights: jax.Array) -> jax.Array:
    """A slope may be NaN at a masked pair."""
    return jnp.where(weights == 0, 0.0, slope)


def dropped(tile: jax.Array, factors: jax.Array | None) -> jax.Array:
    return tile if factors is None else tile * factors


def _rounded(program: Program, logits: jax.Array) -> jax.Array:
    return logits if program.steps[program.result].operation in _NEVER_A_PRODUCT else unfused(logits)
