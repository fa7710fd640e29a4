"""Writes `families.json` from `transformers`, and holds `--model-config` against real attention modules.

    pip install torch transformers    # in a venv of its own: the examples need a later tokenizers
    HF_HUB_OFFLINE=1 python -m benchmarks.model_configs

Each model is read from three files: as its class saves it, with only `model_type`, and with other sizes.
A family is marked as checked if they give its modules' heads, dims, and counts of local and global layers.
The reader warns of any other.
"""

from __future__ import annotations

import collections
import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

from benchmarks import attention_modules, model_families
from splash_attn.support import json_files
from tuner.support.errors import TunerError
from tuner.workload.model_config import stacks
from tuner.workload.model_config.config import FAMILIES_FILE, Config, families
from tuner.workload.model_config.layers import each_layer

RESULTS = Path(__file__).parent / "results" / "model_configs.json"
OTHER_SIZES = {
    **{"hidden_size": 1536, "num_attention_heads": 24, "num_key_value_heads": 2, "num_hidden_layers": 14},
    **{"use_sliding_window": True, "sliding_window": 128, "max_window_layers": 5},
}
PLACEHOLDERS = {
    **{"head_dim": 64, "vocab_size": 64, "attn_layer_indices": [2], "layer_types": ["full_attention"] * 14},
    **{"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 1},
}
"""Some classes leave these as None, and then cannot be built, or have no attention."""


def files(config: Any) -> Iterator[tuple[dict[str, Any], list[dict[str, Any]]]]:
    """The arguments of a model, and the files that describe it."""
    bare, values = {"model_type": config.model_type}, config.to_dict()
    yield {}, [json.loads(config.to_json_string()), bare]
    own = values.get("text_config") or values
    sizes: dict[str, Any] = {name: x for name, x in OTHER_SIZES.items() if name in (*own, "sliding_window")}
    sizes |= {name: x for name, x in PLACEHOLDERS.items() if own.get(name, x) is None}
    sizes = sizes if own is values else {"text_config": sizes | {"model_type": own["model_type"]}}
    yield sizes, [bare | sizes]


def built(config: Any) -> list[tuple[dict[str, Any], Any]]:
    """Each file, with its model's attention modules."""
    found = []
    for arguments, texts in files(config):
        with contextlib.suppress(Exception):  # Some need other packages, or parts to be given.
            shapes = attention_modules.shapes(type(config)(**json.loads(json.dumps(arguments))))
            found += [(text, shapes) for text in texts]
    return found


def verdicts(values: dict[str, Any], shapes: Any) -> dict[str, str]:
    """For each family in the file: "right", "wrong", "refused", or "dropped" if the reader never met it."""
    read: dict[str, Any] = collections.defaultdict(collections.Counter)
    real: dict[str, Any] = collections.defaultdict(collections.Counter)
    refused = set()
    for config, role in stacks(Config(values, "")):
        try:
            for x in (layer.arguments for layer in each_layer(config, role, mask_is_given=False)):
                heads, dim, is_local = x.get("q_heads"), x.get("head_dim"), "window" in x or "chunk" in x
                read[config.model_type][
                    heads, x.get("kv_heads", heads), dim, x.get("head_dim_v", dim), is_local
                ] += 1
        except TunerError:
            refused.add(config.model_type)
    for shape, count in shapes.items():
        real[shape.model_type][shape[1:-1]] += count

    def verdict(name: str) -> str:
        if name in refused or name not in read:
            return "refused" if name in refused else "dropped"
        is_shared = real[name].total() == 1  # One module serves every layer.
        return (
            "right"
            if read[name] == real[name] or (is_shared and read[name].keys() == real[name].keys())
            else "wrong"
        )

    return {name: verdict(name) for name in real}


def main() -> None:
    transformers.logging.set_verbosity_error()
    configs = {}
    for name in list(transformers.CONFIG_MAPPING.keys()):
        with contextlib.suppress(Exception):
            configs[name] = transformers.CONFIG_MAPPING[name]()
    cases = [case for config in configs.values() for case in built(config)]
    queue = list(configs.values())
    for config in queue:  # Not every part's class is registered.
        queue += model_families.parts(config).values()
        if config.model_type and config.model_type not in configs:
            configs[config.model_type] = type(config)()

    causal = {shape.model_type for _, shapes in cases for shape in shapes if shape.is_causal}
    given_window = {
        x["model_type"]
        for values, _ in cases
        if (x := values.get("text_config") or values).get("sliding_window")
    }
    ignoring = given_window - {shape.model_type for _, shapes in cases for shape in shapes if shape.is_local}
    table = families()
    table.clear()
    for name in sorted(configs):
        if entry := model_families.entry(configs[name], name in causal, name in ignoring):
            table[name] = entry

    models = {values["model_type"] for values, _ in cases}
    seen = collections.defaultdict(set)
    for values, shapes in cases:
        for name, verdict in verdicts(values, shapes).items():
            # A part that is right as a model of its own is not to blame for what another model makes of it.
            is_misused = verdict == "dropped" or (verdict == "wrong" and name in models)
            seen[values["model_type"] if is_misused else name].add(verdict)
    by_verdict = collections.defaultdict(list)
    for name in sorted(seen):
        by_verdict[next(x for x in ("dropped", "wrong", "right", "refused") if x in seen[name])].append(name)
    wholes = {name for name in models - seen.keys() if "parts" in table.get(name, ())}
    for name in table.keys() & {*by_verdict["right"], *wholes}:
        table[name]["checked"] = True

    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in table.items())
    Path(str(FAMILIES_FILE)).write_text("{\n" + ",\n".join(lines) + "\n}\n")
    counts = {verdict: len(names) for verdict, names in by_verdict.items()}
    summary = {"transformers": transformers.__version__, "files": len(cases), "families": counts}
    RESULTS.write_text(
        json_files.dumps(summary | {x: " ".join(by_verdict[x]) for x in counts if x != "right"})
    )
    print(summary)


if __name__ == "__main__":
    main()
