"""The rules for default sizes, and for sharing out the fused backward's work."""

import jax
import pytest

from splash_attn.backends.gpu import sm90
from splash_attn.backends.gpu.key_rows import order_of
from splash_attn.backends.gpu.sm90.bwd.fused_plan import spread
from splash_attn.backends.gpu.sm90.config.plan import HopperPlan
from splash_attn.core.backend import Inputs, Kernel, Problem
from splash_attn.masks.pattern import Band, Pattern
from splash_attn.support.rounding import tile_count


def call(batch, q_len, kv_len, q_heads, kv_heads, dim, causal=False):
    q, kv = (
        jax.ShapeDtypeStruct((batch, *x, dim), "bfloat16") for x in ((q_heads, q_len), (kv_heads, kv_len))
    )
    inputs = Inputs(q, kv, kv, Pattern(q_len, kv_len, Band(high=0 if causal else None)))
    return inputs, sm90.resolve_block_sizes(None, None, Problem.of(inputs), "h100")


def fused_plan(inputs, sizes, multiprocessors=132):
    assert sizes.use_fused_bwd_kernel
    return spread(
        HopperPlan.of(Kernel.FUSED, sizes, Problem.of(inputs), "h100", multiprocessors=multiprocessors),
        inputs,
    )


@pytest.mark.parametrize("length", [77, 197, 257, 577, 729, 1500])
def test_tiles_of_keys_are_no_wider_than_their_count_needs(length):
    _, sizes = call(64, length, length, 16, 16, 64)
    assert tile_count(length, sizes.block_kv - 16) > tile_count(length, sizes.block_kv)


@pytest.mark.parametrize(
    "shape", [(1, 2048, 2048, 71, 1, 64, True), (1, 2048, 2048, 14, 2, 64, True), (2, 16384, 77, 8, 8, 64)]
)
@pytest.mark.parametrize("multiprocessors", [114, 132])
def test_few_tiles_of_keys_still_give_every_sm_work(shape, multiprocessors):
    inputs, sizes = call(*shape)
    plan = fused_plan(inputs, sizes, multiprocessors)
    batch, q_len, kv_len, q_heads = shape[:4]
    assert order_of(plan, (batch, q_len, q_heads), kv_len).count > 0.9 * multiprocessors


def test_long_causal_groups_stay_whole_where_their_rows_pair_up():
    def heads(batch, length):
        return fused_plan(*call(batch, length, length, 32, 8, 128, causal=True)).heads

    assert [heads(2, 8192), heads(2, 4090), heads(1, 16384), heads(1, 32768)] == [4] * 4
    assert [heads(2, 9000), heads(1, 4096), heads(1, 65536)] == [2] * 3


def test_a_mask_array_gets_the_backward_form_of_a_causal_mask():
    def fuses(length, **mask):
        problem = Problem(16, length, length, 16, 16, 128, 128, "bfloat16", length, **mask)
        return sm90.resolve_block_sizes(None, None, problem, "h100").use_fused_bwd_kernel

    assert fuses(1024) and not fuses(1024, has_stored_tiles=True)
    assert fuses(2048, has_stored_tiles=True)


def test_masked_dropout_on_narrow_heads_is_fused_from_fewer_keys():
    def fuses(length, keys=512, dim=64, has_dropout=True):
        problem = Problem(32, length, length, 16, 16, dim, dim, "bfloat16", keys, has_dropout=has_dropout)
        return sm90.resolve_block_sizes(None, None, problem, "h100").use_fused_bwd_kernel

    assert fuses(1024)
    assert not any([fuses(512), fuses(768, keys=384), fuses(1024, dim=128), fuses(1024, has_dropout=False)])


def test_turns_are_taken_where_they_must_be_or_are_faster():
    def form(batch, heads, **options):
        problem = Problem(batch, 4096, 4096, heads, heads, 128, 128, "bfloat16", 4096, **options)
        sizes = sm90.resolve_block_sizes(None, None, problem, "h100")
        if not sizes.use_fused_bwd_kernel:
            return "split"
        return "in turn" if HopperPlan.of(Kernel.FUSED, sizes, problem, "h100").adds_in_turn else "any order"

    assert form(4, 16) == form(1, 8) == "any order"
    assert form(4, 16, is_invariant=True) == form(4, 16, has_segments=True) == "in turn"
    assert (
        form(1, 8, is_invariant=True)
        == form(4, 16, is_invariant=True, mask_block_shape=(128, 128))
        == "split"
    )


def test_latent_heads_are_fused_over_long_rows_with_a_plain_mask():
    def fuses(keys, head_dim_v=128, **options):
        problem = Problem(2, 2 * keys, 2 * keys, 16, 16, 192, head_dim_v, "bfloat16", keys, **options)
        return sm90.resolve_block_sizes(None, None, problem, "h100").use_fused_bwd_kernel

    assert fuses(4096) and not fuses(1024) and not fuses(4096, head_dim_v=192)
    assert not any(fuses(4096, **{name: True}) for name in ("has_segments", "has_dropout", "is_invariant"))


def test_documents_fill_an_item_with_heads_and_not_with_rows():
    def shape(kv_heads):
        problem = Problem(8, 4096, 4096, 12, kv_heads, 64, 64, "bfloat16", 2048, has_segments=True)
        sizes = sm90.resolve_block_sizes(None, None, problem, "h100")
        return sizes.block_q, sizes.heads_per_step

    assert (shape(3), shape(12)) == ((64, 4), (128, 1))


def test_only_long_causal_rows_split_a_group_to_stay_in_l2():
    assert fused_plan(*call(8, 9000, 9000, 32, 8, 128, causal=True)).heads == 2
    assert not fused_plan(*call(8, 9000, 9000, 32, 8, 128)).partial_results
