"""What the TPU kernels' jaxprs show: no mask code on full tiles, and no grid step for empty blocks."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

from splash_attn import BlockSizes, QKVLayout, SegmentIds
from splash_attn.backends import defaults, tpu
from splash_attn.backends.tpu import vmem
from splash_attn.backends.tpu.grid import Grid
from splash_attn.backends.tpu.tiling import Tiling
from splash_attn.core.backend import Cotangents, Inputs, Kernel, Problem, Settings
from splash_attn.masks.pattern import Band, Blocks, Pattern
from splash_attn.pair_functions.tracing import Coordinates
from splash_attn.scoring.dropout import Dropout
from splash_attn.scoring.score_mod import score_function
from splash_attn.scoring.scoring import Scoring

SIZES = BlockSizes(
    *[256] * 8, block_q_compute=256, block_q_dkv_compute=256, heads_per_step=1, heads_per_step_bwd=1
)


def shapes(pattern, batch=1):
    q, k = (
        jax.ShapeDtypeStruct((batch, 2, length, 128), jnp.bfloat16)
        for length in (pattern.q_len, pattern.kv_len)
    )
    return Inputs(q, k, k, pattern)


def step_jaxpr(pattern, sizes=SIZES):
    return jaxpr_of(shapes(pattern), sizes)


def jaxpr_of(inputs, sizes, chip="v6e", cost=None):
    problem = Problem.of(inputs)
    resolved = tpu.resolve_block_sizes(sizes, defaults.nearest(chip, problem), problem, chip)
    settings = Settings(resolved, chip, cost_estimate=cost)

    def step(inputs):
        outputs = tpu.forward(inputs, settings)
        return tpu.backward(inputs, outputs, Cotangents(outputs.out), settings)

    return jax.make_jaxpr(step)(inputs).jaxpr


def inner_jaxprs(equation):
    for value in jax.tree.leaves(list(equation.params.values())):
        if hasattr(inner := getattr(value, "jaxpr", value), "eqns"):
            yield inner


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_jaxprs(equation):
            yield from equations(inner)


def kernels(jaxpr):
    return {each.params["name"]: each for each in equations(jaxpr) if each.primitive.name == "pallas_call"}


def masking_by_tile_body(kernel):
    """For each branch that multiplies, whether it makes any integer or boolean the size of a tile."""

    def masks(body):
        made = (variable.aval for each in equations(body) for variable in each.outvars)
        return any(aval.size >= 256 * 256 and not jnp.issubdtype(aval.dtype, jnp.floating) for aval in made)

    bodies = [inner for each in equations(kernel.params["jaxpr"]) for inner in inner_jaxprs(each)]
    return sorted(masks(body) for body in bodies if any(x.primitive.name == "dot_general" for x in body.eqns))


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (Pattern(1024, 1024), [False]),
        (Pattern(1024, 1024, Band(high=0)), [False, True]),
        (Pattern(1024, 1000), [False, True]),
        (Pattern(1024, 1024, Band(-3, 0)), [True]),
    ],
    ids=["full", "causal", "ragged", "narrow"],
)
def test_full_tiles_run_no_mask_code(pattern, expected, fused):
    found = kernels(step_jaxpr(pattern, dataclasses.replace(SIZES, use_fused_bwd_kernel=fused)))
    assert len(found) == (2 if fused else 3)
    for kernel in found.values():
        assert masking_by_tile_body(kernel) == expected


def test_empty_blocks_cost_no_grid_step():
    for kernel in kernels(step_jaxpr(Pattern(2048, 2048, Band(-256, 0)))).values():
        assert np.prod(kernel.params["grid_mapping"].grid) == 2 * (8 + 7)


def test_traced_documents_set_the_number_of_steps():
    @jax.jit
    def steps(ids):
        pattern = Pattern(2048, 2048, segments=SegmentIds(ids, ids))
        tiling = Tiling.of(Kernel.FORWARD, SIZES, Problem.of(shapes(pattern, batch=2)))
        return Grid.build(Kernel.FORWARD, tiling, pattern, "v6e").table.count

    one, unsorted = np.zeros(2048, np.int32), np.array([5, 0, 7, 2], np.int32).repeat(512)
    assert steps(np.stack([one, one])[:, None]) == 2 * 64
    assert steps(np.stack([one, unsorted])[:, None]) == 64 + 4 * 4


def test_lengths_that_divide_are_not_padded():
    assert "pad" not in {
        each.primitive.name for each in equations(step_jaxpr(Pattern(512, 1024, Band(high=0))))
    }


CHANGES = {
    **dict.fromkeys(["block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"], 512),
    **dict.fromkeys(
        ["block_q_compute", "block_kv_compute", "block_q_dkv_compute", "block_kv_dkv_compute"], 128
    ),
    **dict.fromkeys(["q_layout", "k_layout", "v_layout"], QKVLayout.SEQ_MINOR),
    **dict.fromkeys(["heads_per_step", "heads_per_step_bwd"], 2),
    "use_fused_bwd_kernel": True,
}


def test_every_setting_takes_effect():
    every = [SIZES, *(dataclasses.replace(SIZES, **{name: value}) for name, value in CHANGES.items())]
    assert len({str(step_jaxpr(Pattern(1024, 1024), sizes)) for sizes in every}) == len(every)


@pytest.mark.parametrize("chip", ["v4", pytest.param("v5p", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("batch", "heads", "has_ids"), [(4, 8, True), (1, 8, False), (1, 1, True)])
def test_both_cores_of_a_megacore_have_work(chip, batch, heads, has_ids):
    ids = jax.ShapeDtypeStruct((batch, 1, 8192), jnp.int32)
    q, k = (jax.ShapeDtypeStruct((batch, count, 8192, 128), jnp.bfloat16) for count in (heads, 1))
    pattern = Pattern(8192, 8192, Band(high=0), segments=SegmentIds(ids, ids) if has_ids else None)
    for kernel in kernels(jaxpr_of(Inputs(q, k, k, pattern), None, chip)).values():
        assert kernel.params["compiler_params"].dimension_semantics[:2] == ("parallel", "parallel")
        assert np.prod(kernel.params["grid_mapping"].grid[:2]) % 2 == 0


def test_a_mask_of_whole_blocks_runs_no_mask_code():
    pattern = Pattern(1024, 1024, blocks=Blocks(jnp.ones((1, 1, 4, 2), bool), (256, 512)))
    assert [masking_by_tile_body(kernel) for kernel in kernels(step_jaxpr(pattern)).values()] == [[False]] * 3


@pytest.mark.parametrize("is_marked", [False, True])
def test_a_bias_is_never_expanded_and_only_a_marked_one_has_a_gradient(is_marked):
    function = score_function(jnp.zeros((1, 2, 512, 1024)), None, Coordinates(8, 2, 512, 1024), jnp.float32)
    inputs = shapes(Pattern(512, 1024), batch=8)._replace(scoring=Scoring(function=function))
    jaxpr = jaxpr_of(inputs.marked([0] if is_marked else []), SIZES)
    assert max(out.aval.size for each in jaxpr.eqns for out in each.outvars) < 8 * 2 * 512 * 1024 // 2
    assert len(kernels(jaxpr)["splash_attn_dkv"].outvars) == 2 + is_marked


@pytest.mark.parametrize("precision", jax.lax.Precision)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_only_float32_products_follow_the_precision(dtype, precision):
    q = jax.ShapeDtypeStruct((1, 1, 128, 8), dtype)
    jaxpr = jaxpr_of(Inputs(q, q, q, Pattern(128, 128), Scoring(precision=precision)), None)
    found = {
        each.params["precision"][0].name for each in equations(jaxpr) if each.primitive.name == "dot_general"
    }
    assert found == {"DEFAULT" if (dtype, precision.name) == (jnp.float32, "DEFAULT") else "HIGHEST"}


def test_the_cost_estimate_follows_the_live_tiles():
    def flops(cost):
        jaxpr = jaxpr_of(shapes(Pattern(2048, 2048, Band(-256, 0))), SIZES, cost=cost)
        return [kernel.params["cost_estimate"].flops for kernel in kernels(jaxpr).values()]

    one_product = 2 * (8 + 7) * 256 * 256 * 2 * 128
    assert flops(None) == [2 * one_product, 3 * one_product, 4 * one_product]
    assert flops(pl.CostEstimate(flops=700, transcendentals=0, bytes_accessed=0)) == [700, 300, 400]


def declared_vmem_bytes(kernel):
    """Blocks twice and scratch once, in whole vregs."""
    mapping = kernel.params["grid_mapping"]
    blocks = [block.block_aval for block in mapping.block_mappings]
    return sum(
        np.prod([*ref.shape[:-2], -(-ref.shape[-2] // 8) * 8, -(-ref.shape[-1] // 128) * 128])
        * ref.dtype.itemsize
        for ref in [*blocks, *blocks, *mapping.scratch_avals]
        if str(ref.memory_space).lower() in ("none", "default", "vmem")
    )


def test_the_vmem_account_grows_as_the_buffers_do():
    where, table = Coordinates(1, 2, 4096, 4096), jnp.ones((2, 4096))
    indices = where.indices()
    sizes = dataclasses.replace(
        SIZES,
        block_q_dkv=1024,
        block_kv_dkv=4096,
        block_kv_dkv_compute=128,
        block_q_dkv_compute=128,
        heads_per_step_bwd=2,
    )

    def declared_and_counted(pattern, scoring):
        inputs = shapes(pattern)._replace(scoring=scoring).marked(range(9))
        tiling = Tiling.of(Kernel.DKV, sizes, Problem.of(inputs))
        declared = declared_vmem_bytes(kernels(jaxpr_of(inputs, sizes))["splash_attn_dkv"])
        return np.array([declared, vmem.needed_bytes(Kernel.DKV, tiling, sizes)])

    def scored(bias=None, score_mod=None):
        return plain, Scoring(function=score_function(bias, score_mod, where, jnp.float32))

    plain = Pattern(4096, 4096)
    base = declared_and_counted(plain, Scoring())
    for case in [
        scored(bias=jnp.zeros((1, 1, 4096, 4096), jnp.bfloat16)),
        scored(score_mod=lambda s, b, h, q, kv: s + table[h, (q - kv) % 7] + table[h, q] * table[h, kv]),
        (plain, Scoring(dropout=Dropout.of(0.1, jax.random.key(0), *indices))),
        (Pattern(4096, 4096, blocks=Blocks(jnp.ones((1, 1, 64, 2048), bool), (64, 2))), Scoring()),
    ]:
        declared, counted = declared_and_counted(*case) - base
        assert 0 < declared <= counted <= declared + vmem.MIB
