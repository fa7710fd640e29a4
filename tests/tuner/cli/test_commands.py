"""The command line, end to end with the real compiler, and its answers to mistakes."""

import dataclasses
import json
import os
import subprocess
import sys

import pytest

from splash_attn import BlockSizes
from tuner.cli import arguments, commands, main
from tuner.run import runners

SHAPE = "--seq 256 --q-heads 2 --head-dim 128"


def workload(flags):
    return commands._workload(commands._split(arguments.parse(flags.split()))[1])


@pytest.mark.libtpu
def test_tunes_offline_without_setting_up_the_callers_jax_and_resumes(tmp_path, capsys):
    out, page = tmp_path / "new folder" / "tuned.json", tmp_path / "report.html"
    flags = f"--chip v5litepod {SHAPE} --documents 100,56 --trials 3 --jobs 1 --hbm-budget 1.5 GB".split()
    flags += ["--out", str(out), "--report", str(page)]
    script = "import sys, tuner.cli; sys.exit(tuner.cli.main())"
    # With this platform, any use of a device in the calling process fails.
    environment = os.environ | {"JAX_PLATFORMS": "absent", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", script, *flags], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr

    result = json.loads(out.read_text())
    assert (result["format_version"], result["chip"], result["method"]) == (1, "v5e", "estimated")
    assert (result["estimator"], result["failures"]) == ("replay", [])
    assert result["workload"]["documents"] == [100, 56] and {"jax", "libtpu"} <= set(result["versions"])
    assert 0 < result["ms"] <= result["default"]["ms"]
    assert 8 * 2 * 256 * 128 * 2 <= result["hbm_bytes"] <= result["hbm_budget"] == 1_500_000_000
    assert repr(BlockSizes.load(out)) in done.stdout and "fused" in done.stdout and "split" in done.stdout
    assert "<svg" in page.read_text() and os.listdir(out.parent) == ["tuned.json"]

    before = out.read_text()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runners.OfflineRunner, "_run", lambda *_: pytest.fail("compiled again"))
        assert main(flags) == 0 and out.read_text() == before


def test_exits_with_1_and_writes_nothing_when_nothing_fits(pretend, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("tuner.api.tuning.open_runner", lambda *_: pretend())
    flags = f"{SHAPE} --kernel jax --trials 2 --hbm-budget 1MiB --storage :memory: --quiet".split()
    assert main([*flags, "--out", str(tmp_path / "tuned.json")]) == 1
    assert "the smallest that would is 150 MiB" in capsys.readouterr().err and not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--chip v6e --seq 8k", "needs --q-heads, --head-dim"),
        (f"--chip v9 {SHAPE}", "chip 'v9' is unknown; choose from v4"),
        (f"--chip v6e {SHAPE} --kv-heads 3", "--kv-heads=3 must divide --q-heads=2"),
        (f"--chip v6e {SHAPE} --batch many", "batch must be a positive whole number"),
        (f"--chip v6e {SHAPE} --hbm-budget 16", "did you mean 16GiB?"),
        (f"--chip v6e {SHAPE} --mask window", "such as --window 1k"),
        (f"--chip v6e {SHAPE} --mask sparse", "mask must be one of full, causal"),
        (f"--chip v6e {SHAPE} --documents 200 200", "more than seq=256"),
        (f"--chip v6e {SHAPE} --documents 1,024", "cannot be thousands"),
        (f"--chip v6e {SHAPE} --mask window:64 --window 32", "both give a size"),
        (f"--chip v6e {SHAPE} --soft-cap 0", "--soft-cap must be positive"),
        (f"--chip v6e {SHAPE} --head-shards 4", "--head-shards=4 must divide"),
        (f"--chip v6e {SHAPE} --producer conv", "producer must be one of"),
        (f"--chip v6e {SHAPE} --trails 4", "unrecognized arguments: --trails"),
        (f"--chip v6e {SHAPE} --seq 1000000000000", "seq of 1000000000000 is past the tuner's limit"),
        (f"--chip v6e {SHAPE} --kv-seq 33M", "at most 33,554,432"),
        (f"--chip v6e {SHAPE} --q-heads 1e12", "past the tuner's limit"),
        (f"--chip v6e {SHAPE} --batch 16M --documents 100", "lower batch"),
        (f"--chip v6e {SHAPE} --jobs 1e9", "at most 1,024"),
        (f"--chip v6e {SHAPE} --method measured", "no v6e is attached"),
        (f"--chip v6e {SHAPE} --out .", "is a folder"),
        (f"--chip v6e {SHAPE} --out a.json --report a.json", "different files"),
        ("--chip v6e --model-config absent.json", "--model-config absent.json cannot be read"),
        (f"relayout --chip v6e {SHAPE} --block-sizes absent.json", "absent.json"),
        ("defaults --workloads llama", "workload 'llama' is unknown"),
        (SHAPE, "no TPU or GPU is attached; to tune offline, pass --chip"),
        (f"--chip h100 {SHAPE}", "cannot be tuned offline"),
        (f"--chip v6e {SHAPE} --method modelled --storage nosuch://a:secret@b", "storage b cannot"),
        (f"--chip v6e {SHAPE} --method modelled --seq 200 --kernel jax", "128 divides"),
    ],
)
def test_a_mistake_gets_one_line(flags, message, capsys, monkeypatch):
    monkeypatch.setattr(runners, "has_gpu", lambda: False)
    monkeypatch.setattr(runners.glob, "glob", lambda pattern: [])
    assert main(flags.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and "secret" not in line


def test_flags_override_a_model_config(tmp_path):
    config = {"hidden_size": 512, "num_attention_heads": 8, "sliding_window": 128, "n_positions": 1024}
    config["architectures"] = ["SomeForCausalLM"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = workload(f"--model-config {tmp_path} --kv_heads 2")
    assert (model.seq, model.q_heads, model.kv_heads, model.head_dim, model.window) == (1024, 8, 2, 64, 128)
    assert workload(f"--model-config {tmp_path} --kv-heads 2 --mask causal") == dataclasses.replace(
        model, window=None
    )
    assert workload(f"--model-config {tmp_path} --mask window:0.5k").window == 512
