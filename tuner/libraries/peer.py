"""What JAX's splash and tokamax's, which is a fork of it, have in common."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.pallas.ops.tpu.splash_attention import Mask

from splash_attn.core.backend import Gradients, Inputs, Kernel, Outputs
from splash_attn.core.block_sizes import KERNEL_FIELDS, BlockSizes
from splash_attn.core.chips import tpu_info
from splash_attn.masks.computable import ChunkedCausalMask
from splash_attn.masks.lowering import to_pattern
from splash_attn.masks.pattern import FixedMask
from tuner.support.chips import MIB, TPUS
from tuner.support.errors import TunerError
from tuner.workload.attention import Attention

VMEM_OPTION = "xla_tpu_scoped_vmem_limit_kib"
LANES = 128
LARGEST_BLOCK = 2048 * 2048
"""In pairs. The compiler unrolls a block, so a larger one takes minutes to compile."""


def size_fields(kernel: Kernel) -> tuple[str, ...]:
    """The query block, the key block and, but for the dq kernel, the inner key tile."""
    fields = KERNEL_FIELDS[kernel]
    return (fields.block_q, fields.block_kv, fields.tile_kv)[: 2 if kernel == Kernel.DQ else 3]


class PeerKernels:
    """Neither kernel scales q. Models fold that into a weight or a norm, so it is left out."""

    name: str

    def __init__(self, attention: Attention, chip: str, interpret: bool) -> None:
        if chip not in TPUS:
            raise TunerError(f"{self.name} runs only on TPUs; leave --kernel out, or name one in --chip.")
        self._lengths = (attention.pattern.q_len, attention.pattern.kv_len)
        if any(length % LANES for length in self._lengths):
            raise TunerError(f"{self.name} needs lengths that {LANES} divides, not {self._lengths}.")
        self._attention, self._problem, self._interpret = attention, attention.problem, interpret
        self._capacity, self._usual_limit = tpu_info(chip).vmem_capacity_bytes, TPUS[chip].default_vmem_limit
        self._raised_limit = max(min(64 * MIB, self._capacity * 3 // 4), self._usual_limit)

    def vmem_limit(self, kernel: Kernel, sizes: BlockSizes) -> int:
        return self._own_vmem_limit(kernel, sizes) or self._raised_limit

    def vmem_bytes(self, kernel: Kernel, sizes: BlockSizes) -> int:
        return self._vmem_range(kernel, sizes)[1]

    def unrolled_scores(self, kernel: Kernel, sizes: BlockSizes) -> int:
        return 0

    def compiler_options(self, kernels: Sequence[Kernel], sizes: BlockSizes) -> Sequence[Mapping[str, Any]]:
        ranges = [self._vmem_range(x, sizes) for x in kernels if not self._own_vmem_limit(x, sizes)]
        if not ranges or self._raised_limit == self._usual_limit:
            return [{}]
        least, most = map(max, zip(*ranges, strict=True))
        raised = {VMEM_OPTION: self._raised_limit // 1024}
        return [raised] if least > self._usual_limit else [{}, raised] if most > self._usual_limit else [{}]

    def attend(self, sizes: BlockSizes, inputs: Inputs) -> jax.Array:
        return self._call(sizes, inputs, save_residuals=False)

    def forward(self, sizes: BlockSizes, inputs: Inputs) -> Outputs:
        out, statistics = self._call(sizes, inputs, save_residuals=True)
        return Outputs(out, statistics["logsumexp"] if isinstance(statistics, dict) else statistics[0])

    def backward(self, sizes: BlockSizes, inputs: Inputs, outputs: Outputs, d_out: jax.Array) -> Gradients:
        """Neither exposes a backward pass alone, so each trial also pays the same for a forward pass."""
        _, pullback = jax.vjp(lambda *qkv: self.attend(sizes, Inputs(*qkv, *inputs[3:])), *inputs[:3])  # type: ignore[call-arg]
        return Gradients(*pullback(d_out))

    def _call(self, sizes: BlockSizes, inputs: Inputs, save_residuals: bool) -> Any:
        with (
            jax.ensure_compile_time_eval(),
            jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
        ):
            kernel, segment_ids = self._kernel(sizes, inputs.scoring.soft_cap, save_residuals)
        ids = inputs.pattern.segments and segment_ids(*(x[:, 0] for x in inputs.pattern.segments))
        return jax.vmap(kernel)(inputs.q, inputs.k, inputs.v, ids)

    def _masks(self, module: Any) -> list[Any]:
        """In the classes of the library's own `module`: one mask for each head, or one for all."""
        pattern, shape = self._attention.pattern, self._lengths
        band = module.FullMask(shape)
        if pattern.band.low is not None:
            band = module.LocalMask(shape, (-pattern.band.low, pattern.band.high), offset=0)
        elif pattern.band.high is not None:
            band = module.CausalMask(shape, offset=pattern.band.high)
        fixed = [_fixed_mask(module, mask, shape) for mask in pattern.fixed]
        return (fixed if pattern.band.is_open else [band & mask for mask in fixed]) or [band]

    def _own_vmem_limit(self, kernel: Kernel, sizes: BlockSizes) -> int | None:
        """What the kernel asks for itself, whatever the compiler's flag says."""
        return None

    def _vmem_range(self, kernel: Kernel, sizes: BlockSizes) -> tuple[int, int]:
        """The least and the most that the compiler will need."""
        raise NotImplementedError

    def _kernel(self, sizes: BlockSizes, soft_cap: float | None, save_residuals: bool) -> tuple[Any, Any]:
        """The function of one batch row, and the class of its segment ids."""
        raise NotImplementedError


class _Stored(Mask):
    """Shows either library a mask that none of its own classes describes."""

    def __init__(self, mask: FixedMask, shape: tuple[int, int]) -> None:
        self._mask, self._shape = mask, shape

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    def __getitem__(self, index: Any) -> np.ndarray:
        return self._mask[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Stored) and self._mask == other._mask

    def __hash__(self) -> int:
        return hash(self._mask)


def _fixed_mask(module: Any, mask: FixedMask, shape: tuple[int, int]) -> Any:
    """A chunked mask is computed in the kernel, which times differently from a stored one."""
    intervals = mask.key_intervals()
    chunk = 0 if intervals is None else int((intervals.stop - intervals.start).max())
    if chunk and to_pattern(ChunkedCausalMask(shape, chunk)).fixed == (mask,):
        return module.ChunkedCausalMask(shape, chunk)
    return _Stored(mask, shape)
