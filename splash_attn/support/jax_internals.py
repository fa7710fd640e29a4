"""Everything that the library takes from JAX's private modules. A change there fails at import."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

try:
    from jax._src.config import _check_vma
    from jax._src.core import ShardingTypeError as ShardingTypeError
    from jax._src.core import get_axis_env
    from jax._src.cudnn import fused_attention_stablehlo as _cudnn
    from jax._src.interpreters.ad import JVPTracer, LinearizeTracer
    from jax._src.interpreters.batching import BatchTracer
except ImportError as error:
    raise ImportError(
        f"This release of JAX has moved something that splash-attn uses ({error}). "
        "Upgrade splash-attn, or install an earlier JAX."
    ) from error


def is_transformed(value: object) -> bool:
    """Whether `vmap` or a derivative will replace an operation on this value with others."""
    is_vmapped = isinstance(value, BatchTracer) and value.batch_dim is not None
    return is_vmapped or isinstance(value, JVPTracer | LinearizeTracer)


def vmapped_mesh_axes() -> frozenset[Any]:
    """The explicit mesh axes that an enclosing `vmap` has mapped over, and so hidden."""
    return get_axis_env().explicit_mesh_axis_names


def vmapped_spmd_axes() -> set[Any]:
    """The mesh axes that an enclosing `vmap` has been given as its `spmd_axis_name`."""
    return get_axis_env().spmd_axis_names


def checks_vma() -> bool:
    """The `check_vma` of the innermost `shard_map`."""
    return _check_vma.value


def vma_checks(are_on: bool) -> contextlib.AbstractContextManager[Any]:
    """Kernels are traced with them off: Pallas and its interpreters do not track varying axes."""
    return _check_vma(are_on)


def cudnn_version() -> int | None:
    """Such as 91300 for 9.13.0. None where this process runs on no NVIDIA GPU, and so cannot tell."""
    has_cudnn = _cudnn.cuda_versions is not None and jax.default_backend() == "gpu"
    return _cudnn.check_cudnn_version() if has_cudnn else None


def cudnn_attention(
    qkv: Sequence[jax.Array],
    lengths: Sequence[jax.Array],
    for_backward: Sequence[jax.Array],
    *,
    scale: float,
    mask_type: str,
    window: int | None,
) -> list[jax.Array]:
    """The output and logsumexp. Or, given the logsumexp, the output and its cotangent, the three gradients.

    These are the bare calls for one device. `jax.nn`'s wrapper has no backward pass apart from its forward
    pass, and needs the program's devices, which are not known to a pass that is traced as it is lowered.
    """
    absent = jnp.zeros(0, qkv[0].dtype)  # The bias, and the tables of packed rows and of pages.
    run: Any = _cudnn._dot_product_attention_fwd_impl
    if for_backward:
        run = _cudnn._dot_product_attention_bwd_impl
    # Which of these there are depends on the pass and on the release.
    where_taken = {"is_training": True, "score_mod": None, "score_mod_args": ()}
    return run(
        *(*qkv, absent, *(lengths or [absent] * 2), *[absent] * 4, *for_backward),
        scale=scale,
        seed=0,
        dropout_rate=0.0,
        variadic_args=(False, False),
        mask_type=_cudnn.MaskType[mask_type],
        layout=_cudnn.AttentionLayout.BTNH.value,
        sliding_window_length=window,
        **{name: value for name, value in where_taken.items() if name in inspect.signature(run).parameters},
    )
