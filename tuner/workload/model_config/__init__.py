"""Reads the kinds of attention layer that a model has from its Hugging Face `config.json`."""

from __future__ import annotations

import json
import os
import warnings
from pathlib import Path
from typing import Any

from tuner.support.errors import TunerError
from tuner.workload.model_config.config import Config
from tuner.workload.model_config.layers import Layer, layers_of

_LANGUAGE_MODELS = ("text_config", "llm_config", "language_config", "language_model_config", "thinker_config")
_TOWER_OVERRIDES = ("batch", "batch_shards", "dtype")
_TOWERS = ("vision_config", "audio_config")


def read(path: str | os.PathLike[str], mask_is_given: bool = False) -> list[Layer]:
    """Each kind once: the language model's first, and among those the commonest first.

    Args:
      mask_is_given: Then a mask that the file leaves in doubt is no error.
    """
    main = _load(path)
    towers: dict[str, Config] = {}
    while inner := next((name for name in _LANGUAGE_MODELS if isinstance(main.get(name), dict)), None):
        towers |= {
            name: Config.nested(main, name, path) for name in _TOWERS if isinstance(main.get(name), dict)
        }
        main = Config.nested(main, inner, path).given
    layers = layers_of(Config(main, path), mask_is_given)
    for name, tower in towers.items():
        try:
            found = layers_of(tower, mask_is_given=False, is_tower=True)
        except TunerError as error:
            warnings.warn(f"the layers of {name} are not tuned: {error}", stacklevel=3)
        else:
            layers += found
    return layers


def overridden(layers: list[Layer], overrides: dict[str, Any]) -> list[Layer]:
    """As `Workload.from_model_config` describes. Kinds that become alike are merged."""
    if (mask := overrides.get("mask")) is not None:
        own = [
            layer
            for layer in layers
            if isinstance(mask, str) and _mask_name(layer) == mask and not layer.is_tower
        ]
        layers = own or [_without_mask(layer) for layer in layers]
    resized = {name for name in ("window", "chunk") if any(name in layer.arguments for layer in layers)}
    stated_source = next((x.arguments.get("kv_seq") for x in layers if x.role == "cross"), None)
    source = overrides.get("kv_seq") or stated_source
    merged: list[Layer] = []
    for layer in layers:
        applying = _TOWER_OVERRIDES if layer.is_tower else overrides
        skipped = resized - layer.arguments.keys()
        if layer.role in ("encoder", "decoder"):  # Each attends to itself.
            skipped.add("kv_seq")
        arguments = layer.arguments | {
            k: x for k, x in overrides.items() if k in applying and k not in skipped
        }
        if layer.role == "encoder" and source and not layer.is_tower:
            arguments["seq"] = source
        alike = next((row for row, other in enumerate(merged) if other.arguments == arguments), None)
        if alike is None:
            merged.append(layer._replace(arguments=arguments))
        else:
            merged[alike] = merged[alike]._replace(repeats=merged[alike].repeats + layer.repeats)
    return sorted(merged, key=lambda layer: (layer.is_tower, -layer.repeats))


def _mask_name(layer: Layer) -> str:
    local = "chunked" if "chunk" in layer.arguments else "window" if "window" in layer.arguments else "causal"
    return layer.arguments.get("mask", local)


def _without_mask(layer: Layer) -> Layer:
    kept = {
        name: x
        for name, x in layer.arguments.items()
        if layer.is_tower or name not in ("mask", "window", "chunk")
    }
    return layer._replace(arguments=kept)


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
