"""The passes, each as what it does to one tile.

The forward pass is an online softmax, which may carry tangents along. Given each row's max or logsumexp, a
pass only adds each tile's share to its sums, so JAX can differentiate it while keeping no scores.
Where one step holds a query's whole row, `whole_rows.py` takes over.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from splash_attn.backends import padding
from splash_attn.backends.tile import softmax
from splash_attn.backends.tile.scoring import dropout_gain
from splash_attn.backends.xla import whole_rows
from splash_attn.backends.xla.products import Products
from splash_attn.backends.xla.tile_walk import Tile, by_query, fold_tiles, like_inputs, zero_sums
from splash_attn.core.backend import Cotangents, Gradients, Inputs, Outputs, Problem, Settings
from splash_attn.support.dtypes import widened
from splash_attn.support.varying import vary_together


def unsupported(problem: Problem, chip: str) -> None:
    return None


unsupported_tangent = unsupported


def forward(inputs: Inputs, settings: Settings) -> Outputs:
    if whole_rows.suit(inputs, settings):
        return whole_rows.forward(inputs, settings)
    return _sweep(inputs, None, settings)[0]


def forward_and_tangent(
    inputs: Inputs, tangents: Gradients, settings: Settings
) -> tuple[Outputs, Cotangents]:
    return _sweep(inputs, tangents, settings)


def _sweep(inputs: Inputs, tangents: Gradients | None, settings: Settings) -> tuple[Outputs, Any]:
    inputs, tangents = vary_together((inputs, tangents))
    inputs, products = padding.blank_inputs(inputs), Products.of(inputs, settings)
    if settings.is_training or settings.is_differentiated:
        # Scores that XLA folded from constants would round otherwise than those that a later sweep computes.
        inputs = inputs._replace(q=jax.lax.optimization_barrier(inputs.q))
    dtype, (out, total) = inputs.dtype, zero_sums(inputs)
    known_max = _row_max(inputs, products, settings) if settings.is_differentiated else None

    def visit(tile: Tile, state: Any, moved: Gradients | None, known_max: jax.Array | None) -> Any:
        (sums, row_max), v = state, tile.arrays.v
        logits, d_logits = _logits_and_tangent(tile, products, moved)
        new_max = jnp.maximum(row_max, logits.max(-1)) if known_max is None else known_max
        shift = softmax.finite(new_max)
        weights = _exp_up_to_1(logits - shift[..., None])
        if known_max is None:
            decay = _exp_up_to_1(row_max - shift)
            sums = jax.tree.map(lambda x: x * (decay if x.ndim == decay.ndim else decay[..., None]), sums)
        shares = [products.weighted_values(tile.dropped(weights), v, tile.scales.v), weights.sum(-1)]
        if moved is not None:
            shares += _tangent_shares(tile, products, weights, d_logits, moved.v)
        return jax.tree.map(jnp.add, sums, shares), new_max

    sums, moved = [out, total], None
    if tangents is not None:
        inputs, tangents = _as_read((inputs, padding.blank_tangents(inputs, tangents)), settings)
        sums, moved = [*sums, out, total, total], like_inputs(inputs, tangents)
    state = by_query((sums, total - jnp.inf))
    (out, total, *d_sums), row_max = fold_tiles(visit, state, inputs, settings, moved, by_query(known_max))
    out = out * dropout_gain(inputs.scoring) / jnp.where(total == 0, 1, total)[..., None]
    found = Outputs(out, *softmax.logsumexp_and_remainder(row_max, total), row_max)
    found = softmax.with_sinks(found, inputs.scoring)
    outputs = padding.blank_outputs(inputs, found.rounded(dtype, keep_remainder=settings.is_training))
    if tangents is None:
        return outputs, None
    (d_sum, d_total, as_rounded), top_weight = d_sums, _weights(row_max[..., None], *_statistics(found))
    # On a row that attends to few keys these all but cancel, so both come from the same rounded weights.
    d_out = (d_sum * dropout_gain(inputs.scoring) - found.out * as_rounded[..., None]) * top_weight
    return outputs, Cotangents(d_out.astype(dtype), d_total * top_weight[..., 0])


def _row_max(inputs: Inputs, products: Products, settings: Settings) -> jax.Array:
    """No result depends on it, so it needs no derivative."""

    def visit(tile: Tile, row_max: jax.Array) -> jax.Array:
        return jnp.maximum(row_max, _logits_and_tangent(tile, products, None)[0].max(-1))

    inputs, settings = jax.lax.stop_gradient(inputs), dataclasses.replace(settings, is_differentiated=False)
    return fold_tiles(visit, by_query(zero_sums(inputs)[1] - jnp.inf), inputs, settings)


def _logits_and_tangent(tile: Tile, products: Products, moved: Gradients | None) -> tuple[jax.Array, Any]:
    """The tangent is None if only the values move."""
    q, k, _, terms = tile.arrays
    scores = products.scores(q, k, tile.scales)
    if moved is None or not jax.tree.leaves(moved._replace(v=None)):  # type: ignore[arg-type]
        return tile.logits(scores, terms), None
    terms, d_terms = widened((terms, moved.terms))
    parts = [
        products.for_pairs(x, y) for x, y in ((moved.q, k), (q, moved.k)) if x is not None and y is not None
    ]
    if not parts:
        return jax.jvp(functools.partial(tile.logits, scores), (terms,), (d_terms,))
    return jax.jvp(tile.logits, (scores, terms), (functools.reduce(jnp.add, parts), d_terms))


def _tangent_shares(tile: Tile, products: Products, weights: jax.Array, d_logits: Any, d_v: Any) -> list[Any]:
    """In the tangents of the weighted values, of the weights' total, and of the rounded weights' total."""
    d_sum = 0 if d_v is None else products.for_queries(tile.dropped(weights), d_v)
    if d_logits is None:
        return [d_sum, 0, 0]
    d_weights = weights * d_logits
    rounded = products.rounded(d_weights)
    d_sum += products.for_queries(tile.dropped(rounded), tile.arrays.v)
    return [d_sum, d_weights.sum(-1), widened(rounded).sum(-1)]


def backward(inputs: Inputs, outputs: Outputs, cotangents: Cotangents, settings: Settings) -> Gradients:
    if whole_rows.suit(inputs, settings):
        return whole_rows.backward(inputs, cotangents, settings)
    inputs, outputs, cotangents = vary_together((inputs, outputs, cotangents))
    products, gain = Products.of(inputs, settings), dropout_gain(inputs.scoring)
    primals = inputs.differentiated
    # Without a barrier, XLA would see that the forward pass made the same scores, and keep them in between.
    q, k, cotangents = jax.lax.optimization_barrier((inputs.q, inputs.k, cotangents))
    inputs = inputs._replace(q=q, k=k)
    d_out, d_logsumexp = padding.blank_rows(inputs, cotangents)
    delta = (widened(d_out) * outputs.unrounded_out).sum(-1) - (0 if d_logsumexp is None else d_logsumexp)

    def visit(tile: Tile, sums: Gradients, statistics: Any, d_out: jax.Array, delta: jax.Array) -> Gradients:
        q, k, v, terms = tile.arrays
        logits, pull_back = jax.vjp(tile.logits, products.for_pairs(q, k), widened(terms))
        weights = _weights(logits, *statistics)
        d_weights = tile.dropped(products.for_pairs(d_out, v) * gain)
        d_products, d_terms = pull_back(weights * (d_weights - delta[..., None]))
        weights, d_products = products.rounded((tile.dropped(weights), d_products))
        dq, dk = products.for_queries(d_products, k), products.for_keys(d_products, q)
        dv = products.for_keys(weights, d_out) * gain
        return jax.tree.map(jnp.add, sums, Gradients(dq, dk, dv, d_terms))

    zeros = like_inputs(inputs, jax.tree.map(jnp.zeros_like, widened(primals)))
    inputs, d_out = _as_read((padding.blank_inputs(inputs), d_out), settings)
    sums = fold_tiles(visit, zeros, inputs, settings, *by_query((_statistics(outputs), d_out, delta)))
    return jax.tree.map(lambda total, primal: total.astype(primal.dtype), sums, primals)


def _statistics(outputs: Outputs) -> tuple[jax.Array, jax.Array | None]:
    return softmax.finite(outputs.logsumexp), outputs.remainder


def _weights(logits: jax.Array, logsumexp: jax.Array, remainder: jax.Array | None) -> jax.Array:
    exponent = logits - logsumexp[..., None]
    return _exp_up_to_1(exponent if remainder is None else exponent - remainder[..., None])


@jax.custom_jvp
def _exp_up_to_1(exponent: jax.Array) -> jax.Array:
    """No logit is above its row max. But the compiler may round a huge one differently each time that it is
    computed, by enough to overflow. The bound has no part in the derivative."""
    return jnp.exp(jnp.minimum(exponent, 0))


_exp_up_to_1.defjvps(lambda tangent, weight, _: weight * tangent)


def _as_read[Tree](arrays: Tree, settings: Settings) -> Tree:
    """JAX sums an array's gradient over the tiles in that array's dtype, for which 16 bits are too few."""
    if not settings.is_differentiated:
        return arrays
    return jax.tree.map(lambda x: widened(x) if jnp.issubdtype(x.dtype, jnp.floating) else x, arrays)
