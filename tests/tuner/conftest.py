import math

import pytest

from splash_attn.core.backend import Kernel
from tuner.libraries.fields import block, inner_tile, step_kernels
from tuner.programs.jobs import Outcome
from tuner.run.runners import Runner

MIB = 1 << 20


class PretendRunner(Runner):
    """A chip in a formula: blocks of 1024 x 2048 with tiles of 512 are fastest, and fusing trades memory."""

    method, chip = "estimated", "v6e"

    def __init__(self, jobs=1, interfere=lambda job: None):
        super().__init__(jobs, {}, 60)
        self.interfere, self.ran = interfere, []

    def _run(self, job):
        self.ran.append(job)
        sizes = job.sizes
        kernels = (
            [job.kernel]
            if job.kernel
            else step_kernels(sizes.use_fused_bwd_kernel, job.programs.forward_only)
        )
        partial_dq = (1 << 20) // sizes.block_kv_dkv if Kernel.FUSED in kernels else 0
        hbm_bytes = (100 + partial_dq + (0 if job.kernel else 50)) * MIB
        copies = (
            0
            if job.kernel
            else 0.1 * (sizes.q_layout == 1) + 0.1 * (sizes.k_layout == 1) + 0.1 * sizes.v_layout
        )
        return self.interfere(job) or Outcome(
            sum(self.ms(kernel, sizes) for kernel in kernels) + copies, hbm_bytes
        )

    @staticmethod
    def ms(kernel, sizes):
        tile = 512 if kernel == Kernel.DQ else inner_tile(kernel, sizes)[1]
        gaps = [
            math.log2(x / best)
            for x, best in zip((*block(kernel, sizes), tile), (1024, 2048, 512), strict=True)
        ]
        scale = {Kernel.FORWARD: 1, Kernel.FUSED: 2, Kernel.DKV: 2, Kernel.DQ: 1.5}[kernel]
        return scale * (1 + 0.05 * sum(gap**2 for gap in gaps))


@pytest.fixture
def pretend():
    return PretendRunner


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
