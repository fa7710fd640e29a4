"""The part of a fixed mask that one shard of `shard_map` holds. Every shard runs the same program."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp

from splash_attn.masks.lowering import pattern_of_heads
from splash_attn.masks.pattern import KeyIntervals, Pattern
from splash_attn.support.axes import Array


def select(whole: Pattern, heads: Array, rows: Array) -> tuple[tuple[Pattern, ...], jax.Array | None]:
    """The patterns that a shard with these `heads` and `rows` may have, and if several, which is its own.

    `whole` is a band or has `fixed` masks, and not both. `heads` and `rows` are consecutive.
    """
    holds_all_heads = len(whole.fixed) in (0, 1, len(heads))
    if holds_all_heads and len(rows) == whole.q_len:
        return (whole,), None
    if whole.is_band and whole.band.is_open:
        return (Pattern(len(rows), whole.kv_len),), None
    if not whole.needs_stored_tiles:
        bounds = whole.visible_keys(jnp.asarray(rows))
        intervals = KeyIntervals(*(bound if holds_all_heads else bound[:, heads] for bound in bounds))
        shard = Pattern(len(rows), whole.kv_len, intervals=intervals, expected_keys=whole.keys_per_query())
        return (shard,), None
    # Stored tiles are compiled in, so each different shard becomes a branch of the program.
    patterns, numbers = _cut(whole, len(heads), len(rows))
    if len(patterns) == 1:
        return patterns, None
    head_shard = 0 if holds_all_heads else heads[0] // len(heads)
    return patterns, jnp.array(numbers, jnp.int32)[head_shard][rows[0] // len(rows)]


@functools.lru_cache(maxsize=16)
def _cut(whole: Pattern, head_count: int, row_count: int) -> tuple[tuple[Pattern, ...], list[list[int]]]:
    """The distinct shards, and which of them each `[head shard, row shard]` is."""
    numbers: dict[Pattern, int] = {}
    rows_of = functools.cache(lambda mask, first: mask.rows(slice(first, first + row_count)))

    def number(head: int, row: int) -> int:
        masks = [rows_of(mask, row) for mask in whole.fixed[head : head + head_count]]
        return numbers.setdefault(pattern_of_heads(masks), len(numbers))

    first_heads, first_rows = range(0, len(whole.fixed), head_count), range(0, whole.q_len, row_count)
    grid = [[number(head, row) for row in first_rows] for head in first_heads]
    return tuple(numbers), grid
