"""The three passes, each as what it does to one tile.

The forward pass is an online softmax. Given its logsumexp, the other two only add each tile's share to their
sums, so JAX can differentiate them again while keeping no scores.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from splash_attn.backends import padding
from splash_attn.backends.tile import softmax
from splash_attn.backends.xla.products import Products
from splash_attn.backends.xla.tile_walk import Tile, by_query, fold_tiles, like_inputs
from splash_attn.core.backend import Cotangents, Gradients, Inputs, Outputs, Problem, Settings
from splash_attn.support.dtypes import widened
from splash_attn.support.varying import vary_together


def unsupported(problem: Problem, chip: str) -> None:
    return None


def forward(inputs: Inputs, settings: Settings) -> Outputs:
    inputs, products = padding.blank_inputs(vary_together(inputs)), Products.of(inputs, settings)

    def visit(tile: Tile, sums: Any) -> Any:
        (q, k, v, terms), (out, total, row_max) = tile.arrays, sums
        logits = tile.logits(products.for_pairs(q, k), terms)
        new_max = jnp.maximum(row_max, logits.max(-1))
        shift = softmax.finite(new_max)
        weights, decay = _exp_up_to_1(logits - shift[..., None]), _exp_up_to_1(row_max - shift)
        out = out * decay[..., None] + products.for_queries(tile.dropped(weights), v)
        return out, total * decay + weights.sum(-1), new_max

    out, total = _zero_sums(inputs)
    out, total, row_max = fold_tiles(visit, by_query((out, total, total - jnp.inf)), inputs, settings)
    out = out * _gain(inputs) / jnp.where(total == 0, 1, total)[..., None]
    found = Outputs(out, *softmax.logsumexp_and_remainder(row_max, total), row_max)
    found = softmax.with_sinks(found, inputs.scoring)
    return padding.blank_outputs(inputs, found.rounded(inputs.q.dtype, keep_remainder=settings.is_training))


def backward(inputs: Inputs, outputs: Outputs, cotangents: Cotangents, settings: Settings) -> Gradients:
    inputs, outputs, cotangents = vary_together((inputs, outputs, cotangents))
    products, gain, primals = Products.of(inputs, settings), _gain(inputs), inputs.differentiated
    # Or XLA would notice that the forward pass made the same scores, and keep them in between.
    q, cotangents = jax.lax.optimization_barrier((inputs.q, cotangents))
    inputs = inputs._replace(q=q)
    d_out, d_logsumexp = padding.blank_rows(inputs, cotangents)
    delta = (widened(d_out) * outputs.unrounded_out).sum(-1) - (0 if d_logsumexp is None else d_logsumexp)

    def visit(tile: Tile, sums: Gradients, statistics: Any, d_out: jax.Array, delta: jax.Array) -> Gradients:
        q, k, v, terms = tile.arrays
        logits, pull_back = jax.vjp(tile.logits, products.for_pairs(q, k), widened(terms))
        weights = _weights(logits, *statistics)
        centred = products.for_pairs_less(d_out, v, delta / gain) * gain
        d_products, d_terms = pull_back(weights * tile.dropped(centred, -delta[..., None]))
        weights, d_products = products.rounded((tile.dropped(weights), d_products))
        dq, dk = products.for_queries(d_products, k), products.for_keys(d_products, q)
        dv = products.for_keys(weights, d_out) * gain
        return jax.tree.map(jnp.add, sums, Gradients(dq, dk, dv, d_terms))

    zeros = like_inputs(inputs, jax.tree.map(jnp.zeros_like, widened(primals)))
    inputs, d_out = _as_read((padding.blank_inputs(inputs), d_out), settings)
    sums = fold_tiles(visit, zeros, inputs, settings, *by_query((_statistics(outputs), d_out, delta)))
    return jax.tree.map(lambda total, primal: total.astype(primal.dtype), sums, primals)


def tangent(inputs: Inputs, outputs: Outputs, tangents: Gradients, settings: Settings) -> Cotangents:
    """The transpose of `backward`."""
    inputs, outputs, tangents = vary_together((inputs, outputs, tangents))
    products = Products.of(inputs, settings)

    def visit(tile: Tile, sums: Any, statistics: Any, moved: Gradients) -> Any:
        q, k, v, terms = tile.arrays
        d_products = products.for_pairs(moved.q, k) + products.for_pairs(q, moved.k)
        at, along = (products.for_pairs(q, k), widened(terms)), (d_products, widened(moved.terms))
        logits, d_logits = jax.jvp(tile.logits, at, along)
        weights = _weights(logits, *statistics)
        d_weights = weights * d_logits
        kept, rounded = products.rounded((tile.dropped(weights), d_weights))
        d_sum = products.for_queries(tile.dropped(rounded), v) + products.for_queries(kept, moved.v)
        return jax.tree.map(jnp.add, sums, (d_sum, d_weights.sum(-1), widened(rounded).sum(-1)))

    moved = padding.blank_inputs(inputs.with_differentiated(tangents)).differentiated
    inputs, moved = _as_read((padding.blank_inputs(inputs), moved), settings)
    out, total = _zero_sums(inputs)
    operands = by_query(_statistics(outputs)), like_inputs(inputs, moved)
    d_sum, d_total, as_rounded = fold_tiles(visit, by_query((out, total, total)), inputs, settings, *operands)
    # On a row that attends to few keys these all but cancel, so both come from the same rounded weights.
    d_out = d_sum * _gain(inputs) - outputs.unrounded_out * as_rounded[..., None]
    return Cotangents(d_out.astype(outputs.out.dtype), d_total)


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


def _gain(inputs: Inputs) -> float:
    return 1.0 if inputs.scoring.dropout is None else inputs.scoring.dropout.gain


def _as_read[Tree](arrays: Tree, settings: Settings) -> Tree:
    """JAX sums an array's gradient over the tiles in that array's dtype, for which 16 bits are too few."""
    if not settings.is_differentiated:
        return arrays
    return jax.tree.map(lambda x: widened(x) if jnp.issubdtype(x.dtype, jnp.floating) else x, arrays)


def _zero_sums(inputs: Inputs) -> tuple[jax.Array, jax.Array]:
    """One like the output, and one like its logsumexp."""
    rows = widened(inputs.q)[..., 0]
    return jnp.zeros_like(rows[..., None], shape=(*rows.shape, inputs.v.shape[-1])), jnp.zeros_like(rows)
