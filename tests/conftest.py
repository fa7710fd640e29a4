"""Sets up JAX before anything imports it (eight CPU devices, and libtpu as a compiler only), and skips
the tests whose compiler or chip is missing."""

import glob
import importlib.metadata
import importlib.util
import os
from typing import NamedTuple

import pytest


def is_installed(*modules):
    try:
        return all(map(importlib.util.find_spec, modules))
    except ModuleNotFoundError:  # A parent package is missing.
        return False


HAS_TPU = bool(glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*"))
# The `ptxas` extra brings the CUDA 12 plugin without the libraries that running on a GPU takes.
HAS_GPU = os.path.exists("/dev/nvidiactl") and (
    is_installed("jax_plugins.xla_cuda13") or is_installed("jax_plugins.xla_cuda12", "nvidia.cublas")
)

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
XLA_FLAGS = ["--xla_allow_excess_precision=false"]  # Or one `jit` skips roundings that a real program makes.
if HAS_GPU:  # Workers that share a card would take minutes to autotune plain attention's products.
    XLA_FLAGS += ["--xla_gpu_autotune_level=0", "--xla_gpu_enable_triton_gemm=false"]
os.environ.setdefault("XLA_FLAGS", " ".join(XLA_FLAGS))
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

collect_ignore = ["integration"]  # `make test-maxtext` installs what those tests need, and names them.


class Compiler(NamedTuple):
    """An optional install that the tests with its marker need."""

    marker: str
    modules: tuple[str, ...]
    extra: str

    @property
    def variable(self):
        return f"SPLASH_ATTN_REQUIRE_{self.marker.upper()}"

    @property
    def reason(self):
        return f'{self.marker} is not installed (pip install ".[{self.extra}]")'


COMPILERS = (
    Compiler("libtpu", ("libtpu",), "tpu"),
    Compiler("ptxas", ("jax_plugins.xla_cuda12", "nvidia.cuda_nvcc"), "ptxas"),
)


@pytest.hookimpl(tryfirst=True)  # Before any fixture starts the compiler.
def pytest_runtest_setup(item):
    import jax

    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a Hopper GPU")
    for compiler in COMPILERS:
        if item.get_closest_marker(compiler.marker) and not is_installed(*compiler.modules):
            if os.environ.get(compiler.variable, "") not in ("", "0"):
                pytest.fail(f"{compiler.variable} is set, but {compiler.reason}", pytrace=False)
            pytest.skip(compiler.reason)


@pytest.hookimpl(wrapper=True, tryfirst=True)  # The outermost wrapper writes last, just above the totals.
def pytest_terminal_summary(terminalreporter):
    yield
    for compiler in COMPILERS:
        skipped = terminalreporter.stats.get("skipped", ())
        if count := sum(compiler.reason in report.longrepr[-1] for report in skipped):
            terminalreporter.write_line(
                f"{count} skipped because {compiler.reason}. {compiler.variable}=1 makes them fail.",
                yellow=True,
            )


def pytest_report_header():
    return f"jax {importlib.metadata.version('jax')}"
