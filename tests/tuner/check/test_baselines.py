import dataclasses
import json

import jax
import pytest

import splash_attn
from benchmarks import check_accuracy
from tuner import Workload
from tuner.check.baselines import WORKLOADS, baselines
from tuner.check.results import Findings
from tuner.run import accuracy, measure

ALWAYS = ("splash-attn", "JAX splash", "cuDNN")


@pytest.mark.parametrize("chip", ["v4", "v6e", "h100"])
def test_every_baseline_gives_the_output_and_three_gradients(chip):
    workload = dataclasses.replace(WORKLOADS["window-1k-of-8k"], batch=1, seq=2048, q_heads=2, kv_heads=1)
    found = [each for each in baselines({"window": workload}, chip) if each.timing.library in ALWAYS]
    assert [bool(each.timing.modelled_ms) for each in found] == [chip != "h100"] * 2
    for each in found:
        if each.timing.library != "cuDNN":  # Tracing it asks for a GPU.
            program = each.job.build()
            assert len(jax.tree.leaves(jax.eval_shape(program.function, *program.args))) == 4


def test_flywheel_is_timed_where_it_is_installed_and_computes_the_same():
    pytest.importorskip("flywheel_tpu")
    workload = Workload(seq=128, q_heads=2, kv_heads=1, head_dim=128)
    for name in ("causal", "causal, forward only"):
        jobs = {x.timing.library: x.job.build() for x in baselines({name: workload}, "v6e", interpret=True)}
        ours, theirs = jobs["splash-attn"], jobs["FlyWheel"]
        constants, arrays, *d_out = measure.random_inputs(ours.args)
        found = jax.jit(theirs.function)({}, dict(enumerate(arrays[x] for x in "qkv")), *d_out)
        expected = jax.jit(ours.function)(constants, arrays, *d_out)
        if d_out:
            expected = expected[0], dict(enumerate(expected[1][x] for x in "qkv"))
        assert accuracy.disagreement(lambda x=found: x, lambda x=expected: x, []) is None


def saved(path, slowdown=1.25, **changes):
    timings = [each.timing for each in baselines(WORKLOADS, "v5e") if each.timing.library in ALWAYS]
    timings = [dataclasses.replace(x, ms=x.modelled_ms and slowdown * x.modelled_ms) for x in timings]
    versions = {"splash-attn": splash_attn.__version__}
    findings = Findings("v5e", "TPU v5 lite", 1, False, "full", 20, versions, timings=timings)
    path.write_text(json.dumps(findings.to_dict() | changes), encoding="utf-16")
    return str(path)


def test_timings_become_rows_of_the_accuracy_table(tmp_path, capsys):
    check_accuracy.main(["--method", "modelled", saved(tmp_path / "check.json")])
    assert capsys.readouterr().out.splitlines()[2:] == [
        f"| {library} on v5e, modelled | 5 | 1.00 | 20.0% | 20.0% |"
        for library in ("splash-attn", "JAX splash")
    ]


@pytest.mark.slow
@pytest.mark.libtpu
def test_timings_are_replayed(tmp_path, capsys):
    check_accuracy.main([saved(tmp_path / "check.json")])
    assert "| splash-attn on v5e, estimated | 5 |" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"chip": "h100"}, "not measured on a TPU"),
        ({"versions": {"splash-attn": "0.0.1"}}, "check out that release"),
        ({"check_format_version": 2}, "has format 2"),
        ({"timings": []}, "holds no timing"),
        ({"timings": [{}]}, "is not the JSON"),
    ],
)
def test_files_that_cannot_be_compared_are_refused(changes, message, tmp_path, capsys):
    with pytest.raises(SystemExit):
        check_accuracy.main([saved(tmp_path / "check.json", **changes)])
    assert message in capsys.readouterr().err
