"""Reads the block sizes in a file from `splash-tune`, and the calls that each is for."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

from splash_attn.calls.signature import Signature, mask_form
from splash_attn.core import chips
from splash_attn.core.block_sizes import FORMAT_VERSION, BlockSizes
from splash_attn.masks.pattern import Band, Pattern
from splash_attn.support import json_files
from splash_attn.support.warn import warn_once

_REMEDY = "give a file from `splash-tune --out`"


class Entry(NamedTuple):
    signature: Signature
    block_sizes: BlockSizes


def parse(content: bytes, path: str) -> tuple[str, tuple[Entry, ...]]:
    """The chip, and the entries."""
    document = json_files.parse(content, path, FORMAT_VERSION, _REMEDY)
    try:
        if (chip := chips.find_chip(str(document["chip"]))) is None:
            raise ValueError(f"chip {document['chip']!r} is unknown")
        if document.get("kernel") == "jax":
            warn_once(f"{path} was tuned for JAX's kernels, not these. Tune again without --kernel jax.")
        if "calls" not in document and "signature" not in document:
            return chip, (
                Entry(_of_workload(document["workload"]), BlockSizes.from_dict(document["block_sizes"])),
            )
        return chip, tuple(
            Entry(_checked(Signature(**call["signature"])), BlockSizes.from_dict(call["block_sizes"]))
            for call in document.get("calls", [document])
        )
    except KeyError as error:
        raise ValueError(f"{path} has no {error}; {_REMEDY}.") from None
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise ValueError(f"{path} is damaged ({str(error).rstrip('.')}); {_REMEDY}.") from None


def _checked(signature: Signature) -> Signature:
    for field in dataclasses.fields(signature):
        value, kind = getattr(signature, field.name), int | float if "int" in str(field.type) else str
        if not isinstance(value, kind) and not (value is None and field.default is None):
            raise ValueError(f"{field.name} cannot be {value!r}")
    return signature


def _of_workload(workload: dict[str, Any]) -> Signature:
    """Version 0.1 stored only the user's description. One chip's share follows from it as it did then."""
    seq_shards, group = workload["seq_shards"], int(workload["q_heads"] // workload["kv_heads"])
    q_heads, q_len = int(workload["q_heads"] // workload["head_shards"]), int(workload["seq"] // seq_shards)
    kv_len = int(workload["kv_seq"] // (seq_shards if workload["seq_strategy"] == "ring" else 1))
    heads = (q_heads, q_heads // math.gcd(q_heads, group))
    dims = (workload["head_dim"], workload["head_dim_v"])
    shape = Signature(
        workload["batch"] // workload["batch_shards"], q_len, kv_len, *heads, *dims, workload["dtype"]
    )
    is_named = workload["mask"] in ("full", "causal", "window", "chunked", "packed")
    if not is_named or (seq_shards > 1 and workload["seq_strategy"] != "ring"):
        return _checked(shape)  # The file does not say enough of the mask.
    window = workload["window"] and int(workload["window"])
    band = Band() if workload["mask"] == "full" else Band(window and 1 - window, 0)
    form = "fixed" if (workload["chunk"] or q_len) < q_len else mask_form(Pattern(q_len, kv_len, band))
    if workload["documents"]:
        form = "segments" if form == "full" else f"{form}, segments"
    return _checked(dataclasses.replace(shape, mask=form))
