"""Forward mode and higher derivatives on a mesh, against plain attention on one device."""

import functools

import jax
import numpy as np
import pytest

import splash_attn
from tests import helpers
from tests.api.test_derivatives import (
    composed,
    grad,
    jacfwd,
    jvp,
    linearized,
    mean_flow,
    name_of,
    scanned,
    vmapped,
)
from tests.sharding.meshes import AUTO, EXPLICIT, make_mesh, operands, plain_attention, slow

HEADS = jax.P("data", None, "model")


def attention(q, k, v, **how):
    return splash_attn.dot_product_attention(q, k, v, is_causal=True, **how)


def context_parallel(strategy, q, k, v, **how):
    return splash_attn.context_parallel_attention(
        q, k, v, axis_name="model", is_causal=True, strategy=strategy, **how
    )


def manual(q, k, v, sinks):
    specs = (HEADS, jax.P("data"), jax.P("data"), jax.P("model"))
    attend = jax.shard_map(lambda *x: attention(*x[:3], sinks=x[3]), in_specs=specs, out_specs=HEADS)
    return attend(q, k, v, sinks)


SPLITS = {
    "automatic": (AUTO, functools.partial(attention, batch_axis_name="data", head_axis_name="model")),
    "explicit": (EXPLICIT, lambda q, *kv, **how: attention(jax.reshard(q, HEADS), *kv, **how)),
    "manual": (AUTO, manual),
    "ring": (AUTO, functools.partial(context_parallel, "ring")),
    "all_gather": (AUTO, functools.partial(context_parallel, "all_gather")),
}
PROGRAMS = [
    [jvp],
    [linearized],
    [jacfwd],
    [mean_flow, scanned, jax.checkpoint],
    [jvp, vmapped],
    [jvp, grad],
    [grad, jvp],
]
QUICK = [("ring", [jvp]), ("automatic", [jvp])]


@pytest.mark.parametrize(
    ("split", "transforms"),
    [(x, y) if (x, y) in QUICK else slow(x, y) for x in SPLITS for y in PROGRAMS],
    ids=lambda value: name_of(value) or value,
)
def test_derivatives_match_one_device(split, transforms):
    kind, attend = SPLITS[split]

    def ours(q, k, v):
        out = attend(q, k, v, sinks=q[0, 0, :, 0])
        return jax.reshard(out, jax.P()) if kind == EXPLICIT else out

    def plain(q, k, v):
        return plain_attention(q, k, v, q[0, 0, :, 0], is_causal=True)[0]

    arrays = operands(32, kv_heads=1, dim=8)
    wanted = helpers.quick_jit(composed(transforms, plain), *arrays)
    with jax.set_mesh(make_mesh(kind, data=2, model=4)):
        found = helpers.quick_jit(composed(transforms, ours), *arrays)
    for array, reference in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
        np.testing.assert_allclose(array, reference, atol=1e-5 * np.abs(reference).max())


def test_mean_flow_goes_round_the_ring_once_each_way():
    with jax.set_mesh(make_mesh(model=4)):
        rows = splash_attn.explain(mean_flow(SPLITS["ring"][1]), *operands(32), chip="cpu")
    assert rows and not any(row.has_higher_terms for row in rows)
    assert all(row.forward_passes == row.tangent_passes == row.backward_passes for row in rows)
