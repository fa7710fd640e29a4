"""Calls on a paged cache, with NaN and nonsense wherever they may be, and plain attention to check them."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import splash_attn
from tests import helpers
from tests.plain import plain_attention


def alibi_by_row(score, batch, head, q, kv):
    return score + (head + batch + 1) * (kv - q) / 64


def skips_by_row(batch, head, q, kv):
    return ((kv + batch) % 5 != 0) | (kv == q)


@dataclasses.dataclass(frozen=True)
class Call:
    lengths: tuple[int, ...]
    queries: int | tuple[int, ...]
    """One number for a rectangular batch."""
    page_size: int = 16
    heads: tuple[int, int] = (4, 2)
    dims: tuple[int, int] = (64, 64)
    is_latent: bool = False
    dtype: str = "bfloat16"
    spare_tokens: int = 0
    has_sinks: bool = False
    options: dict = dataclasses.field(default_factory=dict)

    @classmethod
    def drawn(cls, seed, *, longest=300, dtypes=("bfloat16", "float16")):
        rng = np.random.default_rng(seed)

        def pick(*choices):
            return choices[rng.integers(len(choices))]

        batch, page_size, is_ragged = pick(1, 2, 3, 5, 9), pick(16, 16, 32, 64, 128, 256), seed % 2
        most = pick(1, 4, 40, longest // 2, longest)
        queries = tuple(pick(0, 1, 1, most, int(rng.integers(most + 1))) for _ in range(batch))
        queries = queries if is_ragged else pick(1, 1, 3, most)
        ends = (pick(0, page_size, *map(int, rng.integers(longest, size=3))) for _ in range(batch))
        lengths = tuple(
            end + n * pick(0, 1, 1, 1)
            for end, n in zip(ends, np.broadcast_to(queries, batch).tolist(), strict=True)
        )
        is_latent, is_causal = pick(True, False, False, False), pick(True, True, True, False)
        options = {
            "is_causal": is_causal,
            "local_window_size": pick(None, None, (int(rng.integers(longest // 2)), pick(0, 7, None))),
            "logits_soft_cap": pick(None, None, None, 4.0),
            "score_mod": pick(None, None, None, alibi_by_row),
            "mask_mod": pick(None, None, None, skips_by_row),
            "invariant": pick(False, False, False, True),
        }
        heads = pick((1, 1), (3, 3), (4, 2), (8, 2), (7, 1), (16, 1))
        dims = pick((192, 128), (80, 64)) if is_latent else pick((64, 64), (128, 128), (128, 128), (96, 64))
        spare = is_ragged * pick(1, 1, 50)
        return cls(
            lengths,
            queries,
            page_size,
            heads,
            dims,
            is_latent,
            pick(*dtypes),
            spare,
            pick(True, False, False),
            options,
        )

    @property
    def is_ragged(self):
        return isinstance(self.queries, tuple)

    @property
    def counts(self):
        return np.broadcast_to(self.queries, len(self.lengths))

    @property
    def offsets(self):
        return np.array(self.lengths) - self.counts

    @functools.cached_property
    def dense(self):
        """q, k and v as `[batch, seq, heads, dim]`, padded with numbers."""
        batch, capacity = len(self.lengths), (max(self.lengths) // self.page_size + 1) * self.page_size
        q = helpers.normal(0, (batch, max(*self.counts, 1), self.heads[0], self.dims[0]), self.dtype)
        k, v = (
            helpers.normal(1 + n, (batch, capacity, self.heads[1], self.dims[n]), self.dtype) for n in (0, 1)
        )
        return q, k, k[..., : self.dims[1]] if self.is_latent else v

    @property
    def sinks(self):
        return helpers.normal(3, self.heads[:1]) if self.has_sinks else None

    def by_token(self, rows, padding):
        """`[batch, q_len, ...]` as the call's queries lie."""
        if not self.is_ragged:
            return np.asarray(rows)
        parts = [row[:count] for row, count in zip(np.asarray(rows), self.counts, strict=True)]
        return np.concatenate([*parts, np.full((self.spare_tokens, *rows.shape[2:]), padding, rows.dtype)])

    def arguments(self):
        """Those of `paged_attention` that are arrays."""
        (q, k, v), rng = self.dense, np.random.default_rng(0)
        left = (self.options.get("local_window_size") or [None])[0]
        keys = np.arange(k.shape[1])
        is_read = (keys < np.array(self.lengths)[:, None]) & (self.counts[:, None] > 0)
        is_read &= True if left is None else keys >= self.offsets[:, None] - left
        table, pools = in_pages([k, v], is_read, self.page_size, rng)
        found = {
            "query": self.by_token(q, np.nan),
            "key_pages": pools[0],
            "page_table": table,
            "sinks": self.sinks,
        }
        found |= {"value_pages": None if self.is_latent else pools[1], "lengths": np.int32(self.lengths)}
        return found | {"query_starts": np.int32([0, *np.cumsum(self.counts)]) if self.is_ragged else None}

    def function(self, **options):
        options |= {"head_dim_v": self.dims[1], "return_residual": True}
        return lambda arrays: splash_attn.paged_attention(**arrays, **self.options | options)

    def plain(self, q, k, v, sinks):
        options, offsets = self.options, self.offsets
        row, _, query, key = np.indices((len(q), 1, q.shape[1], k.shape[1]), sparse=True)
        distance, (left, right) = key - query - offsets[row], options.get("local_window_size") or (None, None)
        allowed = (key < np.array(self.lengths)[row]) & (
            (distance <= 0) | (not options.get("is_causal", True))
        )
        allowed &= (left is None or distance >= -left) & (right is None or distance <= right)
        if mask_mod := options.get("mask_mod"):
            allowed &= mask_mod(row, 0, query + offsets[row], key)
        scoring = {"cap": options.get("logits_soft_cap"), "score_mod": options.get("score_mod")}
        return plain_attention(q, k, v, allowed, sinks, query_offset=offsets, **scoring)[:2]

    def check(self, found):
        """The accuracy bar, on the output and the logsumexp."""
        plain, exact = helpers.plain_and_exact(self.plain, (*self.dense, self.sinks), None)
        for number, (name, padding) in enumerate([("out", 0), ("logsumexp", -np.inf)]):
            expected = (self.by_token(x["outputs"][number], padding) for x in (plain, exact))
            helpers.assert_meets_bar(found[number], *expected, name)

    def run_and_check(self, **options):
        self.check(helpers.quick_jit(self.function(**options), self.arguments()))


def in_pages(arrays, is_read, page_size, rng):
    """A table, and a pool of shuffled pages for each `[batch, seq, heads, dim]`."""
    count = is_read.size // page_size
    numbers, pools = rng.permutation(count + 2)[:count], []
    for array in map(np.asarray, arrays):
        pools.append(np.full((count + 2, page_size, *array.shape[2:]), np.nan, array.dtype))
        pools[-1][numbers] = np.where(is_read[..., None, None], array, np.nan).reshape(
            count, *pools[-1].shape[1:]
        )
    nonsense = rng.choice([-1, 2**31 - 1, -(2**31), count + 2, 0], count)
    table = np.where(is_read.reshape(count, page_size).any(1), numbers, nonsense)
    return np.int32(table).reshape(len(is_read), -1), pools


def assert_same_bits_everywhere(length, heads, dim, options, dtype="bfloat16", steps=slice(None)):
    """In training, in chunked prefill and in decoding, dense or paged, alone or in a batch."""
    options = options | {"is_causal": True, "invariant": True, "return_residual": True}
    capacity = -(-length // 256) * 256
    q, k, v = (helpers.normal(n, (3, capacity, heads[n > 0], dim), dtype) for n in range(3))
    q *= 3

    def train(*arrays):
        outputs, pull_back = jax.vjp(functools.partial(splash_attn.dot_product_attention, **options), *arrays)
        return outputs, pull_back(outputs)

    train = jax.jit(train)
    (expected, gradients), (_, again) = (
        jax.device_get(train(*(x[:, :length] for x in (q, k, v)))) for _ in range(2)
    )
    jax.tree.map(np.testing.assert_array_equal, gradients, again)

    def paged(ends, counts, page_size):
        is_read = np.arange(capacity) < np.array(ends)[:, None]
        table, pools = in_pages(
            [x[: len(ends)] for x in (k, v)], is_read, page_size, np.random.default_rng(0)
        )
        each = np.broadcast_to(counts, len(ends))
        rows, places = (
            np.repeat(np.arange(len(ends)), each),
            np.concatenate([*map(np.arange, ends - each, ends)]),
        )
        starts = None if np.isscalar(counts) else np.int32([0, *np.cumsum(counts)])
        at = (rows, places) if starts is not None else tuple(x.reshape(len(ends), -1) for x in (rows, places))
        attend = jax.jit(functools.partial(splash_attn.paged_attention, **options))
        return at, attend(np.asarray(q)[at], *pools, table, np.int32(ends), query_starts=starts)

    def dense_cache(position):
        attend, at = (
            jax.jit(functools.partial(splash_attn.dot_product_attention, **options)),
            np.s_[:, position, None],
        )
        return at, attend(q[at], k, v, query_offset=jnp.int32(position))

    def padded_by_segments():
        ids, kept = np.arange(capacity)[None] < length - 30, np.s_[:1, : length - 30]
        attend = jax.jit(functools.partial(splash_attn.dot_product_attention, **options))
        return kept, [x[kept] for x in attend(q[:1], k[:1], v[:1], segment_ids=ids)]

    every_step = [
        functools.partial(paged, (length, 200, length - 3), (1, 150, 37), 32),
        functools.partial(paged, (length - 1,), 1, 16),
        functools.partial(paged, (length, 17, 129), 1, 128),
        functools.partial(paged, (length - 50, length), 140, 256),
        functools.partial(dense_cache, length - 7),
        padded_by_segments,
    ]
    for step in every_step[steps]:
        at, found = step()
        for actual, whole in zip(found, expected, strict=True):
            np.testing.assert_array_equal(actual, whole[at], err_msg=str(step))
