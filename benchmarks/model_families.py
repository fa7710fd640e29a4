"""What `--model-config` needs to know of a `transformers` config class: its entry in `families.json`."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import re
from pathlib import Path
from typing import Any

import transformers

from tuner.workload.model_config import config as names
from tuner.workload.model_config import stack

SETTINGS = (
    *itertools.chain(*names.SYNONYMS, names.HEAD_DIM),
    *("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "attn_logit_softcapping", "attention_chunk_size"),
    *("use_sliding_window", "max_window_layers", "local_attention", "window_size", "attention_window"),
    *("multi_query", "attention_k_eq_v", "block_types", "attn_layer_period", "attn_layer_offset", "causal"),
    *("image_size", "patch_size", "num_patches", "num_register_tokens", "attention_type", "local_radius"),
    *("max_source_positions", "swa_head_dim", "swa_num_attention_heads", "swa_num_key_value_heads"),
    *("embed_dim", "use_bidirectional_attention", "num_encoder_layers", "num_decoder_layers"),
    *("encoder_num_attention_heads", "encoder_num_hidden_layers"),
    *("decoder_num_attention_heads", "decoder_num_hidden_layers", "cross_attention_layers"),
)
_LISTS = ("layer_types", "layers_block_type", "attention_layers")
_ROLES = {"clip_text_model": "decoder", "siglip_text_model": "encoder", "siglip2_text_model": "encoder"}


def entry(config: Any, is_causal: bool, ignores_windows: bool) -> dict[str, Any]:
    """The flags are what its modules show."""
    found: dict[str, Any] = {"role": _role(config, is_causal)}
    found["ignores_windows"] = ignores_windows and not any(
        map(config.to_dict().get, (*names.WINDOW, *_LISTS))
    )
    found["parts"] = {
        name: _changes(part) for name, part in parts(config).items() if _has_heads(part) or "vision" in name
    }
    if _has_heads(config):
        # The class's own attributes, since an instance also holds what it has derived from them.
        defaults = {name: getattr(type(config), name, None) for name in SETTINGS}
        defaults["kv_n_heads"] = getattr(getattr(config, "attn_config", None), "kv_n_heads", None)
        found["defaults"] = {k: x for k, x in defaults.items() if isinstance(x, int | float | str | tuple)}
        if _letters(config):
            found |= {"layers": _pattern(config), "unread": _unread(type(config))}
    return {key: x for key, x in found.items() if x} if "defaults" in found else {}


def parts(config: Any) -> dict[str, Any]:
    inner = {name: x for name, x in vars(config).items() if isinstance(x, transformers.PreTrainedConfig)}
    return {name: x for name, x in inner.items() if name != "attn_config"}


def _has_heads(config: Any) -> bool:
    return any(name.endswith(("heads", "n_head")) for name in vars(config)) or any(
        map(_has_heads, parts(config).values())
    )


def _changes(part: Any) -> dict[str, Any]:
    """A model may choose other defaults for a part than its class has."""
    values = {name: x for name, x in part.to_dict().items() if name in SETTINGS}
    return {"model_type": part.model_type} | {
        k: x for k, x in values.items() if x != getattr(type(part), k, None)
    }


@functools.cache
def _serving(task: str) -> set[str]:
    return set(getattr(transformers.models.auto.modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES"))


def _role(config: Any, is_causal: bool) -> str | None:
    name, values = config.model_type, config.to_dict()
    if values.get("is_encoder_decoder"):
        return "encoder-decoder"
    if any(name in _serving(task) for task in ("MASKED_LM", "CTC", "IMAGE_CLASSIFICATION")):
        return "encoder"
    if name in _serving("CAUSAL_LM"):
        return "decoder"
    if values.get("patch_size") and not values.get("vocab_size"):
        return "encoder"
    return "decoder" if is_causal else _ROLES.get(name)


def _letters(config: Any) -> str:
    listed: Any = next(filter(None, map(config.to_dict().get, _LISTS)), [])
    return "".join(stack.LETTERS.get(kind, "?") for kind in listed)


def _pattern(config: Any) -> list[str]:
    """The shortest first layers, repeating run and last layer that give as many of each kind at any depth."""
    lists = [_letters(config)]
    for depth in range(24, 48):
        try:
            lists.append(_letters(type(config)(num_hidden_layers=depth)))
        except Exception:  # Not every depth suits every class.
            continue
    longest = max(lists, key=len)
    if len(set(lists)) == 1:  # The class has a list for one depth only.
        return ["", longest[:2] if longest == longest[:2] * (len(longest) // 2) else "?", ""]
    for start, length, end in sorted(itertools.product(range(6), range(1, 13), range(2)), key=sum):
        first, run, last = longest[:start], longest[start : start + length], longest[len(longest) - end :]
        if all(sorted((first + run * len(x))[: len(x) - end] + last) == sorted(x) for x in lists):
            return [first, run, last]
    return ["", "?", ""]


def _unread(cls: Any) -> dict[str, Any]:
    """The settings by which the class lists its layers and the reader does not, with their defaults."""
    source = inspect.getsource(cls)
    reader = "".join(path.read_text() for path in Path(stack.__file__).parent.glob("*.py"))
    branches = (ast.unparse(x) for x in ast.walk(ast.parse(source)) if isinstance(x, ast.If))
    words = re.findall(
        r"\w+", " ".join(x for x in branches if re.search(r"self\.layer(_types|s_block_type) =", x))
    )
    settings = {*cls.__dataclass_fields__, *re.findall(r'kwargs\.(?:pop|get)\(\s*"(\w+)"', source)}
    found = {x for x in settings if f'"{x}"' not in reader and {x, f"legacy_{x}"} & {*words}}
    return {name: getattr(cls, name, None) for name in sorted(found)}
