"""Which kind of attention each layer of a stack has. Models say so in a dozen ways."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from splash_attn.support.text import one_line
from tuner.workload.model_config.config import DEPTH, WINDOW, Config

FULL, SLIDING, CHUNKED, INDEXED, NONE = "FSCIN"

_NAMES = {
    FULL: ("full_attention", "attention", "global", "hybrid", "full", "*"),
    SLIDING: ("sliding_attention", "local", "hybrid_sliding", "sliding"),
    CHUNKED: ("chunked_attention",),
    INDEXED: ("indexed_attention",),
    NONE: ("linear_attention", "mamba", "conv", "recurrent", "mlp", "moe", "M", "E", "-"),
}
LETTERS = {name: letter for letter, names in _NAMES.items() for name in names}
PERIODS = (
    *("sliding_window_pattern", "_sliding_window_pattern", "global_attn_every_n_layers"),
    *("global_attention_every_n_layers", "full_attention_interval", "no_rope_layer_interval"),
    "layer_group_size",
)
"""Each names the distance between full layers."""
MOST_LAYERS = 1 << 12


def kinds(config: Config) -> list[str]:
    """A letter for each layer, or words that describe layers of an unknown kind."""
    depth = config.count(*DEPTH)
    if depth and depth > MOST_LAYERS:
        raise config.error(f"{depth} layers are past the tuner's limit of {MOST_LAYERS}")
    listed = (
        config.items("layer_types") or config.items("layers_block_type") or config.items("attention_layers")
    )
    if listed := listed or list(str(config.get("hybrid_override_pattern") or "")):
        # A list may run on, into layers that only predict further tokens.
        stated = depth if config.given.keys() & DEPTH else None
        return [
            LETTERS.get(str(x), f"of the kind {one_line(repr(x), 40)}")
            for x in listed[: stated or MOST_LAYERS]
        ]
    if (found := _by_index(config, depth or 1)) is not None:
        return found
    for name, usual in config.family.get("unread", {}).items():
        if config.given.get(name) and config.given[name] != usual:
            return [f"that {name} sets"]
    first, period, last = _pattern(config)
    cycled = itertools.chain(first, itertools.cycle(period))
    return [*itertools.islice(cycled, max((depth or len(period)) - len(last), 0)), *last]


def _by_index(config: Config, depth: int) -> list[str] | None:
    layers = range(depth)
    has_window = bool(config.span(*WINDOW)) and config.flag("use_sliding_window") is not False
    for name in ("attn_layer_indices", "full_attn_idxs"):
        if (indices := config.items(name)) is not None:
            return [FULL if i in indices else NONE for i in layers]
    if (indices := config.items("local_layer_ids")) is not None:
        return [SLIDING if i in indices else FULL for i in layers]
    if config.model_type == "kimi_linear" and isinstance(linear := config.get("linear_attn_config"), dict):
        numbers = config.with_changes(linear).items("full_attn_layers") or []
        return [FULL if i + 1 in numbers else NONE for i in layers]
    if config.model_type != "zamba" and (period := config.count("attn_layer_period")):
        offset = config.count("attn_layer_offset", least=0) or 0
        return [FULL if i % period == offset else NONE for i in layers]
    if listed := config.items("attn_type_list"):
        return [FULL if kind else NONE for kind in listed]
    if config.model_type == "smollm3":
        has_rope = config.items("no_rope_layers") or [(i + 1) % (config.count(*PERIODS) or 4) for i in layers]
        return [SLIDING if has_window and not rope else FULL for rope in has_rope]
    if listed := config.items("no_rope_layers") if config.span("attention_chunk_size") else None:
        return [CHUNKED if has_rope else FULL for has_rope in listed]
    # A class that makes no list of layers has no use for this setting.
    boundary = config.count("max_window_layers", least=0)
    if boundary is not None and ("layers" in config.family or not config.family):
        if config.model_type == "qwen2_moe":
            return [SLIDING if has_window and i % 2 == 0 and i < boundary else FULL for i in layers]
        return [SLIDING if has_window and i >= boundary else FULL for i in layers]
    return None


def _pattern(config: Config) -> tuple[Sequence[str], Sequence[str], Sequence[str]]:
    """The first layers, the run that then repeats, and the last layers."""
    local = CHUNKED if config.span("attention_chunk_size") else SLIDING
    first, usual, last = config.family.get("layers", ("", local, ""))
    if blocks := config.items("block_types"):
        return "", [SLIDING if block == "attention" else NONE for block in blocks], ""
    if "?" in first + usual + last:
        return "", [f"that {config.model_type} has by default"], ""
    if isinstance(letters := config.get("sliding_window_pattern"), str) and letters.isalpha():
        return "", [{"L": SLIDING, "G": FULL}.get(x, f"of the kind {x!r}") for x in letters], ""
    if not (distance := config.count(*PERIODS)):
        return first, usual, last
    is_hybrid = config.count("full_attention_interval", "layer_group_size")
    others = (NONE if is_hybrid else usual.strip(FULL)[:1] or local) * (min(distance, MOST_LAYERS) - 1)
    full = INDEXED if INDEXED in usual else FULL
    return first, full + others if usual[0] == FULL != usual[-1] else others + full, last
