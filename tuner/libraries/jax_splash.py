"""JAX's own splash kernel, for those who cannot switch yet."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from splash_attn.core.backend import Gradients, Inputs, Kernel, Outputs
from splash_attn.core.block_sizes import KERNEL_FIELDS, BlockSizes
from splash_attn.core.chips import tpu_info
from splash_attn.masks.computable import ChunkedCausalMask
from splash_attn.masks.lowering import to_pattern
from splash_attn.masks.pattern import FixedMask, Pattern
from splash_attn.support.rounding import round_up
from tuner.libraries.fields import block
from tuner.support.chips import MIB, TPUS
from tuner.support.errors import TunerError
from tuner.workload.attention import Attention

VMEM_OPTION = "xla_tpu_scoped_vmem_limit_kib"

_LANES = 128
_SIZES = (128, 256, 512, 1024, 2048, 4096)
_LARGEST_TILE = 2048 * 2048
"""The compiler unrolls a tile, so a larger one takes minutes to compile."""
_SMEM_TABLE_ENTRIES = 300_000
"""Up to three one-byte tables with an entry for each tile must fit 1 MiB of scalar memory."""


class Kernels:
    def __init__(self, attention: Attention, chip: str, interpret: bool) -> None:
        if chip not in TPUS:
            raise TunerError(
                "JAX's splash kernel runs only on TPUs; leave --kernel out, or name one in --chip."
            )
        self._lengths = (attention.pattern.q_len, attention.pattern.kv_len)
        if any(length % _LANES for length in self._lengths):
            raise TunerError(f"JAX's splash kernel needs lengths that {_LANES} divides, not {self._lengths}.")
        self._attention, self._tpu, self._interpret = attention, TPUS[chip], interpret
        self.vmem_limit = max(
            min(64 * MIB, tpu_info(chip).vmem_capacity_bytes * 3 // 4), self._tpu.default_vmem_limit
        )

    def defaults(self) -> BlockSizes:
        """JAX's own default, 128, is far slower than the 512 that MaxText passes, so that is the bar."""
        return self.start(fused=False)

    def completed(self, sizes: BlockSizes) -> BlockSizes:
        return sizes

    def start(self, fused: bool) -> BlockSizes:
        for size in (512, 1024, 2048):
            q, kv = (max(x for x in _SIZES if x <= size and length % x == 0) for length in self._lengths)
            if self._tiles(q, kv) <= _SMEM_TABLE_ENTRIES:
                break
        return BlockSizes(q, kv, min(kv, 512), q, kv, min(kv, 512), q, kv, use_fused_bwd_kernel=fused)

    def search_space(self, kernel: Kernel) -> Mapping[str, Sequence[Any]]:
        q, kv = ([size for size in _SIZES if length % size == 0] for length in self._lengths)
        return dict(zip(_fields(kernel), (q, kv, [size for size in kv if size <= 2048]), strict=False))

    def why_invalid(self, kernel: Kernel, sizes: BlockSizes) -> str | None:
        block_q, block_kv = block(kernel, sizes)
        if block_q * block_kv > _LARGEST_TILE:
            return "the tile takes too long to compile"
        if self._tiles(block_q, block_kv) > _SMEM_TABLE_ENTRIES:
            return "the mask tables do not fit SMEM"
        if self._vmem_range(kernel, sizes)[0] > self.vmem_limit:
            return "the blocks do not fit VMEM"
        return None

    def vmem_bytes(self, kernel: Kernel, sizes: BlockSizes) -> int:
        return self._vmem_range(kernel, sizes)[1]

    def unrolled_scores(self, kernel: Kernel, sizes: BlockSizes) -> int:
        return 0

    def compiler_options(self, kernels: Sequence[Kernel], sizes: BlockSizes) -> Sequence[Mapping[str, Any]]:
        least, most = np.max([self._vmem_range(kernel, sizes) for kernel in kernels], axis=0)
        limit = self._tpu.default_vmem_limit
        if self.vmem_limit == limit:
            return [{}]
        raised = {VMEM_OPTION: self.vmem_limit // 1024}
        return [raised] if least > limit else [{}, raised] if most > limit else [{}]

    def attend(self, sizes: BlockSizes, inputs: Inputs) -> jax.Array:
        return self._call(sizes, inputs, save_residuals=False)

    def forward(self, sizes: BlockSizes, inputs: Inputs) -> Outputs:
        out, (logsumexp,) = self._call(sizes, inputs, save_residuals=True)
        return Outputs(out, logsumexp)

    def backward(self, sizes: BlockSizes, inputs: Inputs, outputs: Outputs, d_out: jax.Array) -> Gradients:
        """JAX exposes no backward pass alone, so each trial also pays the same for a forward pass."""
        _, pullback = jax.vjp(lambda *qkv: self.attend(sizes, Inputs(*qkv, *inputs[3:])), *inputs[:3])  # type: ignore[call-arg]
        return Gradients(*pullback(d_out))

    def _call(self, sizes: BlockSizes, inputs: Inputs, save_residuals: bool) -> Any:
        """The kernel does not scale q. Models fold that into a weight or a norm, so it is left out."""
        with (
            jax.ensure_compile_time_eval(),
            jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
        ):
            kernel = splash.make_splash_mha_single_device(
                _jax_mask(self._attention.pattern, self._attention.problem.q_heads),
                block_sizes=_jax_sizes(sizes),
                save_residuals=save_residuals,
                attn_logits_soft_cap=inputs.scoring.soft_cap,
                interpret=self._interpret,
            )
        ids = inputs.pattern.segments and splash.SegmentIds(*(x[:, 0] for x in inputs.pattern.segments))
        return jax.vmap(kernel)(inputs.q, inputs.k, inputs.v, ids)

    def _tiles(self, block_q: int, block_kv: int) -> int:
        return self._lengths[0] // block_q * max(self._lengths[1] // block_kv, _LANES)

    def _vmem_range(self, kernel: Kernel, sizes: BlockSizes) -> tuple[int, int]:
        """Bounds on what the compiler will need: the blocks and a float32 tile, or six such tiles."""
        block_q, block_kv, *inner = (getattr(sizes, name) for name in _fields(kernel))
        dims = (self._attention.problem.head_dim, self._attention.problem.head_dim_v)
        width = sum(round_up(dim, _LANES) for dim in dims)
        blocks = 2 * (block_q + block_kv) * width * jnp.dtype(self._attention.problem.dtype).itemsize
        tile = 4 * block_q * min([block_kv, *inner])
        return blocks + tile, 5 * blocks + 6 * 4 * block_q * block_kv


class _Stored(splash.Mask):
    """Shows JAX a mask that none of its own classes describes."""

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


def _fields(kernel: Kernel) -> tuple[str, ...]:
    """The query block, the key block and, but for the dq kernel, the inner key tile."""
    fields = KERNEL_FIELDS[kernel]
    return (fields.block_q, fields.block_kv, fields.tile_kv)[: 2 if kernel == Kernel.DQ else 3]


def _jax_mask(pattern: Pattern, heads: int) -> Any:
    shape, low, high = (pattern.q_len, pattern.kv_len), pattern.band.low, pattern.band.high
    band: Any = splash.FullMask(shape)
    if low is not None:
        band = splash.LocalMask(shape, (-low, high), offset=0)
    elif high is not None:
        band = splash.CausalMask(shape, offset=high)
    fixed = [_jax_fixed_mask(mask, shape) for mask in pattern.fixed]
    masks = fixed if pattern.band.is_open else [band & mask for mask in fixed]
    return splash.MultiHeadMask((masks or [band]) * (heads // max(len(masks), 1)))


def _jax_fixed_mask(mask: FixedMask, shape: tuple[int, int]) -> Any:
    """JAX computes a chunked mask in the kernel, which times differently from a stored one."""
    intervals = mask.key_intervals()
    chunk = 0 if intervals is None else int((intervals.stop - intervals.start).max())
    if chunk and to_pattern(ChunkedCausalMask(shape, chunk)).fixed == (mask,):
        return splash.splash_attention_mask.ChunkedCausalMask(shape, chunk)
    return _Stored(mask, shape)


def _jax_sizes(sizes: BlockSizes) -> Any:
    values = {field.name: getattr(sizes, field.name) for field in dataclasses.fields(splash.BlockSizes)}
    if sizes.use_fused_bwd_kernel:
        values |= {"block_q_dq": None, "block_kv_dq": None}
    layouts: dict[str, Any] = {
        name: splash.QKVLayout(value) for name, value in values.items() if name.endswith("_layout")
    }
    return splash.BlockSizes(**values | layouts)
