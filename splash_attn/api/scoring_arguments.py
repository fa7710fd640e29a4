"""Turns the arguments that say what a logit is into one `Scoring`."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from splash_attn.api import arguments, shapes
from splash_attn.core.storage import Paged
from splash_attn.masks.base import is_mask
from splash_attn.masks.block_mask import BlockMask
from splash_attn.masks.pattern import KeyIntervals
from splash_attn.pair_functions.tracing import Coordinates
from splash_attn.scoring.dropout import Dropout
from splash_attn.scoring.scales import Scales
from splash_attn.scoring.score_mod import score_function, with_factors
from splash_attn.scoring.scoring import Scoring
from splash_attn.support import checks
from splash_attn.support.dtypes import eight_bit_name, output_dtype, sum_dtype

_PRESETS = {
    "DEFAULT": "default",
    "BF16_BF16_F32": "default",
    "BF16_BF16_F32_X3": "high",
    "TF32_TF32_F32": "high",
}
"""The cheapest precision that is as exact as each of these algorithms. Any other gets the highest."""


class BroadcastKey(NamedTuple):
    """A `dropout_rng` whose one draw serves every batch row and head, as Flax's `broadcast_dropout` asks."""

    rng: Any


def scoring_of(
    q: jax.Array,
    k: Any,
    v: Any,
    where: Coordinates,
    *,
    scales: Scales | None,
    scale: Any,
    logits_soft_cap: Any,
    bias: Any = None,
    score_mod: Any = None,
    sinks: Any = None,
    dropout_rate: Any = 0.0,
    dropout_rng: Any = None,
    precision: Any = None,
    return_max_logits: Any = False,
    invariant: Any = False,
) -> tuple[jax.Array, Scoring]:
    """Also returns the queries, through which a traced scale gets its gradient."""
    is_invariant = checks.flag("invariant", invariant)
    is_fp8 = isinstance(precision, str) and precision == "fp8"
    rounded_from = _dtype_to_round(q, k, v, is_invariant) if is_fp8 else None
    scoring = Scoring(
        soft_cap=arguments.soft_cap("logits_soft_cap", logits_soft_cap),
        function=score_function(_bias(bias, where), score_mod, where, sum_dtype(q.dtype)),
        sinks=arguments.sinks(sinks, where.heads, q.dtype),
        dropout=dropout(dropout_rate, dropout_rng, where),
        scales=scales,
        precision=_precision(None if is_fp8 else precision),
        returns_max_logit=checks.flag("return_max_logits", return_max_logits),
        is_invariant=is_invariant,
        rounded_from=rounded_from,
    )
    return _with_scale(q, scoring, scale)


def dropout(rate: Any, rng: Any, where: Coordinates) -> Dropout | None:
    rate = checks.finite_number("dropout_rate", rate)
    if not 0 <= rate < 1:
        raise ValueError(f"dropout_rate must be at least 0 and less than 1, but it is {rate}.")
    if not rate:
        return None
    if isinstance(rng, BroadcastKey):
        rng, where = rng.rng, where._replace(batch=1, heads=1)
    if rng is None:
        raise ValueError(f"dropout_rate={rate} needs a dropout_rng. Pass a key, or a rate of 0 to evaluate.")
    try:
        is_one_key = jax.random.key_data(rng).ndim == 1
    except (TypeError, ValueError):
        is_one_key = False
    if not is_one_key:
        given = arguments.describe(rng) if hasattr(rng, "shape") else repr(rng)
        raise TypeError(f"dropout_rng must be one key, as jax.random.key(seed) gives, but it is {given}.")
    return Dropout.of(rate, rng, *where.indices())


def _with_scale(q: jax.Array, scoring: Scoring, scale: Any) -> tuple[jax.Array, Scoring]:
    """A number is compiled into the kernels. Where an array goes depends on the queries' width.

    It multiplies the scale of 8-bit queries, and float32 queries themselves. 16-bit queries would be rounded
    again, so it multiplies their scores instead, unless they are about to be rounded to fp8 anyway.
    """
    if scale is None:
        scale = q.shape[-1] ** -0.5
    if not isinstance(scale, jax.core.Tracer):
        number = checks.finite_number("scale", scale)
        if not checks.is_dynamic(scale):
            return q, dataclasses.replace(scoring, scale=number)
    if scale.size != 1:
        raise ValueError(
            f"scale must be one number, but its shape is {scale.shape}. Multiply query by it instead."
        )
    wide = sum_dtype(q.dtype)
    scale = scale.reshape(()).astype(wide)
    if eight_bit_name(q.dtype):
        own, *others = scoring.scales or Scales()
        own = scale.reshape(1, 1, 1) if own is None else own * scale
        return q, dataclasses.replace(scoring, scales=Scales(own, *others))
    if q.dtype == wide or scoring.rounded_from:
        return (q * scale).astype(q.dtype), scoring
    # The queries are multiplied by exactly 1, which spares the kernels the sum for the scale's gradient.
    factor = jax.lax.stop_gradient(jnp.where(scale == 0, 1, scale))
    q = (q.astype(wide) * (scale / factor)).astype(q.dtype)
    return q, with_factors(scoring, [factor.reshape(1, 1, 1, 1)])


def _dtype_to_round(q: jax.Array, k: Any, v: Any, is_invariant: bool) -> str | None:
    """For `precision="fp8"`. None if q and k are 8-bit already."""
    dtype, rounds_keys = output_dtype(q, k, v), not eight_bit_name(k.dtype)
    if dtype.itemsize > 2:
        raise TypeError(
            f'precision="fp8" takes bfloat16 or float16 inputs, but these are {dtype}. Cast them.'
        )
    if rounds_keys and isinstance(k, Paged):
        raise ValueError(
            f'precision="fp8" would copy a cache of {dtype} in every step. Store the pages in float8_e4m3fn.'
        )
    if rounds_keys and is_invariant:
        raise ValueError(
            'invariant=True cannot hold with precision="fp8", where the rounding of a key depends on the '
            "others. Pass key in 8 bits, with scales of your own."
        )
    return dtype.name if rounds_keys or not eight_bit_name(q.dtype) else None


def _bias(bias: Any, where: Coordinates) -> jax.Array | None:
    if bias is None:
        return None
    if is_mask(bias) or arguments.is_segment_ids(bias) or isinstance(bias, KeyIntervals | BlockMask):
        raise TypeError(f"bias, the fourth argument, is a {type(bias).__name__}. Pass it as mask=.")
    if callable(bias):
        raise TypeError("bias is a function. Pass it as score_mod=.")
    array = arguments.as_array("bias", bias)
    if array.dtype == bool or jnp.iscomplexobj(array):
        raise TypeError(f"bias must hold real numbers, but it is {array.dtype}. Pass booleans as `mask`.")
    shapes.check_broadcasts("bias", array.shape, where[:4])
    return shapes.with_axes(jnp.asarray(array), 4)


def _precision(value: Any) -> jax.lax.Precision:
    """Of a pair, one for each operand, the higher."""
    if value is None:
        return jax.lax.Precision.HIGHEST
    if isinstance(value, jax.lax.DotAlgorithmPreset | jax.lax.DotAlgorithm) or (
        isinstance(value, str) and value in jax.lax.DotAlgorithmPreset.__members__
    ):
        return jax.lax.Precision(_PRESETS.get(getattr(value, "name", str(value)), "highest"))
    try:
        sides = value if isinstance(value, tuple | list) and len(value) == 2 else [value]
        return max(map(jax.lax.Precision, sides), key=lambda precision: precision.value)
    except (TypeError, ValueError):
        raise ValueError(
            f'precision must be None, "default", "high", "highest", "fp8" or a lax.Precision, not {value!r}.'
        ) from None
