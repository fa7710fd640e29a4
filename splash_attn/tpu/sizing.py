"""Completes, checks and enumerates `BlockSizes` for the TPU kernels."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from splash_attn.backend import Kernel, Problem
from splash_attn.block_sizes import BlockSizes, QKVLayout
from splash_attn.masks.tiles import tile_count
from splash_attn.tpu import vmem
from splash_attn.tpu.tiling import FIELDS, LANES, Tiling, round_up

_MOST_SCORES = 1 << 21
"""In a default tile, over all its heads. A tile is unrolled, so this bounds the compile time."""

_MOST_HEADS = 16


def resolve_block_sizes(
    requested: BlockSizes | None, tuned: BlockSizes | None, problem: Problem, chip: str
) -> BlockSizes:
    wanted = _rule_of_thumb(problem) if tuned is None else _overlaid(_rule_of_thumb(problem), _given(tuned))
    given = {} if requested is None else _given(requested)
    chosen = {
        name: value
        for name, value in given.items()
        if not isinstance(value, int) or isinstance(value, bool | QKVLayout)
    }
    sizes = dataclasses.replace(wanted, **chosen)
    values: dict[str, int] = {}
    backward = Kernel.FUSED if sizes.use_fused_bwd_kernel else Kernel.DKV
    for kernel in (Kernel.FORWARD, backward, Kernel.DQ):
        names = FIELDS[kernel][: 2 if kernel == Kernel.DQ else None]
        unused = kernel == Kernel.DQ and sizes.use_fused_bwd_kernel
        fixed = {} if unused else {name: given[name] for name in names if name in given}
        tiling = _fitted(kernel, sizes, fixed, problem, chip)
        values = dict(zip(names, _numbers(tiling), strict=False))
        sizes = dataclasses.replace(sizes, **values)
    return sizes


def misfit(kernel: Kernel, sizes: BlockSizes, problem: Problem, chip: str) -> str | None:
    given = _given(sizes)
    names = FIELDS[kernel][: 2 if kernel == Kernel.DQ else None]
    complete = _overlaid(_rule_of_thumb(problem), given)
    try:
        _fitted(kernel, complete, {name: given[name] for name in names if name in given}, problem, chip)
    except ValueError as error:
        return str(error)
    return None


def search_space(kernel: Kernel, problem: Problem, chip: str) -> Mapping[str, Sequence[Any]]:
    del chip

    def up_to(length: int, sizes: Sequence[int]) -> list[int]:
        """Every size short of the length, and the first that covers it."""
        return list(sizes[: 1 + sum(size < length for size in sizes)])

    block_q, block_kv, tile_q, tile_kv, heads = FIELDS[kernel]
    space = {
        block_q: up_to(problem.q_len, (256, 512, 1024, 2048, 4096)),
        block_kv: up_to(problem.kv_len, (512, 1024, 2048, 4096, 8192, 16384)),
    }
    if kernel != Kernel.DQ:
        space[tile_q] = up_to(problem.q_len, (128, 256, 512, 1024))
        space[tile_kv] = up_to(problem.kv_len, (128, 256, 512, 1024))
        space[heads] = _head_counts(problem)
    return space


def _rule_of_thumb(problem: Problem) -> BlockSizes:
    """A tile about an eighth of the keys that a query sees wastes little on the mask's edge."""
    span = min(problem.keys_per_query, 1024) if problem.has_segments else problem.keys_per_query
    tile = 512 if span >= 2048 or span == problem.kv_len else 256 if span >= 256 else 128
    heads = min(_MOST_HEADS, _MOST_SCORES // tile**2)
    qk, v = (
        QKVLayout.SEQ_MINOR if dim % LANES else QKVLayout.HEAD_DIM_MINOR
        for dim in (problem.head_dim, problem.head_dim_v)
    )
    return BlockSizes(
        block_q=1024,
        block_kv=8192,
        block_kv_compute=tile,
        block_q_dkv=1024,
        block_kv_dkv=16384,
        block_kv_dkv_compute=tile,
        block_q_dq=1024,
        block_kv_dq=8192,
        use_fused_bwd_kernel=True,
        q_layout=qk,
        k_layout=qk,
        v_layout=v,
        block_q_compute=tile,
        block_q_dkv_compute=tile,
        heads_per_step=heads,
        heads_per_step_bwd=heads // 2,
    )


def _fitted(
    kernel: Kernel, wanted: BlockSizes, fixed: Mapping[str, int], problem: Problem, chip: str
) -> Tiling:
    """The user's `fixed` sizes, and the `wanted` ones for the rest, shrunk until the kernel fits in VMEM."""
    names = FIELDS[kernel]
    for name, length in zip(names, (problem.q_len, problem.kv_len) * 2, strict=False):
        if fixed.get(name, 0) % LANES and fixed[name] < length:
            raise ValueError(
                f"{name}={fixed[name]} must be a multiple of {LANES} on a TPU; "
                f"try {name}={round_up(fixed[name], LANES)}."
            )

    def shrunk(keep: Mapping[str, int]) -> Tiling:
        numbers = {name: fixed.get(name, getattr(wanted, name)) for name in names}
        while True:
            tiling = _clamped(numbers, fixed, problem, chip)
            smaller = _next_to_shrink(kernel, tiling, keep)
            if smaller is None or vmem.needed_bytes(kernel, tiling, wanted) <= vmem.capacity_bytes(chip):
                return tiling
            size = dict(zip(names, _numbers(tiling), strict=True))[smaller]
            numbers[smaller] = size - 1 if smaller == names[4] else round_up(size // 2, LANES)

    tiling = shrunk(keep=fixed)
    needed, capacity = vmem.needed_bytes(kernel, tiling, wanted), vmem.capacity_bytes(chip)
    if needed > capacity:
        fits = dict(zip(names, _numbers(shrunk(keep={})), strict=True))
        changed = [name for name in fixed if fits[name] < fixed[name]]
        raise ValueError(
            f"{', '.join(f'{name}={fixed[name]}' for name in changed) or 'This head dim'} needs "
            f"{needed // vmem.MIB} MiB of VMEM, and a {chip} kernel has {capacity // vmem.MIB}; try "
            f"{', '.join(f'{name}={fits[name]}' for name in changed) or 'implementation="xla"'}."
        )
    return tiling


def _clamped(numbers: Mapping[str, int], fixed: Mapping[str, int], problem: Problem, chip: str) -> Tiling:
    block_q_name, block_kv_name, tile_q_name, tile_kv_name, heads_name = numbers

    def block_and_tile(block_name: str, tile_name: str, length: int) -> tuple[int, int]:
        whole = round_up(length, LANES)
        block, tile = (min(round_up(numbers[name], LANES), whole) for name in (block_name, tile_name))
        if tile_name not in fixed:
            tile = _evened(tile, whole)
        if block_name in fixed and block < whole:
            return block, max(size for size in range(LANES, tile + 1, LANES) if block % size == 0)
        tiles = tile_count(whole, tile)
        return tile * (
            tiles if block == whole else tile_count(tiles, tile_count(tiles, max(1, block // tile)))
        ), tile

    block_q, tile_q = block_and_tile(block_q_name, tile_q_name, problem.q_len)
    block_kv, tile_kv = block_and_tile(block_kv_name, tile_kv_name, problem.kv_len)
    most = numbers[heads_name]
    if heads_name not in fixed:
        most = min(most, max(1, _MOST_SCORES // (tile_q * tile_kv)))
        if chip in ("v4", "v5p") and problem.batch == 1 and problem.kv_heads > 1:
            most = min(most, problem.q_heads // 2)  # Leaves a head block for the chip's second core.
    heads = max(count for count in _head_counts(problem, most))
    return Tiling(problem, block_q, block_kv, tile_q, tile_kv, heads)


def _evened(tile: int, length: int) -> int:
    """The smallest tile that covers `length` in as many steps, and so pads least."""
    return round_up(tile_count(length, tile_count(length, tile)), LANES)


def _next_to_shrink(kernel: Kernel, tiling: Tiling, keep: Mapping[str, int]) -> str | None:
    """The size whose loss costs least. The floors come down in rounds, so that no size collapses alone."""
    block_q, block_kv, tile_q, tile_kv, heads = FIELDS[kernel]
    sizes = dict(zip(FIELDS[kernel], _numbers(tiling), strict=True))
    group = tiling.problem.group
    order = [
        (block_kv, 8192),
        (heads, max(group, 2)),
        (block_q, 512),
        (block_kv, 2048),
        (heads, 2),
        (block_kv, 1024),
        (heads, 1),
        (tile_q, 256),
        (tile_kv, 256),
        (block_kv, LANES),
        (block_q, LANES),
        (tile_q, LANES),
        (tile_kv, LANES),
    ]
    at_least = {block_q: tiling.tile_q, block_kv: tiling.tile_kv}
    shared = (tile_q, tile_kv, heads) if kernel == Kernel.DQ else ()
    for name, floor in order:
        if name not in keep and name not in shared and sizes[name] > max(floor, at_least.get(name, 0)):
            return name
    return None


def _head_counts(problem: Problem, most: int = _MOST_HEADS) -> list[int]:
    """A step holds part of one group or whole groups, and one mask."""
    if problem.mask_varies_by_head:
        return [1]
    counts = range(1, most + 1)
    return [
        n for n in counts if problem.q_heads % n == 0 and (problem.group % n == 0 or n % problem.group == 0)
    ]


def _numbers(tiling: Tiling) -> tuple[int, ...]:
    return tiling.block_q, tiling.block_kv, tiling.tile_q, tiling.tile_kv, tiling.heads


def _given(sizes: BlockSizes) -> dict[str, Any]:
    return {name: value for name, value in vars(sizes).items() if value is not None}


def _overlaid(base: BlockSizes, values: Mapping[str, Any]) -> BlockSizes:
    """`base` with `values`, its tiles cut down where they no longer divide their blocks."""
    merged = {**vars(base), **values}
    for block_q, block_kv, tile_q, tile_kv, _ in (FIELDS[Kernel.FORWARD], FIELDS[Kernel.DKV]):
        for block, tile in [(block_q, tile_q), (block_kv, tile_kv)]:
            merged[tile] = math.gcd(merged[block], merged[tile])
    return BlockSizes(**merged)
