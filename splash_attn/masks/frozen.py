"""The two immutable forms of one head's mask.

A `Pattern` is a key of JAX's compilation cache, so it holds these and never a user's own object, whose
equality may ignore part of what it computes.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from splash_attn.masks import tiles
from splash_attn.masks.pattern import Band, FixedMask, KeyIntervals
from splash_attn.support.rounding import tile_count

_SIDE = 64  # A bitmap's cells are this many pairs a side, so that a cell's row is one uint64.


class Runs(FixedMask):
    """Query `i` sees the keys `start[r, i] <= key < stop[r, i]` of each run `r`."""

    def __init__(self, start: np.ndarray, stop: np.ndarray, kv_len: int) -> None:
        start, stop = np.broadcast_arrays(np.atleast_2d(start), np.atleast_2d(stop))
        edges = np.zeros((2, *start.shape), np.int32)
        for rows in tiles.query_strips(start.shape[1]):
            first, end = (np.clip(bound[:, rows], 0, kv_len).astype(np.int32) for bound in (start, stop))
            if len(start) > 1:
                first, end = _merge_overlaps(first, end, kv_len)
            edges[..., rows] = np.where(first < end, (first, end), 0)
        needed = max(int(edges[1].any(1).sum()), 1)
        self.start, self.stop = self._contents = edges[0, :needed], edges[1, :needed]
        self.shape = (start.shape[1], kv_len)

    @classmethod
    def of_band(cls, band: Band, positions: np.ndarray, kv_len: int) -> Runs:
        start, stop = band.key_intervals(positions.astype(np.int64), kv_len)
        return cls(np.asarray(start), np.asarray(stop), kv_len)

    def __or__(self, other: Runs) -> Runs:
        return Runs(np.vstack([self.start, other.start]), np.vstack([self.stop, other.stop]), self.shape[1])

    def __and__(self, other: Runs) -> Runs:
        start, stop = np.maximum(self.start[:, None], other.start), np.minimum(self.stop[:, None], other.stop)
        return Runs(np.vstack(list(start)), np.vstack(list(stop)), self.shape[1])

    def as_band(self) -> Band | None:
        """The band with exactly these pairs, if there is one."""
        q_len, kv_len = self.shape
        if len(self.start) > 1:
            return None
        rows, sees_keys = np.arange(q_len, dtype=np.int32), self.stop[0] > 0
        if not sees_keys.any():
            return Band(high=-q_len)
        low = (self.start[0] - rows).min(where=sees_keys, initial=kv_len)
        hull = Band(int(low), int((self.stop[0] - rows).max(where=sees_keys, initial=-q_len)) - 1)
        is_exact = all(
            Runs.of_band(hull, rows[strip], kv_len) == self.rows(strip) for strip in tiles.query_strips(q_len)
        )
        return hull.within(q_len, kv_len) if is_exact else None

    def rows(self, rows: slice) -> Runs:
        return Runs(self.start[:, rows], self.stop[:, rows], self.shape[1])

    def runs(self) -> KeyIntervals:
        return KeyIntervals(self.start, self.stop)

    def pair_count(self) -> int:
        return int((self.stop - self.start).sum(dtype=np.int64))

    def tile_kinds(self, block_q: int, block_kv: int, at: tiles.TileIndices | None = None) -> np.ndarray:
        edges = tiles.interval_tile_bounds(self.runs(), self.shape[1], block_q, block_kv)
        return np.asarray(tiles.kinds_within(edges, tile_count(self.shape[1], block_kv), at)).max(0)

    def __getitem__(self, index: tuple[slice, slice]) -> np.ndarray:
        keys = np.arange(*index[1].indices(self.shape[1]), dtype=np.int32)
        return ((self.start[:, index[0], None] <= keys) & (keys < self.stop[:, index[0], None])).any(0)


class Bitmap(FixedMask):
    """Any mask, in square cells of which each distinct one is kept once.

    Cell `(i, j)` is `cells[index[i, j]]`. Cell 0 is empty and cell 1 is full.
    """

    def __init__(self, shape: tuple[int, int], cells: np.ndarray, index: np.ndarray) -> None:
        self.shape = shape
        self.cells, self.index = self._contents = cells, index

    def rows(self, rows: slice) -> FixedMask:
        first, end, _ = rows.indices(self.shape[0])
        if (shape := (end - first, self.shape[1])) == self.shape:
            return self
        return scan(shape, lambda strip: self[first + strip.start : first + strip.stop, :])

    def pair_count(self) -> int:
        return int(np.bitwise_count(self.cells).sum(1, dtype=np.int64)[self.index].sum())

    def tile_kinds(self, block_q: int, block_kv: int, at: tiles.TileIndices | None = None) -> np.ndarray:
        live, not_full = (self._any_in_tiles(self.index != cell, block_q, block_kv) for cell in (0, 1))
        return np.asarray(tiles.by_tile(tiles.kinds_of(live, ~not_full), at))

    def _any_in_tiles(self, flags: np.ndarray, *blocks: int) -> np.ndarray:
        """Whether each tile touches a flagged cell. A tile's edge may fall inside a cell."""
        for length, block in zip(self.shape, blocks, strict=True):
            first = np.arange(0, length, block)
            last = np.minimum(first + block, length) - 1
            flags = (np.logical_or.reduceat(flags, first // _SIDE) | flags[last // _SIDE]).T
        return flags

    def __getitem__(self, index: tuple[slice, slice]) -> np.ndarray:
        (top, bottom, _), (left, right, _) = (
            part.indices(n) for part, n in zip(index, self.shape, strict=True)
        )
        covering = self.index[
            top // _SIDE : tile_count(bottom, _SIDE), left // _SIDE : tile_count(right, _SIDE)
        ]
        words = np.ascontiguousarray(self.cells[covering].swapaxes(1, 2)).reshape(-1, covering.shape[1])
        pairs = np.unpackbits(words.view(np.uint8), axis=1, bitorder="little").view(bool)
        return pairs[top % _SIDE :, left % _SIDE :][: bottom - top, : right - left]


def scan(shape: tuple[int, int], read_rows: Callable[[slice], np.ndarray]) -> FixedMask:
    """Reads every pair once, a strip of rows at a time. Gives `Runs` if each row is one interval."""
    q_len, kv_len = shape
    numbers = {bytes(8 * _SIDE): 0, b"\xff" * 8 * _SIDE: 1}
    index = np.zeros((tile_count(q_len, _SIDE), tile_count(kv_len, _SIDE)), np.int32)
    start, count = np.zeros((2, q_len), np.int32)
    is_intervals = True
    for strip, top in enumerate(range(0, q_len, _SIDE)):
        rows = slice(top, min(top + _SIDE, q_len))
        pairs = np.broadcast_to(np.asarray(read_rows(rows), bool), (rows.stop - top, kv_len))
        words = _pack(pairs)
        is_full = (~words == 0).all(0)
        index[strip] = is_full
        for column in np.flatnonzero(words.any(0) & ~is_full):
            index[strip, column] = numbers.setdefault(words[:, column].tobytes(), len(numbers))
        if is_intervals := is_intervals and _has_one_run_a_row(words):
            start[rows], count[rows] = pairs.argmax(1), np.bitwise_count(words[: len(pairs)]).sum(1)
    if is_intervals:
        return Runs(start, start + count, kv_len)
    return Bitmap(shape, np.frombuffer(b"".join(numbers), "<u8").reshape(-1, _SIDE), index)


def _pack(pairs: np.ndarray) -> np.ndarray:
    """uint64 `[_SIDE, words]`, the first key in the lowest bit, padded with zeros."""
    packed = np.packbits(pairs, axis=1, bitorder="little")
    padded = np.zeros((_SIDE, 8 * tile_count(pairs.shape[1], _SIDE)), np.uint8)
    padded[: packed.shape[0], : packed.shape[1]] = packed
    return padded.view("<u8")


def _has_one_run_a_row(words: np.ndarray) -> bool:
    previous_key = words << 1
    previous_key[:, 1:] |= words[:, :-1] >> (_SIDE - 1)
    return bool(np.bitwise_count(words & ~previous_key).sum(1).max() <= 1)


def _merge_overlaps(start: np.ndarray, stop: np.ndarray, kv_len: int) -> tuple[np.ndarray, np.ndarray]:
    """Sorts each query's runs, with the empty ones last, and joins those that touch."""

    def sort(start: np.ndarray, stop: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # A union's size at each key depends only on the sets of starts and stops, so each is sorted alone.
        is_empty = stop <= start
        start, stop = (np.sort(np.where(is_empty, kv_len + 1, bound), 0) for bound in (start, stop))
        return start, stop

    start, stop = sort(start, stop)
    for run in range(1, len(start)):
        touches = start[run] <= stop[run - 1]
        start[run] = np.where(touches, start[run - 1], start[run])
        stop[run - 1] = np.where(touches, 0, stop[run - 1])
    return sort(start, stop)
