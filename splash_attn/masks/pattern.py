"""The one form in which every back end receives a mask."""

from __future__ import annotations

import abc
import dataclasses
import enum
import functools
import hashlib
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.pair_functions.terms import PairFunction
from splash_attn.support.axes import PER_HEAD, PER_KEY, PER_PAIR, PER_QUERY, STATIC, Array, array_module

FARTHEST = 2**30
"""A bound on positions that is far past any length, and to which one can still be added in int32."""


def saturated(rough: Any, exact: Any) -> jax.Array:
    """A position that stops at `FARTHEST` either side of 0, from one sum worked out twice.

    `exact` is in int32, and may have wrapped. `rough` is in floats, and tells whether it is that far out.
    """
    return jnp.where(abs(rough) < FARTHEST, exact, jnp.sign(rough).astype(jnp.int32) * FARTHEST)


class TileKind(enum.IntEnum):
    """Ordered so that `minimum` intersects two masks and `maximum` unites them."""

    EMPTY = 0
    PARTIAL = 1
    FULL = 2


class SegmentIds(NamedTuple):
    """A query attends only to keys with its own id."""

    q: Annotated[jax.Array, PER_QUERY]
    kv: Annotated[jax.Array, PER_KEY]


class KeyIntervals(NamedTuple):
    """Query `i` attends to keys `start[..., i] <= key < stop[..., i]`, and to none if `stop <= start`."""

    start: Annotated[Array, PER_QUERY]
    stop: Annotated[Array, PER_QUERY]

    def intersect(self, other: KeyIntervals) -> KeyIntervals:
        xp = array_module(*self, *other)
        return KeyIntervals(xp.maximum(self.start, other.start), xp.minimum(self.stop, other.stop))


class Lengths(NamedTuple):
    """int32 `[batch, 1]`, or None for no padding. What lies past them may be NaN, and reaches no result.

    One may be negative, which counts as 0, or past the end.
    A padded query's output is 0 and its logsumexp -inf, whatever its sink. Its cotangents are ignored.
    """

    q: Annotated[Any, PER_HEAD] = None
    kv: Annotated[Any, PER_HEAD] = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Blocks:
    """A mask that is the same throughout each block of `shape` (queries, keys). The last may be ragged."""

    allowed: Annotated[jax.Array, PER_PAIR]
    shape: tuple[int, int] = dataclasses.field(metadata=STATIC)

    def at(self, queries: Array, keys: Array) -> jax.Array:
        """bool `[batch or 1, heads or 1, n, m]`, for positions of shapes `[n, 1]` and `[m]`."""
        rows = jnp.take(self.allowed, queries[:, 0] // self.shape[0], axis=2, mode="clip")
        return jnp.take(rows, keys // self.shape[1], axis=3, mode="clip")


@dataclasses.dataclass(frozen=True)
class Band:
    """Pairs with `low <= key - query <= high`; None leaves a side open. Causal is `Band(high=0)`."""

    low: int | None = None
    high: int | None = None

    @property
    def is_open(self) -> bool:
        return self.low is None and self.high is None

    def intersect(self, other: Band) -> Band:
        lows = [bound for bound in (self.low, other.low) if bound is not None]
        highs = [bound for bound in (self.high, other.high) if bound is not None]
        return Band(max(lows, default=None), min(highs, default=None))

    def within(self, q_len: int, kv_len: int) -> Band:
        """The same pairs, less any bound that excludes none, and with bounds that fit in int32."""
        low = None if self.low is None or self.low <= 1 - q_len else min(self.low, kv_len)
        high = None if self.high is None or self.high >= kv_len - 1 else max(self.high, -q_len)
        return Band(low, high)

    def shifted(self, offset: int) -> Band:
        """The band for queries that stand `offset` further on."""
        return Band(*(None if bound is None else bound + offset for bound in (self.low, self.high)))

    def transposed(self) -> Band:
        """The band with queries and keys exchanged."""
        return Band(None if self.high is None else -self.high, None if self.low is None else -self.low)

    def key_intervals(self, positions: Array, kv_len: int) -> KeyIntervals:
        xp = array_module(positions)
        start = xp.zeros_like(positions) if self.low is None else positions + self.low
        stop = xp.full_like(positions, kv_len) if self.high is None else positions + self.high + 1
        return KeyIntervals(xp.clip(start, 0, kv_len), xp.clip(stop, 0, kv_len))


class FixedMask(abc.ABC):
    """One head's `[q_len, kv_len]` mask, in a form from `frozen.py`. Equal when the contents are."""

    shape: tuple[int, int]
    _contents: tuple[np.ndarray, ...]

    @functools.cached_property
    def _digest(self) -> bytes:
        digest = hashlib.sha256(repr((type(self), self.shape, [x.shape for x in self._contents])).encode())
        for array in self._contents:
            digest.update(np.ascontiguousarray(array))
        return digest.digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FixedMask) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, digest={self._digest[:4].hex()})"

    def runs(self) -> KeyIntervals | None:
        """int32 `[runs, q_len]` arrays, or None if the mask is not held as a few intervals for each query."""
        return None

    def key_intervals(self) -> KeyIntervals | None:
        """int32 `[q_len]` arrays, or None if some query's keys are not one interval."""
        runs = self.runs()
        return KeyIntervals(runs.start[0], runs.stop[0]) if runs and len(runs.start) == 1 else None

    @abc.abstractmethod
    def pair_count(self) -> int: ...

    @abc.abstractmethod
    def tile_kinds(self, block_q: int, block_kv: int, at: Any = None) -> np.ndarray:
        """int8 `TileKind` of each tile, judged on pairs in bounds. PARTIAL is always a safe answer."""

    @abc.abstractmethod
    def __getitem__(self, index: tuple[slice, slice], /) -> np.ndarray: ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pattern:
    """A pair attends when every part allows it.

    Each array leads with `[batch or 1, q_heads or 1]`. A kernel evaluates a partial tile from `band`,
    `key_intervals()`, `segments`, `blocks`, `function` and `schedule.stored_tiles`, and also drops keys past
    `kv_len`.
    """

    q_len: int = dataclasses.field(metadata=STATIC)
    kv_len: int = dataclasses.field(metadata=STATIC)
    band: Band = dataclasses.field(default=Band(), metadata=STATIC)
    fixed: tuple[FixedMask, ...] = dataclasses.field(default=(), metadata=STATIC)
    """No mask, one for all heads, or one for each query head."""
    intervals: KeyIntervals | None = None
    """int32 `[batch, heads, q_len]`."""
    segments: SegmentIds | None = None
    """int32 `[batch, heads, q_len]` and `[batch, heads, kv_len]`."""
    dense: Annotated[jax.Array | None, PER_PAIR] = None
    """bool `[batch, heads, q_len, kv_len]`."""
    lengths: Lengths | None = None
    blocks: Blocks | None = None
    function: PairFunction | None = None
    """What is left of a `mask_mod` once the other parts have said what they can. It has no `PAIR` term."""
    expected_keys: int | None = dataclasses.field(default=None, metadata=STATIC)
    """About how many keys the traced parts leave a query, where that is known. It only guides the sizes."""

    @property
    def is_band(self) -> bool:
        return not self.fixed and not jax.tree.leaves(self)

    @property
    def host_part(self) -> Pattern:
        """What is known before the call runs. It allows every pair that the whole pattern does."""
        return Pattern(self.q_len, self.kv_len, self.band, self.fixed)

    def with_host_part(self, other: Pattern) -> Pattern:
        return dataclasses.replace(
            self, q_len=other.q_len, kv_len=other.kv_len, band=other.band, fixed=other.fixed
        )

    @property
    def varies_by_head(self) -> bool:
        return len(self.fixed) > 1 or any(leaf.shape[1] > 1 for leaf in jax.tree.leaves(self))

    @property
    def needs_stored_tiles(self) -> bool:
        return self.dense is not None or any(mask.key_intervals() is None for mask in self.fixed)

    @property
    def has_intervals(self) -> bool:
        """Whether `key_intervals` has anything to say."""
        return self.intervals is not None or self.lengths is not None or self._fixed_intervals() is not None

    def key_intervals(self) -> KeyIntervals | None:
        """What `intervals`, `lengths` and `fixed` say of each query (not the band), within `[0, kv_len]`."""
        parts = (self.intervals, self._length_intervals(), self._fixed_intervals())
        if not (given := [part for part in parts if part is not None]):
            return None
        merged = functools.reduce(KeyIntervals.intersect, given)
        xp = array_module(*merged)
        bounds = xp.broadcast_arrays(*merged)
        return KeyIntervals(*(xp.clip(bound, 0, self.kv_len).astype(np.int32) for bound in bounds))

    def visible_keys(self, rows: Array | None = None) -> KeyIntervals:
        """The band and `key_intervals` together, for every query or for `rows`: `[batch, heads, queries]`."""
        positions = np.arange(self.q_len, dtype=np.int32) if rows is None else rows
        visible = self.band.key_intervals(positions[None, None], self.kv_len)
        if (given := self.key_intervals()) is None:
            return visible
        if rows is not None:
            given = KeyIntervals(*(array_module(bound, rows).asarray(bound)[..., rows] for bound in given))
        return visible.intersect(given)

    def keys_per_query(self) -> int:
        """The mean, as far as it is known before the call runs."""
        return max(1, round(min(_mean_keys(self.host_part), self.expected_keys or self.kv_len)))

    def _length_intervals(self) -> KeyIntervals | None:
        if self.lengths is None:
            return None
        q, kv = (
            whole if length is None else length[..., None]
            for length, whole in zip(self.lengths, (self.q_len, self.kv_len), strict=True)
        )
        xp = array_module(q, kv)
        stop = xp.where(xp.arange(self.q_len, dtype=np.int32) < q, kv, 0).astype(np.int32)
        return KeyIntervals(xp.zeros_like(stop), stop)

    def _fixed_intervals(self) -> KeyIntervals | None:
        heads = [found for mask in self.fixed if (found := mask.key_intervals()) is not None]
        if not heads or len(heads) < len(self.fixed):
            return None
        return KeyIntervals(*(np.stack(bounds)[None] for bounds in zip(*heads, strict=True)))


@functools.lru_cache(maxsize=4)
def _mean_keys(host_part: Pattern) -> float:
    """Remembered, since it reads every query, and each step of a call's dispatch asks for it."""
    start, stop = host_part.visible_keys()
    mean = float(np.maximum(stop - start, 0).mean())
    counts = [mask.pair_count() for mask in host_part.fixed]
    return min(mean, float(np.mean(counts)) / host_part.q_len) if counts else mean
