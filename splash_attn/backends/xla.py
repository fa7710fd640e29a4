"""Blockwise attention in plain JAX: any platform, any order of derivative, memory linear in length.

The forward pass is an online softmax. Given its logsumexp, the derivative is that of `_weighted_sums`,
in which no tile depends on another, so JAX can differentiate it while keeping no scores.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from splash_attn.core.backend import Cotangents, Gradients, Inputs, Outputs
from splash_attn.masks import schedule, tiles
from splash_attn.masks.pattern import KeyIntervals, Pattern, TileKind, array_module
from splash_attn.support.promotion import default_promotion
from splash_attn.support.varying import vary_together

# The operands are widened to float32. These keep every bit that they had.
_PRECISION = {"bfloat16": jax.lax.Precision.DEFAULT, "float16": jax.lax.Precision.HIGH}


class _Scoring(NamedTuple):
    scale: float
    soft_cap: float | None
    precision: jax.lax.Precision


class _Operands(NamedTuple):
    q: jax.Array
    k: jax.Array
    v: jax.Array
    bias: jax.Array | None


type _Step = Callable[[Any, jax.Array, Callable[[jax.Array], jax.Array]], Any]
"""Takes a state, a tile's logits and a function that multiplies by its values; gives the next state."""


@functools.partial(jax.jit, static_argnames=("scale", "soft_cap", "residual_name"))
@default_promotion()
def attention(
    inputs: Inputs,
    scale: float,
    soft_cap: float | None = None,
    bias: jax.Array | None = None,
    residual_name: str | None = None,
) -> Outputs:
    """`bias` is `[batch or 1, heads or 1, q_len or 1, kv_len or 1]`, and is added after the cap.

    `residual_name` is what a `jax.checkpoint` policy calls the results that the derivative reads.
    """
    operands = _widen(inputs, bias)
    sinks = jnp.full((1, 1), -jnp.inf) if inputs.sinks is None else inputs.sinks
    arrays = vary_together((operands, sinks.astype(operands.q.dtype), inputs.pattern))
    out, logsumexp = _attend(_scoring(inputs, scale, soft_cap), residual_name, *arrays)
    return Outputs(out.astype(inputs.q.dtype), logsumexp)


@functools.partial(jax.jit, static_argnames=("scale", "soft_cap"))
@default_promotion()
def backward(
    inputs: Inputs, outputs: Outputs, cotangents: Cotangents, scale: float, soft_cap: float | None = None
) -> Gradients:
    """As `Backend.backward`: `outputs` may come from more keys than `inputs` holds."""
    inputs, outputs, cotangents = vary_together((inputs, outputs, cotangents))
    operands = _widen(inputs, None)
    d_out = cotangents.out.astype(operands.q.dtype)
    d_total = -(d_out * outputs.out).sum(-1)
    if cotangents.logsumexp is not None:
        d_total += cotangents.logsumexp
    sums = functools.partial(
        _weighted_sums, _scoring(inputs, scale, soft_cap), inputs.pattern, outputs.logsumexp
    )
    (gradients,) = jax.vjp(sums, operands)[1]((d_out, d_total))
    return Gradients(*(gradient.astype(inputs.q.dtype) for gradient in gradients[:3]))


def _scoring(inputs: Inputs, scale: float, soft_cap: float | None) -> _Scoring:
    return _Scoring(scale, soft_cap, _PRECISION.get(inputs.q.dtype.name, jax.lax.Precision.HIGHEST))


def _widen(inputs: Inputs, bias: jax.Array | None) -> _Operands:
    """Gradients are summed in their operand's dtype, so this is what makes those sums float32."""
    dtype = jnp.promote_types(inputs.q.dtype, jnp.float32)
    return jax.tree.map(lambda x: x.astype(dtype), _Operands(inputs.q, inputs.k, inputs.v, bias))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
@default_promotion()
def _attend(
    scoring: _Scoring, residual_name: str | None, operands: _Operands, sinks: jax.Array, pattern: Pattern
) -> Outputs:
    def step(state: Any, logits: jax.Array, times_values: Callable[[jax.Array], jax.Array]) -> Any:
        out, total, peak = state
        new_peak = jnp.maximum(peak, logits.max(-1, keepdims=True))
        weights, decay = (jnp.exp(x - _finite(new_peak)) for x in (logits, peak))
        return out * decay + times_values(weights), total * decay + weights.sum(-1, keepdims=True), new_peak

    out, total = _zero_sums(operands)
    out, total, peak = _fold(
        step, (out, total + 1, total + sinks[..., None, None]), scoring, operands, pattern
    )
    total = jnp.where(peak == -jnp.inf, 1, total)
    return Outputs(out / total, (peak + jnp.log(total))[..., 0])


@_attend.defjvp
@default_promotion()
def _attend_jvp(
    scoring: _Scoring, residual_name: str | None, primals: Any, tangents: Any
) -> tuple[Outputs, Outputs]:
    (operands, sinks, pattern), (d_operands, d_sinks, _) = primals, tangents
    outputs = _attend(scoring, residual_name, *primals)
    if residual_name is not None:
        outputs = checkpoint_name(outputs, residual_name)
    out, logsumexp = outputs
    sums = functools.partial(_weighted_sums, scoring, pattern, logsumexp)
    _, (d_sum, d_total) = jax.jvp(sums, (operands,), (d_operands,))
    d_total += jnp.exp(sinks[..., None] - _finite(logsumexp)) * d_sinks[..., None]
    return outputs, Outputs(d_sum - out * d_total[..., None], d_total)


def _weighted_sums(
    scoring: _Scoring, pattern: Pattern, logsumexp: jax.Array, operands: _Operands
) -> tuple[jax.Array, jax.Array]:
    """Each row's sums of `p * v` and of `p`, where `p = exp(logit - logsumexp)`."""

    def step(state: Any, logits: jax.Array, times_values: Callable[[jax.Array], jax.Array]) -> Any:
        weights = jnp.exp(logits)
        return state[0] + times_values(weights), state[1] + weights.sum(-1, keepdims=True)

    out, total = _fold(step, _zero_sums(operands), scoring, operands, pattern, _finite(logsumexp)[..., None])
    return out, total[..., 0]


def _finite(peak: jax.Array) -> jax.Array:
    """What to subtract from a row's logits: a row that sees no key has a peak of -inf."""
    return jnp.where(peak == -jnp.inf, 0, peak)


def _zero_sums(operands: _Operands) -> tuple[jax.Array, jax.Array]:
    rows = operands.q.shape[:3]
    out, total = (jnp.zeros_like(operands.q, shape=(*rows, width)) for width in (operands.v.shape[-1], 1))
    return out, total


class _Queries(NamedTuple):
    """What a row of tiles needs, as `[batch or 1, heads or 1, queries, width]`."""

    q: jax.Array
    intervals: KeyIntervals
    segments: jax.Array | None
    shift: jax.Array | None


class _Keys(NamedTuple):
    """What a column of tiles needs, as `[batch or 1, heads or 1, keys, width]`."""

    k: jax.Array
    v: jax.Array
    segments: jax.Array | None


def _fold(
    step: _Step,
    state: Any,
    scoring: _Scoring,
    operands: _Operands,
    pattern: Pattern,
    shift: jax.Array | None = None,
) -> Any:
    """Runs `step` along each row of tiles, over the live ones. `shift` is subtracted from the logits."""
    block_q, block_kv = _block(pattern.q_len), _block(pattern.kv_len)
    ids = (None, None) if pattern.segments is None else [x[..., None] for x in pattern.segments]
    queries = _split(_Queries(operands.q, _key_intervals(pattern), ids[0], shift), block_q)
    keys = _split(_Keys(operands.k, operands.v, ids[1]), block_kv)
    stored = schedule.stored_tiles(pattern, block_q, block_kv)
    index = None if stored is None else jnp.moveaxis(stored.index, (2, 3), (0, 1))
    bias = None if operands.bias is None else _split_bias(operands.bias, pattern.q_len, block_q, block_kv)

    def visit_row(row: Any) -> Any:
        state, queries, index, bias, (columns, is_live) = row

        def visit_tile(state: Any, keys: _Keys, index: Any, bias: Any, column: jax.Array) -> Any:
            allowed = _allowed(queries, keys, column * block_kv + jnp.arange(block_kv, dtype=jnp.int32))
            if stored is not None:
                allowed &= jnp.asarray(stored.tiles)[index]
            logits = jnp.where(allowed, _logits(scoring, queries, keys, bias), -jnp.inf)
            return step(state, logits, lambda weights: _grouped_dot(scoring, weights, keys.v, axis=2))

        def visit_if_live(state: Any, tile: Any) -> tuple[Any, None]:
            return jax.lax.cond(tile[0], visit_tile, lambda state, *_: state, state, *tile[1:]), None

        # One gather for the row: a slice for each tile would have a gradient as long as all the keys.
        visited = jax.tree.map(lambda x: x.take(columns, axis=0, mode="clip"), (keys, index, bias))
        return jax.lax.scan(_recomputed(visit_if_live), state, (is_live, *visited, columns))[0]

    rows = (_split(state, block_q), queries, index, bias, _visits(pattern, block_q, block_kv))
    return jax.tree.map(lambda x: _join(x, pattern.q_len), jax.lax.map(_recomputed(visit_row), rows))


def _recomputed[Function: Callable[..., Any]](function: Function) -> Any:
    return jax.checkpoint(function, prevent_cse=False)


def _allowed(queries: _Queries, keys: _Keys, positions: jax.Array) -> jax.Array:
    allowed = (positions >= queries.intervals.start) & (positions < queries.intervals.stop)
    if queries.segments is not None and keys.segments is not None:
        allowed &= queries.segments == keys.segments.mT
    return allowed


def _logits(scoring: _Scoring, queries: _Queries, keys: _Keys, bias: jax.Array | None) -> jax.Array:
    logits = _grouped_dot(scoring, queries.q, keys.k, axis=3) * scoring.scale
    if scoring.soft_cap is not None:
        logits = scoring.soft_cap * jnp.tanh(logits / scoring.soft_cap)
    if bias is not None:
        logits += bias
    return logits if queries.shift is None else logits - queries.shift


def _grouped_dot(scoring: _Scoring, per_query: jax.Array, per_key: jax.Array, axis: int) -> jax.Array:
    """Contracts `per_query`'s last axis with `axis` of the kv head that each query head shares."""
    stacked = per_query.reshape(*per_key.shape[:2], -1, per_query.shape[-1])
    product = jax.lax.dot_general(
        stacked, per_key, (((3,), (axis,)), ((0, 1), (0, 1))), precision=scoring.precision
    )
    return product.reshape(*per_query.shape[:3], -1)


def _key_intervals(pattern: Pattern) -> KeyIntervals:
    intervals = pattern.band.key_intervals(jnp.arange(pattern.q_len, dtype=jnp.int32), pattern.kv_len)
    if (given := pattern.key_intervals()) is not None:
        intervals = intervals.intersect(given)
    return KeyIntervals(*(jnp.array(bound[..., None], ndmin=4) for bound in intervals))


def _visits(pattern: Pattern, block_q: int, block_kv: int) -> tuple[Any, Any]:
    """`[rows, steps]`: the columns that the fixed part leaves live, and whether the whole pattern does."""

    def live_anywhere(pattern: Pattern) -> Any:
        return (tiles.tile_kinds(pattern, block_q, block_kv) != TileKind.EMPTY.value).any(axis=(0, 1))

    may_be_live = live_anywhere(pattern.host_part)
    steps = max(may_be_live.sum(-1).max(), 1)
    columns = np.argsort(~may_be_live, axis=-1, stable=True)[:, :steps].astype(np.int32)
    live = _any_under_vmap(live_anywhere(pattern)) if jax.tree.leaves(pattern) else may_be_live
    return columns, array_module(live).take_along_axis(live, columns, axis=-1)


@jax.custom_batching.custom_vmap
def _any_under_vmap(flags: jax.Array) -> jax.Array:
    """`vmap` turns a branch on a mapped flag into a select, which skips nothing and has no transpose."""
    return flags


@_any_under_vmap.def_vmap
def _any_over_mapped_axis(size: int, is_mapped: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return _any_under_vmap(flags.any(0) if is_mapped[0] else flags), False


def _block(length: int) -> int:
    """Small enough to skip most of a mask's empty area, and large enough to amortise a loop step."""
    return min(length, 128 * int(np.clip(length // 1024, 1, 4)))


def _split(arrays: Any, block: int) -> Any:
    """`[batch, heads, length, ...]` to `[tiles, batch, heads, block, ...]`, padded with zeros."""

    def split(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, -x.shape[2] % block if axis == 2 else 0) for axis in range(x.ndim)])
        return jnp.moveaxis(x.reshape(*x.shape[:2], -1, block, *x.shape[3:]), 2, 0)

    return jax.tree.map(split, arrays)


def _join(x: jax.Array, length: int) -> jax.Array:
    return jnp.moveaxis(x, 0, 2).reshape(*x.shape[1:3], -1, x.shape[-1])[:, :, :length]


def _split_bias(bias: jax.Array, q_len: int, block_q: int, block_kv: int) -> jax.Array:
    """`[rows, columns or 1, batch or 1, heads or 1, block_q or 1, block_kv or 1]`."""
    by_column = _split(bias.mT, 1 if bias.shape[3] == 1 else block_kv)
    by_row = jax.vmap(lambda x: _split(x.mT, 1 if bias.shape[2] == 1 else block_q), out_axes=1)(by_column)
    return jnp.broadcast_to(by_row, (tiles.tile_count(q_len, block_q), *by_row.shape[1:]))
