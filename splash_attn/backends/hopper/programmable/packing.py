"""A call's terms once each GQA group's heads have become one head with that many times the queries."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from splash_attn.core.backend import Inputs
from splash_attn.masks.pattern import Blocks
from splash_attn.pair_functions.terms import PairFunction, Term, TermKind, on_pairs
from splash_attn.scoring.scoring import Scoring

_MOST_REPEATED_ROWS = 128
"""With more, a term that packing turns into an array of pairs would outweigh the keys and values."""


@dataclasses.dataclass(frozen=True)
class Packing:
    group: int
    q_len: int

    def suits(self, inputs: Inputs) -> bool:
        blocks, mask_function = inputs.pattern.blocks, inputs.pattern.function
        if blocks is not None and blocks.allowed.shape[2] > 1:
            return False
        if mask_function and TermKind.PAIR in map(self._kind, mask_function.terms):
            return False
        is_small = self.group * self.q_len <= _MOST_REPEATED_ROWS
        return is_small or TermKind.PAIR not in map(self._kind, inputs.scoring.terms)

    def scoring(self, scoring: Scoring) -> Scoring:
        if (dropout := scoring.dropout) is not None:
            dropout = dataclasses.replace(dropout, query_seeds=self._term(dropout.query_seeds))
        return dataclasses.replace(scoring, function=self.function(scoring.function), dropout=dropout)

    def function(self, function: PairFunction | None) -> PairFunction | None:
        return function and PairFunction(function.program, tuple(map(self._term, function.terms)))

    def blocks(self, blocks: Blocks | None) -> Blocks | None:
        return blocks and Blocks(blocks.allowed, (self.group * self.q_len, blocks.shape[1]))

    def _kind(self, term: Term) -> TermKind:
        if term.kind in (TermKind.SCALAR, TermKind.KEY) and term.values.shape[1] == 1:
            return term.kind
        if term.kind == TermKind.DISTANCE and term.values.shape[1] == self.q_len == 1:
            return TermKind.KEY
        return TermKind.QUERY if term.kind in (TermKind.SCALAR, TermKind.QUERY) else TermKind.PAIR

    def _term(self, term: Term) -> Term:
        if (kind := self._kind(term)) in (TermKind.SCALAR, TermKind.KEY):
            return dataclasses.replace(term, kind=kind)
        values: jax.Array = on_pairs(term.kind, term.values, self.q_len)
        batch, heads, _, keys = values.shape
        values = jnp.broadcast_to(values, (batch, max(heads, self.group), self.q_len, keys))
        values = values.reshape(batch, -1, self.group * self.q_len, keys)
        return Term(values if kind == TermKind.PAIR else values[..., 0], kind)
