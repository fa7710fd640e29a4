"""tokamax's `dot_product_attention`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from splash_attn.api import arguments, dot_product, shapes
from splash_attn.support.modes import entry_point

_IMPLEMENTATIONS: dict[str | None, str | None] = {
    **dict.fromkeys((None, "mosaic", "mosaic_gpu", "mosaic_tpu", "triton", "cudnn")),
    **dict.fromkeys(("xla", "xla_chunked"), "xla"),
}
"""Any of tokamax's kernels stands for those of the platform."""


@entry_point
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    logits_soft_cap: float | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: str | Sequence[str] | None = None,
    q_sharding: jax.sharding.NamedSharding | None = None,
    invariant: bool = False,
) -> jax.Array:
    """As `splash_attn.dot_product_attention`, with any number of batch axes, which may broadcast.

    As in tokamax, the soft cap comes after the bias, and the result has the query's dtype.
    """
    named = {"query": query, "key": key, "value": value, "bias": bias, "mask": mask}
    lengths = {"query_seq_lengths": query_seq_lengths, "key_value_seq_lengths": key_value_seq_lengths}
    arrays: dict[str, Any] = {
        name: arguments.as_array(name, x) for name, x in (named | lengths).items() if x is not None
    }
    batch, dtype = arrays["query"].shape[:-3], jnp.result_type(arrays["query"])
    common = jnp.result_type(arrays["query"], arrays["key"], arrays["value"])
    arrays |= {name: jnp.asarray(arrays[name], common) for name in ("query", "key", "value")}
    if q_sharding is not None:
        place: Any = jax.reshard if q_sharding.mesh.explicit_axes else jax.lax.with_sharding_constraint
        arrays["query"] = place(arrays["query"], q_sharding)
    for name, array in arrays.items():
        if name in lengths and array.dtype in (np.int64, np.uint64):
            array = arguments.positions(array)  # `vmap` would drop the high bits of a NumPy array.
        array = arrays[name] = shapes.with_axes(array, len(batch) + (0 if name in lengths else 3))
        leading = array.shape if name in lengths else array.shape[:-3]
        if len(leading) > len(batch) or any(
            n not in (1, whole) for n, whole in zip(leading, batch, strict=True)
        ):
            raise ValueError(f"{name} has batch axes {leading}, which do not broadcast to query's {batch}.")

    cap: Any = arguments.soft_cap("logits_soft_cap", logits_soft_cap)
    caps_a_bias = cap is not None and bias is not None
    options: dict[str, Any] = {
        "scale": scale,
        "is_causal": is_causal,
        "local_window_size": local_window_size,
        "logits_soft_cap": None if caps_a_bias else cap,
        "score_mod": (lambda score, *_: cap * jnp.tanh(score / cap)) if caps_a_bias else None,
        "precision": precision,
        "invariant": invariant,
        "implementation": _implementation(implementation),
    }
    return _over_batch_axes(options, len(batch), arrays).astype(dtype)


def _over_batch_axes(options: dict[str, Any], count: int, arrays: dict[str, Any]) -> jax.Array:
    """Unlike a reshape to one batch axis, `vmap` does not repeat a bias along the axes that share it."""
    if count <= 1:
        return dot_product.dot_product_attention(**arrays, **options)
    dims = {name: 0 if name == "query" or array.shape[0] != 1 else None for name, array in arrays.items()}
    rows = jax.typeof(arrays["query"]).sharding

    def placed(array: Any) -> Any:
        """On an explicit mesh, `vmap` needs the mapped axis split alike in every array."""
        spec = jax.P(rows.spec[0], *jax.typeof(array).sharding.spec[1:])
        return jax.reshard(array, rows.update(spec=spec)) if rows.mesh.explicit_axes else array

    arrays = {name: array[0] if dims[name] is None else placed(array) for name, array in arrays.items()}
    return jax.vmap(functools.partial(_over_batch_axes, options, count - 1), (dims,))(arrays)


def _implementation(names: Any) -> str | None:
    """Of several the first serves, since a call that the kernels do not cover takes the XLA path."""
    first = names[0] if isinstance(names, list | tuple) and names else names
    if not isinstance(first, str | None) or first not in _IMPLEMENTATIONS:
        choices = ", ".join(map(repr, _IMPLEMENTATIONS))
        raise ValueError(f"implementation must be one of {choices}, or a list of them, but it is {names!r}.")
    return _IMPLEMENTATIONS[first]
