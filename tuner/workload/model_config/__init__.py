"""Reads the kinds of attention layer that a model has from its Hugging Face `config.json`."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterator
from typing import Any

from splash_attn.support import json_files
from splash_attn.support.text import one_line
from tuner.support.errors import TunerError
from tuner.workload.model_config.config import LANGUAGE_MODELS, Config
from tuner.workload.model_config.layers import Layer, doubts, layers_of

_TOWER_OVERRIDES = ("batch", "batch_shards", "dtype")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(?<!\.json)")


def read(path: str | os.PathLike[str], mask_is_given: bool = False) -> list[Layer]:
    """Every attention layer but those of the towers that it warns of.

    Args:
      mask_is_given: Then a mask that the file leaves in doubt is no error.
    """
    layers: list[Layer] = []
    whole = Config(_load(path), path)
    found = list(stacks(whole))
    # What holds the stacks may have attention of its own, or use theirs in its own way.
    remarks = [] if found[0][0].name == "" else [str(whole.error(x)) for x in doubts(whole, None, True)]
    for config, role in found:
        try:
            layers += layers_of(config, role, mask_is_given)
        except TunerError as error:
            if role != "tower":
                raise
            problem = str(error).rsplit("; ", 1)[0].removesuffix(".")  # Flags do not reach a tower.
            remarks.append(f"{config.name} is not tuned: {problem}.")
        else:
            remarks += (str(config.error(doubt)) for doubt in doubts(config, role, mask_is_given))
    for remark in dict.fromkeys(remarks):
        warnings.warn(remark, stacklevel=3)
    source = next((layer.arguments.get("seq") for layer in layers if layer.role == "encoder"), None)
    for layer in layers:
        if layer.role == "cross" and source not in (None, layer.arguments.get("seq")):
            layer.arguments["kv_seq"] = source
    return layers


def stacks(config: Config, role: str | None = None) -> Iterator[tuple[Config, str | None]]:
    """Each stack of layers, and whether it is a `"decoder"`, its `"encoder"`, or a `"tower"` beside them."""
    parts = config.parts()
    if role == "tower":
        yield config, role
    elif inner := next((name for name in LANGUAGE_MODELS if name in parts), None):
        yield from stacks(parts.pop(inner), role)
    elif not role and (config.flag("is_encoder_decoder") or config.family.get("role") == "encoder-decoder"):
        for side in ("decoder", "encoder"):
            part = parts.pop(side, None) or parts.pop(f"{side}_config", None)
            yield from stacks(part, side) if part else [(config.side(side), side)]
    else:
        yield config, role
    for part in parts.values():
        yield from stacks(part, "tower")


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
        if layer.role == "encoder" and source:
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


def _load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A file, the `config.json` of a folder, or else that of a model on the hub. Nothing else is fetched."""
    file = json_files.expanded(path)
    if not os.path.lexists(file) and isinstance(path, str) and _HUB_NAME.fullmatch(path):
        import huggingface_hub

        try:
            file = json_files.expanded(huggingface_hub.hf_hub_download(path, "config.json"))
        except Exception as error:  # The client passes on those of its HTTP library.
            raise TunerError(
                f"model_config {path} is no file, and the hub does not give it ({one_line(error)}); "
                "check the name, or run `hf auth login`."
            ) from None
    try:
        content = (file / "config.json" if file.is_dir() else file).read_bytes()
        config = json_files.loads(content, path, "give a config.json")
    except OSError as error:
        raise TunerError(
            f"model_config {path} cannot be read ({error.strerror}); give a config.json."
        ) from None
    except ValueError as error:
        raise TunerError(f"model_config {error}") from None
    if not isinstance(config, dict):
        raise TunerError(f"model_config {path} is not a JSON object; give a config.json.")
    return config
