"""Derivatives, rematerialisation and batching, which all back ends share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splash_attn
from splash_attn.backends import reference
from splash_attn.core.backend import Inputs
from splash_attn.core.options import Options
from splash_attn.dispatch import autodiff
from splash_attn.masks.pattern import Band, Pattern, SegmentIds
from splash_attn.scoring.scoring import Scoring
from tests import helpers
from tests.sharding.meshes import INTERPRETED, kernels_in, operands, plain_attention, slow

LENGTH = 24
CAUSAL = Pattern(LENGTH, LENGTH, Band(high=0))
BACK_ENDS = [
    pytest.param(INTERPRETED, id="tpu"),
    pytest.param({}, id="cpu"),
    pytest.param({"implementation": "gpu"}, id="gpu", marks=pytest.mark.gpu),
]


def attention(q, k, v, **how):
    return splash_attn.dot_product_attention(q, k, v, is_causal=True, **how)


def loss(q, k, v, **how):
    return jnp.square(attention(q, k, v, **how).astype(jnp.float32)).sum()


@pytest.mark.parametrize("how", BACK_ENDS)
def test_a_loss_on_the_logsumexp_alone(how):
    def ours(q, k, v, sinks):
        return attention(q, k, v, sinks=sinks, return_residual=True, **how)[1]

    arrays = operands(LENGTH, dim=64, dtype=jnp.bfloat16, sinks=True)
    helpers.assert_matches(ours, lambda *x: plain_attention(*x, is_causal=True)[1], *arrays)


def test_a_sink_of_minus_infinity_on_a_row_with_no_key_has_no_gradient():
    q, k, v = operands(LENGTH)
    hidden = np.arange(LENGTH)[:, None] > 0
    gradient = jax.jit(jax.grad(lambda sinks: loss(q, k, v, mask=hidden, sinks=sinks)))(jnp.full(4, -jnp.inf))
    np.testing.assert_array_equal(gradient, 0)


@pytest.mark.parametrize("how", BACK_ENDS)
def test_grad_of_checkpoint_of_nested_vmap_with_some_operands_unbatched(how):
    inputs = helpers.random_inputs(CAUSAL, batch=2, kv_heads=1, sinks=True)
    ids = np.arange(LENGTH, dtype=np.int32) // np.array([5, 9, 24], np.int32).reshape(3, 1, 1, 1)

    def mapped(attend):
        def one(q, v, sinks, ids):
            pattern = Pattern(LENGTH, LENGTH, CAUSAL.band, segments=SegmentIds(ids, ids))
            return attend(Inputs(q, inputs.k.astype(q.dtype), v, pattern, Scoring(0.125, sinks=sinks)))[:2]

        inner = jax.vmap(one, in_axes=(2, None, None, 0))
        return jax.checkpoint(lambda *x: jax.vmap(inner, in_axes=(None, 0, 0, None))(*x, ids))

    ours = mapped(lambda inputs: autodiff.attend(inputs, Options(**how)))
    plain = mapped(reference.attention)
    q, v = helpers.normal(1, (2, 2, 3, LENGTH, 64), jnp.bfloat16), jnp.stack([inputs.v, -inputs.v])
    helpers.assert_matches(ours, plain, q, v, helpers.normal(2, (2, 1, 2)))


def test_vmap_is_the_kernels_batch_axis():
    arrays = [np.broadcast_to(x, (3, 5, *x.shape)) for x in operands(128, dim=128)]
    step = jax.vmap(jax.vmap(jax.grad(functools.partial(loss, implementation="tpu"), (0, 1, 2))))
    jaxpr = jax.make_jaxpr(step)(*arrays)
    assert kernels_in(jaxpr)
    assert all(30 in kernel.outvars[0].aval.shape for kernel in kernels_in(jaxpr))


def layers(q, k, v, attend, policy=None):
    def layer(q, _):
        return jnp.sin(attend(q, k, v)), None

    return jax.lax.scan(jax.checkpoint(layer, policy=policy), q, length=2)[0]


NAME = splash_attn.RESIDUAL_CHECKPOINT_NAME
SAVE = jax.checkpoint_policies.save_only_these_names(NAME)
OFFLOAD = jax.checkpoint_policies.save_and_offload_only_these_names(
    names_which_can_be_saved=[],
    names_which_can_be_offloaded=[NAME],
    offload_src="device",
    offload_dst="pinned_host",
)


@pytest.mark.slow
@pytest.mark.parametrize("policy", [SAVE, OFFLOAD])
def test_scan_over_rematerialised_layers(policy):
    ours = functools.partial(layers, attend=functools.partial(attention, **INTERPRETED), policy=policy)
    plain = functools.partial(layers, attend=lambda *x: plain_attention(*x, is_causal=True)[0])
    helpers.assert_matches(ours, plain, *operands(LENGTH, dtype=jnp.bfloat16))


@pytest.mark.parametrize(("policy", "forwards"), [(None, 2), (SAVE, 1), (OFFLOAD, 1)])
def test_saved_residuals_leave_one_forward_kernel(policy, forwards):
    attend = jax.vmap(functools.partial(attention, implementation="tpu"))
    arrays = operands(128, dim=128)
    without_remat = jax.make_jaxpr(jax.grad(lambda *x: attend(*x).sum()))(*arrays)
    jaxpr = jax.make_jaxpr(jax.grad(lambda *x: layers(*x, attend, policy).sum()))(*arrays)
    assert len(kernels_in(jaxpr)) == len(kernels_in(without_remat)) - 1 + forwards


def jvp(function):
    return lambda q, k, v: jax.jvp(function, (q, k, v), (jnp.cos(q), v, k))[1]


def grad_of_grad(function):
    return jax.grad(lambda *x: jnp.square(jax.grad(function, 1)(*x)).sum())


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the default is a kernel here")
@pytest.mark.parametrize("derivative", [jvp, slow(grad_of_grad)])
def test_higher_derivatives_work_by_default_on_a_cpu(derivative):
    arrays = operands(8, batch=1)
    ours = derivative(loss)
    plain = derivative(lambda *x: jnp.square(plain_attention(*x, is_causal=True)[0]).sum())
    np.testing.assert_allclose(jax.jit(ours)(*arrays), jax.jit(plain)(*arrays), rtol=1e-4, atol=1e-4)
