"""Configs written for these tests. `benchmarks.model_configs` reads every class of `transformers`."""

import dataclasses
import json

import pytest

from tuner import TunerError, Workload

BASE = {"hidden_size": 512, "num_attention_heads": 8, "num_hidden_layers": 6, "max_position_embeddings": 4096}
DECODER = BASE | {"architectures": ["SomeForCausalLM"]}
USUAL = Workload(seq=4096, q_heads=8, head_dim=64).to_dict()

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def read(tmp_path):
    """Each kind's count, and how it differs from `USUAL`."""

    def read(config, **overrides):
        (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
        kinds = Workload.from_model_config(tmp_path, **overrides).each_layer()
        return [(count, differences(kind.to_dict())) for kind, count in kinds]

    return read


def differences(values):
    implied = {"kv_heads": values["q_heads"], "head_dim_v": values["head_dim"], "kv_seq": values["seq"]}
    return {name: value for name, value in values.items() if value != (USUAL | implied)[name]}


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        ({"num_key_value_heads": 2, "head_dim": None}, {"kv_heads": 2}),
        ({"attn_config": {"kv_n_heads": 2}}, {"kv_heads": 2}),
        ({"attn_config": {"attn_type": "multiquery_attention"}}, {"kv_heads": 1}),
        ({"model_type": "gpt_bigcode"}, {"kv_heads": 1}),
        ({"multi_query_attention": False, "multi_query_group_num": 2}, {}),
        ({"head_dim": 512, "qk_rope_head_dim": 64}, {"head_dim": 512}),
        ({"head_dim": 192, "v_head_dim": 128}, {"head_dim": 192, "head_dim_v": 128}),
        ({"multi_query_attention": True}, {"kv_heads": 1}),
        ({"num_query_groups": 2}, {"kv_heads": 2}),
        ({"model_type": "vit", "image_size": 32.0, "patch_size": "16"}, {"mask": "full", "seq": 5}),
        ({"v_head_dim": 32}, {"head_dim_v": 32}),
        ({"model_type": "deepseek_v3", "head_dim": 64}, {"head_dim": 192, "head_dim_v": 128}),
        ({"model_type": "qwen3", "num_key_value_heads": 8.0}, {"head_dim": 128}),
        ({"attn_logit_softcapping": 50.0}, {"soft_cap": 50.0}),
        ({"sliding_window": "128"}, {"window": 128}),
        *[({"sliding_window": window}, {}) for window in (0, -1, None)],
        ({"sliding_window": 128, "use_sliding_window": False}, {}),
        ({"sliding_window": 128, "layer_types": ["full_attention"] * 6}, {}),
        ({"model_type": "mistral"}, {"window": 4096}),
        ({"model_type": "mistral", "sliding_window": None}, {}),
        *[({"model_type": name}, {"mask": "full"}) for name in ("bert", "esm", "siglip_text_model")],
        ({"model_type": "bert", "is_decoder": True}, {}),
        (
            {"model_type": "siglip_vision_model", "image_size": 384, "patch_size": 14},
            {"mask": "full", "seq": 729},
        ),
        ({"model_type": "vit"}, {"mask": "full", "seq": 197}),
    ],
)
def test_one_kind_of_layer(read, settings, shape):
    assert read(DECODER | settings) == [(6, shape)]


@pytest.mark.parametrize(
    ("settings", "kinds"),
    [
        (
            {"sliding_window": 128, "use_sliding_window": True, "max_window_layers": 4},
            [(4, {}), (2, {"window": 128})],
        ),
        ({"sliding_window": 128, "sliding_window_pattern": 3}, [(4, {"window": 128}), (2, {})]),
        ({"sliding_window": 128, "sliding_window_pattern": "LG"}, [(3, {"window": 128}), (3, {})]),
        ({"num_key_value_heads_per_layer": [2, 2, 2, 2, 1, 1]}, [(4, {"kv_heads": 2}), (2, {"kv_heads": 1})]),
        ({"attention_chunk_size": 512, "no_rope_layers": [1, 1, 0] * 2}, [(4, {"chunk": 512}), (2, {})]),
        ({"layer_types": ["linear_attention", "linear_attention", "full_attention"]}, [(1, {})]),
        (
            {"model_type": "modernbert", "local_attention": 256},
            [(4, {"mask": "centred", "window": 256}), (2, {"mask": "full"})],
        ),
        (
            {"model_type": "gemma4_text", "head_dim": 64, "global_head_dim": 128, "num_key_value_heads": 8},
            [(5, {"window": 512}), (1, {"head_dim": 128})],
        ),
        (
            {"model_type": "gpt_neo", "attention_layers": ["global", "local", "local"]},
            [(2, {"window": 256}), (1, {})],
        ),
    ],
)
def test_several_kinds(read, settings, kinds):
    assert read(DECODER | settings) == kinds


def test_an_encoder_and_a_decoder(read):
    heads = {"encoder_attention_heads": 8, "decoder_attention_heads": 8}
    assert read({"model_type": "whisper", "d_model": 512, **heads}) == [
        (4, {"seq": 448}),
        (4, {"seq": 448, "kv_seq": 1500, "mask": "full"}),
        (4, {"seq": 1500, "mask": "full"}),
    ]
    shorter = read({"model_type": "whisper", "d_model": 512, **heads}, seq=100)
    assert [kind["seq"] for _, kind in shorter] == [100, 100, 1500]


@pytest.mark.parametrize("model_type", ["t5", "bart", "whisper"])
def test_kv_seq_is_the_encoders_length(model_type, tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": model_type, "num_attention_heads": 8, "head_dim": 64})
    )
    kinds = Workload.from_model_config(tmp_path, seq=128, kv_seq=512).each_layer()
    assert sorted((x.seq, x.kv_seq, x.mask) for x, _ in kinds) == [
        (128, 128, "causal"),
        (128, 512, "full"),
        (512, 512, "full"),
    ]


def test_a_multimodal_file_leaves_much_to_the_defaults_and_its_tower_keeps_its_length(read):
    config = {"model_type": "gemma3", "text_config": {"num_hidden_layers": 12}, "vision_config": {}}
    text = {"batch": 2, "kv_heads": 4, "head_dim": 256}
    assert read(config, seq="4k", batch=2, window=512) == [
        (10, text | {"window": 512}),
        (2, text),
        (12, {"batch": 2, "seq": 196, "q_heads": 12, "mask": "full"}),
    ]


def test_a_mask_picks_its_layers_or_replaces_theirs(read, tmp_path):
    config = DECODER | {"sliding_window": 128, "sliding_window_pattern": 3}
    assert read(config, mask="causal") == [(2, {})]
    assert read(config, mask="window") == [(4, {"mask": "window", "window": 128})]
    assert read(config, mask="full") == [(6, {"mask": "full"})]
    larger = dataclasses.replace(Workload.from_model_config(tmp_path), batch=4)
    assert [(kind.batch, kind.window) for kind, _ in larger.each_layer()] == [(4, 128), (4, None)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layer_types": ["compressed_sparse_attention"]}, "'compressed_sparse_attention' are unknown"),
        ({"layer_types": ["mamba"]}, "nothing to tune"),
        ({"layer_types": "full_attention"}, "layer_types must be a list"),
        ({"qk_rope_head_dim": 64}, "neither qk_nope_head_dim"),
        ({"use_sliding_window": "no"}, "true or false"),
        ({"num_attention_heads": [2, 4]}, "num_attention_heads in"),
        ({"num_attention_heads": None}, "num_attention_heads is missing"),
        ({"max_position_embeddings": None}, "pass --seq"),
        ({"num_hidden_layers": 10**9}, "past the tuner's limit"),
    ],
)
def test_what_is_unknown_is_named(read, settings, message):
    with pytest.raises(TunerError, match=message):
        read(DECODER | settings)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (BASE | {"model_type": "new"}, "whether model_type 'new' is causal"),
        (DECODER | {"attention_window": 512}, "attention_window may shape the mask"),
        (DECODER | {"layer_types": ["indexed_attention"] * 6}, "tuned as dense"),
    ],
)
def test_a_guess_is_said_unless_the_mask_is_given(read, config, message):
    with pytest.warns(UserWarning, match=message):
        assert read(config) == [(6, {})]
    assert read(config, mask="causal") == [(6, {})]


@pytest.mark.parametrize("settings", [{"num_kv_attention_heads": 2}, {"block_configs": [{"attention": {}}]}])
def test_heads_under_an_unknown_name_are_mentioned(read, settings):
    with pytest.warns(UserWarning, match=f"{next(iter(settings))} may set the heads"):
        assert read(DECODER | settings) == [(6, {})]
