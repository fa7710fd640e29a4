import dataclasses
import json
import pickle

import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import splash_attention as jax_splash

from splash_attn import BlockSizes, QKVLayout

TUNED = BlockSizes(512, 1024, 256, 512, 512, use_fused_bwd_kernel=True, k_layout=2, heads_per_step=4)


@pytest.mark.parametrize(
    "arguments",
    [
        (256, 512),
        (256, 512, 128, 128, 256),
        (256, 512, None, 128, 256, None, 128, 128),
        (256, 512, None, 128, 256, None, None, None, True),
    ],
)
def test_agrees_with_jax(arguments):
    ours, theirs = BlockSizes(*arguments), jax_splash.BlockSizes(*arguments)
    assert dataclasses.asdict(theirs).items() <= vars(ours).items()
    assert ours.has_backward_blocks == theirs.has_backward_blocks
    assert (
        dataclasses.asdict(jax_splash.BlockSizes.get_default()).items()
        <= vars(BlockSizes.get_default()).items()
    )


def test_the_fused_flag_flips_alone():
    assert dataclasses.replace(BlockSizes.get_default(), use_fused_bwd_kernel=True).block_q_dq == 128


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block_q": 0}, "block_q=0 must be a positive integer; try block_q=128"),
        ({"block_kv_dq": -128}, "block_kv_dq=-128 must be a positive integer"),
        ({"block_kv": 100}, "block_kv=100 must be a multiple of 128 .* try block_kv=128"),
        ({"block_q": 512.0}, "block_q=512.0 must be a positive integer"),
        ({"block_q": None}, "block_q=None"),
        ({"heads_per_step": True}, "heads_per_step=True"),
        ({"block_kv_compute": 384}, "must divide block_kv=1024; try block_kv_compute=256"),
        ({"q_layout": "sideways"}, "q_layout='sideways' must be"),
        ({"use_fused_bwd_kernel": "false"}, "must be True or False"),
    ],
)
def test_a_bad_value_names_its_field(change, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(TUNED, **change)


def test_equal_settings_are_equal_whatever_their_types():
    other = dataclasses.replace(TUNED, block_q=np.int32(512), k_layout=jax_splash.QKVLayout.SEQ_MINOR)
    assert (other, hash(other), repr(other)) == (TUNED, hash(TUNED), repr(TUNED))


def test_round_trips():
    assert eval(repr(TUNED), {"BlockSizes": BlockSizes, "QKVLayout": QKVLayout}) == TUNED
    assert BlockSizes.from_dict(json.loads(json.dumps(TUNED.to_dict()))) == TUNED
    assert pickle.loads(pickle.dumps(TUNED)) == TUNED
    assert TUNED.to_dict()["k_layout"] == "SEQ_MINOR"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_load(tmp_path, encoding):
    path = tmp_path / "tuned.json"
    path.write_text(json.dumps({"format_version": 1, "block_sizes": TUNED.to_dict()}), encoding)
    assert BlockSizes.load(path) == TUNED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_version": 1, "block_', "is not JSON"),
        ("[]", "no format_version"),
        ('{"format_version": 1}', 'no "block_sizes"'),
        ('{"format_version": 1, "calls": [{}, {}]}', "several calls.*use_tuned"),
        ('{"format_version": 2, "block_sizes": {}}', "format_version 2"),
        ('{"format_version": 1, "block_sizes": {"block_q": 128}}', "block_kv is missing"),
        ('{"format_version": 1, "block_sizes": {"blockq": 128}}', "did you mean 'block_q'"),
    ],
)
def test_load_explains_a_bad_file(tmp_path, text, message):
    (tmp_path / "tuned.json").write_text(text)
    with pytest.raises(ValueError, match=f"tuned.json.*{message}"):
        BlockSizes.load(tmp_path / "tuned.json")


def test_a_result_is_read_from_the_home_folder_with_its_integers_as_floats(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "t.json").write_text(
        '{"format_version": 1.0, "block_sizes": {"block_q": 1024.0, "block_kv": 512}}'
    )
    assert repr(BlockSizes.load("~/t.json")) == repr(BlockSizes(1024, 512))
