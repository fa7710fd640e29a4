"""One chip's attention call, in a form that can be sent to a worker."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from splash_attn.backends.tpu import decoding
from splash_attn.backends.tpu.tiling import Tiling
from splash_attn.core.backend import Inputs, Kernel, Paged, Problem, Settings
from splash_attn.core.block_sizes import LAYOUT_FIELDS, BlockSizes
from splash_attn.inspect import known_mask
from splash_attn.masks.pattern import Pattern
from tuner.workload.tile_counts import TileCounter, TileCounts

_TANH_OPERATIONS = 2
_DROPOUT_OPERATIONS = 3


@dataclasses.dataclass(frozen=True, eq=False)
class Attention:
    inputs: Inputs
    """The mask's arrays, and integers, are NumPy's. Every other array is a `jax.ShapeDtypeStruct`."""
    fingerprint: str
    """Names the call's stored studies."""

    @functools.cached_property
    def problem(self) -> Problem:
        return Problem.of(self.inputs)

    @property
    def pattern(self) -> Pattern:
        return self.inputs.pattern

    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        """Of q, k, v and the output, each `[batch, heads, seq, dim]`."""
        q, k, v, *_ = self.inputs
        out = jax.ShapeDtypeStruct((*q.shape[:3], v.shape[3]), self.inputs.dtype)
        return [*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (q, k, v)), out]

    @property
    def pages(self) -> dict[str, Paged]:
        """The keys and the values, if they are paged."""
        return {name: x for name, x in zip("kv", self.inputs[1:3], strict=True) if isinstance(x, Paged)}

    def constants(self) -> Any:
        """What a program takes beside q, k and v: `Inputs(q, k, v, *constants)`."""
        return self.inputs[3:]

    def mask_rows(self, head: int, rows: np.ndarray) -> np.ndarray:
        """bool `[len(rows), kv_len]` of the last batch row, if `has_plain_reference`."""
        start, stop = (bound[-1, head % bound.shape[1], :, None] for bound in self._folded.visible_keys(rows))
        keys = np.arange(self.pattern.kv_len)
        allowed = np.asarray((start <= keys) & (keys < stop))
        if fixed := self.pattern.fixed:
            allowed &= np.vstack([fixed[head % len(fixed)][row : row + 1, :] for row in rows])
        return allowed

    @property
    def has_plain_reference(self) -> bool:
        """Whether `mask_rows` and a scoring with no arrays describe the whole call."""
        has_arrays = jax.tree.leaves(
            (dataclasses.replace(self._folded, intervals=None), self.inputs.scoring, self.pages)
        )
        return not has_arrays and self.pattern.function is self.inputs.scoring.function is None

    @functools.cached_property
    def operations_per_score(self) -> int:
        """The elementwise operations between the product and the softmax, beyond scaling and masking."""
        scoring: Any = self.inputs.scoring
        steps = (
            scoring.function.program.steps_behind(scoring.function.program.result) if scoring.function else ()
        )
        count = sum(bool(step.arguments) for step in steps)
        return (
            count
            + _TANH_OPERATIONS * (not scoring.is_linear)
            + _DROPOUT_OPERATIONS * self.problem.has_dropout
        )

    @functools.cached_property
    def mask_parts(self) -> int:
        """The tests that a partial tile makes: the band's, and one for each other form of mask."""
        return 1 + self.problem.masks_beyond_band

    @property
    def is_unmasked(self) -> bool:
        return self.mask_parts == 1 and self.pattern.band.is_open

    def tpu_tiling(self, kernel: Kernel, sizes: BlockSizes, chip: str, is_training: bool) -> Tiling:
        if decoding.reads_in_place(self.problem, is_training):
            layouts = {name: getattr(sizes, name) for name in LAYOUT_FIELDS}
            return _tiling_in_place(self, BlockSizes(sizes.block_q, sizes.block_kv, **layouts), chip)
        return Tiling.of(kernel, sizes, self.problem)

    @functools.cached_property
    def tile_counts(self) -> Callable[[int, int], TileCounts]:
        """By a tile's queries and keys."""
        return TileCounter(self._folded).count

    @functools.cached_property
    def host_tile_counts(self) -> Callable[[int, int], TileCounts]:
        """Of the part of the mask that is known when compiling."""
        return TileCounter(self.pattern.host_part).count

    def stored_tile_bytes(self, block_q: int, block_kv: int) -> int:
        """A bound, at a byte a pair: a fixed mask's tiles that are alike are stored once."""
        if (dense := self.pattern.dense) is not None:
            return 2 * dense.size  # Cut into tiles, and then transposed.
        if not self.problem.has_stored_tiles:
            return 0
        return (
            int(self.host_tile_counts(block_q, block_kv).partial * len(self.pattern.fixed))
            * block_q
            * block_kv
        )

    def live_pairs(self) -> int:
        """Over every batch row and head. A lower bound if some query's keys are not one interval."""
        pattern, heads = self._folded, self.problem.batch * self.problem.q_heads
        if not known_mask.is_intervals(pattern):
            side = 128
            counts, overhang = self.tile_counts(side, side), -pattern.q_len % side * pattern.kv_len
            return max(int((counts.live - counts.partial) * side**2 - overhang) * heads, 0)
        start, stop = pattern.visible_keys()
        keys = np.maximum(stop - start, 0)
        return int(keys.sum(dtype=np.int64)) * heads // (keys.shape[0] * keys.shape[1])

    def __getstate__(self) -> dict[str, Any]:
        """A worker gets the fields, and not what has been cached."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @functools.cached_property
    def _folded(self) -> Pattern:
        return known_mask.folded(self.pattern)


@functools.lru_cache(256)
def _tiling_in_place(attention: Attention, sizes: BlockSizes, chip: str) -> Tiling:
    """It depends on whether a GQA group can be packed, which tracing tells."""
    found = []
    jax.eval_shape(
        lambda x: found.append(decoding.packed_and_tiled(x, Settings(sizes, chip))[1]), attention.inputs
    )
    return found[0]
