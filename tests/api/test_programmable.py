"""Biases, score and mask functions, dropout and traced masks, against plain attention on every back end."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splash_attn
from splash_attn import BlockMask, KeyIntervals, SegmentIds
from tests import helpers
from tests.api import programs, support
from tests.api.programs import LINEAR, PROGRAMS
from tests.plain import plain_attention

pytestmark = pytest.mark.filterwarnings("ignore:.*stored for every pair")
SHAPE = (2, 2, 150, 170)
QUICK = {
    "xla": {"NaN where masked", "offsets", "small blocks"},
    "tpu": {"everything"},
}


def on(backend):
    return functools.partial(splash_attn.dot_product_attention, **support.Route(backend).options)


def check(program, attend, arrays):
    ours, plain = (functools.partial(program.call, function) for function in (attend, programs.plain))
    helpers.assert_matches(ours, plain, *arrays)


def marks(backend, name):
    return [pytest.mark.gpu] if backend == "gpu" else [pytest.mark.slow] * (name not in QUICK[backend])


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        pytest.param(backend, name, marks=marks(backend, name))
        for backend in ("xla", "tpu", "gpu")
        for name in PROGRAMS
    ],
)
def test_results_and_all_gradients(backend, name):
    how = {"dtype": jnp.bfloat16, "dim": 64} if backend == "gpu" else {}
    check(PROGRAMS[name], on(backend), PROGRAMS[name].arrays(SHAPE, kv_heads=1, **how))


@pytest.mark.parametrize(
    ("backend", "seed"),
    [("xla", 0), ("tpu", 1)]
    + [
        pytest.param(backend, seed, marks=pytest.mark.slow)
        for backend in ("xla", "tpu")
        for seed in range(2, 5)
    ]
    + [pytest.param("gpu", seed, marks=pytest.mark.gpu) for seed in range(14)],
)
def test_random_programs_shapes_and_dtypes(backend, seed):
    rng = np.random.default_rng(seed)
    program, kv_heads = PROGRAMS[rng.choice(list(PROGRAMS))], int(rng.integers(1, 3))
    lengths = (int(rng.choice([1, 7, 128, rng.integers(2, 400)])), int(rng.integers(16, 400)))
    shape = (int(rng.integers(1, 4)), kv_heads * int(rng.integers(1, 4)), *lengths)
    dtype = [jnp.bfloat16, jnp.float16, jnp.float32][rng.integers(3)]
    check(program, on(backend), program.arrays(shape, dtype, kv_heads, int(rng.choice([16, 64, 72]))))


@pytest.mark.parametrize(
    "mapped", [(0, 0, 0, None), pytest.param((None, None, None, 0), marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("order", [pytest.param("grad of vmap", marks=pytest.mark.slow), "vmap of grad"])
def test_vmap_keeps_the_indices_of_each_call(order, mapped):
    program, shape = PROGRAMS["everything"], (2, 2, 20, 24)

    def transformed(attend, *arrays):
        def layers(q, k, v, parameters):
            layer = jax.checkpoint(lambda q, _: program.call(attend, q, k, v, parameters)[:2])
            return jax.lax.scan(layer, q, length=2)[0]

        if order == "grad of vmap":
            return jax.vmap(layers, mapped)(*arrays)
        return jax.vmap(jax.grad(lambda *x: jnp.sin(layers(*x)).sum(), (0, 3)), mapped)(*arrays)

    arrays = [
        x if axis is None else jax.tree.map(lambda x: jnp.stack([x, -x / 2, x / 3]), x)
        for x, axis in zip(program.arrays(shape), mapped, strict=True)
    ]
    ours, plain = (functools.partial(transformed, attend) for attend in (on("xla"), programs.plain))
    helpers.assert_matches(ours, plain, *arrays, gradients=order == "grad of vmap")


def traced_step(program, shape, differentiate=(0, 1, 2, 3), attend=splash_attn.dot_product_attention):
    loss = jax.grad(lambda *x: program.call(attend, *x)[0].sum(), differentiate)
    return jax.make_jaxpr(loss)(*jax.eval_shape(lambda: program.arrays(shape, jnp.bfloat16, dim=128)))


@pytest.mark.parametrize("name", sorted(set(LINEAR) - {"decay"}))
def test_nothing_is_stored_for_each_pair(name):
    length = 4096
    equations = support.equations(traced_step(LINEAR[name], (1, 1, length, length)).jaxpr)
    assert max(result.aval.size for equation in equations for result in equation.outvars) < length**2 // 8


def test_a_bias_that_nobody_differentiates_has_no_gradient():
    def gradients_of_pairs(differentiate):
        equations = support.equations(traced_step(PROGRAMS["shared bias"], SHAPE, differentiate).jaxpr)
        passes = [equation for equation in equations if equation.primitive.name == "splash_attention"]
        return [x.aval.shape for x in passes[-1].outvars if x.aval.shape[2:] == SHAPE[2:]]

    assert gradients_of_pairs((0, 1, 2)) == []
    assert gradients_of_pairs((3,)) == [(1, *SHAPE[1:])]


def test_a_score_function_keeps_its_own_derivative_rules():
    @jax.custom_jvp
    def doubled_gradient(x):
        return x

    doubled_gradient.defjvps(lambda tangent, *_: 2 * tangent)

    def modified(p, s, b, h, q, kv):
        return doubled_gradient(jax.nn.softplus(s * p["w"][h])) + jax.lax.stop_gradient(s) * jax.nn.sigmoid(s)

    program = programs.scored(modified, programs.per_head)
    check(program, on("xla"), program.arrays((1, 2, 20, 24)))


@pytest.mark.parametrize(
    ("rule", "backend"),
    [
        (lambda g: -g / 2, "tpu"),
        (jnp.zeros_like, "tpu"),
        (lambda g: (8 * g).astype(int) / 8, "xla"),
        (lambda g: g.clip(-0.01, 0.01), "xla"),
        (lambda g: g + 1, "xla"),
    ],
)
def test_a_custom_vjp_runs_in_the_kernels_only_if_it_is_linear(rule, backend):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (rule(cotangent),))
    program = programs.scored(lambda p, s, b, h, q, kv: identity(s) * p["w"][h], programs.per_head)
    arrays = program.arrays((1, 2, 8, 8))
    check(program, on("xla"), arrays)
    attend = functools.partial(program.call, splash_attn.dot_product_attention)
    assert splash_attn.explain(attend, *arrays, chip="v6e")[0].backend == backend


def test_a_second_derivative_follows_stop_gradient():
    def curvature(attend):
        def loss(gain):
            how = {"score_mod": lambda s, b, h, q, kv: s / jax.lax.stop_gradient(1 + abs(s))}
            return jax.tree.leaves(attend(gain * x, x, x, **how))[0].var()

        return float(helpers.quick_jit(jax.grad(jax.grad(loss)), 1.0))

    x = helpers.normal(0, (1, 8, 1, 8))
    assert curvature(on("xla")) == pytest.approx(curvature(plain_attention), rel=1e-4)


def test_a_bfloat16_tables_gradient_is_summed_in_float32():
    def gradient(table):
        def loss(table):
            return on("xla")(x, x, x, score_mod=lambda s, b, h, q, kv: s + table[jnp.sign(kv - q)]).var()

        return np.float32(helpers.quick_jit(jax.grad(loss), table))

    x = jnp.linspace(-1, 1, 1024).reshape(1, -1, 1, 1)
    np.testing.assert_allclose(gradient(jnp.zeros(3, jnp.bfloat16)), gradient(jnp.zeros(3)), rtol=2**-7)


def test_a_decay_may_overflow_its_derivative_where_it_is_masked():
    def modified(p, s, b, h, q, kv):
        return s * (0.05 + p["w"][h] / 1000) ** (q - kv)

    program = programs.scored(modified, programs.per_head, is_causal=True)
    check(program, on("xla"), program.arrays((1, 2, 40, 40)))


def test_a_function_may_read_a_ref():
    x, gains = helpers.normal(0, (1, 8, 2, 8)), jnp.array([1.0, 2.0])
    found, wanted = (
        on("xla")(x, x, x, score_mod=lambda s, b, h, q, kv, held=held: s * held[h])
        for held in (jax.new_ref(gains), gains)
    )
    np.testing.assert_array_equal(found, wanted)


def test_a_table_may_be_infinite_where_it_is_masked():
    def modified(p, s, b, h, q, kv):
        return s - jnp.exp(p["w"][h]) * jnp.log(q - kv + 1.0)

    program = programs.scored(modified, programs.per_head, is_causal=True)
    check(program, on("xla"), program.arrays((1, 2, 8, 8)))


def test_a_lookup_by_the_score_runs_on_the_xla_path():
    def modified(p, s, b, h, q, kv):
        return s + p["w"][h, jnp.clip(jnp.round(s).astype(jnp.int32) + 2 + (kv > q), 0, 4)] * jnp.sin(s + b)

    program = programs.scored(modified, lambda shape: {"w": (shape[1], 5)}, is_causal=True)
    check(program, on("xla"), program.arrays((2, 2, 20, 24)))


@pytest.mark.parametrize("activation", [functools.partial(jax.nn.gelu, approximate=False), jax.nn.elu])
def test_exact_gelu_and_elu_run_in_the_kernels(activation):
    program = programs.scored(lambda p, s, b, h, q, kv: activation(s * p["w"][h]), programs.per_head)
    arrays = program.arrays((1, 2, 8, 8))
    check(program, on("xla"), arrays)
    attend = functools.partial(program.call, splash_attn.dot_product_attention)
    assert splash_attn.explain(attend, *arrays, chip="v6e")[0].backend == "tpu"


def test_a_function_may_branch_and_loop_on_split_arrays_and_draw_from_keys():
    def attend(function, x, w, keys):
        def score_mod(s, b, h, q, kv):
            noise = jax.random.normal(jax.random.fold_in(keys[b], (s > 0) + kv))
            s = jax.lax.fori_loop(0, 2, lambda _, total: total / 2 + s * w[b, q], 0.0)
            s = jax.lax.while_loop(lambda s: s > w[b, kv] + 3, lambda s: s - 1, s)
            return jax.lax.cond(h > 0, lambda: s + w[b, kv], lambda: s * noise)

        return jax.tree.leaves(function(x, x, x, score_mod=score_mod))[0]

    if jax.device_count() < 2:
        pytest.skip("needs two devices")
    arrays = helpers.normal(0, (2, 8, 2, 8)), helpers.normal(1, (2, 8)), jax.random.split(jax.random.key(0))
    wanted = helpers.quick_jit(functools.partial(attend, plain_attention), *arrays)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))):
        split = jax.device_put(arrays, jax.P("data"))
        found = jax.jit(functools.partial(attend, on("xla")))(*split)
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_a_term_that_becomes_a_bias_says_its_size():
    with pytest.warns(UserWarning, match=r"score_mod.*float32\[1, 3, 512, 512\], 3 MiB"):
        traced_step(PROGRAMS["swin"], (2, 3, 512, 512))


def test_new_values_compile_nothing(caplog):
    q = jnp.ones((2, 16, 2, 8))

    def call(n):
        slopes, number = jnp.full(2, n / 8), jnp.int32(n)
        shared = {"query_offset": number, "local_window_size": (number, 0), "scale": jnp.float32(n)}
        shared |= {
            "score_mod": lambda s, b, h, q, kv: s + slopes[h] * q,
            "mask_mod": lambda b, h, q, kv: kv != number,
        }
        for mask in (KeyIntervals(np.full(16, n), 9), BlockMask(np.full((4, 1), n), (4, 4))):
            splash_attn.dot_product_attention(q, q, q, mask=mask, **shared)

    call(1)
    with jax.log_compiles():
        call(2)
    assert not [message for message in caplog.messages if "Compiling" in message]


def test_a_function_is_traced_afresh_in_each_call():
    state, q = {"keys": 1}, helpers.normal(0, (1, 4, 1, 8))

    def mask_mod(b, h, q, kv):
        return kv < state["keys"]

    def attend():
        return jax.make_jaxpr(lambda: splash_attn.dot_product_attention(q, q, q, mask_mod=mask_mod))()

    before, state["keys"] = str(attend()), 2
    assert str(attend()) != before


X = jax.ShapeDtypeStruct((2, 8, 2, 8), jnp.float32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"score_mod": lambda s, b, h, q, kv: q > kv}, "score_mod must return a float.*mask_mod"),
        ({"score_mod": lambda s, b, h, q, kv: s + jnp.ones(2)}, r"score_mod must return one scalar.*\[2\]"),
        ({"score_mod": lambda s, b, h, q, kv: None}, "score_mod must return one scalar.*NoneType"),
        ({"score_mod": lambda b, h, q, kv: 0.0}, r"score_mod must be a function of \(score, batch"),
        ({"score_mod": lambda s, b, h, q, kv: s + np.ones(2)[h]}, "score_mod uses NumPy.*jnp.asarray"),
        ({"score_mod": lambda s, b, h, q, kv: s + [1.0, 2.0][h]}, "score_mod.*index a list.*jnp.asarray"),
        ({"score_mod": lambda s, b, h, q, kv: math.tanh(s)}, "score_mod.*Python number.*jax.numpy"),
        ({"mask_mod": lambda b, h, q, kv: sum([q] * 400) > kv}, "mask_mod chains 40. operations"),
        ({"mask_mod": lambda b, h, q, kv: q - kv}, "mask_mod must return a bool.*int32"),
        ({"mask_mod": lambda b, h, q, kv: q > kv and kv > 0}, "mask_mod branches"),
        ({"mask_mod": np.ones((8, 8), bool)}, "mask_mod must be a function"),
        ({"mask": lambda b, h, q, kv: True}, "mask_mod="),
        ({"dropout_rate": 1.0}, "dropout_rate must be at least 0 and less than 1"),
        ({"dropout_rate": -0.1}, "dropout_rate must be at least 0"),
        ({"dropout_rate": 0.1}, "needs a dropout_rng"),
        ({"dropout_rate": 0.1, "dropout_rng": 3}, "dropout_rng must be one key"),
        ({"mask": BlockMask(np.array([[0], [2]]), (4, 4))}, "mask.indices holds 2.*blocks 0 to 1"),
        ({"mask": BlockMask(np.array([[0], [-2]]), (4, 4))}, "mask.indices holds -2"),
        ({"mask": BlockMask(np.zeros((3, 1), int), (4, 4))}, r"mask.indices has shape \(3, 1\)"),
        ({"mask": KeyIntervals(0.5, 4)}, "mask.start must hold integers"),
        ({"mask": KeyIntervals(0, np.ones(3, int))}, r"mask.stop has shape \(3,\)"),
        ({"mask": SegmentIds(np.zeros(8, int), np.zeros(7, int))}, "mask.kv must have shape"),
        ({"bias": KeyIntervals(0, 4)}, "Pass it as mask="),
        ({"query_offset": np.arange(3)}, r"query_offset must be an int, or int\[2\]"),
        ({"query_offset": 1.5}, "query_offset must be an integer"),
        ({"query_offset": 2**40}, "query_offset must be within"),
        ({"bias": lambda s, b, h, q, kv: s}, "Pass it as score_mod="),
        ({"precision": "best"}, "precision must be"),
        ({"batch_axis_name": "data"}, "batch_axis_name='data' needs a mesh"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(functools.partial(splash_attn.dot_product_attention, **arguments), X, X, X)


def test_a_window_written_as_for_flash_attention_is_refused():
    with pytest.raises(ValueError, match=r"local_window_size=\(-1, 0\) holds no key.*None"):
        jax.eval_shape(lambda x: splash_attn.dot_product_attention(x, x, x, local_window_size=(-1, 0)), X)


def test_a_traced_block_index_out_of_range_is_no_block():
    q = helpers.normal(0, (1, 8, 1, 8))
    attend = jax.jit(
        lambda indices: splash_attn.dot_product_attention(q, q, q, mask=BlockMask(indices, (4, 4)))
    )
    np.testing.assert_array_equal(
        attend(jnp.array([[1, 2**31 - 1], [-7, 2]])), attend(jnp.array([[1, 1], [-1, -1]]))
    )


@pytest.mark.parametrize(
    ("precision", "name"),
    [
        (None, "HIGHEST"),
        ("bfloat16", "DEFAULT"),
        (("default", jax.lax.Precision.HIGH), "HIGH"),
        (jax.lax.DotAlgorithmPreset.BF16_BF16_F32, "DEFAULT"),
        ("F32_F32_F32", "HIGHEST"),
    ],
)
def test_precision_in_each_form_that_jax_takes(precision, name):
    attend = functools.partial(splash_attn.dot_product_attention, implementation="xla", precision=precision)
    equations = support.equations(jax.make_jaxpr(attend)(X, X, X).jaxpr)
    assert {x.params["precision"][0].name for x in equations if x.primitive.name == "dot_general"} == {name}
