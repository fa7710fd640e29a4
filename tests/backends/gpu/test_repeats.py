"""The same bits on every run, when XLA is asked for them. Under `make test-gpu`, others load the card."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest

import splash_attn
from tests import helpers
from tests.backends.gpu.cases import AMPERE_SPLIT, CASES, FUSED, LARGE_CASES, SPLIT, both_passes
from tests.backends.gpu.mods.calls import CALLS, LARGE_CALLS

pytestmark = pytest.mark.gpu

EVERY_CALL = CASES | LARGE_CASES | CALLS | LARGE_CALLS
REPEATS = 1000


@pytest.fixture(autouse=True)
def deterministic_ops(monkeypatch):
    """XLA has read its flags by now, but the library reads them as it traces."""
    jax.devices()
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_exclude_nondeterministic_ops")
    jax.clear_caches()
    yield
    jax.clear_caches()


@jax.jit
def differences(first, later):
    """How many values of each array have other bits."""

    def bits(array):
        return jax.lax.bitcast_convert_type(array, f"uint{8 * array.dtype.itemsize}")

    pairs = zip(*map(jax.tree.leaves, (first, later)), strict=True)
    return jnp.stack([(bits(x) != bits(y)).sum() for x, y in pairs])


def assert_repeats(run):
    first = run()
    assert all(jnp.isfinite(x).all() and x.any() for x in jax.tree.leaves(first[1]))
    assert not sum(differences(first, run()) for _ in range(REPEATS)).any()


def assert_call_repeats(shapes, compiler_options=None, **options):
    """`shapes` are those of the output's cotangent, and then of the call's arrays."""
    arrays = [jnp.asarray(helpers.normal(seed, shape, jnp.bfloat16)) for seed, shape in enumerate(shapes)]

    @functools.partial(jax.jit, compiler_options=compiler_options)
    def step(d_out, *primals):
        out, pull_back = jax.vjp(functools.partial(splash_attn.dot_product_attention, **options), *primals)
        return out, pull_back(d_out)

    assert_repeats(functools.partial(step, *arrays))


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *(
            (name, form)
            for name in ("many-documents", "many-tables")
            for form in (FUSED, SPLIT, AMPERE_SPLIT)
        ),
        *((name, form) for name in ("many-shared-biases", "many-gates") for form in (SPLIT, AMPERE_SPLIT)),
        # Heads that are spread, delta found by the kernel, lengths, float32, and rows that are split.
        *(
            (name, FUSED)
            for name in ("prepostprocess", "padded-prepostprocess", "many-float32-items", "few-gates")
        ),
    ],
    ids=str,
)
def test_both_passes_repeat(name, form):
    inputs = EVERY_CALL[name].inputs()
    settings = EVERY_CALL[name].settings(inputs, form)
    assert settings.block_sizes.use_fused_bwd_kernel == form.fused
    run = jax.jit(functools.partial(both_passes, settings=settings))
    assert_repeats(functools.partial(run, *jax.device_put((inputs, helpers.random_cotangents(inputs)))))


@pytest.mark.parametrize("name", EVERY_CALL)
def test_accuracy_of_the_fused_backward_that_repeats(name):
    EVERY_CALL[name].check(FUSED)


@pytest.mark.parametrize("multiprocessors", [3, 500])
def test_the_fused_backward_finishes_with_few_blocks_or_with_more_than_can_run(multiprocessors):
    case = LARGE_CASES["prepostprocess"]
    inputs = case.inputs()
    settings = dataclasses.replace(case.settings(inputs, FUSED), multiprocessors=multiprocessors)
    cotangents = helpers.random_cotangents(inputs)
    outputs, gradients = jax.jit(both_passes, static_argnums=2)(inputs, cotangents, settings)
    helpers.assert_passes_accurate(inputs, outputs, cotangents, gradients)


@pytest.mark.parametrize("implementation", ["hopper", "ampere", "cudnn_only"])
def test_the_flag_for_deterministic_ops_makes_any_kernels_repeat(implementation):
    """XLA itself passes it on to cuDNN."""
    shapes = [(4, 1024, 8, 64)] * 4 + [(1, 8, 1024, 1024)] * (implementation != "cudnn_only")
    flag = {"xla_gpu_exclude_nondeterministic_ops": True}
    assert_call_repeats(shapes, compiler_options=flag, implementation=implementation)


def test_dropout_repeats_on_wide_heads():
    """Without the fence in `streamed_terms.release`, every run's output differs."""
    shapes = [(2, 2048, 16, 256)] * 4
    assert_call_repeats(shapes, is_causal=True, dropout_rate=0.1, dropout_rng=jax.random.key(0))
