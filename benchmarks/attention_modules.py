"""What attention a `transformers` model really has, from its modules, built with no weights."""

from __future__ import annotations

import collections
import functools
import inspect
import re
from typing import Any, NamedTuple

import torch
import transformers

_NOT_SOFTMAX_LAYERS = re.compile("(?<!Kimi)Linear|Delta|Lightning|Pool|Multihead|Index|Deformable|Rwkv")


class Shape(NamedTuple):
    model_type: str
    q_heads: int | None
    kv_heads: int | None
    head_dim: int | None
    head_dim_v: int | None
    is_local: bool
    is_causal: bool
    """Of use only if true, since some models make their attention causal by a mask."""


def shapes(config: Any) -> collections.Counter[Shape]:
    has_base = type(config) in transformers.MODEL_MAPPING
    with torch.device("meta"):
        model = (transformers.AutoModel if has_base else transformers.AutoModelForCausalLM).from_config(
            config
        )
    found: collections.Counter[Shape] = collections.Counter()

    def visit(module: Any, owner: Any) -> None:
        if isinstance(module, transformers.PreTrainedModel) or not _is_attention(module):
            own = getattr(module, "config", None)
            for child in module.children():
                visit(child, own if getattr(own, "model_type", None) else owner)
        else:
            found[_shape(module, owner)] += 1

    visit(model, config)
    return found


def _is_attention(module: Any) -> bool:
    name, inner = type(module).__name__, list(module.children())
    is_named = re.search("(Attention|Attn|MLA)(Block|Module)?$", name) and not _NOT_SOFTMAX_LAYERS.search(
        name
    )
    return bool(is_named and inner) and not any(map(_is_attention, inner))


def _shape(module: Any, owner: Any) -> Shape:
    def attribute(*names: str) -> Any:
        return next((x for name in names if isinstance(x := getattr(module, name, None), int)), None)

    def width(*names: str) -> Any:
        return next(
            (x for name in names if (x := getattr(getattr(module, name, 0), "out_features", 0))), None
        )

    config = getattr(module, "config", owner)
    dim = attribute("qk_head_dim", "head_dim", "attention_head_size", "head_size", "key_value_proj_dim")
    heads = attribute("num_heads", "num_attention_heads", "n_heads", "n_head")
    kv_heads, dim_v = attribute("num_key_value_heads", "num_kv_heads", "kv_heads"), attribute("v_head_dim")
    if hasattr(module, "kv_b_proj"):  # Latent attention.
        kv_heads = heads
    elif dim and (keys := width("k_proj", "key", "k")):
        kv_heads, group = keys // dim, attribute("num_key_value_groups")
        heads = kv_heads * group if group else (width("q_proj", "query", "q") or 0) // dim or heads
        dim_v = (width("v_proj", "value", "v") or keys) // kv_heads
    heads = heads or (width("q_proj") or 0) // (dim or 1) or getattr(owner, "num_attention_heads", None)
    kv_heads = kv_heads or (heads and heads // (attribute("num_key_value_groups") or 1))
    dim = dim or (heads and (attribute("dim", "embed_dim", "hidden_size") or 0) // heads)
    if "Cross" in type(module).__name__:
        is_local = False
    elif (kinds := getattr(config, "layer_types", None)) and attribute("layer_idx") is not None:
        is_local = bool(re.search("sliding|chunked|window", kinds[module.layer_idx]))
    elif hasattr(module, "sliding_window"):
        is_local = bool(module.sliding_window)
    else:
        is_local = getattr(module, "attention_type", None) == "local" or (
            _makes_windows(inspect.getmodule(module)) and bool(getattr(config, "sliding_window", None))
        )
    return Shape(
        owner.model_type, heads, kv_heads, dim, dim_v or dim, is_local, attribute("is_causal") is True
    )


@functools.cache
def _makes_windows(source: Any) -> bool:
    return any("sliding_window" in name for name in vars(source))
