"""`dot_product_attention` with the batch and heads sharded, and no wrapper."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import mlir

import splash_attn
from splash_attn.sharding.annotations import read_annotations
from splash_attn.support.warn import warn_once
from tests.sharding.meshes import (
    AUTO,
    EXPLICIT,
    INTERPRETED,
    QUICKLY,
    collectives,
    make_mesh,
    operands,
    plain_attention,
    shapes_on,
    slow,
    tpu_devices,
)

LENGTH = 32
SHARDED, BY_BATCH = jax.P("data", None, "model"), jax.P("data")
DOCUMENTS = np.arange(LENGTH, dtype=np.int32) // np.array([[7], [20]], np.int32)
MESH_KINDS = pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["automatic", "explicit"])


def with_gradients(attend):
    def step(*arrays):
        out, pull_back = jax.vjp(attend, *arrays)
        return out, *pull_back(jnp.cos(out))

    return jax.jit(step)


def check(mesh, arrays, specs, *, wrap=lambda attend: attend, interpret=True, **meaning):
    """Compares with one device, and gives the collectives that were compiled."""
    ours = functools.partial(
        splash_attn.dot_product_attention, **(INTERPRETED if interpret else {}), **meaning
    )
    placed = [jax.device_put(x, jax.NamedSharding(mesh, spec)) for x, spec in zip(arrays, specs, strict=True)]
    with jax.set_mesh(mesh):
        compiled = with_gradients(wrap(ours)).lower(*placed).compile(QUICKLY)
    results = compiled(*placed)
    expected = (
        with_gradients(lambda *x: plain_attention(*x, **meaning)[0]).lower(*arrays).compile(QUICKLY)(*arrays)
    )
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, atol=2e-5)
    return collectives(compiled)


@pytest.mark.parametrize("kind", [AUTO, slow(EXPLICIT)])
def test_no_collective(kind):
    mesh, arrays = make_mesh(kind, data=2, model=4), operands(LENGTH, q_heads=8, kv_heads=4)
    assert not check(mesh, arrays, [SHARDED] * 3, is_causal=True, segment_ids=DOCUMENTS)


@MESH_KINDS
@pytest.mark.parametrize(("q_heads", "kv_heads"), [(8, 2), slow(4, 1), slow(12, 3)])
def test_fewer_kv_heads_than_shards(kind, q_heads, kv_heads):
    mesh, arrays = make_mesh(kind, data=1, model=4), operands(LENGTH, q_heads=q_heads, kv_heads=kv_heads)
    assert "all-reduce" in check(mesh, arrays, [SHARDED, BY_BATCH, BY_BATCH], interpret=False, is_causal=True)


@pytest.mark.slow
@MESH_KINDS
def test_a_mask_for_each_head(kind):
    mask = splash_attn.MultiHeadMask(
        [splash_attn.LocalMask((LENGTH, LENGTH), (n, 0), 0) for n in (1, 3, 5, 9)]
    )
    assert not check(
        make_mesh(kind, data=2, model=2), operands(LENGTH), [SHARDED] * 3, mask=mask, interpret=False
    )


@pytest.mark.parametrize(
    ("kind", "axes"), [(AUTO, {"data", "model"}), slow(AUTO, {"data"}), slow(EXPLICIT, {"data"})]
)
def test_inside_shard_map_with_check_vma(kind, axes):
    spec = SHARDED if "model" in axes else BY_BATCH
    wrap = functools.partial(jax.shard_map, in_specs=spec, out_specs=spec, axis_names=axes, check_vma=True)
    assert not check(
        make_mesh(kind, data=2, model=2), operands(LENGTH), [SHARDED] * 3, wrap=wrap, is_causal=True
    )


@pytest.mark.parametrize("kind", [slow(AUTO), EXPLICIT])
def test_vmap_over_a_sharded_axis(kind):
    mesh = make_mesh(kind, data=2, model=2)
    assert not check(mesh, operands(LENGTH), [SHARDED] * 3, wrap=jax.vmap, interpret=False, is_causal=True)


@MESH_KINDS
def test_an_eager_call_with_no_mesh_in_force(kind):
    arrays, sharding = operands(LENGTH), jax.NamedSharding(make_mesh(kind, data=2, model=2), SHARDED)
    out = splash_attn.dot_product_attention(*jax.device_put(arrays, sharding))
    assert out.sharding.is_equivalent_to(sharding, 4)
    np.testing.assert_allclose(out, jax.jit(plain_attention)(*arrays)[0], atol=2e-6)


def test_shardings_known_only_to_jit():
    arrays, sharding = operands(LENGTH), jax.NamedSharding(make_mesh(data=2, model=2), SHARDED)
    attend = jax.jit(splash_attn.dot_product_attention, in_shardings=sharding).lower(*arrays).compile()
    assert not collectives(attend)
    np.testing.assert_allclose(attend(*arrays), jax.jit(plain_attention)(*arrays)[0], atol=2e-6)


@pytest.mark.parametrize("specs", [(BY_BATCH, jax.P(None, "model")), (jax.P(("model", "data")), jax.P())])
def test_follows_the_shardings_of_activations_and_weights_through_scanned_layers(specs):
    def model(x, weights):
        def layer(total, _):
            q, k, v = jnp.einsum("bse,ehnd->nbshd", x, weights)
            return total + splash_attn.dot_product_attention(q, k, v, is_causal=True), None

        return jax.lax.scan(jax.checkpoint(layer), jnp.zeros((4, LENGTH, 4, 8)), length=2)[0]

    arrays = shapes_on(
        make_mesh(data=2, model=2), [jnp.zeros((4, LENGTH, 24)), jnp.zeros((24, 4, 3, 8))], specs
    )
    assert not collectives(jax.jit(model).lower(*arrays).compile(QUICKLY))


def test_follows_a_constraint_on_the_queries():
    def attend(q, k, v):
        q = jax.lax.with_sharding_constraint(q, jax.P("model", None, "data"))
        return splash_attn.dot_product_attention(q, k, v)

    with jax.set_mesh(make_mesh(data=2, model=2)):
        compiled = jax.jit(attend).lower(*operands(LENGTH)).compile(QUICKLY)
    assert not collectives(compiled)
    assert compiled.output_shardings.spec[:3] == ("model", None, "data")


def test_a_sharded_sequence_is_refused_on_an_explicit_mesh():
    sharding = jax.NamedSharding(make_mesh(EXPLICIT, seq=2), jax.P(None, "seq"))
    with pytest.raises(ValueError, match=r"query is sharded.*context_parallel_attention"):
        splash_attn.dot_product_attention(*jax.device_put(operands(LENGTH), sharding))


@pytest.mark.libtpu
@MESH_KINDS
def test_compiles_offline_for_a_tpu_mesh(kind):
    mesh = make_mesh(kind, tpu_devices("v5e:2x2"), data=2, model=2)
    arrays = shapes_on(mesh, operands(256, dim=128, dtype=jnp.bfloat16), [SHARDED] * 3)
    step = with_gradients(functools.partial(splash_attn.dot_product_attention, is_causal=True))
    compiled = step.lower(*arrays).compile()
    assert compiled.as_text().count('custom_call_target="tpu_custom_call"') >= 2
    assert not collectives(compiled)


def micro_batches(mesh, tokens_spec, weights_spec, **how):
    """Compiles a scan over `[steps, batch, seq]` tokens, and gives its collectives."""

    def step(tokens, table):
        def loss(total, tokens):
            q = table[tokens].reshape(*tokens.shape, 4, 8)
            return total + splash_attn.dot_product_attention(q, q, q, is_causal=True, **how), None

        return jax.lax.scan(loss, jnp.zeros((4, 16, 4, 8)), tokens)[0]

    warn_once.cache_clear()
    arrays = [jnp.zeros((3, 4, 16), jnp.int32), jnp.zeros((10, 32))]
    return collectives(
        jax.jit(step).lower(*shapes_on(mesh, arrays, (tokens_spec, weights_spec))).compile(QUICKLY)
    )


@pytest.mark.filterwarnings("error")
def test_follows_micro_batches_under_scan():
    assert not micro_batches(make_mesh(data=2, model=2), jax.P(None, "data"), jax.P(None, "model"))


@pytest.mark.parametrize(
    ("tokens", "weights", "doubt"),
    [
        (jax.P(None, "data"), jax.P("model"), "what mesh axis 'model' splits"),
        (jax.P(), jax.P(), "no sharding"),
    ],
)
def test_a_guess_that_may_move_data_is_said_and_can_be_replaced(tokens, weights, doubt):
    mesh = make_mesh(data=2, model=2)
    with pytest.warns(UserWarning, match=f"{doubt}.*batch_axis_name"):
        micro_batches(mesh, tokens, weights)
    with warnings.catch_warnings(action="error"):
        assert "all-to-all" not in micro_batches(
            mesh, tokens, weights, batch_axis_name="data", head_axis_name=()
        )


def test_a_sharding_in_an_unknown_form_is_not_passed_over():
    with mlir.make_ir_context():
        module = mlir.ir.Module.parse('func.func @main(%x: tensor<4xf32> {new.sharding = "x"}) { return }')
        with pytest.raises(RuntimeError, match=r"new\.sharding.*batch_axis_name"):
            read_annotations(module)
