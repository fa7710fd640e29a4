"""The two paged kernels of `jax.experimental.pallas.ops.tpu`, with their arguments and cache layouts.

Both read the cache where it lies, on any back end. As in JAX, the queries are not scaled by default. They are
rounded to the cache's dtype, or to 16 bits beside an 8-bit cache. The arguments that size JAX's own kernels
have no effect. Ours add `invariant`, `implementation` and `interpret`, as in
`splash_attn.dot_product_attention`.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.api import arguments, cache_arguments, operands
from splash_attn.api.cache_arguments import RowNames, Rows
from splash_attn.api.paged import attend_to_pages
from splash_attn.api.quantized import Quantized
from splash_attn.compat.jax_splash.calls import DEFAULT_MASK_VALUE, check_mask_value
from splash_attn.core.backend import Paged
from splash_attn.core.options import Options
from splash_attn.support import checks
from splash_attn.support.axes import array_module
from splash_attn.support.dtypes import eight_bit_name, output_dtype, widened
from splash_attn.support.modes import entry_point

__all__ = ["paged_attention", "ragged_paged_attention"]

_MAX_INT8 = 127.5
"""A `QuantizedTensor` stands for `weight * scales` over this."""


@entry_point
def paged_attention(
    q: jax.Array,
    k_pages: jax.Array,
    v_pages: jax.Array,
    lengths: jax.Array,
    page_indices: jax.Array,
    *,
    mask_value: float = DEFAULT_MASK_VALUE,
    attn_logits_soft_cap: float | None = None,
    pages_per_compute_block: int,
    megacore_mode: str | None = None,
    inline_seq_dim: bool = True,
    invariant: bool = False,
    implementation: str | None = None,
    interpret: Any = False,
) -> jax.Array:
    """One query for each row, which sees all of that row's keys.

    Args:
      q: `[batch, q_heads, dim]`, which is the result's shape too.
      k_pages: `[kv_heads, pages, page_size, dim]`, or JAX's `QuantizedTensor` of that shape.
      v_pages: The same.
      lengths: int `[batch]`.
      page_indices: int `[batch, pages_per_row]`.
    """
    check_mask_value(mask_value)
    rows = Rows.of(page_indices, lengths, None, RowNames(table="page_indices"))
    (k_pages, k_scale), (v_pages, v_scale) = map(_quantized, (k_pages, v_pages))
    q, (k_pool, v_pool) = _operands(q, "[kv_heads, pages, page_size, dim]", k_pages=k_pages, v_pages=v_pages)
    k, v = (rows.paged(pool, heads_first=True) for pool in (k_pool, v_pool))
    if len(q) != k.shape[0]:
        raise ValueError(f"q has {len(q)} rows, but page_indices has {k.shape[0]}.")
    soft_cap = arguments.soft_cap("attn_logits_soft_cap", attn_logits_soft_cap)
    options = arguments.options(None, implementation, interpret)
    out = _attend(
        q[:, None], k, v, rows, options, v_scale, scale=k_scale, logits_soft_cap=soft_cap, invariant=invariant
    )
    return out.squeeze(2)


@entry_point
def ragged_paged_attention(
    q: jax.Array,
    kv_pages: jax.Array,
    kv_lens: jax.Array,
    page_indices: jax.Array,
    cu_q_lens: jax.Array,
    num_seqs: jax.Array,
    *,
    sm_scale: float = 1.0,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    mask_value: float | None = DEFAULT_MASK_VALUE,
    k_scale: float | None = None,
    v_scale: float | None = None,
    num_kv_pages_per_block: int | None = None,
    num_queries_per_block: int | None = None,
    vmem_limit_bytes: int | None = None,
    invariant: bool = False,
    implementation: str | None = None,
    interpret: Any = False,
) -> jax.Array:
    """Causal attention for a ragged batch, in which each row's queries are its last tokens.

    Args:
      q: `[tokens, q_heads, dim]`, which is the result's shape too. Tokens of no row give 0.
      kv_pages: `[pages, page_size, 2 * kv_heads, dim]`. Each head's keys come just before its values.
      kv_lens: int `[batch]`.
      page_indices: int `[batch, pages_per_row]`.
      cu_q_lens: int `[batch + 1]`: where each row's queries start.
      num_seqs: int `[1]`. The entries of any later rows are ignored.
      sliding_window: How many keys a query sees, its own included.
      k_scale: Multiplies the keys, as `v_scale` does the values.
    """
    check_mask_value(DEFAULT_MASK_VALUE if mask_value is None else mask_value)
    names = RowNames("page_indices", "kv_lens", "cu_q_lens")
    rows = _first_rows(Rows.of(page_indices, kv_lens, cu_q_lens, names), num_seqs)
    q, (pool,) = _operands(q, "[pages, page_size, 2 * kv_heads, dim]", kv_pages=kv_pages)
    if pool.shape[2] % 2:
        raise ValueError(f"kv_pages must have keys and values for each head, but its shape is {pool.shape}.")
    k, v = (rows.paged(pool, interleaved=(first, 2)) for first in range(2))
    factors = {"sm_scale": sm_scale, "k_scale": k_scale, "v_scale": v_scale}
    of_scores, of_keys, of_values = (
        1.0 if x is None else checks.finite_number(name, x) for name, x in factors.items()
    )
    left = None if sliding_window is None else checks.integer("sliding_window", sliding_window, 1) - 1
    out = _attend(
        q,
        k,
        v,
        rows,
        arguments.options(None, implementation, interpret),
        of_values,
        window=(left, None),
        scale=of_scores * of_keys,
        logits_soft_cap=arguments.soft_cap("soft_cap", soft_cap),
        invariant=invariant,
    )
    return out.squeeze(0).swapaxes(0, 1)


def _attend(
    q: jax.Array, k: Paged, v: Paged, rows: Rows, options: Options, value_factor: float, **others: Any
) -> jax.Array:
    """The output, heads first and in q's dtype. `value_factor` multiplies the values."""
    rounded = q.astype(output_dtype(k, v, q) if q.dtype == jnp.float16 else output_dtype(k, v))
    query = Quantized(rounded, None)
    cache_arguments.check_query("q", query, k, rows)
    attend = functools.partial(attend_to_pages, query, k, v, rows, options, **others)
    if value_factor == 1:
        out = attend().out
    elif eight_bit_name(v.dtype):
        out = attend(value_scale=jnp.full((1, 1, 1, 1), value_factor, jnp.float32)).out
    else:  # The kernels take a scale only for 8-bit values.
        out = widened(attend().out) * value_factor
    return out.astype(q.dtype)


def _quantized(pages: Any) -> tuple[Any, float]:
    """The pages, and a factor still to apply. Folding that into their scales would copy those."""
    if hasattr(pages, "scales"):
        return Quantized(pages.weight, pages.scales), 1 / _MAX_INT8
    return pages, 1.0


def _operands(q: Any, layout: str, **pages: Any) -> tuple[jax.Array, list[Quantized]]:
    (q,), pools = operands.checked(q=q), operands.checked(**pages)
    if q.ndim != 3 or any(
        pool.ndim != 4 or pool.shape != pools[0].shape or 0 in pool.shape for pool in pools
    ):
        shapes = ", ".join(f"{name} {x.shape}" for name, x in zip(["q", *pages], [q, *pools], strict=True))
        raise ValueError(f"q must have 3 axes, and {' and '.join(pages)} must be {layout}, but got {shapes}.")
    return q.values, pools


def _first_rows(rows: Rows, num_seqs: Any) -> Rows:
    """The others are given no queries and no keys."""
    count = arguments.as_array("num_seqs", num_seqs)
    if count.shape != (1,) or not jnp.issubdtype(count.dtype, jnp.integer):
        raise ValueError(f"num_seqs must be int[1], not {arguments.describe(count)}.")
    if isinstance(count, np.ndarray) and not 0 <= count[0] <= len(rows.lengths):
        raise ValueError(f"num_seqs is {count[0]}, but page_indices has {len(rows.lengths)} rows.")
    xp = array_module(count, rows.lengths, rows.starts)
    numbers = np.arange(len(rows.lengths) + 1, dtype=np.int32)
    starts = xp.asarray(rows.starts)[xp.minimum(numbers, count)]
    return rows._replace(lengths=xp.where(numbers[:-1] < count, rows.lengths, 0), starts=starts)
