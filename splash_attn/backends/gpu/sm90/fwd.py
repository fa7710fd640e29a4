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

from splash_attn.backends.gpu import fragments, ptx
from splash_attn.backends.gpu.forward_pass import (
    ForwardOperands,
    Results,
    epilogue,
    masked_logits,
    softmax_step,
)
from splash_attn.backends.gpu.fragments import STRIP, Parts, across_columns
from splash_attn.backends.gpu.mask_tables import Steps
from splash_attn.backends.gpu.mods.scorer import Rows, Tile
from splash_attn.backends.gpu.operands import Corner
from splash_attn.backends.gpu.paged_kv import Keys
from splash_attn.backends.gpu.query_rows import Queries, Share, first_key, key_pieces, order_of
from splash_attn.backends.gpu.sm90 import streamed_terms
from splash_attn.backends.gpu.sm90.config.plan import HopperPlan
from splash_attn.backends.gpu.sm90.isa import pipeline, wgmma
from splash_attn.backends.gpu.sm90.isa.pipeline import FIRST_SLOT, PingPong
from splash_attn.backends.gpu.sm90.persistent import Launch, run_kernel
from splash_attn.backends.gpu.sm90.streamed_keys import Scratch, load_terms, resident_corners
from splash_attn.backends.gpu.smem import Matrix, Ref
from splash_attn.backends.gpu.softmax import DOMINANT, LARGEST_SUMS, RunningSoftmax, empty_softmax
from splash_attn.backends.gpu.tile_scheduler import Item
from splash_attn.backends.tile.tangents import factors


def forward(operands: ForwardOperands, results: Sequence[Any], plan: HopperPlan) -> Sequence[jax.Array]:
    order = order_of(plan, operands.q[0], operands.k[0])
    return run_kernel(_kernel, plan, order, operands, results=results, scratch=Scratch.of(plan))


def _kernel(launch: Launch, operands: ForwardOperands, refs: Sequence[Ref], scratch: Scratch) -> None:
    plan, results = launch.plan, Results.of(refs, launch.plan)

    def copy() -> None:
        scratch.queue.produce(launch, functools.partial(_load, plan, operands, scratch), FIRST_SLOT)

    def compute(warpgroup: jax.Array) -> None:
        scratch.open()
        worker = _Worker(
            plan, operands, results, scratch, PingPong.start(plan, warpgroup), Share.of(plan, warpgroup)
        )
        scratch.queue.consume(launch.order, worker.run, FIRST_SLOT)

    pipeline.specialise(plan, copy, compute)


def _load(
    plan: HopperPlan,
    operands: ForwardOperands,
    scratch: Scratch,
    item: Item,
    begin: Callable[..., None],
    slot: jax.Array,
) -> jax.Array:
    """Values trail their keys by a step, as they do in use."""
    begin(*(resident_corners(plan, item, q) for q in operands.q))
    steps = operands.steps(item)

    def pieces(arrays: Sequence[Keys], step: jax.Array) -> list[list[Corner]]:
        column = operands.tables.column(steps, step)
        return [key_pieces(plan, steps, array, column, operands.q[0].shape[2]) for array in arrays]

    def load_keys(slot: jax.Array, step: jax.Array) -> None:
        scratch.keys.load(slot, *pieces(operands.k, step))
        load_terms(operands.scorer, scratch, item, slot, operands.tables.column(steps, step))

    def load_step(step: jax.Array, slot: jax.Array) -> jax.Array:
        pl.when(step + 1 < steps.stop)(lambda: load_keys(scratch.keys.after(slot), step + 1))
        if plan.is_latent:
            return scratch.keys.after(slot)
        return scratch.values.load(slot, *pieces(operands.v, step))

    pl.when(steps.start < steps.stop)(lambda: load_keys(slot, steps.start))
    return lax.fori_loop(steps.start, steps.stop, load_step, slot)


class _Row(NamedTuple):
    """What stays the same throughout an item."""

    q: list[Matrix]
    queries: Queries
    steps: Steps
    terms: Rows


class _Progress(NamedTuple):
    """`weights` have yet to meet the values in `slot`, and to be added to `out`."""

    out: list[jax.Array]
    softmax: RunningSoftmax
    weights: list[Parts]
    slot: Any


@dataclasses.dataclass(frozen=True)
class _Worker:
    """Each list of tiles is one tile and, as in `tile/tangents.py`, perhaps its tangent."""

    plan: HopperPlan
    operands: ForwardOperands
    results: Results
    scratch: Scratch
    ping_pong: PingPong
    share: Share

    def run(self, item: Item, resident: jax.Array, slot: jax.Array) -> jax.Array:
        pipe, keys = self.scratch.queue.pipe, self.scratch.keys
        queries, shared = Queries.of(self.plan, item, self.share.block), self.operands.steps(item)
        steps = self.operands.tables.seen_from(shared, queries.first)
        terms = self.operands.scorer.rows(queries.place)
        row = _Row([q[resident, self.share.block] for q in pipe.buffers], queries, steps, terms)

        def zeros() -> list[jax.Array]:
            return [fragments.zeros(self.share.width) for _ in range(self.plan.outputs)]

        def visit_keys() -> tuple[list[jax.Array], RunningSoftmax, jax.Array]:
            own = self._pass_over(shared.start, steps.start, slot)
            products, tile = self._issue_qk(row, keys.wait(own)), self._tile(row, steps.start, own)
            logits = self._logits(row, tile, [x.wait() for x in products], steps.start, own)
            softmax, weights, _ = self._softmax(tile, logits, empty_softmax(self.plan))
            self._move_on(row, steps.start, own)
            first = _Progress(zeros(), softmax, self._split(weights), own)
            last = lax.fori_loop(steps.start + 1, steps.stop, functools.partial(self._step, row), first)
            pipe.release(resident)
            out = self._finish_pv(self._issue_pv(last, self._values(row, steps.stop - 1, last.slot)), last)
            return out, last.softmax, self._pass_over(steps.stop, shared.stop, keys.after(last.slot))

        def see_nothing() -> tuple[list[jax.Array], RunningSoftmax, jax.Array]:
            pipe.release(resident)
            return zeros(), empty_softmax(self.plan), slot

        out, softmax, next_slot = lax.cond(shared.start < shared.stop, visit_keys, see_nothing)
        tiles = epilogue(self.operands, self.results, item, queries, self.share.first_panel, out, softmax)
        pipeline.store(self.scratch.staging[self.ping_pong.warpgroup], *tiles)
        return next_slot

    def _pass_over(self, start: jax.Array, stop: jax.Array, slot: jax.Array) -> jax.Array:
        """Keeps in step through tiles that only the item's other rows see."""

        def step(_: jax.Array, slot: jax.Array) -> jax.Array:
            self.ping_pong.take()
            self.ping_pong.give()
            for pipe in filter(None, (self.scratch.keys, self.scratch.terms, self.scratch.values)):
                pipe.pass_over(slot)
            return self.scratch.keys.after(slot)

        return slot if start is stop else lax.fori_loop(start, stop, step, slot)

    def _step(self, row: _Row, step: jax.Array, last: _Progress) -> _Progress:
        slot, out = self.scratch.keys.after(last.slot), None
        # Values that may need blanking are awaited before the turn, which they would hold up.
        early = None if row.steps.lengths.kv is None else self._values(row, step - 1, last.slot)
        self.ping_pong.take()
        if not self.plan.overlaps:
            out = self._finish_pv(self._issue_pv(last, early or self._values(row, step - 1, last.slot)), last)
        products = self._issue_qk(row, self.scratch.keys.at(slot))
        totals = [] if out else self._issue_pv(last, early or self._values(row, step - 1, last.slot))
        self.ping_pong.give()
        tile = self._tile(row, step, slot)
        logits = self._logits(row, tile, [x.wait(in_flight=len(totals)) for x in products], step, slot)
        if self.plan.keeps_max:
            # The logits are kept for a second try, so there is no room for two tiles' weights.
            progress = self._at_same_max(tile, logits, self._finish_pv(totals, last), last.softmax)
            self._move_on(row, step, slot)
            return progress._replace(slot=slot)
        softmax, weights, shrink = self._softmax(tile, logits, last.softmax)
        self._move_on(row, step, slot)
        sums = out or self._finish_pv(totals, last)
        needed = True if self.plan.interpret else ptx.any_in_warp(shrink, "lt", 1)
        sums = lax.cond(needed, lambda: self._shrunk(sums, shrink), lambda: sums)
        return _Progress(sums, softmax, self._split(weights), slot)

    def _at_same_max(
        self, tile: Tile, logits: list[jax.Array], out: list[jax.Array], softmax: RunningSoftmax
    ) -> _Progress:
        """Spares the tile's maximum, unless a warp's weights prove too large without."""
        weights, sums = softmax.at_same_max(logits[0], self.operands.scorer.for_softmax)
        parts, sums = lax.optimization_barrier((self._split([tile.kept(weights)]), sums))

        def accept() -> _Progress:
            return _Progress(out, softmax._replace(sums=softmax.sums + sums), parts, None)

        def count_rounding() -> _Progress:
            rounded = lax.optimization_barrier(parts[0][0])
            return _Progress(out, accept().softmax.with_rounding_of(rounded, sums), parts, None)

        def raise_max() -> _Progress:
            raised, weights, shrink = self._softmax(tile, lax.optimization_barrier(logits), softmax)
            return _Progress(self._shrunk(out, shrink), raised, self._split(weights), None)

        def any_above(values: jax.Array, bound: float) -> jax.Array:
            return (values > bound).any() if self.plan.interpret else ptx.any_in_warp(values, "gt", bound)

        largest = LARGEST_SUMS[self.plan.dtype]
        if softmax.rounding is None:
            return lax.cond(any_above(sums, largest), raise_max, accept)
        usual = across_columns(jnp.minimum(DOMINANT * softmax.rounding.total, largest), STRIP)
        return lax.cond(
            any_above(sums - usual, 0),
            lambda: lax.cond(any_above(sums, largest), raise_max, count_rounding),
            accept,
        )

    def _tile(self, row: _Row, step: jax.Array, slot: jax.Array) -> Tile:
        copied = streamed_terms.wait(self.scratch.terms, self.plan, slot, self.share.block)
        return row.terms.tile(copied, lambda: self.operands.tables.column(row.steps, step))

    def _issue_qk(self, row: _Row, keys: list[Matrix]) -> list[wgmma.Product]:
        return [wgmma.sum_of_products(each) for each in factors(row.q, [k.T for k in keys])]

    def _logits(
        self, row: _Row, tile: Tile, products: list[jax.Array], step: jax.Array, slot: jax.Array
    ) -> list[jax.Array]:
        if not self.plan.is_latent:
            self.scratch.keys.release(slot)
        tables = self.operands.tables
        return masked_logits(tile, products, lambda x: tables.apply(x, row.steps, step, row.queries.offset))

    def _softmax(
        self, tile: Tile, logits: list[jax.Array], softmax: RunningSoftmax
    ) -> tuple[RunningSoftmax, list[jax.Array], jax.Array]:
        return lax.optimization_barrier(softmax_step(tile, logits, softmax))

    def _move_on(self, row: _Row, step: jax.Array, slot: jax.Array) -> None:
        streamed_terms.release(self.scratch.terms, self.plan, slot)

        # Here, since the branch keeps ptxas from moving the softmax later.
        @pl.when(step + 1 < row.steps.stop)
        def _() -> None:
            self.scratch.keys.wait(self.scratch.keys.after(slot))

    def _issue_pv(self, last: _Progress, values: list[Matrix]) -> list[wgmma.Product]:
        sums = zip(factors(last.weights, values), last.out, strict=True)
        return [wgmma.sum_of_products(each, out, widest=self.plan.widest_product) for each, out in sums]

    def _finish_pv(self, totals: list[wgmma.Product], last: _Progress) -> list[jax.Array]:
        out = [total.wait() for total in totals]
        (self.scratch.values or self.scratch.keys).release(last.slot)
        return out

    def _values(self, row: _Row, step: jax.Array, slot: jax.Array) -> list[Matrix]:
        tiles = self.scratch.keys.at(slot) if self.plan.is_latent else self.scratch.values.wait(slot)
        values, start = list(map(self.share.columns, tiles)), first_key(row.steps, self.operands.v[0])
        self.operands.tables.blank_streamed(row.steps, step, *values, start=start)
        return values

    def _shrunk(self, out: list[jax.Array], shrink: jax.Array) -> list[jax.Array]:
        return [x * across_columns(shrink, self.share.width) for x in out]

    def _split(self, weights: list[jax.Array]) -> list[Parts]:
        return [fragments.in_parts(x, self.plan.dtype, self.plan.parts) for x in weights]
