"""Turns one model's settings into `Workload` arguments, for each kind of layer."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from splash_attn.support.text import one_line
from tuner.workload.model_config import stack
from tuner.workload.model_config.config import HEAD_DIM, KV_HEADS, LENGTH, Q_HEADS, WIDTH, WINDOW, Config

_CLASS_TOKENS = {
    **dict.fromkeys(("siglip_vision_model", "siglip2_vision_model", "ijepa"), 0),
    **dict.fromkeys(("vit", "vit_msn", "clip_vision_model", "beit", "data2vec-vision", "internvl_vision"), 1),
    **dict.fromkeys(("dinov2", "dinov2_with_registers", "dinov3_vit"), 1),
    "deit": 2,
}
"""What each vision encoder adds to its patches."""
_GEMMA_4 = ("gemma4_text", "gemma4_unified_text", "diffusion_gemma_text", "embedding_gemma2_text")
"""Their full layers have wider heads."""
_SHAPES_THE_MASK = re.compile(
    r"window|(^|_)local_(att|rad|block)|block_?sparse|sparse_att|lsh_|cross_attention_(layers|freq)"
)
_SHAPES_THE_HEADS = re.compile(
    r"(^|_)(k?v|key|query|attn|attention)_.*(head|group)|^head_size|gqa|^block_configs|_tower$"
)
_BY_LAYER = ("num_attention_heads", "num_key_value_heads")
_READ = {
    *(*Q_HEADS, *KV_HEADS, *HEAD_DIM, *WINDOW, *stack.PERIODS, *(f"{name}_per_layer" for name in _BY_LAYER)),
    *("v_head_dim", "use_sliding_window", "max_window_layers", "local_attention"),
}


class Layer(NamedTuple):
    arguments: dict[str, Any]
    """Of `Workload`."""
    repeats: int
    role: str | None = None
    """`"encoder"`, `"decoder"` or `"cross"` in a model that has both, or `"tower"`."""

    @property
    def is_tower(self) -> bool:
        """Whether it reads images or sound beside a language model, and so has a length of its own."""
        return self.role == "tower"


def layers_of(config: Config, role: str | None, mask_is_given: bool) -> list[Layer]:
    layers = each_layer(config, role, mask_is_given and role != "tower")
    if role != "tower":
        return layers
    if unsure := doubts(config, role, mask_is_given=False):
        raise config.error(unsure[0])
    if config.model_type not in _CLASS_TOKENS or "seq" not in layers[0].arguments:
        flags = (
            f"--{name.replace('_', '-')} {x}" for name, x in layers[0].arguments.items() if name != "seq"
        )
        raise config.error(
            f"its length is not given, so tune it apart, with {' '.join(flags)} and your --seq"
        )
    return layers


def each_layer(config: Config, role: str | None, mask_is_given: bool) -> list[Layer]:
    if not (config.count(*Q_HEADS) or config.count(*HEAD_DIM)):
        raise config.error(
            "num_attention_heads is missing; give --q-heads and --head-dim in place of the file"
        )
    is_causal, found = _is_causal(config, role) is not False, []
    for index, kind in enumerate(stack.kinds(config)):
        if kind not in stack.LETTERS.values() and not mask_is_given:
            raise config.error(f"layers {kind} are unknown to the tuner; give --mask, or known layer_types")
        if kind != stack.NONE:
            layer = config.with_changes(_own_settings(config, index, kind))
            shape = _shape(layer) | {"seq": _length(layer)}
            found.append(Layer(_without_none(shape | _mask(layer, kind, is_causal)), 1, role))
            if role == "decoder":
                found.append(Layer(_without_none(shape | {"mask": "full"}), 1, "cross"))
    if not found:
        raise config.error("no layer has softmax attention, so there is nothing to tune")
    return found


def doubts(config: Config, role: str | None, mask_is_given: bool) -> list[str]:
    """How the layers that were read may differ from those that the model runs."""

    def unread(pattern: re.Pattern[str]) -> str:
        read = {*_READ, *_window_names(config)}
        names = (name for name, x in config.values.items() if x and pattern.search(name) and name not in read)
        return one_line(", ".join(names))

    found = []
    if not config.family.get("checked"):
        heads = unread(_SHAPES_THE_HEADS)
        found.append(
            f"model_type {one_line(repr(config.model_type), 60)} is not known, so only the usual settings "
            f"are read{heads and f', and not {heads}'}; check the layers, or record the program for --calls"
        )
    if mask_is_given:
        return found
    if _is_causal(config, role) is None:
        found.append("nothing says whether the model is causal; it is taken to be, unless you give --mask")
    if names := unread(_SHAPES_THE_MASK) or "attention_type" * (
        config.get("attention_type") == "block_sparse"
    ):
        found.append(f"{names} may shape the mask, and is not read; give --mask")
    if stack.INDEXED in stack.kinds(config):
        found.append("an indexer picks the keys; those layers are tuned as dense")
    return found


def _own_settings(config: Config, index: int, kind: str) -> dict[str, Any]:
    """Where one layer differs from the model."""
    if (by_layer := config.get("per_layer_config")) and isinstance(by_layer, dict):
        own: Any = next((x for key, x in by_layer.items() if key.lstrip("0") == str(index).lstrip("0")), {})
        return own if isinstance(own, dict) else {}
    changes = {}
    if kind == stack.SLIDING:
        changes = {name[4:]: x for name, x in config.values.items() if name.startswith("swa_")}
        if isinstance(other := config.get("attention_other_setting"), dict):
            changes |= other
        if heads := config.get("num_sliding_attention_heads"):
            changes["num_attention_heads"] = heads
        if config.model_type == "mimo_v2_flash":
            changes.setdefault("num_key_value_heads", 2 * (config.count(*KV_HEADS) or 1))
    elif config.model_type in _GEMMA_4 or config.get("global_head_dim"):
        changes["head_dim"] = config.get("global_head_dim", 512)
        if config.flag("attention_k_eq_v") is not False:
            changes["num_key_value_heads"] = config.get("num_global_key_value_heads")
    for name in _BY_LAYER:
        if index < len(counts := config.items(f"{name}_per_layer") or []):
            changes[name] = counts[index]
    return changes


def _shape(config: Config) -> dict[str, Any]:
    q_heads, kv_heads, head_dim = config.count(*Q_HEADS), config.count(*KV_HEADS), config.span(*HEAD_DIM)
    if config.flag("multi_query_attention") is False:
        kv_heads = None
    elif config.flag("multi_query_attention"):
        kv_heads = kv_heads or 1
    is_multi_query = config.flag("multi_query") and not config.flag("new_decoder_architecture")
    if is_multi_query or config.get("attn_type") == "multiquery_attention":
        kv_heads = 1
    inner_width = ("embed_dim",) if config.get("patch_size") else ("attention_hidden_size",)
    rope = config.span("qk_rope_head_dim")
    if nope := config.span("qk_nope_head_dim"):
        # Latent attention (MLA) expands its keys and values for every query head.
        head_dim, kv_heads = nope + (rope or 0), None
    elif rope and (head_dim or 0) <= rope:
        raise config.error(
            "qk_rope_head_dim has neither qk_nope_head_dim nor a larger head_dim beside it; add one"
        )
    elif not head_dim and q_heads and (width := config.count(*inner_width, *WIDTH)):
        # Zamba attends over its hidden state joined to the embedding.
        is_doubled = config.model_type.startswith("zamba") and not config.get("attention_hidden_size")
        head_dim = width * (1 + is_doubled) // q_heads
    cap = config.get("attn_logit_softcapping")
    if isinstance(cap, bool) or not isinstance(cap, int | float | None):
        raise config.error(f"attn_logit_softcapping must be a number, not {cap!r}")
    heads = {"q_heads": q_heads, "kv_heads": kv_heads}
    return heads | {"head_dim": head_dim, "head_dim_v": config.span("v_head_dim"), "soft_cap": cap or None}


def _mask(config: Config, kind: str, is_causal: bool) -> dict[str, Any]:
    window = None
    is_used = config.flag("use_sliding_window") is not False and not config.family.get("ignores_windows")
    if kind == stack.SLIDING and is_used:
        window = config.span(*_window_names(config))
        if across := config.span("local_attention"):  # Counts the keys on both sides.
            window = across // 2 if is_causal else across
        elif window and not is_causal and not config.flag("use_bidirectional_attention"):
            window *= 2  # An encoder's sliding_window counts those on one.
    if not is_causal:
        return {"mask": "centred", "window": window} if window else {"mask": "full"}
    return {"window": window, "chunk": config.span("attention_chunk_size") if kind == stack.CHUNKED else None}


def _window_names(config: Config) -> tuple[str, ...]:
    """In other models than GPT-Neo, `window_size` is the side of a window of image patches."""
    return (*WINDOW, "window_size") if config.model_type == "gpt_neo" else WINDOW


def _is_causal(config: Config, role: str | None) -> bool | None:
    """None if nothing says."""
    if role in ("encoder", "decoder"):
        return role == "decoder"
    if config.get("use_bidirectional_attention") in (True, "all"):
        return False
    for name in ("is_causal", "causal"):
        if (stated := config.flag(name)) is not None:
            return stated
    if usual := config.family.get("role"):
        return usual == "decoder" or bool(config.flag("is_decoder"))
    heads = " ".join(map(str, config.items("architectures") or []))
    if re.search("CausalLM|LMHead", heads) or config.flag("is_decoder"):
        return True
    return False if re.search("MaskedLM|ImageClassification|CTC", heads) or config.get("patch_size") else None


def _length(config: Config) -> int | None:
    if config.model_type not in _CLASS_TOKENS:
        return None if config.get("patch_size") and not config.get("vocab_size") else config.span(*LENGTH)
    patches = config.count("num_patches")
    if not patches and not any(isinstance(config.get(name), list) for name in ("image_size", "patch_size")):
        image, patch = config.span("image_size"), config.span("patch_size")
        patches = (image // patch) ** 2 if image and patch else None
    registers = config.count("num_register_tokens", least=0) or 0
    return patches and patches + registers + _CLASS_TOKENS[config.model_type]


def _without_none(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
