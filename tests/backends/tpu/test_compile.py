"""The TPU kernels lower for each chip, and libtpu compiles them. Interpreters accept code that both refuse.

Lowering checks block shapes, and that Mosaic has a rule for each operation. Layouts and memory take libtpu.
"""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies

import splash_attn
from splash_attn import BlockMask, BlockSizes, CausalMask, LocalMask, MultiHeadMask, NumpyMask, QKVLayout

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


def lower_step(chip, attend, *shapes, dtype=jnp.bfloat16, differentiated=True):
    kind, cores, _ = TPU_CHIPS[chip]
    device = jax.sharding.AbstractDevice(kind, cores, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((1,), ("x",), abstract_device=device)):
        traced = (both_passes if differentiated else jax.jit)(attend).trace(
            *(jax.ShapeDtypeStruct(x, dtype) for x in shapes)
        )
        lowered = traced.lower(lowering_platforms=("tpu",))
    assert "splash_attn_forward" in lowered.as_text()
    return lowered


def compile_step(chip, attend, *shapes, dtype=jnp.bfloat16, differentiated=True):
    arrays = (jax.ShapeDtypeStruct(x, dtype, sharding=one_chip(chip)) for x in shapes)
    compiled = (both_passes if differentiated else jax.jit)(attend).lower(*arrays).compile()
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


def every_operation(score, batch, head, q, kv):
    size = jnp.abs(score) + 1
    mixed = (q * kv // 7 % 5 ^ q | ~kv & 3) - jnp.maximum(-q, jnp.abs(kv - q * kv))
    smooth = jnp.log(size) + jnp.log1p(size) * jnp.sqrt(size) - jax.lax.rsqrt(size) / jnp.exp(-size)
    return jnp.where((score <= 0) ^ (mixed != 1), jnp.tanh(smooth), jnp.minimum(score, mixed))


def top_blocks(x, shape):
    return BlockMask(
        jnp.broadcast_to(x[:, :1, None, :2], (2, 1, -(-300 // shape[0]), 2)).astype(jnp.int32), shape
    )


# Each takes a differentiated array of [2, 300, 300].
FEATURES = {
    "bias": lambda x: {"bias": x[None], "return_max_logits": True},
    "float16 bias for each row": lambda x: {"bias": x[:, None].astype(jnp.float16)},
    "key bias": lambda x: {"bias": x[:, None, :1], "sinks": x[:, 0, 0]},
    "vectors": lambda x: {"score_mod": lambda s, b, h, q, kv: s * x[h, 0, 0] + x[b, 0, q] - x[b, 1, kv]},
    "table by distance": lambda x: {"score_mod": lambda s, b, h, q, kv: s + x[h, 0, jnp.abs(kv - q) // 2]},
    "every operation": lambda x: {"score_mod": every_operation, "logits_soft_cap": 30.0},
    "dropout": lambda x: {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0)},
    "mask function": lambda x: {"mask_mod": lambda b, h, q, kv: ((q - kv) % 3 == 0) | (x[b, h, kv] > 0)},
    "whole blocks": lambda x: {"mask": top_blocks(x, (128, 128))},
    "small blocks": lambda x: {"mask": top_blocks(x, (1, 2))},
    "default precision": lambda x: {"precision": "default"},
}


def on_each_chip(cases):
    """Each case is compiled for every chip. Lowering hardly depends on the chip, so one is enough."""
    for (i, chip), (j, case) in itertools.product(enumerate(TPU_CHIPS), enumerate(cases)):
        is_own = i == j % len(TPU_CHIPS)
        yield pytest.param(
            chip, compile_step, *case, marks=[pytest.mark.libtpu] + [pytest.mark.slow] * (not is_own)
        )
        if is_own:
            yield chip, lower_step, *case


@pytest.mark.parametrize(("chip", "build_step", "feature"), list(on_each_chip(zip(FEATURES))))
def test_programmable_features(chip, feature, build_step):
    def attend(q, k, v, x):
        call = functools.partial(splash_attn.dot_product_attention, q, k, v, **FEATURES[feature](x))
        return call(implementation="tpu"), call(implementation="tpu", block_sizes=SMALL)

    dtype = jnp.float32 if "precision" in feature else jnp.bfloat16
    text = build_step(
        chip, attend, (2, 300, 2, 64), *[(2, 300, 1, 64)] * 2, (2, 300, 300), dtype=dtype
    ).as_text()
    assert all(f"splash_attn_{kernel}" in text for kernel in ("fused", "dq", "dkv"))


@pytest.mark.parametrize(("chip", "build_step", "feature"), list(on_each_chip(zip(list(FEATURES)[:7]))))
def test_the_tangent_pass(chip, feature, build_step):
    def attend(q, k, v, x):
        return splash_attn.dot_product_attention(
            q, k, v, is_causal=True, implementation="tpu", **FEATURES[feature](x)
        )

    shapes = (2, 300, 2, 64), *[(2, 300, 1, 64)] * 2, (2, 300, 300)
    text = build_step(chip, lambda *x: jax.jvp(attend, x, x), *shapes, differentiated=False).as_text()
    assert "dot_general" not in text


DIMS_AND_DTYPES = [
    (64, 64, jnp.bfloat16),
    (96, 96, jnp.float16),
    (192, 128, jnp.bfloat16),
    (256, 256, jnp.float32),
    (72, 40, jnp.bfloat16),
]


@pytest.mark.parametrize(("chip", "build_step", "dim", "dim_v", "dtype"), list(on_each_chip(DIMS_AND_DTYPES)))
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
