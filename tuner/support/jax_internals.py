"""The tuner's one use of JAX's private modules."""

from __future__ import annotations

import jax

from tuner.support.errors import TunerError


def lower_for_installed_libtpu() -> None:
    """Off a TPU, JAX takes libtpu for the newest, and may write kernels that the installed one cannot read.

    No public option says otherwise, so this sets the private flag by which JAX knows that it is on a TPU
    host. It lasts for the whole process.
    """
    from jax._src import cloud_tpu_init

    if not isinstance(getattr(cloud_tpu_init, "running_in_cloud_tpu_vm", None), bool):
        raise TunerError(
            f"JAX {jax.__version__} has no cloud_tpu_init.running_in_cloud_tpu_vm, which compiling for "
            "an absent TPU needs; upgrade splash-attn, or pass --method modelled."
        )
    cloud_tpu_init.running_in_cloud_tpu_vm = True
