"""What tokamax's splash kernels do. Unlike JAX's, they mask only partial blocks, pass over blocks that no
document spans, and can skip part of each block on the causal diagonal."""

from __future__ import annotations

from typing import NamedTuple

from splash_attn.core.backend import KERNEL_PRODUCTS, Kernel
from splash_attn.core.block_sizes import QKVLayout
from tuner.libraries.fields import block, inner_tile
from tuner.libraries.tokamax_sizes import TokamaxSizes
from tuner.offline.model import peer
from tuner.offline.model.call import LANES, VREG, Call
from tuner.offline.model.peer import WIDE
from tuner.offline.model.timing import Work

_FORWARD_GRID = 2
"""`qk_diag_grid`, which the search leaves at its default."""


class _Diagonal(NamedTuple):
    """What is left of a block on the diagonal, as shares of a whole one's."""

    scores: float = 1.0
    products: float = 1.0
    bands: int = 1
    """The pieces that each of its tiles is cut into."""


class _Gradients(NamedTuple):
    """How the backward kernel sums over its grid, as bytes in HBM."""

    partial_dqs: int
    """In multiples of q's size."""
    key_sums: int
    streamed: float
    awaited: float
    moved_around: int
    waits_for_dq: bool = False


def work(call: Call, kernel: Kernel, sizes: TokamaxSizes) -> Work:
    attention, is_forward = call.attention, kernel == Kernel.FORWARD
    (block_q, block_kv), tile_kv = block(kernel, sizes), inner_tile(kernel, sizes)[1]
    rows, columns = peer.grid(call, kernel, sizes)
    dim, dim_v = attention.problem.head_dim, attention.problem.head_dim_v
    stacked = sizes.num_stacked_q_heads if is_forward else 1
    live = call.heads * attention.tile_counts(block_q, block_kv).live
    partial = min(call.heads * attention.host_tile_counts(block_q, block_kv).partial, live)
    steps = live / stacked if is_forward or _has_sparse_grid(call, sizes) else call.heads * rows * columns

    diagonal, per_block = _diagonal(kernel, sizes), block_q * block_kv / VREG
    whole_scores, partial_scores = (live - partial) * per_block, partial * per_block * diagonal.scores
    scores = whole_scores + partial_scores
    whole_work = peer.vector_work(call, kernel, whole_scores, block_q, tile_kv)
    partial_work = peer.vector_work(call, kernel, partial_scores, block_q, max(tile_kv // diagonal.bands, 1))
    q, k, v = (getattr(sizes, f"{name}_layout") == QKVLayout.SEQ_MINOR for name in "qkv")
    turned_keys = dim * (not k) + dim_v * v if is_forward else dim * k + dim_v * v

    streamed, awaited = peer.traffic(call, kernel, sizes, live / stacked)
    streamed += partial / stacked * block_q * block_kv * attention.problem.has_stored_tiles
    if is_forward:
        written = 2.0 * LANES * call.statistic_bytes * (not call.forward_only)
    else:
        gradients = _gradients(call, sizes)
        written, awaited = gradients.streamed, awaited + gradients.awaited
    results = rows * block_q * (dim_v + 2 * LANES) if is_forward else columns * block_kv * (dim + dim_v)
    is_experimental = sizes.use_experimental_scheduler and is_forward
    return Work(
        kernel,
        mxu_macs=(whole_scores + partial * per_block * diagonal.products)
        * peer.macs_per_score(call, kernel, tile_kv),
        vpu={name: whole_work[name] + partial_work[name] for name in whole_work}
        | {
            "masked scores": partial_scores,
            "segment masks": scores * attention.problem.has_segments,
            "usual scheduler": scores
            * (is_forward and not is_experimental and call.tpu.matrix_width > LANES),
        },
        serial={
            "steps": steps,
            "tiles": (live + partial * (diagonal.bands - 1)) / stacked * block_kv / tile_kv,
            "masks": partial_scores / stacked,
            "query blocks": live * block_q * (dim + dim_v) / VREG,
            "key blocks": live / stacked * block_kv * (dim + dim_v) / VREG,
            "results": call.heads * results / VREG,
            "residuals": call.heads * rows * block_q * LANES / VREG * (is_forward and not call.forward_only),
            "transposes": live * block_q * dim * q / VREG,
            "key transposes": live / stacked * block_kv * turned_keys / VREG,
            "experimental scheduler": steps * is_experimental,
            "dq waits": 0 if is_forward else live * gradients.waits_for_dq,
        },
        streamed_bytes=streamed + written,
        awaited_bytes=awaited,
        steps=steps,
        core_share=call.busiest_core_share(call.heads // stacked if is_forward else attention.problem.batch),
    )


def bytes_moved_around(call: Call, kernel: Kernel, sizes: TokamaxSizes) -> int:
    own = 2 * _blanked_bytes(call) if kernel == Kernel.FORWARD else _gradients(call, sizes).moved_around
    return peer.bytes_moved_around(call, kernel, sizes) + own


def temp_bytes(call: Call, sizes: TokamaxSizes, forward_only: bool) -> int:
    """The forward kernel writes two statistics: the logsumexp, and the row max."""
    sums = (0, 0) if forward_only else _gradients(call, sizes)[:2]
    return peer.temp_bytes(call, sizes, forward_only, 2, *sums) + _blanked_bytes(call)


def _blanked_bytes(call: Call) -> int:
    """Where segment ids decide the grid, XLA copies the output, to zero it in case the grid was empty."""
    return call.arrays["out"].nbytes(WIDE) * call.attention.problem.has_segments


def _has_sparse_grid(call: Call, sizes: TokamaxSizes) -> bool:
    """Whether the backward kernel visits only the live blocks, as the forward kernel always does."""
    is_asked_for = sizes.dq_reduction_steps is not None and not call.attention.is_unmasked
    return is_asked_for or call.attention.problem.has_segments


def _diagonal(kernel: Kernel, sizes: TokamaxSizes) -> _Diagonal:
    def triangle(pieces: int) -> float:
        return (pieces + 1) / (2 * pieces)

    if not sizes.qk_diag_skip:
        return _Diagonal()
    tiles = block(kernel, sizes)[1] // inner_tile(kernel, sizes)[1]
    grid = _FORWARD_GRID if kernel == Kernel.FORWARD else sizes.qk_diag_grid_dkv or _FORWARD_GRID
    if sizes.diag_band_skip and tiles == 1:
        return _Diagonal(triangle(grid), triangle(grid), grid)
    if kernel == Kernel.FORWARD:  # Each tile skips the queries before it, and part of its own product.
        return _Diagonal(triangle(tiles), triangle(tiles) - (1 - triangle(grid)) / tiles)
    return _Diagonal(products=1 - (1 - triangle(grid)) / sum(KERNEL_PRODUCTS[kernel]))


def _gradients(call: Call, sizes: TokamaxSizes) -> _Gradients:
    attention, (rows, columns) = call.attention, peer.grid(call, Kernel.FUSED, sizes)
    dq, dk, dv, out = (array.nbytes(WIDE) for array in call.arrays.values())
    live, is_sparse = attention.tile_counts(*block(Kernel.FUSED, sizes)).live, _has_sparse_grid(call, sizes)
    widening, steps = 4 // call.arrays["q"].itemsize, sizes.dq_reduction_steps or (3 if is_sparse else None)
    if steps == 1:  # One dq, which each step waits to read and write, unless no block of it is met twice.
        stays_in_vmem = is_sparse and not attention.problem.has_segments and live <= rows + (rows == 2)
        group, key_sums, key_traffic = attention.problem.group, 0, 0
        if is_sparse and group > 1:  # Each query head adds its own dk and dv in HBM, in float32.
            key_sums = widening * (dk + dv) * (group if columns <= 2 else 2)
            key_traffic = widening * (dk + dv) * group * (1 if columns <= 2 else 2)
        is_copied = int(peer.wide_copies(call, "q") > 0)
        if stays_in_vmem:
            return _Gradients(is_copied, key_sums, dq + key_traffic, 0, key_sums)
        return _Gradients(is_copied, key_sums, key_traffic, 2 * dq * live / rows, dq + key_sums, True)
    if steps == 3 and (is_sparse or columns > 3):  # Three, which are zeroed, added to in turn, and summed.
        return _Gradients(3, 0, 2 * dq * live / rows, 0, 7 * dq)
    # One for each block of keys. A dead step still reads its queries and writes its dq, unhidden.
    each = widening if columns > 4 else 1
    dead = max(rows * columns - live - columns, 0) / rows
    summing = (columns * each + 1) * dq * (columns > 1)
    return _Gradients(
        columns * each, 0, (columns - dead) * each * dq, dead * ((each + 1) * dq + out), summing
    )
