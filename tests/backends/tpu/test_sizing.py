import dataclasses
import itertools
import re

import jax
import jax.numpy as jnp
import pytest

from splash_attn import BlockSizes, QKVLayout
from splash_attn.backends import defaults, tpu
from splash_attn.backends.tpu import vmem
from splash_attn.backends.tpu.tiling import Tiling
from splash_attn.core.backend import TPU_CHIPS, Kernel, Problem
from splash_attn.core.problem import FunctionType
from splash_attn.masks.mask_mod import with_mask_mod
from splash_attn.masks.pattern import Pattern
from splash_attn.pair_functions.program import Program
from splash_attn.pair_functions.terms import TermKind, TermType
from splash_attn.pair_functions.tracing import Coordinates

LLAMA = Problem(2, 8192, 8192, 32, 8, 128, 128, "bfloat16", 4096)


def problems():
    lengths, heads = [1, 197, 1000, 9000, 1 << 20], [(32, 8), (7, 1), (12, 12)]
    for length, (q_heads, kv_heads), dim, dtype in itertools.product(
        lengths, heads, [40, 256], ["bfloat16", "float32"]
    ):
        yield Problem(1, length, length, q_heads, kv_heads, dim, dim, dtype, length // 2 + 1)


@pytest.mark.parametrize("chip", TPU_CHIPS)
@pytest.mark.parametrize(
    "requested", [None, BlockSizes(128, 384), BlockSizes(512, 512, 256, 512, 512, 256, 384, 384)]
)
def test_resolved_sizes_fit_and_stay_as_they_are(chip, requested):
    for problem in problems():
        sizes = tpu.resolve_block_sizes(requested, defaults.nearest(chip, problem), problem, chip)
        backward = [Kernel.FUSED] if sizes.use_fused_bwd_kernel else [Kernel.DKV, Kernel.DQ]
        assert not any(
            tpu.why_invalid(kernel, sizes, problem, chip) for kernel in [Kernel.FORWARD, *backward]
        )
        assert tpu.resolve_block_sizes(sizes, None, problem, chip) == sizes


def test_sizes_longer_than_the_sequence_are_clamped():
    short = dataclasses.replace(LLAMA, q_len=200, kv_len=256)
    sizes = tpu.resolve_block_sizes(BlockSizes(*[4096] * 8), None, short, "v4")
    assert dataclasses.astuple(sizes)[:8] == (256,) * 8


def test_a_tuned_entry_too_large_for_the_chip_is_shrunk():
    tuned = tpu.resolve_block_sizes(None, None, LLAMA, "v6e")
    assert tpu.why_invalid(Kernel.FUSED, tuned, LLAMA, "v4")
    assert not tpu.why_invalid(Kernel.FUSED, tpu.resolve_block_sizes(None, tuned, LLAMA, "v4"), LLAMA, "v4")


def test_an_entry_is_adjusted_to_other_head_dims_and_to_short_rows():
    tuned = tpu.resolve_block_sizes(None, None, LLAMA, "v6e")
    other = dataclasses.replace(LLAMA, q_len=256, kv_len=256, head_dim=80)
    sizes = tpu.resolve_block_sizes(None, tuned, other, "v6e")
    assert (sizes.k_layout, sizes.v_layout) == (QKVLayout.SEQ_MINOR, QKVLayout.HEAD_DIM_MINOR)
    assert (sizes.block_kv_compute, sizes.heads_per_step) == (256, 2 * tuned.heads_per_step)


def test_only_an_unmasked_forward_kernel_gets_the_doubled_tile():
    def scores(problem):
        sizes = tpu.resolve_block_sizes(None, tuned, problem, "v6e")
        return sizes.heads_per_step * sizes.block_q_compute * sizes.block_kv_compute

    unmasked = dataclasses.replace(LLAMA, keys_per_query=8192)
    tuned = tpu.resolve_block_sizes(None, None, unmasked, "v6e")
    with_segments = dataclasses.replace(unmasked, has_segments=True)
    assert [scores(problem) for problem in (unmasked, LLAMA, with_segments)] == [1 << 22, 1 << 21, 1 << 21]


def test_a_size_off_the_lanes_is_refused():
    with pytest.raises(ValueError, match="block_kv=192 must be a multiple of 128 on a TPU; try block_kv=256"):
        tpu.resolve_block_sizes(BlockSizes(128, 192), None, LLAMA, "v6e")


def test_a_size_too_large_is_refused_with_one_that_fits():
    with pytest.raises(ValueError, match=r"block_q=8192.* MiB of VMEM") as refusal:
        tpu.resolve_block_sizes(BlockSizes(8192, 8192), None, LLAMA, "v4")
    advice = {
        name: int(size) for name, size in re.findall(r"(\w+)=(\d+)", str(refusal.value).split("try")[1])
    }
    assert not tpu.why_invalid(
        Kernel.FORWARD, dataclasses.replace(BlockSizes(8192, 8192), **advice), LLAMA, "v4"
    )


@pytest.mark.parametrize("chip", TPU_CHIPS)
@pytest.mark.parametrize(
    ("shape", "tile"), [((128, 128), (128, 128)), ((384, 256), (384, 256)), ((1, 64), (128, 128))]
)
def test_default_tiles_line_up_with_a_block_mask(chip, shape, tile):
    problem = dataclasses.replace(LLAMA, q_len=9000, kv_len=9000, keys_per_query=9000, mask_block_shape=shape)
    sizes = tpu.resolve_block_sizes(None, defaults.nearest(chip, problem), problem, chip)
    for kernel in (Kernel.FORWARD, Kernel.FUSED):
        tiling = Tiling.of(kernel, sizes, problem)
        assert tile[0] % tiling.tile_q == tile[1] % tiling.tile_kv == 0


@pytest.mark.parametrize("chip", TPU_CHIPS)
@pytest.mark.parametrize("kind", [TermKind.PAIR, TermKind.DISTANCE])
def test_default_sizes_leave_room_for_a_term_and_its_gradient(chip, kind):
    function = FunctionType(Program((), 0), (TermType(kind, "float32", False, True, False, True),))
    for plain in [*problems(), dataclasses.replace(LLAMA, keys_per_query=8192)]:
        problem = dataclasses.replace(plain, score_function=function)
        sizes = tpu.resolve_block_sizes(None, defaults.nearest(chip, problem), problem, chip)
        assert not any(
            tpu.why_invalid(kernel, sizes, problem, chip) for kernel in (Kernel.FORWARD, Kernel.FUSED)
        )


@pytest.mark.parametrize("chip", TPU_CHIPS)
@pytest.mark.parametrize(
    "feature",
    [{"dtype": "float32"}, {"has_dropout": True}, {"score_function": FunctionType(Program((), 0), ())}],
    ids=["float32", "dropout", "function"],
)
def test_defaults_that_no_compiler_has_checked_leave_a_fifth_of_vmem_free(chip, feature):
    for plain in [*problems(), LLAMA]:
        problem = dataclasses.replace(plain, **feature)
        sizes = tpu.resolve_block_sizes(None, defaults.nearest(chip, problem), problem, chip)
        backward = [Kernel.FUSED] if sizes.use_fused_bwd_kernel else [Kernel.DKV, Kernel.DQ]
        for kernel in [Kernel.FORWARD, *backward]:
            needed = vmem.needed_bytes(kernel, Tiling.of(kernel, sizes, problem), sizes)
            assert needed <= 0.8 * vmem.capacity_bytes(chip)


@pytest.mark.parametrize(
    ("mask_mod", "tile"),
    [
        (lambda b, h, q, kv: (abs(q - kv) <= 64) | (q < 16) | (kv < 16), 256),
        (lambda b, h, q, kv: (abs(q // 64 - kv // 64) <= 3) & (abs(q % 64 - kv % 64) <= 3), 256),
        (lambda b, h, q, kv: (abs(q - kv) <= 64) | (kv < jnp.array([4, 9])[b]), 256),
        (lambda b, h, q, kv: (q - kv) % 64 == 0, 1024),
    ],
)
def test_default_tiles_are_small_where_a_mask_function_leaves_small_tiles_empty(mask_mod, tile):
    pattern = jax.eval_shape(
        lambda: with_mask_mod(Pattern(8192, 8192), mask_mod, Coordinates(2, 8, 8192, 8192))
    )
    function = FunctionType.of(pattern.function)
    problem = dataclasses.replace(LLAMA, kv_heads=32, keys_per_query=8192, mask_function=function)
    sizes = tpu.resolve_block_sizes(None, defaults.nearest("v6e", problem), problem, "v6e")
    assert sizes.block_q_compute == sizes.block_kv_compute == tile
