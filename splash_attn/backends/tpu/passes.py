"""The passes: picks the kernels, and widens the inputs that a TPU cannot take as they are."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from splash_attn.backends import padding
from splash_attn.backends.tpu import decoding, forward_kernel
from splash_attn.backends.tpu.backward_dkv import backward_dkv
from splash_attn.backends.tpu.backward_dq import backward_dq
from splash_attn.backends.tpu.backward_fused import backward_fused
from splash_attn.backends.tpu.backward_tile import BackwardPass
from splash_attn.backends.tpu.fitting import Fitter
from splash_attn.backends.tpu.layouts import pad_to
from splash_attn.backends.tpu.sizing import resolve_block_sizes
from splash_attn.backends.tpu.tiling import Tiling
from splash_attn.core.backend import Cotangents, Gradients, Inputs, Kernel, Outputs, Problem, Settings
from splash_attn.core.block_sizes import BlockSizes
from splash_attn.support.rounding import round_up

_DIM_MULTIPLE = 8


def unsupported(problem: Problem, chip: str) -> str | None:
    # An invariant call must get the same kernels, whether or not its keys are paged.
    is_widened = problem.dtype == "float16" and not all(problem.eight_bits[1:])
    is_copied = is_widened or problem.head_dim % _DIM_MULTIPLE or problem.head_dim_v % _DIM_MULTIPLE
    if is_copied and (problem.page_size or problem.is_invariant):
        return (
            f"pages and invariant=True need bfloat16 or float32, and head dims divisible by {_DIM_MULTIPLE}"
        )
    return None


def forward(inputs: Inputs, settings: Settings) -> Outputs:
    with _kernel_numerics():
        if decoding.reads_in_place(Problem.of(inputs), settings.is_training):
            outputs = decoding.forward(
                _widened_inputs(inputs), settings, with_remainder=inputs.needs_remainder
            )
        else:
            widened = _widened_inputs(padding.blank_inputs(inputs))
            tiling = Tiling.of(Kernel.FORWARD, settings.block_sizes, Problem.of(widened))
            outputs, _ = forward_kernel.forward(
                widened, settings, tiling, None, with_remainder=inputs.needs_remainder
            )
    return _narrowed_outputs(outputs, inputs, settings)


def unsupported_tangent(problem: Problem, chip: str) -> str | None:
    try:
        _tangent_tiling(problem, resolve_block_sizes(None, None, problem, chip), chip)
    except ValueError:
        return f"heads of {problem.head_dim} and their tangents do not fit its VMEM"
    return None


def forward_and_tangent(
    inputs: Inputs, tangents: Gradients, settings: Settings
) -> tuple[Outputs, Cotangents]:
    with _kernel_numerics():
        widened = _widened_inputs(padding.blank_inputs(inputs))
        *arrays, terms = padding.blank_tangents(inputs, tangents)
        tiling = _tangent_tiling(Problem.of(widened), settings.block_sizes, settings.chip)
        tangents = Gradients._make([*jax.tree.map(_widened, arrays), terms])
        outputs, moved = forward_kernel.forward(
            widened, settings, tiling, None, tangents, with_remainder=inputs.needs_remainder
        )
    outputs = _narrowed_outputs(outputs, inputs, settings)
    return outputs, moved._replace(out=_narrowed(moved.out, outputs.out))


def _tangent_tiling(problem: Problem, sizes: BlockSizes, chip: str) -> Tiling:
    """The forward kernel's, shrunk until the tangents fit too."""
    return Fitter(Kernel.FORWARD, problem, chip, sizes, {}, has_tangents=True).fit()


def backward(inputs: Inputs, outputs: Outputs, cotangents: Cotangents, settings: Settings) -> Gradients:
    cotangents = padding.blank_rows(inputs, cotangents)
    if inputs.q.dtype == jnp.float16:
        outputs = outputs._replace(out=outputs.unrounded_out, out_remainder=None)
    out, out_remainder = jax.tree.map(_widened, (outputs.out, outputs.out_remainder))
    with _kernel_numerics():
        widened = BackwardPass(
            _widened_inputs(padding.blank_inputs(inputs)),
            outputs._replace(out=out, out_remainder=out_remainder),
            cotangents._replace(out=_widened(cotangents.out)),
            settings,
        )
        if settings.block_sizes.use_fused_bwd_kernel:
            gradients = backward_fused(widened)
        else:
            gradients = Gradients(backward_dq(widened), *backward_dkv(widened))
    return Gradients._make((*map(_narrowed, gradients[:3], inputs[:3]), gradients.terms))


def _kernel_numerics() -> Any:
    """Mosaic has no 64-bit scalars, which Python's would become under `jax_enable_x64`."""
    return jax.enable_x64(False)


def _widened_inputs(inputs: Inputs) -> Inputs:
    if inputs.dtype != jnp.float32:  # `precision` is for the user's float32, and not for widened float16.
        inputs = inputs.with_scoring(precision=jax.lax.Precision.HIGHEST)
    return inputs._replace(q=_widened(inputs.q), k=_widened(inputs.k), v=_widened(inputs.v))


def _widened(array: jax.Array) -> jax.Array:
    """float16 becomes float32, and the head dim is padded to whole sublanes.

    A TPU has no float16 arithmetic, and bfloat16 would lose three of its bits. `unsupported` has refused any
    pages that would need either change.
    """
    array = array.astype(jnp.float32) if array.dtype == jnp.float16 else array
    return pad_to(array, round_up(array.shape[-1], _DIM_MULTIPLE), axis=-1)


def _narrowed_outputs(outputs: Outputs, inputs: Inputs, settings: Settings) -> Outputs:
    out, out_remainder = jax.tree.map(
        lambda x: x[..., : inputs.v.shape[-1]], (outputs.out, outputs.out_remainder)
    )
    outputs = outputs._replace(out=out, out_remainder=out_remainder)
    return padding.blank_outputs(inputs, outputs.rounded(inputs.dtype, keep_remainder=settings.is_training))


def _narrowed(array: jax.Array, like: jax.Array) -> jax.Array:
    return array[..., : like.shape[-1]].astype(like.dtype)
