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
        *(slow(AUTO, name, {}) for name in ("t5", "offsets", "one bias")),
        *(slow(EXPLICIT, name, {}) for name in ("decay", "small blocks")),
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
        # Both strategies cut a call's arrays with the same code, so one of them runs every program.
        for strategy, names in [
            ("ring", PROGRAMS),
            ("all_gather", ["everything", "t5", "offsets", "small blocks"]),
        ]
        for name in names
    ],
)
def test_balanced_context_parallelism(strategy, name):
    check(name, make_mesh(data=2, seq=2), context_parallel(strategy=strategy))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["everything", "small blocks"])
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


def test_a_function_with_its_own_rule_may_read_each_devices_values():
    def attend(q, gates, gain):
        def score_mod(s, b, h, q, kv):
            return jax.nn.relu(gain * s + gates[b, kv])

        return splash_attn.dot_product_attention(q, q, q, score_mod=score_mod)

    def step(attend, *arrays):
        return jax.grad(lambda *x: jnp.sin(attend(*x)).sum(), (0, 1, 2))(*arrays)

    arrays = jax.device_get((helpers.normal(0, (2, 8, 1, 8)), helpers.normal(1, (2, 8)), np.float32(2)))
    expected, specs = (
        helpers.quick_jit(functools.partial(step, attend), *arrays),
        (jax.P("data"), jax.P("data"), jax.P()),
    )
    with jax.set_mesh(make_mesh(data=2)):
        sharded = functools.partial(step, jax.shard_map(attend, in_specs=specs, out_specs=specs[0]))
        found = helpers.quick_jit(sharded, *arrays)
        assert splash_attn.explain(sharded, *arrays, chip="v6e")[0].backend == "tpu"
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), found, expected)


def test_slicing_an_array_that_an_explicit_axis_splits_gets_advice_that_works():
    def attend(same_document, q, ids):
        return splash_attn.dot_product_attention(q, q, q, mask_mod=functools.partial(same_document, ids))

    with jax.set_mesh(make_mesh(EXPLICIT, data=2)):
        arrays = jax.device_put((jnp.ones((2, 8, 1, 8)), jnp.zeros((2, 8), int)), jax.P("data"))
        by_row = functools.partial(attend, lambda ids, b, h, q, kv: ids[b][q] == ids[b][kv])
        with pytest.raises(TypeError, match=r"mask_mod slices.*ids\[b, q\].*jax\.reshard"):
            jax.eval_shape(by_row, *arrays)
        at_once = functools.partial(attend, lambda ids, b, h, q, kv: ids[b, q] == ids[b, kv])
        whole = jax.eval_shape(by_row, arrays[0], jax.reshard(arrays[1], jax.P()))
        assert jax.eval_shape(at_once, *arrays) == whole


def test_a_block_mask_may_be_split_along_its_queries():
    def attend(function, q, indices):
        return function(q, q, q, mask=splash_attn.BlockMask(indices, (4, 4)))

    arrays = jax.device_get((helpers.normal(0, (1, 16, 1, 8)), programs.integers(0, 0, 4, (4, 2))))
    expected = helpers.quick_jit(functools.partial(attend, splash_attn.dot_product_attention), *arrays)
    ring = functools.partial(attend, functools.partial(context_parallel_attention, axis_name="seq"))
    with jax.set_mesh(make_mesh(EXPLICIT, seq=2)):
        found = helpers.quick_jit(ring, *jax.device_put(arrays, (jax.P(None, "seq"), jax.P("seq"))))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("strategy", ["ring", "all_gather"])
def test_context_parallelism_inside_an_unchecked_shard_map_that_leaves_an_explicit_axis(strategy):
    def gradient(attend, q):
        return jax.grad(lambda q: jnp.sin(attend(q, q, q)).sum())(q)

    q, spec = np.asarray(helpers.normal(0, (2, 8, 1, 8))), jax.P(None, "seq")
    whole = functools.partial(splash_attn.dot_product_attention, is_causal=True)
    own = functools.partial(context_parallel_attention, axis_name="seq", strategy=strategy, is_causal=True)
    split = jax.shard_map(own, in_specs=spec, out_specs=spec, axis_names={"seq"}, check_vma=False)
    expected = helpers.quick_jit(functools.partial(gradient, whole), q)
    with jax.set_mesh(make_mesh(EXPLICIT, data=2, seq=2)):
        found = helpers.quick_jit(functools.partial(gradient, split), jax.device_put(q, jax.P("data", "seq")))
    np.testing.assert_allclose(found, expected, atol=1e-5)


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
