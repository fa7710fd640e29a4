"""Checks a full-size step against plain attention, at a cost that is linear in its length."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.backends import reference
from splash_attn.core.backend import Inputs
from splash_attn.masks.pattern import Pattern
from tuner.programs.builders import AttentionPrograms

_ROWS = 64
_TOLERANCES = {"bfloat16": 1e-2, "float16": 2e-3, "HIGHEST": 5e-5, "HIGH": 2e-4, "DEFAULT": 1.5e-2}
"""Of the root mean square, by dtype or, for float32, by precision: a few times what rounding gives."""
_LONG_ROW = 8192
"""Past this many keys, it grows with them: float32 sums get longer, and float16 weights underflow."""


def tolerance(programs: AttentionPrograms) -> float:
    inputs = programs.attention.inputs
    precision = "DEFAULT" if programs.is_peer else inputs.scoring.precision.name
    usual = _TOLERANCES[precision if inputs.dtype == jnp.float32 else inputs.dtype.name]
    return min(usual * max(1, programs.attention.problem.keys_per_query / _LONG_ROW), 0.02)


def mismatch(programs: AttentionPrograms, step: Callable[..., Any], args: Sequence[Any]) -> str | None:
    """Compares a sample of query rows, in the last head group of the last batch row.

    The cotangent is zero elsewhere, so those rows also make up the whole of dk and dv.
    """
    attention, (constants, arrays, *cotangent) = programs.attention, args
    rows = np.unique(np.linspace(0, attention.pattern.q_len - 1, _ROWS).astype(np.int32))
    heads = range(attention.problem.q_heads - attention.problem.group, attention.problem.q_heads)
    allowed = np.stack([attention.mask_rows(head, rows) for head in heads])[None]
    is_peer = programs.is_peer
    scoring = attention.inputs.scoring
    scale = 1.0 if is_peer else scoring.scale

    @jax.jit
    def prepared(arrays: dict[str, jax.Array], cotangent: list[jax.Array]) -> Any:
        # A peer's kernel takes q scaled, and leaves junk in a row that sees no key.
        q = arrays["q"] * scoring.scale if is_peer else arrays["q"]
        is_sampled = np.isin(
            np.arange(attention.pattern.q_len), rows[allowed.any(-1).all((0, 1)) | (not is_peer)]
        )
        kept = [jnp.where(programs.as_given(is_sampled[None, None, :, None]), x, 0) for x in cotangent]
        return arrays | {"q": q}, *kept

    def sampled(name: str, array: jax.Array) -> jax.Array:
        last = programs.as_given(array)[-1:].astype(jnp.float32)
        return last[:, -1:] if name in "kv" else last[:, heads.start :, rows]

    # XLA would spend longer tuning the reference's matmuls than the whole check takes.
    @functools.partial(jax.jit, compiler_options={"xla_gpu_autotune_level": 0})
    def errors(results: Any, arrays: dict[str, jax.Array], *cotangent: jax.Array) -> dict[str, jax.Array]:
        def plain(arrays: dict[str, jax.Array]) -> jax.Array:
            pattern = Pattern(len(rows), attention.pattern.kv_len, dense=jnp.asarray(allowed))
            own = dataclasses.replace(scoring, scale=scale, rounded_from=None)
            return reference.attention(Inputs(arrays["q"], arrays["k"], arrays["v"], pattern, own)).out

        out, pullback = jax.vjp(plain, {name: sampled(name, x) for name, x in arrays.items()})
        actual = sampled("out", results[0] if cotangent else results)
        pairs = {"the output": (jnp.where(allowed.any(-1, keepdims=True) | (not is_peer), actual, 0), out)}
        for name, wanted in (pullback(sampled("out", cotangent[0]))[0] if cotangent else {}).items():
            pairs[f"d{name}"] = sampled(name, results[1][name]), wanted
        return {name: _relative_error(*pair) for name, pair in pairs.items()}

    inputs = prepared(arrays, cotangent)
    for name, error in jax.device_get(errors(step(constants, *inputs), *inputs)).items():
        if not error <= tolerance(programs):
            return f"{name} differs from the reference by {100 * error:.2g}%"
    return None


def disagreement(
    step: Callable[..., Any], trusted: Callable[..., Any], args: Sequence[Any], allowed: float = 0.02
) -> str | None:
    """For a call that the sampled reference cannot describe: compares every result with another step's."""
    errors = jax.tree.map(_relative_error, step(*args), trusted(*args))
    worst = np.max(jax.device_get(jax.tree.leaves(errors)))
    return None if worst <= allowed else f"a result differs from the default sizes' by {100 * worst:.2g}%"


@jax.jit
def _relative_error(actual: jax.Array, wanted: jax.Array) -> jax.Array:
    """Absolute where `wanted` is all zero, as dq and dk are if each query sees one key."""
    actual, wanted = actual.astype(jnp.float32), wanted.astype(jnp.float32)
    return jnp.sqrt(jnp.mean((actual - wanted) ** 2) / jnp.where(wanted.any(), jnp.mean(wanted**2), 1))
