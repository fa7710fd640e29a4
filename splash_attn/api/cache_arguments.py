"""Checks the arguments that describe a paged cache, and their values too where those are not traced."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.api import arguments, operands
from splash_attn.api.quantized import Quantized
from splash_attn.core.storage import Paged
from splash_attn.support import checks
from splash_attn.support.axes import Array

_SMALLEST_PAGE = 16
_LAYOUT = "[pages, page_size, kv_heads, dim]"


class RowNames(NamedTuple):
    """What an entry point calls the arguments that have something for each batch row."""

    table: str = "page_table"
    lengths: str = "lengths"
    starts: str = "query_starts"


class Rows(NamedTuple):
    """Integers of any width, which stay on the host if that is where they were."""

    table: Array
    lengths: Array
    starts: Array | None
    names: RowNames

    @classmethod
    def of(cls, table: Any, lengths: Any, starts: Any, names: RowNames) -> Rows:
        table = _integers(names.table, table, "[batch, pages_per_row]", (None, None))
        batch, like = table.shape[0], f"as {names.table} has {table.shape[0]} rows"
        lengths = _integers(names.lengths, lengths, f"[{batch}], {like}", (batch,))
        if starts is not None:
            starts = _integers(names.starts, starts, f"[{batch + 1}], {like}", (batch + 1,))
        return cls(table, lengths, starts, names)

    def paged(self, pool: Quantized, **layout: Any) -> Paged:
        found = Paged(pool.values, arguments.counts(self.table)[:, None], scale=pool.scale, **layout)
        if found.page_size < _SMALLEST_PAGE or found.page_size.bit_count() != 1:
            raise ValueError(
                f"The page size must be a power of two from {_SMALLEST_PAGE}, but pages of shape "
                f"{pool.shape} hold {found.page_size} keys."
            )
        return found

    def check_values(self, keys: Paged, queries: int, left: Any) -> None:
        """`queries` is the length of the query's sequence axis, and `left` is the window's side or None."""
        table, lengths, starts, reach = map(_on_host, (*self[:3], left))
        capacity, size = keys.shape[2], keys.page_size
        if starts is not None and (starts[0] < 0 or starts[-1] > queries or (np.diff(starts) < 0).any()):
            raise ValueError(
                f"{self.names.starts} must never fall, and must lie between 0 and the {queries} tokens of "
                f"the query, but it is {np.array2string(starts, threshold=12)}."
            )
        if lengths is None:
            return
        if (outside := lengths[(lengths < 0) | (lengths > capacity)]).size:
            raise ValueError(
                f"{self.names.lengths} holds {outside[0]}, but a row has room for 0 to {capacity} keys: the "
                f"{capacity // size} columns of {self.names.table}, in pages of {size}."
            )
        # An entry that no query reads may be anything. So the table can be checked only if everything that
        # decides which entries are read is known here.
        if table is None or (starts is None) != (self.starts is None) or (reach is None) != (left is None):
            return
        counts = queries if starts is None else np.diff(starts)
        first = 0 if reach is None else lengths - counts - reach.ravel()
        begins, ends = (np.reshape(x, (-1, 1)) for x in (first, np.where(counts > 0, lengths, 0)))
        pages = np.arange(table.shape[1]) * size
        is_read = np.maximum(pages, begins) < np.minimum(pages + size, ends)
        if (wrong := np.argwhere(is_read & ((table < 0) | (table >= keys.page_count)))).size:
            row, column = wrong[0]
            raise ValueError(
                f"{self.names.table}[{row}, {column}] is {table[row, column]}, but the cache has pages "
                f"0 to {keys.page_count - 1}, and that row's {self.names.lengths} reach this entry."
            )


def query_and_pages(
    query: Any, key_pages: Any, value_pages: Any, head_dim_v: Any, rows: Rows
) -> tuple[Quantized, Paged, Paged]:
    values = {} if value_pages is None else {"value_pages": value_pages}
    q, *pools = operands.checked(query=query, key_pages=key_pages, **values)
    for name, pool in zip(("key_pages", "value_pages"), pools, strict=False):
        if pool.ndim != 4 or 0 in pool.shape[2:]:
            raise ValueError(f"{name} must be {_LAYOUT}, but its shape is {pool.shape}.")
    k, v = pools[0], pools[-1]
    if k.shape[:3] != v.shape[:3]:
        raise ValueError(f"key_pages {k.shape} and value_pages {v.shape} may differ only in their last axis.")
    dim_v = v.shape[3] if head_dim_v is None else checks.integer("head_dim_v", head_dim_v, 1)
    if dim_v > v.shape[3] or (values and dim_v < v.shape[3]):
        raise ValueError(
            f"head_dim_v={dim_v} does not suit pages that are {v.shape[3]} wide. It says how many of the "
            "keys' columns are the values, when value_pages is None."
        )
    return q, rows.paged(k), rows.paged(v, latent_dim=None if values else dim_v)


def check_query(name: str, q: Quantized, keys: Paged, rows: Rows) -> None:
    batch, kv_heads, _, dim = keys.shape
    if rows.starts is None and (q.ndim != 4 or q.shape[0] != batch):
        raise ValueError(
            f"{name} must be [{batch}, q_len, q_heads, dim], as {rows.names.table} has {batch} rows, but its "
            f"shape is {q.shape}. For [tokens, q_heads, dim], pass {rows.names.starts}."
        )
    if rows.starts is not None and q.ndim != 3:
        raise ValueError(f"With {rows.names.starts}, {name} must be [tokens, q_heads, dim], not {q.shape}.")
    if rows.starts is not None and not isinstance(batch, int):
        raise ValueError(f"With {rows.names.starts}, the batch cannot be symbolic. Export each size.")
    if q.shape[-1] != dim or q.shape[-2] % kv_heads:
        raise ValueError(
            f"{name} has {q.shape[-2]} heads of {q.shape[-1]}, but the pages need a multiple of {kv_heads} "
            f"heads of {dim}."
        )


def _integers(name: str, value: Any, described: str, shape: tuple[Any, ...]) -> Array:
    array = arguments.as_array(name, value)
    fits = array.ndim == len(shape) and all(
        x is None or x == y for x, y in zip(shape, array.shape, strict=True)
    )
    if not fits or not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(f"{name} must be int{described}, not {arguments.describe(array)}.")
    return array


def _on_host(value: Any) -> np.ndarray | None:
    """None for what is traced, or lies with other processes."""
    if (
        value is None
        or isinstance(value, jax.core.Tracer)
        or not getattr(value, "is_fully_addressable", True)
    ):
        return None
    return np.clip(np.asarray(value, np.float64), -(2.0**53), 2.0**53).astype(np.int64)
