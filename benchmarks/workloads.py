"""The benchmark suite: bfloat16, standard-normal q, k and v, and logits scaled by `head_dim ** -0.5`."""

from __future__ import annotations

import dataclasses

import numpy as np

import tuner
from tuner.api import tables


@dataclasses.dataclass(frozen=True)
class Workload:
    batch: int
    seq: int
    q_heads: int
    kv_heads: int
    head_dim: int
    head_dim_v: int
    causal: bool = True
    window: int | None = None
    """Keys seen, the query's own included."""
    soft_cap: float | None = None
    documents: tuple[int, ...] | None = None
    """Lengths packed into each row."""

    def segment_ids(self) -> np.ndarray | None:
        """int32 `[batch, seq]`."""
        if self.documents is None:
            return None
        row = np.repeat(np.arange(len(self.documents), dtype=np.int32), self.documents)
        return np.tile(row, (self.batch, 1))

    @property
    def live_pairs(self) -> int:
        """Unmasked (query, key) pairs over all batch rows and heads."""
        total = 0
        for length in self.documents or (self.seq,):
            seen = np.arange(1, length + 1) if self.causal else np.full(length, length)
            total += int(np.minimum(seen, self.window or length).sum())
        return total * self.batch * self.q_heads

    def flops(self, *, backward: bool) -> float:
        """Useful work of the forward pass, or of both passes."""
        return 2 * (self.head_dim + self.head_dim_v) * self.live_pairs * (3.5 if backward else 1)


def _with_benchmark_terms(w: tuner.Workload) -> Workload:
    assert w.kv_heads and w.head_dim_v
    shape = (w.batch, w.seq, w.q_heads, w.kv_heads, w.head_dim, w.head_dim_v)
    return Workload(*shape, w.mask != "full", w.window, w.soft_cap, tuple(w.documents or ()) or None)


WORKLOADS = {name: _with_benchmark_terms(workload) for name, workload in tables.WORKLOADS.items()}

NEIGHBOURS = {
    "causal-3k": Workload(4, 3072, 24, 4, 128, 128),
    "causal-32k": Workload(1, 32768, 8, 2, 128, 128),
    "window-512": Workload(2, 16384, 16, 4, 128, 128, window=512),
    "short-docs": Workload(2, 8192, 16, 16, 128, 128, documents=(300, 724, 90, 1210, 512, 60, 1200) * 2),
}
"""Shapes that no default table holds, to show that the gains are general."""
