"""Tuning tokamax's kernel by the model, which needs no tokamax. `tests/integration` runs the picks."""

import dataclasses
import json

import numpy as np
import pytest

import splash_attn
import tuner
from splash_attn import BlockSizes
from splash_attn.compat.tokamax import splash_attention_kernel
from splash_attn.core.backend import Kernel
from tuner import Workload, libraries
from tuner.api.tasks import conclude
from tuner.cli import commands, main
from tuner.offline.model import StepModel
from tuner.programs.builders import AttentionPrograms
from tuner.report import page, summary
from tuner.run import runners
from tuner.search.space import space_of
from tuner.search.stages import Limits, Search
from tuner.search.storage import open_storage

LLAMA = Workload(batch=2, seq=8192, q_heads=32, kv_heads=8, head_dim=128)
OPTIONS = {"chip": "7x", "method": "modelled", "kernel": "tokamax"}
FLAGS = [
    "--chip",
    "v6e",
    "--kernel",
    "tokamax",
    "--seq",
    "1k",
    "--q-heads",
    "2",
    "--head-dim",
    "128",
    "--quiet",
]


@pytest.fixture(scope="module")
def result():
    return tuner.tune(LLAMA, trials=1, **OPTIONS)


def test_the_pick_is_the_models_fastest_of_every_form(result):
    programs = AttentionPrograms(LLAMA.per_chip(), "7x", "tokamax")
    model, library = StepModel(programs), programs.library

    def fastest(kernel, start):
        candidates = space_of(library, kernel, start).configurations
        return min(model.outcome(x, kernel).ms for x in candidates if model.is_clear_of_vmem_limit(kernel, x))

    assert len(library.starts()) == len({result.form(step) for step in result.steps}) == 4
    assert result.ms <= 1.001 * min(
        fastest(Kernel.FORWARD, x) + fastest(Kernel.FUSED, x) for x in library.starts()
    )


def test_maxtext_gets_the_fastest_form_that_it_can_ask_for(result):
    line, *rest = summary.settings(result)
    assert eval(line, vars(splash_attention_kernel)).diag_band_skip and "no setting for band skip" in "".join(
        rest
    )
    assert result.form(result.maxtext_step()) == "diagonal skip"
    assert "use_tokamax_splash=True sa_block_q=2048" in "".join(rest) and "sa_qk_diag_skip=True" in "".join(
        rest
    )
    assert "for MaxText" in page.render(result)


def test_a_window_goes_to_maxtexts_local_layers_and_a_budget_holds():
    workload = Workload(seq=32768, q_heads=4, head_dim=128, window=1024)
    result = tuner.tune(workload, hbm_budget="420MiB", trials=8, **OPTIONS)
    assert result.hbm_bytes <= 420 << 20 < result.default.outcome.hbm_bytes
    settings = result.maxtext_settings()
    assert settings["local_sa_block_q"] == result.block_sizes.block_q and settings["dq_reduction_steps"] in (
        1,
        3,
    )
    assert not any(name.startswith("sa_") for name in settings)


def test_the_file_holds_the_whole_config_and_is_not_taken_for_our_kernels(result, tmp_path):
    result.save(path := tmp_path / "tuned.json")
    saved = json.loads(path.read_text())
    assert saved["maxtext"] == result.maxtext_settings() and 0 < saved["likely_error"] < 0.2
    assert commands._sizes_in(path, "tokamax") == result.block_sizes
    assert BlockSizes.load(path).block_q == saved["splash_config"]["block_q"]
    with pytest.warns(UserWarning) as caught, splash_attn.use_tuned(path):
        pass
    assert "tuned for tokamax's kernels" in str(caught[0].message)


def test_a_stored_search_resumes_with_tokamaxs_own_fields(pretend, tmp_path):
    def run(runner):
        programs = AttentionPrograms(
            dataclasses.replace(LLAMA, seq=1024, kv_seq=None).per_chip(), "v6e", "tokamax"
        )
        with runner:
            return conclude(Search(runner, programs, open_storage(tmp_path / "s.db"), Limits(10)), None)

    first = run(pretend())
    assert run(again := pretend()).to_dict() == first.to_dict() and not again.ran


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dtype", "float16"], "has no float16"),
        (["--seq", "1000"], "lengths that 128 divides"),
        (["--seq", "2M"], "do not fit SMEM"),
        (["--seq-shards", "2"], "ring is a kernel of its own"),
        (["--method", "estimated"], "pip install 'tokamax>=0.0.18'"),
    ],
)
def test_what_tokamax_lacks_is_refused_before_the_search(flags, message, capsys, monkeypatch):
    monkeypatch.setattr(runners, "has_libtpu", lambda: True)
    monkeypatch.setattr(libraries, "is_installed", lambda name: False)
    monkeypatch.setattr(Search, "run", None)
    assert main([*FLAGS, "--method", "modelled", *flags]) == 2 and message in capsys.readouterr().err


def test_a_mask_for_each_head_is_refused():
    masks = [splash_attn.NumpyMask(np.tri(128, k=k, dtype=bool)[::-1]) for k in (0, 5)]
    with pytest.raises(tuner.TunerError, match="one mask for all heads"):
        tuner.tune(
            Workload(seq=128, q_heads=2, head_dim=128, mask=splash_attn.MultiHeadMask(masks)), **OPTIONS
        )
