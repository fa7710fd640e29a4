"""One model's settings: those in its file, over the defaults of its `transformers` class.

`families.json` holds what is known of each `model_type`. `benchmarks.model_configs` makes and checks it.
"""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterable, Mapping
from importlib import resources
from typing import Any

from tuner.support.errors import TunerError
from tuner.support.units import parse_count

FAMILIES_FILE = resources.files(__package__) / "families.json"

# Each setting's names, the most specific first.
Q_HEADS = (
    "num_attention_heads",
    "n_head",
    "n_heads",
    "num_heads",
    "attention_heads",
    "decoder_attention_heads",
)
KV_HEADS = (
    "kv_n_heads",
    "num_key_value_heads",
    "num_kv_heads",
    "n_head_kv",
    "n_kv_heads",
    "multi_query_group_num",
    "num_query_groups",
    "n_query_groups",
    "num_attention_groups",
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
DEPTH = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "depth")
WINDOW = ("sliding_window", "sliding_window_size", "attention_window_size")
_SYNONYMS = (Q_HEADS, KV_HEADS, WIDTH, LENGTH, DEPTH, WINDOW)


@functools.cache
def families() -> dict[str, dict[str, Any]]:
    return json.loads(FAMILIES_FILE.read_bytes())


class Config:
    def __init__(self, given: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
        inner = given.get("attn_config")
        self.given = (
            {**given, **{k: v for k, v in inner.items() if k != "model_type"}}
            if isinstance(inner, dict)
            else dict(given)
        )
        self.path, self.model_type = path, str(given.get("model_type") or "")
        self.family = families().get(self.model_type, {})
        # A default does not apply to a setting that the file gives under another name.
        overridden = {name for names in _SYNONYMS if self._gives_any(names) for name in names}
        defaults = {name: x for name, x in self.family.get("defaults", {}).items() if name not in overridden}
        self.values = defaults | self.given

    @classmethod
    def nested(cls, outer: Mapping[str, Any], name: str, path: str | os.PathLike[str]) -> Config:
        """A part may leave its `model_type` to the whole."""
        implied = families().get(str(outer.get("model_type")), {}).get("parts", {}).get(name)
        return cls({**outer[name], "model_type": outer[name].get("model_type") or implied}, path)

    def with_changes(self, changes: Mapping[str, Any]) -> Config:
        return Config({**self.given, **changes}, self.path)

    def get(self, name: str, default: Any = None) -> Any:
        return self.values.get(name, default)

    def flag(self, name: str) -> bool | None:
        value = self.get(name)
        if value not in (None, True, False):
            raise self.error(f"{name} must be true or false, not {value!r}")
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
            raise self.error(f"{name} must be a list, not {value!r}")
        return value

    def error(self, problem: str) -> TunerError:
        return TunerError(f"in {self.path}, {problem}.")

    def _gives_any(self, names: Iterable[str]) -> bool:
        return any(self.given.get(name) is not None for name in names)
