"""Kernels for Hopper (compute capability 9.0), on WGMMA and TMA: the `KernelBackend` functions."""

from splash_attn.backends.gpu.passes import Passes
from splash_attn.backends.gpu.sizes import Sizes
from splash_attn.backends.gpu.sm90.bwd import dkv, dq, fused
from splash_attn.backends.gpu.sm90.config import cost, default_sizes
from splash_attn.backends.gpu.sm90.config.plan import HopperPlan
from splash_attn.backends.gpu.sm90.fwd import kernel

_PASSES = Passes(HopperPlan, kernel.forward, dq.dq, dkv.dkv, fused.fused)
_SIZES = Sizes(
    "the Hopper kernels",
    HopperPlan,
    max_head_dim=512,
    stages=(2, 3, 4),
    candidates=default_sizes.candidates,
    fuses=default_sizes.fuses,
    fused_repeats=default_sizes.fused_repeats,
)

forward, backward = _PASSES.forward, _PASSES.backward
forward_and_tangent, unsupported_tangent = _PASSES.forward_and_tangent, _PASSES.unsupported_tangent
unsupported, resolve_block_sizes = _SIZES.unsupported, _SIZES.resolve_block_sizes
search_space, why_invalid, relative_cost = _SIZES.search_space, _SIZES.why_invalid, cost.relative_cost
