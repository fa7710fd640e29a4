"""Inputs that must be refused clearly, and masks too long to visit pair by pair."""

import re
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from splash_attn import BlockSizes, CausalMask, ChunkedCausalMask, LocalMask, MultiHeadMask
from splash_attn.masks import schedule
from splash_attn.masks.lowering import to_pattern
from tests.api import support
from tests.api.support import qkv


@support.on_each_route
@pytest.mark.parametrize(
    "mask",
    [
        CausalMask((64, 128)),
        MultiHeadMask([CausalMask((128, 128))] * 3),
        np.ones((3, 128, 128), bool),
        np.ones((128, 64), bool),
    ],
    ids=["length", "heads", "array heads", "array length"],
)
def test_mask_of_the_wrong_shape(route, mask):
    with pytest.raises(ValueError, match=r"^mask") as error:
        route(*qkv(128), mask)
    assert str(mask.shape)[1:] in str(error.value) and "2, 128, 128)" in str(error.value)


@support.on_each_route
def test_float_mask(route):
    with pytest.raises(TypeError, match=r"^mask.*float32.*128, 128"):
        route(*qkv(128), jnp.ones((128, 128)))


@support.on_each_route
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cap": 0.0}, "logits_soft_cap must be positive"),
        ({"cap": -30}, "logits_soft_cap must be positive"),
        ({"sinks": np.ones(4)}, r"sinks must have shape \(3,\)"),
        (
            {"k": np.ones((1, 8, 2, 64), jnp.bfloat16), "v": np.ones((1, 8, 2, 64), jnp.bfloat16)},
            "3 heads.*multiple.*2",
        ),
        ({"v": np.ones((1, 8, 3, 64), np.float16)}, "one dtype.* v(alue)? is float16"),
    ],
)
def test_wrong_arguments_are_named(route, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message) as error:
        route(**dict(zip("qkv", qkv(8, heads=3), strict=True)) | arguments)
    assert len(str(error.value)) < 200


@pytest.mark.parametrize("size", [0, -128, 100])
def test_impossible_block_size(size):
    with pytest.raises(ValueError, match=r"block_kv=.* must be .*try block_kv=128"):
        BlockSizes(128, size)


@pytest.mark.parametrize("entry", ["dot_product", "splash"])
def test_block_too_large_for_a_tpu(entry):
    def trace(sizes):
        arrays = [jax.ShapeDtypeStruct((1, 65536, 1, 128), jnp.bfloat16)] * 3
        jax.jit(lambda *arrays: support.Route("tpu", entry)(*arrays, block_sizes=sizes)).lower(*arrays)

    with pytest.raises(ValueError, match="VMEM") as error:
        trace(BlockSizes(32768, 32768))
    offered = re.findall(r"(block_\w+)=(\d+)", str(error.value).lower().rpartition("try")[2])
    trace(BlockSizes(**{"block_q": 32768, "block_kv": 32768} | {name: int(size) for name, size in offered}))


LONG, HEADS = (2**20, 2**20), (16384, 16384)


@pytest.mark.parametrize(
    "build",
    [
        lambda: CausalMask(LONG),
        lambda: LocalMask(LONG, (4095, 0), 0),
        lambda: MultiHeadMask([CausalMask(LONG) & LocalMask(LONG, (4095, 4095), 0)] * 32),
        lambda: ChunkedCausalMask(LONG, 8192),
        lambda: MultiHeadMask([LocalMask(HEADS, (256 * head, 0), 0) for head in range(32)]),
    ],
    ids=["causal", "window", "causal and window", "chunked", "32 windows"],
)
def test_long_schedules_are_quick(build):
    started = time.process_time()
    pattern = to_pattern(build())
    by_query, by_key = (
        schedule.schedule_by_query(pattern, 512, 512),
        schedule.schedule_by_key(pattern, 512, 512),
    )
    assert time.process_time() - started < 2
    np.testing.assert_array_equal(by_query.live_tiles, by_key.live_tiles)
    assert by_query.live_tiles.min() >= pattern.q_len // 512
