"""Attention over a paged cache, for generation."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from splash_attn.api import arguments, cache_arguments, mask_arguments, shapes
from splash_attn.api.cache_arguments import RowNames, Rows
from splash_attn.api.quantized import Quantized, scales_of
from splash_attn.api.ragged import Chunks
from splash_attn.api.results import results, without_pairs
from splash_attn.api.scoring_arguments import scoring_of
from splash_attn.api.types import AxisName, MaskMod, Operand, ScoreMod, Window
from splash_attn.core.backend import Inputs, Outputs, Paged
from splash_attn.core.block_sizes import BlockSizes
from splash_attn.core.options import Options
from splash_attn.masks.mask_mod import with_mask_mod
from splash_attn.masks.pattern import Lengths, Pattern
from splash_attn.pair_functions.tracing import Coordinates
from splash_attn.scoring.scales import times
from splash_attn.sharding import batch_and_heads
from splash_attn.support import checks
from splash_attn.support.modes import entry_point


@entry_point
def paged_attention(
    query: Operand,
    key_pages: Operand,
    value_pages: Operand | None,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    query_starts: ArrayLike | None = None,
    head_dim_v: int | None = None,
    is_causal: bool = True,
    scale: ArrayLike | None = None,
    local_window_size: Window | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    return_residual: bool = False,
    invariant: bool = False,
    precision: jax.lax.PrecisionLike = None,
    head_axis_name: AxisName | None = None,
    block_sizes: BlockSizes | None = None,
    implementation: str | None = None,
    interpret: Any = False,
) -> Any:
    """`dot_product_attention` over keys and values that lie in the pages of a cache, which it only reads.

    A row's queries are its last tokens: with `n` of them, query `i` stands at `lengths[b] - n + i`. The masks
    and both functions see that position, and their `batch` is the row. Slots and table entries that no query
    reads may hold anything, NaN included. A row of length 0 gives 0. There is no gradient.

    One step in which row 0 decodes its 40th token, and row 1 takes in a prompt of 5:

    >>> key_pages = value_pages = jax.numpy.ones((8, 16, 2, 64))
    >>> page_table = [[4, 0, 7], [2, -1, -1]]
    >>> query = jax.numpy.ones((6, 8, 64))
    >>> paged_attention(query, key_pages, value_pages, page_table, [40, 5], query_starts=[0, 1, 6]).shape
    (6, 8, 64)

    Args:
      query: `[batch, q_len, q_heads, dim]` or, with `query_starts`, `[tokens, q_heads, dim]`.
      key_pages: `[pages, page_size, kv_heads, dim]`. The page size is a power of two, from 16. Query and
        pages may each be an 8-bit array or a `Quantized`.
      value_pages: `[pages, page_size, kv_heads, dim_v]`, or None if the values are the keys' first
        `head_dim_v` columns, as in multi-head latent attention (MLA).
      page_table: int `[batch, pages_per_row]`. Key `j` of row `b` is in slot `j % page_size` of page
        `page_table[b, j // page_size]`. Rows may share pages.
      lengths: int `[batch]`: the keys of each row, the new tokens' own included.
      query_starts: int `[batch + 1]`: row `b`'s queries are `query[query_starts[b]:query_starts[b + 1]]`.
        Tokens past the last of these give 0.
      head_dim_v: For `value_pages=None`. None takes every column.
      is_causal: A query sees keys up to its own position.

    The other arguments are those of `dot_product_attention`.

    Returns:
      The query's leading axes and then `[q_heads, dim_v]`, or a tuple of that and the logsumexp.
    """
    rows = Rows.of(page_table, lengths, query_starts, RowNames())
    q, k, v = cache_arguments.query_and_pages(query, key_pages, value_pages, head_dim_v, rows)
    cache_arguments.check_query("query", q, k, rows)
    outputs = attend_to_pages(
        q,
        k,
        v,
        rows,
        arguments.options(block_sizes, implementation, interpret),
        is_causal=checks.flag("is_causal", is_causal),
        window=local_window_size,
        score_mod=score_mod,
        mask_mod=mask_mod,
        head_axis_name=head_axis_name,
        scale=scale,
        logits_soft_cap=logits_soft_cap,
        sinks=sinks,
        precision=precision,
        invariant=invariant,
    )
    return results(outputs, 4 - q.ndim, return_residual)


def attend_to_pages(
    query: Quantized,
    k: Paged,
    v: Paged,
    rows: Rows,
    options: Options,
    *,
    is_causal: bool = True,
    window: Any = None,
    score_mod: Any = None,
    mask_mod: Any = None,
    head_axis_name: Any = None,
    value_scale: jax.Array | None = None,
    **scoring_arguments: Any,
) -> Outputs:
    """For arguments whose shapes have been checked. A ragged batch's outputs come as one batch row.

    `value_scale`, float32 `[1, 1, 1, 1]`, multiplies 8-bit values beside any scale that their pages have.
    """
    q, q_scale = jax.tree.map(lambda x: shapes.with_axes(x, 4).swapaxes(1, 2), (query.values, query.scale))
    sides = mask_arguments.window_sides(window, k.shape[0])
    rows.check_values(k, q.shape[2], sides[0])
    if 0 in (*q.shape, *k.shape, k.page_count):
        return without_pairs(q, k, v, scoring_arguments.get("sinks"), None, False)

    ends, chunks = arguments.counts(rows.lengths), None
    offsets, lengths = ends - q.shape[2], Lengths(kv=ends[:, None])
    if rows.starts is not None:
        chunks = Chunks.of(arguments.counts(rows.starts), q.shape[2], q.shape[1] // k.shape[1])
        q, (offsets, lengths) = chunks.cut(query.values), _places(chunks, ends, is_causal)
        if q_scale is not None and q_scale.shape[2] > 1:
            q_scale = chunks.cut(query.scale)
        k, v = (dataclasses.replace(x, table=k.table[chunks.rows]) for x in (k, v))
        sides = [jnp.asarray(x)[chunks.rows] if np.size(x) > 1 else x for x in sides]
        score_mod, mask_mod = map(chunks.by_batch_row, (score_mod, mask_mod))

    batch, heads, q_len, _ = q.shape
    where = Coordinates(batch, heads, q_len, k.shape[2], offsets[:, None, None])
    pattern = _band(where, lengths, is_causal, *sides)
    if sides[0] is not None and pattern.intervals is not None:
        k, v = (dataclasses.replace(x, start=jnp.asarray(pattern.intervals.start[..., 0])) for x in (k, v))
    if mask_mod is not None:
        pattern = with_mask_mod(pattern, mask_mod, where)
    (k, k_scale), (v, v_scale) = map(_without_scale_of_heads, (k, v))
    scales = scales_of(q_scale, k_scale, times(value_scale, v_scale))
    q, scoring = scoring_of(q, k, v, where, scales=scales, score_mod=score_mod, **scoring_arguments)
    outputs = batch_and_heads.attend(Inputs(q, k, v, pattern, scoring), options, None, head_axis_name)
    return outputs if chunks is None else chunks.joined(outputs)


def _without_scale_of_heads(pages: Paged) -> tuple[Paged, jax.Array | None]:
    """A scale that is the same for every page and slot comes apart, as `[1, kv_heads or 1, 1, 1]`."""
    if pages.scale is None or pages.scale.size != pages.scale.shape[pages.heads_axis]:
        return pages, None
    return dataclasses.replace(pages, scale=None), jnp.moveaxis(pages.scale, pages.heads_axis, 1)


def _places(chunks: Chunks, row_lengths: jax.Array, is_causal: bool) -> tuple[jax.Array, Lengths]:
    """Where each chunk's first query stands, and the keys that the chunk needs."""
    ends, counts = row_lengths[chunks.rows], jnp.clip(chunks.remaining, 0, chunks.size)
    offsets = ends - chunks.remaining
    keys = jnp.where(counts > 0, offsets + counts if is_causal else ends, 0)
    # In a packed tile, hiding the idle queries would save no work, and would make every tile partial.
    return offsets, Lengths(counts[:, None] if chunks.is_long else None, keys[:, None])


def _band(where: Coordinates, lengths: Lengths, is_causal: bool, left: Any, right: Any) -> Pattern:
    """A row's only query is its last token, so the row's length is all the causal mask that it needs."""
    pattern = Pattern(where.q_len, where.kv_len, lengths=lengths)
    needs_causal = is_causal and where.q_len > 1
    pattern = mask_arguments.with_window(pattern, where.query_offset, left, right, is_causal=needs_causal)
    if isinstance(left, int):
        later = 0 if is_causal else right if isinstance(right, int) else where.q_len
        pattern = dataclasses.replace(pattern, expected_keys=max(min(left + 1 + later, where.kv_len), 1))
    return pattern
