"""The forward kernel: an online softmax over each query tile's live key tiles.

In the tangent pass it also makes the products that `tile/tangents.py` describes.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from splash_attn.backends.tile import softmax
from splash_attn.backends.tile.scoring import exp, logit_unit
from splash_attn.backends.tile.tangents import NO_TANGENTS, Moving, factors
from splash_attn.backends.tpu import layouts
from splash_attn.backends.tpu.cache import Cache, CachedTile
from splash_attn.backends.tpu.grid import Grid, Step
from splash_attn.backends.tpu.layouts import Block, tile_slice
from splash_attn.backends.tpu.mask_operands import MaskOperands, StoredTileBuffers, prepare_mask
from splash_attn.backends.tpu.scales import TileScales, scale_operands
from splash_attn.backends.tpu.term_operands import Tile
from splash_attn.backends.tpu.tile_math import (
    Piece,
    PieceShape,
    adder,
    for_each_piece,
    multiplier,
    parts,
    rounded_product,
    rounded_to_bfloat16,
)
from splash_attn.backends.tpu.tile_scoring import ScoringOperands, TileScoring, prepare_scoring
from splash_attn.backends.tpu.tile_walk import TileWalk
from splash_attn.backends.tpu.tiling import INVARIANT_KEYS, LANES, SUBLANES, Tiling, native_keys_dtype
from splash_attn.core.backend import Cotangents, Gradients, Inputs, Kernel, Outputs, Settings
from splash_attn.core.block_sizes import QKVLayout
from splash_attn.scoring.scales import Scales
from splash_attn.scoring.scoring import Scoring

_PIECE = PieceShape(queries=256, keys=512, lead=3 << 17)
_V5E_PIECE = PieceShape(queries=256, keys=256, lead=1 << 17)
"""For head dims that fill a v5e's MXUs, which then set the pace and need less work queued."""
_PACED_KEYS = 128
_ONES = 2 * SUBLANES  # The rows in one vreg of bfloat16.


class _Operands(NamedTuple):
    q: Any
    kv: Any
    """The keys and the values, or a cache's pieces."""
    sinks: Any
    mask: MaskOperands
    scoring: ScoringOperands
    tangents: Any
    """Of q, k and v, each None if it has none."""
    scales: Scales


class _Results(NamedTuple):
    out: Any
    out_remainder: Any
    statistics: _Statistics
    tangents: Cotangents | None


class _Statistics(NamedTuple):
    """One value for each query. Those that the call does not need are None."""

    logsumexp: Any
    row_max: Any
    total: Any
    """This and `row_max` take the logsumexp's place where its remainder is needed too."""
    max_logit: Any


class _Running(NamedTuple):
    """The softmax so far, with queries along the lanes."""

    maximum: Any
    total: Any
    """Summed over keys down to one value a sublane; the rest of the sum waits for the end."""
    weighted: Any
    rounded_total: Any
    """The sum of the weights as the MXU sees them, or None. Only divided by this is `weighted` a mean of the
    values, as `Outputs.out_remainder` needs it to be."""
    stored_tiles: StoredTileBuffers | None
    tangents: _RunningTangents


class _RunningTangents(NamedTuple):
    """Those that the call does not need are None."""

    weighted: Any
    total: Any
    rounded_total: Any
    """As the MXU sees its terms. Where a row attends to few keys, only this cancels them in `weighted`."""


def forward(
    inputs: Inputs,
    settings: Settings,
    tiling: Tiling,
    cache: Cache | None,
    tangents: Gradients = NO_TANGENTS,
    *,
    with_remainder: bool,
) -> tuple[Outputs, Any]:
    """The outputs, and their tangents or None. A `cache` is read in place of the keys and values.

    `with_remainder` asks for the logsumexp's remainder. The output's is kept whenever bfloat16 is trained.
    """
    problem, sizes, moving = tiling.problem, settings.block_sizes, Moving.of(tangents)
    grid = Grid.build(Kernel.FORWARD, tiling, inputs.pattern, settings.chip)
    grid = dataclasses.replace(grid, row_words=cache.table(tiling) if cache else None)
    mask = prepare_mask(inputs.pattern, grid)
    scoring, scoring_specs = prepare_scoring(inputs.scoring, grid, tangents.terms)
    scales, scale_specs = scale_operands(inputs, grid)
    sinks = sinks_spec = None
    if inputs.scoring.sinks is not None and inputs.scoring.sinks.ndim == 3:  # Those of a packed group.
        by_query = jnp.broadcast_to(inputs.scoring.sinks, inputs.q.shape[:3])
        sinks, sinks_spec = layouts.stored_statistics(by_query, tiling.padded_q_len), grid.statistics()
    elif inputs.scoring.sinks is not None:
        shape = (problem.batch, problem.q_heads, 1, tiling.tile_q)
        sinks = jnp.broadcast_to(inputs.scoring.sinks[:, :, None, None], shape)
        sinks_spec = grid.spec(
            (None, tiling.heads, *shape[2:]), lambda step: (step.batch, step.q_heads, 0, 0)
        )

    def body(step: Step, operands: _Operands, results: _Results, running: _Running) -> None:
        walk = TileWalk(mask, tiling, step, operands.mask, running.stored_tiles)
        walk.for_each_query_tile(
            _Forward(walk, settings, inputs.scoring, cache, operands, results, running).query_tile
        )

    def per_query(rows: int) -> Any:
        return pltpu.VMEM((tiling.heads, rows, tiling.block_q), jnp.float32)

    keeps_remainder = settings.is_training and inputs.dtype == jnp.bfloat16

    def wanted_results(like_out: Any, per_row: Any) -> _Results:
        """The results' shapes or their specs, from those of the output and of one value for each query."""
        wanted = (not with_remainder, with_remainder, with_remainder, problem.returns_max_logit)
        statistics = _Statistics(*(per_row if is_wanted else None for is_wanted in wanted))
        of_tangents = Cotangents(like_out, per_row) if any(moving) else None
        return _Results(like_out, like_out if keeps_remainder else None, statistics, of_tangents)

    leading = (problem.batch, problem.q_heads)
    out_axes = layouts.ordered(tiling.padded_q_len, problem.head_dim_v, sizes.v_layout)
    k, v = (None, None) if cache else (inputs.k, inputs.v)
    (q, *kv), (q_spec, *kv_specs) = grid.laid_out(inputs.q, k, v, sizes)
    kv, kv_specs = cache.operands(grid) if cache else (kv, kv_specs)
    moved, moved_specs = grid.laid_out(tangents.q, tangents.k, tangents.v, sizes)
    operands = _Operands(q, kv, sinks, mask.operands, scoring, moved, scales)
    read = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (inputs.k, inputs.v)] if cache else kv
    *stored, statistics, moved = grid.call(
        body,
        operands,
        settings,
        counted=operands._replace(kv=read),
        in_specs=_Operands(q_spec, kv_specs, sinks_spec, mask.specs, scoring_specs, moved_specs, scale_specs),
        out_shape=wanted_results(
            jax.ShapeDtypeStruct((*leading, *out_axes), inputs.dtype),
            jax.ShapeDtypeStruct((*leading, 1, tiling.padded_q_len), jnp.float32),
        ),
        out_specs=wanted_results(grid.queries(problem.head_dim_v, sizes.v_layout), grid.statistics()),
        scratch=_Running(
            per_query(1),
            per_query(SUBLANES),
            per_query(problem.head_dim_v),
            per_query(1) if keeps_remainder and inputs.scoring.dropout is None else None,
            mask.scratch,
            _RunningTangents(
                per_query(problem.head_dim_v) if any(moving) else None,
                *[per_query(SUBLANES) if moving.logits else None] * 2,
            ),
        ),
    )

    def trimmed(rows: jax.Array) -> jax.Array:
        return rows[:, :, 0, : problem.q_len]

    restored = functools.partial(layouts.restored, length=problem.q_len, layout=sizes.v_layout)
    logsumexp, row_max, total, max_logit = jax.tree.map(trimmed, statistics)
    logsumexp, remainder = (
        softmax.logsumexp_and_remainder(row_max, total) if with_remainder else (logsumexp, None)
    )
    out, out_remainder = jax.tree.map(restored, stored)
    outputs = Outputs(out, logsumexp, remainder, max_logit, out_remainder)
    return outputs, moved and Cotangents(restored(moved.out), trimmed(moved.logsumexp))


@dataclasses.dataclass(frozen=True)
class _LaidOutTile:
    """The counterpart of a `CachedTile`."""

    k: Block
    v: Block
    column: jax.Array
    size: int

    def keys(self, head: int, part: range) -> jax.Array:
        return self.k.seq_major(head, tile_slice(self.column, self.size, part))

    def values(self, head: int, part: range, scale: jax.Array | None = None) -> jax.Array:
        values = self.v.seq_minor(head, tile_slice(self.column, self.size, part))
        return values if scale is None else values.astype(jnp.float32) * scale


@dataclasses.dataclass(frozen=True)
class _Forward:
    walk: TileWalk
    settings: Settings
    scoring: Scoring
    cache: Cache | None
    operands: _Operands
    results: _Results
    running: _Running

    def query_tile(self, row: jax.Array) -> None:
        queries, entry = tile_slice(row, self.walk.tiling.tile_q), self.walk.step.entry
        pl.when(entry.opens_row)(lambda: self._begin(queries))
        self.walk.for_each_key_tile(row, functools.partial(self._accumulate, row))
        pl.when(entry.closes_row)(lambda: self._finish(queries))

    def _begin(self, queries: pl.Slice) -> None:
        # Finite, so that a row with no key so far subtracts it from -inf and not -inf from -inf.
        lowest = float(jnp.finfo(jnp.float32).min)
        if self.scoring.function is None:
            lowest /= max(2.0, 2 * self.scoring.unit)  # It must stay finite once scaled, too.
        running = self.running
        sums = jax.tree.leaves((running.total, running.weighted, running.rounded_total, running.tangents))
        for ref, value in [(running.maximum, lowest), *((ref, 0.0) for ref in sums)]:
            ref[:, :, queries] = jnp.full((*ref.shape[:2], queries.size), value, jnp.float32)

    def _accumulate(self, row: jax.Array, column: jax.Array, allowed: jax.Array | None) -> None:
        tiling, sizes, running = self.walk.tiling, self.settings.block_sizes, self.running
        product, unit = multiplier(self.settings, self.scoring), logit_unit(self.scoring)
        tile = Tile(tiling, self.walk.step, row, column)
        scoring = TileScoring(self.scoring, self.operands.scoring, tile, allowed)
        kv: CachedTile | _LaidOutTile
        if self.cache is None:
            k, v = map(Block, self.operands.kv, (sizes.k_layout, sizes.v_layout))
            kv = _LaidOutTile(k, v, column, tiling.tile_kv)
        else:
            kv = CachedTile(self.cache, tiling, self.walk.step, self.operands.kv, allowed is not None)
        scales, dtype = TileScales(self.operands.scales, tile), self.results.out.dtype
        keys_dtype = native_keys_dtype(tiling.problem, self.settings.chip) or dtype
        load_keys = functools.cache(lambda head, part: kv.keys(head, part).astype(keys_dtype))

        @functools.cache
        def load_values(head: int, part: range) -> jax.Array:
            values = kv.values(head, part, scales.of_values(head, part)).astype(dtype)
            if running.rounded_total is None:
                return values
            # Rows of ones sum the weights on the MXU, which has more time to spare than the VPU.
            return jnp.concatenate([jnp.ones((_ONES, len(part)), values.dtype), values])

        d_q, d_k, d_v = self.operands.tangents
        moved = _LaidOutTile(Block(d_k, sizes.k_layout), Block(d_v, sizes.v_layout), column, tiling.tile_kv)
        queries_and_keys = factors(
            [self.operands.q, *[d_q] * (d_q is not None)],
            [load_keys, *[functools.cache(moved.keys)] * (d_k is not None)],
        )
        load_moved_values = functools.cache(moved.values)

        def multiplied(piece: Piece, queries: pl.Slice, q: Any, load: Any) -> jax.Array:
            keys = load(tiling.kv_head_of(piece.head), piece.keys)
            if sizes.q_layout == QKVLayout.SEQ_MINOR:
                return product(keys, q[piece.head, :, queries])
            return product(keys, q[piece.head, queries, :], transpose_right=True)

        def score(piece: Piece) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array | None]:
            at = (piece.head, slice(None), tile_slice(row, tiling.tile_q, piece.queries))
            products, *d_products = (
                functools.reduce(jnp.add, [multiplied(piece, at[2], *pair) for pair in each])
                for each in queries_and_keys
            )
            scored, d_logits = scoring.score(piece, scales.products(piece, products)), None
            if running.tangents.total is not None:
                d_logits = scoring.tangent(piece, scored, next(iter(d_products), None))
            previous = running.maximum[at]
            maximum = running.maximum[at] = jnp.maximum(previous, scored.logits.max(0, keepdims=True))
            return scored.logits, maximum, exp(previous - maximum, unit), d_logits

        pacer = _Pacer(unit, adder(self.settings, self.scoring))

        def weigh(piece: Piece, scored: tuple[jax.Array, jax.Array, jax.Array, jax.Array | None]) -> None:
            scores, maximum, decay, d_logits = scored
            at = (piece.head, slice(None), tile_slice(row, tiling.tile_q, piece.queries))
            weights, running.total[at] = pacer.weights(scores, maximum, decay * running.total[at])
            kept, part = scoring.drop(piece, weights), (tiling.kv_head_of(piece.head), piece.keys)
            values = load_values(*part)
            weighted = product(values, kept)
            if running.rounded_total is not None:
                running.rounded_total[at] = decay * running.rounded_total[at] + weighted[:1]
                weighted = weighted[_ONES:]
            running.weighted[at] = decay * running.weighted[at] + weighted

            d_weighted = [] if d_v is None else [product(load_moved_values(*part), kept)]
            if d_logits is not None:
                d_weights = scoring.drop(piece, self._weights_tangent(at, decay, weights, d_logits))
                d_weighted.append(product(values[-tiling.problem.head_dim_v :], d_weights))
            if d_weighted:
                running.tangents.weighted[at] = sum(d_weighted, decay * running.tangents.weighted[at])

        fills_v5e = self.settings.chip == "v5e" and tiling.problem.head_dim_v >= LANES
        shape = _V5E_PIECE if fills_v5e else _PIECE
        for_each_piece(
            tiling, shape._replace(keys=INVARIANT_KEYS) if self.scoring.is_invariant else shape, score, weigh
        )

    def _weights_tangent(
        self, at: Any, decay: jax.Array, weights: jax.Array, d_logits: jax.Array
    ) -> jax.Array:
        """Also adds it to the totals."""
        rounded = exact = jnp.where(weights == 0, 0.0, weights * d_logits)
        if self.operands.q.dtype == jnp.bfloat16:
            rounded = rounded_to_bfloat16(exact, self.settings)
        for ref, moved in zip(self.running.tangents[1:], (exact, rounded), strict=True):
            ref[at] = decay * ref[at] + moved.reshape(-1, SUBLANES, moved.shape[1]).sum(0)
        return rounded

    def _finish(self, queries: pl.Slice) -> None:
        layout, statistics = self.settings.block_sizes.v_layout, self.results.statistics
        for head in range(self.walk.tiling.heads):
            at = (head, slice(None), queries)
            maximum = rounded_product(self.running.maximum[at], logit_unit(self.scoring), self.settings)
            total = adder(self.settings, self.scoring)(self.running.total[at])[None]
            rounding = 0.0 if self.running.rounded_total is None else self.running.rounded_total[at] - total
            if statistics.max_logit is not None:
                statistics.max_logit[at] = jnp.where(total == 0, -jnp.inf, maximum)
            share: jax.Array | float = 1.0
            if self.scoring.sinks is not None:
                sink = self.operands.sinks[at if self.scoring.sinks.ndim == 3 else head]
                raised = jnp.maximum(maximum, sink)
                share = jnp.exp(maximum - raised)
                maximum, total = raised, total * share + jnp.exp(sink - raised)
            normaliser = before_dropout = jnp.where(total == 0, 0.0, share / total)
            if self.scoring.dropout is not None:
                normaliser *= self.scoring.dropout.gain
            out = self.running.weighted[at] * normaliser
            Block(self.results.out, layout).write(head, queries, out)
            if (moved := self.results.tangents) is not None:
                d_weighted, *totals = self.running.tangents
                moved.logsumexp[at], mean = (  # type: ignore[index]
                    jnp.zeros_like(total) if x is None else x[at].sum(0, keepdims=True) * before_dropout
                    for x in totals
                )
                Block(moved.out, layout).write(head, queries, d_weighted[at] * normaliser - out * mean)
            if self.results.out_remainder is not None:
                excess = jnp.where(total == 0, 0.0, rounding * share / (total + rounding * share))
                lost = (out - rounded_to_bfloat16(out, self.settings)) - out * excess
                Block(self.results.out_remainder, layout).write(head, queries, lost)
            if statistics.logsumexp is None:
                statistics.row_max[at], statistics.total[at] = maximum, total
            else:
                statistics.logsumexp[at] = maximum + jnp.log(total)


class _Pacer:
    """Makes each slab of exponentials wait for the one before it.

    Subtracting and scaling are four times faster than `exp`. Left free, the compiler runs them all first
    and spills every result, which costs the forward pass a fifth of its speed.
    """

    def __init__(self, unit: float, add_up: Callable[[jax.Array], jax.Array]) -> None:
        self._unit, self._add_up = unit, add_up
        self._latest: jax.Array | None = None
        self._never: jax.Array | None = None

    def weights(self, scores: jax.Array, maximum: jax.Array, total: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`exp(scores - maximum)`, and `total` plus its sum over keys."""
        maximum = jnp.broadcast_to(maximum, total.shape)
        # `_never` is false, but the compiler cannot tell. Selecting by it makes a slab depend on the last.
        if self._never is None or self._never.shape != total.shape:
            self._latest, self._never = None, total < 0
        slabs = []
        for keys in parts(len(scores), _PACED_KEYS):
            shift = maximum if self._latest is None else jnp.where(self._never, self._latest, maximum)
            slab = exp(scores[keys.start : keys.stop].reshape(-1, *total.shape) - shift, self._unit)
            total, self._latest = total + self._add_up(slab), slab[-1]
            slabs.append(slab.reshape(len(keys), -1))
        return jnp.concatenate(slabs), total
