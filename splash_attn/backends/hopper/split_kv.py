"""Few queries against many keys, as in decoding: too few rows of tiles to fill the card.

A GQA group's queries are then packed into one tile. And, as in Flash-Decoding, the keys are split among
the SMs, and the parts merged by their logsumexps.
"""

from __future__ import annotations

import dataclasses
import functools

import jax
import jax.numpy as jnp

from splash_attn.backends.hopper.forward import attend
from splash_attn.backends.hopper.plan import ROWS, SHARED_BYTES, Plan
from splash_attn.backends.hopper.programmable.features import Features
from splash_attn.backends.hopper.programmable.packing import Packing
from splash_attn.core.backend import Inputs, Outputs, Problem
from splash_attn.core.softmax import finite, merge
from splash_attn.masks.pattern import KeyIntervals, Lengths, Pattern, array_module
from splash_attn.support.rounding import round_up, tile_count

_FEWEST_STEPS = 4  # In a part. Any fewer, and starting it costs more than it saves.
_MOST_UNROLLED = 33  # Parts. More would take XLA seconds to compile.


def attend_on_every_sm(inputs: Inputs, plan: Plan) -> Outputs:
    packed, plan = _packed_if_possible(inputs, plan)
    packs = packed is not inputs
    parts, rows = count_parts(Problem.of(packed), plan), inputs.q.shape[:3]
    if parts == 1 and not (packs and inputs.scoring.sinks is not None):  # The kernel takes one sink a tile.
        return jax.tree.map(lambda x: x.reshape(*rows, *x.shape[3:]), attend(packed, plan, heads_first=packs))
    packed = packed._replace(scoring=packed.scoring.for_further_keys())
    found = attend(packed, plan.in_parts(parts), heads_first=packs)
    found = jax.tree.map(lambda x: x.reshape(parts, *rows, *x.shape[3:]), found)
    merged = merge(found, inputs.scoring)
    unrolls = parts <= _MOST_UNROLLED and found.remainder is None
    out = _merged_by_element(found, inputs.scoring.sinks) if unrolls else merged.out
    return merged._replace(out=out).rounded(inputs.q.dtype, keep_remainder=plan.is_training)


def _merged_by_element(parts: Outputs, sinks: jax.Array | None) -> jax.Array:
    """`merge`'s output in one launch. Its sums over the parts take up to four, a third of a small call."""
    logits = list(jnp.broadcast_to(parts.logsumexp[..., None], parts.out.shape))
    logits += [] if sinks is None else [sinks[..., None, None]]
    peak = finite(functools.reduce(jnp.maximum, logits))
    weights = [jnp.exp(logit - peak) for logit in logits]
    total = functools.reduce(jnp.add, weights)
    return functools.reduce(jnp.add, map(jnp.multiply, weights, parts.out)) / jnp.where(total == 0, 1, total)


def count_parts(problem: Problem, plan: Plan) -> int:
    items = problem.batch * problem.q_heads // plan.heads * tile_count(problem.q_len, plan.block_q)
    return max(
        min(plan.multiprocessors // items, problem.keys_per_query // (_FEWEST_STEPS * plan.block_kv)), 1
    )


def _packed_if_possible(inputs: Inputs, plan: Plan) -> tuple[Inputs, Plan]:
    problem = Problem.of(inputs)
    packing = Packing(problem.group, problem.q_len)
    if not (_can_pack(problem) and packing.suits(inputs)):
        return inputs, plan
    packed = _pack_groups(inputs, packing)
    block_q = min(round_up(packed.pattern.q_len, ROWS), plan.row_blocks * ROWS)
    features = Features.of(plan.kernel, Problem.of(packed))
    # Packing can turn a vector into a bias, whose tiles take the room of some stages.
    for stages in range(plan.stages, 1, -1):
        changed = dataclasses.replace(plan, heads=1, block_q=block_q, features=features, stages=stages)
        if changed.shared_bytes <= SHARED_BYTES:
            return packed, changed
    return inputs, plan


def _can_pack(problem: Problem) -> bool:
    same_keys = problem.group > 1 and not problem.mask_varies_by_head and not problem.has_stored_tiles
    return same_keys and problem.q_len <= ROWS // 2


def _pack_groups(inputs: Inputs, packing: Packing) -> Inputs:
    """Each group's heads become one head with that many times the queries."""
    batch, _, q_len, dim = inputs.q.shape
    pattern, group = inputs.pattern, packing.group
    q_lengths, kv_lengths = pattern.lengths or Lengths()
    by_query = dataclasses.replace(pattern, lengths=None if q_lengths is None else Lengths(q=q_lengths))
    intervals = None
    if by_query.has_intervals or not pattern.band.within(q_len, pattern.kv_len).is_open:
        intervals = KeyIntervals(
            *(array_module(bound).tile(bound, group) for bound in by_query.visible_keys())
        )
    pattern = Pattern(
        group * q_len,
        pattern.kv_len,
        intervals=intervals,
        segments=pattern.segments and pattern.segments._replace(q=jnp.tile(pattern.segments.q, group)),
        lengths=None if kv_lengths is None else Lengths(kv=kv_lengths),
        blocks=packing.blocks(pattern.blocks),
        function=packing.function(pattern.function),
    )
    q = inputs.q.reshape(batch, -1, group * q_len, dim)
    return inputs._replace(q=q, pattern=pattern, scoring=packing.scoring(inputs.scoring))
