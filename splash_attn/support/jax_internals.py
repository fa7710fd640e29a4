"""Everything that dispatch takes from JAX's private modules."""

from __future__ import annotations

import contextlib
from typing import Any

from jax._src import config, core
from jax._src.interpreters.batching import BatchTracer


def is_vmapped(value: object) -> bool:
    return isinstance(value, BatchTracer) and value.batch_dim is not None


def vmapped_mesh_axes() -> frozenset[Any]:
    """The explicit mesh axes that an enclosing `vmap` has mapped over, and so hidden."""
    return core.get_axis_env().explicit_mesh_axis_names


def without_vma_checks() -> contextlib.AbstractContextManager[Any]:
    """Kernels are traced on plain types: Pallas and its interpreters do not track varying axes."""
    return config._check_vma(False)
