"""The kernels on a Hopper GPU."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import splash_attn
from tests import helpers
from tests.backends.hopper.cases import CASES, LARGE_CASES, both_passes

pytestmark = pytest.mark.gpu
FORMS = pytest.mark.parametrize("fused", [False, True], ids=["split", "fused"])


@FORMS
@pytest.mark.parametrize("name", CASES | LARGE_CASES)
def test_accuracy(name, fused):
    (CASES | LARGE_CASES)[name].check(fused)


@FORMS
def test_a_thousand_repeats_neither_hang_nor_drift(fused):
    case = LARGE_CASES["many-documents"]
    inputs = case.inputs()
    arguments = inputs, helpers.random_cotangents(inputs)
    settings = case.settings(inputs, fused)
    whole_groups = dataclasses.replace(settings.block_sizes, heads_per_step_bwd=2 if fused else None)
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
    out, logsumexp, dq, dk, dv = map(float, gaps)
    assert out == logsumexp == dk == dv == 0
    # The fused kernel adds into dq in any order, which can move a rounding by one place.
    assert dq <= (2**-7 * float(abs(first[2]).max()) if fused else 0)


@FORMS
def test_extra_memory_is_a_float32_dq_at_most_and_the_row_statistics(fused):
    q, kv = (jax.ShapeDtypeStruct((2, 8192, heads, 128), "bfloat16") for heads in (32, 8))
    sizes = splash_attn.BlockSizes(128, 128, use_fused_bwd_kernel=fused)

    def step(q, k, v, d_out):
        attention = functools.partial(splash_attn.dot_product_attention, is_causal=True, block_sizes=sizes)
        out, pull_back = jax.vjp(attention, q, k, v)
        return out, pull_back(d_out)

    temporary = jax.jit(step).lower(q, kv, kv, q).compile().memory_analysis().temp_size_in_bytes
    float32_dq, float32_rows = 4 * q.size, 4 * q.size // 128
    assert temporary <= fused * float32_dq + 5 * float32_rows
