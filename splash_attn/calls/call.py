"""One chip's attention call with how often it runs, and the file that lists a program's calls."""

from __future__ import annotations

import dataclasses
import functools
import os
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from splash_attn._version import __version__
from splash_attn.calls import codec
from splash_attn.calls.signature import Signature
from splash_attn.core.backend import Inputs
from splash_attn.core.block_sizes import BlockSizes
from splash_attn.pair_functions.program import GeneralProgram
from splash_attn.support import json_files

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    inputs: Inputs
    """`jax.ShapeDtypeStruct`s, but NumPy for the arrays of the mask whose values are known."""
    block_sizes: BlockSizes | None = None
    """Those that the code passes."""
    implementation: str | None = None
    forward_passes: int = 0
    backward_passes: int = 0

    @classmethod
    def of_pass(cls, types: Inputs, options: Any, is_backward: bool, runs: int = 1) -> Call:
        described = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), types)
        passes = (0, runs) if is_backward else (runs, 0)
        return cls(described, options.block_sizes, options.implementation, *passes)

    @functools.cached_property
    def signature(self) -> Signature:
        return Signature.of(self.inputs)

    @property
    def unknown_arrays(self) -> int:
        """How many of the mask's have no values."""
        return sum(not isinstance(x, np.ndarray) for x in jax.tree.leaves(self.inputs.pattern))

    def with_mask_values(self, values: Sequence[np.ndarray | None]) -> Call:
        """In the order of the pattern's leaves. None leaves one unknown."""
        types, tree = jax.tree.flatten(self.inputs.pattern)
        leaves = [
            kind if x is None else np.asarray(x, kind.dtype) for kind, x in zip(types, values, strict=True)
        ]
        return dataclasses.replace(
            self, inputs=self.inputs._replace(pattern=jax.tree.unflatten(tree, leaves))
        )

    def joined(self, other: Call) -> Call:
        """Both, as one call: with the mask that is better known, and the backward pass's gradients."""
        known = min(self, other, key=lambda call: call.unknown_arrays)
        scoring = (self if self.backward_passes else other).inputs.scoring
        return dataclasses.replace(
            self,
            inputs=known.inputs._replace(scoring=scoring),
            forward_passes=self.forward_passes + other.forward_passes,
            backward_passes=self.backward_passes + other.backward_passes,
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "call": str(self.signature),
            "forward_passes": self.forward_passes,
            "backward_passes": self.backward_passes,
            "implementation": self.implementation,
            "block_sizes": self.block_sizes and self.block_sizes.to_dict(),
            "inputs": codec.encode(self._storable_inputs()),
        }

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Call:
        sizes = values["block_sizes"] and BlockSizes.from_dict(values["block_sizes"])
        passes = [int(values[name]) for name in ("forward_passes", "backward_passes")]
        if min(passes) < 0 or not sum(passes):
            raise ValueError(f"a call cannot have {passes} forward and backward passes")
        call = cls(codec.decode(values["inputs"]), sizes, values["implementation"], *passes)
        str(call.signature)  # Fails here, where the file can be named, if the parts do not make a call.
        return call

    def _storable_inputs(self) -> Inputs:
        """Python code cannot be stored. Only the XLA path runs it, and that has nothing to tune."""
        scoring = self.inputs.scoring
        if scoring.function is None or not isinstance(program := scoring.function.program, GeneralProgram):
            return self.inputs
        missing: Any = None
        function = dataclasses.replace(scoring.function, program=GeneralProgram(missing, program.obstacle))
        return self.inputs._replace(scoring=dataclasses.replace(scoring, function=function))


def merge(calls: Iterable[Call]) -> list[Call]:
    """Joins the calls that have the same signature and arguments, in the order that they first come."""
    merged: dict[object, Call] = {}
    for call in calls:
        key = call.signature, call.block_sizes, call.implementation
        merged[key] = merged[key].joined(call) if key in merged else call
    return list(merged.values())


def save(path: str | os.PathLike[str], calls: Iterable[Call]) -> None:
    recorded = [call.to_dict() for call in calls]
    json_files.write(
        path, {"format_version": FORMAT_VERSION, "splash_attn": __version__, "recorded": recorded}
    )


def load(path: str | os.PathLike[str]) -> list[Call]:
    remedy = "give a file that SPLASH_ATTN_RECORD wrote"
    document = json_files.read(path, FORMAT_VERSION, remedy)
    if not isinstance(document.get("recorded"), list):
        raise ValueError(f'{path} has no "recorded" list; {remedy}.')
    try:
        return merge(map(Call.from_dict, document["recorded"]))
    except (ValueError, TypeError, LookupError, AttributeError, zlib.error) as error:
        raise ValueError(f"{path} holds a call that cannot be read ({error!r}); record it again.") from None
