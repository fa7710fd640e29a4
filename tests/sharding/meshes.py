"""Meshes, inputs and plain attention for the sharding tests."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies
from jax.extend.core import jaxprs_in_params

from splash_attn import BlockSizes
from tests import helpers, plain

AUTO, EXPLICIT = jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit
# The interpreted kernels that compile soonest.
ONE_HEAD = {"heads_per_step": 1, "heads_per_step_bwd": 1}
INTERPRETED = {"interpret": True, "block_sizes": BlockSizes(128, 128, use_fused_bwd_kernel=True, **ONE_HEAD)}
QUICKLY = {"xla_backend_optimization_level": 0}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def make_mesh(kind=AUTO, devices=None, **sizes):
    devices = (devices or jax.devices("cpu"))[: math.prod(sizes.values())]
    return jax.sharding.Mesh(np.reshape(devices, tuple(sizes.values())), tuple(sizes), (kind,) * len(sizes))


def operands(length, *, batch=2, q_heads=4, kv_heads=2, dim=16, dtype=jnp.float32, sinks=False):
    """Query, key and value, and perhaps sinks, on the host."""
    heads = (q_heads, kv_heads, kv_heads)
    arrays = [helpers.normal(seed, (batch, length, count, dim), dtype) for seed, count in enumerate(heads)]
    return jax.device_get((*arrays, helpers.normal(3, (q_heads,))) if sinks else tuple(arrays))


def plain_attention(
    q,
    k,
    v,
    sinks=None,
    *,
    mask=None,
    is_causal=False,
    local_window_size=None,
    segment_ids=None,
    logits_soft_cap=None,
):
    """The output and logsumexp, from a mask worked out pair by pair."""
    ahead = np.arange(k.shape[1]) - np.arange(q.shape[1])[:, None]
    allowed = np.ones((1, 1, *ahead.shape), bool)
    if is_causal:
        allowed = allowed & (ahead <= 0)
    if local_window_size is not None:
        allowed = allowed & (-local_window_size[0] <= ahead) & (ahead <= local_window_size[1])
    if mask is not None:
        allowed = allowed & mask[(slice(None),) * len(mask.shape)]
    if segment_ids is not None:
        allowed = allowed & (segment_ids[:, None, :, None] == segment_ids[:, None, None, :])
    return plain.plain_attention(q, k, v, allowed, sinks, cap=logits_soft_cap)[:2]


def collectives(compiled):
    kinds = "all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute"
    return set(re.findall(rf" ({kinds})(?:-start)?\(", compiled.as_text()))


def kernels_in(jaxpr):
    """The equations of every Pallas kernel in a jaxpr."""
    found = []
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("pallas_call", "mpmd_map", "core_map"):
            found.append(equation)
        else:
            found += [kernel for inner in jaxprs_in_params(equation.params) for kernel in kernels_in(inner)]
    return found


def tpu_devices(topology):
    """Devices that can be compiled for, with no chip attached."""
    return topologies.get_topology_desc(topology, "tpu").devices


def shapes_on(mesh, arrays, specs):
    return [
        jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=jax.NamedSharding(mesh, spec))
        for array, spec in zip(arrays, specs, strict=True)
    ]
