"""Which problems and block sizes the Hopper kernels take."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from splash_attn.backends.hopper import default_sizes
from splash_attn.backends.hopper.plan import (
    FIELDS,
    ROWS,
    SHARED_BYTES,
    Plan,
    heads_to_pack,
    terms_of,
)
from splash_attn.backends.hopper.wgmma import DEPTH
from splash_attn.core.backend import Kernel, Problem
from splash_attn.core.block_sizes import BlockSizes
from splash_attn.support.rounding import round_up
from splash_attn.support.warn import warn

_MAX_HEAD_DIM = 512
_MAX_BLOCK = 256
_MAX_STAGES = 8
_TPU_MULTIPLE = 128
_SCALAR_REGISTERS = 26

_MULTIPLES = {
    Kernel.FORWARD: (ROWS, DEPTH),
    Kernel.DQ: (ROWS, DEPTH),
    Kernel.DKV: (DEPTH, ROWS),
    Kernel.FUSED: (ROWS, ROWS),
}
"""Of `block_q` and `block_kv`: whether a block gives some product its rows, or is only ever contracted."""

type Fields = dict[str, Any]


def unsupported(problem: Problem) -> str | None:
    if jax.__version_info__ < (0, 11, 1):
        return f"they need JAX 0.11.1 or later, not {jax.__version__}"
    if problem.dtype not in ("bfloat16", "float16", "float32"):
        return f"they take bfloat16, float16 and float32, not {problem.dtype}"
    if (dim := max(problem.head_dim, problem.head_dim_v)) > _MAX_HEAD_DIM:
        return f"they take head dims up to {_MAX_HEAD_DIM}, not {dim}"
    kernels = Kernel.FORWARD, Kernel.DKV, Kernel.DQ
    if terms_of(problem) > 1 and not all(_default(kernel, None, problem) for kernel in kernels):
        return (
            f"a head dim of {dim} in float32 at precision {problem.precision} overflows their shared memory"
        )
    if problem.score_function and not all(_default(kernel, None, problem) for kernel in kernels):
        return f"at a head dim of {dim}, the bias or score_mod's arrays overflow their shared memory"
    return None


def why_invalid(kernel: Kernel, sizes: BlockSizes, problem: Problem, chip: str) -> str | None:
    q_field, kv_field, heads_field, stages_field = FIELDS[kernel]
    for field, multiple in zip((q_field, kv_field), _MULTIPLES[kernel], strict=True):
        if (size := getattr(sizes, field)) % multiple or size > _MAX_BLOCK:
            return f"{field}={size} must be a multiple of {multiple}, up to {_MAX_BLOCK}"
    if stages_field and (stages := getattr(sizes, stages_field) or 1) > _MAX_STAGES:
        return f"{stages_field}={stages} must be at most {_MAX_STAGES}"
    plan = Plan.of(kernel, sizes, problem)
    blocks = f"{q_field}={plan.block_q} and {kv_field}={plan.block_kv}"
    if problem.group % plan.heads:
        return f"{heads_field}={plan.heads} must divide the {problem.group} query heads of each kv head"
    if plan.heads > 1 and not plan.holds_keys and problem.mask_varies_by_head:
        return f"{heads_field}={plan.heads} must be 1 when heads have different masks"
    if plan.warpgroups > (most := 2 if kernel == Kernel.FUSED else 4):
        return f"{blocks}, for {plan.heads} heads a step, need {plan.warpgroups} warpgroups, of {most}"
    if plan.column_groups > 1 and kernel == Kernel.FUSED:
        return "the fused kernel takes head dims up to 256"
    if plan.stages < 2 and kernel == Kernel.FORWARD:
        return f"{blocks} need room for {stages_field}=2 or more"
    if (registers := plan.tile_registers + _SCALAR_REGISTERS) > plan.register_limit:
        return f"{blocks} need {registers} registers a thread, of {plan.register_limit}"
    if plan.width > (widest := plan.features.widest_tile):
        return f"{blocks} stream {plan.width} tokens a step, and a table by distance allows {widest}"
    if plan.shared_bytes > SHARED_BYTES:
        needed, there = plan.shared_bytes // 1024, SHARED_BYTES // 1024
        return f"{blocks}, in {plan.stages} stages, need {needed} KiB of shared memory, of {there}"
    return None


def search_space(kernel: Kernel, problem: Problem, chip: str) -> Mapping[str, Sequence[Any]]:
    q_field, kv_field, heads_field, stages_field = FIELDS[kernel]

    def blocks(length: int, most: int, multiple: int) -> list[int]:
        step, most = max(multiple, 32), min(round_up(length, multiple), most)
        return [*range(step, most, step), most]

    holds_keys = kernel in (Kernel.FUSED, Kernel.DKV)
    space = {
        q_field: blocks(problem.q_len, 128 if holds_keys else 256, _MULTIPLES[kernel][0]),
        kv_field: blocks(
            problem.kv_len, 128 if kernel in (Kernel.FUSED, Kernel.DQ) else 192, _MULTIPLES[kernel][1]
        ),
    }
    if stages_field:
        space[stages_field] = [2, 3, 4]
    if heads_field and problem.group > 1:
        packed = {heads_to_pack(problem, most) for most in range(1, 5)}
        space[heads_field] = [1, problem.group] if holds_keys else sorted(packed)
    return space


def resolve_block_sizes(
    requested: BlockSizes | None, tuned: BlockSizes | None, problem: Problem, chip: str
) -> BlockSizes:
    deciding = requested or tuned
    fused = default_sizes.fuses(problem) if deciding is None else deciding.use_fused_bwd_kernel
    fused = fused and bool(_default(Kernel.FUSED, None, problem))
    kernels = [Kernel.FORWARD, Kernel.FUSED] if fused else [Kernel.FORWARD, Kernel.DKV, Kernel.DQ]
    defaults = {kernel: _default(kernel, tuned, problem) for kernel in kernels}
    chosen = defaults if requested is None else _with_requested(requested, defaults, problem)
    return BlockSizes(**functools.reduce(dict.__or__, chosen.values()), use_fused_bwd_kernel=fused)


def _with_requested(
    requested: BlockSizes, defaults: dict[Kernel, Fields], problem: Problem
) -> dict[Kernel, Fields]:
    chosen = {}
    for kernel, default in defaults.items():
        given = _fields_of(kernel, requested)
        blocks = {name: default[name] for name in FIELDS[kernel][:2]}
        # A default's heads and stages suit its own blocks, so they are not mixed with the caller's.
        chosen[kernel] = _clamped(kernel, blocks | given, problem) if given else default
        if (reason := _why_invalid(kernel, chosen[kernel], problem)) is None:
            continue
        if (
            kernel == Kernel.FUSED
            and _why_invalid(Kernel.DKV, chosen[kernel], problem) is None
            and not given.get("heads_per_step_bwd")
        ):
            chosen[kernel] = default  # Sizes for the split form, of which only the flag was flipped.
            continue
        lengths = zip(blocks, (problem.q_len, problem.kv_len), strict=True)
        suit_a_tpu = all(_suits_a_tpu(given[name], length) for name, length in lengths if name in given)
        if suit_a_tpu and _why_invalid(kernel, {name: chosen[kernel][name] for name in blocks}, problem):
            _warn_replaced(reason, problem)
            return defaults
        fitting = ", ".join(f"{name}={default.get(name)}" for name in blocks | given)
        raise ValueError(f"On a Hopper GPU, {reason}; try {fitting}.")
    return chosen


def _suits_a_tpu(block: int, length: int) -> bool:
    """JAX's splash takes a block that divides the sequence, and ours one that covers it."""
    return block % _TPU_MULTIPLE == 0 or length % block == 0 or block > length


@functools.cache  # Both passes of a call ask for its sizes.
def _warn_replaced(reason: str, _: Problem) -> None:
    warn(
        f"these block sizes are meant for a TPU (on a Hopper GPU, {reason}), "
        "so the GPU's defaults replace them. Pass block_sizes=None to accept that."
    )


def _default(kernel: Kernel, tuned: BlockSizes | None, problem: Problem) -> Fields:
    """The first that fits, of any tuned sizes and the rule's. Empty if none does."""
    candidates = [
        dict(zip(map(str, FIELDS[kernel]), shape, strict=False))
        for shape in default_sizes.candidates(kernel, problem)
    ]
    if tuned and (kernel == Kernel.FORWARD or tuned.use_fused_bwd_kernel == (kernel == Kernel.FUSED)):
        candidates.insert(0, _fields_of(kernel, tuned))
    blocks = set(FIELDS[kernel][:2])
    complete = (_clamped(kernel, fields, problem) for fields in candidates if blocks <= set(fields))
    return next((fields for fields in complete if _why_invalid(kernel, fields, problem) is None), {})


def _fields_of(kernel: Kernel, sizes: BlockSizes) -> Fields:
    return {name: value for name in FIELDS[kernel] if name and (value := getattr(sizes, name)) is not None}


def _clamped(kernel: Kernel, fields: Fields, problem: Problem) -> Fields:
    lengths = zip(FIELDS[kernel][:2], (problem.q_len, problem.kv_len), _MULTIPLES[kernel], strict=True)
    return fields | {
        name: min(fields[name], round_up(length, multiple)) for name, length, multiple in lengths
    }


def _why_invalid(kernel: Kernel, fields: Fields, problem: Problem) -> str | None:
    sizes = dataclasses.replace(BlockSizes(ROWS, ROWS), block_kv_compute=None, **fields)
    return why_invalid(kernel, sizes, problem, "h100")
