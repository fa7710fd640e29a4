"""Whole programs and whole models, from tracing or recording to sizes that take effect."""

import functools
import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splash_attn
import tuner
from splash_attn import BlockSizes, dot_product_attention, explain, use_tuned
from splash_attn.core.backend import Kernel
from splash_attn.inspect import census, tuned_file
from tuner.api import tasks
from tuner.cli import main
from tuner.offline.model import StepModel, timing
from tuner.programs.builders import AttentionPrograms
from tuner.programs.jobs import Job
from tuner.report import page
from tuner.search import selection
from tuner.search.stages import Limits
from tuner.search.storage import IN_MEMORY
from tuner.workload.model_config import Layer
from tuner.workload.recorded import attention_of

X = jax.ShapeDtypeStruct((2, 1024, 1, 128), jnp.bfloat16)
IDS = np.tile(np.arange(1024, dtype=np.int32) // 200, (2, 1))
THEIRS = BlockSizes(128, 128, 128, 128, 128, 128, 128, 128)
MODELLED = {"chip": "v6e", "method": "modelled"}


@jax.grad
def train_step(x, ids):
    def local(x, _):
        return dot_product_attention(x, x, x, local_window_size=(63, 0), block_sizes=THEIRS), None

    x = dot_product_attention(x, x, x, is_causal=True, segment_ids=ids, block_sizes=THEIRS)
    x = dot_product_attention(x, x, x, implementation="xla")
    return jax.lax.scan(local, x, length=9)[0].astype(jnp.float32).sum()


@pytest.fixture(scope="module")
def result():
    return tuner.tune_program(train_step, X, IDS, trials=48, hbm_budget="1GiB", **MODELLED)


def test_calls_are_ranked_and_the_trials_follow_the_time(result):
    local, packed = result.calls
    assert (local.result.signature.mask, local.backward_passes, packed.assumptions) == ("window 64", 9, ())
    assert local.share > 0.8 and local.share + packed.share == pytest.approx(1)
    searched = [sum(trial.stage != "step" for trial in call.result.trials) for call in result.calls]
    assert sum(searched) == 48 and searched[0] > 3 * searched[1] > 0
    assert result.gain_over(lambda each: each.given) > 1.2
    assert "its own sizes' speed" in str(result) and "Left out: bfloat16" in str(result)


def test_the_saved_sizes_take_effect(result, tmp_path):
    result.save(tmp_path / "tuned.json")
    with use_tuned(tmp_path / "tuned.json"):
        packed, plain, local = explain(train_step, X, IDS, chip="v6e")
    assert [row.source for row in (packed, plain, local)] == ["tuned", "default", "tuned"]
    assert [local.block_sizes, packed.block_sizes] == [call.block_sizes for call in result.calls]


def test_a_mask_without_values_is_assumed_and_the_budget_holds_for_each_call():
    abstract = jax.ShapeDtypeStruct(IDS.shape, IDS.dtype)
    with pytest.raises(tuner.NothingFits, match=r"for bfloat16.*segments") as raised:
        tuner.tune_program(train_step, X, abstract, trials=2, hbm_budget="1MiB", **MODELLED)
    budget = raised.value.smallest_hbm_bytes
    result = tuner.tune_program(train_step, X, abstract, trials=2, hbm_budget=budget, **MODELLED)
    assert all(call.result.hbm_bytes <= budget for call in result.calls)
    assert "Assumed: segment ids hold documents of 1,000 tokens." in str(result)
    assert result.gain_over(lambda each: each.default) is None and "times" not in str(result)
    assert page.render(result).count("times the defaults") == 1


def decode_step(q, cache, position, sizes=None):
    return dot_product_attention(q, cache, cache, is_causal=True, query_offset=position, block_sizes=sizes)


def test_sizes_for_a_cache_that_has_just_begun_to_fill_are_no_slower_on_a_full_one():
    def tuned(position, sizes=None, trials=12):
        q, cache = (X.update(shape=(8, length, 8, 128)) for length in (1, 8192))
        arguments = q, cache, np.int32(position), sizes
        return tuner.tune_program(decode_step, *arguments, trials=trials, **MODELLED).calls[0].result

    full = tuned(8191, tuned(0).block_sizes, trials=1)
    assert full.given.outcome.ms <= full.default.outcome.ms


@pytest.mark.parametrize("q_len", [1, 4])
def test_a_model_tuned_for_decoding_serves_each_way_to_write_the_step(q_len, tmp_path):
    def steps(q, cache, position):
        attend = functools.partial(dot_product_attention, q, cache, cache)
        filled = jnp.arange(1024) <= position
        return [
            *(attend(is_causal=True, query_offset=x) for x in (1024 - q_len, 500, position)),
            attend(key_value_seq_lengths=jnp.full(2, position)),
            attend(is_causal=True, query_offset=position, key_value_seq_lengths=jnp.full(2, position)),
            attend(mask=filled),
            attend(is_causal=True, query_offset=500, local_window_size=(127, 0)),
            attend(is_causal=True, query_offset=500, local_window_size=(300, 0)),
        ]

    layers = [Layer({}, 1), Layer({"window": 128}, 1)]
    workload = tuner.Workload(batch=2, seq=q_len, kv_seq=1024, q_heads=1, head_dim=128, layers=layers)
    tuner.tune(workload, forward_only=True, trials=1, **MODELLED).save(tmp_path / "tuned.json")
    entries = tuned_file.parse((tmp_path / "tuned.json").read_bytes(), "tuned.json")
    calls = census.find_calls(
        steps, [X.update(shape=(2, q_len, 1, 128)), X, COUNTS.update(shape=())], {}, "tpu"
    )
    served = [tuned_file.best_entry(entries, each.call.signature, "v6e") for each in calls]
    assert [entry and entry.signature.keys_per_query > 128 for entry in served] == [True] * 6 + [False, None]


def test_sizes_that_serve_a_local_and_a_global_mask_are_timed_on_both():
    def tuned(windows, sizes=None):
        def layers(x, windows):
            for window in windows:
                x = dot_product_attention(x, x, x, local_window_size=(window, 0), block_sizes=sizes)
            return x

        x = X.update(shape=(1, 8192, 1, 128))
        (call,) = tuner.tune_program(layers, x, np.array(windows), trials=4, **MODELLED).calls
        return call.result

    both = tuned([15, 15, 8191])
    local, whole = (tuned([window], both.block_sizes).given.outcome.ms for window in (15, 8191))
    assert local < whole and both.ms == pytest.approx((2 * local + whole) / 3)


def test_relayout_measures_no_mask_of_made_up_values(pretend, monkeypatch):
    runner = pretend()
    runner.method = "measured"
    monkeypatch.setattr("tuner.api.layouts.open_compiling_runner", lambda *_: runner)
    with pytest.raises(tuner.TunerError, match="args need values"):
        tuner.relayout(dot_product_attention, X, COUNTS)


def test_biases_of_different_types_are_tuned_apart():
    def layers(x, *biases):
        return [dot_product_attention(x, x, x, bias) for bias in biases]

    biases = (
        jax.ShapeDtypeStruct((rows, 1, 1024, 1024), t)
        for rows, t in ((1, "bfloat16"), (1, "float32"), (2, "float32"))
    )
    calls = tuner.tune_program(layers, X, *biases, trials=2, **MODELLED).calls
    assert [(x.result.signature.scoring, x.forward_passes) for x in calls] == [
        ("float32 bias", 2),
        ("bfloat16 bias", 1),
    ]
    assert calls[0].result.hbm_bytes > 2 * 4 * 1024**2


def test_the_model_keeps_a_programs_own_sizes_that_beat_the_defaults_by_a_little(monkeypatch):
    def tuned(sizes):
        step = functools.partial(dot_product_attention, local_window_size=(63, 0), block_sizes=sizes)
        return tuner.tune_program(step, X, X, X, trials=12, **MODELLED).calls[0].result

    fit = timing.fits()["splash_attn"]
    monkeypatch.setitem(timing.fits(), "splash_attn", fit._replace(error=0))
    best = tuned(None)
    monkeypatch.setitem(timing.fits(), "splash_attn", fit._replace(error=10))
    assert best.ms < best.default.outcome.ms and tuned(best.block_sizes).block_sizes == best.block_sizes


def test_a_gpu_call_that_asks_for_the_split_backward_is_tuned_split(pretend, monkeypatch):
    runner = pretend()
    runner.chip = "h100"
    monkeypatch.setattr("tuner.api.program.open_runner", lambda *_: runner)
    result = tuner.tune_program(train_step, X, IDS, chip="h100", trials=6, storage=":memory:")
    assert (
        runner.ran
        and not any(job.sizes.use_fused_bwd_kernel for job in runner.ran)
        and len(result.calls) == 2
    )


def test_no_winner_is_picked_while_another_call_is_still_searched(pretend, monkeypatch):
    runner, pick, trials_before = pretend(jobs=2), selection.winner, []

    def winner(*arguments):
        trials_before.append(len(runner.ran))
        return pick(*arguments)

    monkeypatch.setattr(selection, "winner", winner)
    workloads = [tuner.Workload(seq=8192, q_heads=heads, head_dim=128) for heads in (8, 4)]
    calls = [
        tasks.Task(AttentionPrograms(workload.per_chip(), "v6e"), passes, passes)
        for workload, passes in zip(workloads, (100, 1), strict=True)
    ]
    with runner:
        tasks.run_tasks(runner, calls, Limits(24, layouts=False), IN_MEMORY, progress=False)
    assert trials_before == [len(runner.ran)] * 2


def test_a_script_is_recorded_and_tuned_from_the_command_line(tmp_path, capsys):
    script = (
        "import jax.numpy as jnp, splash_attn\n"
        "x = jnp.ones((1, 256, 1, 8))\n"
        "splash_attn.dot_product_attention(x, x, x, segment_ids=jnp.arange(256)[None] // 100)"
    )
    calls, out, report = (str(tmp_path / name) for name in ("calls.json", "tuned.json", "page.html"))
    environment = os.environ | {"SPLASH_ATTN_RECORD": calls, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    flags = ["--calls", calls, "--chip", "v5e", "--method", "modelled", "--trials", "3"]
    assert main([*flags, "--out", out, "--report", report]) == 0
    printed = capsys.readouterr().out
    assert repr(BlockSizes.load(out)) in printed and "Assumed" not in printed and "1+0" in printed
    assert "<svg" in (tmp_path / "page.html").read_text()
    for more, message in ((["--seq", "8k"], "leave --seq out"), (["--calls", out], 'no "recorded" list')):
        assert main([*flags, *more]) == 2 and message in capsys.readouterr().err


def test_a_model_config_tunes_every_kind_of_layer(tmp_path, capsys):
    config = {
        "model_type": "gemma2",
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "sliding_window": 128,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = f"--model-config {tmp_path} --seq 512 --chip v6e --method modelled --trials 6".split()
    assert main([*flags, "--out", str(tmp_path / "tuned.json")]) == 0 and "13+13" in capsys.readouterr().out

    x = jax.ShapeDtypeStruct((1, 512, 1, 256), jnp.bfloat16)

    def model(x, **padding):
        options = {"is_causal": True, "logits_soft_cap": 50.0} | padding
        return [
            dot_product_attention(x, x, x, local_window_size=each, **options) for each in ((127, 0), None)
        ]

    with use_tuned(tmp_path / "tuned.json"):
        rows = explain(model, x, chip="v6e")
    assert [row.source for row in rows] == ["tuned"] * 2
    assert rows[0].block_sizes == BlockSizes.load(tmp_path / "tuned.json")

    def padded(x, real):
        options = {"key_value_seq_lengths": real.sum(-1), "query_seq_lengths": real.sum(-1)}
        pairs = real[:, None, :, None] & real[:, None, None]
        return [
            *(model(x, **each) for each in (options, {"mask": real[:, None, None]}, {"mask": pairs})),
            dot_product_attention(x, x, x, mask=pairs & jnp.tri(512, dtype=bool)),
            dot_product_attention(x, x, x, local_window_size=(15, 0), **options),
        ]

    with use_tuned(tmp_path / "tuned.json"):
        rows = explain(padded, x, jax.ShapeDtypeStruct((1, 512), bool), chip="v6e")
    assert [row.source for row in rows] == ["tuned"] * 7 + ["default"]


@pytest.mark.parametrize("window", [None, 400])
def test_a_ring_is_tuned_for_each_of_its_steps(window, tmp_path):
    def ring(x):
        options = {"is_causal": True, "local_window_size": window and (window - 1, 0)}
        return splash_attn.context_parallel_attention(x, x, x, axis_name="seq", **options)

    workload = tuner.Workload(batch=2, seq=1024, q_heads=1, head_dim=128, window=window, seq_shards=4)
    result = tuner.tune(workload, trials=1, **MODELLED)
    result.save(tmp_path / "tuned.json")
    mesh = jax.make_mesh((4,), ("seq",), (jax.sharding.AxisType.Auto,))
    with jax.set_mesh(mesh), use_tuned(tmp_path / "tuned.json"):
        rows = explain(ring, X, chip="v6e")
    tuned = {call.result.signature.mask: call.forward_passes for call in result.model.calls}
    assert {row.mask: row.count for row in rows if row.source == "tuned"} == tuned and len(rows) == len(tuned)


def test_sizes_for_whole_rows_serve_a_padding_mask_but_not_packed_documents(tmp_path):
    workload = tuner.Workload(batch=2, seq=1024, q_heads=1, head_dim=128, mask="full")
    tuner.tune(workload, trials=1, **MODELLED).save(tmp_path / "tuned.json")

    def calls(x):
        masks = ({"mask": IDS[:, None, None] < 4}, {"segment_ids": IDS})
        return [dot_product_attention(x, x, x, **each) for each in masks]

    with use_tuned(tmp_path / "tuned.json"):
        assert [row.source for row in explain(calls, X, chip="v6e")] == ["tuned", "default"]


@pytest.mark.parametrize("size", [128, 1024])
def test_a_gathered_workload_is_the_call_that_the_library_makes(size):
    def gathered(x):
        options = {"strategy": "all_gather", "is_causal": True, "local_window_size": (size - 1, 0)}
        return splash_attn.context_parallel_attention(x, x, x, axis_name="seq", **options)

    with jax.set_mesh(jax.make_mesh((4,), ("seq",), (jax.sharding.AxisType.Auto,))):
        (found,) = census.find_calls(gathered, [X], {}, "tpu")
    described = {"batch": 2, "seq": 1024, "q_heads": 1, "head_dim": 128, "window": size}
    attention = tuner.Workload(**described, seq_shards=4, seq_strategy="all_gather").per_chip()
    assert (
        attention.problem == attention_of(found.call)[0].problem and attention.problem.keys_per_query <= size
    )
    np.testing.assert_array_equal(attention.pattern.intervals, found.call.inputs.pattern.intervals)


MASK = jax.ShapeDtypeStruct((1, 1, 256, 256), bool)
COUNTS = jax.ShapeDtypeStruct((1,), jnp.int32)


@pytest.mark.parametrize(
    ("options", "argument", "assumed"),
    [
        (lambda x: {"mask": x}, MASK, "causal"),
        (lambda x: {"key_value_seq_lengths": x}, COUNTS, "no row is padded"),
        (lambda x: {"mask": splash_attn.KeyIntervals(0, x)}, COUNTS, "256 keys"),
        (lambda x: {"mask": splash_attn.BlockMask(x[:, None], (128, 128))}, COUNTS, "one block in 2"),
        (lambda x: {"mask_mod": lambda b, h, q, kv: (q * kv + x[b]) % 3 > 0}, COUNTS, "mask_mod"),
        (
            lambda x: {"bias": x, "dropout_rate": 0.1, "dropout_rng": jax.random.key(0)},
            MASK.update(dtype="float32"),
            "",
        ),
    ],
)
def test_every_kind_of_traced_operand_gives_programs_that_run(options, argument, assumed):
    def loss(x, argument):
        return dot_product_attention(x, x, x, **options(argument)).astype(jnp.float32).sum()

    step = jax.grad(loss, (0, 1), allow_int=True)
    (found,) = census.find_calls(
        step, [jax.ShapeDtypeStruct((1, 256, 1, 128), jnp.bfloat16), argument], {}, "tpu"
    )
    attention, assumptions = attention_of(found.call)
    assert assumed in " ".join(assumptions) and 0 < attention.tile_counts(128, 128).live <= 4
    programs = AttentionPrograms(attention, "v6e", interpret=True)
    arrays = jax.tree.leaves((attention.inputs, attention.inputs.differentiated))
    modelled = StepModel(programs).outcome(programs.library.defaults())
    assert modelled.ms > 0 and modelled.hbm_bytes > sum(x.size * x.dtype.itemsize for x in arrays)
    for kernel in (None, Kernel.FUSED):
        program = Job(programs, programs.library.defaults(), kernel).build()
        results = jax.tree.leaves(jax.eval_shape(program.function, *program.args))
        assert len(results) == 3 + (kernel is None) + (not assumed)
