"""Both strategies against plain attention on one device."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from splash_attn import (
    balance_sequence,
    context_parallel_attention,
    dot_product_attention,
    restore_sequence,
)
from splash_attn import splash_attention_mask as masks
from tests import helpers
from tests.sharding.meshes import AUTO, EXPLICIT, INTERPRETED, make_mesh, operands, plain_attention, slow

LENGTH = 64
SHAPE = (LENGTH, LENGTH)
RANDOM = masks.NumpyMask(np.kron(np.random.default_rng(0).random((16, 16)) < 0.2, np.ones((4, 4), bool)))
PER_HEAD = masks.MultiHeadMask([masks.CausalMask(SHAPE)] * 2 + [masks.LocalMask(SHAPE, (5, 5), 0)] * 2)
DOCUMENTS = np.array([[0] * 10 + [1] * 41 + [2] * 13, [3] * 33 + [0] * 31])


def check(mesh, arrays, *, segment_ids=None, soft_cap=None, mask=None, **how):
    shards, balanced = mesh.shape["seq"], how.get("balanced", False)
    meaning = {name: how.pop(name) for name in ("is_causal", "local_window_size") if name in how}
    meaning |= {"mask": mask, "logits_soft_cap": soft_cap}

    def sharded(q, k, v, sinks=None):
        q, k, v, ids = (
            balance_sequence((q, k, v, segment_ids), shards) if balanced else (q, k, v, segment_ids)
        )
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            results = context_parallel_attention(
                q, k, v, axis_name="seq", segment_ids=ids, sinks=sinks, return_residual=True, **meaning, **how
            )
        results = jax.lax.with_sharding_constraint(results, jax.NamedSharding(mesh, jax.P()))
        return restore_sequence(results, shards) if balanced else results

    helpers.assert_matches(
        sharded, functools.partial(plain_attention, segment_ids=segment_ids, **meaning), *arrays
    )


@pytest.mark.parametrize(
    ("strategy", "shards", "balanced"),
    [("ring", 4, False), slow("ring", 8, True), ("all_gather", 8, True), slow("all_gather", 4, False)],
)
def test_tpu_kernels_match_one_device(strategy, shards, balanced):
    arrays = operands(LENGTH, dtype=jnp.bfloat16, sinks=True)
    how = {"strategy": strategy, "balanced": balanced, **INTERPRETED}
    check(make_mesh(seq=shards), arrays, is_causal=True, segment_ids=DOCUMENTS, soft_cap=5.0, **how)


CASES = {
    "unmasked": {},
    "two-sided window": {"local_window_size": (20, 3)},
    "balanced window": {"local_window_size": (9, 0), "balanced": True},
    "chunked": {"mask": masks.ChunkedCausalMask(SHAPE, 24)},
    "stored tiles": {"mask": RANDOM, "is_causal": True, "balanced": True},
}


def cases_for(strategy, quick):
    return [pytest.param(strategy, name, marks=() if name in quick else pytest.mark.slow) for name in CASES]


@pytest.mark.parametrize(
    ("strategy", "name"), cases_for("ring", {"balanced window"}) + cases_for("all_gather", set())
)
def test_masks(strategy, name):
    check(make_mesh(seq=4), operands(LENGTH), strategy=strategy, **CASES[name])


@pytest.mark.parametrize("strategy", [slow("ring"), "all_gather"])
def test_batch_heads_and_sequence_with_one_kv_head_and_a_mask_for_each_head(strategy):
    names = {"batch_axis_name": "data", "head_axis_name": "model"}
    arrays = operands(LENGTH, kv_heads=1, sinks=True)
    check(make_mesh(data=2, seq=2, model=2), arrays, mask=PER_HEAD, strategy=strategy, **names)


@pytest.mark.parametrize("inside_shard_map", [slow(False), True])
def test_explicit_mesh(inside_shard_map):
    mesh, spec = make_mesh(EXPLICIT, data=2, seq=2), jax.P("data", "seq")
    attend = functools.partial(context_parallel_attention, axis_name="seq", is_causal=True, balanced=True)
    if inside_shard_map:
        attend = jax.shard_map(attend, out_specs=spec, axis_names={"data", "seq"})
    arrays = operands(LENGTH)
    with jax.set_mesh(mesh):
        out = jax.jit(lambda *x: restore_sequence(attend(*balance_sequence(x, 2)), 2))(
            *jax.device_put(arrays, spec)
        )
    assert out.sharding.is_equivalent_to(jax.NamedSharding(mesh, spec), out.ndim)
    np.testing.assert_allclose(out, plain_attention(*arrays, is_causal=True)[0], atol=2e-6)


def lowered_step(**how):
    def loss(q, k, v):
        return context_parallel_attention(q, k, v, axis_name="seq", **how).sum()

    with jax.set_mesh(make_mesh(AUTO, seq=8)):
        return jax.jit(jax.grad(loss, (0, 1, 2))).lower(*operands(LENGTH)).as_text()


@pytest.mark.parametrize("balanced", [False, True])
def test_a_window_talks_to_neighbours_only(balanced):
    text = lowered_step(local_window_size=(3, 0), balanced=balanced)
    transfers = re.findall(r"source_target_pairs = dense<\[\[(\d), (\d)\]", text)
    assert {(int(target) - int(source)) % 8 for source, target in transfers} == {1, 7}
    # Keys and values in each pass, and their gradients: once, or once each way.
    assert len(transfers) == (6 if balanced else 3)
    assert "all_gather" not in text


def test_a_mask_within_shards_sends_nothing():
    assert "collective_permute" not in lowered_step(mask=masks.ChunkedCausalMask(SHAPE, 8))


def test_balancing_pairs_each_chunk_with_its_mirror_image():
    tokens = np.arange(16)[None]
    balanced = balance_sequence({"tokens": tokens}, 4)["tokens"]
    assert balanced.reshape(4, 4).tolist() == [[0, 1, 14, 15], [2, 3, 12, 13], [4, 5, 10, 11], [6, 7, 8, 9]]
    np.testing.assert_array_equal(restore_sequence(jnp.asarray(balanced), 4, axis=-1), tokens)


@pytest.mark.parametrize(
    ("length", "how", "message"),
    [
        (64, {"axis_name": "sequence"}, r"axis_name is 'sequence', but the mesh's axes are \('seq',\)"),
        (64, {"strategy": "rings"}, "strategy must be"),
        (60, {"balanced": True}, "query's sequence has length 60.*Pad it to 64"),
        (64, {"mask": masks.CausalMask((16, 16))}, r"\(16, 16\).*\(64, 64\)"),
        (64, {"head_axis_name": "seq"}, "head_axis_name: mesh axis 'seq'"),
    ],
)
def test_bad_arguments(length, how, message):
    with jax.set_mesh(make_mesh(seq=4)), pytest.raises((ValueError, TypeError), match=message):
        context_parallel_attention(*operands(length), **{"axis_name": "seq", **how})


def test_no_mesh():
    with pytest.raises(ValueError, match="needs a mesh"):
        context_parallel_attention(*operands(LENGTH), axis_name="seq")


@pytest.mark.parametrize(("kind", "inside"), [(AUTO, True), slow(AUTO, False), slow(EXPLICIT, False)])
def test_shards_agree_on_segment_ids_of_64_bits(kind, inside):
    mesh, arrays, spec = make_mesh(kind, seq=4), operands(LENGTH), jax.P(None, "seq")

    def attend(q, k, v, ids):
        return context_parallel_attention(q, k, v, axis_name="seq", segment_ids=ids)

    expected = helpers.quick_jit(functools.partial(plain_attention, segment_ids=DOCUMENTS), *arrays)[0]
    with jax.enable_x64(True), jax.set_mesh(mesh):
        sharded = jax.device_put((*arrays, DOCUMENTS << 32 | 7), spec)
        found = helpers.quick_jit(
            jax.shard_map(attend, in_specs=spec, out_specs=spec) if inside else attend, *sharded
        )
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ring", "all_gather", None])
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_rows_on_different_devices_share_keys_of_batch_one(kind, strategy):
    mesh, (q, k, v) = make_mesh(kind, data=2, seq=2), operands(LENGTH, batch=4)
    meaning = {"is_causal": True, "segment_ids": np.tile(DOCUMENTS, (2, 1))}
    if strategy is None:
        meaning["mask"] = np.arange(LENGTH) % 5 < 4

    def sharded(q, k, v):
        if strategy is None:
            return dot_product_attention(q, k, v, batch_axis_name="data", **meaning)
        return context_parallel_attention(
            q, k, v, axis_name="seq", strategy=strategy, batch_axis_name="data", **meaning
        )

    def plain(q, k, v):
        return plain_attention(q, *(jnp.repeat(x, 4, 0) for x in (k, v)), **meaning)[0]

    def results(attend, *arrays):
        return jax.value_and_grad(lambda *x: jnp.sin(attend(*x)).sum(), (0, 1, 2))(*arrays)

    expected = helpers.quick_jit(functools.partial(results, plain), q, k[:1], v[:1])
    with jax.set_mesh(mesh):
        found = helpers.quick_jit(functools.partial(results, sharded), q, k[:1], v[:1])
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), found, expected)
