"""Biases, functions, dropout and traced masks keep the indices of the user's call on any mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splash_attn
from splash_attn import SegmentIds, balance_sequence, context_parallel_attention, restore_sequence
from tests import helpers
from tests.api import programs
from tests.api.programs import PROGRAMS
from tests.sharding.meshes import AUTO, EXPLICIT, INTERPRETED, make_mesh, slow

pytestmark = pytest.mark.filterwarnings("ignore:.*stored for every pair")
SHAPE = (2, 4, 48, 48)


def sharded_as(spec, attend):
    """Takes and returns whole arrays, as plain attention does."""

    def call(q, k, v, **arguments):
        move = (
            jax.reshard
            if jax.sharding.get_abstract_mesh().explicit_axes
            else jax.lax.with_sharding_constraint
        )
        return move(attend(move(q, spec), *move((k, v), jax.P(*spec[:2])), **arguments), jax.P())

    return call


def check(name, mesh, attend, shape=SHAPE):
    program = PROGRAMS[name]
    ours, plain = (functools.partial(program.call, function) for function in (attend, programs.plain))
    arrays = jax.device_get(program.arrays(shape, kv_heads=1))
    with jax.set_mesh(mesh):
        helpers.assert_matches(ours, plain, *arrays)


@pytest.mark.parametrize(
    ("kind", "name", "how"),
    [
        (AUTO, "everything", {}),
        slow(EXPLICIT, "everything", {}),
        slow(AUTO, "everything", INTERPRETED),
        *(
            slow(kind, name, {})
            for kind in (AUTO, EXPLICIT)
            for name in ("t5", "decay", "offsets", "small blocks", "one bias")
        ),
    ],
)
def test_batch_and_heads(kind, name, how):
    attend = functools.partial(splash_attn.dot_product_attention, **how)
    check(name, make_mesh(kind, data=2, model=2), sharded_as(jax.P("data", None, "model"), attend))


def context_parallel(*, balanced=True, inside_shard_map=False, **how):
    def attend(q, k, v, ids, **arguments):
        names = {} if inside_shard_map else {"batch_axis_name": "data"}
        return context_parallel_attention(
            q, k, v, axis_name="seq", balanced=balanced, segment_ids=ids, **names, **how, **arguments
        )

    def call(q, k, v, **arguments):
        shards = jax.sharding.get_abstract_mesh().shape["seq"]
        ids = arguments.pop("mask") if isinstance(arguments.get("mask"), SegmentIds) else None
        q, k, v, ids = balance_sequence((q, k, v, ids), shards) if balanced else (q, k, v, ids)

        def sharded(q, k, v):
            own = functools.partial(attend, **arguments)
            if inside_shard_map:
                own = jax.shard_map(
                    own, in_specs=jax.P(None, "seq"), out_specs=jax.P(None, "seq"), axis_names={"seq"}
                )
            return own(q, k, v, ids)

        results = sharded_as(jax.P("data", "seq"), sharded)(q, k, v)
        return restore_sequence(results, shards) if balanced else results

    return call


QUICK = {("ring", "everything"), ("ring", "t5"), ("all_gather", "small blocks")}


@pytest.mark.parametrize(
    ("strategy", "name"),
    [
        pytest.param(strategy, name, marks=() if (strategy, name) in QUICK else pytest.mark.slow)
        for strategy in ("ring", "all_gather")
        for name in PROGRAMS
    ],
)
def test_balanced_context_parallelism(strategy, name):
    check(name, make_mesh(data=2, seq=2), context_parallel(strategy=strategy))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["everything", "t5", "offsets", "small blocks"])
@pytest.mark.parametrize(
    ("kind", "how"),
    [
        (AUTO, {"balanced": False}),
        (AUTO, {"inside_shard_map": True}),
        (AUTO, {"inside_shard_map": True, "strategy": "all_gather"}),
        (EXPLICIT, {}),
    ],
    ids=["in order", "shard_map", "gathering in shard_map", "explicit"],
)
def test_other_forms_of_context_parallelism(kind, how, name):
    check(name, make_mesh(kind, data=1, seq=4), context_parallel(**how), (2, 2, 48, 64))


@pytest.mark.slow
def test_a_ring_of_interpreted_kernels():
    check("everything", make_mesh(data=1, seq=2), context_parallel(**INTERPRETED))


def test_a_bias_is_split_along_its_queries():
    def step(q, bias):
        return jax.grad(lambda bias: context_parallel_attention(q, q, q, axis_name="seq", bias=bias).sum())(
            bias
        )

    mesh = make_mesh(seq=8)
    q = jax.ShapeDtypeStruct(
        (1, 2048, 1, 8), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P(None, "seq"))
    )
    bias = jax.ShapeDtypeStruct((2048, 2048), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P("seq")))
    memory = jax.jit(step).lower(q, bias).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 4 * 2048**2


@pytest.mark.parametrize("kind", [slow(AUTO), EXPLICIT])
@pytest.mark.parametrize(
    ("manual", "strategy"), [("seq", "all_gather"), ("data", None), slow("seq", "ring"), slow("data", "ring")]
)
def test_gradients_inside_a_shard_map_over_some_axes(kind, manual, strategy):
    def attend(q, table):
        how = {"score_mod": lambda s, b, h, q, kv: s + table[(kv - q) % 4], "sinks": table}
        if strategy is None:
            return splash_attn.dot_product_attention(q, q, q, **how)
        return context_parallel_attention(q, q, q, axis_name="seq", strategy=strategy, **how)

    spec = jax.P(None, "seq") if manual == "seq" else jax.P("data")
    mapped = jax.shard_map(attend, in_specs=(spec, jax.P()), out_specs=spec, axis_names={manual})
    with jax.set_mesh(make_mesh(kind, data=2, seq=2)):
        q = jax.device_put(
            jnp.ones((2, 16, 4, 8)), jax.P("data", "seq") if strategy else jax.P("data", None, "seq")
        )
        lowered = jax.jit(jax.grad(lambda *x: mapped(*x).sum(), (0, 1))).lower(q, jnp.ones(4))
    assert [x.shape for x in lowered.out_info] == [q.shape, (4,)]


@pytest.mark.parametrize(
    ("kind", "inside_shard_map"), [(AUTO, True), (EXPLICIT, False), slow(EXPLICIT, True), slow(AUTO, False)]
)
def test_functions_close_over_sharded_arrays(kind, inside_shard_map):
    def attend(q, slopes, lengths):
        def score_mod(s, b, h, q, kv):
            by_distance = jax.nn.softplus(2 * slopes[h]) * jnp.sin(kv - q)
            return jnp.tanh(s * slopes[h]) + slopes[h] * (kv - q) + by_distance + lengths[b]

        return splash_attn.dot_product_attention(
            q,
            q,
            q,
            score_mod=score_mod,
            mask_mod=lambda b, h, q, kv: (kv < lengths[b]) & ((q + kv) % 4 != lengths[b] % 2) & (kv <= q),
            query_offset=lengths // 4,
        )

    def step(attend, *arrays):
        return jax.grad(lambda *x: jnp.sin(attend(*x)).sum(), (0, 1))(*arrays)

    arrays = jax.device_get(
        (helpers.normal(0, (2, 16, 4, 8)), helpers.normal(1, (4,)) / 8, np.int32([9, 12]))
    )
    specs = (jax.P("data", None, "model"), jax.P("model"), jax.P("data"))
    expected = helpers.quick_jit(functools.partial(step, attend), *arrays)
    with jax.set_mesh(make_mesh(kind, data=2, model=2)):
        own = jax.shard_map(attend, in_specs=specs, out_specs=specs[0]) if inside_shard_map else attend
        sharded, placed = functools.partial(step, own), jax.device_put(arrays, specs)
        found = helpers.quick_jit(sharded, *placed)
        assert [row.backend for row in splash_attn.explain(sharded, *placed, chip="v6e")] == ["tpu"]
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), found, expected)


@pytest.mark.parametrize("strategy", ["ring", slow("all_gather")])
def test_context_parallelism_under_vmap_over_an_explicit_axis(strategy):
    def attend(function, q, ids):
        return function(q, q, q, mask_mod=lambda b, h, q, kv: ids[q] >= ids[kv])

    arrays = jax.device_get((helpers.normal(0, (2, 8, 1, 8)), programs.integers(0, 0, 3, (2, 8))))
    whole = functools.partial(attend, splash_attn.dot_product_attention)
    split = functools.partial(
        attend, functools.partial(context_parallel_attention, axis_name="seq", strategy=strategy)
    )
    expected = helpers.quick_jit(jax.vmap(whole), *arrays)
    with jax.set_mesh(make_mesh(EXPLICIT, stage=2, seq=2)):
        found = helpers.quick_jit(jax.vmap(split), *jax.device_put(arrays, jax.P("stage")))
    np.testing.assert_allclose(found, expected, atol=1e-5)
