import json

import jax.numpy as jnp
import numpy as np
import pytest

import splash_attn
from tuner import TunerError, Workload, model_config
from tuner.chips import chip_name
from tuner.units import format_bytes, parse_bytes, parse_count, parse_seconds

QUERY, KEY = np.indices((512, 512))
CAUSAL = KEY <= QUERY
DOCUMENT = np.repeat(np.arange(6), [100, 150, 100, 150, 12, 0])
STRIPES = (QUERY - KEY) % 200 < 150


def workload(**changes):
    return Workload(**{"batch": 2, "seq": 512, "q_heads": 8, "kv_heads": 2, "head_dim": 64} | changes)


def dense(attention):
    return attention.mask_rows(0, np.arange(attention.pattern.q_len))


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        *[(parse_count, text, 8192) for text in ("8k", "8K", " 8 k", "8192", "8,192", "8_192", 8192, 8192.0)],
        (parse_count, "1M", 1 << 20),
        (parse_count, "1.5k", 1536),
        *[(parse_bytes, text, 2 << 30) for text in ("2GiB", "2 gib", "2G", "2Gi", "2048MiB", 2 << 30)],
        *[(parse_bytes, text, 1_500_000_000) for text in ("1.5 GB", "1500mb", "1.5e9", 1.5e9)],
        (parse_seconds, "10m", 600),
        (parse_seconds, 0.5, 0.5),
    ],
)
def test_sizes_as_people_type_them(parse, text, value):
    assert parse("size", text) == value


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        *[(parse_count, text) for text in ("0", "-8", "2.5", "eight", "", "8kb", True)],
        *[(parse_bytes, text) for text in ("1,5GB", "16", "0GiB", "2 gigs", "nan")],
        (parse_seconds, "0"),
    ],
)
def test_a_doubtful_size_is_refused(parse, text):
    with pytest.raises(TunerError, match=r"^size "):
        parse("size", text)


@pytest.mark.parametrize("count", [1024, 12_345_678, (1 << 30) + 1, 70 << 30])
def test_a_printed_size_is_a_budget_that_fits(count):
    assert count <= parse_bytes("size", format_bytes(count)) <= 1.011 * count


@pytest.mark.parametrize(
    ("chip", "names"),
    {
        "v4": ["v4", "v4-8", "TPU v4"],
        "v5e": ["V5E", "v5litepod", "v5litepod-16", "TPU v5 lite", "v5e:2x2"],
        "v5p": ["v5p-128", "tpu-v5p"],
        "v6e": ["V6E", "trillium", "TPU v6 lite", "v6e-256"],
        "7x": ["tpu7x", "Ironwood", "v7", "tpu-7x"],
        "h100": ["H100", "NVIDIA H100 80GB HBM3", "H200"],
    }.items(),
)
def test_chip_names(chip, names):
    assert {chip_name(name) for name in names} == {chip}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"mask": "full"}, np.ones_like(CAUSAL)),
        ({"mask": "Causal"}, CAUSAL),
        ({"mask": "window", "window": 100}, CAUSAL & (QUERY - KEY < 100)),
        ({"mask": "chunked", "chunk": 192}, CAUSAL & (QUERY // 192 == KEY // 192)),
        ({"mask": "packed", "documents": [100, 150]}, CAUSAL & (DOCUMENT[QUERY] == DOCUMENT[KEY])),
        ({"mask": splash_attn.LocalMask((512, 512), (30, 9), 0)}, (KEY - QUERY >= -30) & (KEY - QUERY <= 9)),
        ({"mask": splash_attn.NumpyMask(STRIPES)}, STRIPES),
    ],
)
def test_masks_whole_and_sharded(arguments, expected):
    whole = workload(**arguments).per_chip()
    np.testing.assert_array_equal(dense(whole), expected)
    pairs = 16 * expected.sum()
    assert whole.live_pairs() <= pairs if whole.pattern.needs_stored_tiles else whole.live_pairs() == pairs
    ring = workload(**arguments, seq_shards=2).per_chip()
    np.testing.assert_array_equal(dense(ring), expected[:256, :256])
    gathered = workload(**arguments, seq_shards=4, seq_strategy="all-gather").per_chip()
    np.testing.assert_array_equal(dense(gathered), expected[384:])


@pytest.mark.parametrize(("shards", "heads"), [(1, (8, 2)), (2, (4, 1)), (8, (1, 1))])
def test_batch_and_head_shards(shards, heads):
    attention = workload(batch_shards=2, head_shards=shards, dtype=jnp.float16).per_chip()
    assert (attention.batch, attention.q_heads, attention.kv_heads, attention.dtype) == (1, *heads, "float16")


def test_the_fingerprint_sees_every_document():
    first, second = (workload(seq=8192, documents=[4000, size, 4000]).per_chip() for size in (100, 101))
    assert first.fingerprint != second.fingerprint


LLAMA = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": None}
LLAMA_SHAPE = {"q_heads": 32, "kv_heads": 8, "head_dim": 128}


@pytest.mark.parametrize(
    ("config", "shape"),
    [
        (LLAMA, LLAMA_SHAPE),
        ({"text_config": LLAMA | {"sliding_window": 1024}}, LLAMA_SHAPE | {"window": 1024}),
        (LLAMA | {"sliding_window": 4096, "use_sliding_window": False}, LLAMA_SHAPE),
        (LLAMA | {"sliding_window": 128, "layer_types": ["full_attention"] * 2}, LLAMA_SHAPE),
        (LLAMA | {"attn_logit_softcapping": 50.0}, LLAMA_SHAPE | {"soft_cap": 50.0}),
        ({"n_head": 12, "n_embd": 768, "n_positions": 1024}, {"q_heads": 12, "head_dim": 64, "seq": 1024}),
        (
            {"num_attention_heads": 128, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
            {"q_heads": 128, "head_dim": 192, "head_dim_v": 128},
        ),
        (
            {"model_type": "bert", "hidden_size": 768, "num_attention_heads": 12},
            {"q_heads": 12, "head_dim": 64, "mask": "full"},
        ),
    ],
)
def test_model_configs(tmp_path, config, shape):
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
    assert model_config.read(tmp_path / "config.json") == model_config.read(tmp_path) == shape
