"""The configurations of one kernel that arithmetic does not rule out."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from splash_attn.backends.tpu.fitting import MOST_SCORES
from splash_attn.core.backend import Kernel
from splash_attn.core.block_sizes import BlockSizes
from tuner.libraries import Library


@dataclasses.dataclass(frozen=True)
class Space:
    """Its `repr` is part of a stored study's name."""

    kernel: Kernel
    base: BlockSizes
    """Gives every field that this kernel does not own."""
    candidates: list[dict[str, Any]]
    """Values of the fields that it does, `base`'s own first."""
    configurations: list[BlockSizes] = dataclasses.field(repr=False)
    """Each candidate with the rest of `base`."""

    def where(self, keep: Callable[[dict[str, Any], BlockSizes], bool]) -> Space:
        """The start always stays."""
        pairs = zip(self.candidates, self.configurations, strict=True)
        candidates, configurations = zip(
            *(x for row, x in enumerate(pairs) if not row or keep(*x)), strict=True
        )
        return Space(self.kernel, self.base, list(candidates), list(configurations))

    def sizes(self, values: dict[str, Any], base: BlockSizes | None = None) -> BlockSizes:
        """Raises ValueError if an inner size does not divide its block."""
        # An inner size that only echoes its block, and is not searched, follows the block.
        followers: dict[str, Any] = {
            inner: None
            for inner, outer in (("block_kv_compute", "block_kv"), ("block_kv_dkv_compute", "block_kv_dkv"))
            if outer in values
        }
        return dataclasses.replace(base or self.base, **followers | values)

    def merged(self, found: BlockSizes, base: BlockSizes) -> BlockSizes:
        """`base`, with this kernel's own fields from `found`."""
        return self.sizes({name: getattr(found, name) for name in self.candidates[0]}, base)


def space_of(library: Library, kernel: Kernel, base: BlockSizes) -> Space:
    """Leaves out tiles that would take long to compile, unless `base` is as large."""
    most_scores = max(MOST_SCORES, library.unrolled_scores(kernel, base))
    choices = library.search_space(kernel, base)
    start = {name: getattr(base, name) for name in choices}
    space = Space(kernel, base, [start], [base])
    # The start may lie off the grid, or leave a field to the back end. Its sizes join the grid.
    axes = [
        sorted({*values, *{start[name]} - {None}}, key=lambda x: x or 0) for name, values in choices.items()
    ]
    for combination in itertools.product(*axes):
        values = dict(zip(choices, combination, strict=True))
        try:
            sizes = space.sizes(values)
        except ValueError:
            continue
        is_new_and_quick = values != start and library.unrolled_scores(kernel, sizes) <= most_scores
        if is_new_and_quick and library.why_invalid(kernel, sizes) is None:
            space.candidates.append(values)
            space.configurations.append(sizes)
    return space
