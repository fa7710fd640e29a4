"""Which kind of attention each layer of a stack has. Models say so in a dozen ways."""

from __future__ import annotations

import itertools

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
)
"""Each names the distance between full layers."""
GEMMA_4 = ("gemma4_text", "gemma4_unified_text", "diffusion_gemma_text", "embedding_gemma2_text")
"""Their last layer is always full, and their full layers have wider heads."""
MOST_LAYERS = 1 << 12


def kinds(config: Config) -> list[str]:
    """A letter for each layer, or the file's own name for a kind that is unknown."""
    for name in ("layer_types", "layers_block_type", "attention_layers"):
        if listed := config.items(name):
            return [LETTERS.get(str(kind), str(kind)) for kind in listed]
    if isinstance(letters := config.get("hybrid_override_pattern"), str):
        return [LETTERS.get(letter, letter) for letter in letters]
    depth = config.count(*DEPTH)
    if depth and depth > MOST_LAYERS:
        raise config.error(f"{depth} layers are past the tuner's limit of {MOST_LAYERS}")
    if (listed := _by_index(config, depth or 1)) is not None:
        return listed
    period = _period(config)
    found = list(itertools.islice(itertools.cycle(period), depth or len(period)))
    return [*found[:-1], FULL] if config.model_type in GEMMA_4 else found


def _by_index(config: Config, depth: int) -> list[str] | None:
    layers = range(depth)
    has_window = bool(config.span(*WINDOW)) and config.flag("use_sliding_window") is not False
    for name in ("attn_layer_indices", "full_attn_idxs"):
        if (indices := config.items(name)) is not None:
            return [FULL if i in indices else NONE for i in layers]
    if period := config.count("attn_layer_period"):
        offset = config.count("attn_layer_offset", least=0) or 0
        return [FULL if i % period == offset else NONE for i in layers]
    if listed := config.items("attn_type_list"):
        return [FULL if kind else NONE for kind in listed]
    if config.model_type == "smollm3":
        has_rope = config.items("no_rope_layers") or [(i + 1) % (config.count(*PERIODS) or 4) for i in layers]
        return [SLIDING if has_window and not rope else FULL for rope in has_rope]
    if listed := config.items("no_rope_layers") if config.span("attention_chunk_size") else None:
        return [CHUNKED if has_rope else FULL for has_rope in listed]
    if (boundary := config.count("max_window_layers", least=0)) is not None:
        if config.model_type == "qwen2_moe":
            return [SLIDING if has_window and i % 2 == 0 and i < boundary else FULL for i in layers]
        return [SLIDING if has_window and i >= boundary else FULL for i in layers]
    return None


def _period(config: Config) -> list[str]:
    """The run of kinds that repeats."""
    if blocks := config.items("block_types"):
        return [SLIDING if block == "attention" else NONE for block in blocks]
    usual = config.family.get("layers")
    if usual == "?":
        return [f"default of {config.model_type}"]
    if isinstance(letters := config.get("sliding_window_pattern"), str) and not letters.isdigit():
        return [{"L": SLIDING, "G": FULL}.get(letter, letter) for letter in letters]
    local = CHUNKED if config.span("attention_chunk_size") else SLIDING
    if distance := config.count(*PERIODS):
        other = next(
            (kind for kind in usual or "" if kind != FULL),
            NONE if config.get("full_attention_interval") else local,
        )
        others = [other] * (min(distance, MOST_LAYERS) - 1)
        return [FULL, *others] if usual and usual[0] == FULL != usual[-1] else [*others, FULL]
    return list(usual or local)
