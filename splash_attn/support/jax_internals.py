"""Everything that the library takes from JAX's private modules. A change there fails at import."""

from __future__ import annotations

import contextlib
from typing import Any

try:
    from jax._src.config import _check_vma
    from jax._src.core import ShardingTypeError as ShardingTypeError
    from jax._src.core import get_axis_env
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


def without_vma_checks() -> contextlib.AbstractContextManager[Any]:
    """Kernels are traced on plain types: Pallas and its interpreters do not track varying axes."""
    return _check_vma(False)
