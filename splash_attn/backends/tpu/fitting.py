"""Fits one kernel's sizes to a problem's lengths and a chip's VMEM."""

from __future__ import annotations

import dataclasses
import math

from splash_attn.backends.tpu import vmem
from splash_attn.backends.tpu.tiling import FIELDS, LANES, Tiling
from splash_attn.core.backend import Kernel, Problem
from splash_attn.core.block_sizes import BlockSizes
from splash_attn.core.chips import tpu_info
from splash_attn.support.rounding import round_up, tile_count

MOST_SCORES = 1 << 21
"""In a tile of head dim 128, over all its heads. A tile is unrolled, so this bounds the compile time."""


def is_unmasked(problem: Problem) -> bool:
    return problem.keys_per_query == problem.kv_len and not problem.masks_beyond_band


def head_counts(problem: Problem, most: int) -> list[int]:
    """A step holds part of one group or whole groups, and one mask."""
    if problem.mask_varies_by_head:
        return [1]
    divisors = [count for count in range(1, min(most, problem.q_heads) + 1) if problem.q_heads % count == 0]
    return [count for count in divisors if problem.group % count == 0 or count % problem.group == 0]


@dataclasses.dataclass(frozen=True)
class Fitter:
    kernel: Kernel
    problem: Problem
    chip: str
    wanted: BlockSizes
    """Complete: the layouts, and a size for every field."""
    fixed: dict[str, int]
    """The user's own sizes, by `Tiling` attribute. They are clamped to the lengths, and never shrunk."""
    has_tangents: bool = False

    def fit(self) -> Tiling:
        self._check_multiples()
        capacity = vmem.capacity_bytes(self.chip)
        # The user's own sizes may need the room that the defaults leave free.
        for budget in (vmem.default_bytes(self.problem, self.chip), capacity):
            if self._fits(tiling := self._shrunk(set(self.fixed), budget), budget):
                return tiling
        smaller = self._shrunk(set(), capacity)
        changed = [part for part, size in self.fixed.items() if getattr(smaller, part) < size]
        names = FIELDS[self.kernel]
        culprit = ", ".join(f"{names[part]}={self.fixed[part]}" for part in changed)
        remedy = ", ".join(f"{names[part]}={getattr(smaller, part)}" for part in changed)
        needed = vmem.needed_bytes(self.kernel, tiling, self.wanted)
        raise ValueError(
            f"{culprit or f'head dim {self.problem.head_dim}'} needs {needed // vmem.MIB} MiB of VMEM, and a "
            f"{self.chip} kernel has {capacity // vmem.MIB}; "
            f"try {remedy or 'implementation="xla"'}."
        )

    def _check_multiples(self) -> None:
        for part, size in self.fixed.items():
            length = self.problem.q_len if part.endswith("_q") else self.problem.kv_len
            if part != "heads" and size % LANES and size < length:
                name, fits = FIELDS[self.kernel][part], round_up(size, LANES)
                raise ValueError(f"{name}={size} must be a multiple of {LANES} on a TPU; try {name}={fits}.")

    def _fits(self, tiling: Tiling, budget: int) -> bool:
        return vmem.needed_bytes(self.kernel, tiling, self.wanted) <= budget

    def _shrunk(self, keep: set[str], budget: int) -> Tiling:
        sizes = {part: getattr(self.wanted, name) for part, name in FIELDS[self.kernel].items()} | self.fixed
        while True:
            tiling = self._clamped(sizes)
            part = None if self._fits(tiling, budget) else self._cheapest_to_shrink(tiling, keep)
            if part is None:
                return tiling
            size = getattr(tiling, part)
            sizes[part] = size - 1 if part == "heads" else max(LANES, size // 2 // LANES * LANES)

    def _clamped(self, sizes: dict[str, int]) -> Tiling:
        problem = self.problem
        block_q, tile_q = self._block_and_tile(sizes, "q", problem.q_len)
        block_kv, tile_kv = self._block_and_tile(sizes, "kv", problem.kv_len)
        most = sizes["heads"]
        if "heads" not in self.fixed and self.kernel != Kernel.DQ:
            most = min(most, max(1, self._most_scores(tile_kv) // (tile_q * tile_kv)))
            if tpu_info(self.chip).num_cores > 1 and problem.batch == 1 and problem.kv_heads > 1:
                most = min(most, problem.q_heads // 2)  # Leaves some heads for the second core.
        heads = head_counts(problem, most)[-1]
        return Tiling(problem, block_q, block_kv, tile_q, tile_kv, heads, has_tangents=self.has_tangents)

    def _most_scores(self, tile_kv: int) -> int:
        """With no masked tile to compile as well, the forward kernel affords twice the tile.

        That halves the time in which the MXUs fill and drain. The backward gains under 1% from it.
        """
        problem = self.problem
        doubles = self.kernel == Kernel.FORWARD and is_unmasked(problem) and problem.kv_len % tile_kv == 0
        code_per_score = max(1, (problem.head_dim + problem.head_dim_v) // (2 * LANES))
        code_per_score += problem.score_function is not None or problem.has_dropout
        code_per_score *= 3 if self.has_tangents else 1  # Six products, for two.
        return MOST_SCORES * (2 if doubles else 1) // code_per_score

    def _block_and_tile(self, sizes: dict[str, int], axis: str, length: int) -> tuple[int, int]:
        """Where the choice is ours, tiles and blocks split the length evenly, which pads least."""
        whole = round_up(length, LANES)
        block, tile = (min(round_up(sizes[f"{part}_{axis}"], LANES), whole) for part in ("block", "tile"))
        if f"block_{axis}" in self.fixed and block < whole:
            return block, tile if block % tile == 0 else self._dividing_tile(block, tile)
        if (
            f"tile_{axis}" not in self.fixed
            and self.kernel != Kernel.DQ
            and not self.problem.mask_block_shape
        ):
            tile = round_up(tile_count(whole, tile_count(whole, tile)), LANES)
        tiles = tile_count(whole, tile)
        blocks = 1 if block == whole else tile_count(tiles, max(1, block // tile))
        return tile * tile_count(tiles, blocks), tile

    def _dividing_tile(self, block: int, most: int) -> int:
        if self.kernel == Kernel.DQ:
            return math.gcd(block, most)  # As `Tiling.of` will, since the dq kernel has no tile field.
        return max(size for size in range(LANES, most + 1, LANES) if block % size == 0)

    def _cheapest_to_shrink(self, tiling: Tiling, keep: set[str]) -> str | None:
        """The floors come down in rounds, so that no size collapses alone."""
        floors = [
            *[("block_kv", 8192), ("heads", max(self.problem.group, 4)), ("block_q", 512)],
            *[("block_kv", 4096), ("heads", 2), ("block_kv", 1024), ("heads", 1)],
            *[("tile_q", 256), ("tile_kv", 256), ("block_kv", LANES), ("block_q", LANES)],
            *[("tile_q", LANES), ("tile_kv", LANES), ("block_kv", LANES), ("block_q", LANES)],
        ]
        one_tile = {"block_q": tiling.tile_q, "block_kv": tiling.tile_kv}
        for part, floor in floors:
            is_free = part in settable_parts(self.kernel) and part not in keep
            if is_free and getattr(tiling, part) > max(floor, one_tile.get(part, 0)):
                return part
        return None


def settable_parts(kernel: Kernel) -> list[str]:
    """The dq kernel takes the dkv kernel's tile. It may lower their shared head count, which harms no fit."""
    return ["block_q", "block_kv", "heads"] if kernel == Kernel.DQ else list(FIELDS[kernel])
