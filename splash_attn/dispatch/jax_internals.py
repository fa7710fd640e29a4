"""Everything that this package takes from JAX's private modules."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from jax._src import config, core, custom_partitioning, xla_bridge
from jax._src.interpreters.batching import BatchTracer
from jax._src.lib import xla_client


def is_vmapped(value: object) -> bool:
    return isinstance(value, BatchTracer) and value.batch_dim is not None


def vmapped_mesh_axes() -> frozenset[Any]:
    """The explicit mesh axes that an enclosing `vmap` has mapped over, and so hidden."""
    return core.get_axis_env().explicit_mesh_axis_names


def without_vma_checks() -> contextlib.AbstractContextManager[Any]:
    """Kernels are traced on plain types: Pallas and its interpreters do not track varying axes."""
    return config._check_vma(False)


@functools.cache
def register_partitioner_with_libtpu() -> None:
    """JAX registers `custom_partitioning` with the plugins that it runs on, but not with a libtpu that
    was loaded only to compile for a described mesh."""
    library = xla_bridge.get_tpu_library_path()
    if library is None:
        return
    xla_client.register_custom_call_partitioner(
        name=custom_partitioning._CUSTOM_PARTITIONING_CALL_NAME,
        prop_user_sharding=custom_partitioning._custom_partitioning_propagate_user_sharding,
        partition=custom_partitioning._custom_partitioning_partition,
        infer_sharding_from_operands=custom_partitioning._custom_partitioning_infer_sharding_from_operands,
        can_side_effecting_have_replicated_sharding=True,
        c_api=xla_client.load_pjrt_plugin_dynamically("tpu", library),
    )
