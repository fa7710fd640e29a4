"""Device timing, with the CPU and the interpreter standing in for a chip."""

import math
import time

import jax
import pytest

from splash_attn import BlockSizes, dot_product_attention
from splash_attn.inspect import census
from tuner import Workload
from tuner.programs.builders import AttentionPrograms
from tuner.programs.jobs import Job, Outcome
from tuner.run import accuracy, measure, runners
from tuner.run.runners import DeviceRunner
from tuner.search import selection
from tuner.search.stages import Limits, Search
from tuner.search.storage import IN_MEMORY, open_storage
from tuner.workload.recorded import attention_of

WORKLOAD = Workload(seq=128, q_heads=1, head_dim=128, window=50)
PROGRAMS = AttentionPrograms(WORKLOAD.per_chip(), "v5e", interpret=True)


def test_outliers_are_dropped():
    assert measure.median_without_outliers([1.0, 1.1, 0.9, 1.0, 9.0, 8.0, 7.0]) == 1.0


@pytest.mark.parametrize("ms", [0.0, math.nan, 0.5])
def test_a_missing_or_impossible_timing_fails(ms):
    macs = 500 * 10**9  # About a millisecond's worth.
    assert measure.impossible(ms, macs, "h100") and not measure.impossible(1.5, macs, "h100")


def test_trials_start_in_the_order_that_they_were_submitted(pretend):
    jobs = [Job(PROGRAMS, BlockSizes(128 * n, 128, 128, 128, 128, 128, 128, 128)) for n in range(1, 9)]
    with pretend(interfere=lambda job: time.sleep(0.05 * (job is jobs[0]))) as runner:
        futures = list(map(runner.submit, jobs))
        futures[-1].result()
        assert all(future.done() for future in futures) and runner.ran == jobs


def test_times_profiles_and_checks_in_a_worker(monkeypatch):
    monkeypatch.setattr(runners, "device_environment", lambda jobs: {"JAX_PLATFORMS": "cpu"})
    monkeypatch.setattr(runners, "chip_name", lambda device_kind: "v5e")
    job = Job(PROGRAMS, PROGRAMS.library.defaults(), find_copies=True)
    with DeviceRunner(1) as runner:
        outcome = runner.run(job)
        assert outcome.failure is None and outcome.ms > 0 and outcome.hbm_bytes >= 8 * 128 * 128 * 2
        assert runner.check(job) is None


@pytest.mark.parametrize("spoiled", ["the output", "dk"])
def test_the_check_notices_a_wrong_result(spoiled):
    args = measure.random_inputs(PROGRAMS.build(PROGRAMS.library.defaults()).args)

    @jax.jit
    def step(constants, arrays, d_out):
        def attend(arrays, window):
            qkv = (arrays[name].swapaxes(1, 2) for name in "qkv")
            return jax.nn.dot_product_attention(*qkv, local_window_size=(window - 1, 0)).swapaxes(1, 2)

        out, pullback = jax.vjp(lambda x: attend(x, 49 if spoiled == "the output" else 50), arrays)
        (gradients,) = pullback(d_out)
        return out, gradients | {"k": 1.1 * gradients["k"] if spoiled == "dk" else gradients["k"]}

    message = accuracy.mismatch(PROGRAMS, step, args)
    assert "differs from the reference" in message and (spoiled != "dk" or message.startswith("dk"))


def test_finalists_are_timed_in_turn_and_a_wrong_winner_is_passed_over(pretend):
    class Device(pretend, DeviceRunner):
        def __init__(self):
            super(DeviceRunner, self).__init__(1, {}, 60)
            self.ran = []

        def interfere(self, job):
            return Outcome(1.0 if job.sizes.use_fused_bwd_kernel else 1.05, 1)

        def check(self, job):
            return "dq differs" if job.sizes.use_fused_bwd_kernel else None

    with Device() as runner:
        programs = AttentionPrograms(WORKLOAD.per_chip(), "v6e", "jax")
        search = Search(runner, programs, open_storage(IN_MEMORY), Limits(0))
        search.run()
        assert not selection.winner(search).sizes.use_fused_bwd_kernel
    assert [job.sizes.use_fused_bwd_kernel for job in runner.ran[2:]] == [True, False] * 3
    assert [trial.outcome.failure for trial in search.trials() if trial.outcome.failure] == ["dq differs"]


def test_a_worker_on_one_host_of_a_slice_takes_one_chip_and_waits_for_no_other(monkeypatch):
    monkeypatch.setattr(runners, "has_tpu", lambda: True)
    of_slice = {"TPU_VISIBLE_CHIPS": "2,3", "TPU_PROCESS_BOUNDS": "2,2,1", "MEGASCALE_NUM_SLICES": "2"}
    for name, value in of_slice.items():
        monkeypatch.setenv(name, value)
    environment = runners.device_environment(jobs=1)
    assert [environment[name] for name in of_slice] == ["2", "1,1,1", None]
    assert environment["TPU_CHIPS_PER_PROCESS_BOUNDS"] == "1,1,1" and environment["TPU_WORKER_ID"] == "0"


def test_a_call_with_dropout_is_timed_and_held_to_the_default_sizes():
    def loss(x, key):
        return dot_product_attention(x, x, x, dropout_rate=0.5, dropout_rng=key).astype("float32").sum()

    x = jax.ShapeDtypeStruct((1, 256, 1, 128), "bfloat16")
    (found,) = census.find_calls(jax.grad(loss), [x, jax.random.key(0)], {}, "tpu")
    programs = AttentionPrograms(attention_of(found.call)[0], "v5e", forward_only=True, interpret=True)
    job = Job(programs, programs.library.completed(BlockSizes(128, 128)))
    measure.prepare("dropout", job)
    assert (
        measure.time_prepared("dropout", job, "v5e").ms > 0 and measure.check_prepared("dropout", job) is None
    )
    assert "differs from the default sizes'" in accuracy.disagreement(
        lambda x: 1.1 * x, abs, [jax.numpy.ones(3)]
    )
