"""The kernels lower for CUDA without a GPU, and their programs have the shape that their speed rests on."""

import dataclasses
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splash_attn
from splash_attn.backends.gpu import sm90, split_kv
from splash_attn.backends.gpu.mask_tables import Tables
from splash_attn.backends.gpu.sm90.config.plan import HopperPlan
from splash_attn.core.backend import Kernel, Problem
from tests import helpers
from tests.backends.gpu.cases import CASES, Form, both_passes

FUSED = ("full", "four-warpgroups", "documents", "mask-for-each-head", "wide-capped", "capped", "decode")
SPLIT = ("one-token", "window-packed-heads", "three-warpgroups", "traced-mask", "latent", "split-keys")
SLOW = ("padded", "padded-decode", "odd-head-dim", "narrow-tiles", "uneven-wide", "float32-capped")
LIKE_PTXAS = ("full", "documents", "wide-capped", "capped", "window-packed-heads", "latent")
"""`test_ptxas.py` lowers calls of these kinds too."""


def traced(name, fused, **changes):
    case = dataclasses.replace(CASES[name], **changes)
    inputs = case.inputs()
    settings = case.settings(inputs, Form("h100", fused))
    return jax.jit(both_passes, static_argnums=2).trace(inputs, helpers.random_cotangents(inputs), settings)


def for_cuda(trace):
    return trace.lower(lowering_platforms=("cuda",)).as_text()


def equations(jaxpr, enter=lambda equation: True):
    for equation in jaxpr.eqns:
        yield equation
        if enter(equation):
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from equations(inner, enter)


def step_through_entry_point(shape, kv_heads, **options):
    q, kv = (
        jax.ShapeDtypeStruct((*shape[:2], heads, shape[3]), jnp.bfloat16) for heads in (shape[2], kv_heads)
    )

    def step(q, k, v, d_out):
        out, pull_back = jax.vjp(
            lambda *x: splash_attn.dot_product_attention(*x, implementation="gpu", **options), q, k, v
        )
        return out, pull_back(d_out)

    return jax.jit(step).trace(q, kv, kv, q)


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        *(
            pytest.param(x, x in FUSED, marks=pytest.mark.slow if x in LIKE_PTXAS else ())
            for x in FUSED + SPLIT
        ),
        *(pytest.param(x, False, marks=pytest.mark.slow) for x in SLOW),
    ],
)
def test_lowers(name, fused):
    assert for_cuda(traced(name, fused)).count("@mosaic_gpu") == (2 if fused else 3)


def test_competing_blocks_lower_through_the_entry_point_with_no_padding_and_no_effects():
    with jax.enable_x64(True):
        trace = step_through_entry_point((2, 2048, 8, 128), 2, is_causal=True)
        text = for_cuda(trace)
    assert text.count("@mosaic_gpu") == 2
    assert "stablehlo.pad" not in text
    assert not trace.jaxpr.effects


@pytest.mark.parametrize("shape", [(64, 197, 12, 40), (16, 729, 16, 72)])
def test_odd_shapes_and_lengths_touch_no_large_array_outside_the_kernels(shape):
    lengths = np.arange(shape[0], dtype=np.int32)
    trace = step_through_entry_point(
        shape, shape[2], query_seq_lengths=lengths, key_value_seq_lengths=lengths
    )
    module = for_cuda(trace)
    large = rf"tensor<{shape[0]}x\d+x\d+x(?:{shape[3]}|64|128)x(?:bf16|f32)>"
    operations = set(re.findall(rf"= \"?(stablehlo\.\w+).*{large}.*$", module, re.MULTILINE))
    # XLA cancels the transpositions, and drops the zeros that stand for the kernels' fresh results.
    assert operations == {"stablehlo.custom_call", "stablehlo.transpose", "stablehlo.broadcast_in_dim"}


@pytest.mark.parametrize("name", ["one-tile-of-blocks", "one-tile-of-array"])
def test_no_schedule_takes_a_minimum_of_narrow_integers(name):
    """ptxas gets comparisons with one wrong, which made every tile of these masks empty."""
    pattern = CASES[name].pattern()
    plan = HopperPlan.of(
        Kernel.FORWARD, splash_attn.BlockSizes(128, 96), Problem.of(CASES[name].inputs()), "h100"
    )
    module = for_cuda(jax.jit(lambda pattern: Tables.of(pattern, plan)).trace(pattern))
    assert "xi8>" in module
    assert not re.findall(r"stablehlo\.(?:minimum|maximum|clamp).*xu?i(?:8|16)>", module)


@pytest.mark.parametrize("fused", [False, True])
def test_full_tiles_run_no_mask_code(fused):
    def is_mask(equation):
        return equation.primitive.name == "select_n" and equation.outvars[0].aval.shape == (64, 128)

    def is_choice_of_mask(equation):
        if equation.primitive.name != "cond" or len(equation.outvars) != 1:
            return False
        skipped, taken = equation.params["branches"]
        return not skipped.eqns and any(map(is_mask, equations(taken)))

    def is_kernel(equation):
        return equation.primitive.name == "mpmd_map"

    def kernels(name):
        trace = traced(name, fused, sizes=splash_attn.BlockSizes.get_default(), shape={"batch": 2})
        found = [x for x in equations(trace.jaxpr, lambda x: not is_kernel(x)) if is_kernel(x)]
        assert len(found) == (2 if fused else 3)
        return [jaxpr for x in found for jaxpr in jax.extend.core.jaxprs_in_params(x.params)]

    for kernel in kernels("documents"):
        assert any(map(is_mask, equations(kernel)))
        assert not any(map(is_mask, equations(kernel, lambda equation: not is_choice_of_mask(equation))))
    for kernel in kernels("full"):
        assert not any(map(is_mask, equations(kernel)))


def test_few_queries_split_the_keys_across_the_chip():
    problem = Problem(1, 4, 32768, 8, 8, 128, 128, "bfloat16", 32768)
    plan = HopperPlan.of(
        Kernel.FORWARD, sm90.resolve_block_sizes(None, None, problem, "h100"), problem, "h100"
    )
    assert 120 < split_kv.count_splits(problem, plan) * problem.q_heads <= 132


def test_a_small_weight_keeps_float16s_precision_in_the_backward_pass():
    problem = Problem(1, 128, 128, 1, 1, 64, 64, "bfloat16", 128)
    plan = HopperPlan.of(Kernel.DKV, splash_attn.BlockSizes.get_default(), problem, "h100")
    weights = np.geomspace(2e-9, 1.5, 1000) * plan.weight_gain
    np.testing.assert_allclose(weights.astype(np.float16), weights, rtol=2**-11)


@pytest.mark.slow
def test_every_process_lowers_the_same_program_for_the_persistent_cache():
    script = "from tests.backends.gpu.test_lowering import *; print(for_cuda(traced('documents', True)))"
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second and b"mosaic_gpu" in first
