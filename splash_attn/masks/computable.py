"""Masks that are a function of a query's position and a key's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from splash_attn.masks.base import Mask, checked_shape, positions
from splash_attn.masks.frozen import Runs
from splash_attn.masks.pattern import Band, FixedMask
from splash_attn.support.checks import integer

_OPEN_SIDE = 2**62


class ComputableMask(Mask):
    """The pairs for which `mask_function(query_positions[:, None], key_positions[None, :])` is true.

    The function runs on the host, on NumPy arrays. A prefix of 16 tokens that every query sees:

        ComputableMask((1024, 1024), lambda query, key: (key <= query) | (key < 16))

    Row `i` is the query at position `q_sequence[i]`. Replace `q_sequence` when the queries are reordered,
    and set `kv_sequence` when the keys are.
    """

    _shape: tuple[int, int]
    q_sequence: np.ndarray
    kv_sequence: np.ndarray | None = None
    mask_function: Callable[..., Any]

    def __init__(
        self, shape: tuple[int, int], mask_function: Callable[..., Any], shard_count: int = 1
    ) -> None:
        integer("shard_count", shard_count, 1)
        self._shape = checked_shape(shape)
        self.mask_function = mask_function
        self.q_sequence = np.arange(self._shape[0], dtype=np.int32)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    def __getitem__(self, idx: Any) -> np.ndarray:
        rows, keys = positions(idx, self.shape)
        if self.kv_sequence is not None:
            keys = _checked_positions("kv_sequence", self.kv_sequence, self.shape[1])[keys]
        pairs = np.asarray(self.mask_function(self._query_positions()[rows, None], keys[None, :]))
        shape = (len(rows), len(keys))
        return pairs if pairs.shape == shape else np.broadcast_to(pairs, shape).copy()

    def _query_positions(self) -> np.ndarray:
        return _checked_positions("q_sequence", self.q_sequence, self.shape[0])


class IntervalMask(ComputableMask):
    """A mask in which each query sees one run of keys, so that scheduling it never visits the pairs.

    A subclass defines `interval`:

        class PrefixMask(IntervalMask):
            def interval(self, queries):
                return 0, np.maximum(queries + 1, 16)
    """

    _parameters: ClassVar[tuple[str, ...]] = ()
    """The attributes that the repr shows, and that set apart two masks' hashes."""

    def __init__(self, shape: tuple[int, int], shard_count: int = 1) -> None:
        super().__init__(shape, self.mask_function, shard_count)
        del self.mask_function  # The method serves: a bound one would go on reading the original of a copy.

    def mask_function(self, q_ids: Any, kv_ids: Any) -> Any:  # type: ignore[override]
        start, stop = self.interval(q_ids.astype(np.int64) if isinstance(q_ids, np.ndarray) else q_ids)
        return (kv_ids >= start) & (kv_ids < stop)

    def interval(self, queries: Any) -> tuple[Any, Any]:
        """The first key of each query position, and one past its last. Both broadcast to `queries`."""
        raise NotImplementedError(f"{type(self).__name__} must define `interval`.")

    def _row_intervals(self) -> tuple[np.ndarray, np.ndarray]:
        queries = self._query_positions().astype(np.int64)
        bounds = (np.asarray(bound) for bound in self.interval(queries))
        whole = (np.ceil(bound) if bound.dtype.kind == "f" else bound for bound in bounds)
        start, stop = (np.broadcast_to(bound, queries.shape) for bound in whole)
        return start, stop

    def _window(self, queries: Any, sides: tuple[int | None, int | None], offset: int) -> tuple[Any, Any]:
        band = window_band(sides, offset)
        if self.kv_sequence is None:
            return band.key_intervals(queries, self.shape[1])
        first, last = int(np.min(self.kv_sequence)), int(np.max(self.kv_sequence))
        start, stop = band.key_intervals(queries - first, last + 1 - first)
        return start + first, stop + first

    def _is_as_built(self) -> bool:
        has_own_function = getattr(self.mask_function, "__func__", None) is IntervalMask.mask_function
        return has_own_function and type(self).__getitem__ is ComputableMask.__getitem__

    def _freeze(self) -> FixedMask:
        if not self._is_as_built() or self.kv_sequence is not None:
            return super()._freeze()
        return Runs(*self._row_intervals(), kv_len=self.shape[1])

    def _identity(self) -> tuple[Any, ...]:
        return (type(self), self.shape, *(getattr(self, name) for name in self._parameters))

    def __eq__(self, other: object) -> bool:
        if not (isinstance(other, IntervalMask) and self._is_as_built() and other._is_as_built()):
            return self is other
        return self._identity() == other._identity() and all(
            map(np.array_equal, self._contents(), other._contents())
        )

    def _contents(self) -> tuple[Any, ...]:
        """The intervals are among them, since a subclass may compute those from any attribute."""
        return self.q_sequence, self.kv_sequence, *self._row_intervals()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        parameters = "".join(f", {name}={getattr(self, name)}" for name in self._parameters)
        return f"{type(self).__name__}({self.shape}{parameters})"


class CausalMask(IntervalMask):
    """Query `i` sees the keys up to and including `i + offset`."""

    _parameters = ("offset",)

    def __init__(self, shape: tuple[int, int], offset: int = 0, shard_count: int = 1) -> None:
        self.offset = integer("offset", offset)
        super().__init__(shape, shard_count)

    def interval(self, queries: Any) -> tuple[Any, Any]:
        return self._window(queries, (None, 0), self.offset)


class LocalMask(IntervalMask):
    """With `window_size=(left, right)`, query `i` sees the keys `i + offset - left` to `i + offset + right`.

    Both ends are included, and None leaves that side open.
    """

    _parameters = ("window_size", "offset")

    def __init__(
        self,
        shape: tuple[int, int],
        window_size: tuple[int | None, int | None],
        offset: int,
        shard_count: int = 1,
    ) -> None:
        if not isinstance(window_size, Sequence) or len(window_size) != 2:
            raise ValueError(f"window_size must be a pair (left, right), but it is {window_size!r}.")
        left, right = (None if side is None else integer("window_size", side) for side in window_size)
        self.window_size = left, right
        self.offset = integer("offset", offset)
        super().__init__(shape, shard_count)

    def interval(self, queries: Any) -> tuple[Any, Any]:
        return self._window(queries, self.window_size, self.offset)


class ChunkedCausalMask(IntervalMask):
    """Causal within each run of `chunk_size` positions, and nothing across them."""

    _parameters = ("chunk_size",)

    def __init__(self, shape: tuple[int, int], chunk_size: int, shard_count: int = 1) -> None:
        self.chunk_size = integer("chunk_size", chunk_size, 1)
        super().__init__(shape, shard_count)

    def interval(self, queries: Any) -> tuple[Any, Any]:
        return queries - queries % self.chunk_size, queries + 1


_ComputableMask = ComputableMask  # JAX's name for it.


def _checked_positions(name: str, sequence: Any, length: int) -> np.ndarray:
    sequence = np.asarray(sequence)
    if sequence.shape != (length,) or sequence.dtype.kind not in "iu":
        given = f"{sequence.dtype}{list(sequence.shape)}"
        raise ValueError(f"{name} must be int[{length}], one position a token, but it is {given}.")
    return sequence


def window_band(window: tuple[int | None, int | None], offset: int = 0) -> Band:
    """Bounds are capped well within int64, so that `sys.maxsize` can stand for an open side."""
    left, right = window
    bounds = (None if left is None else offset - left, None if right is None else offset + right)
    return Band(*(None if bound is None else max(-_OPEN_SIDE, min(bound, _OPEN_SIDE)) for bound in bounds))
