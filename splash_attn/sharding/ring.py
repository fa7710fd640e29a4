"""Context parallelism in which keys and values pass from neighbour to neighbour.

Each step sends on the keys that it is reading, so a transfer never waits for a kernel. In the backward
pass their float32 gradients follow one step behind, and go home after the last. Keys and values travel as
one array, because the TPU compiler hides only two transfers behind each step.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from splash_attn.core.backend import Cotangents, Outputs
from splash_attn.dispatch import autodiff, passes
from splash_attn.masks.pattern import SegmentIds
from splash_attn.sharding.blocks import Block, shard_blocks
from splash_attn.sharding.placement import switch_on
from splash_attn.sharding.plan import Plan, Shard
from splash_attn.support.promotion import default_promotion


class _Lap(NamedTuple):
    """Keys move `hops` times, from shard `i` to shard `i + direction`."""

    direction: int
    hops: int


class _Sums(NamedTuple):
    dq: jax.Array
    dkv: jax.Array


@default_promotion()
def _forward(plan: Plan, shard: Shard) -> Outputs:
    def run(block: Block, part: Shard) -> Outputs:
        return _widen(_run_pass(passes.forward, plan, block, part))

    def visit(total: Outputs, block: Block, part: Shard) -> Outputs:
        merged = _merge(_take(total, block.queries), run(block, part))
        return jax.tree.map(lambda whole, rows: _put(whole, block.queries, rows), total, merged)

    total = _on_own_block(plan, lambda block: run(block, shard))
    for lap in _laps(plan):
        total = _go_round(plan, lap, shard, total, lambda dispatch, total: dispatch(visit, total))
    return total._replace(out=total.out.astype(shard.q.dtype))


@default_promotion()
def _backward(plan: Plan, residuals: tuple[Shard, Outputs], cotangents: Outputs) -> tuple[Shard]:
    shard, outputs = residuals

    def run(block: Block, part: Shard) -> _Sums:
        rows = _take((outputs, Cotangents(*cotangents)), block.queries)
        dq, dk, dv = _run_pass(passes.backward, plan, block, part, *rows)
        return _widen(_Sums(dq, jnp.concatenate([dk, dv], axis=-1)))

    def visit(sums: _Sums, block: Block, part: Shard) -> _Sums:
        dq, dkv = run(block, part)
        return _Sums(
            _put(sums.dq, block.queries, _take(sums.dq, block.queries) + dq),
            _put(sums.dkv, block.keys, _take(sums.dkv, block.keys) + dkv),
        )

    def step(lap: _Lap, dispatch: Callable[..., _Sums], sums: _Sums) -> _Sums:
        dq, dkv = dispatch(visit, sums._replace(dkv=jnp.zeros_like(sums.dkv)))
        return _Sums(dq, dkv + _send(plan, sums.dkv, lap.direction) if lap.hops > 1 else dkv)

    dq, dkv = _on_own_block(plan, lambda block: run(block, shard))
    for lap in _laps(plan):
        dq, away = _go_round(plan, lap, shard, _Sums(dq, jnp.zeros_like(dkv)), functools.partial(step, lap))
        dkv += _send(plan, away, -lap.direction * lap.hops)
    dk, dv = jnp.split(dkv.astype(shard.k.dtype), [shard.k.shape[-1]], axis=-1)
    return (Shard(dq.astype(shard.q.dtype), dk, dv, None, _sink_gradient(shard.sinks, outputs, cotangents)),)


def _forward_with_residuals(plan: Plan, shard: Shard) -> tuple[Outputs, tuple[Shard, Outputs]]:
    outputs = autodiff.name_residuals(_forward(plan, shard), plan.options)
    return outputs, (shard, outputs)


ring_attention = jax.custom_vjp(_forward, nondiff_argnums=(0,))
ring_attention.defvjp(_forward_with_residuals, _backward)


def _laps(plan: Plan) -> list[_Lap]:
    """As far each way as the mask reaches, or once round if that is no longer."""
    blocks = shard_blocks(plan.pattern, plan.split)
    reach = [i - j for i, row in enumerate(blocks) for j, block in enumerate(row) if block is not None]
    ahead, behind = max(reach), -min(reach)
    if ahead + behind >= plan.split.shards:
        ahead, behind = plan.split.shards - 1, 0
    return [lap for lap in (_Lap(1, ahead), _Lap(-1, behind)) if lap.hops]


def _go_round[State](plan: Plan, lap: _Lap, shard: Shard, state: State, step: Callable[..., State]) -> State:
    """Runs `state = step(dispatch, state)` after each hop. `dispatch(visit, state)` is `visit(state, block,
    part)` for the block that the hop brought to this device, or `state` if the mask empties that block."""
    blocks, shards = shard_blocks(plan.pattern, plan.split), plan.split.shards
    ids = None if shard.segments is None else _visiting_ids(plan, lap, shard.segments.kv)

    def dispatch(hops: range, hop: Any, kv: jax.Array, visit: Callable[..., State], state: State) -> State:
        def visit_block(block: Block | None) -> State:
            if block is None:
                return state
            return visit(state, block, _part(shard, block, kv, None if ids is None else ids[hop - 1]))

        cases = [blocks[i][(i - lap.direction * h) % shards] for h in hops for i in range(shards)]
        return switch_on((hop - hops.start) * shards + jax.lax.axis_index(plan.axes), cases, visit_block)

    def send_and_step(hop: jax.Array, carry: tuple[jax.Array, State]) -> tuple[jax.Array, State]:
        kv, state = carry
        sent = _send(plan, kv, lap.direction)
        return sent, step(functools.partial(dispatch, range(1, lap.hops), hop, kv), state)

    kv = _send(plan, jnp.concatenate([shard.k, shard.v], axis=-1), lap.direction)
    if lap.hops > 1:
        kv, state = jax.lax.fori_loop(1, lap.hops, send_and_step, (kv, state))
    return step(functools.partial(dispatch, range(lap.hops, lap.hops + 1), lap.hops, kv), state)


def _visiting_ids(plan: Plan, lap: _Lap, ids: jax.Array) -> jax.Array:
    """`[hops, ...]`. Segment ids are small, so they make the whole lap beforehand."""
    return jax.lax.scan(lambda ids, _: (_send(plan, ids, lap.direction),) * 2, ids, length=lap.hops)[1]


def _send(plan: Plan, array: jax.Array, distance: int) -> jax.Array:
    shards = plan.split.shards
    return jax.lax.ppermute(array, plan.axes, [(i, (i + distance) % shards) for i in range(shards)])


def _on_own_block[T](plan: Plan, function: Callable[[Any], T]) -> T:
    own = [row[i] for i, row in enumerate(shard_blocks(plan.pattern, plan.split))]
    return switch_on(jax.lax.axis_index(plan.axes), own, function)


def _run_pass(run: Callable[..., Any], plan: Plan, block: Block, part: Shard, *rows: Any) -> Any:
    return plan.placement.with_own_masks(lambda own: run(part.under(own), *rows, plan.options), block.pattern)


def _part(shard: Shard, block: Block, kv: jax.Array, kv_ids: jax.Array | None) -> Shard:
    """What meets in `block`. The sinks count once, with a shard's own keys."""
    k, v = jnp.split(_take(kv, block.keys), [shard.k.shape[-1]], axis=-1)
    segments = None
    if shard.segments is not None:
        segments = SegmentIds(_take(shard.segments.q, block.queries), _take(kv_ids, block.keys))
    return Shard(_take(shard.q, block.queries), k, v, segments, None)


def _take(arrays: Any, tokens: slice) -> Any:
    return jax.tree.map(lambda array: array[:, :, tokens], arrays)


def _put(whole: jax.Array, tokens: slice, part: jax.Array) -> jax.Array:
    """Not `.at[].set`, whose empty index array can crash JAX 0.11.2's partitioner inside `shard_map`."""
    return jax.lax.dynamic_update_slice_in_dim(whole, part, tokens.start or 0, axis=2)


def _widen[Tree](arrays: Tree) -> Tree:
    return jax.tree.map(lambda array: array.astype(jnp.promote_types(array.dtype, jnp.float32)), arrays)


def _merge(first: Outputs, second: Outputs) -> Outputs:
    """Attention over the keys of both."""
    logsumexp = jnp.logaddexp(first.logsumexp, second.logsumexp)
    parts = [autodiff.share(part.logsumexp, logsumexp)[..., None] * part.out for part in (first, second)]
    return Outputs(parts[0] + parts[1], logsumexp)


def _sink_gradient(sinks: jax.Array | None, outputs: Outputs, cotangents: Outputs) -> jax.Array | None:
    if sinks is None:
        return None
    return jax.vjp(functools.partial(autodiff.sink_tangents, sinks, outputs), sinks)[1](cotangents)[0]
