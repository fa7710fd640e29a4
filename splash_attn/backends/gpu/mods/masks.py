"""What a block mask and a mask function say of a partial tile. Both are read from global memory."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import lax

from splash_attn.backends.gpu.fragments import ROWS, load_across
from splash_attn.backends.gpu.mods.arithmetic import evaluator
from splash_attn.backends.gpu.mods.terms import Grid, Place, Terms, index_of
from splash_attn.backends.gpu.smem import Ref
from splash_attn.backends.tile.mask import blocks_allow
from splash_attn.masks.block_tiles import block_bits
from splash_attn.masks.pattern import Blocks, Pattern
from splash_attn.pair_functions.program import Program
from splash_attn.support.axes import STATIC
from splash_attn.support.rounding import tile_count


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MaskFunction:
    program: Program = dataclasses.field(metadata=STATIC)
    terms: Terms

    @classmethod
    def of(cls, pattern: Pattern, grid: Grid) -> MaskFunction | None:
        if pattern.function is None:
            return None
        return cls(pattern.function.kernel_program, Terms.of(pattern.function.terms, grid))

    def allowed(self, place: Place, left: jax.Array) -> jax.Array:
        terms, grid = self.terms, self.terms.grid

        def read(number: int) -> Any:
            source = terms.fetch(number, place)
            return terms.read(
                number, terms.window(number, place, left) if source is None else source, place, left
            )

        return evaluator(self.program, None, read, grid.threads, grid.plan.width)(self.program.result)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BlockWords:
    """`BlockBits`, in which one word serves each `run` of queries."""

    grid: Grid = dataclasses.field(metadata=STATIC)
    run: int = dataclasses.field(metadata=STATIC)
    """All of a warpgroup's queries if those always share a block, and otherwise 1."""
    span: int = dataclasses.field(metadata=STATIC)
    query_words: Ref
    key_bits: Ref

    @classmethod
    def of(cls, pattern: Pattern, grid: Grid) -> BlockWords | None:
        if pattern.blocks is None:
            return None
        plan, (queries, keys) = grid.plan, pattern.blocks.shape
        run = plan.block_q if plan.holds_keys else ROWS
        run = 1 if queries % run else run
        blocks = Blocks(pattern.blocks.allowed, (queries // run, keys))
        runs = Pattern(tile_count(pattern.q_len, run), pattern.kv_len, blocks=blocks)
        bits = block_bits(runs, plan.block_q // run, plan.block_kv)
        return None if bits is None else cls(grid, run, *bits)

    def allowed(self, place: Place, left: jax.Array) -> jax.Array:
        plan, query_words, key_bits = self.grid.plan, self.query_words, self.key_bits
        first_query, first_key = (left, place.first) if plan.holds_keys else (place.first, left)
        query_axis = int(plan.holds_keys)
        words = query_words.at[*index_of(query_words, place), lax.div(first_key, np.int32(self.span))]

        def shared_bits(word: int) -> jax.Array:
            keys = load_across(key_bits.at[word], first_key, 1 - query_axis, plan.width)
            if self.run > 1:
                return keys & words[word, lax.div(first_query, np.int32(self.run))]
            return keys & load_across(words.at[word], first_query, query_axis, plan.width)

        return blocks_allow(key_bits.shape[0], shared_bits)
