"""Sets up JAX before anything imports it: eight CPU devices, and libtpu as a compiler only."""

import glob
import importlib.util
import os

import pytest

HAS_TPU = bool(glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*"))
HAS_GPU = os.path.exists("/dev/nvidiactl") and importlib.util.find_spec("jax_plugins") is not None

if not HAS_TPU:
    OFFLINE = {
        "JAX_PLATFORMS": "cuda,cpu" if HAS_GPU else "cpu",
        "TPU_SKIP_MDS_QUERY": "1",  # Or libtpu asks a cloud metadata server what it is running on.
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
    for name, value in OFFLINE.items():
        os.environ.setdefault(name, value)
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_runtest_setup(item):
    import jax

    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a Hopper GPU")
