"""The kernels on a Hopper GPU."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import splash_attn
from tests import helpers
from tests.backends.gpu.cases import (
    AMPERE,
    CASES,
    CAUSAL,
    FUSED,
    HOPPER,
    LARGE_CASES,
    SPLIT,
    Case,
    band,
    both_passes,
    every_form,
)

pytestmark = pytest.mark.gpu


@every_form
@pytest.mark.parametrize("name", CASES | LARGE_CASES)
def test_accuracy(name, form):
    (CASES | LARGE_CASES)[name].check(form)


def test_paired_rows_give_the_gradients_of_the_split_backward():
    """It takes more heads than plain attention has room for."""
    keys = jax.random.split(jax.random.key(0), 4)
    arrays = [
        jax.random.normal(key, (2, 4090, n, 128), "bfloat16")
        for key, n in zip(keys, (32, 32, 8, 8), strict=True)
    ]

    @functools.partial(jax.jit, static_argnums=0)
    def gradients(sizes, d_out, *qkv):
        attention = functools.partial(splash_attn.dot_product_attention, is_causal=True, block_sizes=sizes)
        return jax.vjp(attention, *qkv)[1](d_out)

    paired, split = (gradients(sizes, *arrays) for sizes in (None, splash_attn.BlockSizes(128, 128)))
    for x, y in zip(*jax.tree.map(np.float32, (paired, split)), strict=True):
        assert (np.linalg.norm(x - y, axis=-1) <= 0.02 * np.linalg.norm(y, axis=-1) + 1e-3).all()


@pytest.mark.parametrize("form", HOPPER, ids=str)
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_value_that_is_not_finite_spoils_dq_and_dk_but_not_dv(value, form):
    case = CASES["full"]
    inputs = case.inputs()
    run = jax.jit(functools.partial(both_passes, settings=case.settings(inputs, form)))
    spoiled = inputs._replace(v=inputs.v.at[:, :, 7, 3].set(value))
    (_, clean), (_, found) = (run(x, helpers.random_cotangents(inputs)) for x in (inputs, spoiled))
    assert not any(np.isfinite(np.float32(x)).any() for x in (found.q, found.k))
    # The fused kernel adds dv's parts in any order, which can move a rounding by one place.
    np.testing.assert_allclose(np.float32(found.v), np.float32(clean.v), 2**-7, 1e-6, equal_nan=False)


@every_form
def test_a_thousand_repeats_neither_hang_nor_drift(form):
    case = LARGE_CASES["many-documents"]
    inputs = case.inputs()
    arguments = inputs, helpers.random_cotangents(inputs)
    settings = case.settings(inputs, form)
    whole_groups = dataclasses.replace(settings.block_sizes, heads_per_step_bwd=2 if form.fused else None)
    settings = dataclasses.replace(settings, block_sizes=whole_groups)
    run = jax.jit(lambda *arguments: jax.tree.leaves(both_passes(*arguments, settings)))
    first = run(*arguments)

    @jax.jit
    def widen(gaps, results):
        return [
            jax.numpy.maximum(gap, jax.numpy.where(new == old, 0, abs(new - old)).max().astype(np.float32))
            for gap, new, old in zip(gaps, results, first, strict=True)
        ]

    gaps = [np.float32(0)] * len(first)
    for _ in range(1000):
        gaps = widen(gaps, run(*arguments))
    *outputs, dq, dk, dv = map(float, gaps)
    assert {*outputs, dk, dv} == {0}
    # The fused kernel adds into dq in any order, which can move a rounding by one place.
    assert dq <= (2**-7 * float(abs(first[-3]).max()) if form.fused else 0)


@pytest.mark.parametrize("form", HOPPER, ids=str)
def test_extra_memory_is_float32_gradients_the_outputs_remainder_and_the_row_statistics(form):
    q, kv = (jax.ShapeDtypeStruct((2, 8192, heads, 128), "bfloat16") for heads in (32, 8))
    sizes = splash_attn.BlockSizes(128, 128, use_fused_bwd_kernel=form.fused)

    def step(q, k, v, d_out):
        attention = functools.partial(splash_attn.dot_product_attention, is_causal=True, block_sizes=sizes)
        out, pull_back = jax.vjp(attention, q, k, v)
        return out, pull_back(d_out)

    temporary = jax.jit(step).lower(q, kv, kv, q).compile().memory_analysis().temp_size_in_bytes
    float32_gradients, float32_rows = 4 * (q.size + 2 * kv.size), 4 * q.size // 128
    remainder = 2 * q.size
    assert temporary <= form.fused * float32_gradients + remainder + 5 * float32_rows


@pytest.mark.parametrize("form", HOPPER, ids=str)
@pytest.mark.parametrize(("precision", "most_error"), [("DEFAULT", 6e-3), ("HIGH", 3e-5)])
def test_lower_precisions_of_float32(precision, most_error, form):
    case = CASES["float32"]
    inputs = case.inputs()
    cotangents = helpers.random_cotangents(inputs)

    def results(precision):
        call = inputs._replace(
            scoring=dataclasses.replace(inputs.scoring, precision=jax.lax.Precision[precision])
        )
        outputs, gradients = jax.jit(both_passes, static_argnums=2)(
            call, cotangents, case.settings(call, form)
        )
        return map(np.asarray, (outputs.out, *gradients[:3]))

    for found, exact in zip(results(precision), results("HIGHEST"), strict=True):
        assert found.dtype == np.float32
        assert most_error / 30 < np.linalg.norm(found - exact) / np.linalg.norm(exact) < most_error


@pytest.mark.parametrize(
    ("dtype", "form"),
    [("bfloat16", SPLIT), ("bfloat16", FUSED), ("float32", SPLIT), ("bfloat16", AMPERE[1])],
    ids=str,
)
@pytest.mark.parametrize("factor", [1e4, 1e7, 1e9, 1e30])
def test_huge_logits_pick_the_right_values_and_give_finite_gradients(dtype, form, factor):
    case = Case(band(300, band=CAUSAL), {"dtype": jax.numpy.dtype(dtype), "head_dim": 128})
    inputs = case.inputs()
    inputs = inputs._replace(q=inputs.q * factor)
    run = jax.jit(both_passes, static_argnums=2)
    outputs, gradients = run(inputs, helpers.random_cotangents(inputs), case.settings(inputs, form))
    q, k, v = (np.asarray(x).astype(np.float64) for x in inputs[:3])
    logits = np.where(np.tri(300), q @ k.mT * inputs.scoring.scale, -np.inf)
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    np.testing.assert_allclose(
        outputs.out.astype(np.float32), weights / weights.sum(-1, keepdims=True) @ v, atol=0.03
    )
    assert all(np.isfinite(x.astype(np.float32)).all() for x in (outputs.logsumexp, *gradients[:3]))
