"""`paged_attention` against plain attention, and under JAX's transformations."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splash_attn
from tests.api.generation import Call, alibi_by_row, skips_by_row
from tests.backends.gpu.test_interpreted import needs_interpreter

MIXED = Call((70, 5, 0, 33), (1, 5, 0, 20), heads=(8, 2), dims=(32, 32), spare_tokens=3)
DECODING = Call((70, 0, 16, 33), 1, heads=(8, 2), dims=(32, 32))


def seeds(quick, count):
    return pytest.mark.parametrize(
        "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= quick)) for n in range(count)]
    )


@seeds(2, 40)
def test_random_calls_on_xla(seed):
    Call.drawn(seed, dtypes=("bfloat16", "float16", "float32")).run_and_check(implementation="xla")


@seeds(1, 24)
def test_random_calls_in_the_interpreted_tpu_kernel(seed):
    call = Call.drawn(201 + seed, longest=400, dtypes=("bfloat16", "bfloat16", "float32"))
    call.run_and_check(implementation="tpu", interpret=True)


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["hopper", "ampere"])
@pytest.mark.parametrize("seed", range(24))
def test_random_calls_on_a_gpu(seed, implementation):
    Call.drawn(seed + 100 * (implementation == "ampere"), longest=1100).run_and_check(
        implementation=implementation
    )


@pytest.mark.slow
@needs_interpreter
@pytest.mark.parametrize("implementation", ["hopper", "ampere"])
def test_a_ragged_batch_in_the_interpreted_gpu_kernels(implementation):
    call = Call((300, 5), (1, 5), heads=(4, 1), spare_tokens=1, options={"local_window_size": (200, 0)})
    call.run_and_check(implementation=implementation, interpret=True)


def test_long_chunks_and_functions_that_read_the_row():
    options = {"score_mod": alibi_by_row, "mask_mod": skips_by_row}
    Call((600, 90), (520, 1), heads=(2, 1), dims=(16, 16), has_sinks=True, options=options).run_and_check()


def test_a_traced_window_for_each_row():
    arrays, sides = MIXED.arguments(), np.array([3, 0, 1, 9])
    found = jax.jit(lambda left: MIXED.function(local_window_size=(left, 0))(arrays))(sides)
    in_window = {"mask_mod": lambda row, head, q, kv: kv >= q - sides[row]}
    dataclasses.replace(MIXED, options=in_window).check(found)


@pytest.mark.slow
def test_an_eager_call_with_arguments_on_the_host():
    MIXED.check(MIXED.function()(MIXED.arguments()))


def test_other_lengths_and_tables_compile_nothing():
    attend = jax.jit(MIXED.function())
    for call in (
        MIXED,
        dataclasses.replace(MIXED, lengths=(30, 79, 2, 1), queries=(26, 1, 1, 1), spare_tokens=0),
    ):
        call.check(attend(call.arguments()))
    assert attend._cache_size() == 1


def test_traced_entries_out_of_range_read_only_the_pool():
    pool, q = jnp.ones((3, 16, 1, 8)), jnp.ones((2, 1, 1, 8))
    table, lengths = jnp.array([[2**31 - 1, -5], [3, -(2**31)]]), jnp.array([2**31 - 1, 20])
    np.testing.assert_allclose(
        jax.jit(splash_attn.paged_attention)(q, pool, pool, table, lengths), q, rtol=1e-6
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_xla_copies_no_pool(dtype):
    if dtype == "bfloat16" and jax.__version_info__ < (0, 11, 1):
        pytest.skip("on a CPU, this release widens any bfloat16 array that a loop gathers from")
    pool = jax.ShapeDtypeStruct((2**16, 16, 2, 64), dtype)
    arrays = jnp.ones((4, 1, 4, 64), dtype), pool, pool, jnp.zeros((4, 256), int), jnp.zeros(4, int)
    memory = jax.jit(splash_attn.paged_attention).lower(*arrays).compile().memory_analysis()
    assert memory.temp_size_in_bytes < pool.size // 16


@pytest.mark.parametrize("shape", [(0, 1), (2, 0)])
def test_no_queries(shape):
    pool, table = jnp.ones((3, 16, 1, 8)), np.zeros((shape[0], 2), int)
    out = splash_attn.paged_attention(jnp.ones((*shape, 2, 8)), pool, None, table, table[:, 0], head_dim_v=4)
    assert out.shape == (*shape, 2, 4)


@pytest.mark.parametrize(
    "mapped", [("query",), ("key_pages", "value_pages", "page_table"), ("query_starts",)]
)
def test_vmap(mapped):
    first = MIXED.arguments()
    pages = np.arange(len(first["key_pages"]))
    second = {name: np.roll(first[name], 1, 0) for name in ("key_pages", "value_pages")}
    second |= {"page_table": (first["page_table"] + np.int64(1)) % len(pages), "query": -first["query"]}
    second["query_starts"] = np.int32([0, 0, 5, 5, 25])
    each = [first, first | {name: second[name].astype(first[name].dtype) for name in mapped}]
    attend = jax.jit(MIXED.function())
    stacked = {name: np.stack([arrays[name] for arrays in each]) for name in mapped}
    found = jax.jit(jax.vmap(lambda own: attend(first | own)))(stacked)
    for number, arrays in enumerate(each):
        np.testing.assert_allclose(np.float32(found[0][number]), np.float32(attend(arrays)[0]), atol=2**-7)


@pytest.mark.parametrize("names_the_axis", [False, True])
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize(
    "call", [MIXED, dataclasses.replace(DECODING, heads=(8, 1), is_latent=True)], ids=["ragged", "latent"]
)
def test_heads_on_a_mesh_move_nothing(call, kind, names_the_axis):
    kinds = (getattr(jax.sharding.AxisType, kind),) * 2
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), kinds)):

        def placed(x):
            is_split = x.ndim > 2 and x.shape[-2] > 1
            return jax.device_put(x, jax.P(*[None] * (x.ndim - 2), "model") if is_split else jax.P())

        arrays = jax.tree.map(placed, call.arguments())
        attend = call.function(head_axis_name="model" if names_the_axis else None)
        compiled = jax.jit(attend).lower(arrays).compile()
        found = compiled(arrays)
    assert not any(name in compiled.as_text() for name in ("all-gather", "all-to-all", "all-reduce"))
    assert found[0].sharding.shard_shape(found[0].shape)[-2] == 4
    call.check(jax.device_get(found))


def test_pages_split_over_an_explicit_mesh_are_refused():
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))):
        arrays = DECODING.arguments()
        arrays["key_pages"] = jax.device_put(arrays["key_pages"], jax.P("data"))
        with pytest.raises(ValueError, match=r"key pages are sharded over 'data'.*shard_map"):
            jax.eval_shape(DECODING.function(), arrays)


def test_there_is_no_derivative():
    arrays = DECODING.arguments()

    def loss(q, hold=lambda x: x):
        return (DECODING.function()(arrays | {"query": hold(q)})[0] * q).sum()

    with pytest.raises(NotImplementedError, match="paged cache has no derivative"):
        jax.eval_shape(jax.grad(loss), arrays["query"])
    jax.eval_shape(jax.grad(functools.partial(loss, hold=jax.lax.stop_gradient)), arrays["query"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"page_table": np.full((4, 5), 22)}, r"page_table\[0, 0\] is 22, but the cache has pages 0 to 21"),
        ({"page_table": np.full((4, 5), 2**32)}, r"page_table\[0, 0\] is 4294967296"),
        ({"page_table": np.zeros(4, int)}, r"page_table must be int\[batch, pages_per_row\]"),
        ({"lengths": [81, 5, 0, 33]}, "lengths holds 81, but a row has room for 0 to 80"),
        ({"lengths": [-1, 5, 0, 33]}, "lengths holds -1"),
        ({"lengths": [1.0, 5, 0, 33]}, r"lengths must be int\[4\]"),
        ({"query_starts": [0, 1, 6, 6]}, r"query_starts must be int\[5\]"),
        ({"query_starts": [0, 7, 6, 6, 26]}, "query_starts must never fall"),
        ({"query_starts": [0, 1, 6, 6, 30]}, "29 tokens"),
        ({"query_starts": None}, "pass query_starts"),
        ({"query": jnp.ones((29, 3, 32), "bfloat16")}, "3 heads of 32, but the pages need a multiple of 2"),
        ({"query": jnp.ones((29, 8, 32))}, "one dtype"),
        ({"key_pages": jnp.ones((22, 24, 2, 32), "bfloat16"), "value_pages": None}, "power of two from 16"),
        ({"value_pages": jnp.ones((21, 16, 2, 32), "bfloat16")}, "differ only in their last axis"),
        ({"head_dim_v": 16}, "when value_pages is None"),
        ({"head_dim_v": 40, "value_pages": None}, "pages that are 32 wide"),
        ({"score_mod": lambda score: score}, "score_mod must be a function of"),
    ],
)
def test_bad_arguments(changes, message):
    arguments = MIXED.arguments() | changes
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: splash_attn.paged_attention(**arguments))
