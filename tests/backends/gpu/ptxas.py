"""Compiles a program for a card that is not there, through Mosaic GPU and the real ptxas."""

import functools
import os
import re

import jax
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import utils as mosaic_utils

from splash_attn.core.chips import GPUS

CARD = """
gpu_device_info {
  name: "NVIDIA %(name)s"  core_count: %(multiprocessors)d  fpus_per_core: 128  clock_rate_ghz: 1.98
  cuda_compute_capability { major: %(major)d  minor: %(minor)d  feature_extension: %(features)s }
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: %(shared)d  shared_memory_per_core: 233472
  l2_cache_size: 52428800  memory_bandwidth: 3352320000000  device_memory_size: 84942979072
}
platform_name: "CUDA"
device_description_str: "NVIDIA %(name)s"
"""
KERNEL_REPORT = re.compile(r"properties for (\w+)_mosaic_gpu_kernel\w*\n.* (\d+) bytes spill stores")


@functools.cache
def on_card(chip):
    gpu = GPUS[chip]
    fields = dict(zip(("major", "minor"), gpu.capability, strict=True))
    fields["features"] = "ACCELERATED_FEATURES" if gpu.capability >= (9, 0) else "NONE"
    fields |= {"name": chip.upper(), "multiprocessors": gpu.multiprocessors, "shared": 1024 * gpu.shared_kib}
    card = topologies.get_topology_desc(
        platform="cuda", target_config=CARD % fields, topology="1x1x1"
    ).devices[0]
    return jax.NamedSharding(jax.sharding.Mesh([card], ("card",)), jax.P())


def compile_for(chip, function, arrays, monkeypatch, capfd, card="h100"):
    """Returns the compiled program, and what ptxas printed about its Mosaic GPU kernels.

    Mosaic uses `chip`'s instructions. ptxas assembles for `card`, which a process can choose only once.
    """
    import nvidia.cuda_nvcc

    root = next(iter(nvidia.cuda_nvcc.__path__))
    monkeypatch.setenv("CUDA_ROOT", root)
    monkeypatch.setenv("PATH", os.path.join(root, "bin"), prepend=os.pathsep)
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    # Mosaic asks the default device, which here is a CPU.
    monkeypatch.setattr(mosaic_utils, "_infer_arch", lambda: GPUS[chip].capability)
    options = {  # Autotuning would run kernels.
        "xla_gpu_autotune_level": 0,
        "xla_gpu_enable_triton_gemm": False,
        "xla_gpu_cuda_data_dir": root,
    }
    placed = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_card(card)), arrays)
    compiled = jax.jit(function).lower(*placed).compile(options)
    return compiled, capfd and "".join(capfd.readouterr())


def spilled_bytes(report):
    """Each kernel's name, and the bytes that a thread of it stores to local memory for lack of registers."""
    return [(kernel, int(size)) for kernel, size in KERNEL_REPORT.findall(report)]
