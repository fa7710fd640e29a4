"""The passes where each step holds all the keys of its queries, so that the softmax is a plain one.

XLA makes one kernel of such a softmax, and one of its gradient, so the pairs move less than in the online
form. It does so only while each row's statistics have no other use. So the backward pass finds the weights
and `delta` from the step's own pairs, and the forward pass's statistics are dead code unless a caller reads
them. `tests/backends/xla/test_whole_rows.py` counts the kernels.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from splash_attn.backends import padding
from splash_attn.backends.tile import softmax
from splash_attn.backends.tile.scoring import dropout_gain
from splash_attn.backends.xla.grid import Grid
from splash_attn.backends.xla.products import Products
from splash_attn.backends.xla.tile_walk import Tile, by_query, fold_tiles, like_inputs, zero_sums
from splash_attn.core.backend import Cotangents, Gradients, Inputs, Outputs, Problem, Settings
from splash_attn.support.dtypes import widened
from splash_attn.support.varying import vary_together

LONGEST_KEPT_ROW = 1024
"""Up to this many keys, XLA may keep the forward pass's weights for the backward pass.

Both passes write the same operations for them, which XLA then runs once. It cannot across a loop or a
`jax.checkpoint`, so only a call that needs no loop over its heads keeps any.
"""


def suit(inputs: Inputs, settings: Settings) -> bool:
    """Whether this file's passes serve the call, in place of the online softmax."""
    if settings.is_partial or settings.is_differentiated or inputs.scoring.sinks is not None:
        return False  # These need the logsumexp.
    if inputs.scoring.is_invariant:
        return False  # The order of its sums must not depend on the row's length.
    if any(Problem.of(inputs).eight_bits):
        return False  # The values' scales must multiply the weights before those are rounded.
    return Grid.of(inputs, settings.block_sizes).has_whole_rows()


def forward(inputs: Inputs, settings: Settings) -> Outputs:
    inputs = padding.blank_inputs(vary_together(inputs))
    products, scale, gain = Products.of(inputs, settings), inputs.scoring.scale, dropout_gain(inputs.scoring)

    def visit(tile: Tile, _: Any) -> tuple[jax.Array, ...]:
        q, k, v, terms = tile.arrays
        logits = _logits(tile, _scores(products, q, k, scale), widened(terms))
        weights, row_max, total = _softmax(products, logits)
        exact = products.for_queries(tile.dropped(weights), v) * gain
        # Another backward pass would take `delta` from this, which needs weights that sum to 1.
        return exact.astype(inputs.dtype), _over(exact, widened(weights).sum(-1)), row_max, total

    exact, total = zero_sums(inputs)
    unvisited = by_query((exact.astype(inputs.dtype), exact, total - jnp.inf, total))
    out, exact, row_max, total = fold_tiles(visit, unvisited, inputs, settings)
    outputs = Outputs(out, *softmax.logsumexp_and_remainder(row_max, total), row_max)
    if settings.is_training and out.dtype != exact.dtype:
        out = jax.lax.optimization_barrier(out)  # Or XLA would skip the cast there and back.
        outputs = outputs._replace(out=out, out_remainder=(exact - widened(out)).astype(out.dtype))
    return padding.blank_outputs(inputs, outputs)


def backward(inputs: Inputs, cotangents: Cotangents, settings: Settings) -> Gradients:
    inputs, cotangents = vary_together((inputs, cotangents))
    products, scale, gain = Products.of(inputs, settings), inputs.scoring.scale, dropout_gain(inputs.scoring)
    if inputs.pattern.kv_len > LONGEST_KEPT_ROW:
        q, k, cotangents = jax.lax.optimization_barrier((inputs.q, inputs.k, cotangents))
        inputs = inputs._replace(q=q, k=k)
    # `delta` comes from the same rounded values, so the two still cancel. float16 could overflow, and a CPU
    # would only spend time on the casts.
    d_weights_dtype = products.dtype if products.dtype == jnp.bfloat16 and settings.chip != "cpu" else None

    def visit(tile: Tile, sums: Gradients, d_out: jax.Array, d_logsumexp: jax.Array | None) -> Gradients:
        q, k, v, terms = tile.arrays
        scores = _scores(products, q, k, scale)
        logits, pull_back = jax.vjp(functools.partial(_logits, tile), scores, widened(terms))
        rounded, _, _ = _softmax(products, logits)
        weights = widened(rounded)
        weights = _over(weights, weights.sum(-1))
        d_weights = tile.dropped(widened(_pairs(products, d_out, v, d_weights_dtype)) * gain)
        delta = (weights * d_weights).sum(-1) - (0 if d_logsumexp is None else d_logsumexp)
        d_scores, d_terms = pull_back(weights * (d_weights - delta[..., None]))
        d_scores = products.rounded(d_scores)
        return Gradients(
            (products.for_queries(d_scores, k) * scale).astype(q.dtype),
            sums.k + products.for_keys(d_scores, q) * scale,
            sums.v + products.for_keys(tile.dropped(rounded), d_out) * gain,
            jax.tree.map(jnp.add, sums.terms, d_terms),
        )

    primals = inputs.differentiated
    zeros = like_inputs(inputs, jax.tree.map(jnp.zeros_like, widened(primals)._replace(q=primals.q)))
    rows = by_query(padding.blank_rows(inputs, cotangents))
    sums = fold_tiles(visit, zeros, padding.blank_inputs(inputs), settings, *rows)
    return jax.tree.map(lambda total, primal: total.astype(primal.dtype), sums, primals)


def _pairs(products: Products, per_query: jax.Array, per_key: jax.Array, dtype: Any = None) -> jax.Array:
    """Without the barrier, the reshape that parts a group's heads would cut the softmax's kernel in two."""
    pairs = products.for_pairs(per_query, per_key, dtype)
    return jax.lax.optimization_barrier(pairs) if products.group > 1 else pairs


def _scores(products: Products, q: jax.Array, k: jax.Array, scale: float) -> jax.Array:
    """The bound keeps the multiply from fusing with the softmax's subtraction, where a huge score would no
    longer cancel its row max. It is a lower one, so that a product that overflows still gives NaN."""
    scores = _pairs(products, q, k) * scale
    return jnp.maximum(scores, jnp.finfo(scores.dtype).min)


def _logits(tile: Tile, scores: jax.Array, terms: Sequence[jax.Array]) -> jax.Array:
    """From products that are scaled already, so that the backward pass scales dq and dk and no pairs."""
    return tile._replace(scoring=dataclasses.replace(tile.scoring, scale=1.0)).logits(scores, terms)


def _softmax(products: Products, logits: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The rounded weights, the row max, and the total. XLA knows a softmax by its form, so a row with no key
    is guarded by `maximum` and not by `where`."""
    row_max = logits.max(-1)
    shift = jnp.maximum(row_max, jnp.finfo(logits.dtype).min)
    weights = jnp.exp(jnp.minimum(logits - shift[..., None], 0))  # A function's logit may round two ways.
    total = weights.sum(-1)
    return products.rounded(_over(weights, total)), row_max, total


def _over(rows: jax.Array, total: jax.Array) -> jax.Array:
    """Divides each row by its total, which is 0 for a row with no key, and otherwise about 1 or more."""
    return rows / jnp.maximum(total, 0.5)[..., None]
