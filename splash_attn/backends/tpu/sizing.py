"""Completes, checks and enumerates `BlockSizes` for the TPU kernels."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from splash_attn.backends.tpu import decoding
from splash_attn.backends.tpu.fitting import Fitter, head_counts, is_unmasked, settable_parts
from splash_attn.backends.tpu.tiling import FIELDS, INVARIANT_KEYS, LANES
from splash_attn.core.backend import Kernel, Problem
from splash_attn.core.block_sizes import LAYOUT_FIELDS, BlockSizes, QKVLayout
from splash_attn.core.chips import tpu_info
from splash_attn.pair_functions.terms import TermKind, TermType
from splash_attn.support.rounding import round_up

_MOST_HEADS = 32
_MOST_HEADS_SEARCHED = 16
"""A search also tries the count that it starts from, which small tiles take beyond this."""
_BIAS_BLOCK = {"block_q": 512, "block_kv": 2048}
"""A step copies its whole block of a bias, dead tiles too, and nothing hides the first step's copy."""
_PAIRS_FOR_TWO_CORES = 1 << 23
"""Below this a kernel takes tens of microseconds, and is not worth reshaping for a second core."""
_CHOICES = ("use_fused_bwd_kernel", *LAYOUT_FIELDS)
_CANDIDATES = {
    "block_q": (256, 512, 1024, 2048, 4096),
    "block_kv": (512, 1024, 2048, 4096, 8192, 16384),
    "tile_q": (128, 256, 512, 1024),
    "tile_kv": (128, 256, 512, 1024),
}


def resolve_block_sizes(
    requested: BlockSizes | None, tuned: BlockSizes | None, problem: Problem, chip: str
) -> BlockSizes:
    if problem.page_size:
        return decoding.sizes_for_pages(requested, problem)
    sizes = _wanted(requested, tuned, problem)
    if requested is None and tpu_info(chip).num_cores > 1:
        sizes = _for_both_cores(sizes, problem)
    fused = sizes.use_fused_bwd_kernel
    for kernel in (Kernel.FORWARD, Kernel.FUSED if fused else Kernel.DKV):
        sizes = _fitted(kernel, sizes, requested, problem, chip)
    if fused:
        return dataclasses.replace(sizes, block_q_dq=None, block_kv_dq=None)
    return _fitted(Kernel.DQ, sizes, requested, problem, chip)


def why_invalid(kernel: Kernel, sizes: BlockSizes, problem: Problem, chip: str) -> str | None:
    if problem.page_size:
        return None
    wanted = _wanted(sizes, None, problem)
    try:
        for needed in (Kernel.DKV, kernel) if kernel == Kernel.DQ else (kernel,):
            wanted = _fitted(needed, wanted, sizes, problem, chip)
    except ValueError as error:
        return str(error)
    return None


def search_space(kernel: Kernel, problem: Problem, chip: str) -> Mapping[str, Sequence[Any]]:
    def values(part: str) -> list[int]:
        if part == "heads":
            return head_counts(problem, _MOST_HEADS_SEARCHED)
        whole = round_up(problem.q_len if part.endswith("_q") else problem.kv_len, LANES)
        return sorted({min(size, whole) for size in _CANDIDATES[part]})

    if problem.page_size:
        return {"block_kv": decoding.KEY_BLOCKS}
    parts = ("block_q", "block_kv") if kernel == Kernel.DQ else FIELDS[kernel]
    return {FIELDS[kernel][part]: values(part) for part in parts}


def _fitted(
    kernel: Kernel, wanted: BlockSizes, requested: BlockSizes | None, problem: Problem, chip: str
) -> BlockSizes:
    names = {part: FIELDS[kernel][part] for part in settable_parts(kernel)}
    fixed = {part: size for part, name in names.items() if (size := getattr(requested, name, None))}
    for part in fixed.keys() - ({"heads", "block_kv", "tile_kv"} if kernel == Kernel.FORWARD else {"heads"}):
        fixed[part] = round_up(fixed[part], LANES)  # JAX's splash takes these off the lanes.
    tiling = Fitter(kernel, problem, chip, wanted, fixed).fit()
    if problem.is_invariant and kernel == Kernel.FORWARD and tiling.tile_kv < problem.kv_len:
        tile = round_up(tiling.tile_kv, INVARIANT_KEYS)
        fixed |= {"tile_kv": tile, "block_kv": max(tiling.block_kv // tile, 1) * tile}
        tiling = tiling if tile == tiling.tile_kv else Fitter(kernel, problem, chip, wanted, fixed).fit()
    sizes: dict[str, Any] = {name: getattr(tiling, part) for part, name in names.items()}
    return dataclasses.replace(wanted, **sizes)


def _wanted(requested: BlockSizes | None, tuned: BlockSizes | None, problem: Problem) -> BlockSizes:
    """The tuned sizes, or the rule of thumb's where it has none, with the user's layouts and backward.

    Tuned layouts are not taken: they suit the entry's head dims, which may not be this problem's.
    """
    values = vars(_rule_of_thumb(problem))
    if tuned is not None:
        found = {name: value for name, value in vars(tuned).items() if name not in LAYOUT_FIELDS}
        values = values | {name: value for name, value in found.items() if value is not None}
        for names in (FIELDS[Kernel.FORWARD], FIELDS[Kernel.DKV]):
            values[names["tile_q"]] = math.gcd(values[names["tile_q"]], values[names["block_q"]])
    for names in (FIELDS[Kernel.FORWARD], FIELDS[Kernel.DKV]):
        # A short sequence or a block mask shrinks the tile, and more heads make up for it.
        queries, keys = values[names["tile_q"]], values[names["tile_kv"]]
        if problem.mask_block_shape is not None:
            for axis, side in zip(("q", "kv"), problem.mask_block_shape, strict=True):
                block, tile = names[f"block_{axis}"], names[f"tile_{axis}"]
                values[tile] = _tile_within(side, values[tile])
                values[block] = round_up(values[block], values[tile])
        filled = min(values[names["tile_q"]], round_up(problem.q_len, LANES))
        filled *= min(values[names["tile_kv"]], round_up(problem.kv_len, LANES))
        heads = min(_MOST_HEADS, values[names["heads"]] * math.isqrt(queries * keys // filled))
        values[names["heads"]] = _nearest_head_count(heads, problem)
    if requested is not None:
        values = values | {name: getattr(requested, name) for name in _CHOICES}
    sizes = BlockSizes(**values)
    if any(term.kind == TermKind.PAIR for term in _score_terms(problem)):
        for kernel in (Kernel.FORWARD, Kernel.DKV, Kernel.DQ):
            sizes = _capped(sizes, kernel, **_BIAS_BLOCK)
    return sizes


def _nearest_head_count(wanted: int, problem: Problem) -> int:
    """By ratio. Rounding down alone would give groups of 5 or 7 one head a step in place of four."""
    return min(head_counts(problem, _MOST_HEADS), key=lambda count: max(count / wanted, wanted / count))


def _score_terms(problem: Problem) -> tuple[TermType, ...]:
    return problem.score_function.terms if problem.score_function else ()


def _capped(sizes: BlockSizes, kernel: Kernel, **most: int) -> BlockSizes:
    """With this kernel's `block_q` or `block_kv` no larger than `most` says, and still of whole tiles."""
    names = FIELDS[kernel]
    smaller: dict[str, Any] = {}
    for part, size in most.items():
        block = min(getattr(sizes, names[part]), round_up(size, LANES))
        if (tile_part := part.replace("block", "tile")) in settable_parts(kernel):
            tile = smaller[names[tile_part]] = min(getattr(sizes, names[tile_part]), block)
            block -= block % tile
        smaller[names[part]] = block
    return dataclasses.replace(sizes, **smaller)


def _for_both_cores(sizes: BlockSizes, problem: Problem) -> BlockSizes:
    """With one batch row and one kv head, a megacore's two cores can share only the blocks.

    The fused backward's key blocks all add to one dq. The split one does 7 products for its 5, but on both
    cores. The gradients of terms keep either form on one core.
    """
    pairs = problem.q_heads * problem.q_len * problem.keys_per_query
    if problem.batch != 1 or problem.kv_heads > 1 or pairs < _PAIRS_FOR_TWO_CORES:
        return sizes
    half = max(problem.q_len // 2, 1)
    sizes = _capped(sizes, Kernel.FORWARD, block_q=half)
    if problem.kv_len <= LANES or any(term.needs_gradient for term in _score_terms(problem)):
        return sizes
    # Many key blocks, since those of a causal mask differ in work.
    sizes = _capped(sizes, Kernel.DKV, block_kv=min(max(problem.kv_len // 8, 512), problem.kv_len // 2))
    return dataclasses.replace(_capped(sizes, Kernel.DQ, block_q=half), use_fused_bwd_kernel=False)


def _tile_within(mask_block: int, most: int) -> int:
    """The largest tile that divides a block mask's block, so that none is partial. Else the smallest."""
    return max((size for size in range(LANES, most + 1, LANES) if mask_block % size == 0), default=LANES)


def _rule_of_thumb(problem: Problem) -> BlockSizes:
    """Small tiles waste little at a mask's edge, and many heads in a step make up for their size."""
    span = min(problem.keys_per_query, 1024) if problem.has_segments else problem.keys_per_query
    tile = 512 if span >= 2048 or span == problem.kv_len else 256 if span >= 256 else 128
    heads = _MOST_HEADS * LANES // tile
    # One block of every key needs no dq in HBM. Where it cannot be had, a window wants heads more than keys.
    is_long_window = problem.keys_per_query <= 1024 and problem.kv_len > 8192
    # A head dim that does not fill the lanes would be padded in HBM.
    qk_layout, v_layout = (
        QKVLayout.SEQ_MINOR if dim % LANES else QKVLayout.HEAD_DIM_MINOR
        for dim in (problem.head_dim, problem.head_dim_v)
    )
    return BlockSizes(
        block_q=1024,
        block_kv=8192,
        block_kv_compute=tile,
        block_q_dkv=1024,
        block_kv_dkv=4096 if is_long_window else 16384,
        block_kv_dkv_compute=tile,
        block_q_dq=1024,
        block_kv_dq=8192,
        use_fused_bwd_kernel=True,
        q_layout=qk_layout,
        k_layout=qk_layout,
        v_layout=v_layout,
        block_q_compute=tile,
        block_q_dkv_compute=tile,
        heads_per_step=heads * (2 if is_unmasked(problem) else 1),
        heads_per_step_bwd=heads // 2,
    )
