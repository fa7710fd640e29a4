"""Context parallelism in which keys and values pass from neighbour to neighbour.

Each step sends on the keys that it is reading, so a transfer never waits for a kernel. In the backward
pass their float32 gradients follow one step behind, and go home after the last.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from splash_attn import autodiff
from splash_attn.backend import Cotangents, Gradients, Outputs
from splash_attn.dispatch import passes
from splash_attn.dispatch.placement import switch_on
from splash_attn.masks.pattern import SegmentIds
from splash_attn.promotion import default_promotion
from splash_attn.sharding.blocks import Block, shard_blocks
from splash_attn.sharding.plan import Plan, Shard


class Lap(NamedTuple):
    """Keys move `hops` times, from shard `i` to shard `i + direction`."""

    direction: int
    hops: int


class _Keys(NamedTuple):
    k: jax.Array
    v: jax.Array
    segments: jax.Array | None


def laps(plan: Plan) -> list[Lap]:
    """As far each way as the mask reaches, or once round if that is no longer."""
    blocks = shard_blocks(plan.pattern, plan.split)
    reach = [i - j for i, row in enumerate(blocks) for j, block in enumerate(row) if block is not None]
    ahead, behind = max(reach), -min(reach)
    if ahead + behind >= plan.split.shards:
        ahead, behind = plan.split.shards - 1, 0
    return [lap for lap in (Lap(1, ahead), Lap(-1, behind)) if lap.hops]


@default_promotion()
def _forward(plan: Plan, shard: Shard) -> Outputs:
    def run(block: Block, part: Shard) -> Outputs:
        return _widen(_with_own_masks(plan, block, part, passes.forward))

    def visit(total: Outputs, block: Block, keys: _Keys) -> Outputs:
        merged = _merge(_take(total, block.queries), run(block, _part(shard, keys, block)))
        return jax.tree.map(lambda whole, part: whole.at[:, :, block.queries].set(part), total, merged)

    total = _on_own_block(plan, lambda block: run(block, shard))
    for lap in laps(plan):
        total = _go_round(plan, lap, _keys(shard), total, visit)
    return total._replace(out=total.out.astype(shard.q.dtype))


@default_promotion()
def _backward(plan: Plan, residuals: tuple[Shard, Outputs], cotangents: Outputs) -> tuple[Shard]:
    shard, outputs = residuals

    def run(block: Block, part: Shard) -> Gradients:
        rows = _take((outputs, Cotangents(*cotangents)), block.queries)
        return _widen(_with_own_masks(plan, block, part, passes.backward, *rows))

    def visit(sums: Gradients, block: Block, keys: _Keys) -> Gradients:
        gradients, places = run(block, _part(shard, keys, block)), (block.queries, block.keys, block.keys)
        return Gradients(*(s.at[:, :, at].add(g) for s, at, g in zip(sums, places, gradients, strict=True)))

    dq, dk, dv = _on_own_block(plan, lambda block: run(block, shard))
    for lap in laps(plan):
        dq, *away = _go_round_backward(plan, lap, _keys(shard), Gradients(dq, dk, dv), visit)
        home = _send(plan, away, -lap.direction * lap.hops)
        dk, dv = dk + home[0], dv + home[1]
    dq, dk, dv = (gradient.astype(shard.q.dtype) for gradient in (dq, dk, dv))
    return (Shard(dq, dk, dv, None, _sink_gradient(shard.sinks, outputs, cotangents)),)


def _forward_with_residuals(plan: Plan, shard: Shard) -> tuple[Outputs, tuple[Shard, Outputs]]:
    outputs = autodiff.name_residuals(_forward(plan, shard), plan.options)
    return outputs, (shard, outputs)


ring_attention = jax.custom_vjp(_forward, nondiff_argnums=(0,))
ring_attention.defvjp(_forward_with_residuals, _backward)


def _go_round[State](
    plan: Plan,
    lap: Lap,
    keys: _Keys,
    state: State,
    visit: Callable[[Any, Block, _Keys], Any],
    around: Callable[[Callable[[Any], Any], State], State] = lambda step, state: step(state),
) -> State:
    """Folds `visit` over the blocks that `lap` brings to this device. `around` wraps each step."""
    blocks, shards = shard_blocks(plan.pattern, plan.split), plan.split.shards

    def step(hops: range, hop: Any, keys: _Keys, state: Any) -> Any:
        cases = [blocks[i][(i - lap.direction * h) % shards] for h in hops for i in range(shards)]
        index = (hop - hops.start) * shards + jax.lax.axis_index(plan.axes)
        return switch_on(index, cases, lambda block: state if block is None else visit(state, block, keys))

    def send_and_step(hop: jax.Array, carry: tuple[_Keys, State]) -> tuple[_Keys, State]:
        keys, state = carry
        return _send(plan, keys, lap.direction), around(
            functools.partial(step, range(1, lap.hops), hop, keys), state
        )

    keys = _send(plan, keys, lap.direction)
    if lap.hops > 1:
        keys, state = jax.lax.fori_loop(1, lap.hops, send_and_step, (keys, state))
    return around(functools.partial(step, range(lap.hops, lap.hops + 1), lap.hops, keys), state)


def _go_round_backward(plan: Plan, lap: Lap, keys: _Keys, sums: Gradients, visit: Any) -> Gradients:
    """Adds to dq, and gives the dk and dv of the keys that this device holds last."""
    zeros = jax.tree.map(jnp.zeros_like, sums)

    def follow_the_keys(step: Callable[[Gradients], Gradients], sums: Gradients) -> Gradients:
        fresh = step(zeros._replace(q=sums.q))
        if lap.hops == 1:
            return fresh
        dk, dv = _send(plan, (sums.k, sums.v), lap.direction)
        return Gradients(fresh.q, dk + fresh.k, dv + fresh.v)

    return _go_round(plan, lap, keys, zeros._replace(q=sums.q), visit, follow_the_keys)


def _send[Tree](plan: Plan, arrays: Tree, distance: int) -> Tree:
    shards = plan.split.shards
    return jax.lax.ppermute(arrays, plan.axes, [(i, (i + distance) % shards) for i in range(shards)])


def _on_own_block[T](plan: Plan, function: Callable[[Any], T]) -> T:
    own = [row[i] for i, row in enumerate(shard_blocks(plan.pattern, plan.split))]
    return switch_on(jax.lax.axis_index(plan.axes), own, function)


def _with_own_masks(plan: Plan, block: Block, part: Shard, run_pass: Any, *rows: Any) -> Any:
    return plan.placement.with_own_masks(
        lambda own: run_pass(part.under(own), *rows, plan.options), block.pattern
    )


def _keys(shard: Shard) -> _Keys:
    return _Keys(shard.k, shard.v, shard.segments and shard.segments.kv)


def _part(shard: Shard, keys: _Keys, block: Block) -> Shard:
    """What meets in `block`. The sinks count once, with a shard's own keys."""
    q, q_segments = _take((shard.q, shard.segments and shard.segments.q), block.queries)
    k, v, kv_segments = _take(keys, block.keys)
    return Shard(q, k, v, None if kv_segments is None else SegmentIds(q_segments, kv_segments), None)


def _take(arrays: Any, tokens: slice) -> Any:
    return jax.tree.map(lambda array: array[:, :, tokens], arrays)


def _widen[Tree](arrays: Tree) -> Tree:
    return jax.tree.map(lambda array: array.astype(jnp.promote_types(array.dtype, jnp.float32)), arrays)


def _merge(first: Outputs, second: Outputs) -> Outputs:
    """Attention over the keys of both."""
    logsumexp = jnp.logaddexp(first.logsumexp, second.logsumexp)
    first_out, second_out = (
        autodiff.share(part.logsumexp, logsumexp)[..., None] * part.out for part in (first, second)
    )
    return Outputs(first_out + second_out, logsumexp)


def _sink_gradient(sinks: jax.Array | None, outputs: Outputs, cotangents: Outputs) -> jax.Array | None:
    if sinks is None:
        return None
    shift = functools.partial(autodiff.sink_tangents, sinks, outputs)
    return jax.vjp(shift, sinks)[1](cotangents)[0]
