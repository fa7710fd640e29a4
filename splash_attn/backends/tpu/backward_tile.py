"""What the three backward kernels share: their operands, and the gradients of one query tile."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from splash_attn.backends.tile.scoring import below, exp, logit_unit
from splash_attn.backends.tpu import layouts
from splash_attn.backends.tpu.grid import Grid, Step
from splash_attn.backends.tpu.layouts import Block, tile_slice
from splash_attn.backends.tpu.mask_operands import MaskOperands, StoredTileBuffers, prepare_mask
from splash_attn.backends.tpu.term_gradients import SumBuffer, TermSums
from splash_attn.backends.tpu.term_operands import Tile
from splash_attn.backends.tpu.tile_math import Piece, PieceShape, for_each_piece, multiplier, rounded_product
from splash_attn.backends.tpu.tile_scoring import ScoringOperands, TileScoring, prepare_scoring
from splash_attn.backends.tpu.tile_walk import TileWalk
from splash_attn.backends.tpu.tiling import Tiling
from splash_attn.core.backend import Cotangents, Inputs, Kernel, Outputs, Problem, Settings
from splash_attn.core.block_sizes import QKVLayout
from splash_attn.scoring.scoring import Scoring

_PIECE = PieceShape(queries=512, keys=256, lead=1 << 17)
_V5E_PIECE = PieceShape(queries=256, keys=512, lead=1 << 17)


class _Statistics(NamedTuple):
    """One value for each query. The last two may be None."""

    logsumexp: Any
    remainder: Any
    d_logsumexp: Any


class _Operands(NamedTuple):
    q: Any
    k: Any
    v: Any
    out: Any
    """A list of arrays that sum to it: as it was rounded, and any remainder."""
    d_out: Any
    statistics: _Statistics
    mask: MaskOperands
    scoring: ScoringOperands
    zero_sums: Any
    """What the terms' gradients start from. A kernel reaches them as results."""


class _QueryTile(NamedTuple):
    """One query tile, made ready once for all its key tiles. Queries lie along the lanes."""

    q: Any
    d_out: Any
    """This and `q` are None when their operand is laid out that way already."""
    logsumexp: Any
    delta: Any
    """The weighted mean of the weights' gradients, which a softmax's gradient subtracts."""
    stored_tiles: StoredTileBuffers | None


class Sums(NamedTuple):
    """float32 `[heads, dim, block]` refs, not yet scaled. A kernel leaves out those it does not want."""

    dq: Any = None
    dk: Any = None
    dv: Any = None


@dataclasses.dataclass(frozen=True)
class BackwardPass:
    inputs: Inputs
    outputs: Outputs
    cotangents: Cotangents
    settings: Settings

    def grid(self, kernel: Kernel) -> Grid:
        tiling = Tiling.of(kernel, self.settings.block_sizes, Problem.of(self.inputs))
        return Grid.build(
            kernel,
            tiling,
            self.inputs.pattern,
            self.settings.chip,
            self._term_sums(kernel, tiling).sequential_axes,
        )

    def _term_sums(self, kernel: Kernel, tiling: Tiling) -> TermSums:
        return TermSums.of(() if kernel == Kernel.DQ else self.inputs.scoring.terms, tiling)

    def call(
        self,
        grid: Grid,
        body: Callable[[BackwardStep, Any, Any], None],
        *,
        out_specs: Any,
        out_shape: Any,
        scratch: Any,
    ) -> tuple[Any, tuple[jax.Array, ...]]:
        """Runs `body(step, results, scratch)`. Returns its results, and the marked terms' gradients."""
        tiling, sizes, problem = grid.tiling, self.settings.block_sizes, grid.tiling.problem
        mask = prepare_mask(self.inputs.pattern, grid)
        scoring, scoring_specs = prepare_scoring(self.inputs.scoring, grid)
        term_sums = self._term_sums(grid.kernel, tiling)
        statistics = _Statistics(self.outputs.logsumexp, self.outputs.remainder, self.cotangents.logsumexp)
        out = jax.tree.leaves((self.outputs.out, self.outputs.out_remainder))
        (q, k, v), (q_spec, k_spec, v_spec) = grid.laid_out(
            self.inputs.q, self.inputs.k, self.inputs.v, sizes
        )
        *out, d_out = (
            layouts.stored(x, tiling.padded_q_len, sizes.v_layout) for x in (*out, self.cotangents.out)
        )
        rows = jax.tree.map(lambda x: layouts.stored_statistics(x, tiling.padded_q_len), statistics)
        operands = _Operands(q, k, v, out, d_out, rows, mask.operands, scoring, term_sums.zeros())
        out_spec = grid.queries(problem.head_dim_v, sizes.v_layout)
        specs = _Operands(
            q_spec,
            k_spec,
            v_spec,
            [out_spec] * len(out),
            out_spec,
            jax.tree.map(lambda _: grid.statistics(), statistics),
            mask.specs,
            scoring_specs,
            term_sums.specs(),
        )

        def per_query(rows: int, dtype: Any) -> Any:
            return pltpu.VMEM((tiling.heads, rows, tiling.tile_q), dtype)

        query_tile = _QueryTile(
            None if sizes.q_layout == QKVLayout.SEQ_MINOR else per_query(problem.head_dim, problem.dtype),
            None if sizes.v_layout == QKVLayout.SEQ_MINOR else per_query(problem.head_dim_v, problem.dtype),
            per_query(1, jnp.float32),
            per_query(1, jnp.float32),
            mask.scratch,
        )

        def kernel(step: Step, refs: _Operands, results: Any, scratch: Any) -> None:
            (own_results, sums), (tile, own_scratch, buffers) = results, scratch
            walk = TileWalk(mask, tiling, step, refs.mask, tile.stored_tiles)
            backward = BackwardStep(walk, self.settings, self.inputs.scoring, refs, tile, term_sums, buffers)
            with term_sums.in_vmem(step, sums, buffers):
                body(backward, own_results, own_scratch)

        results, sums = grid.call(
            kernel,
            operands,
            self.settings,
            aliased=len(operands.zero_sums),
            in_specs=specs,
            out_specs=(out_specs, term_sums.specs()),
            out_shape=(out_shape, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands.zero_sums]),
            scratch=(query_tile, scratch, term_sums.scratch()),
        )
        return results, term_sums.gradients(sums)


@dataclasses.dataclass(frozen=True)
class BackwardStep:
    walk: TileWalk
    settings: Settings
    scoring: Scoring
    operands: _Operands
    tile: _QueryTile
    term_sums: TermSums
    sum_buffers: dict[int, SumBuffer]

    def add_query_tile(self, row: jax.Array, sums: Sums) -> None:
        """Adds to `sums` what query tile `row` and this step's key block contribute."""
        start, stop = self.walk.live_range(row)

        @pl.when(start < stop)
        def _() -> None:
            self._prepare(tile_slice(row, self.walk.tiling.tile_q))
            self.walk.for_each_key_tile(row, functools.partial(self._add_tile, sums, row))

    def _prepare(self, queries: pl.Slice) -> None:
        refs, tile, sizes = self.operands, self.tile, self.settings.block_sizes
        is_rounded = self.scoring.precision == lax.Precision.DEFAULT
        for head in range(self.walk.tiling.heads):
            *parts, d_out = (
                Block(ref, sizes.v_layout).seq_minor(head, queries) for ref in (*refs.out, refs.d_out)
            )
            if tile.q is not None:
                tile.q[head] = Block(refs.q, sizes.q_layout).seq_minor(head, queries)
            if tile.d_out is not None:
                tile.d_out[head] = d_out
            out = functools.reduce(jnp.add, (part.astype(jnp.float32) for part in parts))
            if d_out.dtype == jnp.float32 and is_rounded and not self.settings.interpret:
                d_out = d_out.astype(jnp.bfloat16)  # As the MXU will, or delta would not cancel its product.
            delta = (out * d_out.astype(jnp.float32)).sum(0, keepdims=True)
            if refs.statistics.d_logsumexp is not None:
                delta -= refs.statistics.d_logsumexp[head, :, queries]
            # A row that sees no key gets weights of exp(-inf), whatever its cotangents hold.
            logsumexp = refs.statistics.logsumexp[head, :, queries]
            tile.logsumexp[head] = jnp.where(logsumexp == -jnp.inf, jnp.inf, logsumexp)
            tile.delta[head] = jnp.where(logsumexp == -jnp.inf, 0.0, delta)

    def _add_tile(self, sums: Sums, row: jax.Array, column: jax.Array, allowed: jax.Array | None) -> None:
        tiling, sizes, dropout = self.walk.tiling, self.settings.block_sizes, self.scoring.dropout
        product = multiplier(self.settings, self.scoring)
        tile = Tile(tiling, self.walk.step, row, column)
        scoring = TileScoring(self.scoring, self.operands.scoring, tile, self._without_padding(row, allowed))
        k, v = Block(self.operands.k, sizes.k_layout), Block(self.operands.v, sizes.v_layout)

        def once(read: Callable[[int, pl.Slice], jax.Array]) -> Callable[[Piece], jax.Array]:
            """Heads of one group share each load and transposition."""
            load = functools.cache(lambda head, keys: read(head, tile_slice(column, tiling.tile_kv, keys)))
            return lambda piece: load(tiling.kv_head_of(piece.head), piece.keys)

        keys_of, transposed_keys_of, values_of = once(k.seq_major), once(k.seq_minor), once(v.seq_major)

        def multiply(piece: Piece) -> tuple[jax.Array, jax.Array]:
            q, d_out = self._query_operands(row, piece)
            return product(keys_of(piece), q), product(values_of(piece), d_out)

        def add(piece: Piece, products: tuple[jax.Array, jax.Array]) -> None:
            kv_head, in_tile = tiling.kv_head_of(piece.head), _in_tile(piece)
            scored, d_weights = scoring.score(piece, products[0]), products[1]
            weights = self._weights(row, piece, scored.logits)
            if dropout is None:
                d_logits = weights * (d_weights - self.tile.delta[in_tile])
            else:
                undropped, weights = weights, scoring.drop(piece, weights * dropout.gain)
                d_logits = weights * d_weights - undropped * self.tile.delta[in_tile]
            for number, buffer in self.sum_buffers.items():
                self.term_sums.add(number, buffer, tile, piece, scored.gradient(number, d_logits))
            d_scores = scored.score_gradient(d_logits).astype(tiling.problem.dtype)
            if sums.dk is not None:
                q, d_out = self._query_operands(row, piece)
                keys = tile_slice(column, tiling.tile_kv, piece.keys)
                sums.dv[kv_head, :, keys] += product(d_out, weights, transpose_right=True)
                sums.dk[kv_head, :, keys] += product(q, d_scores, transpose_right=True)
            if sums.dq is not None:
                queries = tile_slice(row, tiling.tile_q, piece.queries)
                sums.dq[piece.head, :, queries] += product(transposed_keys_of(piece), d_scores)

        for_each_piece(tiling, _V5E_PIECE if self.settings.chip == "v5e" else _PIECE, multiply, add)

    def _without_padding(self, row: jax.Array, allowed: jax.Array | None) -> jax.Array | None:
        """The queries that pad the last tile have cotangents of 0, which cannot cancel a function's NaN."""
        tiling = self.walk.tiling
        if self.scoring.function is None or tiling.padded_q_len == tiling.problem.q_len:
            return allowed
        query = lax.broadcasted_iota(jnp.int32, (tiling.tile_kv, tiling.tile_q), 1)
        is_real = query < tiling.problem.q_len - self.walk.first_query(row)
        return is_real if allowed is None else allowed & is_real

    def _weights(self, row: jax.Array, piece: Piece, logits: jax.Array) -> jax.Array:
        if self.scoring.function is None:
            logits = rounded_product(logits, logit_unit(self.scoring), self.settings)
        logsumexp = self.tile.logsumexp[_in_tile(piece)]
        if self.operands.statistics.remainder is None:
            return exp(logits - logsumexp)
        remainder = self.operands.statistics.remainder[
            piece.head, :, tile_slice(row, self.walk.tiling.tile_q, piece.queries)
        ]
        return exp(below(logits, logsumexp) - remainder)

    def _query_operands(self, row: jax.Array, piece: Piece) -> tuple[jax.Array, jax.Array]:
        in_block = (piece.head, slice(None), tile_slice(row, self.walk.tiling.tile_q, piece.queries))
        q, d_out = (
            operand[in_block] if prepared is None else prepared[_in_tile(piece)]
            for operand, prepared in [(self.operands.q, self.tile.q), (self.operands.d_out, self.tile.d_out)]
        )
        return q, d_out


def _in_tile(piece: Piece) -> tuple[int, slice, slice]:
    return piece.head, slice(None), slice(piece.queries.start, piece.queries.stop)
