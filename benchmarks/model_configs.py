"""Holds `--model-config` against the config classes of `transformers`. Needs neither PyTorch nor a network.

    pip install transformers
    python -m benchmarks.model_configs             # compares
    python -m benchmarks.model_configs --update    # first makes the table of each class's defaults again

Each class is read from three files: as it saves itself, with nothing but `model_type`, and with other sizes.
"""

from __future__ import annotations

import argparse
import collections
import json
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

import transformers

from tuner.support import files
from tuner.support.errors import TunerError
from tuner.workload import model_config
from tuner.workload.model_config import config as names
from tuner.workload.model_config import stack

RESULTS = Path(__file__).parent / "results" / "model_configs.json"
MODELS = Path(transformers.__file__).parent / "models"
SETTINGS = (
    *(
        *names.Q_HEADS,
        *names.KV_HEADS,
        *names.WIDTH,
        *names.HEAD_DIM,
        *names.LENGTH,
        *names.DEPTH,
        *names.WINDOW,
    ),
    *("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "attn_logit_softcapping", "attention_chunk_size"),
    *("use_sliding_window", "max_window_layers", "local_attention", "window_size", "attention_window"),
    *("multi_query", "attention_k_eq_v", "block_types", "attn_layer_period", "attn_layer_offset", "causal"),
    *("image_size", "patch_size", "num_patches", "num_register_tokens", "attention_type", "local_radius"),
    *("encoder_attention_heads", "encoder_layers", "max_source_positions", "swa_head_dim"),
    *("swa_num_attention_heads", "swa_num_key_value_heads"),
)
OTHER_ROLES = {"clip_text_model": "decoder", "siglip_text_model": "encoder", "siglip2_text_model": "encoder"}
OTHER_SIZES = {
    "hidden_size": 1536,
    "num_attention_heads": 24,
    "num_hidden_layers": 14,
    "num_key_value_heads": 2,
}


def tasks() -> dict[str, set[str]]:
    """The model types that serve each task. Read as text, since importing the module needs PyTorch."""
    text = (MODELS / "auto" / "modeling_auto.py").read_text()
    mappings = re.findall(r"^MODEL_FOR_(\w+)_MAPPING_NAMES = OrderedDict\((.*?)^\)", text, re.S | re.M)
    return {task: set(re.findall(r'\(\s*"([\w-]+)",\s*\(?\s*"\w+"', body)) for task, body in mappings}


def instance(model_type: str, **values: Any) -> Any:
    try:
        return transformers.CONFIG_MAPPING[model_type](**values)
    except Exception:  # Some need parts to be given, or other packages.
        return None


def setting(config: Any, *aliases: str) -> Any:
    values = config.to_dict() if hasattr(config, "to_dict") else {}
    return next((values[name] for name in aliases if values.get(name) is not None), None)


def letters(config: Any) -> str:
    listed = setting(config, "layer_types", "layers_block_type", "attention_layers") or []
    return "".join(stack.LETTERS.get(kind, "?") for kind in listed)


def role(model_type: str, config: Any, serves: dict[str, set[str]]) -> str | None:
    if getattr(config, "is_encoder_decoder", False):
        return "encoder-decoder"
    if any(model_type in serves[task] for task in ("MASKED_LM", "CTC", "IMAGE_CLASSIFICATION")):
        return "encoder"
    is_language_model = model_type.endswith("_text") and setting(config, "num_key_value_heads")
    if model_type in serves["CAUSAL_LM"] or (
        is_language_model and not re.search("embed|diffusion|t5", model_type)
    ):
        return "decoder"
    return (
        "encoder"
        if setting(config, "patch_size") and not setting(config, "vocab_size")
        else OTHER_ROLES.get(model_type)
    )


def family(model_type: str, config: Any, serves: dict[str, set[str]]) -> dict[str, Any]:
    parts: dict[str, Any] = {
        x: getattr(config, x, None) for x in ("text_config", "vision_config", "thinker_config")
    }
    if parts["text_config"] or parts["thinker_config"]:
        return {
            "parts": {
                name: part.model_type for name, part in parts.items() if getattr(part, "model_type", "")
            }
        }
    if not isinstance(setting(config, *names.Q_HEADS), int) or not (
        found := role(model_type, config, serves)
    ):
        return {}
    # The class's own attributes, since an instance also holds what it has derived from them.
    defaults = {name: getattr(type(config), name, None) for name in SETTINGS}
    if isinstance(inner := setting(config, "attn_config"), dict):
        defaults["kv_n_heads"] = inner.get("kv_n_heads")
    entry: dict[str, Any] = {
        "role": found,
        "defaults": {k: x for k, x in defaults.items() if isinstance(x, int | float | str | tuple)},
    }
    if kinds := letters(config):
        deeper = letters(instance(model_type, num_hidden_layers=61))[:-1] or kinds
        periods = (
            kinds[:n] for n in range(1, 9) if all((kinds[:n] * 99).startswith(x) for x in (kinds, deeper))
        )
        is_regular = "?" not in kinds and len(kinds) == next(filter(None, map(defaults.get, names.DEPTH)), 0)
        entry["layers"] = next(periods, "?") if is_regular else "?"
    return entry


def update(configs: dict[str, Any]) -> None:
    serves = tasks()
    entries = {name: family(name, config, serves) for name, config in sorted(configs.items())}
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items() if entry]
    files.write_text(str(names.FAMILIES_FILE), "{\n" + ",\n".join(lines) + "\n}\n")
    names.families.cache_clear()


def differences(config: Any, layers: list[model_config.Layer]) -> list[str]:
    """Where a reading disagrees with what the instance holds."""
    found = []
    if (
        not setting(config, "per_layer_config", "swa_head_dim", "is_encoder_decoder")
        and config.model_type != "mimo_v2_flash"
    ):
        heads = setting(config, *names.Q_HEADS)
        nope, width = setting(config, "qk_nope_head_dim"), setting(config, *names.WIDTH)
        latent = nope and nope + config.qk_rope_head_dim
        wanted = {
            "q_heads": heads,
            "kv_heads": heads
            if latent
            else 1
            if setting(config, "multi_query")
            else setting(config, *names.KV_HEADS) or heads,
            "head_dim": latent or setting(config, *names.HEAD_DIM) or (width and width // heads),
        }
        for read in ({"kv_heads": x.arguments.get("q_heads"), **x.arguments} for x in layers):
            found += [
                f"{name} {read.get(name)}, not {x}" for name, x in wanted.items() if read.get(name, x) != x
            ]
    if (kinds := letters(config)) and "?" not in kinds:
        local = sum(layer.repeats for layer in layers if {"window", "chunk"} & set(layer.arguments))
        counts = (local, sum(layer.repeats for layer in layers))
        expected = (
            kinds.count(stack.SLIDING) + kinds.count(stack.CHUNKED),
            len(kinds.replace(stack.NONE, "")),
        )
        found += [f"local and all layers {counts}, not {expected}"] * (counts != expected)
    return found


def outcome(values: dict[str, Any], config: Any, path: Path) -> tuple[str, str]:
    path.write_text(json.dumps(values))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        try:
            layers = model_config.read(path)
        except TunerError as error:
            return "refused", str(error).partition(", ")[2]
    if wrong := differences(config, layers):
        return "wrong", "; ".join(dict.fromkeys(wrong))
    return ("warned", str(said[0].message).partition(", ")[2]) if said else ("right", "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--update", action="store_true")
    transformers.logging.set_verbosity_error()
    configs = {
        name: config for name in list(transformers.CONFIG_MAPPING.keys()) if (config := instance(name))
    }
    if parser.parse_args().update:
        update(configs)
    tally: collections.Counter[str] = collections.Counter()
    wrong, classes = (
        {},
        [name for name, entry in names.families().items() if "role" in entry and name in configs],
    )
    with tempfile.TemporaryDirectory() as folder:
        for name in classes:
            sizes = {key: x for key, x in OTHER_SIZES.items() if key in configs[name].to_dict()}
            cases = {
                "saved": (json.loads(configs[name].to_json_string()), configs[name]),
                "bare": ({"model_type": name}, configs[name]),
                "resized": ({"model_type": name, **sizes}, instance(name, **sizes)),
            }
            for case, (values, config) in ((case, x) for case, x in cases.items() if x[1]):
                kind, detail = outcome(values, config, Path(folder) / "config.json")
                tally[kind] += 1
                if kind == "wrong":
                    wrong[f"{name}, {case}"] = detail
                if kind != "right":
                    print(f"{kind:8}{name}, {case}: {detail}")
    summary = {"transformers": transformers.__version__, "classes": len(classes), "files": dict(tally)}
    files.write_json(RESULTS, summary | {"wrong": wrong})
    print(summary)


if __name__ == "__main__":
    main()
