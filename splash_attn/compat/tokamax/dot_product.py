"""tokamax's `dot_product_attention`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from splash_attn.api import arguments, dot_product, operands, shapes
from splash_attn.api.quantized import Quantized, is_quantized
from splash_attn.api.types import Operand
from splash_attn.support.modes import entry_point

_IMPLEMENTATIONS: dict[str | None, str | None] = {
    **dict.fromkeys((None, "mosaic", "mosaic_gpu", "mosaic_tpu", "triton", "cudnn")),
    **dict.fromkeys(("xla", "xla_chunked"), "xla"),
}
"""Any of tokamax's kernels stands for those of the platform."""


@entry_point
def dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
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

    As in tokamax, the soft cap comes after the bias, and the result has the query's dtype unless that is
    8-bit.
    """
    lengths = {"query_seq_lengths": query_seq_lengths, "key_value_seq_lengths": key_value_seq_lengths}
    others = {"bias": bias, "mask": mask} | lengths
    given = {"query": query, "key": key, "value": value}
    given = {name: x if is_quantized(x) else arguments.as_array(name, x) for name, x in given.items()}
    arrays: dict[str, Any] = dict(zip(given, operands.promoted(*given.values()), strict=True))
    arrays |= {name: arguments.as_array(name, x) for name, x in others.items() if x is not None}
    batch, is_eight_bit = arrays["query"].shape[:-3], isinstance(arrays["query"], Quantized)
    if q_sharding is not None:
        place: Any = jax.reshard if q_sharding.mesh.explicit_axes else jax.lax.with_sharding_constraint
        arrays["query"] = jax.tree.map(
            lambda x: place(x, q_sharding) if x.shape == arrays["query"].shape else x, arrays["query"]
        )
    for name, array in arrays.items():
        if name in lengths and array.dtype in (np.int64, np.uint64):
            array = arguments.positions(array)  # `vmap` would drop the high bits of a NumPy array.
        count = len(batch) + (0 if name in lengths else 3)
        array = arrays[name] = jax.tree.map(functools.partial(shapes.with_axes, count=count), array)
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
    out = _over_batch_axes(options, len(batch), arrays)
    return out if is_eight_bit else out.astype(jnp.result_type(given["query"]))


def _over_batch_axes(options: dict[str, Any], count: int, arrays: dict[str, Any]) -> jax.Array:
    """Unlike a reshape to one batch axis, `vmap` does not repeat a bias along the axes that share it."""
    if count <= 1:
        return dot_product.dot_product_attention(**arrays, **options)
    query = jax.tree.leaves(arrays["query"])[0]
    dims = jax.tree.map(lambda array: 0 if array.shape[0] == query.shape[0] else None, arrays)
    rows = jax.typeof(query).sharding

    def placed(array: Any) -> Any:
        """On an explicit mesh, `vmap` needs the mapped axis split alike in every array."""
        spec = jax.P(rows.spec[0], *jax.typeof(array).sharding.spec[1:])
        return jax.reshard(array, rows.update(spec=spec)) if rows.mesh.explicit_axes else array

    arrays = jax.tree.map(lambda array, dim: array[0] if dim is None else placed(array), arrays, dims)
    return jax.vmap(functools.partial(_over_batch_axes, options, count - 1), (dims,))(arrays)


def _implementation(names: Any) -> str | None:
    """Of several the first serves, since a call that the kernels do not cover takes the XLA path."""
    first = names[0] if isinstance(names, list | tuple) and names else names
    if not isinstance(first, str | None) or first not in _IMPLEMENTATIONS:
        choices = ", ".join(map(repr, _IMPLEMENTATIONS))
        raise ValueError(f"implementation must be one of {choices}, or a list of them, but it is {names!r}.")
    return _IMPLEMENTATIONS[first]
