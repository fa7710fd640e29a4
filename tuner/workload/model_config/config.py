"""One model's settings: those in its file, over the defaults of its `transformers` class.

`benchmarks.model_configs` writes `families.json` from those classes. They are not imported here, since
`transformers` would dictate the user's version of `tokenizers`, and its release 5 has no Flax models.
"""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Mapping
from importlib import resources
from typing import Any

from splash_attn.support.text import one_line
from tuner.support.errors import TunerError
from tuner.support.units import parse_count

FAMILIES_FILE = resources.files(__package__) / "families.json"

# Each setting's names, the most specific first.
Q_HEADS = (
    *("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"),
    *("decoder_attention_heads", "encoder_attention_heads"),
)
KV_HEADS = (
    *("kv_n_heads", "num_key_value_heads", "num_kv_heads", "n_head_kv", "n_kv_heads"),
    *("multi_query_group_num", "num_query_groups", "n_query_groups", "num_attention_groups"),
)
WIDTH = ("hidden_size", "n_embd", "n_embed", "d_model", "dim", "emb_dim")
HEAD_DIM = (
    "head_dim",
    "attention_head_dim",
    "d_kv",
    "kv_channels",
    "d_head",
    "dim_head",
    "attention_head_size",
)
LENGTH = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "n_ctx",
    "max_target_positions",
)
DEPTH = (
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "decoder_layers",
    "encoder_layers",
    "depth",
)
WINDOW = ("sliding_window", "sliding_window_size", "attention_window_size")
SYNONYMS = (Q_HEADS, KV_HEADS, WIDTH, LENGTH, DEPTH, WINDOW)
LANGUAGE_MODELS = (
    *("text_config", "llm_config", "language_config", "language_model_config"),
    *("thinker_config", "vlm_config"),
)
_PART_NAME = re.compile(r"vis(ion|ual)|image|video|audio|speech|coder|tower|vit")
_DEEPEST_PART = 8


@functools.cache
def families() -> dict[str, dict[str, Any]]:
    return json.loads(FAMILIES_FILE.read_bytes())


class Config:
    def __init__(self, given: Mapping[str, Any], path: str | os.PathLike[str], name: str = "") -> None:
        """`name` is that of a part, within the file."""
        inner = given.get("attn_config")
        self.given = {**given, **(inner if isinstance(inner, dict) else {}), "attn_config": None}
        self.given["model_type"] = self.model_type = str(given.get("model_type") or "")
        self.path, self.name, self.family = path, name, families().get(self.model_type, {})
        self.values = _over(self.family.get("defaults", {}), self.given)

    def with_changes(self, changes: Mapping[str, Any]) -> Config:
        changes = {name: x for name, x in changes.items() if x is not None}
        return Config(_over(self.given, changes), self.path, self.name)

    def parts(self) -> dict[str, Config]:
        """The models inside this one. The file may leave one, or its `model_type`, to the class."""
        if self.name.count(".") > _DEEPEST_PART:
            raise self.error("models are nested too deeply")
        usual = self.family.get("parts", {})
        found = usual | {
            name: x
            for name, x in self.given.items()
            if isinstance(x, dict)
            and not re.search("attn|attention|^id2|2id$", name)
            and (name in (*usual, *LANGUAGE_MODELS) or _PART_NAME.search(name) or x.keys() & Q_HEADS)
        }
        if "text_config" in usual and not self.given.get("text_config") and self.given.keys() & Q_HEADS:
            # Older files hold the language model's settings at the top.
            found["text_config"] = {name: x for name, x in self.given.items() if name not in found}
        parts = {}
        for name, part in found.items():
            if name in usual and part.get("model_type") in (None, "", self.model_type):
                part = part | {"model_type": usual[name]["model_type"]}
            parts[name] = Config(part, self.path, one_line(f"{self.name}.{name}".lstrip(".")))
        return parts

    def side(self, side: str) -> Config:
        """The `"encoder"` or `"decoder"` of a model that holds the settings of both together."""
        return self.with_changes(
            {
                Q_HEADS[0]: self.count(f"{side}_attention_heads", f"{side}_num_attention_heads"),
                KV_HEADS[0]: self.count(f"{side}_num_key_value_heads"),
                DEPTH[0]: self.count(f"{side}_layers", f"num_{side}_layers", f"{side}_num_hidden_layers"),
                LENGTH[0]: self.count("max_source_positions") if side == "encoder" else None,
            }
        )

    def get(self, name: str, default: Any = None) -> Any:
        return self.values.get(name, default)

    def flag(self, name: str) -> bool | None:
        value = self.get(name)
        if value not in (None, True, False):
            raise self.error(f"{name} must be true or false, not {one_line(repr(value), 40)}")
        return None if value is None else bool(value)

    def count(self, *names: str, least: int = 1) -> int | None:
        """The first of `names` that is set."""
        name = next((name for name in names if self.get(name) is not None), None)
        return (
            None
            if name is None
            else parse_count(f"{name} in {self.path}", self.get(name), least, most=1 << 40)
        )

    def span(self, *names: str) -> int | None:
        """A count for which 0 and -1 mean that there is none."""
        return self.count(*(name for name in names if self.get(name) not in (0, -1, False, "0", "-1")))

    def items(self, name: str) -> list[Any] | None:
        value = self.get(name)
        if not isinstance(value, list | None):
            raise self.error(f"{name} must be a list, not {one_line(repr(value), 40)}")
        return value

    def error(self, problem: str) -> TunerError:
        return TunerError(f"in {self.path}, {problem}.")


def _over(base: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A setting that is given under any of its names replaces that of `base`."""
    replaced = {name for names in SYNONYMS if any(given.get(x) is not None for x in names) for name in names}
    return {**{name: x for name, x in base.items() if name not in replaced}, **given}
