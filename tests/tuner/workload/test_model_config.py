"""Configs written for these tests. `benchmarks.model_configs` reads every model of `transformers`."""

import dataclasses
import json

import pytest

from tuner import TunerError, Workload

BASE = {"hidden_size": 512, "num_attention_heads": 8, "num_hidden_layers": 6, "max_position_embeddings": 4096}
DECODER = BASE | {"architectures": ["SomeForCausalLM"]}
USUAL = Workload(seq=4096, q_heads=8, head_dim=64).to_dict()

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*model_type '' is not known")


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
        ({"model_type": "llama", "sliding_window": 128}, {}),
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
        (
            {"model_type": "step3p5", "head_dim": 64, "num_attention_groups": 8, "sliding_window": 128}
            | {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"] * 3}
            | {"attention_other_setting": {"num_attention_heads": 12, "num_attention_groups": 4}},
            [(4, {"q_heads": 12, "kv_heads": 4, "window": 128}), (2, {})],
        ),
        *[
            (
                {"model_type": name, "head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128}
                | {"num_hidden_layers": 14},
                [(local, {"window": 128}), (14 - local, {})],
            )
            for name, local in (("beam", 11), ("flint", 9), ("olmo3", 11), ("exaone4", 11))
        ],
        (
            {"model_type": "kimi_linear", "linear_attn_config": {"full_attn_layers": [3, 6], "num_heads": 2}},
            [(2, {"head_dim": 192, "head_dim_v": 128})],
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


def test_an_encoder_and_a_decoder_with_settings_of_their_own(read):
    side = BASE | {
        "head_dim": 64,
        "num_key_value_heads": 8,
        "attn_logit_softcapping": None,
        "sliding_window": 128,
    }
    config = {"model_type": "t5gemma", "decoder": side, "encoder": side | {"num_attention_heads": 16}}
    encoder = {"seq": 512, "q_heads": 16, "kv_heads": 8}
    assert read(config, kv_seq=512) == [
        (6, {"kv_seq": 512, "mask": "full"}),
        (3, {"window": 128}),
        (3, {}),
        (3, encoder | {"mask": "centred", "window": 256}),
        (3, encoder | {"mask": "full"}),
    ]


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


@pytest.mark.parametrize("is_flat", [True, False])
def test_a_tower_of_no_set_length_is_named_with_its_shape(read, is_flat):
    text = BASE | {"num_key_value_heads": 2, "sliding_window": 128, "use_sliding_window": False}
    tower = {"vision_config": {"embed_dim": 320, "num_heads": 4, "hidden_size": 512}}
    with pytest.warns(UserWarning, match="vision_config is not tuned.*--q-heads 4 --head-dim 80 --mask full"):
        kinds = read({"model_type": "qwen2_vl"} | tower | (text if is_flat else {"text_config": text}))
    assert kinds == [(6, {"kv_heads": 2})]


@pytest.mark.parametrize(("name", "tower"), [("visual", {"heads": 4}), ("resampler", {"num_heads": 4})])
def test_an_unknown_tower_is_named(read, name, tower):
    with pytest.warns(UserWarning, match=f"{name} is not tuned"):
        assert read(BASE | {"model_type": "llama", name: tower}) == [(6, {})]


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
        (
            {"model_type": "ultrabert", "attention_windows": [64, 0]},
            "that attention_windows sets are unknown",
        ),
        ({"model_type": "zamba2"}, "that zamba2 has by default are unknown"),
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
        (BASE, "whether the model is causal"),
        (DECODER | {"attention_window": 512}, "attention_window may shape the mask"),
        (DECODER | {"layer_types": ["indexed_attention"] * 6}, "tuned as dense"),
    ],
)
def test_a_guess_is_said_unless_the_mask_is_given(read, config, message):
    with pytest.warns(UserWarning, match=message):
        assert read(config) == [(6, {})]
    assert read(config, mask="causal") == [(6, {})]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (DECODER, "read;"),
        (DECODER | {"num_kv_attention_heads": 2}, "read, and not num_kv_attention_heads"),
        (DECODER | {"block_configs": [{"attention": {}}]}, "read, and not block_configs"),
        ({"llm_config": BASE | {"model_type": "llama"}}, "read;"),
    ],
)
def test_an_unknown_family_is_said_to_be_so(read, config, message):
    with pytest.warns(UserWarning, match=f"model_type 'new' is not known.* {message}"):
        assert read(config | {"model_type": "new"}, mask="causal") == [(6, {})]


def test_only_a_name_that_is_no_path_goes_to_the_hub(tmp_path, monkeypatch):
    def download(name, file):
        if name != "team/model":
            raise ConnectionError("not found")
        return str(tmp_path / "local" / file)

    (tmp_path / "local").mkdir()
    (tmp_path / "local" / "config.json").write_text('{"model_type": "gpt2"}')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert Workload.from_model_config("team/model") == Workload.from_model_config("local")
    for name, message in (
        ("team/other", "the hub does not give it"),
        ("team/a.json", "cannot be read"),
        ("./a", "cannot be read"),
    ):
        with pytest.raises(TunerError, match=message):
            Workload.from_model_config(name)


@pytest.mark.slow
@pytest.mark.filterwarnings("default")
def test_a_model_on_the_hub():
    kinds = Workload.from_model_config("openai/whisper-tiny").each_layer()
    assert [(x.seq, x.kv_seq, x.q_heads, count) for x, count in kinds] == [
        (448, 448, 6, 4),
        (448, 1500, 6, 4),
        (1500, 1500, 6, 4),
    ]
