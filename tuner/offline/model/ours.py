"""What this library's TPU kernels do. Scores are keys by queries, and stay still in the MXU."""

from __future__ import annotations

import dataclasses

from splash_attn.backends.tpu.tiling import Tiling, native_keys_dtype
from splash_attn.core.backend import Kernel
from splash_attn.core.block_sizes import BlockSizes, QKVLayout
from splash_attn.support.rounding import round_up, tile_count
from tuner.libraries.fields import step_kernels
from tuner.offline.model import terms
from tuner.offline.model.call import LANES, VREG, Array, Call
from tuner.offline.model.timing import Work

_FLOAT32_PASSES = 6
_SCALING_OPERATIONS = 4
"""An 8-bit value is unpacked, widened to float32, multiplied and rounded."""
_SLACK_BYTES = 64 << 10
_SLACK_SHARE = 0.004
"""Of q's bytes: the step table, semaphores and alignment."""


def work(call: Call, kernel: Kernel, sizes: BlockSizes) -> Work:
    attention, width = call.attention, call.tpu.matrix_width
    tiling = _tiling(call, kernel, sizes)
    tile_q, tile_kv = tiling.tile_q, tiling.tile_kv
    dim, dim_v = attention.problem.head_dim, attention.problem.head_dim_v
    tiles = attention.tile_counts(tile_q, tile_kv)
    # A packed GQA group is one head with more queries.
    heads = tiling.problem.batch * tiling.problem.q_heads
    heads *= tile_count(tiling.problem.q_len, tile_q) // tile_count(attention.problem.q_len, tile_q)
    head_tiles, head_steps = heads * tiles.live, heads / tiling.heads

    # Products that make scores pad the head dim to the MXU's width. Those that use them stream it unpadded.
    made, query_sums, key_sums = {
        Kernel.FORWARD: ([dim], dim_v, 0),
        Kernel.FUSED: ([dim, dim_v], dim, dim + dim_v),
        Kernel.DKV: ([dim, dim_v], 0, dim + dim_v),
        Kernel.DQ: ([dim, dim_v], dim, 0),
    }[kernel]
    macs_per_query = tile_kv * sum(round_up(each, width) for each in made)
    passes = 1 if attention.problem.dtype == "bfloat16" else _FLOAT32_PASSES
    is_native = kernel == Kernel.FORWARD and native_keys_dtype(attention.problem, call.chip) is not None
    macs_per_query = macs_per_query // 2 if is_native else macs_per_query * passes
    macs_per_query += passes * round_up(tile_kv, width) * (query_sums + key_sums)

    scores = head_tiles * tile_q * tile_kv / VREG
    query_visits = heads * attention.tile_counts(tile_q, tiling.block_kv).live * tile_q
    key_visits = head_steps * tiling.kv_heads * tiles.live * tile_kv
    blocks = max(attention.tile_counts(tiling.block_q, tiling.block_kv).live, 1)
    streamed, awaited = _traffic(call, kernel, tiling, sizes, blocks)
    if tiling.cache_bytes_per_key:
        awaited = tiling.block_kv * tiling.cache_bytes_per_key
        streamed = head_steps * blocks * awaited + call.arrays["q"].nbytes() + call.arrays["out"].nbytes()
    terms_streamed, terms_awaited = terms.traffic(call, kernel, tiling, blocks)
    streamed += head_steps * blocks * tiling.kv_heads * tiling.block_kv * 4 * _scales_by_key(call)
    per_score, per_key = _eight_bit_operations(call, is_native) if kernel == Kernel.FORWARD else (0, 0)
    query_turns, from_seq_minor, to_seq_minor = _transposed_dims(call, kernel, sizes)
    return Work(
        kernel,
        mxu_macs=head_tiles * round_up(tile_q, width) * macs_per_query,
        vpu={
            "scores": scores,
            "masked scores": heads * tiles.partial * tile_q * tile_kv / VREG,
            "score operations": scores * (attention.operations_per_score + per_score)
            + key_visits * per_key / VREG,
            "keys from seq-minor": key_visits * from_seq_minor / VREG,
            "keys to seq-minor": key_visits * to_seq_minor / VREG,
            "sums": head_tiles * (tile_q * query_sums + tile_kv * key_sums) / VREG,
        },
        serial={
            "tiles": head_steps * tiles.live,
            "masks": head_steps * tiles.partial * tile_q * tile_kv / VREG * attention.mask_parts,
            "query tiles": query_visits * (dim + dim_v) / VREG,
            "transposes": query_visits * query_turns / VREG,
            "steps": head_steps * blocks,
        },
        streamed_bytes=streamed + terms_streamed,
        awaited_bytes=awaited + terms_awaited,
        steps=head_steps * blocks,
        core_share=call.busiest_core_share(_independent_steps(kernel, tiling)),
    )


def _eight_bit_operations(call: Call, is_native: bool) -> tuple[int, int]:
    """Vector operations for each score, and those for each key of a tile."""
    problem = call.attention.problem
    q, k, v = problem.eight_bits
    k_by_token = bool(k and k.is_scaled_by_token)
    # A scale that all keys share rides on the queries'. Sums of integers have to be converted.
    by_query = bool(q and q.is_scaled) or bool(k and k.is_scaled and not k_by_token)
    per_score = by_query + k_by_token + (is_native and k is not None and k.dtype == "int8")
    per_key = LANES * k_by_token + problem.head_dim * (k is not None and not is_native)
    per_key += 0 if v is None else problem.head_dim_v * (_SCALING_OPERATIONS if v.is_scaled else 1)
    return per_score, per_key


def _tiling(call: Call, kernel: Kernel, sizes: BlockSizes) -> Tiling:
    return call.attention.tpu_tiling(kernel, sizes, call.chip, is_training=not call.forward_only)


def _independent_steps(kernel: Kernel, tiling: Tiling) -> int:
    """Those that a megacore can share out. The fused kernel's key blocks all add to one dq."""
    steps = tiling.problem.batch * tiling.problem.q_heads // tiling.heads
    if kernel in (Kernel.FORWARD, Kernel.DQ):
        return steps * tiling.q_blocks
    return steps // tiling.steps_per_group * (tiling.kv_blocks if kernel == Kernel.DKV else 1)


def bytes_moved_around(call: Call, kernel: Kernel, sizes: BlockSizes) -> int:
    """The forward pass copies the arrays, and the backward pass their gradients."""
    return 0 if kernel == Kernel.DQ else sum(call.copy_traffic(*x) for x in _laid_out(call, kernel, sizes))


def temp_bytes(call: Call, sizes: BlockSizes, forward_only: bool) -> int:
    """Every copy is taken to be alive at once."""
    forward, *backward = kernels = step_kernels(sizes.use_fused_bwd_kernel, forward_only)
    tilings = {kernel: _tiling(call, kernel, sizes) for kernel in kernels}
    copies = _copied_bytes(call, forward, sizes)
    # Where the passes pad differently, the backward pass copies the arrays again.
    padding = {(tiling.padded_q_len, tiling.padded_kv_len) for tiling in tilings.values()}
    if backward:
        copies = (len(padding) + 1) * max(_copied_bytes(call, kernel, sizes) for kernel in kernels)
    carried = 0
    if (fused := tilings.get(Kernel.FUSED)) and fused.kv_blocks > 1:
        carried = (
            4 * call.heads * fused.q_blocks * fused.block_q * round_up(call.attention.problem.head_dim, 8)
        )
    masks = sum(_mask_bytes(call, x) + terms.temp_bytes(call, kernel, x) for kernel, x in tilings.items())
    slack = _SLACK_BYTES + int(_SLACK_SHARE * call.arrays["q"].nbytes())
    inputs = call.attention.inputs
    # Beside the logsumexp: its remainder, the max logit, and dropout's seeds.
    per_query = (
        1 + inputs.needs_remainder + inputs.scoring.returns_max_logit + 2 * bool(inputs.scoring.dropout)
    )
    remainder = _remainder_bytes(call, tilings[forward], sizes)
    if len(padding) > 1:
        remainder += _remainder_bytes(call, tilings[backward[0]], sizes)
    scales = 4 * call.arrays["k"].planes * tilings[forward].padded_kv_len * _scales_by_key(call)
    return copies + scales + remainder + carried + masks + per_query * call.statistic_bytes + slack


def _scales_by_key(call: Call) -> int:
    """How many arrays of them XLA lays out for the kernel, or gathers from the pages."""
    return sum(bool(x and x.is_scaled_by_token) for x in call.attention.problem.eight_bits[1:])


def _layouts(sizes: BlockSizes) -> dict[str, QKVLayout]:
    return {"q": sizes.q_layout, "k": sizes.k_layout, "v": sizes.v_layout, "out": sizes.v_layout}


def _as_read(call: Call, tiling: Tiling) -> dict[str, Array]:
    """Padded to whole tiles, with float16 widened. A backward pass gets 8 bits widened too."""
    wide = 2 if call.attention.problem.dtype == "bfloat16" else 4
    return {
        name: dataclasses.replace(
            array,
            length=tiling.padded_kv_len if name in ("k", "v") else tiling.padded_q_len,
            dim=round_up(array.dim, 8),
            itemsize=1 if array.itemsize == 1 and call.forward_only else wide,
        )
        for name, array in call.arrays.items()
    }


def _laid_out(call: Call, kernel: Kernel, sizes: BlockSizes) -> list[tuple[str, Array, QKVLayout]]:
    """The arrays as the kernel wants them, but for a cache that it reads in place."""
    tiling, layouts = _tiling(call, kernel, sizes), _layouts(sizes)
    names = ("q", "out") if tiling.cache_bytes_per_key else layouts
    arrays = _as_read(call, tiling)
    return [(name, arrays[name], layouts[name]) for name in names]


def _copied_bytes(call: Call, kernel: Kernel, sizes: BlockSizes) -> int:
    return sum(call.copy_bytes(*x) for x in _laid_out(call, kernel, sizes))


def _remainder_bytes(call: Call, tiling: Tiling, sizes: BlockSizes) -> int:
    """The forward kernel writes it, and each backward kernel reads it. For float16, XLA finds it instead,
    from an output that the kernel leaves in float32."""
    if not call.keeps_remainder or call.attention.problem.dtype == "float32":
        return 0
    return dataclasses.replace(_as_read(call, tiling)["out"], itemsize=2).nbytes(sizes.v_layout)


def _mask_bytes(call: Call, tiling: Tiling) -> int:
    """Tile codes, a few values for each token, and the tiles that cannot be computed."""
    attention = call.attention
    if attention.mask_parts == 1:
        return 0
    planes = attention.problem.batch * (
        attention.problem.q_heads if attention.problem.mask_varies_by_head else 1
    )
    tiles = tiling.padded_q_len // tiling.tile_q * (tiling.padded_kv_len // tiling.tile_kv)
    stored = attention.stored_tile_bytes(tiling.tile_q, tiling.tile_kv)
    return stored + 4 * planes * (4 * tiles + 3 * tiling.padded_q_len + tiling.padded_kv_len)


def _traffic(
    call: Call, kernel: Kernel, tiling: Tiling, sizes: BlockSizes, blocks: float
) -> tuple[float, float]:
    """The bytes that the pipeline hides, and those that it cannot: its first and last, and dq's carry."""
    arrays = _as_read(call, tiling)
    q, k, v, out = (arrays[name].nbytes(layout) for name, layout in _layouts(sizes).items())
    head_steps = call.heads / tiling.heads
    remainder = _remainder_bytes(call, tiling, sizes) * (call.attention.problem.dtype == "bfloat16")
    by_query = q + out * (1 if kernel == Kernel.FORWARD else 2) + remainder
    q_block = by_query / head_steps / tiling.q_blocks
    kv_block = (k + v) / arrays["k"].planes * tiling.kv_heads / tiling.kv_blocks
    awaited = (q_block + kv_block * (1 if kernel in (Kernel.FORWARD, Kernel.DQ) else 2)) * call.tpu.cores
    if kernel in (Kernel.FORWARD, Kernel.DQ):
        # A block that the next step also wants is not fetched again.
        keys = k + v if tiling.kv_blocks == 1 else head_steps * blocks * kv_block
        return keys + by_query + q * (kernel == Kernel.DQ), awaited
    if kernel == Kernel.FUSED:
        carries = 2 * max(blocks - tiling.q_blocks, 0)
        awaited += carries * 4 * call.heads * tiling.block_q * call.attention.problem.head_dim
    return head_steps * blocks * q_block + 2 * (k + v) + q * (kernel == Kernel.FUSED), awaited


def _transposed_dims(call: Call, kernel: Kernel, sizes: BlockSizes) -> tuple[int, int, int]:
    """How many values are turned round in VMEM because of their layout: each query's, each key's from
    `SEQ_MINOR`, and each key's to it."""
    dim, dim_v = (
        round_up(each, LANES) for each in (call.attention.problem.head_dim, call.attention.problem.head_dim_v)
    )
    q, k, v, _ = (layout == QKVLayout.SEQ_MINOR for layout in _layouts(sizes).values())
    of_query = dim * (not q) + dim_v * (not v)
    if kernel == Kernel.FORWARD:
        return of_query, dim * k, dim_v * (not v)
    return of_query, dim * k + dim_v * v, dim * (not k and kernel != Kernel.DKV)
