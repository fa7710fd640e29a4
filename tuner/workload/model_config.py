"""Reads a model's attention shape from a Hugging Face `config.json`."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from tuner.support.errors import TunerError
from tuner.support.units import parse_count

_Q_HEADS = (
    "num_attention_heads",
    "n_head",
    "n_heads",
    "num_heads",
    "decoder_attention_heads",
    "attention_heads",
)
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "n_kv_heads", "multi_query_group_num")
_WIDTH = ("hidden_size", "n_embd", "d_model", "dim")
_HEAD_DIM = ("head_dim", "d_kv", "kv_channels", "attention_head_dim")
_LENGTH = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")
_ENCODERS = ("bert", "vit", "electra", "dinov2", "wav2vec2", "mpnet")
_GEMMA_HEAD_DIM = 256


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """`Workload` arguments. Where only some layers have a window, they are those of the commonest kind."""
    config = _text_model(_load(path))

    def count(*names: str) -> int | None:
        name = next((name for name in names if config.get(name) is not None), None)
        return None if name is None else parse_count(f"{name} in {path}", config[name])

    shape: dict[str, Any] = {
        "q_heads": count(*_Q_HEADS),
        "kv_heads": count(*_KV_HEADS),
        "seq": count(*_LENGTH),
    }
    kind = str(config.get("model_type"))
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        shape["kv_heads"] = 1
    if rope := count("qk_rope_head_dim"):
        shape |= {"head_dim": rope + (count("qk_nope_head_dim") or 0), "head_dim_v": count("v_head_dim")}
    elif dim := count(*_HEAD_DIM):
        shape["head_dim"] = dim
    elif kind.startswith("gemma"):
        shape["head_dim"] = _GEMMA_HEAD_DIM
    elif (width := count(*_WIDTH)) and shape["q_heads"]:
        shape["head_dim"] = width // shape["q_heads"]
    if not (shape["q_heads"] or shape.get("head_dim")):
        raise TunerError(f"{path} has no num_attention_heads; give --q-heads and --head-dim instead.")

    if any(encoder in kind for encoder in _ENCODERS) and not config.get("is_decoder"):
        shape["mask"] = "full"
    elif config.get("use_sliding_window") is not False and _most_layers_are_local(config):
        shape |= {"window": count("sliding_window"), "chunk": count("attention_chunk_size")}
    cap = config.get("attn_logit_softcapping")
    if not isinstance(cap, int | float | None):
        raise TunerError(f"attn_logit_softcapping in {path} must be a number, not {cap!r}.")
    return {name: value for name, value in (shape | {"soft_cap": cap}).items() if value}


def file_of(path: str | os.PathLike[str]) -> Path:
    """A model's folder stands for the `config.json` in it."""
    file = Path(path).expanduser()
    return file / "config.json" if file.is_dir() else file


def _load(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        config = json.loads(file_of(path).read_bytes())
    except OSError as error:
        raise TunerError(
            f"model_config {path} cannot be read ({error.strerror}); give a config.json."
        ) from None
    except ValueError as error:
        raise TunerError(f"model_config {path} is not JSON ({error}); give a config.json.") from None
    if not isinstance(config, dict):
        raise TunerError(f"model_config {path} is not a JSON object; give a config.json.")
    return config


def _text_model(config: dict[str, Any]) -> dict[str, Any]:
    """A multimodal model nests its language model."""
    nested = (config.get(name) for name in ("text_config", "llm_config", "language_config"))
    return next((inner for inner in nested if isinstance(inner, dict)), config)


def _most_layers_are_local(config: dict[str, Any]) -> bool:
    kinds = config.get("layer_types")
    kinds = kinds if isinstance(kinds, list) else []
    return kinds.count("full_attention") <= kinds.count("sliding_attention") + kinds.count(
        "chunked_attention"
    )
