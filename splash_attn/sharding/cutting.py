"""Cuts a mask's and a scoring's arrays to some queries and keys, by their declared axes.

On a device, those arrays hold its own queries but all the keys, in their original order. They are linear
in length, or the user's own bias, so only k and v have to travel.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from splash_attn.core.backend import Inputs
from splash_attn.masks.pattern import KeyIntervals, Pattern
from splash_attn.pair_functions.terms import Term, TermKind
from splash_attn.sharding.plan import Plan
from splash_attn.support.axes import Axes, Axis, map_with_axes


class Piece(NamedTuple):
    """Some of a device's queries, and some chunks of keys."""

    queries: slice
    """Among the device's own, in whole chunks."""
    key_chunks: jax.Array | None
    """Their numbers in the whole sequence, ascending. None is every key."""
    host: Pattern
    """The band and fixed masks between those queries and keys."""


def cut(plan: Plan, local: Inputs, piece: Piece, k: jax.Array, v: jax.Array) -> Inputs:
    """The inputs of one pass over `piece`, whose keys and values are `k` and `v`."""
    own_queries, (q_len, kv_len) = local.q.shape[2], (plan.pattern.q_len, plan.pattern.kv_len)
    chunks, queries = piece.key_chunks, piece.queries

    def cut_array(array: jax.Array, axes: Axes) -> jax.Array:
        if (at := axes.position_of(Axis.QUERY, array)) is not None:
            first, end = (bound * array.shape[at] // own_queries for bound in (queries.start, queries.stop))
            array = jax.lax.slice_in_dim(array, first, end, axis=at)
        if chunks is not None:
            array = take_chunks(plan, array, axes.position_of(Axis.KEY, array), chunks)
        if (at := axes.position_of(Axis.DISTANCE, array)) is not None:
            end_of_queries = (plan.chunks()[queries.start // plan.query_chunk] + 1) * plan.query_chunk
            first_key = 0 if chunks is None else chunks[0] * plan.key_chunk
            size = plan.query_chunk + (kv_len if chunks is None else plan.key_chunk) - 1
            array = jax.lax.dynamic_slice_in_dim(array, first_key - end_of_queries + q_len, size, at)
        return array

    def among_own_keys(bound: Any) -> jax.Array:
        assert chunks is not None
        return jnp.clip(bound[..., None] - chunks * plan.key_chunk, 0, plan.key_chunk).sum(
            -1, dtype=jnp.int32
        )

    pattern, scoring = map_with_axes(cut_array, (local.pattern, local.scoring))
    if pattern.intervals is not None and chunks is not None:
        pattern = dataclasses.replace(
            pattern, intervals=KeyIntervals(*map(among_own_keys, pattern.intervals))
        )
    return Inputs(local.q[:, :, queries], k, v, pattern.with_host_part(piece.host), scoring)


def take_chunks(plan: Plan, array: jax.Array, axis: int | None, chunks: jax.Array) -> jax.Array:
    """Of an axis that covers the whole sequence."""
    if axis is None:
        return array
    size = array.shape[axis] // plan.split.chunks.size
    return jnp.concatenate([jax.lax.dynamic_slice_in_dim(array, n * size, size, axis) for n in chunks], axis)


def needs_consecutive_tokens(inputs: Inputs) -> bool:
    """Whether a pass may hold only one chunk of queries and one run of keys."""
    nodes = jax.tree.leaves(inputs, is_leaf=lambda node: isinstance(node, Term))
    return any(isinstance(x, Term) and (x.is_position or x.kind == TermKind.DISTANCE) for x in nodes)
