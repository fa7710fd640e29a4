"""What `splash-tune --kernel tokamax` picks, run by tokamax's own kernel and by MaxText on top of it."""

import csv
import dataclasses
import importlib
import random
from pathlib import Path

import jax
import numpy as np
import pytest

import splash_attn
import tuner
from splash_attn.core.backend import TPU_CHIPS
from tuner import Workload, libraries
from tuner.api.tasks import conclude
from tuner.programs.builders import AttentionPrograms
from tuner.run import accuracy, measure, runners
from tuner.search.stages import Limits, Search
from tuner.search.storage import IN_MEMORY, open_storage

if not libraries.is_installed("tokamax"):
    pytest.skip("needs tokamax 0.0.18", allow_module_level=True)
kernels, masks = (
    importlib.import_module(f"tokamax._src.ops.splash_attention.splash_attention_{x}")
    for x in ("kernel", "mask")
)

SMALL = Workload(seq=1024, q_heads=2, kv_heads=1, head_dim=128)
STRIPES = splash_attn.NumpyMask(np.subtract(*np.indices((1024, 1024))) % 400 < 300)


def tuned(workload, chip="v6e", **options):
    return tuner.tune(workload, chip=chip, method="modelled", kernel="tokamax", trials=24, **options)


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"mask": "full", "head_dim": 64, "head_dim_v": 64},
        {"window": 200, "soft_cap": 20.0},
        {"window": 200, "seq": 256},
        {"chunk": 384},
        {"documents": (300, 100)},
        {"mask": STRIPES},
    ],
    ids=lambda change: "-".join(change),
)
def test_each_forms_fastest_step_is_right_in_tokamaxs_interpreter(change):
    workload = dataclasses.replace(SMALL, **change)
    result = tuned(workload)
    programs = AttentionPrograms(workload.per_chip(), "v6e", "tokamax", interpret=True)
    for sizes in {result.form(step): step.sizes for step in reversed(result.front)}.values():
        program = programs.build(sizes)
        found = accuracy.mismatch(programs, jax.jit(program.function), measure.random_inputs(program.args))
        assert found is None, sizes


def random_workload(seed):
    draw = random.Random(seed).choice
    kv_heads, mask = (
        draw([1, 2, 8]),
        draw([{}, {}, {"mask": "full"}, {"window": 1000}, {"documents": (90, 38)}]),
    )
    shape = {"seq": draw([128, 384, 1152, 3072, 4096, 12288]), "head_dim": draw([64, 80, 128, 192, 256])}
    return Workload(batch=2, q_heads=kv_heads * draw([1, 4, 7]), kv_heads=kv_heads, **shape, **mask)


def assert_lowers_for_a_tpu(programs, sizes):
    program = programs.build(sizes)
    device = jax.sharding.AbstractDevice(device_kind="TPU v6 lite", num_cores=1, platform="tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        lowered = jax.jit(program.function).trace(*program.args).lower(lowering_platforms=("tpu",))
    assert "tpu_custom_call" in lowered.as_text()


@pytest.mark.parametrize("seed", range(15))
def test_tokamax_accepts_the_pick_for_any_shape(seed):
    workload, chip = random_workload(seed), TPU_CHIPS[seed % 5]
    result = tuned(workload, chip)
    for sizes in {result.block_sizes, result.maxtext_step().sizes}:
        assert isinstance(eval(repr(sizes), vars(kernels)), kernels.SplashConfig)
        assert_lowers_for_a_tpu(AttentionPrograms(workload.per_chip(), chip, "tokamax"), sizes)


@pytest.mark.slow
def test_tokamax_accepts_the_pick_for_every_timed_shape():
    timings = Path(__file__).parents[2] / "benchmarks" / "data" / "tokamax_timings.csv"
    names = ("batch", "q_heads", "kv_heads", "head_dim", "head_dim_v")
    calls = {
        (row["chip"], Workload(seq=row["q_len"], mask=row["mask"], **{name: row[name] for name in names}))
        for row in csv.DictReader(timings.read_text().splitlines())
        if row["q_len"] == row["kv_len"]
    }
    for chip, workload in calls:
        programs = AttentionPrograms(workload.per_chip(), chip, "tokamax", "transpose")
        program = programs.build(tuned(workload, chip, producer="transpose").block_sizes)
        out, gradients = jax.eval_shape(program.function, *program.args)
        assert out.shape[:2] == gradients["q"].shape[:2] == (workload.batch, workload.seq)


def test_a_measured_search_times_and_checks_tokamax(monkeypatch):
    monkeypatch.setattr(runners, "device_environment", lambda jobs: {"JAX_PLATFORMS": "cpu"})
    monkeypatch.setattr(runners, "chip_name", lambda device_kind: "v5e")
    workload = Workload(seq=128, q_heads=1, head_dim=128)
    programs = AttentionPrograms(workload.per_chip(), "v5e", "tokamax", interpret=True)
    with runners.DeviceRunner(1) as runner:
        result = conclude(Search(runner, programs, open_storage(IN_MEMORY), Limits(4, front=False)), workload)
    assert not result.failures and result.likely_error is None and result.maxtext_settings()


@pytest.mark.parametrize(("kind", "window"), [("global", None), ("local_sliding", 200)])
def test_maxtext_takes_the_lines_and_runs_them_on_tokamax(kind, window, monkeypatch):
    layer = importlib.import_module("tests.integration.test_maxtext_attention")
    result = tuned(Workload(batch=2, seq=1024, q_heads=4, kv_heads=2, head_dim=64, window=window), "v5p")
    settings, made = result.maxtext_settings(), []

    class Interpreted:
        """The setup has pointed MaxText at our kernels. This is tokamax's module again."""

        def __getattr__(self, name):
            return getattr(kernels, name)

        def SplashConfig(self, **fields):
            made.append(kernels.SplashConfig(**fields, interpret=True))
            return made[-1]

    monkeypatch.setattr(layer.attention_op, "tokamax_splash_kernel", Interpreted())
    monkeypatch.setattr(layer.attention_op, "tokamax_splash_mask", masks)
    case = layer.Case(kind, {"sliding_window_size": window} if window else {}, length=1024, packed=True)
    arrays = jax.device_get(layer.operands(case))
    with layer.maxtext_step(case, "dot_product") as plain:
        expected = jax.device_get(plain(*arrays))
    with layer.maxtext_step(dataclasses.replace(case, settings=settings), "flash") as step:
        found = jax.device_get(step(*arrays))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-4), found, expected)
    picked = eval(repr(result.maxtext_step().sizes), vars(kernels))
    assert dataclasses.replace(made[-1], interpret=False, residual_checkpoint_name=None) == picked
