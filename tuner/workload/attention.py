"""One chip's attention call, in a form that can be sent to a worker."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.core.backend import Inputs, Kernel, Problem
from splash_attn.masks.pattern import KeyIntervals, Pattern, SegmentIds
from tuner.workload.tile_counts import TileCounts, count_tiles, key_intervals

_PRODUCTS = {Kernel.FORWARD: (1, 1), Kernel.FUSED: (3, 2), Kernel.DKV: (2, 2), Kernel.DQ: (2, 1)}


@dataclasses.dataclass(frozen=True, eq=False)
class Attention:
    batch: int
    q_heads: int
    kv_heads: int
    head_dim: int
    head_dim_v: int
    dtype: str
    pattern: Pattern
    """The part of the mask that is known when compiling."""
    document_ids: tuple[np.ndarray, np.ndarray] | None = None
    """Of the queries and of the keys: sorted, and the same in every batch row."""
    soft_cap: float | None = None

    @property
    def scale(self) -> float:
        return self.head_dim**-0.5

    @functools.cached_property
    def fingerprint(self) -> str:
        """Names the call's stored studies. The text is a stored format: a change to it orphans them."""
        pattern, band = self.pattern, self.pattern.band
        text = (
            f"Attention(batch={self.batch}, q_heads={self.q_heads}, kv_heads={self.kv_heads}, "
            f"head_dim={self.head_dim}, head_dim_v={self.head_dim_v}, dtype={self.dtype!r}, "
            f"pattern=Pattern(q_len={pattern.q_len}, kv_len={pattern.kv_len}, "
            f"band=Band(low={band.low}, high={band.high}), fixed={pattern.fixed}, intervals=None, "
            f"segments=None, dense=None), document_ids={self.document_ids}, soft_cap={self.soft_cap})"
        )
        ids = b"".join(part.tobytes() for part in self.document_ids or ())
        return hashlib.sha256(text.encode() + ids).hexdigest()

    @functools.cached_property
    def problem(self) -> Problem:
        q, k, v, _ = self.shapes()
        return Problem.of(self.inputs(q, k, v, self.segment_ids()))

    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        """Of q, k, v and the output, each `[batch, heads, seq, dim]`."""
        queries, keys = (self.q_heads, self.pattern.q_len), (self.kv_heads, self.pattern.kv_len)
        rows_and_dims = zip(
            (queries, keys, keys, queries), 2 * [self.head_dim] + 2 * [self.head_dim_v], strict=True
        )
        return [
            jax.ShapeDtypeStruct((self.batch, *rows, d), jnp.dtype(self.dtype)) for rows, d in rows_and_dims
        ]

    def segment_ids(self) -> Any:
        """`[batch, seq]` for the queries and the keys, or None."""
        return self.document_ids and SegmentIds(*(np.tile(ids, (self.batch, 1)) for ids in self.document_ids))  # type: ignore[arg-type]

    def inputs(self, q: Any, k: Any, v: Any, ids: SegmentIds | None) -> Inputs:
        segments = ids and SegmentIds(ids.q[:, None], ids.kv[:, None])
        return Inputs(q, k, v, dataclasses.replace(self.pattern, segments=segments))

    def mask_rows(self, head: int, rows: np.ndarray) -> np.ndarray:
        """bool `[len(rows), kv_len]`."""
        start, stop = (bound[0, 0, rows, None] for bound in self._intervals())
        keys = np.arange(self.pattern.kv_len)
        allowed = np.asarray((start <= keys) & (keys < stop))
        if fixed := self.pattern.fixed:
            allowed &= np.vstack([fixed[head % len(fixed)][row : row + 1, :] for row in rows])
        return allowed

    def constants(self) -> Any:
        """The arrays that a program takes beside q, k and v."""
        return self.segment_ids()

    @staticmethod
    def products(kernel: Kernel) -> tuple[int, int]:
        """How many of the kernel's matrix products span the q/k head dim, and how many v's."""
        return _PRODUCTS[kernel]

    def macs_per_pair(self, kernel: Kernel) -> int:
        over_qk, over_v = self.products(kernel)
        return over_qk * self.head_dim + over_v * self.head_dim_v

    @property
    def operations_per_score(self) -> int:
        """The elementwise operations between the product and the softmax, beyond scaling and masking."""
        return 2 if self.soft_cap else 0

    @property
    def mask_parts(self) -> int:
        """The tests that a partial tile makes: the band's, and one for each other form of mask."""
        problem = self.problem
        return 1 + problem.has_segments + problem.has_intervals + problem.has_stored_tiles

    @property
    def is_unmasked(self) -> bool:
        return self.mask_parts == 1 and self.pattern.band.is_open

    @functools.cached_property
    def tile_counts(self) -> Callable[[int, int], TileCounts]:
        """By a tile's queries and keys."""
        pattern = dataclasses.replace(self.pattern, intervals=self._intervals())
        return functools.cache(functools.partial(count_tiles, pattern))

    @functools.cached_property
    def host_tile_counts(self) -> Callable[[int, int], TileCounts]:
        """Of the part of the mask that is known when compiling."""
        return functools.cache(functools.partial(count_tiles, self.pattern.host_part))

    def stored_tile_bytes(self, block_q: int, block_kv: int) -> int:
        """A bound, at a byte a pair: tiles that are alike are stored once."""
        if not self.pattern.needs_stored_tiles:
            return 0
        masks = max(len(self.pattern.fixed), 1)
        return int(self.host_tile_counts(block_q, block_kv).partial * masks) * block_q * block_kv

    def live_pairs(self) -> int:
        """Over every batch row and head. A lower bound if some query's keys are not one interval."""
        heads = self.batch * self.q_heads
        if self.pattern.needs_stored_tiles:
            side = 128
            counts, overhang = self.tile_counts(side, side), -self.pattern.q_len % side * self.pattern.kv_len
            return max(int((counts.live - counts.partial) * side**2 - overhang) * heads, 0)
        seen = key_intervals(dataclasses.replace(self.pattern, intervals=self._intervals()))
        keys = np.maximum(seen.stop - seen.start, 0)
        return int(keys.sum(dtype=np.int64)) * heads // keys.shape[1]

    def __getstate__(self) -> dict[str, Any]:
        """A worker gets the fields, and not what has been cached."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def _intervals(self) -> KeyIntervals:
        """What the band and the documents allow."""
        positions = np.arange(self.pattern.q_len, dtype=np.int32)[None, None]
        seen = self.pattern.band.key_intervals(positions, self.pattern.kv_len)
        if self.document_ids is None:
            return seen
        queries, keys = self.document_ids
        return seen.intersect(KeyIntervals(keys.searchsorted(queries), keys.searchsorted(queries, "right")))
