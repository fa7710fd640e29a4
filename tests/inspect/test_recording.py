"""`SPLASH_ATTN_RECORD` writes down what each chip really runs."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import splash_attn
from splash_attn.inspect import call, census, codec, known_mask, recording

X = jnp.ones((2, 32, 2, 8))
IDS = np.tile(np.arange(32, dtype=np.int32) // 10, (2, 1))
OLD_RECORDING = Path(__file__).parents[1] / "tuner" / "search" / "stored" / "calls-1.json"


def attend(x, **options):
    return splash_attn.dot_product_attention(x, x, x, **options)


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    def read():
        jax.effects_barrier()
        recording.current().save()
        return call.load(tmp_path / "calls.json")

    monkeypatch.setenv("SPLASH_ATTN_RECORD", str(tmp_path / "calls.json"))
    return read


def test_it_counts_the_passes_that_run_and_keeps_the_masks_that_are_trained_on(recorded):
    def loss(x, ids):
        return jax.lax.scan(lambda x, _: (attend(x, segment_ids=ids), None), x, length=3)[0].sum()

    for function, ids in ((loss, 0 * IDS), (jax.grad(loss), IDS), (loss, IDS // 2)):
        jax.jit(function)(X, ids).block_until_ready()
    (found,) = recorded()
    assert (found.forward_passes, found.backward_passes, found.signature.mask) == (9, 3, "segments")
    (sample,) = found.masks
    np.testing.assert_array_equal(sample.pattern.segments.q[:, 0], IDS)


def test_it_keeps_each_of_the_masks_that_one_call_meets(recorded):
    def layers(windows):
        return jax.lax.scan(lambda x, left: (attend(x, local_window_size=(left, 0)), None), X, windows)[0]

    for _ in range(2):
        jax.jit(layers)(jnp.array([31, 0, 0, 0])).block_until_ready()
    (found,) = recorded()
    seen = [(known_mask.live_share(part.inputs.pattern), share) for part, share in found.split_by_mask()]
    assert seen == [(1 / 32, 0.75), (16.5 / 32, 0.25)]


@pytest.mark.filterwarnings("ignore:.*names no chip")
@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_a_program_that_will_not_run_here_is_listed_and_still_lowers(recorded, platform):
    jax.export.export(jax.jit(lambda x: attend(x)), platforms=[platform])(X)
    jax.jit(lambda x: attend(x, is_causal=True)).trace(X).lower(lowering_platforms=(platform,))
    assert [(found.signature.mask, found.forward_passes) for found in recorded()] == [
        ("full", 1),
        ("causal", 1),
    ]


def test_shapes_are_one_devices(recorded):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    jax.jit(attend)(jax.device_put(X, jax.NamedSharding(mesh, jax.P("data")))).block_until_ready()
    assert [found.signature.batch for found in recorded()] == [1]


def test_every_run_adds_to_the_file(recorded, tmp_path):
    def run(**options):
        recording._recorder.cache_clear()
        jax.jit(lambda x: attend(x, **options))(X).block_until_ready()
        jax.effects_barrier()
        return recording.current()

    (tmp_path / "calls.json").write_bytes(OLD_RECORDING.read_bytes())
    recorders = [run(), run(is_causal=True), run()]
    for recorder in reversed(recorders):  # As when the first to start is the last to exit.
        recorder.save()
    found = {str(each.signature): each.forward_passes for each in recorded()}
    old = {each["call"]: 1 for each in json.loads(OLD_RECORDING.read_text())["recorded"]}
    shapes = "float32 q[2,32,2,8] kv[2,32,2,8]"
    assert found == old | {f"{shapes}; full": 2, f"{shapes}; causal": 1}


def test_another_host_adds_only_the_calls_that_are_its_own(recorded, monkeypatch):
    for host in (0, 1):
        recording._recorder.cache_clear()
        monkeypatch.setattr(jax, "process_index", lambda host=host: host)
        jax.block_until_ready(
            jax.jit(lambda x, host=host: [attend(x), attend(x, is_causal=True)][: host + 1])(X)
        )
        found = [(each.signature.mask, each.forward_passes) for each in recorded()]
    assert found == [("full", 1), ("causal", 1)]


@pytest.mark.parametrize("content", ['{"calls": []}', 'print("recorded")'])
def test_it_overwrites_nothing_else(content, tmp_path, monkeypatch):
    (tmp_path / "tuned.json").write_text(content)
    monkeypatch.setenv("SPLASH_ATTN_RECORD", str(tmp_path / "tuned.json"))
    with pytest.raises(ValueError, match="adds only to a recording"):
        jax.jit(lambda x: attend(x)).lower(X)


@pytest.mark.parametrize(
    "options",
    [
        {"mask": splash_attn.NumpyMask(np.indices((32, 32)).sum(0) % 3 > 0), "sinks": jnp.ones(2)},
        {"mask": splash_attn.ChunkedCausalMask((32, 32), 8), "bias": jnp.ones((1, 2, 32, 32))},
        {"score_mod": lambda s, b, h, q, kv: jnp.where(q - kv > 3, -jnp.inf, s * h), "precision": "default"},
        {"mask_mod": lambda b, h, q, kv: (q * kv) % 5 > 0, "key_value_seq_lengths": jnp.array([3, 9])},
        {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0), "logits_soft_cap": 5.0},
        {"mask": splash_attn.BlockMask(jnp.zeros((2, 1), int), (16, 16)), "return_max_logits": True},
    ],
)
def test_every_kind_of_call_comes_back_from_its_file(options, tmp_path):
    (found,) = census.find_calls(lambda x: attend(x, **options), [X], {}, None)
    call.save(tmp_path / "calls.json", [found.call])
    (loaded,) = call.load(tmp_path / "calls.json")
    assert (
        jax.tree.structure(loaded.inputs) == jax.tree.structure(found.call.inputs)
        and not loaded.unknown_arrays
    )
    assert codec.encode(loaded.inputs) == codec.encode(found.call.inputs)


def test_a_file_can_name_only_the_librarys_own_classes():
    with pytest.raises(KeyError):
        codec.decode({"class": "Path", "arguments": {}})
