import json

import pytest

from tuner.workload import model_config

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
