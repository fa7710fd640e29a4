"""Turns one model's settings into `Workload` arguments, for each kind of layer."""

from __future__ import annotations

import collections
import re
import warnings
from typing import Any, NamedTuple

from tuner.workload.model_config import stack
from tuner.workload.model_config.config import (
    DEPTH,
    HEAD_DIM,
    KV_HEADS,
    LENGTH,
    Q_HEADS,
    WIDTH,
    WINDOW,
    Config,
)

_CLASS_TOKENS = {
    **dict.fromkeys(("siglip_vision_model", "siglip2_vision_model", "ijepa"), 0),
    **dict.fromkeys(("vit", "vit_msn", "clip_vision_model", "beit", "data2vec-vision", "internvl_vision"), 1),
    **dict.fromkeys(("dinov2", "dinov2_with_registers", "dinov3_vit"), 1),
    "deit": 2,
}
"""What each vision encoder adds to its patches."""
_SHAPES_THE_MASK = re.compile(r"window|(^|_)local_(att|rad|block)|block_?sparse|sparse_att|lsh_")
_UNDERSTOOD = {*stack.PERIODS, "use_sliding_window", "max_window_layers", "local_attention"}
_BY_LAYER = ("num_attention_heads", "num_key_value_heads")
_SHAPES_THE_HEADS = re.compile(
    r"(^|_)(k?v|key|query|attn|attention)_.*(head|group)|^head_size|gqa|^block_configs"
)


class Layer(NamedTuple):
    arguments: dict[str, Any]
    """Of `Workload`."""
    repeats: int
    is_tower: bool = False
    """Whether it reads images or sound beside a language model, and so has a length of its own."""
    role: str | None = None
    """In an encoder-decoder model: `"encoder"`, `"decoder"` or `"cross"`."""


def layers_of(config: Config, mask_is_given: bool, is_tower: bool = False) -> list[Layer]:
    """The commonest first."""
    if not (config.count(*Q_HEADS) or config.count(*HEAD_DIM)):
        raise config.error(
            "num_attention_heads is missing; leave --model-config out, and give --q-heads and --head-dim"
        )
    if config.flag("is_encoder_decoder") or config.family.get("role") == "encoder-decoder":
        found = _encoder_and_decoder(config)
    else:
        found = _one_stack(config, mask_is_given, is_tower)
    if not mask_is_given:
        _mention_unread(config, is_tower)
    _mention_unread_heads(config)
    if is_tower and not all("seq" in arguments for arguments in found):
        raise config.error("their length is not known")
    counts = collections.Counter(tuple(arguments.items()) for arguments in found)
    if not counts:
        raise config.error("no layer has softmax attention, so there is nothing to tune")
    kinds = ((dict(arguments), count) for arguments, count in counts.most_common())
    return [Layer(own, count, is_tower, role=own.pop("role", None)) for own, count in kinds]


def _one_stack(config: Config, mask_is_given: bool, is_tower: bool) -> list[dict[str, Any]]:
    is_causal, found = _is_causal(config, mask_is_given, is_tower), []
    for index, kind in enumerate(kinds := stack.kinds(config)):
        if kind == stack.NONE:
            continue
        if kind not in stack.LETTERS.values() and not mask_is_given:
            raise config.error(
                f"layers of the kind {kind!r} are unknown to the tuner; give --mask, or known layer_types"
            )
        layer = config.with_changes(_own_settings(config, index, kind))
        found.append(_without_none(_shape(layer) | _mask(layer, kind, is_causal) | {"seq": _length(layer)}))
    if stack.INDEXED in kinds and not mask_is_given:
        warnings.warn(
            f"in {config.path}, an indexer picks the keys; those layers are tuned as dense.", stacklevel=5
        )
    return found


def _encoder_and_decoder(config: Config) -> list[dict[str, Any]]:
    """The decoder's own attention, the encoder's, and the decoder's over the encoder's output."""

    def shape(side: str) -> dict[str, Any]:
        heads = config.count(f"{side}_attention_heads", f"{side}_num_attention_heads", *Q_HEADS)
        return _shape(config.with_changes({"num_attention_heads": heads}))

    source, target = config.count("max_source_positions", *LENGTH), config.count(*LENGTH)
    decoders, encoders = (
        min(config.count(f"{side}_layers", f"num_{side}_layers", *DEPTH) or 1, stack.MOST_LAYERS)
        for side in ("decoder", "encoder")
    )
    decoder = shape("decoder") | {"role": "decoder", "seq": target}
    cross = decoder | {"role": "cross", "mask": "full", "kv_seq": source if source != target else None}
    encoder = shape("encoder") | {"role": "encoder", "mask": "full", "seq": source}
    return list(map(_without_none, [decoder, cross] * decoders + [encoder] * encoders))


def _own_settings(config: Config, index: int, kind: str) -> dict[str, Any]:
    """Where one layer differs from the model."""
    if isinstance(by_layer := config.get("per_layer_config"), dict):
        own: Any = next((x for key, x in by_layer.items() if key.lstrip("0") == str(index).lstrip("0")), {})
        return own if isinstance(own, dict) else {}
    changes = {}
    if kind == stack.SLIDING:
        changes = {
            name.removeprefix("swa_"): x for name, x in config.values.items() if name.startswith("swa_")
        }
        if config.model_type == "mimo_v2_flash":
            changes.setdefault("num_key_value_heads", 2 * (config.count(*KV_HEADS) or 1))
    elif config.model_type in stack.GEMMA_4 or config.get("global_head_dim"):
        changes["head_dim"] = config.get("global_head_dim", 512)
        if config.flag("attention_k_eq_v") is not False:
            changes["num_key_value_heads"] = config.get("num_global_key_value_heads")
    for name in _BY_LAYER:
        if index < len(counts := config.items(f"{name}_per_layer") or []):
            changes[name] = counts[index]
    return _without_none(changes)


def _shape(config: Config) -> dict[str, Any]:
    q_heads, kv_heads, head_dim = config.count(*Q_HEADS), config.count(*KV_HEADS), config.span(*HEAD_DIM)
    if config.flag("multi_query_attention") is False:
        kv_heads = None
    elif config.flag("multi_query_attention"):
        kv_heads = kv_heads or 1
    is_multi_query = config.flag("multi_query") and not config.flag("new_decoder_architecture")
    if is_multi_query or config.get("attn_type") == "multiquery_attention":
        kv_heads = 1
    rope = config.span("qk_rope_head_dim")
    if nope := config.span("qk_nope_head_dim"):
        # Latent attention (MLA) expands its keys and values for every query head.
        head_dim, kv_heads = nope + (rope or 0), None
    elif rope and (head_dim or 0) <= rope:
        raise config.error(
            "qk_rope_head_dim has neither qk_nope_head_dim nor a larger head_dim beside it; add one"
        )
    elif not head_dim and q_heads and (width := config.count("attention_hidden_size", *WIDTH)):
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
    if kind == stack.SLIDING and config.flag("use_sliding_window") is not False:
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


def _is_causal(config: Config, mask_is_given: bool, is_tower: bool) -> bool:
    if config.get("use_bidirectional_attention") in (True, "all"):
        return False
    for name in ("is_causal", "causal"):
        if (stated := config.flag(name)) is not None:
            return stated
    if role := config.family.get("role"):
        return role == "decoder" or bool(config.flag("is_decoder"))
    heads = " ".join(map(str, config.items("architectures") or []))
    if re.search("CausalLM|LMHead", heads) or config.flag("is_decoder"):
        return True
    if re.search("MaskedLM|ImageClassification|CTC", heads) or config.get("patch_size"):
        return False
    doubt = f"nothing says whether model_type {config.model_type!r} is causal"
    if is_tower:
        raise config.error(doubt)
    if not mask_is_given:
        warnings.warn(f"in {config.path}, {doubt}; it is taken to be. Give --mask to be sure.", stacklevel=6)
    return True


def _length(config: Config) -> int | None:
    if config.model_type not in _CLASS_TOKENS:
        return None if config.get("patch_size") and not config.get("vocab_size") else config.span(*LENGTH)
    patches = config.count("num_patches")
    if not patches and not any(isinstance(config.get(name), list) for name in ("image_size", "patch_size")):
        image, patch = config.span("image_size"), config.span("patch_size")
        patches = (image // patch) ** 2 if image and patch else None
    registers = config.count("num_register_tokens", least=0) or 0
    return patches and patches + registers + _CLASS_TOKENS[config.model_type]


def _mention_unread(config: Config, is_tower: bool) -> None:
    understood = {*_UNDERSTOOD, *_window_names(config)}
    unread = [
        name
        for name, x in config.values.items()
        if x and _SHAPES_THE_MASK.search(name) and name not in understood
    ]
    if config.get("attention_type") == "block_sparse":
        unread.append("attention_type")
    if unread and is_tower:
        raise config.error(f"{', '.join(unread)} is not understood")
    if unread:
        warnings.warn(
            f"in {config.path}, {', '.join(unread)} may shape the mask, and is not read. Give --mask.",
            stacklevel=5,
        )


def _mention_unread_heads(config: Config) -> None:
    """A model with code of its own may name its heads in any way. Those of `transformers` are known."""
    read = {*Q_HEADS, *KV_HEADS, *HEAD_DIM, "v_head_dim", *(f"{name}_per_layer" for name in _BY_LAYER)}
    unread = [
        name for name, x in config.given.items() if x and _SHAPES_THE_HEADS.search(name) and name not in read
    ]
    if unread and not config.family:
        warnings.warn(
            f"in {config.path}, {', '.join(unread)} may set the heads, and is not read. "
            "Check --q-heads, --kv-heads and --head-dim in the result.",
            stacklevel=5,
        )


def _without_none(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
