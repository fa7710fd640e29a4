"""The forward kernel. As in FlashAttention-3, a step multiplies one tile's weights by their values and finds
the next tile's scores, while the other warpgroups are at their softmax."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from splash_attn.backends.hopper import pipeline, ptx, wgmma
from splash_attn.backends.hopper.mask import Steps, Tables
from splash_attn.backends.hopper.operands import Corner, Operand
from splash_attn.backends.hopper.pipeline import FIRST_SLOT, Turns
from splash_attn.backends.hopper.plan import ROWS, Plan
from splash_attn.backends.hopper.programmable.scorer import Rows, Scorer, Tile
from splash_attn.backends.hopper.query_rows import (
    Queries,
    Scratch,
    Share,
    key_corner,
    load_terms,
    order_of,
    resident_corners,
)
from splash_attn.backends.hopper.smem import Matrix, Ref
from splash_attn.backends.hopper.softmax import (
    DOMINANT,
    LARGEST_SUMS,
    STRIP,
    RunningSoftmax,
    across_columns,
    empty_softmax,
)
from splash_attn.backends.hopper.work import Item, Launch, run_kernel
from splash_attn.core.backend import Inputs, Outputs


class _Operands(NamedTuple):
    q: Operand
    k: Operand
    v: Operand
    sinks: Ref | None
    scorer: Scorer
    tables: Tables


def attend(inputs: Inputs, plan: Plan, *, heads_first: bool = False) -> Outputs:
    """Each of the plan's `parts` takes a share of the keys, and the batch axis is `parts` times as long.

    With `heads_first`, q and the output stay in memory as `Inputs` has them.
    """
    q = Operand.of(inputs.q, plan, heads_first=heads_first)
    k, v = Operand.of(inputs.k, plan), Operand.of(inputs.v, plan)
    batch, q_heads, q_len, _ = inputs.q.shape
    order = order_of(plan, q, k)
    out: Any = jax.ShapeDtypeStruct(
        (plan.parts * batch, *q.terms[0].shape[1:3], plan.head_dim_v), plan.result_dtype
    )
    rows: Any = jax.ShapeDtypeStruct((plan.parts * batch, q_heads, order.rows * plan.block_q), jnp.float32)
    operands = _Operands(
        q, k, v, inputs.scoring.sinks, Scorer.of(inputs, plan), Tables.of(inputs.pattern, plan)
    )
    results = Outputs(
        out,
        logsumexp=rows,
        remainder=rows if plan.has_remainder else None,
        max_logit=rows if plan.features.returns_max_logit else None,
        out_remainder=out if plan.is_training and plan.result_dtype != "float32" else None,
    )
    leaves, structure = jax.tree.flatten(results)

    def kernel(launch: Launch, operands: _Operands, refs: Sequence[Ref], scratch: Scratch) -> None:
        _kernel(launch, operands, jax.tree.unflatten(structure, refs), scratch)

    def trimmed(result: jax.Array) -> jax.Array:
        if result.ndim == 3:
            return result[..., :q_len]
        return (result if heads_first else result.swapaxes(1, 2))[..., : inputs.v.shape[-1]]

    found = run_kernel(kernel, plan, order, operands, results=leaves, scratch=Scratch.of(plan))
    return jax.tree.unflatten(structure, map(trimmed, found))


def _kernel(launch: Launch, operands: _Operands, results: Outputs, scratch: Scratch) -> None:
    plan = launch.plan

    def copy() -> None:
        scratch.queue.produce(launch, functools.partial(_load, plan, operands, scratch), FIRST_SLOT)

    def compute(warpgroup: jax.Array) -> None:
        scratch.open()
        worker = _Worker(
            plan, operands, results, scratch, Turns.start(plan, warpgroup), Share.of(plan, warpgroup)
        )
        scratch.queue.consume(launch.order, worker.run, FIRST_SLOT)

    pipeline.specialise(plan, copy, compute)


def _steps(tables: Tables, item: Item) -> Steps:
    return tables.steps(item.batch, item.head, item.row).share(item.part, tables.plan.parts)


def _load(
    plan: Plan, operands: _Operands, scratch: Scratch, item: Item, begin: Callable[..., None], slot: jax.Array
) -> jax.Array:
    """Values trail their keys by a step, as they do in use."""
    begin(resident_corners(plan, item, operands.q))
    steps = _steps(operands.tables, item)

    def corner(operand: Operand, step: jax.Array) -> Corner:
        return key_corner(plan, item, operand, operands.tables.column(steps, step), operands.q.shape[2])

    def load_keys(slot: jax.Array, step: jax.Array) -> None:
        scratch.keys.load(slot, corner(operands.k, step))
        load_terms(operands.scorer, scratch, item, slot, operands.tables.column(steps, step))

    def load_step(step: jax.Array, slot: jax.Array) -> jax.Array:
        pl.when(step + 1 < steps.stop)(lambda: load_keys(scratch.keys.after(slot), step + 1))
        return scratch.values.load(slot, corner(operands.v, step))

    pl.when(steps.start < steps.stop)(lambda: load_keys(slot, steps.start))
    return lax.fori_loop(steps.start, steps.stop, load_step, slot)


class _Row(NamedTuple):
    """What stays the same throughout an item."""

    q: Matrix
    queries: Queries
    steps: Steps
    terms: Rows


class _Progress(NamedTuple):
    """`weights` have yet to meet the values in `slot`, and to be added to `out`."""

    out: jax.Array
    softmax: RunningSoftmax
    weights: wgmma.Terms
    slot: Any


@dataclasses.dataclass(frozen=True)
class _Worker:
    plan: Plan
    operands: _Operands
    results: Outputs
    scratch: Scratch
    turns: Turns
    share: Share

    def run(self, item: Item, resident: jax.Array, slot: jax.Array) -> jax.Array:
        ring, keys, values = self.scratch.queue.ring, self.scratch.keys, self.scratch.values
        queries, shared = Queries.of(self.plan, item, self.share.block), _steps(self.operands.tables, item)
        steps = self.operands.tables.seen_from(shared, queries.first)
        terms = self.operands.scorer.rows(self.scratch.terms, queries.place, self.share.block)
        row = _Row(ring.buffers[0][resident, self.share.block], queries, steps, terms)
        empty = functools.partial(empty_softmax, self.plan)

        def visit_keys() -> tuple[jax.Array, RunningSoftmax, jax.Array]:
            own = self._pass_over(shared.start, steps.start, slot)
            products, tile = wgmma.multiply(row.q, keys.wait(own)[0].T), self._tile(row, steps.start, own)
            softmax, weights, _ = self._softmax(
                tile, self._logits(row, tile, products.wait(), steps.start), empty()
            )
            self._move_on(row, tile, steps.start)
            first = _Progress(wgmma.zeros(self.share.width), softmax, self._split(weights), own)
            last = lax.fori_loop(steps.start + 1, steps.stop, functools.partial(self._step, row), first)
            ring.release(resident)
            out = self._spend(self._weigh(last, self._values(row, steps.stop - 1, last.slot)), last)
            return out, last.softmax, self._pass_over(steps.stop, shared.stop, values.after(last.slot))

        def see_nothing() -> tuple[jax.Array, RunningSoftmax, jax.Array]:
            ring.release(resident)
            return wgmma.zeros(self.share.width), empty(), slot

        out, softmax, next_slot = lax.cond(shared.start < shared.stop, visit_keys, see_nothing)
        self._write(item, queries, out, softmax)
        return next_slot

    def _pass_over(self, start: jax.Array, stop: jax.Array, slot: jax.Array) -> jax.Array:
        """Keeps in step through tiles that only the item's other rows see."""

        def step(_: jax.Array, slot: jax.Array) -> jax.Array:
            self.turns.take()
            self.turns.give()
            for ring in filter(None, (self.scratch.keys, self.scratch.terms, self.scratch.values)):
                ring.pass_over(slot)
            return self.scratch.keys.after(slot)

        return slot if start is stop else lax.fori_loop(start, stop, step, slot)

    def _step(self, row: _Row, step: jax.Array, last: _Progress) -> _Progress:
        slot = self.scratch.keys.after(last.slot)
        # Values that may need blanking are awaited before the turn, which they would hold up.
        early = None if row.steps.lengths.kv is None else self._values(row, step - 1, last.slot)
        self.turns.take()
        products = wgmma.multiply(row.q, self.scratch.keys.at(slot)[0].T)
        total = self._weigh(last, early or self._values(row, step - 1, last.slot))
        self.turns.give()
        tile = self._tile(row, step, slot)
        logits = self._logits(row, tile, products.wait(in_flight=1), step)
        if self.plan.keeps_peak:
            # The logits are kept for a second try, so there is no room for two tiles' weights.
            progress = self._at_same_peak(tile, logits, self._spend(total, last), last.softmax)
            self._move_on(row, tile, step)
            return progress._replace(slot=slot)
        softmax, weights, shrink = self._softmax(tile, logits, last.softmax)
        self._move_on(row, tile, step)
        out = self._spend(total, last)
        needed = True if self.plan.interpret else ptx.any_in_warp(shrink, "lt", 1)
        out = lax.cond(needed, lambda: out * across_columns(shrink, self.share.width), lambda: out)
        return _Progress(out, softmax, self._split(weights), slot)

    def _at_same_peak(
        self, tile: Tile, logits: jax.Array, out: jax.Array, softmax: RunningSoftmax
    ) -> _Progress:
        """Spares the tile's maximum, unless a warp's weights prove too large without."""
        weights, sums = softmax.at_same_peak(logits, self.operands.scorer.for_softmax)
        terms, sums = lax.optimization_barrier((self._split(tile.kept(weights)), sums))

        def accept() -> _Progress:
            return _Progress(out, softmax._replace(sums=softmax.sums + sums), terms, None)

        def count_rounding() -> _Progress:
            rounded = lax.optimization_barrier(terms[0])
            return _Progress(out, accept().softmax.with_rounding_of(rounded, sums), terms, None)

        def raise_peak() -> _Progress:
            raised, weights, shrink = self._softmax(tile, lax.optimization_barrier(logits), softmax)
            return _Progress(
                out * across_columns(shrink, self.share.width), raised, self._split(weights), None
            )

        def any_above(values: jax.Array, bound: float) -> jax.Array:
            return (values > bound).any() if self.plan.interpret else ptx.any_in_warp(values, "gt", bound)

        largest = LARGEST_SUMS[self.plan.dtype]
        if softmax.rounding is None:
            return lax.cond(any_above(sums, largest), raise_peak, accept)
        usual = across_columns(jnp.minimum(DOMINANT * softmax.rounding.total, largest), STRIP)
        return lax.cond(
            any_above(sums - usual, 0),
            lambda: lax.cond(any_above(sums, largest), raise_peak, count_rounding),
            accept,
        )

    def _tile(self, row: _Row, step: jax.Array, slot: jax.Array) -> Tile:
        return row.terms.tile(slot, lambda: self.operands.tables.column(row.steps, step))

    def _logits(self, row: _Row, tile: Tile, products: jax.Array, step: jax.Array) -> jax.Array:
        self.scratch.keys.release(tile.slot)
        logits = tile.logits(self.operands.scorer.scoring.scores(products))
        return self.operands.tables.apply(logits, row.steps, step, row.queries.offset)

    def _softmax(
        self, tile: Tile, logits: jax.Array, softmax: RunningSoftmax
    ) -> tuple[RunningSoftmax, jax.Array, jax.Array]:
        softmax, weights, shrink = softmax.update(logits, self.operands.scorer.for_softmax)
        return lax.optimization_barrier((softmax, tile.kept(weights), shrink))

    def _move_on(self, row: _Row, tile: Tile, step: jax.Array) -> None:
        tile.release()

        # Here, since the branch keeps ptxas from moving the softmax later.
        @pl.when(step + 1 < row.steps.stop)
        def _() -> None:
            self.scratch.keys.wait(self.scratch.keys.after(tile.slot))

    def _weigh(self, last: _Progress, values: Matrix) -> wgmma.Product:
        return wgmma.multiply(last.weights, values, last.out, widest=self.plan.widest_product)

    def _spend(self, total: wgmma.Product, last: _Progress) -> jax.Array:
        out = total.wait()
        self.scratch.values.release(last.slot)
        return out

    def _values(self, row: _Row, step: jax.Array, slot: jax.Array) -> Matrix:
        values = self.share.columns(*self.scratch.values.wait(slot))
        self.operands.tables.blank_streamed(row.steps, step, values)
        return values

    def _split(self, weights: jax.Array) -> wgmma.Terms:
        return wgmma.split(weights, self.plan.dtype, self.plan.terms)

    def _write(self, item: Item, queries: Queries, out: jax.Array, softmax: RunningSoftmax) -> None:
        q, sinks, scorer = self.operands.q, self.operands.sinks, self.operands.scorer
        sink: Any = None if sinks is None else sinks[item.batch if sinks.shape[0] > 1 else 0, queries.head]
        normaliser, logsumexp, remainder = softmax.finish(scorer.for_softmax, sink)
        max_logit = None if softmax.top is None else softmax.top * scorer.for_softmax.unit
        queries = queries._replace(batch=item.part * q.shape[0] + item.batch)
        for ref, values in zip(self.results[1:4], (logsumexp, remainder, max_logit), strict=True):
            if ref is not None:
                ref[queries.batch, queries.head, pl.ds(queries.first, ROWS)] = values
        if scorer.dropout is not None:
            normaliser *= scorer.dropout.gain

        def at(ref: Ref) -> Corner:
            return queries.corner(Operand((ref,), q.heads_first), self.share.first_panel)

        staging = self.scratch.staging[self.turns.warpgroup]
        unrounded = result = out * across_columns(normaliser, self.share.width)
        if softmax.rounding is not None:
            unrounded = out * across_columns(
                normaliser / (1 + softmax.rounding.excess * normaliser), self.share.width
            )
        if self.results.out_remainder is None:
            return pipeline.store(staging, (unrounded, at(self.results.out)))
        result = result.astype(self.plan.result_dtype)  # The very bits of a call that is not differentiated.
        lost = (unrounded - result.astype(jnp.float32)).astype(result.dtype)
        return pipeline.store(staging, (result, at(self.results.out)), (lost, at(self.results.out_remainder)))
