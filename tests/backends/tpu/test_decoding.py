"""The forward kernel on a cache that is read where it lies: in the interpreters, lowered and compiled."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splash_attn
from splash_attn import BlockSizes
from splash_attn.backends import tpu
from splash_attn.backends.tpu import decoding
from splash_attn.backends.tpu.cache import ROW_HEADER, Cache
from splash_attn.backends.tpu.tiling import Tiling
from splash_attn.compat import jax_paged
from splash_attn.core.backend import Problem, Settings
from splash_attn.masks.pattern import Band, Lengths, Pattern
from tests import helpers
from tests.api import generation
from tests.api.support import equations
from tests.backends.gpu.test_paged import Call
from tests.backends.tpu.test_compile import compile_step, lower_step, on_each_chip

GROUPED = {"q_heads": 4, "kv_heads": 2, "head_dim": 128}
SMALL = BlockSizes(128, 256)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def forward(inputs):
    sizes = tpu.resolve_block_sizes(SMALL, None, Problem.of(inputs), "v6e")
    return helpers.quick_jit(
        lambda x: tpu.forward(x, Settings(sizes, "v6e", True, is_training=False)), inputs
    )


@pytest.mark.parametrize(
    "call",
    [
        Call(3, (600, 40), 64, GROUPED | {"sinks": True}, window=270),
        slow(Call(1, (300, 0), 16, GROUPED | {"dtype": jnp.float32}, "interleaved")),
        slow(Call(2, (300, 2), 128, GROUPED, "interleaved")),
        slow(Call(1, (1030, 513), 512, GROUPED, "heads first", 400)),
        slow(Call(140, (400, 140), 128, {"q_heads": 3, "head_dim": 64})),
        slow(Call(1, (300, 7), 128, {"kv_heads": 1, "head_dim": 192, "head_dim_v": 128}, "latent")),
    ],
)
def test_each_layout_of_pages(call):
    dense, paged = call.inputs()
    helpers.assert_passes_accurate(dense, forward(paged))


@pytest.mark.parametrize(
    ("shape", "fields"),
    [
        (GROUPED, {"lengths": Lengths(np.int32([[2], [1]]), np.int32([[590], [77]]))}),
        slow(GROUPED | {"head_dim": 72, "dtype": jnp.float16}, {"band": Band(300, 590)}),
        slow({"q_heads": 3, "kv_heads": 1, "head_dim": 256, "returns_max_logit": True}, {}),
    ],
)
def test_a_dense_cache_with_nan_past_its_lengths(shape, fields):
    clean = helpers.random_inputs(Pattern(2, 600, **fields), batch=2, **shape)
    clean = jax.tree.map(jnp.asarray, clean)
    is_used = (np.arange(600) < fields.get("lengths", Lengths(kv=np.int32([[600]]))).kv)[:, None, :, None]
    k, v = (jnp.where(is_used, x, jnp.nan) for x in clean[1:3])
    sizes = tpu.resolve_block_sizes(None, None, Problem.of(clean), "v6e")
    settings = Settings(
        dataclasses.replace(sizes, block_kv=256, block_kv_compute=256), "v6e", True, is_training=False
    )
    found = helpers.quick_jit(lambda x: tpu.forward(x, settings), clean._replace(k=k, v=v))
    helpers.assert_passes_accurate(clean, found)


@pytest.mark.slow
def test_a_mask_for_each_head_and_more_rows_than_smem_can_list(monkeypatch):
    monkeypatch.setattr(decoding, "_TABLE_WORDS", 20)
    call = generation.Call((300, 5, 0, 129, 200), 1, 128, dims=(128, 128), has_sinks=True)
    arrays, by_head = call.arguments(), lambda batch, head, q, kv: kv >= head + batch
    found, expected = (
        helpers.quick_jit(call.function(mask_mod=by_head, interpret=interpret), arrays)
        for interpret in (True, False)
    )
    np.testing.assert_allclose(found[1], expected[1], rtol=1e-5)
    np.testing.assert_allclose(np.float32(found[0]), np.float32(expected[0]), atol=2**-6)


def test_a_row_copies_only_the_pages_that_it_reads():
    _, inputs = Call(1, (1000, 700), 16, GROUPED, window=400).inputs()
    table = Cache.of(inputs, SMALL).table(Tiling(Problem.of(inputs), 128, 256, 128, 256, 4))
    for length, row in zip((1000, 700), np.asarray(table), strict=True):
        first, last = length - 400, length - 1
        steps = row[ROW_HEADER:].reshape(-1, 16)[first // 256 : last // 256 + 1]
        assert 16 + (steps[1:] != steps[:-1]).sum() == last // 16 - first // 16 + 1


def test_decoding_packs_each_group_and_copies_no_dense_cache():
    q, k = (
        jax.ShapeDtypeStruct((4, length, heads, 128), jnp.bfloat16) for length, heads in ((1, 32), (4000, 8))
    )

    def attend(q, k, v, lengths):
        return splash_attn.dot_product_attention(q, k, v, key_value_seq_lengths=lengths, interpret=True)

    made = [*equations(jax.make_jaxpr(attend)(q, k, k, jnp.zeros(4, int)).jaxpr)]
    (kernel,) = (each for each in made if each.primitive.name == "pallas_call")
    assert [x.aval.shape for x in kernel.invars if x.aval.dtype == q.dtype] == [
        (4, 8, 128, 128),
        *[k.shape] * 4,
    ]
    # The entry point's transposition and the back end's cancel.
    assert {each.primitive.name for each in made for x in each.outvars if x.aval.size >= k.size} == {
        "transpose"
    }


def paged(queries, heads, dim=128, *, page_size=64, dim_v=None, is_ragged=False, **options):
    def attend(q, pool, numbers):
        table, starts = numbers.astype(int), numbers[0, :5].astype(int) if is_ragged else None
        values = None if dim_v else pool
        return splash_attn.paged_attention(
            q, pool, values, table, table[:, 0], query_starts=starts, head_dim_v=dim_v, **options
        )

    return attend, (*[4] * (not is_ragged), queries, heads[0], dim), (99, page_size, heads[1], dim), (4, 40)


def dense(heads, dim):
    def attend(q, k, lengths):
        return splash_attn.dot_product_attention(q, k, k, key_value_seq_lengths=lengths.astype(int))

    return attend, (4, 1, heads[0], dim), (4, 3000, heads[1], dim), (4,)


def heads_first(q, pool, numbers):
    table = numbers.astype(int)
    return jax_paged.paged_attention(q, pool, pool, table[:, 0], table, pages_per_compute_block=4)


def interleaved(q, pool, numbers):
    table = numbers.astype(int)
    return jax_paged.ragged_paged_attention(q, pool, table[:, 0], table, table[0, :5], table[0, :1])


CALLS = {
    "small pages": paged(1, (8, 2), page_size=16, sinks=np.zeros(8), local_window_size=(900, 0)),
    "ragged": paged(200, (4, 2), is_ragged=True, invariant=True, score_mod=generation.alibi_by_row),
    "prefill": paged(600, (2, 2), page_size=512),
    "odd heads": paged(1, (9, 3), 64),
    "a mask for each head": paged(1, (2, 2), mask_mod=lambda batch, head, q, kv: kv >= head),
    "latent": paged(1, (16, 1), 576, dim_v=512),
    "heads first": (heads_first, (4, 4, 256), (2, 99, 128, 256), (4, 40)),
    "interleaved": (interleaved, (70, 4, 128), (99, 128, 4, 128), (4, 40)),
    "dense": dense((8, 4), 128),
    "dense, seq minor": dense((4, 2), 64),
}


@pytest.mark.parametrize(("chip", "build_step", "name"), list(on_each_chip(zip(CALLS))))
def test_lowers_and_compiles(chip, build_step, name):
    build_step(chip, *CALLS[name], differentiated=False)


@pytest.mark.parametrize(
    "build_step", [slow(lower_step), pytest.param(compile_step, marks=pytest.mark.libtpu)]
)
def test_float32_pages_lower_and_compile(build_step):
    build_step("v5e", *paged(1, (4, 2)), dtype=jnp.float32, differentiated=False)
