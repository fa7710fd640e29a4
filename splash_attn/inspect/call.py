"""One chip's attention call with how often it runs, and the file that lists a program's calls."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from splash_attn._version import __version__
from splash_attn.backends import registry
from splash_attn.core.backend import Inputs, Pass
from splash_attn.core.block_sizes import BlockSizes
from splash_attn.inspect import codec
from splash_attn.inspect.mask_samples import MaskSample, grouped
from splash_attn.inspect.signature import Signature
from splash_attn.pair_functions.program import GeneralProgram
from splash_attn.support import json_files

FORMAT_VERSION = 1

_REMEDY = "give a file that SPLASH_ATTN_RECORD wrote"
_MOST_PASSES = 1 << 62
_LONGEST_AXIS = 1 << 25


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    types: Inputs
    """`jax.ShapeDtypeStruct`s. If only some of the mask's arrays are known, those are NumPy's."""
    block_sizes: BlockSizes | None = None
    """Those that the code passes."""
    implementation: str | None = None
    forward_passes: int = 0
    backward_passes: int = 0
    masks: tuple[MaskSample, ...] = ()
    """What its traced mask was seen to hold, the commonest first."""

    @classmethod
    def of_pass(cls, types: Inputs, options: Any, kind: Pass, runs: int = 1) -> Call:
        described = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), types)
        passes = (0, runs) if kind == Pass.BACKWARD else (runs, 0)
        return cls(described, options.block_sizes, options.implementation, *passes)

    @property
    def inputs(self) -> Inputs:
        """With the commonest mask."""
        return self.types._replace(pattern=self.masks[0].pattern) if self.masks else self.types

    @functools.cached_property
    def signature(self) -> Signature:
        return Signature.of(self.types)

    @property
    def unknown_arrays(self) -> int:
        """How many of the mask's have no values."""
        return sum(not isinstance(x, np.ndarray) for x in jax.tree.leaves(self.inputs.pattern))

    def split_by_mask(self) -> list[tuple[Call, float]]:
        """One call for each of `masks`, with its share of the passes."""
        whole = sum(sample.passes for sample in self.masks)
        parts = [(dataclasses.replace(self, masks=(x,)), x.passes / whole) for x in self.masks]
        return parts or [(self, 1.0)]

    def joined(self, other: Call) -> Call:
        """Both, as one call: with the masks that are known, and the scoring that takes more memory."""
        known = min(self, other, key=lambda call: call.unknown_arrays).types
        scoring = max(self.types, other.types, key=_scoring_size).scoring
        # Beside a training step's masks, those of `init` and of evaluation count for nothing.
        trained = [call for call in (self, other) if call.backward_passes and call.masks] or (self, other)
        return dataclasses.replace(
            self,
            types=known._replace(scoring=scoring),
            forward_passes=self.forward_passes + other.forward_passes,
            backward_passes=self.backward_passes + other.backward_passes,
            masks=grouped(sample for call in trained for sample in call.masks),
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "call": str(self.signature),
            "forward_passes": self.forward_passes,
            "backward_passes": self.backward_passes,
            "implementation": self.implementation,
            "block_sizes": self.block_sizes and self.block_sizes.to_dict(),
            "inputs": codec.encode(self._storable_types()),
            "masks": [codec.encode(sample) for sample in self.masks],
        }

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Call:
        sizes = values["block_sizes"] and BlockSizes.from_dict(values["block_sizes"])
        forward, backward = passes = [values[name] for name in ("forward_passes", "backward_passes")]
        if not all(isinstance(x, int | float) and 0 <= x < _MOST_PASSES for x in passes) or sum(passes) < 1:
            raise ValueError(f"a call cannot have {passes} forward and backward passes")
        if values["implementation"] not in (None, *registry.IMPLEMENTATIONS):
            raise ValueError(f"implementation cannot be {values['implementation']!r}")
        json_files.check_name(values.get("call"))
        types, masks = codec.decode(values["inputs"]), codec.decode(values["masks"])
        _check_parts(types, masks)
        call = cls(types, sizes, values["implementation"], int(forward), int(backward), grouped(masks))
        str(call.signature)  # Fails here, where the file can be named, if the parts do not make a call.
        return call

    def _storable_types(self) -> Inputs:
        """Python code cannot be stored. Only the XLA path runs it, and that has nothing to tune."""
        scoring = self.types.scoring
        if scoring.function is None or not isinstance(program := scoring.function.program, GeneralProgram):
            return self.types
        missing: Any = None
        function = dataclasses.replace(scoring.function, program=GeneralProgram(missing, program.obstacle))
        return self.types.with_scoring(function=function)


def _check_parts(types: Inputs, masks: Iterable[MaskSample]) -> None:
    for array in types[:3]:
        if not all(isinstance(size, int) and 0 < size <= _LONGEST_AXIS for size in array.shape):
            raise ValueError(f"the tuner takes axes of 1 to {_LONGEST_AXIS:,}, not {array.shape}")
    for mask in (MaskSample(types.pattern, 1, 1), *masks):
        if (mask.pattern.q_len, mask.pattern.kv_len) != (types.q.shape[2], types.k.shape[2]):
            raise ValueError("a mask does not have the lengths of its call")
        if not (0 < mask.passes < _MOST_PASSES and 0 <= mask.rough_share <= 2):
            raise ValueError(f"a mask cannot have {mask.passes} passes and a share of {mask.rough_share}")


def _scoring_size(types: Inputs) -> int:
    return sum(x.size for x in jax.tree.leaves((types.scoring, types.differentiated.terms)))


def merge(calls: Iterable[Call]) -> list[Call]:
    """Joins the calls that have the same signature and arguments, in the order that they first come."""
    merged: dict[object, Call] = {}
    for call in calls:
        key = call.signature, call.block_sizes, call.implementation
        merged[key] = merged[key].joined(call) if key in merged else call
    return list(merged.values())


def save(path: json_files.FileName, calls: Iterable[Call], run: str = "", only_new: bool = False) -> None:
    """Replaces what the file holds of this `run`, and keeps the calls of every other.

    Args:
      only_new: Leaves out the calls that another run has listed.
    """
    own = [{"run": run} | call.to_dict() for call in calls]

    def with_own(old: bytes) -> str:
        others = [call for call in _listed(old, path) if call.get("run") != run] if old.strip() else []
        listed = [call.get("call") for call in others] if only_new else []
        recorded = others + [call for call in own if call["call"] not in listed]
        with json_files.naming_damage(path, _REMEDY):
            return json_files.dumps(
                {"format_version": FORMAT_VERSION, "splash_attn": __version__, "recorded": recorded}
            )

    json_files.update(path, with_own)


def load(path: json_files.FileName) -> list[Call]:
    listed = _listed(json_files.expanded(path).read_bytes(), path)
    with json_files.naming_damage(path, "record to a new file"):
        return merge(map(Call.from_dict, listed))


def _listed(content: bytes, path: json_files.FileName) -> list[dict[str, Any]]:
    listed = json_files.parse(content, path, FORMAT_VERSION, _REMEDY).get("recorded")
    if not isinstance(listed, list) or not all(isinstance(call, dict) for call in listed):
        raise ValueError(f'{path} has no "recorded" list of calls; {_REMEDY}.')
    return listed
