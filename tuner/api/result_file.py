"""Saves a tuning result. The file keeps those that it held, which go on serving their own calls."""

from __future__ import annotations

from typing import Any

from splash_attn.core.block_sizes import FORMAT_VERSION
from splash_attn.support import json_files
from tuner.support import files

_QUESTION = (
    "splash_config",
    "workload",
    "signature",
    "kernel",
    "producer",
    "forward_only",
    "hbm_budget",
    "method",
)


def save(path: json_files.FileName, result: dict[str, Any]) -> None:
    def with_earlier(old: bytes) -> str:
        held = _results(json_files.loads(old, path, "")) if old.strip() else []
        earlier = [each for each in held if _gist(each) != _gist(result)]
        return json_files.dumps(result | {"earlier": earlier} if earlier else result)

    FILE.update(path, with_earlier)


def _results(document: dict[str, Any]) -> list[dict[str, Any]]:
    """The newest first."""
    return [{key: x for key, x in document.items() if key != "earlier"}, *document.get("earlier", [])]


def _gist(result: dict[str, Any]) -> tuple[str, list[Any]]:
    """What was asked, and the sizes that were found. Only a result that repeats both replaces another."""
    calls = result.get("calls", [result])
    return result["chip"], [(call["block_sizes"], *map(call.get, _QUESTION)) for call in calls]


def _is_result(document: Any) -> bool:
    json_files.dumps(document)  # What cannot be written again cannot be kept.
    return document["format_version"] == FORMAT_VERSION and all(map(_gist, _results(document)))


FILE = files.json_kind("a tuning result", _is_result)
