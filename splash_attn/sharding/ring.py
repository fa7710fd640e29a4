"""Ring attention: context parallelism in which keys and values pass from neighbour to neighbour.

Each step sends on the keys that it is reading, so a transfer never waits for a kernel. In the backward
pass their float32 gradients follow one step behind, and go home after the last. Keys and values travel as
one array where they have one dtype, because the TPU compiler hides only two transfers behind each step.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from splash_attn.core.backend import Cotangents, Gradients, Inputs, Outputs, Pass
from splash_attn.core.options import Options
from splash_attn.dispatch import eight_bits, forward_mode, primitives, residuals, symbolic_zeros
from splash_attn.masks.pattern import SegmentIds
from splash_attn.sharding.blocks import Block, shard_blocks
from splash_attn.sharding.placement import switch_on
from splash_attn.sharding.plan import Plan
from splash_attn.sharding.ring_step import Step, Sums, merge, put, take
from splash_attn.support.modes import library_modes


class _Lap(NamedTuple):
    """Keys move `hops` times, from shard `i` to shard `i + direction`."""

    direction: int
    hops: int


def ring_attention(plan: Plan, local: Inputs, segments: SegmentIds | None) -> Outputs:
    if segments is not None:
        local = local.with_pattern(segments=segments._replace(kv=_for_all_keys(plan, segments.kv)))
    return eight_bits.attend(_Ring(plan), local)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _attend(plan: Plan, kind: Pass, local: Inputs) -> Outputs:
    return _forward_laps(plan, local, kind)


@functools.partial(_attend.defjvp, symbolic_zeros=True)
def _attend_jvp(plan: Plan, kind: Pass, primals: Any, tangents: Any) -> tuple[Outputs, Outputs]:
    leaves, tree = primitives.flatten(*primals)
    moved = symbolic_zeros.without_zeros(jax.tree.leaves(tangents))
    return symbolic_zeros.for_custom_jvp(*forward_mode.jvp(_Ring(plan), tree, kind, leaves, moved))


@dataclasses.dataclass(frozen=True)
class _Ring:
    """`forward_mode.Passes`."""

    plan: Plan

    @property
    def options(self) -> Options:
        return self.plan.options

    def forward(self, inputs: Inputs, kind: Pass) -> Outputs:
        return _attend(self.plan, kind, inputs)

    def forward_and_tangent(
        self, inputs: Inputs, tangents: Gradients, kind: Pass, *, is_differentiated: bool = False
    ) -> tuple[Outputs, Cotangents]:
        """JAX's own `jvp` sends the tangents round with the keys, and makes each step a tangent pass."""

        def laps(arrays: Any) -> Outputs:
            local = inputs.with_differentiated(Gradients(*arrays[:3], arrays[3:]))  # type: ignore[call-arg]
            return _forward_laps(self.plan, local.marked(()), kind)

        primals = jax.tree.leaves(inputs.differentiated)
        outputs, found = symbolic_zeros.jvp_where_moving(laps, primals, [*tangents[:3], *tangents.terms])
        return outputs, Cotangents(found.out, found.logsumexp)

    def backward(self, inputs: Inputs, saved: Outputs, cotangents: Cotangents) -> Gradients:
        return _backward_laps(self.plan, inputs, residuals.restore(saved, self.options), cotangents)

    def for_all_keys(self, own: jax.Array) -> jax.Array:
        return _for_all_keys(self.plan, own)


@library_modes()
def _forward_laps(plan: Plan, local: Inputs, kind: Pass) -> Outputs:
    def visit(total: Outputs, step: Step) -> Outputs:
        merged = merge(take(total, step.block.queries), step.forward(kind))
        return jax.tree.map(lambda whole, rows: put(whole, step.block.queries, rows), total, merged)

    scale_by_key = local.k.shape[2:3]  # The shape of one, after its batch and heads.
    local = local.with_keys(lambda x: _for_all_keys(plan, x) if x.shape[2:] == scale_by_key else x)
    total = _on_own_block(plan, local, lambda step: step.forward(kind))
    for lap in _laps(plan):
        total = _go_round(plan, lap, local, total, lambda dispatch, total: dispatch(visit, total))
    return total.rounded(local.dtype, keep_remainder=kind == Pass.TRAINING_FORWARD)


def _backward_laps(plan: Plan, local: Inputs, outputs: Outputs, cotangents: Cotangents) -> Gradients:
    def visit(sums: Sums | None, step: Step) -> Sums:
        return step.add_gradients(sums, outputs, cotangents)

    def hop(lap: _Lap, dispatch: Callable[..., Sums], sums: Sums) -> Sums:
        found = dispatch(visit, sums._replace(dkv=jnp.zeros_like(sums.dkv)))
        return found._replace(dkv=found.dkv + _send(plan, sums.dkv, lap.direction)) if lap.hops > 1 else found

    sums = _on_own_block(plan, local, functools.partial(visit, None))
    for lap in _laps(plan):
        away = _go_round(
            plan, lap, local, sums._replace(dkv=jnp.zeros_like(sums.dkv)), functools.partial(hop, lap)
        )
        sums = away._replace(dkv=sums.dkv + _send(plan, away.dkv, -lap.direction * lap.hops))
    dk, dv = jnp.split(sums.dkv.astype(local.k.dtype), [local.k.shape[-1]], axis=-1)
    return jax.tree.map(
        lambda x, like: x.astype(like.dtype), Gradients(sums.dq, dk, dv, sums.terms), local.differentiated
    )


def _laps(plan: Plan) -> list[_Lap]:
    """As far each way as the mask reaches, or once round if that is no longer."""
    blocks = shard_blocks(plan.pattern, plan.split)
    reach = [i - j for i, row in enumerate(blocks) for j, block in enumerate(row) if block is not None]
    ahead, behind = max(reach), -min(reach)
    if ahead + behind >= plan.split.shards:
        ahead, behind = plan.split.shards - 1, 0
    return [lap for lap in (_Lap(1, ahead), _Lap(-1, behind)) if lap.hops]


def _on_own_block[T](plan: Plan, local: Inputs, function: Callable[[Step], T]) -> T:
    own: list[Any] = [row[i] for i, row in enumerate(shard_blocks(plan.pattern, plan.split))]
    chunks = plan.chunks()
    return switch_on(
        jax.lax.axis_index(plan.axes), own, lambda block: function(Step(plan, local, chunks, block))
    )


def _go_round[State](plan: Plan, lap: _Lap, local: Inputs, state: State, hop: Callable[..., State]) -> State:
    """Runs `state = hop(dispatch, state)` after each hop. `dispatch(visit, state)` is `visit(state, step)`
    for the block that the hop brought to this device, or `state` if the mask empties that block."""
    blocks, shards = shard_blocks(plan.pattern, plan.split), plan.split.shards

    def dispatch(hops: range, count: Any, kv: Any, visit: Callable[..., State], state: State) -> State:
        def visit_block(block: Block | None) -> State:
            if block is None:
                return state
            k, v = kv if isinstance(kv, tuple) else jnp.split(kv, [local.k.shape[-1]], axis=-1)
            held = local._replace(k=k, v=v, scoring=local.scoring.for_further_keys())
            return visit(state, Step(plan, held, plan.chunks(lap.direction * count), block))

        cases = [blocks[i][(i - lap.direction * h) % shards] for h in hops for i in range(shards)]
        return switch_on((count - hops.start) * shards + jax.lax.axis_index(plan.axes), cases, visit_block)

    def send_and_visit(count: jax.Array, carry: tuple[Any, State]) -> tuple[Any, State]:
        kv, state = carry
        sent = _send(plan, kv, lap.direction)
        return sent, hop(functools.partial(dispatch, range(1, lap.hops), count, kv), state)

    kv: Any = local.k, local.v
    kv = _send(plan, jnp.concatenate(kv, axis=-1) if local.k.dtype == local.v.dtype else kv, lap.direction)
    if lap.hops > 1:
        kv, state = jax.lax.fori_loop(1, lap.hops, send_and_visit, (kv, state))
    return hop(functools.partial(dispatch, range(lap.hops, lap.hops + 1), lap.hops, kv), state)


def _for_all_keys(plan: Plan, own: jax.Array) -> jax.Array:
    """The whole sequence's segment ids or scales, as far as their keys will visit.

    They are small, so they make each lap beforehand.
    """

    def place(whole: jax.Array, ids: jax.Array, behind: Any) -> jax.Array:
        chunks = plan.chunks(behind)
        for chunk, part in zip(chunks, jnp.split(ids, len(chunks), axis=2), strict=True):
            whole = jax.lax.dynamic_update_slice_in_dim(whole, part, chunk * plan.key_chunk, axis=2)
        return whole

    def receive(
        direction: int, count: jax.Array, carry: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        ids = _send(plan, carry[1], direction)
        return place(carry[0], ids, direction * count), ids

    whole = place(jnp.zeros_like(own, shape=(*own.shape[:2], plan.pattern.kv_len)), own, 0)
    for lap in _laps(plan):
        whole, _ = jax.lax.fori_loop(1, lap.hops + 1, functools.partial(receive, lap.direction), (whole, own))
    return whole


def _send(plan: Plan, array: jax.Array, distance: int) -> jax.Array:
    shards = plan.split.shards
    return jax.lax.ppermute(array, plan.axes, [(i, (i + distance) % shards) for i in range(shards)])
