"""A splash kernel passed through `shard_map` with its `manual_sharding_spec`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding

import splash_attn
from splash_attn import CausalMask, ChunkedCausalMask, LocalMask, MultiHeadMask, SegmentIds
from splash_attn.masks.pattern import Band
from splash_attn.sharding import batch_and_heads
from tests import helpers
from tests.api import support

SHAPE = (256, 256)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def sharding(*spec):
    return NamedSharding(
        Mesh(np.array(jax.devices("cpu")[:4]).reshape(2, 2), ("heads", "rows")), jax.P(*spec)
    )


def reordered():
    mask = LocalMask(SHAPE, (100, 0), 0)
    mask.q_sequence = np.roll(mask.q_sequence, 64)
    return mask


def two_windows():
    return LocalMask(SHAPE, (9, 0), 0) | LocalMask(SHAPE, (9, 0), -150)


MASKS = {
    "band": lambda: MultiHeadMask([CausalMask(SHAPE)] * 4),
    "one head": lambda: MultiHeadMask([reordered()]),
    "intervals": lambda: MultiHeadMask(
        [CausalMask(SHAPE), reordered(), ChunkedCausalMask(SHAPE, 50), CausalMask(SHAPE, -140)]
    ),
    "stored": lambda: MultiHeadMask([CausalMask(SHAPE)] * 2 + [two_windows()] * 2),
    "bitmap": lambda: splash_attn.make_random_mask(SHAPE, 0.5, 0)[None],
    "traced": lambda: jnp.asarray(np.random.default_rng(0).random((4, *SHAPE)) < 0.5),
}


@pytest.mark.parametrize("backend", ["xla", slow("tpu")])
@pytest.mark.parametrize(
    "name", [slow("band"), "intervals", "stored", slow("one head"), slow("bitmap"), slow("traced")]
)
def test_heads_and_queries_are_sharded(name, backend):
    mask, by_query, ids = MASKS[name](), sharding("heads", "rows"), np.arange(256, dtype=np.int32) // 200
    kernel = splash_attn.make_splash_mha(
        mask, head_shards=2, q_seq_shards=2, **support.Route(backend).options
    )
    by_key, id_specs = jax.P("heads"), SegmentIds(jax.P("rows"), jax.P())
    specs = (kernel.manual_sharding_spec(by_query), by_query.spec, by_key, by_key, id_specs)
    sharded = jax.shard_map(
        lambda kernel, *args: kernel(*args), mesh=by_query.mesh, in_specs=specs, out_specs=by_query.spec
    )

    def attend(*arrays):
        return sharded(kernel, *(x[0].swapaxes(0, 1) for x in arrays), SegmentIds(ids, ids)).swapaxes(0, 1)[
            None
        ]

    allowed = np.asarray(mask[:, :, :]) & (ids[:, None] == ids)
    arrays = support.qkv(256, heads=4, kv_heads=2, dim=16)
    helpers.assert_matches(attend, lambda *arrays: support.plain(*arrays, allowed)[0], *arrays)


def test_a_band_stays_static_through_jit_and_head_shards(monkeypatch):
    patterns, attend = [], batch_and_heads.attend
    monkeypatch.setattr(
        batch_and_heads,
        "attend",
        lambda inputs, *rest: patterns.append(inputs.pattern) or attend(inputs, *rest),
    )
    kernel = splash_attn.make_splash_mha(MASKS["band"](), head_shards=2, q_seq_shards=1)
    by_head, q = sharding("heads"), jax.ShapeDtypeStruct((4, 256, 16), jnp.float32)

    def call(kernel, q):
        return kernel(q, q, q)

    def sharded(function, *specs):
        return jax.shard_map(function, mesh=by_head.mesh, in_specs=specs, out_specs=by_head.spec)

    jax.eval_shape(jax.jit(call), kernel, q)
    jax.eval_shape(sharded(call, kernel.manual_sharding_spec(by_head), by_head.spec), kernel, q)
    jax.eval_shape(sharded(functools.partial(call, kernel), by_head.spec), q)
    assert [(pattern.is_band, pattern.band) for pattern in patterns] == [(True, Band(high=0))] * 3


def test_a_kernel_left_whole_while_its_queries_are_cut_is_refused():
    kernel = splash_attn.make_splash_mha(MASKS["band"](), head_shards=1, q_seq_shards=2)
    by_row, q = sharding(None, "rows"), jax.ShapeDtypeStruct((4, 256, 16), jnp.float32)
    sharded = jax.shard_map(
        kernel, mesh=by_row.mesh, in_specs=(by_row.spec, jax.P(), jax.P()), out_specs=by_row.spec
    )
    with pytest.raises(ValueError, match="manual_sharding_spec"):
        jax.eval_shape(sharded, q, q, q)


def test_impossible_shardings_are_refused():
    three_heads = MultiHeadMask([CausalMask(SHAPE)] * 3)
    with pytest.raises(ValueError, match="head_shards=2 must divide the mask's 3 heads"):
        splash_attn.make_splash_mha(three_heads, head_shards=2, q_seq_shards=1)
    kernel = splash_attn.make_splash_mha_single_device(three_heads)
    with pytest.raises(ValueError, match="evenly"):
        kernel.manual_sharding_spec(sharding("heads", None))
    with pytest.raises(ValueError, match="not keys"):
        kernel.manual_sharding_spec(sharding(None, None, "rows"))
