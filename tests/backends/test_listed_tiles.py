"""Every back end, on the lists of tiles that stand in for a long and sparse mask's tables."""

import dataclasses

import jax
import pytest

from splash_attn import BlockSizes, LocalMask
from splash_attn.backends import xla
from splash_attn.backends.tpu import step_table
from splash_attn.core.backend import Settings
from splash_attn.masks.lowering import to_pattern
from splash_attn.masks.mask_mod import with_mask_mod
from splash_attn.masks.pattern import Band
from splash_attn.pair_functions.tracing import Coordinates
from tests import helpers
from tests.backends.gpu.cases import Case, Form
from tests.backends.gpu.mods.calls import Call, alibi
from tests.backends.tpu.cases import random_pattern, run
from tests.masks.listing import list_every_mask

SHAPE = (600, 520)
SLOW = pytest.mark.slow


def windows(is_traced):
    fixed = to_pattern(LocalMask(SHAPE, (60, 0), 0) | LocalMask(SHAPE, (30, 0), -400)).fixed
    pattern = dataclasses.replace(
        random_pattern({"segments"} if is_traced else (), Band(), 1, 2, *SHAPE), fixed=fixed
    )
    if not is_traced:
        return pattern
    return with_mask_mod(
        pattern, lambda b, h, q, kv: ((q - kv) % 5 != 0) | (kv > q // 2), Coordinates(1, 2, *SHAPE)
    )


@pytest.fixture(autouse=True)
def listed(monkeypatch):
    list_every_mask(monkeypatch)


@pytest.mark.parametrize(
    ("is_traced", "fused", "most_entries"),
    [
        (True, True, 1000),
        pytest.param(False, False, 1000, marks=SLOW),
        pytest.param(True, False, 8, marks=SLOW),
    ],
)
def test_tpu(monkeypatch, is_traced, fused, most_entries):
    monkeypatch.setattr(step_table, "MAX_ENTRIES", most_entries)
    inputs = helpers.random_inputs(windows(is_traced), kv_heads=1, head_dim=16)
    ones = {"heads_per_step": 1, "heads_per_step_bwd": 1, "block_q_compute": 128, "block_q_dkv_compute": 128}
    sizes = BlockSizes(256, 128, 128, 256, 256, 128, 128, 256, fused, **ones)
    helpers.assert_passes_accurate(inputs, *run(inputs, sizes, chip="v4"))


def test_xla():
    inputs, settings = helpers.random_inputs(windows(True), head_dim=16), Settings(BlockSizes(64, 32), "cpu")
    helpers.assert_passes_accurate(inputs, helpers.quick_jit(lambda x: xla.forward(x, settings), inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("is_traced", [False, True])
def test_hopper_on_a_gpu(is_traced, fused):
    Case(lambda: windows(is_traced)).check(Form("h100", fused))


@pytest.mark.gpu
def test_hopper_with_a_function_in_a_fixed_order_on_a_gpu(monkeypatch):
    """The forward kernel then reads the list backwards, and the backward one reads its turns from it."""
    jax.devices()
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_exclude_nondeterministic_ops")
    Call(lambda: windows(False), score_mod=alibi, learned=False).check(Form("h100", True))


@SLOW
@pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="needs JAX 0.12.1's GPU interpreter")
@pytest.mark.parametrize(("is_traced", "fused"), [(False, True), (True, False)])
def test_hopper(is_traced, fused):
    Case(lambda: windows(is_traced), {"q_heads": 1}).check(Form("h100", fused), interpret=True)
