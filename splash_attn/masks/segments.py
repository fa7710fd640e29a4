"""Segment ids as the kernels take them: int32, of which none is special."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from splash_attn.masks.pattern import SegmentIds
from splash_attn.masks.tiles import unfolded
from splash_attn.support.axes import Array
from splash_attn.support.varying import replicated

_LOWEST = np.iinfo(np.int32).min


def as_int32(q: Array, kv: Array, split_over: Any = ()) -> SegmentIds:
    """Ids that are equal exactly where these are. They are `[batch or 1, 1, length]`, of any integer dtypes.

    Inside a `shard_map`, `split_over` names the mesh axes whose shards must agree on the numbering.
    """
    if all(map(_fits_int32, (q, kv))) or q.dtype == kv.dtype == np.uint32:
        return SegmentIds(jnp.asarray(q.astype(np.int32)), jnp.asarray(kv.astype(np.int32)))
    batch = jnp.broadcast_shapes(q.shape[:1], kv.shape[:1])
    words = [jnp.broadcast_to(_words(ids), (2, *batch, *ids.shape[1:])) for ids in (q, kv)]
    own = unfolded(jnp.concatenate(words, axis=-1))
    if not split_over:
        ranks = _ranks(*own)
    else:
        ranks = _ranks(*jax.lax.all_gather(own, split_over, axis=3, tiled=True))
        first = jax.lax.axis_index(split_over) * own.shape[3]
        ranks = jax.lax.dynamic_slice_in_dim(ranks, first, own.shape[3], axis=2)
    return SegmentIds(*jnp.split(ranks, [q.shape[2]], axis=2))


def hidden_by(mask: Array, q_len: int, kv_len: int, segments: SegmentIds | None) -> SegmentIds:
    """Says in segment ids what a mask of keys alone, or of queries alone, says.

    A hidden token gets an id that the other side lacks. At an end of int32's range, its tiles are skipped.
    """
    q, kv = segments or (jnp.zeros((1, 1, length), jnp.int32) for length in (q_len, kv_len))
    if mask.shape[2] == 1:
        return SegmentIds(q, jnp.where(mask[:, :, 0, :], kv, _lowest_absent(q) if segments else _LOWEST))
    return SegmentIds(jnp.where(mask[:, :, :, 0], q, ~(_lowest_absent(~kv) if segments else _LOWEST)), kv)


def _fits_int32(ids: Array) -> bool:
    return np.can_cast(ids.dtype, np.int32) or (
        isinstance(ids, np.ndarray) and np.array_equal(ids, ids.astype(np.int32))
    )


def _words(ids: Array) -> jax.Array:
    """The high and the low half of each id. Without `jax_enable_x64`, only NumPy can hold the whole."""
    if isinstance(ids, np.ndarray) or ids.dtype.itemsize == 8:
        high = ids.astype(np.int64) >> 32
    else:
        high = -(ids < 0).astype(np.int32)
    return replicated(jnp.stack([high.astype(np.int32), ids.astype(np.int32)]))


def _ranks(high: jax.Array, low: jax.Array) -> jax.Array:
    """Numbers each row's distinct ids 0, 1, 2 and so on, which also lets the most tiles be skipped."""
    places = jnp.broadcast_to(jnp.arange(low.shape[-1], dtype=jnp.int32), low.shape)
    high, low, places = jax.lax.sort((high, low, places), num_keys=2)
    is_new = (high != jnp.roll(high, 1, -1)) | (low != jnp.roll(low, 1, -1))
    return jax.lax.sort((places, jnp.cumsum(is_new, -1, jnp.int32)), num_keys=1)[1]


def _lowest_absent(ids: jax.Array) -> jax.Array:
    """For each row. It is negative, since no row has 2^31 tokens."""
    if (sharding := jax.typeof(ids).sharding).spec[2] is not None:
        ids = jax.reshard(ids, sharding.update(spec=jax.P(*sharding.spec[:2])))
    present = jax.lax.sort(jnp.minimum(unfolded(ids), 0), is_stable=False)
    after_last = jnp.pad(present + 1, [(0, 0), (0, 0), (1, 0)], constant_values=_LOWEST)
    following = jnp.pad(present, [(0, 0), (0, 0), (0, 1)])
    return jnp.where(after_last < following, after_last, 0).min(-1, keepdims=True)
