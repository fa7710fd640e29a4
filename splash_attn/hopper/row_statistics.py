"""What the backward kernels need to know of each query, and their common operands."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from splash_attn.backend import Cotangents, Inputs, Outputs
from splash_attn.hopper.mask import Tables
from splash_attn.hopper.operands import pad_axis, tile_of, to_kernel
from splash_attn.hopper.pipeline import Ref
from splash_attn.hopper.plan import ROWS, Plan, X, swizzled
from splash_attn.hopper.softmax import HUGE, LOG2_E
from splash_attn.hopper.work import COMPILER_PARAMS, divide
from splash_attn.masks.tiles import tile_count

SHIFT, MINUS_DELTA = 0, 1


def row_statistics(outputs: Outputs, cotangents: Cotangents, multiple: int, interpret: Any) -> jax.Array:
    """float32 `[batch, heads, 2, q_len]`, padded to a `multiple`: the base-2 logsumexp, and the term that the
    softmax's Jacobian adds to each weight's cotangent. Empty and padded rows get weights of 0."""
    delta = _row_products(to_kernel(outputs.out), to_kernel(cotangents.out), interpret)
    minus_delta = -delta[..., : outputs.logsumexp.shape[-1]]
    if cotangents.logsumexp is not None:
        minus_delta += cotangents.logsumexp
    empty = jnp.isneginf(outputs.logsumexp)
    shift = pad_axis(jnp.where(empty, HUGE, outputs.logsumexp * LOG2_E), -1, multiple, HUGE)
    return jnp.stack([shift, pad_axis(jnp.where(empty, 0.0, minus_delta), -1, multiple)], axis=2)


def _row_products(left: jax.Array, right: jax.Array, interpret: Any) -> jax.Array:
    """`einsum("bshd,bshd->bhs")`, which XLA does at a third of the memory's speed."""
    batch, length, heads, dim = left.shape
    if X.get("xla"):
        return jax.lax.optimization_barrier(
            (left.astype("float32") * right.astype("float32")).sum(-1)
        ).swapaxes(1, 2)
    if interpret:
        return jnp.einsum("bshd,bshd->bhs", left, right, preferred_element_type=jnp.float32)
    rows = 128 if dim <= 128 else ROWS
    tiles = tile_count(length, rows)

    def kernel(left: Ref, right: Ref, result: Ref, buffers: list[Ref], arrived: Ref) -> None:
        rest, head = divide(lax.axis_index("block"), heads)
        batch, tile = divide(rest, tiles)
        for source, buffer in zip((left, right), buffers, strict=True):
            plgpu.copy_gmem_to_smem(tile_of(source, batch, head, tile * rows, rows), buffer, arrived)
        plgpu.barrier_wait(arrived)
        first, second = (
            plgpu.load(buffer, layout=plgpu.Layout.WGMMA).astype(jnp.float32) for buffer in buffers
        )
        result[batch, head, pl.ds(tile * rows, rows)] = (first * second).sum(axis=1)

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((batch, heads, tiles * rows), jnp.float32),
        scratch_types=[[swizzled(left.dtype, rows, dim)] * 2, plgpu.Barrier(num_arrivals=2)],
        grid=(batch * tiles * heads,),
        grid_names=("block",),
        kernel_name="splash_row_products",
        compiler_params=COMPILER_PARAMS,
    )(left, right)


class BackwardOperands(NamedTuple):
    q: Ref
    k: Ref
    v: Ref
    d_out: Ref
    statistics: Ref
    tables: Tables

    @classmethod
    def of(cls, inputs: Inputs, d_out: jax.Array, statistics: jax.Array, plan: Plan) -> BackwardOperands:
        q, k, v, d_out = map(to_kernel, (inputs.q, inputs.k, inputs.v, d_out))
        return cls(q, k, v, d_out, statistics, Tables.of(inputs.pattern, plan))
