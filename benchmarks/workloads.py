"""What the benchmarks time: standard-normal q, k and v, and logits scaled by `head_dim ** -0.5`."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np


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
    kv_seq: int | None = None
    """Where it differs from `seq`."""
    padded: bool = False
    """Whether there are traced `key_lengths`."""
    as_array: bool = False
    """Whether the causal mask arrives as a traced boolean `[batch, 1, seq, seq]`, as Flax passes it."""
    prefix: bool = False
    """Whether each row also sees the first of its keys, up to its traced `prefix_lengths`."""
    alibi: bool = False
    """Whether `slopes[head] * (key - query)` is added."""
    bias: bool = False
    """Whether a learned `[1, q_heads, seq, seq]` is added, whose gradient is part of the step."""
    dropout: float = 0.0
    dtype: str = "bfloat16"
    forward_only: bool = False
    page_size: int | None = None
    """Keys and values then lie in shuffled pages, and the queries are each row's last tokens."""
    queries: tuple[int, ...] | None = None
    """For a ragged batch: each row's count, which is at most `seq`. They repeat down the rows."""
    is_latent: bool = False
    """Whether the values are the keys' first columns."""
    invariant: bool = False
    eight_bits: str = ""
    """The names of those of q, k and v that are stored in e4m3 or, if `is_integer`, in int8."""
    is_integer: bool = False
    by_token: bool = False
    """Whether each token of those has a scale."""
    precision: str | None = None
    spread: float = 1.0
    """The logits' standard deviation."""
    builds_array: bool = False
    """With `as_array`, whether the timed program also builds the mask, as a Flax model does."""
    repeatable: bool = False
    """Whether each library is asked for the same gradients on every run."""
    under_load: bool = False
    """Whether it is timed over unbroken calls, which bring the card to its power limit."""

    @property
    def kv_len(self) -> int:
        return self.kv_seq or self.seq

    @property
    def is_for_flex_attention(self) -> bool:
        """Whether the fixed-function GPU kernels may lack its mask or its scores."""
        return (self.padded or self.prefix or self.alibi) and not self.forward_only

    @property
    def stored_dtypes(self) -> list[str]:
        """Of the output's cotangent, q, k, v and any bias."""
        narrow = "int8" if self.is_integer else "float8_e4m3fn"
        return [narrow if name in self.eight_bits else self.dtype for name in "-qkv-"][: 4 + self.bias]

    def key_lengths(self) -> np.ndarray:
        """int32 `[batch]`."""
        shortest = self.kv_len // 8 if self.padded else self.kv_len
        return np.linspace(shortest, self.kv_len, self.batch).astype(np.int32)

    def query_starts(self) -> np.ndarray:
        """int32 `[batch + 1]`."""
        return np.cumsum((0, *np.resize(self.queries or self.seq, self.batch)), dtype=np.int32)

    def page_table(self) -> np.ndarray:
        """int32 `[batch, pages_per_row]`."""
        count = self.batch * self.kv_len // (self.page_size or self.kv_len)
        return np.random.default_rng(0).permutation(count).astype(np.int32).reshape(self.batch, -1)

    def prefix_lengths(self) -> np.ndarray:
        """int32 `[batch]`."""
        return np.linspace(self.seq // 8, self.seq // 2, self.batch).astype(np.int32) * self.prefix

    def slopes(self) -> np.ndarray:
        return 2 ** (-8 * np.arange(1, self.q_heads + 1, dtype=np.float32) / self.q_heads)

    def segment_ids(self) -> np.ndarray | None:
        """int32 `[batch, seq]`."""
        if self.documents is None:
            return None
        row = np.repeat(np.arange(len(self.documents), dtype=np.int32), self.documents)
        return np.tile(row, (self.batch, 1))

    @property
    def live_pairs(self) -> int:
        """Unmasked (query, key) pairs over all batch rows and heads."""
        if self.page_size:
            counts = np.diff(self.query_starts()).astype(np.int64)
            return int((counts * self.key_lengths() - counts * (counts - 1) // 2).sum()) * self.q_heads
        total, keys, prefixes = 0, self.key_lengths()[:, None], self.prefix_lengths()[:, None]
        for length in self.documents or (self.seq,):
            seen = np.arange(1, length + 1) if self.causal else np.full(length, self.kv_seq or length)
            seen = np.maximum(np.minimum(seen, self.window or self.kv_len), prefixes)
            total += int(np.minimum(seen, keys).sum())
        return total * self.q_heads

    def flops(self, *, backward: bool) -> float:
        """Useful work of the forward pass, or of both passes."""
        return 2 * (self.head_dim + self.head_dim_v) * self.live_pairs * (3.5 if backward else 1)


def _call(
    batch: int, seq: int, heads: tuple[int, int], dim: int, causal: bool = False, **more: Any
) -> Workload:
    return Workload(batch, seq, *heads, dim, more.pop("head_dim_v", dim), causal, **more)


WORKLOADS = {
    "llama-causal": _call(2, 8192, (32, 8), 128, causal=True),
    "dit-full": _call(4, 4096, (16, 16), 128),
    "gpt2-d64": _call(16, 2048, (16, 16), 64, causal=True),
    "mla-192": _call(1, 8192, (32, 32), 192, head_dim_v=128, causal=True),
    "gemma3-window": _call(1, 32768, (32, 16), 128, causal=True, window=1024),
    "gemma2-softcap": _call(2, 8192, (16, 8), 256, causal=True, window=4096, soft_cap=50.0),
    "oss-window": _call(4, 8192, (64, 8), 64, causal=True, window=128),
    "packed-docs": _call(
        2,
        16384,
        (32, 8),
        128,
        causal=True,
        documents=(412, 1873, 96, 3310, 745, 228, 1502, 611, 4097, 333, 1290, 57, 880, 950),
    ),
}
"""The suite."""

NEIGHBOURS = {
    "causal-3k": Workload(4, 3072, 24, 4, 128, 128),
    "causal-32k": Workload(1, 32768, 8, 2, 128, 128),
    "window-512": Workload(2, 16384, 16, 4, 128, 128, window=512),
    "short-docs": Workload(2, 8192, 16, 16, 128, 128, documents=(300, 724, 90, 1210, 512, 60, 1200) * 2),
}
"""Shapes that no default table holds, to show that the gains are general."""

MODELS = {
    "vit-197": _call(256, 197, (12, 12), 64),
    "siglip-72": _call(64, 729, (16, 16), 72),
    "whisper-1500": _call(16, 1500, (20, 20), 64),
    "sd-cross-77": _call(32, 4096, (10, 10), 64, kv_seq=77),
    "sd-self-40": _call(8, 4096, (8, 8), 40),
    "wan-32760": _call(1, 32760, (12, 12), 128),
    "qwen-28-4": _call(2, 4096, (28, 4), 128, causal=True),
    "phi-96": _call(4, 4096, (32, 32), 96, causal=True),
    "gemma-mqa-256": _call(2, 8192, (8, 1), 256, causal=True),
    "one-row-2k": _call(1, 2048, (14, 2), 64, causal=True),
    "short-256": _call(128, 256, (16, 16), 64, causal=True),
    "bert-padded": _call(64, 512, (16, 16), 64, padded=True),
    "flax-causal": _call(4, 4096, (16, 16), 128, causal=True, as_array=True),
    "prefix-lm": _call(4, 4096, (16, 4), 128, causal=True, prefix=True),
    "alibi": _call(4, 4096, (16, 16), 128, causal=True, alibi=True),
    "t5-bias": _call(16, 1024, (16, 16), 64, bias=True),
    "bert-dropout": _call(64, 512, (16, 16), 64, dropout=0.1),
    "dim-512": _call(1, 8192, (8, 2), 512, causal=True),
    "float32": _call(4, 2048, (16, 16), 64, causal=True, dtype="float32"),
    "decode-1x64k": _call(1, 1, (32, 8), 128, kv_seq=65536, forward_only=True),
    "decode-64x4k": _call(64, 1, (32, 8), 128, kv_seq=4096, forward_only=True),
    "decode-ragged": _call(64, 1, (32, 8), 128, kv_seq=8192, forward_only=True, padded=True),
}
"""The attention calls of real models."""


def _paged(
    batch: int, seq: int, kv_seq: int, page_size: int, heads: tuple[int, int] = (32, 8), **more: Any
) -> Workload:
    more = {"dim": 128, "padded": True, "causal": True, "forward_only": True} | more
    return _call(batch, seq, heads, kv_seq=kv_seq, page_size=page_size, **more)


_LATENT: dict[str, Any] = {"dim": 576, "head_dim_v": 512, "is_latent": True, "padded": False}
GENERATION = {
    "paged-16": _paged(64, 1, 8192, 16),
    "paged-128": _paged(64, 1, 8192, 128),
    "paged-one-row": _paged(1, 1, 65536, 64, padded=False),
    "paged-draft-4": _paged(32, 4, 8192, 64, (28, 4)),
    "paged-prefill": _paged(4, 2048, 8192, 128, padded=False),
    "paged-mixed": _paged(64, 512, 8192, 128, queries=(1, 1, 1, 1, 1, 1, 1, 512)),
    "mla-16": _paged(64, 1, 4096, 64, (16, 1), **_LATENT),
    "mla-128": _paged(64, 1, 4096, 64, (128, 1), **_LATENT),
}
"""Calls on a paged cache."""
