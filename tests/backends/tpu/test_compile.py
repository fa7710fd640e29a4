"""The TPU kernels lower for each chip, and libtpu compiles them. Interpreters accept code that both refuse.

Lowering checks block shapes, and that Mosaic has a rule for each operation. Layouts and memory take libtpu.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies

import splash_attn
from splash_attn import BlockSizes, CausalMask, LocalMask, MultiHeadMask, NumpyMask, QKVLayout

# Each chip's device kind and cores, and its smallest topology.
TPU_CHIPS = {
    "v4": ("TPU v4", 2, "v4:2x2x1"),
    "v5e": ("TPU v5 lite", 1, "v5e:2x2"),
    "v5p": ("TPU v5p", 2, "v5p:2x2x1"),
    "v6e": ("TPU v6 lite", 1, "v6e:2x2"),
    "7x": ("TPU7x", 1, "tpu7x:2x2x1"),
}
MIB = 1 << 20
SMALL = BlockSizes(
    256, 256, 128, 256, 256, 128, 128, 256, block_q_compute=128, heads_per_step=1, heads_per_step_bwd=1
)
FUSED = dataclasses.replace(SMALL, use_fused_bwd_kernel=True)


@functools.cache
def one_chip(chip):
    *_, topology = TPU_CHIPS[chip]
    mesh = jax.sharding.Mesh(topologies.get_topology_desc(topology, "tpu").devices[:1], ("x",))
    return jax.NamedSharding(mesh, jax.P())


def both_passes(attend):
    def step(*arrays):
        outputs, pull_back = jax.vjp(attend, *arrays)
        return outputs, pull_back(outputs)

    return jax.jit(step)


def lower_step(chip, attend, *shapes, dtype=jnp.bfloat16):
    kind, cores, _ = TPU_CHIPS[chip]
    device = jax.sharding.AbstractDevice(kind, cores, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((1,), ("x",), abstract_device=device)):
        traced = both_passes(attend).trace(*(jax.ShapeDtypeStruct(x, dtype) for x in shapes))
        lowered = traced.lower(lowering_platforms=("tpu",))
    assert "splash_attn_forward" in lowered.as_text()
    return lowered


def compile_step(chip, attend, *shapes, dtype=jnp.bfloat16):
    arrays = (jax.ShapeDtypeStruct(x, dtype, sharding=one_chip(chip)) for x in shapes)
    compiled = both_passes(attend).lower(*arrays).compile()
    assert "splash_attn_forward" in compiled.as_text()
    return compiled


@pytest.fixture(params=[lower_step, pytest.param(compile_step, marks=pytest.mark.libtpu)])
def build_step(request):
    return request.param


@pytest.mark.parametrize("chip", TPU_CHIPS)
def test_every_kernel_with_every_feature(chip, build_step):
    stored = NumpyMask(np.random.default_rng(0).random((300, 300)) < 0.5)
    seq_minor = dataclasses.replace(SMALL, **{f"{name}_layout": QKVLayout.SEQ_MINOR for name in "qkv"})

    def attend(q, k, v, sinks):
        call = functools.partial(
            splash_attn.dot_product_attention,
            *(q, k, v),
            mask=stored,
            is_causal=True,
            query_seq_lengths=q[:, 0, 0, 0].astype(jnp.int32),
            segment_ids=q[:, :, 0, 0].astype(jnp.int32),
            logits_soft_cap=30.0,
            sinks=sinks,
            return_residual=True,
        )
        return call(block_sizes=FUSED), call(block_sizes=seq_minor)

    text = build_step(chip, attend, (2, 300, 2, 40), (2, 300, 1, 40), (2, 300, 1, 72), (2,)).as_text()
    assert all(f"splash_attn_{kernel}" in text for kernel in ("fused", "dq", "dkv"))


DIMS_AND_DTYPES = [
    (64, 64, jnp.bfloat16),
    (96, 96, jnp.float16),
    (192, 128, jnp.bfloat16),
    (256, 256, jnp.float32),
    (72, 40, jnp.bfloat16),
]


@pytest.mark.parametrize(
    ("chip", "dim", "dim_v", "dtype"),
    [
        pytest.param(chip, *case, marks=() if i == j else pytest.mark.slow)
        for i, chip in enumerate(TPU_CHIPS)
        for j, case in enumerate(DIMS_AND_DTYPES)
    ],
)
def test_head_dims_and_dtypes(chip, dim, dim_v, dtype, build_step):
    attend = functools.partial(splash_attn.dot_product_attention, is_causal=True)
    build_step(chip, attend, (1, 197, 1, dim), (1, 197, 1, dim), (1, 197, 1, dim_v), dtype=dtype)


@pytest.mark.slow
@pytest.mark.libtpu
@pytest.mark.parametrize("chip", TPU_CHIPS)
@pytest.mark.parametrize(("dim", "dtype"), [(128, jnp.bfloat16), (256, jnp.bfloat16), (256, jnp.float32)])
def test_default_sizes_fit_vmem(chip, dim, dtype):
    attend = functools.partial(splash_attn.dot_product_attention, local_window_size=(8191, 0))
    compile_step(chip, attend, (2, 32768, 8, dim), *[(2, 32768, 2, dim)] * 2, dtype=dtype)


@pytest.mark.libtpu
def test_tables_fit_smem_at_a_million_tokens():
    shape = (1 << 20, 1 << 20)
    window = LocalMask(shape, (1024, 1024), 0)
    for mask in (CausalMask(shape), CausalMask(shape) & window):
        kernel = splash_attn.make_splash_mha_single_device(MultiHeadMask([mask]), block_sizes=FUSED)
        compile_step("v5e", kernel, *[(1, 1 << 20, 128)] * 3)


@pytest.mark.libtpu
def test_tables_fit_smem_with_a_mask_for_each_head():
    masks = MultiHeadMask([LocalMask((16384, 16384), (500 * head, 0), 0) for head in range(32)])
    kernel = splash_attn.make_splash_mha_single_device(masks, block_sizes=FUSED)
    compile_step("v5e", kernel, *[(32, 16384, 128)] * 3)


@pytest.mark.libtpu
@pytest.mark.parametrize(("fused", "most_mib"), [(True, 300), (False, 32)])
def test_temporary_hbm(fused, most_mib):
    """A fused backward holds at most one float32 dq, 256 MiB here, and a split one only row statistics."""
    mask = MultiHeadMask([CausalMask((8192, 8192))] * 32)
    sizes = dataclasses.replace(SMALL, use_fused_bwd_kernel=fused)
    kernel = splash_attn.make_splash_mha_single_device(mask, block_sizes=sizes)
    compiled = compile_step("v6e", jax.vmap(kernel), (2, 32, 8192, 128), *[(2, 8, 8192, 128)] * 2)
    assert compiled.memory_analysis().temp_size_in_bytes < most_mib * MIB
