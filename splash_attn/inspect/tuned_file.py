"""Reads the block sizes in a file from `splash-tune`, and finds the entry that serves a call."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from splash_attn.core import chips
from splash_attn.core.block_sizes import FORMAT_VERSION, RESULT_REMEDY, BlockSizes
from splash_attn.inspect.signature import Signature, mask_form
from splash_attn.masks.pattern import Band, Pattern
from splash_attn.support import json_files
from splash_attn.support.warn import warn_once

_PEERS = {"jax": "JAX", "tokamax": "tokamax"}
_PADDING = {"lengths", "segments", "intervals", "array", "by head"}
"""The parts of a mask's form that padding adds, in one or another of the ways to write it."""
_FROM_KEY_0 = re.compile(r"causal|keys any to \S+|")


class Entry(NamedTuple):
    chip: str
    signature: Signature
    block_sizes: BlockSizes
    age: int = 0
    """How many results were saved to the file after this one."""
    queries_are_last: bool = False
    """Whether it was tuned with fewer queries than keys, which stood at the end of the keys."""

    def misfit(self, call: Signature) -> tuple[int, int] | None:
        """The kind of match, from 0 for the closest, and a tie-break. None if it does not serve the call.

        One that was made from a recorded call serves only that. One that was made from flags or a model's
        config has no `scoring`, and serves the calls that fit that description. The kinds are:

        0. Every field that the entry has agrees.
        1. The call's mask only adds padding.
        2. The entry is for decoding, and the call's queries see about as many keys, or fewer.
        3. The call's whole mask is traced.
        """
        own = self.signature
        if own.is_paged != call.is_paged:
            return None
        if own.covers(call):
            return 0, [*vars(own).values()].count(None)
        with_any_mask = dataclasses.replace(own, mask=None, keys_per_query=None)
        if own.scoring is not None or not with_any_mask.covers(call):
            return None
        tuned, met = ({*str(each.mask).split(", ")} - {"full"} for each in (own, call))
        if call.is_packed and "segments" not in tuned and not self.queries_are_last:
            return None  # Documents want smaller tiles than whole rows do.
        if tuned <= met and met - tuned <= _PADDING and own.keys_per_query in (None, call.keys_per_query):
            return 1, len(met - tuned)
        if not tuned & _PADDING <= met or not (self.queries_are_last or call.q_len == call.kv_len):
            return None
        keys, band = own.keys_per_query or own.kv_len, ", ".join(sorted(met - _PADDING))
        if self.queries_are_last:  # The call's queries may stand anywhere in a cache that is still filling.
            spare = keys - (call.keys_per_query or 0)
            if abs(spare) <= call.q_len or (spare > 0 and _FROM_KEY_0.fullmatch(band)):
                return 2, abs(spare)
        # The whole mask is traced, as with a traced offset. The sizes for the most keys suit the most masks.
        is_traced = "array" in met or (self.queries_are_last and "intervals" in met)
        return (3, -keys) if is_traced and not band else None


def best_entry(entries: Iterable[Entry], call: Signature, chip: str) -> Entry | None:
    """Of the newest result that serves the call, the closest entry."""
    fits = {x: (x.age, misfit) for x in entries if x.chip == chip and (misfit := x.misfit(call))}
    return min(fits, key=fits.__getitem__, default=None)


def parse(content: bytes, path: str) -> tuple[Entry, ...]:
    document = json_files.parse(content, path, FORMAT_VERSION, RESULT_REMEDY)
    with json_files.naming_damage(path, RESULT_REMEDY):
        if peer := _PEERS.get(str(document.get("kernel"))):
            warn_once(f"{path} was tuned for {peer}'s kernels, not these. Tune again without --kernel.")
        results = [document, *(x for x in document.get("earlier", []) if str(x.get("kernel")) not in _PEERS)]
        if not (entries := tuple(x for age, each in enumerate(results) for x in _entries(each, age))):
            raise ValueError("it has no calls")
    return entries


def _entries(result: dict[str, Any], age: int) -> Iterator[Entry]:
    if (chip := chips.find_chip(str(result["chip"]))) is None:
        raise ValueError(f"chip {result['chip']!r} is unknown")
    for call in result.get("calls", [result]):
        signature = Signature(**call["signature"]) if "signature" in call else _of_workload(call["workload"])
        sizes = BlockSizes.from_dict(call["block_sizes"])
        yield Entry(chip, _checked(signature), sizes, age, bool(call.get("queries_are_last")))


def _checked(signature: Signature) -> Signature:
    for field in dataclasses.fields(signature):
        value, kind = getattr(signature, field.name), int if "int" in str(field.type) else str
        if not isinstance(value, kind) and not (value is None and field.default is None):
            raise ValueError(f"{field.name} cannot be {value!r}")
        json_files.check_name(value)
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
        return shape  # The file does not say enough of the mask.
    window = workload["window"] and int(workload["window"])
    band = Band() if workload["mask"] == "full" else Band(window and 1 - window, 0)
    form = "fixed" if (workload["chunk"] or q_len) < q_len else mask_form(Pattern(q_len, kv_len, band))
    if workload["documents"]:
        form = "segments" if form == "full" else f"{form}, segments"
    return dataclasses.replace(shape, mask=form)
