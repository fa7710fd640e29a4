"""The one form in which every back end receives a mask."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

type Array = jax.Array | np.ndarray


def array_module(*arrays: object) -> Any:
    """NumPy when every array is on the host, so that a fixed mask is worked out before compiling."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


class TileKind(enum.IntEnum):
    """Ordered so that `minimum` intersects two masks and `maximum` unites them."""

    EMPTY = 0
    PARTIAL = 1
    FULL = 2


class SegmentIds(NamedTuple):
    """A query attends only to keys with its own id."""

    q: jax.Array
    kv: jax.Array


class KeyIntervals(NamedTuple):
    """Query `i` attends to keys `start[..., i] <= key < stop[..., i]`, and to none if `stop <= start`."""

    start: Array
    stop: Array

    def intersect(self, other: KeyIntervals) -> KeyIntervals:
        xp = array_module(*self, *other)
        return KeyIntervals(xp.maximum(self.start, other.start), xp.minimum(self.stop, other.stop))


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

    def transposed(self) -> Band:
        """The band with queries and keys exchanged."""
        return Band(None if self.high is None else -self.high, None if self.low is None else -self.low)

    def key_intervals(self, positions: Array, kv_len: int) -> KeyIntervals:
        xp = array_module(positions)
        start = xp.zeros_like(positions) if self.low is None else positions + self.low
        stop = xp.full_like(positions, kv_len) if self.high is None else positions + self.high + 1
        return KeyIntervals(xp.clip(start, 0, kv_len), xp.clip(stop, 0, kv_len))


class FixedMask(Protocol):
    """One head's `[q_len, kv_len]` mask, known on the host. Hashable, and equal when the pairs are."""

    def key_intervals(self) -> KeyIntervals | None:
        """int32 `[q_len]` arrays, or None if some query's keys are not one interval."""

    def tile_kinds(self, block_q: int, block_kv: int) -> np.ndarray:
        """int8 `TileKind` of each tile, judged on pairs in bounds. PARTIAL is always a safe answer."""

    def __getitem__(self, index: tuple[slice, slice], /) -> np.ndarray: ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pattern:
    """A pair attends when every part allows it.

    Each array leads with `[batch or 1, q_heads or 1]`. A kernel evaluates a partial tile from `band`,
    `key_intervals()`, `segments` and `schedule.stored_tiles`, and also drops keys past `kv_len`.
    """

    q_len: int = dataclasses.field(metadata={"static": True})
    kv_len: int = dataclasses.field(metadata={"static": True})
    band: Band = dataclasses.field(default=Band(), metadata={"static": True})
    fixed: tuple[FixedMask, ...] = dataclasses.field(default=(), metadata={"static": True})
    """No mask, one for all heads, or one for each query head."""
    intervals: KeyIntervals | None = None
    """int32 `[batch, heads, q_len]`."""
    segments: SegmentIds | None = None
    """int32 `[batch, heads, q_len]` and `[batch, heads, kv_len]`."""
    dense: jax.Array | None = None
    """bool `[batch, heads, q_len, kv_len]`."""

    @property
    def is_band(self) -> bool:
        return not self.fixed and not jax.tree.leaves(self)

    @property
    def host_part(self) -> Pattern:
        """What is known before the call runs. It allows every pair that the whole pattern does."""
        return Pattern(self.q_len, self.kv_len, self.band, self.fixed)

    @property
    def varies_by_head(self) -> bool:
        return len(self.fixed) > 1 or any(leaf.shape[1] > 1 for leaf in jax.tree.leaves(self))

    @property
    def needs_stored_tiles(self) -> bool:
        return self.dense is not None or (bool(self.fixed) and self._fixed_intervals() is None)

    def key_intervals(self) -> KeyIntervals | None:
        """What `intervals` and `fixed` say of each query (not the band), within `[0, kv_len]`."""
        parts = [part for part in (self.intervals, self._fixed_intervals()) if part is not None]
        if not parts:
            return None
        merged = parts[0] if len(parts) == 1 else parts[0].intersect(parts[1])
        xp = array_module(*merged)
        bounds = xp.broadcast_arrays(*merged)
        return KeyIntervals(*(xp.clip(bound, 0, self.kv_len).astype(np.int32) for bound in bounds))

    def _fixed_intervals(self) -> KeyIntervals | None:
        heads = [found for mask in self.fixed if (found := mask.key_intervals()) is not None]
        if not heads or len(heads) < len(self.fixed):
            return None
        return KeyIntervals(*(np.stack(bounds)[None] for bounds in zip(*heads, strict=True)))
