"""Uses of JAX transformations that have broken attention kernels. Each runs on every back end."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splash_attn
from splash_attn import CausalMask, LocalMask, MultiHeadMask, splash_attention_mask
from tests import helpers
from tests.api import support
from tests.api.support import assert_accurate, band, plain, qkv

SHAPE = (192, 192)


def through(kernel, q, k, v):
    """Calls a splash kernel on `[1, seq, heads, dim]` arrays."""
    return kernel(*(x[0].swapaxes(0, 1) for x in (q, k, v))).swapaxes(0, 1)[None]


def assert_output_accurate(attend, allowed, **options):
    helpers.assert_matches(attend, lambda *arrays: plain(*arrays, allowed)[0], *qkv(SHAPE[0]), **options)


def strided(stride):
    distance = jnp.arange(SHAPE[0])[:, None] - jnp.arange(SHAPE[1])
    return (distance >= 0) & (distance % stride == 0)


@support.computing_on_each_route
def test_mask_made_inside_jit(route):
    attend = jax.jit(lambda stride, *arrays: route(*arrays, strided(stride)))
    assert_accurate(functools.partial(attend, 3), qkv(SHAPE[0]), np.asarray(strided(3)))


@support.on_each_backend
def test_kernel_made_in_a_while_loop_and_passed_to_jit(route):
    def attend(*arrays):
        def body(state):
            kernel = route.kernel(strided(state[0] + 1)[None])
            return state[0] + 1, jax.jit(through)(kernel, *arrays)

        return jax.lax.while_loop(lambda state: state[0] < 2, body, (0, jnp.zeros_like(arrays[0])))[1]

    assert_output_accurate(attend, np.asarray(strided(2)), gradients=False)


@support.computing_on_each_route
def test_gradient_of_scan_of_checkpoint_of_nested_vmap(route):
    def layers(attend, q, k, v):
        inner = jax.vmap(lambda q, k: attend(q, k, v)[0], in_axes=(0, None))
        layer = jax.checkpoint(jax.vmap(inner))
        return jax.lax.scan(lambda q, _: (layer(q, k) / 8, None), q, length=2)[0]

    q, k, v = qkv(SHAPE[0], batch=6, heads=1)
    helpers.assert_matches(
        functools.partial(layers, functools.partial(route, mask=CausalMask(SHAPE))),
        functools.partial(layers, functools.partial(plain, allowed=band(*SHAPE, high=0))),
        q.reshape(2, 3, 1, *q.shape[1:]),
        k[:2, None],
        v[:1],
    )


@support.on_each_backend
def test_named_residuals_spare_the_second_forward_pass(route):
    kernel = route.kernel(MultiHeadMask([CausalMask(SHAPE)]), residual_checkpoint_name="context")
    attend, policies = functools.partial(through, kernel), jax.checkpoint_policies

    def passes(policy):
        def loss(*arrays):
            return jax.checkpoint(attend, policy=policy)(*arrays).astype(jnp.float32).sum()

        jaxpr = jax.make_jaxpr(jax.value_and_grad(loss, (0, 1, 2)))(*qkv(SHAPE[0])).jaxpr
        names = [equation.primitive.name for equation in support.equations(jaxpr)]
        return names.count("dot_general" if route.backend == "xla" else "splash_attention")

    saved = policies.save_only_these_names("context")
    offloaded = policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["context"],
        offload_src="device",
        offload_dst="pinned_host",
    )
    assert passes(saved) == passes(offloaded) == passes(policies.everything_saveable) < passes(None)
    assert_output_accurate(jax.checkpoint(attend, policy=saved), band(*SHAPE, high=0))


@support.on_each_backend
def test_jvp_and_second_derivatives(route):
    def tangent(attend, *arrays):
        return jax.jvp(lambda *arrays: attend(*arrays)[0], arrays, arrays[::-1])[1]

    def gradient(attend, *arrays):
        return jax.grad(lambda *arrays: (attend(*arrays)[0] ** 2).sum(), (0, 1, 2))(*arrays)

    attend, expected = functools.partial(route, mask=CausalMask(SHAPE, -3)), band(*SHAPE, high=-3)
    for derivative, options in ((tangent, {"gradients": False}), (gradient, {})):
        check = functools.partial(
            helpers.assert_matches,
            functools.partial(derivative, attend),
            functools.partial(derivative, functools.partial(plain, allowed=expected)),
            *qkv(SHAPE[0], heads=1),
            **options,
        )
        check()


@support.on_each_backend
def test_kernel_made_under_one_jit_is_reused_under_shard_map_in_another(route):
    make = functools.cache(lambda: route.kernel(MultiHeadMask([LocalMask(SHAPE, (70, 0), 0)] * 2)))
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("heads",))
    with jax.checking_leaks():
        jax.eval_shape(jax.jit(lambda *arrays: through(make(), *arrays)), *qkv(SHAPE[0]))
    spec = jax.P(None, None, "heads")
    sharded = jax.shard_map(
        functools.partial(through, make()), mesh=mesh, in_specs=spec, out_specs=spec, check_vma=True
    )
    assert_output_accurate(sharded, band(*SHAPE, low=-70, high=0))


ORDER = np.random.default_rng(0).permutation(SHAPE[0]).astype(np.int32)


class BalancedCausalMask(splash_attention_mask._ComputableMask):
    def __init__(self, shape):
        super().__init__(shape=shape, mask_function=lambda q_ids, kv_ids: q_ids >= kv_ids, shard_count=1)
        self.q_sequence = ORDER

    def __eq__(self, other):
        return isinstance(other, type(self)) and np.array_equal(self.q_sequence, other.q_sequence)

    def __hash__(self):
        return hash((type(self), self.shape, self.q_sequence.tobytes()))


class BalancedLocalMask(LocalMask):
    def __init__(self, shape):
        super().__init__(shape, window_size=(40, 0), offset=0)
        self.q_sequence = ORDER


@support.on_each_backend
@pytest.mark.parametrize(
    ("kind", "low"),
    [(BalancedCausalMask, -np.inf), pytest.param(BalancedLocalMask, -40, marks=pytest.mark.slow)],
)
def test_reordered_mask_as_a_static_argument_and_kernel_as_a_result(route, kind, low):
    make = jax.jit(route.kernel, static_argnums=0)
    kernel = make(MultiHeadMask(masks=(kind(SHAPE),) * 2))
    assert_output_accurate(functools.partial(through, kernel), band(*SHAPE, low=low, high=0)[ORDER])


def test_equal_masks_and_kernels_share_one_trace():
    traces = []
    make = jax.jit(
        lambda mask: traces.append(mask) or splash_attn.make_splash_mha_single_device(mask), static_argnums=0
    )
    first, second = (make(MultiHeadMask([BalancedLocalMask(SHAPE)])) for _ in range(2))
    third = splash_attn.make_splash_mha_single_device(MultiHeadMask([BalancedLocalMask(SHAPE)]))
    assert len(traces) == 1 and len({jax.tree.structure(kernel) for kernel in (first, second, third)}) == 1
